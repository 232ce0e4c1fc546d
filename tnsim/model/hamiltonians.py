"""The Hamiltonian that a model gives on a lattice."""

import functools
import hashlib
import itertools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tnsim.errors import InputError, about
from tnsim.model.lattices import Lattice
from tnsim.model.models import ModelRequest, ModelSpec
from tnsim.model.sites import Site, find_site
from tnsim.model.terms import Term, coupling_values, find_places, is_table, make_terms


@dataclass(frozen=True, eq=False, repr=False)
class Hamiltonian:
    """A sum of terms. `drawn` holds the random couplings, by key."""

    lattice: Lattice
    site: Site
    terms: tuple[Term, ...]
    drawn: Mapping[str, list[float]]
    parameters: Mapping[str, complex]
    at_time: Callable[[float], Hamiltonian] | None = None  # if a coupling varies; the terms are those of time 0
    times: tuple[float, ...] = ()  # of its tables

    def __repr__(self) -> str:
        labels = list(dict.fromkeys(term.label for term in self.terms))
        shown = " + ".join(labels[:12]) + (f" + {len(labels) - 12} more" if len(labels) > 12 else "")
        return f"H = {shown or 0}".replace("+ -", "- ") + " at time 0" * bool(self.at_time)

    def products(self) -> list[tuple[dict[int, np.ndarray], complex]]:
        """Each term at each place: the operator on each of its sites, and the coefficient."""
        return [
            (dict(zip(place, term.operators)), coefficient)
            for term in self.terms
            for place, coefficient in zip(term.places.tolist(), term.coefficients)
        ]

    def product_energies(self, vectors: np.ndarray) -> np.ndarray:
        """The value of every term at every place, in the product state with these normalised vectors.

        Operators that anticommute count with `Term.phases`, which serves tests of symmetry but is no energy.
        """
        parts = [np.zeros(0)]
        for term in self.terms:
            values = term.coefficients * term.phases
            for operator, sites in zip(term.operators, term.places.T % self.lattice.sites):
                values = values * np.einsum("np,pq,nq->n", vectors[sites].conj(), operator, vectors[sites])
            parts.append(values)
        return np.concatenate(parts)

    @cached_property
    def bound(self) -> float:
        """No energy is larger in size."""
        return float(sum(np.abs(term.coefficients).sum() * term.bound for term in self.terms))

    @cached_property
    def digest(self) -> str:
        arrays = [array for term in self.terms for array in (*term.operators, term.places, term.coefficients)]
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def probes(self) -> np.ndarray:
        """Two random product states. Such states span all operators, so what holds for these holds for H."""
        vectors = np.random.default_rng(0).normal(size=(2, self.lattice.sites, self.site.dim, 2)) @ [1, 1j]
        return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)

    def require_fixed(self, what: str) -> None:
        if self.at_time:
            raise InputError(
                f"{what} needs fixed couplings. Keep tables of times to a timed stage's `model`, or to `evolve`"
            )

    @cached_property
    def is_real(self) -> bool:
        """Whether each term is real, given that every operator is either real or imaginary."""
        phases = [1j ** sum(bool(op.imag.any()) for op in term.operators) for term in self.terms]
        return not any((term.coefficients * phase).imag.any() for term, phase in zip(self.terms, phases))

    @cached_property
    def is_classical(self) -> bool:
        """Whether all of its operators commute, so that a Trotter step of any length is exact."""
        distinct = {op.tobytes(): op for term in self.terms for op in term.operators}.values()
        return all(np.array_equal(a @ b, b @ a) for a, b in itertools.combinations(distinct, 2))

    @cached_property
    def scale(self) -> float:
        """The typical energy of a site's terms or a bond's, whichever is larger. A Heisenberg bond with J = 1 has 1."""
        return max((float(np.mean(sizes)) for sizes in self._strengths), default=1.0)

    @cached_property
    def slow_scale(self) -> float:
        """That of most bonds, which strong fields or a few strong bonds must not hide from a test of convergence."""
        return statistics.median(self._strengths[-1]) if self._strengths else 1.0

    @cached_property
    def _strengths(self) -> list[list[float]]:
        """Of each site with terms, if any has, and then of each larger place."""
        strengths: dict[tuple[int, ...], float] = {}
        for term in self.terms:
            if any(np.ptp(np.diag(op)) or (op - np.diag(np.diag(op))).any() for op in term.operators):  # no constant
                sizes = np.abs(term.coefficients) * term.bound * 4 / 3
                for place, size in zip(map(tuple, np.sort(term.places).tolist()), sizes.tolist()):
                    strengths[place] = strengths.get(place, 0) + size
        by_width = [[size for place, size in strengths.items() if size and (len(place) > 1) == wide] for wide in (0, 1)]
        return list(filter(None, by_width))


