"""What a run will cost, from the shapes that it can reach and a brief timing of this machine. Nothing is evolved."""

import contextlib
import functools
import math
import time
from typing import Any

import numpy as np

from tnsim.dense.state import MEASURING_COPIES, vector_bytes
from tnsim.dense.stepper import MOST_VECTORS, SPARE_VECTORS
from tnsim.engine import Tensor, blas_threads, resources, using
from tnsim.engine.device import CPU
from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.values import show_bytes
from tnsim.methods.environments import measurement_costs
from tnsim.model.trotter import trotter_layers
from tnsim.peps.state import PHYS, Peps, reachable_dims
from tnsim.runs.config import Config, parse_config
from tnsim.runs.job import Job, build_job
from tnsim.studies.points import Study

PROCESS_BYTES, SITE_BYTES = 108 * 2**20, 24_000  # Python with its libraries, and its objects for each site
EVOLVING_COPIES = 6.0  # of the tensors: a layer's inputs and outputs, or a checkpoint's
CONVERGING_STEPS = 150  # typical, for one dt
SAMPLED_POINTS = 24


@functools.cache
def _slowness() -> float:
    """This machine's time for some products and decompositions, over that of the one that the formulas fit."""
    matrices, times = np.random.default_rng(0).normal(size=(40, 32, 32)), []
    with blas_threads(1):
        for _ in range(4):
            began = time.perf_counter()
            np.linalg.eigh(matrices @ matrices.mT)
            matrices.reshape(-1, 160) @ matrices.reshape(160, -1)
            times.append(time.perf_counter() - began)
    return min(times) / 0.0042


def _hollow_state(job: Job, dims: list[int], is_complex: bool) -> Peps:
    """A state with the right shapes, that takes no memory."""
    one, d = np.ones((), complex if is_complex else float), job.hamiltonian.site.dim
    shapes = [(d, *[dims[bond] for bond in bonds]) for bonds in job.lattice.incident]
    if max(map(math.prod, shapes)) > 2**50:
        raise TooLargeError(f"one tensor of bond_dim {max(dims)} is larger than any memory. Lower bond_dim.")
    tensors = [
        Tensor(np.broadcast_to(one, shape), (PHYS, *bonds), CPU) for shape, bonds in zip(shapes, job.lattice.incident)
    ]
    weights = [Tensor(np.broadcast_to(1.0, dim), (bond,), CPU) for bond, dim in enumerate(dims)]
    return Peps(job.lattice, job.hamiltonian.site, tuple(tensors), tuple(weights))


def _step_seconds(state: Peps, order: int) -> float:
    """Each layer's calls, each gate's decomposition, and the passes over its two tensors."""
    lattice, d, dims, is_complex = state.lattice, state.site.dim, np.array(state.bond_dims), state.tensors[0].is_complex
    entries = np.array([math.prod(t.sizes.values()) for t in state.tensors], dtype=float)[lattice.bonds[:, :2]]
    side = d * np.minimum(d * dims, entries.max(axis=1, initial=1) / (d * dims))
    gates = (8e-8 * side**2 + 3e-10 * side**3 + entries.sum(axis=1) * (3e-9 + 1.6e-10 * d * dims)) * (
        1 + 1.5 * is_complex
    )
    by_colour = np.bincount(lattice.colours, gates)
    threads = 1 + 0.35 * min(resources().threads - 1, 7) * (entries.sum() > 4e5)
    return sum(6e-4 + by_colour[colour] / threads for colour, _ in trotter_layers(order, len(by_colour)))


def _steps(spec: Any, scale: float) -> float:
    if getattr(spec, "time", None) is not None:
        return spec.time / (spec.dt[0] if spec.dt else 0.02 / scale)
    return CONVERGING_STEPS * len(getattr(spec, "dt", None) or "abc")


