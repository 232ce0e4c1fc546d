"""`ground_state` for a PEPS: imaginary time gives a cheap start, and then the energy itself is minimised.

An optimiser exploits the error of its contraction. So each step here is a few iterations and then a check at a larger
chi, which raises chi if the two disagree, and only checked states can be the result.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tnsim.engine import resize, tensor
from tnsim.engine.minimise import ENTRY, Descent, Pairs, descend, dot, flatten
from tnsim.methods.evolution import Evolution, EvolutionSpec
from tnsim.methods.landscape import EXACT, Landscape, checked, first_chi
from tnsim.methods.stage import Clock, Position
from tnsim.methods.states import State
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.peps.c4v import find_symmetry
from tnsim.peps.kets import kets_of
from tnsim.peps.state import PHYS, Peps, peps_from_arrays, reachable_dims

ITERATIONS = 10  # between checks; more where a check is not needed or costs many iterations
NOISE = 0.03  # on the start, which breaks the symmetry that the gradient would keep
TOLERANCE = 1e-8  # converged once an iteration gains less than this for each site, in units of Hamiltonian.scale
SHAKE_GAIN = 1e-6  # likewise: a converged state is shaken again for as long as that gains this much
MAX_STEPS = 200
START_SHARE = 0.25  # of max_seconds, at most, for imaginary time
MAX_CHI = 8  # times the square of the bond size
TRUSTED_GAIN = 0.3  # chi grows once its error is this share of what a step has gained


@dataclass(frozen=True)
class Search:
    state: Peps  # with all weights 1
    best: Peps
    pairs: Pairs = ()


class Variational:
    unitary = False

    def __init__(self, hamiltonian: Hamiltonian, bond_dim: int, max_seconds: float | None, seed: int) -> None:
        self.hamiltonian, self.lattice, self.seed = hamiltonian, hamiltonian.lattice, seed
        self.bond_dim, self.max_seconds = bond_dim, max_seconds
        caps = sorted({min(2, bond_dim), bond_dim})
        keys = {"bond_dim": caps, "dt": [0.1 / hamiltonian.scale], "tolerance": 1e-3, "max_steps": 100}
        self.start = Evolution(EvolutionSpec.parse({"method": "imaginary_time"} | keys), hamiltonian, "peps")
        self.symmetry = find_symmetry(hamiltonian) if bond_dim > 1 else None

    def begin(self, state: State) -> Position:
        notes = {"seconds": 0.0, "iterations": 0, "best": None}
        if isinstance(state, Peps) and state.bond_dim == self.bond_dim > 1:  # it may be better than imaginary time's
            return self._first_search(state, Clock(notes=notes))
        inner = self.start.begin(state)
        return Position(inner.work, Clock(bond_dim=inner.clock.bond_dim, notes=notes | {"start": asdict(inner.clock)}))

    def advance(self, position: Position) -> Position:
        began, clock = time.perf_counter(), position.clock
        left = (self.max_seconds or math.inf) - clock.notes["seconds"]
        if isinstance(position.work, Search):
            new = self._search(position.work, clock, began + left)
        else:
            inner = self.start.advance(Position(position.work, Clock(**clock.notes["start"])))
            clock = replace(clock, bond_dim=inner.clock.bond_dim, notes=clock.notes | {"start": asdict(inner.clock)})
            late = left < (1 - START_SHARE) * (self.max_seconds or 0)
            new = (
                self._first_search(self.start.state(inner), clock)
                if inner.clock.stopped_by or late
                else Position(inner.work, clock)
            )
        seconds = clock.notes["seconds"] + (time.perf_counter() - began) * bool(self.max_seconds)
        return Position(
            new.work, replace(new.clock, step=position.clock.step + 1, notes=new.clock.notes | {"seconds": seconds})
        )

    def _shaken(self, start: Peps, count: int) -> Peps:
        """With its tensors at full size, and some noise."""
        kets, random = kets_of(start), np.random.default_rng([self.seed, 3, count])
        dims = np.maximum(reachable_dims(self.lattice, start.site.dim, self.bond_dim), kets.dims).tolist()
        tensors = []
        for t, bonds in zip(kets.tensors, self.lattice.incident):
            shape = (start.site.dim, *[dims[bond] for bond in bonds])
            noise = random.normal(size=shape) + (0 if self.hamiltonian.is_real else 1j * random.normal(size=shape))
            noisy = tensor(noise * NOISE * (1 + 2 * bool(count)) / np.linalg.norm(noise), (PHYS, *bonds))
            tensors.append(noisy + resize(t, {bond: dims[bond] for bond in bonds}))
        weights = tuple(tensor(np.ones(dim), (bond,)) for bond, dim in enumerate(dims))
        return Peps(self.lattice, start.site, tuple(tensors), weights)

    def _first_search(self, start: Any, clock: Clock) -> Position:
        """Choose the contraction, and check the start."""
        state = self._shaken(start, 0)
        chi = first_chi(self.hamiltonian, state)
        best, energy = checked(self.hamiltonian, start, chi)
        symmetric = self.symmetry is not None and "start" in clock.notes  # a given state is kept as it is
        if self.symmetry and symmetric:
            state = replace(state, tensors=tuple(self.symmetry.start(self.bond_dim, self.seed)))
        notes = clock.notes | {"start": None, "chi": chi, "symmetric": symmetric, "steps": 0, "error": 0.0}
        notes |= {"best": energy, "shaken_at": energy, "last": None}
        stopped_by = "no_contraction" if chi is None else None
        return Position(Search(state, best), Clock(bond_dim=best.bond_dim, stopped_by=stopped_by, notes=notes))

    def _descent(
        self, search: Search, notes: dict[str, Any], deadline: float
    ) -> tuple[Peps, Descent, float, int, bool]:
        """Some iterations: where they end, the energy where they began, their count, and whether time is up."""
        symmetry, began = self.symmetry if notes["symmetric"] else None, time.perf_counter()
        landscape = Landscape(self.hamiltonian, search.state, notes["chi"], symmetry)
        objective, point = landscape.objective(), flatten(search.state.tensors, search.state.tensors)
        # The metric of a random start means nothing.
        precondition = (lambda gradient: gradient) if symmetry and not notes["steps"] else landscape.preconditioner()
        at = first = Descent(point, *objective(point), search.pairs)
        deadline, count = deadline - 2.5 * (time.perf_counter() - began), 0
        most = ITERATIONS * (4 if symmetry else 2 if notes["chi"] == EXACT else 1)
        while count < most and time.perf_counter() < deadline:
            if not (new := descend(objective, at, precondition, notes["error"] / 10 + 1e-15 * abs(at.value))):
                break
            at, count = new, count + 1
        state = replace(search.state, tensors=tuple(landscape.tensors(at.point)))
        return state, at, first.value, count, time.perf_counter() >= deadline

    def _search(self, search: Search, clock: Clock, deadline: float) -> Position:
        notes, size = dict(clock.notes), self.lattice.sites * self.hamiltonian.scale
        state, at, first, count, late = self._descent(search, notes, deadline)
        normalised, energy = checked(self.hamiltonian, state, notes["chi"])
        best, pairs = normalised if energy < notes["best"] else search.best, at.pairs
        gain, error = (first if notes["last"] is None else notes["last"]) - energy, abs(energy - at.value)
        notes |= {"best": min(energy, notes["best"]), "last": energy, "error": error}
        notes |= {"iterations": notes["iterations"] + count, "steps": notes["steps"] + 1}

        small = 2 * ITERATIONS * TOLERANCE * size
        settled = gain < small
        if EXACT < notes["chi"] < MAX_CHI * self.bond_dim**2 and error > max(TRUSTED_GAIN * gain, small):
            settled, notes["chi"] = False, round(1.25 * notes["chi"])
            if gain < 0:  # the optimiser has gone where only its own contraction looks good
                state, pairs = search.state, search.pairs
                notes |= {"last": energy + gain, "error": clock.notes["error"]}
        if settled and (notes["symmetric"] or notes["best"] < notes["shaken_at"] - SHAKE_GAIN * size):  # a saddle?
            settled, pairs, state = False, (), self._shaken(best, notes["steps"])
            notes |= {"shaken_at": notes["best"], "last": None, "symmetric": False}
        spent = notes["steps"] == MAX_STEPS and not self.max_seconds
        stopped_by = "max_seconds" if late else "converged" if settled else "max_steps" if spent else None
        remark = f"{notes['iterations']} iterations, energy_per_site {notes['best'] / self.lattice.sites:.8g}"
        return Position(
            Search(state, best, pairs), Clock(bond_dim=best.bond_dim, stopped_by=stopped_by, notes=notes, remark=remark)
        )

    def state(self, position: Position) -> State:
        return position.work.best if isinstance(position.work, Search) else self.start.state(position)

    def save(self, position: Position) -> dict[str, np.ndarray]:
        if not isinstance(search := position.work, Search):
            return self.start.save(position)
        arrays = {"pairs": np.array([[step.numpy(), change.numpy()] for step, change, _ in search.pairs])}
        for name, state in (("state", search.state), ("best", search.best)):
            tensors, weights = state.arrays()
            arrays |= {
                f"{name} {number}": array
                for number, array in enumerate([np.array(state.log_scale), *tensors, *weights])
            }
        return arrays

    def load(self, arrays: Mapping[str, np.ndarray], clock: Clock) -> Position:
        if "pairs" not in arrays:
            return self.start.load(arrays, clock)

        def state(name: str) -> Peps:
            log_scale, *own = (arrays[f"{name} {n}"] for n in range(1 + self.lattice.sites + len(self.lattice.bonds)))
            return peps_from_arrays(
                self.lattice,
                self.hamiltonian.site,
                own[: self.lattice.sites],
                own[self.lattice.sites :],
                float(log_scale),
            )

        steps = [[tensor(array, (ENTRY,)) for array in pair] for pair in arrays["pairs"]]
        return Position(Search(state("state"), state("best"), tuple((a, b, dot(a, b)) for a, b in steps)), clock)

    def fraction(self, clock: Clock) -> float | None:
        return min(clock.notes["seconds"] / self.max_seconds, 1) if self.max_seconds else None

    def report(self, clock: Clock) -> dict[str, Any]:
        notes, warnings = clock.notes, []
        if clock.stopped_by == "no_contraction":
            warnings.append(
                "this lattice allows no controlled contraction, so the state is simple update's, not optimised"
            )
        elif clock.stopped_by != "converged":
            warnings.append(f"stopped by {clock.stopped_by} after {notes['iterations']} iterations, before converging")
        return {
            "discarded_weight": 0.0,
            "iterations": notes["iterations"],
            "chi": notes["chi"] or None,
            "c4v": notes["symmetric"],
            "warnings": warnings,
        }
