"""Boundary contractions at growing chi, each with an error from how it differs from those before.

If the error has fallen by a ratio r since an earlier chi, what is left is r / (1 - r) times the difference. Values
converge too unevenly to give r, so it comes from the boundaries' Schmidt weights, as the root of the ratio of their
tails. The margins were chosen on 120 states against exact contraction; docs/accuracy.md has the outcome.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tnsim.engine import from_arrays, resources, to_arrays
from tnsim.model.readings import Questions, Reading
from tnsim.peps.boundary import Boundary
from tnsim.peps.boundary_reading import Boundaries, BoundaryContraction, Rung
from tnsim.peps.exact import rounding_noise
from tnsim.peps.infinite_reading import InfiniteContraction
from tnsim.peps.kets import Kets
from tnsim.peps.rows import find_rows

SMALLEST_TRUSTED = 4  # below this chi, differences say nothing
# By the number of earlier chis: the margins on the differences to them, and the least share of the last difference.
MARGINS, LEAST_SHARE = {1: (4.0,), 2: (3.0, 1.0)}, {1: 0.35, 2: 0.06}
SLOWEST = 0.9  # the largest r
LONE_CHI = 8  # from here on, a norm's error needs no earlier chi
LOSS_MARGIN, TAIL_MARGIN, FAIR_SHARE = 6, 6, 0.25  # see `_lost`
LOST_OVERLAP = 0.25  # of a lost amplitude with an unlike boundary; it was less in about 99% of trials
TAIL_NOISE = 1e-15  # rounding in a Schmidt weight
SCATTER = 0.5  # no single value counts as better than this share of the typical error

# Rounding in single precision, at about twice what was seen, relative to a value's bound:
SINGLE_SCATTER, SINGLE_SPREAD = 4e-7, 3e-8
SINGLE_LOG_NORM = 2e-7  # for each site
SINGLE_AFTER_TAIL = 1e-7  # the last chi's tail for each site, from which single precision loses nothing that counts
SINGLE_TOLERANCE = 1e-6  # the least that it can serve


Contraction = BoundaryContraction | InfiniteContraction


@dataclass(frozen=True, eq=False)
class WarmStart:
    """Where the measurement of a similar state starts to climb: the lowest chi that it needs, and its boundaries."""

    chi: int = 1
    boundaries: Boundaries = field(default_factory=dict)

    def arrays(self) -> dict[str, np.ndarray]:
        rows = [(*key, own.ends_right, len(own.tensors)) for key, own in self.boundaries.items()]
        tensors = [t for own in self.boundaries.values() for t in own.tensors]
        return {"rows": np.array(rows, dtype=int), **to_arrays("tensors", tensors)} if rows else {}


def load_warm_start(chi: int, arrays: Mapping[str, np.ndarray]) -> WarmStart:
    tensors, boundaries = iter(from_arrays("tensors", arrays) if arrays else ()), Boundaries()
    for direction, way, row, right, count in arrays["rows"].tolist() if arrays else ():
        boundaries[direction, way, row] = Boundary(tuple(itertools.islice(tensors, count)), ends_right=bool(right))
    return WarmStart(chi, boundaries)


def contraction_of(kets: Kets, questions: Questions, tolerance: float = 1e-6) -> Contraction | None:
    """The environment with a chi that suits the lattice, if any does."""
    if kets.lattice.is_infinite:
        return InfiniteContraction(kets, questions, tolerance / 50)
    return BoundaryContraction(kets, questions) if find_rows(kets.lattice) else None


def chis_up_to(chi: int) -> list[int]:
    """A fixed chi, after the smaller one that gives its error. BLAS is up to twice as fast on multiples of 4."""
    return sorted({max(1, round(chi * 0.55)) if chi < 14 else 4 * round(chi * 0.135), chi})


def growing_chis(first: int, last: int) -> list[int]:
    """4, 8, 12, 16, 24, 32, 48, ..., from `first` on, ending at `last`."""
    steps = sorted({4} | {size << power for size in (8, 12) for power in range(last.bit_length())})
    below = [chi for chi in steps if first <= chi <= last / 1.25]
    return [*below, last] if below else chis_up_to(last)


def is_lone_norm(questions: Questions) -> bool:
    """A finite norm with no other value, whose error can come from one chi."""
    return not (questions.bounds.size or questions.lattice.is_infinite)


def _amplitude(rung: Rung, questions: Questions) -> float:
    """The root of the tail, if that is more than rounding."""
    return math.sqrt(rung.tail) * (rung.tail > TAIL_NOISE * rung.chi * questions.lattice.sites)


def _is_even(rung: Rung, questions: Questions) -> bool:
    """Whether the middle rows were looked at, and lose enough to speak for the rest."""
    return rung.middle is not None and (rung.middle.tail >= FAIR_SHARE * rung.tail or not _amplitude(rung, questions))


def _lost(rung: Rung, questions: Questions) -> float:
    """What truncation takes from a lone log norm.

    What one boundary loses meets what the other keeps, which the middle rows measure, and what the other loses, which
    goes as the tail. The less alike the two are, the more of a lost amplitude can count in the rows not measured.
    """
    if rung.middle is None:
        return 0.0
    rounding = rung.single * SINGLE_LOG_NORM * questions.lattice.sites  # it has an allowance of its own
    loss = max(rung.middle.loss - rounding / 2, 0)
    # The margin is on the relative change of the norm itself, since a vanishing overlap's logarithm is only noise.
    measured = loss + math.log1p((1 - LOSS_MARGIN) * math.expm1(-loss)) + TAIL_MARGIN * rung.tail
    sine = rung.middle.sine if _is_even(rung, questions) else 1
    return max(measured, LOST_OVERLAP * sine * _amplitude(rung, questions))


def _alone(rung: Rung, questions: Questions) -> float:
    """The error of a log norm from one chi, which halves the work."""
    return _lost(rung, questions) if rung.chi >= LONE_CHI and _is_even(rung, questions) else math.inf


def estimate(rungs: Sequence[Rung], questions: Questions) -> Reading:
    """The last rung's reading."""
    last, earlier = rungs[-1], rungs[-2:-4:-1]
    shifts: list[np.ndarray] = []
    scatter, spread = (size * last.single * questions.bounds for size in (SINGLE_SCATTER, SINGLE_SPREAD))
    norm_error = float(np.std(last.log_norms))
    doubts: tuple[str, ...] = ()
    if last.exact and not last.single:  # then only rounding sets the strips apart
        usual = 1e-14 * (abs(last.log_norms[0]) + questions.lattice.sites)
        noise, doubts = rounding_noise(max(2 * float(np.ptp(last.log_norms)) - usual, 0))
        norm_error, spread = max(norm_error, noise), noise * questions.bounds
    elif not last.exact and (not earlier or last.chi < SMALLEST_TRUSTED):
        norm_error, spread = _alone(last, questions), spread + 1e100
    elif not last.exact:
        ratios = [min(SLOWEST, math.sqrt((last.tail + 1e-30) / (rung.tail + 1e-30))) for rung in earlier]
        shares = [margin * ratio / (1 - ratio) for margin, ratio in zip(MARGINS[len(earlier)], ratios)]
        shares[0] = max(shares[0], LEAST_SHARE[len(earlier)])
        shifts = [share * (last.values - rung.values) for share, rung in zip(shares, earlier)]
        scatter = scatter + SCATTER * questions.typical(shifts[0])
        gaps = [share * np.abs(last.log_norms - rung.log_norms).mean() for share, rung in zip(shares, earlier)]
        floor = (1 if last.values.size else 12) * ratios[0] * last.tail  # a lone number can agree by chance
        norm_error = max(norm_error, *gaps, floor, _lost(last, questions))
    spread = spread + last.drift * questions.bounds
    norm_error += last.drift * questions.lattice.sites + SINGLE_LOG_NORM * questions.lattice.sites * last.single
    return Reading(
        "boundary",
        float(last.log_norms[0]),
        last.values,
        norm_error,
        tuple(shifts),
        scatter,
        spread,
        last.chi,
        doubts,
        correlation_length=last.correlation_length,
    )


