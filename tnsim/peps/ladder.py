"""Boundary contractions at growing chi, each with an error from how it differs from those before.

If the error has fallen by a ratio r since an earlier chi, what is left is r / (1 - r) times the difference. Values
converge too unevenly to give r, so it comes from the boundaries' Schmidt weights, as the root of the ratio of their
tails. The margins were chosen on a hundred states against exact contraction; docs/accuracy.md has the outcome.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tnsim.engine import resources
from tnsim.model.readings import Questions, Reading
from tnsim.peps.boundary_reading import Boundaries, BoundaryContraction, Rung
from tnsim.peps.infinite_reading import InfiniteContraction
from tnsim.peps.kets import Kets
from tnsim.peps.rows import find_rows

SMALLEST_TRUSTED = 4  # below this chi, differences say nothing
# By the number of earlier chis: the margins on the differences to them, and the least share of the last difference.
MARGINS, LEAST_SHARE = {1: (4.0,), 2: (2.5, 0.8)}, {1: 0.35, 2: 0.06}
SLOWEST = 0.9  # the largest r
SCATTER = 0.5  # no single value counts as better than this share of the typical error

# Rounding in single precision by `Rung.single`, at about twice what was seen, relative to a value's bound:
SINGLE_SCATTER, SINGLE_SPREAD = (0.0, 1.5e-7, 1e-6), (0.0, 2e-8, 2e-7)
SINGLE_LOG_NORM = 2e-7  # for each site
SINGLE_AFTER_TAIL = (1e-6, 3e-4)  # the last chi's tail for each site, from which each level loses nothing that counts


Contraction = BoundaryContraction | InfiniteContraction


def contraction_of(kets: Kets, questions: Questions) -> Contraction | None:
    """The environment with a chi that suits the lattice, if any does."""
    if kets.lattice.is_infinite:
        return InfiniteContraction(kets, questions)
    return BoundaryContraction(kets, questions) if find_rows(kets.lattice) else None


def chis_up_to(chi: int) -> list[int]:
    """A fixed chi, after the smaller one that gives its error."""
    return sorted({max(1, round(chi * 0.55)), chi})


def growing_chis(first: int, last: int) -> list[int]:
    """4, 8, 12, 16, 24, 32, 48, ..., from `first` on, ending at `last`."""
    steps = sorted({4} | {size << power for size in (8, 12) for power in range(last.bit_length())})
    below = [chi for chi in steps if first <= chi <= last / 1.25]
    return [*below, last] if below else chis_up_to(last)


def estimate(rungs: Sequence[Rung], questions: Questions) -> Reading:
    """The last rung's reading."""
    last, earlier = rungs[-1], rungs[-2:-4:-1]
    shifts: list[np.ndarray] = []
    scatter, spread = (table[last.single] * questions.bounds for table in (SINGLE_SCATTER, SINGLE_SPREAD))
    norm_error = float(np.std(last.log_norms))
    if not last.exact and (not earlier or last.chi < SMALLEST_TRUSTED):
        norm_error, spread = math.inf, spread + 1e100
    elif not last.exact:
        ratios = [min(SLOWEST, math.sqrt((last.tail + 1e-30) / (rung.tail + 1e-30))) for rung in earlier]
        shares = [margin * ratio / (1 - ratio) for margin, ratio in zip(MARGINS[len(earlier)], ratios)]
        shares[0] = max(shares[0], LEAST_SHARE[len(earlier)])
        shifts = [share * (last.values - rung.values) for share, rung in zip(shares, earlier)]
        scatter = scatter + SCATTER * questions.typical(shifts[0])
        gaps = [share * np.abs(last.log_norms - rung.log_norms).mean() for share, rung in zip(shares, earlier)]
        norm_error = max(
            norm_error, *gaps, (1 if last.values.size else 4) * ratios[0] * last.tail
        )  # a lone number can agree by chance
    spread = spread + last.drift * questions.bounds
    norm_error += last.drift * questions.lattice.sites + SINGLE_LOG_NORM * questions.lattice.sites * bool(last.single)
    return Reading(
        "boundary",
        float(last.log_norms[0]),
        last.values,
        norm_error,
        tuple(shifts),
        scatter,
        spread,
        last.chi,
        correlation_length=last.correlation_length,
    )


def _single(contraction: Contraction, chi: int, rungs: Sequence[Rung], tolerance: float) -> int:
    """How much of a rung runs in single precision: twice as fast, and harmless while truncation loses much more."""
    precision = resources().precision
    if precision != "auto" or tolerance < SINGLE_SCATTER[2] or not contraction.is_heavy(chi):
        return 2 * (precision == "single")
    tail = rungs[-1].tail / contraction.kets.lattice.sites if rungs else math.inf
    return sum(tail > least for least in SINGLE_AFTER_TAIL)


def climb(contraction: Contraction, chis: Sequence[int], tolerance: float) -> Iterator[tuple[Reading, bool]]:
    """A reading at each chi, and whether it is exact. Each starts from the boundaries of the one before."""
    boundaries: Boundaries = {}
    rungs: list[Rung] = []
    for chi in chis:
        rung = contraction.read(chi, boundaries, _single(contraction, chi, rungs, tolerance))
        if rung.exact and rung.single and resources().precision == "auto":
            rung = contraction.read(chi, boundaries)
        rungs.append(rung)
        yield estimate(rungs, contraction.questions), rung.exact
