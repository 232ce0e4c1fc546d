"""Boundary contractions at growing chi, each with an error from how the last few differ.

Were the convergence geometric with ratio r, the error would be r / (1 - r) times the last difference. It is only
roughly so, and two values can agree by chance. So r is measured on all the values at once, the difference before the
last also counts, and there is a margin. tests/peps/test_error_bars.py holds the result against exact contraction.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tnsim.model.readings import Reading
from tnsim.peps.boundary_reading import Boundaries, BoundaryContraction, Rung

SMALLEST_TRUSTED = 4  # below this chi, differences say nothing
MARGIN, LEAST_SHARE, SLOWEST = 2.0, 0.5, 0.9


def growing_chis(first: int, last: int) -> list[int]:
    """4, 8, 12, 16, 24, 32, 48, ..., from `first` on, ending at `last`."""
    steps = sorted({4} | {size << power for size in (8, 12) for power in range(last.bit_length())})
    if last <= 16:
        return chis_up_to(last)
    return [chi for chi in steps if first <= chi <= last / 1.25] + [last]


def chis_up_to(chi: int) -> list[int]:
    """A fixed chi, after the two smaller ones that give its error."""
    return sorted({max(1, round(chi * share)) for share in (0.4, 0.68, 1)})


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.abs(values) ** 2))) if values.size else 0.0


def _shifts(series: Sequence[np.ndarray], ratio: float) -> tuple[np.ndarray, ...]:
    """Plausible errors of the last of some arrays."""
    share = max(LEAST_SHARE, MARGIN * ratio / (1 - ratio))
    return tuple(share * ratio**back * (series[-1 - back] - series[-2 - back]) for back in range(len(series) - 1))


def _ratio(series: Sequence[np.ndarray]) -> float:
    if len(series) < 3:
        return SLOWEST
    last, before = _rms(series[2] - series[1]), _rms(series[1] - series[0])
    return min(SLOWEST, last / before) if before else SLOWEST * bool(last)


def estimate(rungs: Sequence[Rung]) -> Reading:
    last, recent = rungs[-1], rungs[-3:]
    log_norm = float(last.log_norms[0])
    if last.exact:
        return Reading("boundary", log_norm, last.values, float(np.ptp(last.log_norms)), chi=last.chi)
    if len(rungs) == 1 or last.chi < SMALLEST_TRUSTED:
        return Reading(
            "boundary", log_norm, last.values, math.inf, spread=np.full(len(last.values), np.inf), chi=last.chi
        )
    ratio = _ratio([rung.values if rung.values.any() else rung.row_gains for rung in recent])
    norm_ratio = max(ratio, _ratio([rung.row_gains for rung in recent]))
    norm_error = max(_rms(shift) for shift in _shifts([rung.log_norms for rung in recent], norm_ratio))
    shifts = _shifts([rung.values for rung in recent], ratio)
    return Reading(
        "boundary", log_norm, last.values, max(norm_error, float(np.ptp(last.log_norms))), shifts, chi=last.chi
    )


def climb(contraction: BoundaryContraction, chis: Sequence[int]) -> Iterator[Reading]:
    """A reading at each chi, until one is exact. Each starts from the boundaries of the one before."""
    boundaries: Boundaries = {}
    rungs: list[Rung] = []
    for chi in chis:
        rungs.append(contraction.read(chi, boundaries, sweeps=1))
        yield estimate(rungs)
        if rungs[-1].exact:
            return
