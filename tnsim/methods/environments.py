"""Which environment measures a state: the cheapest controlled one that can meet the tolerance."""

import bisect
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from tnsim.dense.state import MEASURING_COPIES, Dense, dense_from_tensor, dense_reading, vector_bytes
from tnsim.engine import blas_threads, resources
from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.spec import Count, Positive, Spec, named
from tnsim.inputs.values import show_bytes
from tnsim.methods.states import State
from tnsim.model.lattices import Lattice
from tnsim.model.readings import Questions, Reading
from tnsim.model.sites import ANCILLA, Site
from tnsim.model.surveys import Survey
from tnsim.mps.reading import mps_reading
from tnsim.mps.state import Mps
from tnsim.peps.bp_reading import bp_reading
from tnsim.peps.exact import ExactContraction, plan_exact, product_reading, state_vector, vector_work
from tnsim.peps.grid import cell_sides
from tnsim.peps.kets import Kets, kets_of
from tnsim.peps.ladder import (
    LONE_CHI,
    Contraction,
    WarmStart,
    chis_up_to,
    climb,
    contraction_of,
    growing_chis,
    is_lone_norm,
)
from tnsim.peps.loops import graph_of
from tnsim.peps.rows import find_rows
from tnsim.peps.state import Peps

# In multiplications, of which one core does about 2e10 a second.
AFFORDABLE = 2e12  # what `auto` spends on an exact contraction, and on each chi past ALWAYS_CHI unless max_chi is given
LAST_EFFORT, NEARLY = 1.5e13, 30  # and on each chi once the errors are within this factor of the tolerance
MAX_EXACT = 1e15
ALWAYS_CHI, MAX_CHI = 64, 1024
NORM_SHARE = 0.15  # of a climb's work, for a norm alone: one chi serves, and in a run it starts warm
REPEATS = 100  # the measurements that share a path, if one follows another
TYPICAL_CHI = 2  # times the square of the bond size, for the default tolerance

Progress = Callable[[str], None]


class ContractionSpec(Spec):
    contraction: Annotated[str, named("auto", "exact", "boundary", "bp")] = "auto"
    chi: Count | None = None
    max_chi: Count | None = None
    tolerance: Positive = 1e-6


@dataclass(frozen=True)
class ExactWay:
    work: float
    memory: float
    read: Callable[[], Reading]
    network: ExactContraction | None = None  # or else it goes through the state vector


def check_contraction(spec: ContractionSpec, lattice: Lattice, kind: str) -> None:
    if lattice.is_infinite:
        cell_sides(lattice)
        if kind != "peps" or spec.contraction in ("exact", "bp"):
            raise InputError("an infinite lattice takes state.kind peps, and measure.contraction auto or boundary.")
        return
    if kind != "peps":
        return  # always exact, so that one changed word cross-checks any run
    if (spec.contraction == "boundary" or (spec.chi and spec.contraction == "auto")) and not find_rows(lattice):
        raise InputError(
            f"measure: a boundary contraction (or `chi`) needs a lattice with open edges that falls into rows, and "
            f"this is a {lattice}. Use contraction auto, exact or bp, without chi."
        )
    if spec.chi and spec.max_chi and spec.chi > spec.max_chi:
        raise InputError(f"measure: chi = {spec.chi} is over max_chi = {spec.max_chi}. Keep one of the two.")


def exact_way(
    kets: Kets, site: Site, questions: Questions, limit: float, summed: bool = False, repeats: float = 1
) -> ExactWay:
    """The cheaper of the state vector and the network of kets and bras. Raises `TooLargeError` past `limit`."""
    options, lattice = [], kets.lattice
    size = vector_bytes(lattice, site, any(t.is_complex for t in kets.tensors))
    size *= vector_bytes(lattice, site, False) / 8 if ANCILLA in kets.tensors[0].legs else 1
    if kets.bras is None and 2 * MEASURING_COPIES * size <= resources().memory and size <= limit / 100:

        def through_vector() -> Reading:
            return dense_reading(dense_from_tensor(lattice, site, *state_vector(kets)), questions)

        passes = 1 + len(questions.places) + sum(map(len, questions.strings))
        passes = passes // 15 + 1 if summed else passes  # a sum of terms acts in a few large blocks
        options.append(
            ExactWay(vector_work(kets) + passes * (20 * size + 5e5), MEASURING_COPIES * size, through_vector)
        )
    reason = ""
    if not options or options[0].work > 1e7 * lattice.sites:
        try:
            network = plan_exact(kets, questions, limit, repeats)
            options.append(ExactWay(network.plan.work, network.plan.memory, network.read, network))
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


