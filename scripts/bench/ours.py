"""tnsim's side of the benchmark."""

import contextlib
import math
import time
from dataclasses import replace
from unittest import mock

import numpy as np

import tnsim
from bench.rows import bench_lattice
from bench.side import ANGLES, DT, STEPS, best, least_chi, once, peak, serve
from tnsim.engine import blas_threads, contraction
from tnsim.peps.beliefs import balanced, propagate
from tnsim.peps.kets import kets_of
from tnsim.peps.packed import absorbed, pack, pack_kets
from tnsim.peps.stepper import PepsStepper, spectra


def product_rate(device):
    """GFLOP/s of a large float64 matrix product, on one thread or on the GPU."""
    size = 1500 if device == "cpu" else 8192
    with tnsim.using(device=device) as resources, blas_threads(1):
        matrix = resources.device.put(np.random.default_rng(0).normal(size=(size, size)))
        return 2 * size**3 / best(lambda: float((matrix @ matrix)[0, 0]), 0.5)["seconds"] / 1e9


def flops(work):
    """The floating-point operations of the engine's products."""
    counts, multiply = [], contraction.multiply

    def counted(product, a, b):
        counts.append(2 * math.prod(product.shape) * a.shape[-1])
        return multiply(product, a, b)

    with mock.patch.object(contraction, "multiply", counted):
        work()
    return sum(counts)


def _costs(work):
    return {"flops": flops(work), "peak": peak(work)}


def _setting(request, inputs):
    lattice = bench_lattice(request.kind, request.size)
    return tnsim.peps_state(lattice, inputs.tensors, inputs.weights), tnsim.hamiltonian(lattice, "heisenberg")


def simple_update(request, inputs, update="simple"):
    state, hamiltonian = _setting(request, inputs)
    stepper, start = PepsStepper(hamiltonian, 1, update), absorbed(pack(state), lambda weights: weights)

    def sweeps():
        packed = start
        for _ in range(3):
            packed, _ = stepper.step(packed, -DT, request.bond_dim)
        return spectra(packed, request.bond_dim)

    result, costs = best(sweeps), _costs(sweeps)
    return result | costs | {"seconds": result["seconds"] / 3, "flops": costs["flops"] / 3}


def cluster_update(request, inputs):
    return simple_update(request, inputs, "cluster")


def boundary(request, inputs):
    state, hamiltonian = _setting(request, inputs)

    def energy(chi):
        return tnsim.measure(state, hamiltonian, contraction="boundary", chi=chi)["energy_per_site"].value

    chi = getattr(request, "chi", None) or least_chi(energy, request)
    found = {"note": f"tnsim chi {chi}", "chosen": {"chi": chi}, "told": {"our_chi": chi}}
    return best(lambda: energy(chi)) | _costs(lambda: energy(chi)) | found


def exact_energy(request, inputs):
    state, hamiltonian = _setting(request, inputs)

    def energy():
        return tnsim.measure(state, hamiltonian, contraction="exact")["energy"].value

    return once(energy) | _costs(energy)


def exact_norm(request, inputs):
    state, _ = _setting(request, inputs)

    kets = kets_of(state)
    network = tnsim.compile_network(*[t for pair in kets.pairs for t in pair])

    def log_norm():
        mantissa, log_scale = network.scaled(*[t for pair in replace(kets).pairs for t in pair])  # new bras each time
        return kets.log_scale + (log_scale + math.log(mantissa.item())) / 2

    if network.sliced:
        return best(log_norm) | _costs(log_norm) | {"note": f"tnsim in {math.prod(network.sliced.values())} slices"}
    first = tnsim.measure(state, contraction="exact")
    whole = best(lambda: tnsim.measure(state, contraction="exact", after=first)["log_norm"].value)["seconds"]
    return best(log_norm) | _costs(log_norm) | {"note": f"`measure` takes {whole:.2g} s"}


def growth(request, inputs):
    evolve, measure = tnsim.evolve, tnsim.measure  # imports are not timed on either side

    def run():
        model, found = tnsim.hamiltonian(tnsim.lattice(request.kind, request.size), "heisenberg"), [None]
        keys = {"time": STEPS * DT, "dt": DT, "order": 1, "bond_dim": request.bond_dim}
        start = tnsim.start_state(model, "neel")
        evolve(start, model, watch=lambda _, state: found.append(measure(state, after=found[-1])), **keys)
        return [own["log_norm"].value for own in found[1:]]

    return once(run) | _costs(run)