def run_costs(config: Config) -> dict[str, Any]:
    """Seconds are those of this machine's CPU. `peak_memory` holds for the largest chi that the run may take."""
    with using(config.run.device, config.run.memory, config.run.threads):
        job, budget, device = build_job(config), resources().memory, resources().device.name
        start, site, lattice = job.start()[0], job.hamiltonian.site, job.lattice
        tensors = start.tensors if isinstance(start, Peps) else [start.vector]
        is_complex = any(t.is_complex for t in tensors) or not all(own.is_real for own in job.stage_hamiltonians)
        is_complex |= any(spec.method == "real_time" for spec in config.stages)
        steps = [_steps(spec, job.hamiltonian.scale) for spec in config.stages]
        if isinstance(start, Peps):
            caps = [int(np.max(getattr(spec, "bond_dim", None) or 1)) for spec in config.stages]
            states = [_hollow_state(job, reachable_dims(lattice, site.dim, cap), is_complex) for cap in caps] or [start]
            step = [_step_seconds(state, getattr(spec, "order", 2)) for state, spec in zip(states, config.stages)]
            held: float = max(sum(t.nbytes for t in state.tensors) for state in (start, *states))
            evolving, bond_dim = EVOLVING_COPIES * held, states[-1].bond_dim
            if evolving > 1.5 * budget:
                raise TooLargeError(
                    f"if its bonds reach bond_dim {bond_dim}, the run needs {show_bytes(evolving)}, over the budget of "
                    f"{show_bytes(budget)}. Lower bond_dim, or raise run.memory."
                )
            found = measurement_costs(states[-1], job.survey, config.measure)
        else:
            held, terms = (
                vector_bytes(lattice, site, is_complex),
                sum(len(term.places) for term in job.hamiltonian.terms),
            )
            step = [
                (10 if spec.method != "ground_state" else 90) * (held * 3e-10 + 4e-6) * (terms / 6 + 20)
                for spec in config.stages
            ]
            evolving = min(budget, held * (MOST_VECTORS * 4 / 3 + SPARE_VECTORS)) if step else 0
            passes = len(job.survey.questions.places) * (20 * held + 5e5)
            found = {
                "contraction": "exact",
                "chi": None,
                "work": passes,
                "likely": MEASURING_COPIES * held,
                "most": MEASURING_COPIES * held,
            }
            bond_dim = None
        base, threads = PROCESS_BYTES + SITE_BYTES * lattice.sites, resources().threads
    measure_seconds = (
        _slowness() * found["work"] / 1.3e10 * (1 + 2 * is_complex) / (1 + 0.5 * min(threads - 1, 3)) + 0.1
    )
    rows = sum(steps) / config.measure.every if config.measure.every else 0
    return {
        "sites": lattice.sites,
        "bond_dim": bond_dim,
        "contraction": found["contraction"],
        "chi": found["chi"],
        "device": device,
        "threads": threads,
        "memory_budget": budget,
        "peak_memory": int(base + max(evolving, 3 * held + found["most"])),
        "likely_memory": int(base + max(evolving, 3 * held + found["likely"])),
        "step_seconds": _slowness() * max(step, default=0),
        "measure_seconds": measure_seconds,
        "likely_seconds": _slowness() * float(np.dot(step, steps)) + measure_seconds * (1 + rows / 4),
    }


def study_costs(study: Study, forgiving: bool = False) -> dict[str, Any]:
    """The costs of a single run, or the largest over a sweep. Points with the same shapes are estimated once."""
    if not study.chains:
        return run_costs(parse_config(study.document, study.folder))
    shapes: dict[str, Config] = {}
    for point in study.points:
        values = {
            key: value
            for key, value in point.values.items()
            if not key.startswith(("parameters.", "model.")) or "site" in key
        }
        if repr(values) not in shapes:
            shapes[repr(values)] = study.config(point)
    found = []
    for config in list(shapes.values())[:: -max(1, len(shapes) // SAMPLED_POINTS)]:
        with contextlib.suppress(*[InputError] * forgiving):
            found.append(run_costs(config))
    costs = max(found, key=lambda own: own["likely_seconds"], default={})
    largest = {key: max(own[key] for own in found) for key in costs if key.endswith(("_memory", "_seconds"))}
    return costs | largest | {"points": len(study.points)}


def likely_memory(study: Study) -> float:
    """For sharing a machine. A point that is refused will fail by itself."""
    return study_costs(study, forgiving=True).get("likely_memory", PROCESS_BYTES)


def costs_text(costs: dict[str, Any]) -> str:
    chi = f" at chi {costs['chi']}" * bool(costs["chi"])
    memory = show_bytes(costs["peak_memory"])
    if costs["peak_memory"] > costs["likely_memory"]:
        memory += f" if chi grows to its limit, and {show_bytes(costs['likely_memory'])}{chi}"
    lines = [
        "The configuration is valid." + f" The costliest of its {costs.get('points')} points:" * ("points" in costs),
        f"sites          {costs['sites']}" + f", bonds up to {costs['bond_dim']}" * bool(costs["bond_dim"]),
        f"resources      {costs['device']}, {costs['threads']} thread(s), {show_bytes(costs['memory_budget'])} budget",
        f"peak memory    {memory}",
        f"a step         {costs['step_seconds']:.2g} s on this CPU",
        f"a measurement  {costs['measure_seconds']:.2g} s ({costs['contraction']}{chi})",
    ]
    return "\n".join(lines)
