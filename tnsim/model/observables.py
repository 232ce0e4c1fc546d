"""The quantities that a user asks for, and their values and errors from a reading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tnsim.errors import InputError
from tnsim.inputs.spec import Count, ListOf, Spec, named
from tnsim.model.hamiltonians import Hamiltonian, ModelSpec, TermSpec, about, build_hamiltonian
from tnsim.model.lattices import Lattice
from tnsim.model.readings import Questions, Reading
from tnsim.model.sites import Site
from tnsim.model.terms import At, Operators, Term, find_places, make_terms

TOTALS = ("energy", "log_norm")
SPECIAL = ("gradient", "correlation_length")  # observables that are not values of operators
RESERVED = (
    *("status", "remark", "folder", "contraction_converged", "samples", "failed", "unfinished", "unconverged", "walk"),
    *SPECIAL,
    *TOTALS,
    "energy_per_site",
    "log_norm_per_site",
    "stage",
    "step",
    "time",
    "bond_dim",
    "discarded_weight",
)
ROUNDING = 2e-14  # relative to the sum of the sizes of a value's parts


def _name(value: Any) -> str:
    name = str(value).strip()
    if not 0 < len(name) <= 200 or not name.isprintable() or name[0] in "=+-@":  # a spreadsheet would run a formula
        raise InputError("a name is one line of up to 200 characters that does not begin with =, +, - or @")
    return name


class ObservableSpec(Spec):
    op: Operators | None = None
    terms: ListOf[TermSpec] = []  # a weighted sum of products, in place of one
    name: Annotated[str, BeforeValidator(_name)] | None = None
    at: At | None = None
    line: Annotated[Count, Field(le=400)] | None = (
        None  # the pairs from the site `at` to its copies, this many cells out
    )
    along: Annotated[str, named("x", "y")] = "x"
    reduce: Annotated[str, named("mean", "staggered", "abs_mean")] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.op) == bool(self.terms) or (self.terms and (not self.name or self.at or self.reduce)):
            raise InputError("give `op`, or else a `name` and `terms`, each with its own `at`")
        return self


Observable = Annotated[
    ObservableSpec, BeforeValidator(lambda value: {"op": value} if isinstance(value, str) else value)
]


@dataclass(frozen=True)
class Result:
    """A measured number, or one for each place in `at`."""

    value: Any
    contraction_error: float
    contraction_converged: bool
    at: list[list[int]] | None = None
    imag: Any = None  # for an operator that is not Hermitian

    def plain(self) -> dict[str, Any]:
        return {key: np.asarray(item).tolist() for key, item in vars(self).items() if item is not None}


@dataclass(frozen=True, eq=False)
class Quantity:
    """The values of some terms, times their coefficients: each alone, their `sum`, or the sum of their sizes."""

    name: str
    terms: tuple[Term, ...]
    combine: str = "each"  # each, sum or abs_sum
    real: bool = True
    at: list[list[int]] | None = None

    @cached_property
    def coefficients(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(term.coefficients for term in self.terms)])


def _line(lattice: Lattice, site: Site, spec: ObservableSpec, name: str) -> Quantity:
    operators, (starts, _) = tuple(map(site.operator, str(spec.op).split())), find_places(lattice, spec.at or [0], 1)
    if not lattice.is_infinite or lattice.coordinates is None or len(operators) != 2 or len(starts) != 1 or spec.reduce:
        raise InputError(
            "`line` takes two operators, one site in `at` and an infinite lattice. Otherwise list the places"
        )
    if spec.along == "y" and lattice.cell and len(lattice.cell.vectors) == 1:
        raise InputError("a chain has no y. Remove `along`")
    (x, y, inside), (dx, dy) = lattice.coordinates[starts[0, 0]].tolist(), (1, 0) if spec.along == "x" else (0, 1)
    places = np.array(
        [[starts[0, 0], lattice.site_at(x + n * dx, y + n * dy, inside)] for n in range(1, (spec.line or 0) + 1)]
    )
    term = Term(operators, places, np.ones(len(places)), np.full(len(places), -1))
    return Quantity(name, (term,), "each", term.is_hermitian)


def _observable(lattice: Lattice, site: Site, spec: ObservableSpec, parameters: Mapping[str, complex]) -> Quantity:
    name = str(spec.name or spec.op)
    if name in RESERVED:
        raise InputError(f"the name {name} is taken by a built-in result or column. Choose another")
    if spec.op is None:
        model = ModelSpec(kind="custom", site=site.name, terms=spec.terms)
        return Quantity(name, build_hamiltonian(lattice, model, parameters, name).terms, "sum")
    if spec.line:
        return _line(lattice, site, spec, name)
    places = find_places(lattice, spec.at, len(spec.op.split()))[0]
    if spec.reduce and not len(places):
        raise InputError("there are no places to average over. Change `at`")
    weights = np.full(len(places), 1 / len(places) if spec.reduce else 1.0)
    if spec.reduce == "staggered":
        if lattice.sublattice is None:
            raise InputError("staggered needs a bipartite lattice. Use abs_mean")
        weights = weights * lattice.sublattice[places[:, 0]]
    terms = tuple(make_terms(lattice, site, spec.op, spec.at, weights))
    real = all(term.is_hermitian for term in terms)
    if spec.reduce:
        return Quantity(name, terms, *(("abs_sum", True) if spec.reduce == "abs_mean" else ("sum", real)))
    return Quantity(name, terms, "each", real, (places % lattice.sites).tolist())


@dataclass(frozen=True, eq=False)
class Survey:
    """All that one measurement reports: the log norm, and these quantities."""

    lattice: Lattice
    quantities: tuple[Quantity, ...]
    tolerance: float
    wants_length: bool = False

    @cached_property
    def questions(self) -> Questions:
        return Questions(self.lattice, tuple(term for quantity in self.quantities for term in quantity.terms))

    @property
    def names(self) -> list[str]:
        forms = ("", "_per_site")[self.lattice.is_infinite :]
        own = [quantity.name for quantity in self.quantities]
        totals = [name + form for name in TOTALS if name in (*own, "log_norm") for form in forms]
        return totals + [name for name in own if name not in TOTALS]

    def only(self, names: Sequence[str]) -> "Survey":
        wanted = {*names, *[name.removesuffix("_per_site") for name in names if name in RESERVED]}
        return replace(
            self,
            quantities=tuple(quantity for quantity in self.quantities if quantity.name in wanted),
            wants_length=False,
        )

    def results(self, reading: Reading) -> dict[str, Result]:
        sites = self.lattice.sites
        rounding = ROUNDING * (sites + abs(reading.log_norm))
        found = {"log_norm": self._judged(reading.log_norm, reading.log_norm_error, rounding, sites)}
        start = 0
        for quantity in self.quantities:
            part = slice(start, start := start + len(quantity.coefficients))
            bounds = np.abs(quantity.coefficients) * self.questions.bounds[part]
            value, error = _combined(quantity, reading, part, bounds)
            rounding = ROUNDING * (bounds.max(initial=0) if quantity.combine == "each" else bounds.sum())
            result = self._judged(value.real, error, rounding, sites if quantity.name in TOTALS else 1)
            found[quantity.name] = replace(result, at=quantity.at, imag=None if quantity.real else value.imag)
        for name in found.keys() & TOTALS:
            whole = found[name]
            found[f"{name}_per_site"] = replace(
                whole, value=whole.value / sites, contraction_error=whole.contraction_error / sites
            )
        return {name: found[name] for name in self.names}

    def _judged(self, value: Any, error: float, rounding: float, share: int) -> Result:
        # Rounding is part of the error, but no larger chi would lessen it.
        return Result(
            value if np.ndim(value) else float(value), float(error + rounding), bool(error / share <= self.tolerance)
        )

    def converged(self, reading: Reading) -> bool:
        return all(result.contraction_converged for result in self.results(reading).values())


def _combined(quantity: Quantity, reading: Reading, part: slice, bounds: np.ndarray) -> tuple[Any, float]:
    """A quantity's value and its error."""
    values = quantity.coefficients * reading.values[part]
    shifts = [quantity.coefficients * shift[part] for shift in reading.shifts]
    scatter, spread = (
        np.abs(quantity.coefficients) * (own[part] if isinstance(own, np.ndarray) else own)
        for own in (reading.scatter, reading.spread)
    )
    limit = bounds + np.abs(values)  # no error is larger than this
    if quantity.combine == "each":
        errors = np.abs([scatter, *shifts]).max(axis=0) + spread
        return values, float(np.minimum(errors, limit).max(initial=0))
    if quantity.combine == "abs_sum":
        values, shifts = np.abs(values), [np.abs(shift) for shift in shifts]
    # The parts of a shift may cancel by chance, so their sum counts as no smaller than that of random signs.
    error = (
        max(max(abs(shift.sum()), np.linalg.norm(shift)) for shift in [np.linalg.norm(scatter), *shifts]) + spread.sum()
    )
    return values.sum(), float(min(error, limit.sum()))


def build_survey(
    lattice: Lattice,
    site: Site,
    hamiltonian: Hamiltonian | None,
    observables: Sequence[ObservableSpec],
    tolerance: float,
) -> Survey:
    quantities = {"energy": Quantity("energy", hamiltonian.terms, "sum")} if hamiltonian else {}
    wants_length = any(spec.op == "correlation_length" for spec in observables)
    if wants_length and not lattice.is_infinite:
        raise InputError("measure.observables: correlation_length needs `boundary: infinite`.")
    for number, spec in enumerate(observables):
        if spec.op in (*TOTALS, "energy_per_site", "log_norm_per_site", *SPECIAL):
            continue
        with about(f"measure.observables.{number}"):
            quantity = _observable(lattice, site, spec, hamiltonian.parameters if hamiltonian else {})
            if quantities.setdefault(quantity.name, quantity) is not quantity:
                raise InputError(f"two observables are called {quantity.name!r}. Give each its own `name`")
    return Survey(lattice, tuple(quantities.values()), tolerance, wants_length)