def beliefs(request, inputs):
    state, _ = _setting(request, inputs)

    def log_norm():
        return balanced(propagate(pack_kets(state, by_sublattice=True), 1e-8)).kets.log_scale

    return best(log_norm) | _costs(log_norm)


def kicked_ising(request, inputs):
    gates = [{"gate": "rx", "angle": math.pi / 4}, {"gate": "rzz", "angle": -math.pi / 2}]

    def mean_z():
        lattice = tnsim.lattice("graph", bonds=inputs.pairs)
        model = tnsim.hamiltonian(lattice, "custom", terms={"op": "Z"})
        state = tnsim.evolve(
            tnsim.start_state(lattice, "up"), model, "circuit", gates=gates, repeat=5, bond_dim=32
        ).state
        return tnsim.measure(state, model, contraction="bp")["energy_per_site"].value

    return best(mean_z) | _costs(mean_z)


def circuit_gradient(request, inputs):
    lattice = tnsim.lattice(request.kind, request.size)
    model, start = tnsim.hamiltonian(lattice, "ising"), tnsim.start_state(lattice, "plus", kind="dense")

    def energy(angles):
        state = start
        for zz, x in angles:
            state = tnsim.apply_gate(tnsim.apply_gate(state, "rzz", "bonds", zz), "rx", "sites", x)
        return tnsim.expectation(state, model)

    def gradient():
        return tnsim.value_and_grad(energy)(ANGLES)[1]

    result = best(gradient)
    note = f"{result['seconds'] / best(lambda: energy(ANGLES))['seconds']:.1f} times the value's cost"
    return result | {"flops": 0, "peak": peak(gradient), "note": note}


def _chain_start(request):
    model = tnsim.hamiltonian(bench_lattice(request.kind, request.size), "heisenberg")
    return tnsim.start_state(model, "neel", kind="mps", conserve={"Sz": 0} if request.conserve else None), model


def ground_state(request, inputs):
    """The goal is near the energy that it converges to. Like the peer, it is timed until the first sweep gets there."""
    evolve, sweeps, began = tnsim.evolve, [], time.perf_counter()
    start, model = _chain_start(request)

    def watch(clock, _):
        energy = (clock.notes["schedule"]["energy"] or 0) * model.scale * model.lattice.sites
        sweeps.append({"seconds": time.perf_counter() - began, "answer": energy})

    goal = evolve(start, model, "ground_state", bond_dim=request.bond_dim, watch=watch).report["levels"][0]
    goal, note = goal + request.within, f"tnsim stops by itself after {time.perf_counter() - began:.3g} s"
    first = next(sweep for sweep in sweeps if sweep["answer"] <= goal)
    return first | {"flops": 0, "peak": 0, "note": note, "told": {"goal": goal}}


def quench(request, inputs):
    evolve, keys = tnsim.evolve, {"time": request.steps * DT, "dt": DT, "bond_dim": request.bond_dim}

    def run():
        return tnsim.measure(evolve(*_chain_start(request), "real_time", **keys).state, None, "Sz")["Sz"].value

    return once(run) | {"flops": 0, "peak": 0}


def minimise(request, inputs):
    """Until a checked energy is under the goal, set-up included."""
    evolve, found = tnsim.evolve, []

    def run():
        model = tnsim.hamiltonian(bench_lattice(request.kind, request.size), "heisenberg")

        def watch(clock, _):
            found.append((clock.notes["last"] or clock.notes["best"] or 0) / model.lattice.sites)

        with tnsim.using(stop=lambda: min(found, default=0) <= request.goal), contextlib.suppress(tnsim.StoppedError):
            evolve(tnsim.start_state(model), model, "ground_state", bond_dim=request.bond_dim, watch=watch)
        return min(found)

    result = once(run)
    return result | {"flops": 0, "peak": 0, "told": {"patience": 4 * result["seconds"]}}


def _using(job):
    def run(request, inputs):
        limits = {key: getattr(request, key, None) for key in ("device", "memory", "threads", "precision")}
        with tnsim.using(**limits):
            return job(request, inputs)

    return run


if __name__ == "__main__":
    jobs = (
        simple_update,
        cluster_update,
        boundary,
        exact_energy,
        exact_norm,
        growth,
        beliefs,
        kicked_ising,
        circuit_gradient,
        ground_state,
        quench,
        minimise,
    )
    serve({job.__name__: _using(job) for job in jobs} | {"infinite": _using(boundary)})
