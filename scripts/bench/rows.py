"""What is timed. Each row writes its inputs to a folder that both sides read."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tnsim

FROM_SCRATCH = ("ground_state", "quench", "minimise")  # jobs that need no stored state


@dataclass(frozen=True)
class Row:
    name: str
    job: str  # a function of both sides
    target: float  # the least ratio of the peer's time to ours
    agree: float  # the most that the two answers may differ
    prepare: Callable[[Path], dict]  # writes the inputs, and returns more settings
    settings: dict = field(default_factory=dict)
    peer: str = "with_quimb"


def bench_lattice(kind: str, size):
    """The kind may follow a boundary, as in `infinite square`."""
    *boundary, kind = kind.split()
    return tnsim.lattice(kind, size, boundary=(*boundary, "open")[0])


@functools.cache
def heisenberg_state(kind: str, size: tuple[int, int], bond_dim: int):
    """A typical state: the Heisenberg model after some imaginary time, with a little disorder to split multiplets."""
    hamiltonian = tnsim.hamiltonian(bench_lattice(kind, size), "heisenberg", J={"uniform": [0.95, 1.05]}, hx=0.02)
    with warnings.catch_warnings(action="ignore"):
        return tnsim.evolve(
            tnsim.start_state(hamiltonian, "neel"), hamiltonian, time=4, dt=0.1, bond_dim=bond_dim
        ).state


@functools.cache
def reference_energy(kind: str, size: tuple[int, int], bond_dim: int, tolerance: float) -> float:
    state = heisenberg_state(kind, size, bond_dim)
    return tnsim.measure(state, tnsim.hamiltonian(state.lattice, "heisenberg"), tolerance=tolerance)[
        "energy_per_site"
    ].value


def write_inputs(folder: Path, kind: str, size: tuple[int, int], bond_dim: int, tolerance: float, stored: bool) -> dict:
    """With a `tolerance`, it also finds the energy that both sides must come near."""
    state = heisenberg_state(kind, size, bond_dim * stored or 1)
    lattice, (tensors, weights) = state.lattice, state.arrays()
    arrays = {f"tensor{n}": array for n, array in enumerate(tensors)} | {
        f"weights{n}": w for n, w in enumerate(weights)
    }
    geometry = {
        "pairs": lattice.pairs,
        "colours": lattice.colours,
        "cells": lattice.coordinates,
        "signs": lattice.sublattice,
    }
    np.savez(folder / "state.npz", **arrays, **geometry)
    settings = {"kind": kind, "size": size, "bond_dim": bond_dim}
    return settings | ({"reference": reference_energy(kind, size, bond_dim, tolerance)} if tolerance else {})


def all_rows(other: bool, device: str) -> list[Row]:
    rows = []

    def add(name, job, target, agree, kind, size, bond_dim, peer="with_quimb", **settings):
        finest = 1e-7 if device == "cpu" and not kind.startswith("infinite") else 1  # these rows share a reference
        prepare = functools.partial(
            write_inputs,
            kind=kind,
            size=size,
            bond_dim=bond_dim,
            tolerance=0.3 * min(settings.get("accuracy", 0), finest),
            stored=job not in FROM_SCRATCH,
        )
        rows.append(
            Row(
                f"{name}, {kind} {'x'.join(map(str, size))}" + f", D = {bond_dim}" * (bond_dim > 1),
                job,
                target,
                agree,
                prepare,
                settings,
                peer,
            )
        )

    square, hexagonal = ("square", (9, 13) if other else (10, 10)), ("hexagonal", (7, 10) if other else (8, 8))
    if device == "gpu":
        for bond_dim in (4, 6, 8):
            add("simple update sweep", "simple_update", 20, 1e-6, "square", (32, 32), bond_dim)
        for bond_dim, accuracy in ((6, 1e-6), (8, 3e-6)):
            keys = {"accuracy": accuracy, "first_chi": 4 * bond_dim, "precision": "double"}
            add(f"boundary energy to {accuracy:.0e}", "boundary", 3, 2 * accuracy, "square", (8, 8), bond_dim, **keys)
            infinite = "infinite square", (2, 2), bond_dim, "with_acetn"
            add(f"CTMRG energy to {accuracy:.0e}", "infinite", 2, 2 * accuracy, *infinite, **keys)
        add("exact norm within 256 MiB, repeated", "exact_norm", 1, 1e-9, "hexagonal", (6, 6), 4, memory=2**28)
        return rows

    for lattice, sizes in (
        (square, (3, 5, 7, 9) if other else (2, 4, 6, 8)),
        (hexagonal, (3, 5, 6, 12) if other else (2, 4, 8, 16)),
    ):
        for bond_dim in sizes:
            target = 20 if bond_dim <= 3 else 8 if bond_dim <= 5 else 4 if bond_dim <= 9 else 2
            add("simple update sweep", "simple_update", target, 1e-6, *lattice, bond_dim)
    for lattice, bond_dim, accuracy in (
        [(square, 3, 1e-6), (("square", (7, 8)), 5, 3e-6), (hexagonal, 5, 1e-6)]
        if other
        else [(square, 4, 3e-6), (square, 4, 1e-7), (hexagonal, 4, 1e-7), (("hexagonal", (5, 6)), 2, 1e-6)]
    ):
        add(f"boundary energy to {accuracy:.0e}", "boundary", 4, 2 * accuracy, *lattice, bond_dim, accuracy=accuracy)
    for size, bond_dim in [((4, 6), 3), ((3, 6), 4)] if other else [((5, 5), 2), ((4, 4), 4)]:
        add("exact energy with its path search", "exact_energy", 3, 1e-9, "hexagonal", size, bond_dim)
        add("exact norm, repeated", "exact_norm", 2, 1e-9, "hexagonal", size, bond_dim)
    for size, bond_dim in [((5, 7), 3), ((8, 7), 5)] if other else [((6, 6), 4), ((6, 5), 5)]:
        name = "20 steps from bond size 1 with the norm at each, set-up included"
        add(name, "growth", 5, 1e-3, "hexagonal", size, bond_dim)
    for lattice in (square, hexagonal):
        add("belief propagation to 1e-8", "beliefs", 5, 1e-6, *lattice, 4)
        add("belief propagation to 1e-8", "beliefs", 2, 1e-6, *lattice, 8)
    add(
        "5 kicks of the Ising circuit at D = 32, and mean Z",
        "kicked_ising",
        5,
        1e-7,
        "heavy_hex",
        (4, 6) if other else (5, 5),
        1,
    )
    add("cluster update sweep, against simple update", "cluster_update", 0.33, 0.1, *square, 4)
    for bond_dim in (3, 5) if other else (4, 6):
        add(
            "CTMRG energy to 1e-06",
            "infinite",
            3,
            2e-6,
            "infinite square",
            (2, 2),
            bond_dim,
            "with_acetn",
            accuracy=1e-6,
        )
    add(
        "circuit gradient, 3 layers, repeated", "circuit_gradient", 2, 1e-8, "hexagonal", (2, 4) if other else (2, 3), 1
    )
    add("energy down to -0.596", "minimise", 3, 1e-2, "square", (6, 6), 3, goal=-0.596)
    for bond_dim, goal in ((2, -0.6602), (3, -0.6675)):
        add(
            f"energy down to {goal}",
            "minimise",
            3,
            1e-2,
            "infinite square",
            (2, 2),
            bond_dim,
            "with_varipeps",
            goal=goal,
        )
    chain, narrow, wide = ("chain", (80 if other else 100,)), ("cylinder square", (8, 4)), ("cylinder square", (6, 6))
    narrow = (narrow[0], (10, 4)) if other else narrow
    for lattice, bond_dim, within in ((chain, 128, 1e-9), (narrow, 256, 1e-5), (wide, 512, 2e-3)):
        keys = {"conserve": True, "within": within}
        add(
            "DMRG with Sz, against TeNPy",
            "ground_state",
            2,
            max(2 * within, 1e-8),
            *lattice,
            bond_dim,
            "with_tenpy",
            **keys,
        )
        add(
            "DMRG with Sz, against block2",
            "ground_state",
            1,
            max(2 * within, 1e-8),
            *lattice,
            bond_dim,
            "with_block2",
            **keys,
        )
    add("DMRG with no charges", "ground_state", 3, 2e-5, *narrow, 256, "with_tenpy", conserve=False, within=1e-5)
    for conserve, note in ((True, "with Sz"), (False, "with no charges")):
        keys = {"peer": "with_tenpy", "conserve": conserve}
        add(f"TEBD {note}, 100 steps", "quench", 2, 1e-4, "chain", (32,), 128 if conserve else 64, steps=100, **keys)
        add(f"TDVP {note}, 16 steps", "quench", 2, 2e-2, narrow[0], (5, 4), 128 if conserve else 64, steps=16, **keys)
    return rows