def _label(op: str, at: Any, values: np.ndarray) -> str:
    where = at if isinstance(at, str) else f"{len(values)} place{'s' * (len(values) != 1)}"
    size = f"{values[0]:.6g}" if (values == values[0]).all() else "c(i)"
    return f"{f'({size})' if 'j' in size else size} {op} on {where}"


def _check_hermitian(hamiltonian: Hamiltonian, where: str) -> None:
    if all(term.is_hermitian and not term.coefficients.imag.any() for term in hamiltonian.terms):
        return
    for values in map(hamiltonian.product_energies, hamiltonian.probes()):
        if abs(values.imag.sum()) > 1e-10 * np.linalg.norm(values.imag) + 1e-14 * np.linalg.norm(values):
            raise InputError(
                f"{where}: the Hamiltonian is not Hermitian. Add each term's conjugate (Sm Sp beside Sp Sm, with the "
                f"conjugate coefficient), and keep the couplings real. It is {hamiltonian}."
            )


def _sum_of_terms(
    lattice: Lattice, spec: ModelSpec, parameters: Mapping[str, complex], where: str, time: float = 0.0
) -> Hamiltonian:
    site = find_site(spec.site)
    couplings = dict(spec) | {f"terms.{number}.coeff": term.coeff for number, term in enumerate(spec.terms)}
    custom = [(1, (f"terms.{number}.coeff",), term.op, term.at) for number, term in enumerate(spec.terms)]
    terms: list[Term] = []
    drawn: dict[str, list[float]] = {}
    for sign, keys, op, at in (*spec.recipes, *custom):
        if couplings[keys[0]] == 0 and not keys[0].startswith("terms"):
            continue
        own_key = f"{where}.{keys[0].removesuffix('.coeff')}"
        with about(own_key):
            values = np.full(len(find_places(lattice, at, len(op.split()))[0]), float(sign))
        for key in keys:
            with about(f"{where}.{key}"):
                stream = f"{key} at next_bonds" if at == "next_bonds" and key == "delta" else key
                factor = coupling_values(couplings[key], len(values), parameters, spec.seed, stream, time)
            values = values * factor
            if isinstance(couplings[key], dict) and not is_table(couplings[key]):
                drawn[stream] = factor.tolist()
        with about(own_key):
            label = _label(op, at or ("sites", "bonds")[len(op.split()) - 1], values) if values.any() else ""
            terms += [term for term in make_terms(lattice, site, op, at, values, label) if term.coefficients.any()]
    if spec.kind == "custom" and not spec.terms:
        raise InputError(f"{where}: a custom model needs `terms`, as in [{{op: Z Z, at: bonds, coeff: 1}}].")
    return Hamiltonian(lattice, site, tuple(terms), drawn, parameters)


def build_hamiltonian(
    lattice: Lattice, spec: ModelSpec, parameters: Mapping[str, complex], where: str = "model"
) -> Hamiltonian:
    at_time = functools.partial(_sum_of_terms, lattice, spec, parameters, where)
    tables = filter(is_table, (*dict(spec).values(), *[term.coeff for term in spec.terms]))
    built, times = at_time(0.0), tuple(sorted({time for table in tables for time in table["times"]}))
    for own in (built, *map(at_time, times[:: 1 + len(times) // 20])):
        _check_hermitian(own, where)
    return replace(built, at_time=at_time, times=times) if times else built


def term_slopes(lattice: Lattice, spec: ModelSpec, parameters: Mapping[str, complex]) -> dict[str, list[Term]]:
    """The Hamiltonian's derivative by each parameter. A term is at most quadratic in one, so a difference is exact."""
    used = {
        value.removeprefix("-")
        for value in (*dict(spec).values(), *[term.coeff for term in spec.terms])
        if isinstance(value, str)
    }
    slopes: dict[str, list[Term]] = {name: [] for name in parameters}
    for name in used.intersection(parameters):
        own = spec.model_copy(update={"kind": "", "terms": [t for t in spec.terms if t.coeff in (name, f"-{name}")]})
        sums: dict[bytes, Term] = {}
        for shift in (1, -1):
            for term in _sum_of_terms(lattice, own, {**parameters, name: parameters[name] + shift}, "model").terms:
                key = b"".join(array.tobytes() for array in (*term.operators, term.places))
                before = sums[key].coefficients if key in sums else 0
                sums[key] = replace(term, coefficients=before + term.coefficients * shift / 2)
        slopes[name] = [term for term in sums.values() if term.coefficients.any()]
    return slopes


def hamiltonian(
    lattice: Lattice, kind: str, parameters: Mapping[str, complex] | None = None, **keys: Any
) -> Hamiltonian:
    """A Hamiltonian from the keys of a configuration's `model` section, as in `hamiltonian(lattice, "ising", hx=2)`."""
    request = ModelRequest.parse({"model": {"kind": kind, **keys}, "parameters": parameters})
    return build_hamiltonian(lattice, request.model, request.parameters)
