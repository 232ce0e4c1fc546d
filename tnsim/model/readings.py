"""The questions that a measurement asks of an environment, and the form of its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tnsim.errors import NumericalError
from tnsim.model.lattices import Lattice
from tnsim.model.sites import String
from tnsim.model.terms import Term, real_if_possible


def real_factors(operators: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The same product, with the factors of i moved so that, as in Sy Sy, a real one stays in real arithmetic."""
    imaginary = [not op.real.any() and op.imag.any() for op in operators]
    factors = [op.imag if own else op for op, own in zip(operators, imaginary)]
    return [real_if_possible(factors[0] * 1j ** (sum(imaginary) % 4)), *factors[1:]]


def draw(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A column for each row, with probabilities in proportion to these weights."""
    sums = np.cumsum(weights, axis=1)
    return (sums <= random.random((len(sums), 1)) * sums[:, -1:]).sum(axis=1)


@dataclass(frozen=True, eq=False)
class Questions:
    """The value of each term at each of its places. Sites and bonds are served by shared density matrices."""

    lattice: Lattice
    terms: tuple[Term, ...] = ()

    @cached_property
    def sites(self) -> list[int]:
        return sorted({site for term in self.terms if len(term.operators) == 1 for site in term.places[:, 0].tolist()})

    @cached_property
    def bonds(self) -> list[int]:
        return sorted({bond for term in self.terms for bond in term.bonds.tolist() if bond >= 0})

    @cached_property
    def strings(self) -> list[String]:
        """The products at all other places."""
        return [
            dict(zip(place, real_factors(term.operators)))
            for term in self.terms
            if len(term.operators) > 1
            for place in term.places[term.bonds < 0].tolist()
        ]

    @cached_property
    def places(self) -> list[list[int]]:
        """The sites of each density matrix that is needed: first for `sites`, then for `bonds`."""
        return [[site] for site in self.sites] + [self.lattice.pairs[bond] for bond in self.bonds]

    @cached_property
    def bounds(self) -> np.ndarray:
        """The largest size that each value can have."""
        return np.repeat([term.bound for term in self.terms], [len(term.places) for term in self.terms])

    @cached_property
    def weights(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The sum of all the terms, as a matrix on each of `places` and a coefficient for each of `strings`."""
        numbers = {
            key: n for n, key in enumerate([*[("site", s) for s in self.sites], *[("bond", b) for b in self.bonds]])
        }
        matrices, coefficients = [np.zeros(())] * len(numbers), []
        for term in self.terms:
            for place, bond, coefficient in zip(term.places.tolist(), term.bonds.tolist(), term.coefficients):
                if len(place) > 1 and bond < 0:
                    coefficients.append(coefficient)
                    continue
                number = numbers[("site", place[0]) if bond < 0 else ("bond", bond)]
                matrix = term.matrix if place == self.places[number] else np.kron(*term.operators[::-1])
                matrices[number] = real_if_possible(matrices[number] + coefficient * matrix)
        return matrices, np.array(coefficients)

    def typical(self, errors: np.ndarray) -> np.ndarray:
        """For each value, the usual size of these errors among the values of its term or, if those are few, of all."""
        counts = [len(term.places) for term in self.terms]
        squares = np.abs(errors) ** 2 / np.maximum(self.bounds, 1e-300) ** 2
        means = [
            (part if len(part) > 4 else squares).mean()
            for part in np.split(squares, np.cumsum(counts))[:-1]
            if len(part)
        ]
        return np.sqrt(np.repeat(means, [count for count in counts if count])) * self.bounds

    def values(self, densities: Sequence[np.ndarray], strings: Sequence[complex]) -> np.ndarray:
        """One value for each place of each term, from the answers for `places` and for `strings`.

        A density matrix has its ket axes first, and need not be normalised.
        """
        on_sites, on_bonds = (
            _unit_trace(np.array(part)) for part in (densities[: len(self.sites)], densities[len(self.sites) :])
        )
        far, parts = iter(strings), [np.zeros(0, dtype=complex)]
        for term in self.terms:
            if len(term.operators) == 1:
                parts.append(
                    np.einsum("npq,qp->n", on_sites[np.searchsorted(self.sites, term.places[:, 0])], term.matrix)
                )
                continue
            values, near = np.zeros(len(term.places), dtype=complex), term.bonds >= 0
            if near.any():
                rho = on_bonds[np.searchsorted(self.bonds, term.bonds[near])]
                forward = self.lattice.bonds[term.bonds[near], 0] == term.places[near, 0]
                both = [np.einsum("npq,qp->n", rho, np.kron(*term.operators[::way])) for way in (1, -1)]
                values[near] = np.where(forward, *both)
            values[~near] = [next(far) for _ in range(np.count_nonzero(~near))]
            parts.append(values)
        return np.concatenate(parts)


def _unit_trace(densities: np.ndarray) -> np.ndarray:
    if not len(densities):
        return densities
    size = round(densities[0].size ** 0.5)
    densities = densities.reshape(-1, size, size).astype(complex)
    traces = np.trace(densities, axis1=1, axis2=2)
    if not (np.isfinite(densities).all() and traces.all()):
        raise NumericalError("a density matrix is zero or not finite. Check the state, or raise measure.chi.")
    densities = densities / traces[:, None, None]
    return (densities + densities.conj().mT) / 2  # what is not Hermitian is the contraction's error


@dataclass(frozen=True, eq=False)
class Reading:
    """An environment's answers, and how far they may be from the exact contraction.

    Each of `shifts` is a plausible error of all the values at once, so its parts can cancel in a sum. `scatter` is
    an error of each value that adds up as if with random signs, and `spread` one that adds up in full.
    """

    contraction: str
    log_norm: float
    values: np.ndarray
    log_norm_error: float = 0.0
    shifts: tuple[np.ndarray, ...] = ()
    scatter: np.ndarray | float = 0.0
    spread: np.ndarray | float = 0.0
    chi: int | None = None
    warnings: tuple[str, ...] = ()
    correlation_length: Callable[[], float] | None = None
    earlier: tuple[Reading, ...] = ()  # at smaller chi
    warm: Any = None  # the environment's own: what gives the measurement of a similar state a head start
