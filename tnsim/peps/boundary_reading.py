"""The boundary environment at one chi: the passes over the rows, and the answers."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tnsim.engine import Tensor, parallel_map
from tnsim.errors import ZeroStateError
from tnsim.model.sites import String
from tnsim.peps.answers import Answers, joined
from tnsim.peps.boundary import Boundary, Crossing, pass_row, pass_rows
from tnsim.peps.boundary_costs import BoundaryCosts
from tnsim.peps.boundary_plan import Fan, Task
from tnsim.peps.kets import Kets
from tnsim.peps.rows import DOWN, UP
from tnsim.peps.strips import Query, Reply, Strip, make_strip, read_strips, seam_log_value, site_values

Boundaries = dict[tuple[int, int, int], Boundary]  # by direction, way and the row just passed


@dataclass(frozen=True)
class Middle:
    """What truncation does at the two middle rows, scaled up to all the rows."""

    loss: float  # the change in the log norm
    tail: float
    sine: float  # of the angle between the two boundaries that meet there


@dataclass(frozen=True, eq=False)
class Rung:
    """The answers at one chi."""

    chi: int
    log_norms: np.ndarray  # from each strip
    values: np.ndarray
    tail: float  # the sum of `Boundary.tail`
    exact: bool
    single: bool  # in single precision
    drift: float = 0.0  # how far an iteration may be from its limit
    correlation_length: Callable[[], float] | None = None
    middle: Middle | None = None  # for a finite norm with no other value


class BoundaryContraction(BoundaryCosts):
    def usable(self, guesses: Boundaries) -> Boundaries:
        """Those that this contraction will replace."""
        return {key: own for key, own in guesses.items() if key[2] in self.passes.get(key[:2], ())}

    def answers(self, chi: int, boundaries: Boundaries, kets: Kets, direction: int | None = None) -> list[Answers]:
        """Those of each task, or of one direction's. `boundaries` holds guesses, if any, and gets the new ones."""
        threaded, (abreast, _) = self.gains_from_threads(chi), self.stack_sizes(chi, kets.tensors[0].is_single)
        passes = [key for key in self.passes if direction in (None, key[0])]

        def run_passes(team: list[tuple[int, int]]) -> None:
            """Side by side, so that rows at the same depth can be stacked."""
            last = dict.fromkeys(team, Boundary())
            for level in itertools.zip_longest(*[self.passes[key] for key in team]):
                keys = [(*key, row) for key, row in zip(team, level) if row is not None]
                crossings = [
                    Crossing(self.directions[own], row, way, last[own, way], boundaries.get((own, way, row)))
                    for own, way, row in keys
                ]
                for key, boundary in zip(keys, pass_rows(kets, crossings, chi)):
                    boundaries[key] = last[key[:2]] = boundary

        parallel_map(run_passes, [passes[n : n + abreast] for n in range(0, len(passes), abreast)], threaded)
        tasks = [task for task in self.tasks if direction in (None, task.direction)]
        found = self._answer(kets, tasks, chi, boundaries)
        if self.fans and not direction:
            plain = functools.cache(lambda row: self._strip(kets, row, boundaries).value({}))
            for own in parallel_map(lambda fan: self._spread(kets, fan, chi, boundaries, plain), self.fans, threaded):
                found[0].strings.update(own)
        return found

    def _strip(
        self, kets: Kets, row: int, boundaries: Boundaries, carried: Mapping[int, Boundary] | None = None
    ) -> Strip:
        """Of one row of the first direction. A boundary that is `carried` a way takes the plain one's place."""
        top, bottom = (
            (carried or {}).get(way) or boundaries.get((0, way, row - way), Boundary()) for way in (DOWN, UP)
        )
        return make_strip(kets, self.directions[0], row, row, top, bottom)

    def _spread(
        self, kets: Kets, fan: Fan, chi: int, boundaries: Boundaries, plain: Callable[[int], tuple[Tensor, float]]
    ) -> dict[int, Tensor]:
        (home, *levels), changed, ratios = self.rows_of(fan), kets.acted_on(fan.source), {}

        def read(row: int, carried: Mapping[int, Boundary]) -> None:
            if own := {n: partner for (n, partner), level in zip(fan.partners.items(), levels) if level == row}:
                values = site_values(self._strip(kets, row, boundaries, carried), changed, list(own.values()))
                for number, (value, log_value) in zip(own, values):
                    ratios[number] = value / plain(row)[0] * math.exp(log_value - plain(row)[1])

        read(home, {})
        for way, end in ((DOWN, max(levels)), (UP, min(levels))):
            carried = boundaries.get((0, way, home - way), Boundary())
            for row in range(home, end, way):
                crossing = Crossing(self.directions[0], row, way, carried, boundaries[0, way, row], changed)
                carried = pass_row(kets, crossing, chi)
                read(row + way, {way: carried})
        return ratios

    @property
    def shares(self) -> int:
        """The independent parts of an energy."""
        return len(self.directions)

    def energy_answers(self, chi: int, boundaries: Boundaries, share: int | None) -> list[Answers]:
        return self.answers(chi, boundaries, self.kets, share)

    def read(self, chi: int, boundaries: Boundaries, single: bool = False) -> Rung:
        kets = self.kets.single if single else self.kets
        parts = self.answers(chi, boundaries, kets)
        log_norms, values = np.array([part.log_norm for part in parts]), joined(parts).values(self.questions)
        tail, exact = sum(own.tail for own in boundaries.values()), all(own.exact for own in boundaries.values())
        middle = None if exact or values.size else self._middle(kets, boundaries, log_norms)
        return Rung(chi, log_norms, values, tail, exact, single, middle=middle)

    def _middle(self, kets: Kets, boundaries: Boundaries, log_norms: np.ndarray) -> Middle:
        """Each of the two middle strips differs from the seam between them by one row's truncation."""
        rows = self.directions[0]
        row, pairs = len(rows) // 2 - 1, len(rows) / 2
        top, bottom = boundaries[0, DOWN, row], boundaries[0, UP, row + 1]
        log_value = seam_log_value(kets, rows, row, top, bottom)
        loss = float(np.abs(log_norms - kets.log_scale - log_value / 2).sum())
        log_cosine = min(log_value - top.log_scale - bottom.log_scale, 0)
        return Middle(pairs * loss, pairs * (top.tail + bottom.tail), math.sqrt(-math.expm1(2 * log_cosine)))

    def _answer(self, kets: Kets, tasks: list[Task], chi: int, boundaries: Boundaries) -> list[Answers]:
        def past(task: Task, way: int, row: int) -> Boundary:
            return boundaries.get((task.direction, way, row), Boundary())

        def query(task: Task) -> Query:
            places = [self.questions.places[number] for number in task.places]
            top, bottom = past(task, DOWN, task.first - 1), past(task, UP, task.last + 1)
            sites = {site for place in places for site in place}
            strip = make_strip(kets, self.directions[task.direction], task.first, task.last, top, bottom, sites)
            return Query(strip, places, [self.questions.strings[number] for number in task.strings])

        def value(task: Task, string: String) -> tuple[Tensor, float]:
            """A boundary carries the operators down to the last row."""
            rows, changed = self.directions[task.direction], kets.acted_on(string)
            top = past(task, DOWN, (task.first if string else task.last) - 1)
            for row in range(task.first, task.last) if string else ():
                top = pass_row(kets, Crossing(rows, row, DOWN, top, past(task, DOWN, row), changed), chi)
            return make_strip(kets, rows, task.last, task.last, top, past(task, UP, task.last + 1)).value(changed)

        def read_tall(task: Task) -> Reply:
            plain, log_value = value(task, {})
            values = [value(task, self.questions.strings[number]) for number in task.strings]
            return [], [own / plain * math.exp(log_own - log_value) for own, log_own in values], log_value

        threaded, found = self.gains_from_threads(chi), []
        _, most = self.stack_sizes(chi, kets.tensors[0].is_single)
        strips = iter(read_strips([query(own) for own in tasks if not own.is_tall], most, threaded))
        tall = iter(parallel_map(read_tall, [task for task in tasks if task.is_tall], threaded))
        for task in tasks:
            densities, ratios, log_value = next(tall if task.is_tall else strips)
            if not math.isfinite(log_value):
                raise ZeroStateError
            log_norm = kets.log_scale + log_value / 2
            found.append(Answers(dict(zip(task.places, densities)), dict(zip(task.strings, ratios)), log_norm))
        return found
