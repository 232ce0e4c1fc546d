"""All that one measurement reports, and the values and errors that follow from an environment's reading."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tnsim.errors import InputError, about
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.lattices import Lattice
from tnsim.model.observables import EXTRAS, RESERVED, THERMAL, TOTALS, ObservableSpec, Quantity, build_quantity
from tnsim.model.readings import Questions, Reading
from tnsim.model.sites import Site

ROUNDING = 2e-14  # relative to the sum of the sizes of a value's parts


@dataclass(frozen=True)
class Result:
    """A measured number, or one for each place in `at`, or for each of `momenta`."""

    value: Any
    contraction_error: float
    contraction_converged: bool
    at: list[list[int]] | None = None
    imag: Any = None  # for an operator that is not Hermitian
    momenta: Any = None
    step_error: float | None = None  # of a derivative from a history

    def plain(self) -> dict[str, Any]:
        return {key: np.asarray(item).tolist() for key, item in vars(self).items() if item is not None}

    def scaled(self, factor: float) -> Result:
        errors = self.contraction_error * factor, self.step_error and self.step_error * factor
        return replace(self, value=self.value * factor, contraction_error=errors[0], step_error=errors[1])


@dataclass(frozen=True, eq=False)
class Survey:
    """The log norm, these quantities, and the `extras`, which are not values of operators."""

    lattice: Lattice
    quantities: tuple[Quantity, ...]
    tolerance: float
    extras: tuple[ObservableSpec, ...] = ()
    hamiltonian: Hamiltonian | None = None

    @cached_property
    def questions(self) -> Questions:
        return Questions(self.lattice, tuple(term for quantity in self.quantities for term in quantity.terms))

    @property
    def names(self) -> list[str]:
        """Of the results that a reading gives."""
        forms = ("", "_per_site")[self.lattice.is_infinite :]
        own = [quantity.name for quantity in self.quantities]
        totals = [name + form for name in TOTALS if name in (*own, "log_norm") for form in forms]
        return totals + [name for name in own if name not in TOTALS]

    def only(self, names: Sequence[str]) -> Survey:
        wanted = {*names, *[name.removesuffix("_per_site") for name in names if name in RESERVED]}
        return replace(
            self,
            quantities=tuple(quantity for quantity in self.quantities if quantity.name in wanted),
            extras=tuple(spec for spec in self.extras if spec.title in wanted),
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
            gain = quantity.derived.gain if quantity.derived else 1
            rounding = ROUNDING * (gain * bounds.max(initial=0) if quantity.combine == "each" else bounds.sum())
            share = sites if quantity.name in TOTALS or quantity.momenta is not None else 1
            result = self._judged(value.real, error, rounding, share)
            imag = None if quantity.real else value.imag
            found[quantity.name] = replace(result, at=quantity.at, imag=imag, momenta=quantity.momenta)
        found |= {f"{name}_per_site": found[name].scaled(1 / sites) for name in found.keys() & TOTALS}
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
    if derived := quantity.derived:
        value, signs = derived.function(values), np.random.default_rng(0).choice([-1, 1], len(values))
        moves = [np.abs(derived.function(values + own) - value).max(initial=0) for own in (scatter * signs, *shifts)]
        return value, min(max(moves) + derived.gain * spread.max(), derived.gain * limit.max())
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
    if hamiltonian:
        hamiltonian.require_fixed("the model that `energy` is measured with")
    quantities = {"energy": Quantity("energy", hamiltonian.terms, "sum")} if hamiltonian else {}
    extras: dict[str, ObservableSpec] = {}
    for number, spec in enumerate(observables):
        if (spec.op or "").removesuffix("_per_site") in (*TOTALS, *THERMAL[:2], "gradient", "levels"):
            continue  # they are reported where they exist, or by the run itself
        with about(f"measure.observables.{number}"):
            if spec.title in (*quantities, *extras):
                raise InputError(f"two observables are called {spec.title!r}. Give each its own `name`")
            if spec.op in EXTRAS:
                extras[spec.title] = spec
            else:
                quantities[spec.title] = build_quantity(
                    lattice, site, spec, hamiltonian.parameters if hamiltonian else {}
                )
    return Survey(lattice, tuple(quantities.values()), tolerance, tuple(extras.values()), hamiltonian)
