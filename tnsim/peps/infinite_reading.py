"""CTMRG as an environment: converging it, and what it says of an infinite PEPS."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnsim.engine import Tensor, chain, map_stacked, to_host
from tnsim.engine.tape import current_tape, recording
from tnsim.errors import TooLargeError
from tnsim.model.readings import Questions
from tnsim.model.sites import String
from tnsim.peps.answers import Answers
from tnsim.peps.boundary_reading import Rung
from tnsim.peps.ctmrg import Environment, grown, in_turn, trivial_environment
from tnsim.peps.grid import SIDE_LEGS, Cell, Grid, turned
from tnsim.peps.kets import Kets, Pair
from tnsim.peps.symmetric_ctmrg import symmetric_environment, symmetric_ket
from tnsim.peps.windows import Windows, window

MAX_STEPS, FOLLOWING_STEPS, TYPICAL_STEPS = 400, 20, 12
# What the environment may still drift: SETTLED if nothing is truncated, or else a multiple of what is.
SETTLED, SETTLED_SHARE, MOST_DRIFT = 1e-11, 5.0, 1e-4
ROUGH_SHARE = 20.0  # the multiple where truncation alone loses more than the tolerance
WATCHED_STEPS, WATCHED_RATIOS = 15, (0.5, 0.9)  # between looks at the values, and the limits on how their moves fall
SINGLE_NOISE = 1e-6
UNEVEN = 1e-3
TRACED_STEPS, TRACED_REST = (4, 16), 1e-4  # a gradient follows the environment's response until this much is left
# Where less drift than this is allowed, the gradient is a result and no mere direction, so it follows it further.
TIGHT_DRIFT, TIGHT_REST, MOST_TRACED = 1e-7, 1e-6, 5000


def _cut_tail(spectrum: np.ndarray, chi: int) -> float:
    return chi * float(spectrum[-1 - chi // 10 :].mean()) if len(spectrum) == chi else 0.0


def _tail(env: Environment, chi: int) -> float:
    return sum(_cut_tail(own, chi) for own in env.spectra.values()) / 4


def _across(*caps: Tensor) -> list[Tensor]:
    """The environment of a bond, from the caps on its two sides."""
    return [chain(in_turn(*caps[:3]), turned(in_turn(*caps[3:]), 1).rename({"prev": "next", "next": "prev"}))]


def _fingerprint(grid: Grid, env: Environment, chi: int) -> np.ndarray:
    """Rows of numbers that settle when the environment does, whatever its basis.

    The spectra alone would not do: along decoupled chains they are trivial from the start.
    """
    jobs = {(k, cell): (*env.cap(k, cell), *env.cap(k + 2, grid.moved(cell, k))) for k, cell in grid.keys if k < 2}
    bonds = map_stacked(_across, jobs, 4 * max(t.nbytes for t in env.edges.values()), False)
    sizes = [np.abs(own).ravel() for own in to_host([(t, SIDE_LEGS[:4]) for (t,) in bonds.values()])]
    rows = [*env.spectra.values(), *[own / (own.sum() or 1) for own in sizes]]
    marks = np.zeros((len(rows), max(chi, *map(len, sizes))))
    for mark, row in zip(marks, rows):
        mark[: len(row)] = row
    return marks


def _is_even(env: Environment) -> bool:
    """Whether all its cuts look alike."""
    leading = [own[: min(map(len, env.spectra.values()))] for own in env.spectra.values()]
    return bool(np.ptp(leading, axis=0).sum() < UNEVEN)


def _harmless(tail: float, enough: float) -> float:
    share = ROUGH_SHARE if tail > 4 * enough else SETTLED_SHARE
    return float(np.clip(share * tail, enough, MOST_DRIFT)) if tail else SETTLED


def converged(
    grid: Grid, env: Environment, chi: int, rate: float | None, enough: float, most: int, threaded: bool
) -> tuple[Environment, float, float]:
    """The environment, how far it may still be from its limit, and the `rate` at which its changes fall.

    A rate that is known from a similar environment saves the steps that would only measure it.
    A drift of `enough` does no harm.
    """
    changes, drift, marks, single = list[float](), math.inf, None, grid.kets.tensors[0].is_single
    # Chains are cheap, and can be slow.
    while len(changes) < most * (1 if any(len(own) > 1 for own in env.spectra.values()) else 20):
        env = grown(grid, env, chi, threaded)
        before, marks = marks, _fingerprint(grid, env, chi)
        if before is None:
            continue
        changes.append(float(np.abs(marks - before).sum(axis=1).max()))
        if len(changes) > 3:  # the changes fall unevenly, so pairs of steps are compared
            rate = min(math.sqrt(max(changes[-2:]) / (max(changes[-4:-2]) + 1e-300)), 0.98)
        if rate is None:
            continue
        recent, tail = max(changes[-1], rate * changes[-2:][0]), _tail(env, chi) * 4 / len(env.spectra)
        drift = recent * (max(rate, 0.3) / (1 - rate) if recent > (SINGLE_NOISE if single else 1e-13) else 0.3)
        if single and recent < SINGLE_NOISE:
            break
        if drift < _harmless(tail, enough):
            break
    return env, drift, rate or 0.0


@dataclass(frozen=True, eq=False)
class InfiniteContraction:
    """Serves the ladder in chi and the optimiser as `BoundaryContraction` does."""

    kets: Kets
    questions: Questions
    enough: float  # a drift that does no harm
    shares = 1

    def _corner_entries(self, chi: int) -> float:
        return float(chi * max(self.kets.dims, default=1) ** 2) ** 2

    def work(self, chi: int) -> float:
        steps = TYPICAL_STEPS * math.prod(self.kets.lattice.size)
        return steps * (60 * self._corner_entries(chi) * chi + 5e7)

    def memory(self, chi: int, threads: int) -> float:
        width = 16 if any(t.is_complex for t in self.kets.tensors) else 8
        return width * self._corner_entries(chi) * (4 * math.prod(self.kets.lattice.size) + 12 * threads)

    def gains_from_threads(self, chi: int) -> bool:
        return self._corner_entries(chi) > 3e4

    gains_from_single = gains_from_threads

    def narrowest(self) -> float:
        return math.inf

    def _traced_steps(self, windows: Windows, rate: float) -> int:
        """The response fades as the changes did, or, if it breaks a symmetry, as correlations do."""
        length = -1 / math.log(rate + 1e-9)
        if self.enough >= TIGHT_DRIFT:
            return round(np.clip(-math.log(TRACED_REST) * length, *TRACED_STEPS))
        with recording(None):
            length = max(length, windows.correlation_length())
        if (steps := -math.log(TIGHT_REST) * length) > MOST_TRACED:
            raise TooLargeError(
                f"this state's correlation length is {length:.3g}, which is too long for a gradient to follow. "
                "Move it away from the critical point or the cat state."
            )
        return max(round(steps), TRACED_STEPS[0])

    def _windows(
        self, chi: int, memo: dict[Any, Any], single: bool = False, most: int = MAX_STEPS
    ) -> tuple[Windows, float]:
        kets, threaded = self.kets.single if single else self.kets, self.gains_from_threads(chi)
        bare, grid = Grid(kets.constant_kets), Grid(kets)
        # Under a tape, the state moves little from call to call, and a slow environment can follow it over several.
        most = FOLLOWING_STEPS if current_tape.get() and "env" in memo else most
        with recording(None):
            start = (memo.get("env") or trivial_environment(bare)).mapped(lambda t: t.rounded(single))
            env, drift, memo["rate"] = converged(bare, start, chi, memo.get("rate"), self.enough, most, threaded)
        for _ in range(self._traced_steps(Windows(bare, env), memo["rate"]) if current_tape.get() else 0):
            env = grown(grid, env, chi, threaded)
        memo["env"] = env.mapped(Tensor.constant)
        return Windows(grid, env), drift

    def _answers(self, windows: Windows) -> Answers:
        lattice, questions, kets = self.kets.lattice, self.questions, windows.grid.kets
        far_ends = [lattice.far_end(bond) for bond in questions.bonds]
        places = [[site] for site in questions.sites] + [
            [lattice.pairs[b][0], end] for b, end in zip(questions.bonds, far_ends)
        ]

        def value(pairs: Mapping[int, Pair], cells: list[Cell]) -> Tensor:
            changed: dict[Cell, dict[int, Pair]] = {}
            for (site, pair), cell in zip(pairs.items(), cells):
                changed.setdefault(cell, {})[site % lattice.sites] = pair
            return windows.value(cells, changed)

        plain = functools.cache(lambda cells: windows.value(list(cells), {}))

        def ratio(string: String) -> Tensor:
            pairs = {
                site: kets.acted_on({site % lattice.sites: op})[site % lattice.sites] for site, op in string.items()
            }
            below = plain(tuple(cells := window(lattice, string)))
            return value(pairs, cells) / below

        densities = [
            value({site: kets.opened(site % lattice.sites) for site in place}, window(lattice, place))
            for place in places
        ]
        return Answers(dict(enumerate(densities)), dict(enumerate(map(ratio, questions.strings))), 0.0)

    def energy_answers(self, chi: int, memo: dict[Any, Any], share: int | None) -> list[Answers]:
        return [self._answers(self._windows(chi, memo)[0])]

    def _numbers(self, windows: Windows) -> np.ndarray:
        """The log norm for each site, and then each value over its bound."""
        log_norm = (self.kets.log_scale + windows.log_value() / 2) / self.kets.lattice.sites
        return np.append(log_norm, self._answers(windows).values(self.questions) / (self.questions.bounds + 1e-300))

    def _rung(self, chi: int, windows: Windows, numbers: np.ndarray, single: bool, drift: float) -> Rung:
        tail, values = _tail(windows.env, chi), numbers[1:] * self.questions.bounds
        log_norms = numbers[:1].real * self.kets.lattice.sites
        return Rung(chi, log_norms, values, tail, tail == 0, single, drift, windows.correlation_length)

    def read(self, chi: int, memo: dict[Any, Any], single: bool = False) -> Rung:
        """A symmetric state takes the cheap form, once the general one has kept that symmetry at a smaller chi."""
        grid = Grid(self.kets)
        if self.gains_from_threads(chi) and "env" in memo and _is_even(memo["env"]) and (ket := symmetric_ket(grid)):
            env, drift = symmetric_environment(
                grid, ket, chi, memo, lambda weights: _harmless(_cut_tail(weights, chi) / 2, 4 * self.enough)
            )
            if drift <= _harmless(_tail(env, chi) / len(grid.sites), 4 * self.enough):
                memo["env"], windows = env, Windows(grid, env)
                return self._rung(chi, windows, self._numbers(windows), False, drift)
        return self._general(chi, memo, single)

    def _general(self, chi: int, memo: dict[Any, Any], single: bool) -> Rung:
        """Near a critical point the environment creeps on long after the values have settled, so those are watched."""
        windows, drift = self._windows(chi, memo, single, WATCHED_STEPS if memo.get("slow") else 3 * WATCHED_STEPS)
        numbers, tail, cells = self._numbers(windows), _tail(windows.env, chi), len(windows.grid.sites)
        slow = drift > _harmless(tail / cells, self.enough) + single * SINGLE_NOISE
        # The most by which a drift of all the values moves a result.
        sums = [np.abs(term.coefficients).sum() * term.bound / self.kets.lattice.sites for term in self.questions.terms]
        reach = max(sum(sums), self.questions.bounds.max(initial=0)) or 1.0
        memo["slow"], moves = slow and tail > 0, list[float]()
        while slow and len(moves) * WATCHED_STEPS < MAX_STEPS:
            windows, drift = self._windows(chi, memo, single, WATCHED_STEPS)
            before, numbers = numbers, self._numbers(windows)
            moves.append(float(np.abs(numbers - before).max()))
            if drift <= _harmless(tail / cells, self.enough):
                break
            if tail and moves[1:]:
                ratio = np.clip(moves[-1] / (moves[-2] + 1e-300), *WATCHED_RATIOS)
                drift = min(drift, max(moves[-1], ratio * moves[-2]) * ratio / (1 - ratio))
                slow = (
                    drift > max(25 * self.enough / reach, tail / cells / 30) and moves[-1] > single * SINGLE_NOISE / 10
                )
        return self._rung(chi, windows, numbers, single, drift)
