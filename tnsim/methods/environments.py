"""Which environment measures a state: the cheapest controlled one that can meet the tolerance."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

from tnsim.dense.state import MEASURING_COPIES, Dense, dense_from_tensor, dense_reading, vector_bytes
from tnsim.engine import blas_threads, resources
from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.spec import Count, Positive, Spec, named
from tnsim.inputs.values import show_bytes
from tnsim.methods.states import State
from tnsim.model.lattices import Lattice
from tnsim.model.observables import Survey
from tnsim.model.readings import Reading
from tnsim.peps.boundary_reading import BoundaryContraction
from tnsim.peps.bp_reading import bp_reading
from tnsim.peps.exact import plan_exact, product_reading, state_vector, vector_work
from tnsim.peps.kets import Kets, kets_of
from tnsim.peps.ladder import chis_up_to, climb, growing_chis
from tnsim.peps.loops import graph_of
from tnsim.peps.rows import find_rows
from tnsim.peps.state import Peps

# In multiplications, of which one core does about 2e10 a second.
AFFORDABLE = 2e12  # what `auto` spends on an exact contraction, and on each chi past ALWAYS_CHI unless max_chi is given
MAX_EXACT = 1e15
ALWAYS_CHI, MAX_CHI = 64, 1024

Progress = Callable[[str], None]


class ContractionSpec(Spec):
    contraction: Annotated[str, named("auto", "exact", "boundary", "bp")] = "auto"
    chi: Count | None = None
    max_chi: Count | None = None
    tolerance: Positive = 1e-6


@dataclass(frozen=True)
class _Exact:
    work: float
    read: Callable[[], Reading]


def check_contraction(spec: ContractionSpec, lattice: Lattice, kind: str) -> None:
    if kind == "dense":
        return  # always exact, so that one changed word cross-checks any run
    if (spec.contraction == "boundary" or (spec.chi and spec.contraction == "auto")) and not find_rows(lattice):
        raise InputError(
            f"measure: a boundary contraction (or `chi`) needs a lattice with open edges that falls into rows, and "
            f"this is a {lattice}. Use contraction auto, exact or bp, without chi."
        )
    if spec.chi and spec.max_chi and spec.chi > spec.max_chi:
        raise InputError(f"measure: chi = {spec.chi} is over max_chi = {spec.max_chi}. Keep one of the two.")


def _exact(state: Peps, kets: Kets, survey: Survey, limit: float) -> _Exact:
    """The cheaper of the state vector and the network of kets and bras. Raises `TooLargeError` past `limit`."""
    options, lattice, questions = [], state.lattice, survey.questions
    size = vector_bytes(lattice, state.site, any(t.is_complex for t in kets.tensors))
    if 2 * MEASURING_COPIES * size <= resources().memory and size <= limit / 100:

        def through_vector() -> Reading:
            return dense_reading(dense_from_tensor(lattice, state.site, *state_vector(kets)), questions)

        passes = 1 + len(questions.places) + sum(map(len, questions.strings))
        options.append(_Exact(vector_work(kets) + passes * (20 * size + 5e5), through_vector))
    reason = ""
    if not options or options[0].work > 1e7 * lattice.sites:
        try:
            network = plan_exact(kets, questions, limit)
            options.append(_Exact(network.plan.work, network.read))
        except TooLargeError as error:
            reason = str(error)
    best = min(options, key=lambda option: option.work, default=None)
    if best is None or best.work > limit:
        instead = "boundary" if find_rows(lattice) else "bp (boundary needs open edges)"
        reason = reason or f"it takes {best and best.work:.0e} multiplications"
        raise TooLargeError(
            f"measure.contraction: this state is too large for an exact contraction: {reason}. Use {instead} or auto."
        )
    return best


def _boundary(
    contraction: BoundaryContraction,
    survey: Survey,
    spec: ContractionSpec,
    exact_within: Callable[[float], _Exact | None],
    first: int,
    say: Progress,
) -> Reading:
    """Climb in chi until the survey converges, or until an exact contraction is the cheaper way on."""
    budget, threads = resources().memory, resources().threads
    chis = chis_up_to(spec.chi) if spec.chi else growing_chis(first, spec.max_chi or MAX_CHI)
    if not (spec.chi or spec.max_chi):
        chis = [chi for chi in chis if chi <= ALWAYS_CHI or contraction.work(chi) <= AFFORDABLE]
    fitting = [chi for chi in chis if contraction.memory(chi, threads) <= budget]
    if spec.chi and fitting != chis:
        fitting = []

    readings, reading = climb(contraction, fitting, spec.tolerance), None
    for chi in fitting:
        if exact := exact_within((2 if reading else 3) * contraction.work(chi)):
            return exact.read()
        say(f"boundary, chi = {chi}")
        with blas_threads(1):
            reading, is_exact = next(readings)
        if is_exact or ((chi == spec.chi or not spec.chi) and survey.converged(reading)):
            return reading
    if exact := exact_within(AFFORDABLE):
        return exact.read()
    if reading is None:
        chi = spec.chi or chis[0]
        raise TooLargeError(
            f"measure: a boundary of chi = {chi} needs {show_bytes(contraction.memory(chi, threads))}, over the budget "
            f"of {show_bytes(budget)}. Lower chi or bond_dim, raise run.memory, or use contraction bp."
        )
    limit = "chi" if spec.chi else "max_chi" if fitting == chis else "run.memory"
    return replace(reading, warnings=(f"the boundary contraction stopped at chi = {reading.chi}. Raise {limit}",))


def _beliefs(state: Peps, survey: Survey, say: Progress) -> Reading:
    say("belief propagation")
    with blas_threads(1):
        return bp_reading(state, survey.questions)


def read_state(
    state: State, survey: Survey, spec: ContractionSpec, first_chi: int = 1, say: Progress = lambda _: None
) -> Reading:
    """`first_chi` skips the chis below it."""
    if isinstance(state, Dense):
        return dense_reading(state, survey.questions)
    check_contraction(spec, state.lattice, state.kind)
    automatic = spec.contraction == "auto" and not spec.chi
    if spec.contraction == "bp":
        return _beliefs(state, survey, say)
    if (automatic or spec.contraction == "exact") and state.bond_dim == 1:
        return product_reading(state, survey.questions)
    kets = kets_of(state)
    if spec.contraction == "exact":
        return _exact(state, kets, survey, MAX_EXACT).read()
    contraction = BoundaryContraction(kets, survey.questions) if find_rows(state.lattice) else None

    @functools.cache
    def exact() -> _Exact | None:
        with contextlib.suppress(TooLargeError):
            return _exact(state, kets, survey, AFFORDABLE)
        return None

    def exact_within(work: float) -> _Exact | None:
        """The search for a path is itself costly, so it starts only if a sweep's width leaves hope."""
        hopeful = (
            not contraction
            or min(contraction.narrowest() ** 2, state.site.dim ** min(state.lattice.sites, 99)) * state.lattice.sites
            < work
        )
        return found if automatic and hopeful and (found := exact()) and found.work <= work else None

    if automatic and not graph_of(state.lattice, kets.dims).has_loops:  # where both are exact
        return found.read() if (found := exact_within(1e8 * state.lattice.sites)) else _beliefs(state, survey, say)
    if contraction:
        return _boundary(contraction, survey, spec, exact_within, first_chi, say)
    if found := exact_within(AFFORDABLE):
        return found.read()
    reading = _beliefs(state, survey, say)
    fallback = (
        "belief propagation was used, because an exact contraction is not affordable and no boundary fits this "
        "lattice. It is not a controlled approximation on loops, so its error is only an estimate"
    )
    return replace(reading, warnings=(fallback, *reading.warnings))
