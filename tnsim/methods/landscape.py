"""The energy of a PEPS as the optimiser sees it, and the better estimate by which it is checked."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnsim.engine import Tensor, blas_threads, differentiate, parallel_map
from tnsim.engine.minimise import Objective, flatten, unflatten
from tnsim.errors import TooLargeError
from tnsim.methods.energy import boundary_energy, exact_energy, exact_energy_way, questions_of
from tnsim.methods.environments import ContractionSpec
from tnsim.methods.measurement import take_survey
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.surveys import build_survey
from tnsim.peps.boundary import Boundary
from tnsim.peps.kets import bare_kets
from tnsim.peps.ladder import contraction_of
from tnsim.peps.metric import inverse_metric
from tnsim.peps.state import Peps
from tnsim.peps.symmetric_ctmrg import symmetric_energy
from tnsim.peps.symmetry import Symmetry

EXACT = 0  # in place of a chi; None stands for no controlled contraction at all
MAX_EXACT_WORK = 1e11  # multiplications for one energy, where there is no boundary
CHECK_FACTOR = 1.6  # on chi
ERROR_SHARE = 0.2  # of an error bar, which is about ten times the true error
DRIFTS = 5e-5, 5e-3  # tolerances. An energy is far better than its environment, which settles on under the tape
HARMLESS_TAIL = 1e-4  # for each site
HARDER = 2.5  # a point whose boundaries lose this many times more than the first's is out of bounds


def first_chi(hamiltonian: Hamiltonian, state: Peps) -> int | None:
    kets, questions, lattice = bare_kets(state), questions_of(hamiltonian), state.lattice
    contraction = contraction_of(kets, questions)
    # With less than this, the optimiser of an infinite square lattice soon runs away from the true energy.
    crowded = lattice.is_infinite and max(map(len, lattice.incident)) > 3
    chi = max(8, (1 + crowded) * state.bond_dim**2) if contraction else None
    if not lattice.is_infinite:
        with contextlib.suppress(TooLargeError):
            exact_energy_way(kets, hamiltonian, 3 * contraction.work(chi) if contraction and chi else MAX_EXACT_WORK)
            return EXACT
    return chi


def checked(hamiltonian: Hamiltonian, state: Peps, chi: int | None) -> tuple[Peps, float]:
    """The state normalised, and the most that its energy may be, by a better contraction than the optimiser's."""
    keys = {"chi": round(CHECK_FACTOR * chi)} if chi else {"contraction": "exact" if chi == EXACT else "bp"}
    survey = build_survey(state.lattice, state.site, None if chi == EXACT else hamiltonian, (), 1e-6)
    found, sites = take_survey(state, survey, ContractionSpec.parse(keys)), state.lattice.sites
    if chi == EXACT:
        energy = exact_energy(bare_kets(state), hamiltonian, math.inf)
    else:
        energy = sites * (found["energy_per_site"].value + ERROR_SHARE * found["energy_per_site"].contraction_error)
    return replace(state, log_scale=state.log_scale - sites * found["log_norm_per_site"].value), energy


def checked_in(symmetry: Symmetry, state: Peps, chi: int) -> float:
    """A quicker check, which takes the environment to be as symmetric as the state."""
    with blas_threads(1):
        return symmetric_energy(symmetry, symmetry.one_tensor(state.tensors), round(CHECK_FACTOR * chi), {})


@dataclass(frozen=True)
class Landscape:
    """Around `state`, whose weights are 1. A point is all its tensors as one vector, kept inside any `symmetry`."""

    hamiltonian: Hamiltonian
    state: Peps
    chi: int
    symmetry: Symmetry | None
    gain: float = 0.0  # what a step may gain for each site, in units of Hamiltonian.scale

    def point(self, tensors: list[Tensor]) -> Tensor:
        return flatten(
            self.symmetry.spread(self.symmetry.one_tensor(tensors)) if self.symmetry else tensors, self.state.tensors
        )

    def tensors(self, point: Tensor) -> list[Tensor]:
        return unflatten(point, self.state.tensors)

    def objective(self) -> Objective:
        """Each call starts from the last one's environment. The shares of the energy have a tape and a thread each."""
        contraction = contraction_of(bare_kets(self.state), questions_of(self.hamiltonian)) if self.chi else None
        memos: list[Any] = [{} for _ in range(contraction.shares if contraction else 1)]
        tails: list[float] = []
        threaded = len(memos) > 1 and contraction is not None and contraction.gains_from_threads(self.chi)

        def share(number: int, tensors: list[Tensor]) -> Any:
            if self.symmetry:
                return symmetric_energy(self.symmetry, self.symmetry.one_tensor(tensors), self.chi, memos[0])
            kets = bare_kets(replace(self.state, tensors=tuple(tensors)), weighted=False)
            if self.chi == EXACT:
                return exact_energy(kets, self.hamiltonian, math.inf)
            return boundary_energy(
                kets, self.hamiltonian, self.chi, memos[number], number, float(np.clip(500 * self.gain, *DRIFTS))
            )

        def objective(point: Tensor) -> tuple[float, Tensor]:
            tensors, before = self.tensors(point), [dict(memo) for memo in memos]
            with blas_threads(1) if threaded else contextlib.nullcontext():
                parts = parallel_map(
                    lambda n: differentiate(functools.partial(share, n), tensors), range(len(memos)), threaded
                )
            # The energy ignores much that makes a state hard to contract, and there the contraction's error beckons.
            tails.append(sum(own.tail for memo in memos for own in memo.values() if isinstance(own, Boundary)))
            if tails[-1] > HARDER * max(tails[0], HARMLESS_TAIL * self.state.lattice.sites):
                memos[:] = before
                return math.inf, point
            gradients = [self.point(own) for _, own in parts]
            return sum(value for value, _ in parts), sum(gradients[1:], gradients[0])

        return objective

    def preconditioner(self) -> Callable[[Tensor], Tensor]:
        metric = inverse_metric(self.state)
        return lambda gradient: self.point(metric(self.tensors(gradient)))
