"""Exact time steps, and steps toward the ground state, on a state vector."""

import cmath
import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tnsim.dense.operator import dense_operator
from tnsim.dense.state import Dense, check_room, vector_bytes
from tnsim.engine import norm, resources, tensor
from tnsim.engine.krylov import exponential, lowest
from tnsim.model.hamiltonians import Hamiltonian

FEWEST_VECTORS, MOST_VECTORS = 8, 24
SPARE_VECTORS = 5  # for applying the Hamiltonian
RESTARTS = 4  # in one step toward the ground state


def check_krylov_room(hamiltonian: Hamiltonian, is_complex: bool) -> None:
    check_room(hamiltonian.lattice, hamiltonian.site, is_complex, FEWEST_VECTORS * 4 // 3 + SPARE_VECTORS)


class DenseStepper:
    longest_step = np.inf

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        self.hamiltonian = hamiltonian
        self._operator = functools.cache(functools.partial(dense_operator, hamiltonian))

    def _vectors(self) -> int:
        room = resources().memory / vector_bytes(self.hamiltonian.lattice, self.hamiltonian.site, is_complex=True)
        return int(np.clip((room - SPARE_VECTORS) * 3 / 4, FEWEST_VECTORS, MOST_VECTORS))

    def begin(self, state: Dense, settle: bool = True) -> Dense:
        return self.load(self.save(state))  # one order in memory, so that a resumed run has the same last digits

    def step(self, state: Dense, factor: complex, cap: int | None) -> tuple[Dense, np.ndarray]:
        """Apply exp(factor * H). Nothing is discarded."""
        operator = self._operator(state.device)
        vector, log_norm = exponential(operator, state.vector, factor, self._vectors())
        if factor.imag:
            vector = vector * cmath.exp(1j * factor.imag * operator.constant)
        log_scale = state.log_scale + log_norm + factor.real * operator.constant
        return replace(state, vector=vector / norm(vector), log_scale=log_scale), np.zeros(0)

    def shaken(self, state: Dense, seed: int) -> Dense:
        """With a random part, so that it overlaps the ground state whatever its symmetry."""
        noise = np.random.default_rng([seed, 2]).normal(size=state.amplitudes().shape)
        return self.load(
            {"amplitudes": state.amplitudes() + 0.1 * noise / np.linalg.norm(noise), "log_scale": np.zeros(())}
        )

    def descend(self, state: Dense, tolerance: float) -> tuple[Dense, float]:
        """Some Lanczos iterations. Returns the best state, and the norm of (H - E) on it."""
        vector, _, residual = lowest(self._operator(state.device), state.vector, self._vectors(), RESTARTS, tolerance)
        return replace(state, vector=vector), residual

    def change(self, before: Dense, after: Dense) -> float:
        return float(norm(after.vector - before.vector).item()) / before.lattice.sites**0.5

    def bond_dim(self, state: Dense) -> None:
        return None

    finish = begin

    def save(self, state: Dense) -> dict[str, np.ndarray]:
        return {"amplitudes": state.amplitudes(), "log_scale": np.array(state.log_scale)}

    def load(self, arrays: Mapping[str, np.ndarray]) -> Dense:
        lattice, site = self.hamiltonian.lattice, self.hamiltonian.site
        vector = tensor(arrays["amplitudes"].reshape([site.dim] * lattice.sites), range(lattice.sites))
        return Dense(lattice, site, vector, float(arrays["log_scale"]))
