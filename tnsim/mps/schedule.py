"""What DMRG does in each pass along the chain, and when a level has converged.

The cap on the bonds doubles with each pass, and the first passes are noisy. The bases are widened until the energy has
settled, and then the state is polished without that. Energies are in units of `Hamiltonian.scale`, for each site.
"""

import math
from dataclasses import dataclass, replace

NOISES = (1e-2, 1e-4, 1e-8)  # in the first passes
# A pass has settled once the next would gain less than TOLERANCE, or than a multiple of the discarded weight, which
# itself costs 10 to 100 times as much.
TOLERANCE = 1e-12
WIDENING_SHARE, POLISHING_SHARE = 20.0, 2.0
COSTLY_BOND = 128  # a smaller MPS is polished further
PATIENCE, MOST_RESTARTS = 24, 16  # passes, and restarts
LEAK, MOST_PENALTY = 1e-6, 1e6  # the penalty grows while a level has more than this weight on the lower ones


@dataclass(frozen=True)
class Schedule:
    cap: int
    last_cap: int
    passes: int = 0
    widening: bool = True
    converged: bool = False
    penalty: float = 4.0  # on the whole weight of the lower levels
    energy: float | None = None  # after the last pass, with that weight, and what the pass gained
    overlap: float = 0.0
    gain: float | None = None
    lost: float = 0.0  # the discarded weight: the mean over the sites, and the largest
    worst: float = 0.0

    @property
    def noise(self) -> float:
        return NOISES[self.passes] if self.passes < len(NOISES) else 0.0

    @property
    def restarts(self) -> int:
        """Of each site's Lanczos. A level that is still moving this late has a close neighbour, which takes more."""
        return min(max(self.passes - PATIENCE, 0), MOST_RESTARTS)

    @property
    def enough(self) -> float:
        share = WIDENING_SHARE if self.widening else POLISHING_SHARE * min(1, self.last_cap / COSTLY_BOND) ** 4
        return max(TOLERANCE, share * self.lost, 1e-14 * abs(self.energy or 0))

    @property
    def residual(self) -> float:
        """For each site's Lanczos. An error of r in the vector costs about r² in the energy."""
        return 0.005 * math.sqrt(max(min(self.gain or 1e-4, 1e-4), self.enough))

    def after(self, energy: float, overlap: float, lost: float, worst: float, widest: int) -> Schedule:
        gain = None if self.energy is None else abs(self.energy - energy)
        new = replace(self, passes=self.passes + 1, energy=energy, overlap=overlap, gain=gain, converged=False)
        new = replace(new, lost=lost, worst=worst) if self.widening else new
        growing = widest >= self.cap < self.last_cap
        coming = math.inf if gain is None else gain * min(1, 3 * gain / (self.gain or gain or 1))
        settled = not (growing or self.noise) and coming < new.enough
        new = replace(new, cap=min(2 * self.cap, self.last_cap)) if growing else new
        if overlap > LEAK and (settled or overlap > 0.5):
            return replace(new, penalty=min(4 * self.penalty, MOST_PENALTY), widening=True)
        return replace(new, widening=False, converged=not self.widening) if settled else new