def _single(contraction: Contraction, chi: int, rungs: Sequence[Rung], tolerance: float, blind: bool) -> bool:
    """Whether a rung runs in single precision: twice as fast, and harmless while truncation loses much more.

    A `blind` rung may be the last, and nothing is known yet of what it loses.
    """
    precision = resources().precision
    if precision != "auto" or blind or tolerance < SINGLE_TOLERANCE or not contraction.gains_from_single(chi):
        return precision == "single"
    return not rungs or rungs[-1].tail > SINGLE_AFTER_TAIL * contraction.kets.lattice.sites


def climb(
    contraction: Contraction, chis: Sequence[int], tolerance: float, warm: WarmStart
) -> Iterator[tuple[Reading, bool]]:
    """A reading at each chi, and whether it is exact. Each starts from the boundaries of the one before."""
    finite = isinstance(contraction, BoundaryContraction)
    boundaries = contraction.usable(warm.boundaries) if isinstance(contraction, BoundaryContraction) else {}
    rungs: list[Rung] = []
    for chi in chis:
        before = WarmStart(rungs[-1].chi, dict(boundaries) if finite else {}) if rungs else warm
        blind = not (rungs or boundaries) and is_lone_norm(contraction.questions)
        rung = contraction.read(chi, boundaries, _single(contraction, chi, rungs, tolerance, blind))
        if rung.exact and rung.single and resources().precision == "auto":
            rung = contraction.read(chi, boundaries)
        rungs.append(rung)
        if _alone(rung, contraction.questions) < tolerance * contraction.kets.lattice.sites:
            before = WarmStart(chi, dict(boundaries))
        yield replace(estimate(rungs, contraction.questions), warm=before), rung.exact