class _Choice:
    """The ways to measure one state, worked out as far as they are asked for."""

    def __init__(self, state: Peps, kets: Kets, survey: Survey, spec: ContractionSpec) -> None:
        self.state, self.kets, self.survey, self.spec = state, kets, survey, spec
        self.automatic = spec.contraction == "auto" and not spec.chi and not state.lattice.is_infinite
        self.boundary = contraction_of(kets, survey.questions, spec.tolerance)

    def _exact(self, limit: float, repeats: float) -> ExactWay:
        return exact_way(self.kets, self.state.site, self.survey.questions, limit, repeats=repeats)

    def exact_within(self, work: float, repeats: float = 1) -> ExactWay | None:
        """The search for a path is itself costly, so it starts only if a sweep's width leaves hope."""
        sites = self.state.lattice.sites
        width = (
            min((self.boundary.narrowest() * self.state.bond_dim) ** 2, self.state.site.dim ** min(sites, 99))
            if self.boundary
            else 0
        )
        if self.automatic and width * sites < work:
            with contextlib.suppress(TooLargeError):  # a round limit lets one search serve several calls
                found = self._exact(2.0 ** math.ceil(math.log2(work)), repeats)
                return found if found.work <= work else None
        return None

    def first(self, repeats: float = 1) -> ExactWay | Contraction | None:
        """What to start with. None is belief propagation."""
        if self.spec.contraction == "exact":
            return self._exact(MAX_EXACT, repeats)
        if self.automatic and not graph_of(self.state.lattice, self.kets.dims).has_loops:  # where both are exact
            return self.exact_within(1e8 * self.state.lattice.sites)
        return self.boundary or self.exact_within(AFFORDABLE, repeats)

    def chis(self, boundary: Contraction, first: int) -> tuple[list[int], list[int]]:
        """The chis to climb, and those of them that fit the memory budget."""
        spec, budget, threads = self.spec, float(resources().memory), resources().threads
        if is_lone_norm(self.survey.questions) and boundary.memory(LONE_CHI, threads) <= budget:
            first = max(first, LONE_CHI)
        chis = chis_up_to(spec.chi) if spec.chi else growing_chis(first, spec.max_chi or MAX_CHI)
        if not (spec.chi or spec.max_chi):
            affordable = bisect.bisect(chis, LAST_EFFORT, key=lambda chi: boundary.work(chi) * (chi > ALWAYS_CHI))
            chis = chis[: affordable or 2]
        fitting = chis[: bisect.bisect(chis, budget, key=lambda chi: boundary.memory(chi, threads))]
        if (not fitting or (spec.chi and fitting != chis)) and not self.exact_within(AFFORDABLE):
            chi = spec.chi or chis[0]
            raise TooLargeError(
                f"measure: a boundary of chi = {chi} needs {show_bytes(boundary.memory(chi, resources().threads))}, "
                f"over the budget of {show_bytes(resources().memory)}. Lower chi or bond_dim, or raise run.memory."
            )
        return chis, fitting


def _climb(choice: _Choice, boundary: Contraction, warm: WarmStart, say: Progress) -> Reading:
    """Raise chi until the survey converges, or until an exact contraction is the cheaper way on."""
    spec, (chis, fitting) = choice.spec, choice.chis(boundary, warm.chi)
    readings, done = climb(boundary, fitting, spec.tolerance, warm), list[Reading]()
    nearly = replace(choice.survey, tolerance=NEARLY * spec.tolerance)
    for chi in fitting:
        costly = not (spec.chi or spec.max_chi) and chi > ALWAYS_CHI and boundary.work(chi) > AFFORDABLE
        if costly and done[1:] and not nearly.converged(done[-1]):
            fitting = chis
            break
        ahead = (2 if done else 3) * (1 if choice.survey.questions.terms else NORM_SHARE)
        settled = warm.boundaries and not done  # a similar state took the boundary
        if not settled and (exact := choice.exact_within(ahead * boundary.work(chi))):
            return exact.read()
        say(f"boundary, chi = {chi}")
        with blas_threads(1):
            reading, is_exact = next(readings)
        done.append(replace(reading, earlier=tuple(replace(own, warm=None, earlier=()) for own in done)))
        if is_exact or ((chi == spec.chi or not spec.chi) and choice.survey.converged(reading)):
            return done[-1]
    if exact := choice.exact_within(AFFORDABLE):
        return exact.read()
    limit = "chi" if spec.chi else "max_chi" if fitting == chis else "run.memory"
    return replace(done[-1], warnings=(f"the boundary contraction stopped at chi = {done[-1].chi}. Raise {limit}",))


def read_network(
    state: Peps,
    kets: Kets,
    survey: Survey,
    spec: ContractionSpec,
    warm: WarmStart | None = None,
    say: Progress = lambda _: None,
) -> Reading | None:
    """Exactly or by a boundary, if either is affordable."""
    choice = _Choice(state, kets, survey, spec)
    if (way := choice.first(REPEATS if warm else 1)) is None:
        return None
    return way.read() if isinstance(way, ExactWay) else _climb(choice, way, warm or WarmStart(), say)


def read_state(state: State, survey: Survey, spec: ContractionSpec, warm: WarmStart | None, say: Progress) -> Reading:
    if isinstance(state, Dense):
        return dense_reading(state, survey.questions)
    if isinstance(state, Mps):
        return mps_reading(state, survey.questions)
    check_contraction(spec, state.lattice, state.kind)
    if spec.contraction != "bp":
        if state.bond_dim == 1 and spec.contraction != "boundary":
            return product_reading(state, survey.questions)
        if controlled := read_network(state, kets_of(state), survey, spec, warm, say):
            return controlled
    say("belief propagation")
    with blas_threads(1):
        reading = bp_reading(state, survey.questions)
    if spec.contraction == "bp" or not graph_of(state.lattice, state.bond_dims).has_loops:
        return reading
    fallback = (
        "belief propagation was used, because an exact contraction is not affordable and no boundary fits this "
        "lattice. It is not a controlled approximation on loops, so its error is only an estimate"
    )
    return replace(reading, warnings=(fallback, *reading.warnings))


def measurement_costs(state: Peps, survey: Survey, spec: ContractionSpec) -> dict[str, Any]:
    """From the state's shapes alone: the contraction, its likely chi, work and bytes, and the most bytes."""
    choice = _Choice(state, Kets(state.lattice, state.tensors, state.bond_dims, 0.0), survey, spec)
    way = None if spec.contraction == "bp" or state.bond_dim == 1 else choice.first()
    if isinstance(way, Contraction):
        fitting = choice.chis(way, 1)[1]
        likely = [chi for chi in fitting if spec.chi or chi <= max(TYPICAL_CHI * state.bond_dim**2, 12)] or fitting[:1]
        work, threads = sum(map(way.work, likely)), resources().threads
        if not (exact := choice.exact_within(work or AFFORDABLE)):
            sizes = {"likely": way.memory(likely[-1], threads), "most": way.memory(fitting[-1], threads)}
            return {"contraction": "boundary", "chi": likely[-1], "work": work} | sizes
        way = exact
    if way:
        return {"contraction": "exact", "chi": None, "work": way.work, "likely": way.memory, "most": way.memory}
    held = sum(t.nbytes for t in state.tensors)
    name, work = (
        ("bp", 3000 * held + 3e7 * state.lattice.sites) if state.bond_dim > 1 else ("exact", 1e6 * state.lattice.sites)
    )
    return {"contraction": name, "chi": None, "work": work, "likely": 5 * held, "most": 5 * held}
