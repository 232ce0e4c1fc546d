"""Which rows serve which question of a boundary contraction, and what that costs."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tnsim.engine import resources
from tnsim.model.readings import Questions, real_factors
from tnsim.model.sites import String
from tnsim.peps.kets import Kets
from tnsim.peps.rows import DOWN, UP, Rows, find_rows
from tnsim.peps.state import PHYS

ROOM, LEAST_ROOM, FOUR, TWO = 4, 2**19, 32, 6
# In multiplications for each step:
PYTHON_WORK = 3e5  # what takes as long as Python's part
SINGLE_WORK, THREADED_WORK = 2e4, 2e5  # from here on single precision helps, and threads


@dataclass(frozen=True)
class Task:
    """What one strip answers, by position in `Questions.places` and `Questions.strings`."""

    direction: int
    first: int
    last: int
    places: list[int] = field(default_factory=list)
    strings: list[int] = field(default_factory=list)

    @property
    def is_tall(self) -> bool:
        """A strip holds two rows at most."""
        return self.last - self.first > 1


@dataclass(frozen=True, eq=False)
class Fan:
    """Products on two sites that share the operator on one. Boundaries carry that to the rows of all the others."""

    source: String
    partners: dict[int, String]  # by position in `Questions.strings`


@dataclass(frozen=True, eq=False)
class BoundaryPlan:
    kets: Kets
    questions: Questions

    @cached_property
    def directions(self) -> tuple[Rows, ...]:
        return find_rows(self.kets.lattice)

    def _span(self, sites: Collection[int]) -> tuple[int, int, int]:
        """The direction in which some sites span the fewest rows, and their first and last row in it."""
        spans = [
            (direction, min(levels := [rows.level[site] for site in sites]), max(levels))
            for direction, rows in enumerate(self.directions)
        ]
        return min(spans, key=lambda span: span[2] - span[1])

    @cached_property
    def fans(self) -> list[Fan]:
        """A product belongs to its more common factor. Where all partners are near, strips are cheaper."""
        pairs = {n: own for n, own in enumerate(self.questions.strings) if len(own) == 2}
        counts, level = Counter(site for own in pairs.values() for site in own), self.directions[0].level
        fans: dict[tuple[int, bytes], Fan] = {}
        for number, string in pairs.items():
            source, partner = sorted(string, key=lambda site: (-counts[site], level[site], site))
            factors = dict(zip((partner, source), real_factors([string[partner], string[source]])))
            fan = fans.setdefault((source, factors[source].tobytes()), Fan({source: factors[source]}, {}))
            fan.partners[number] = {partner: factors[partner]}
        return [fan for fan in fans.values() if any(Task(*self._span(pairs[n])).is_tall for n in fan.partners)]

    def _rows_of(self, fan: Fan) -> list[int]:
        return [self.directions[0].level[site] for own in (fan.source, *fan.partners.values()) for site in own]

    @cached_property
    def tasks(self) -> list[Task]:
        """Each question goes to the direction in which it spans the fewest rows. The middle rows give the norm."""
        middle = len(self.directions[0]) // 2
        tasks = {(0, row, row): Task(0, row, row) for row in (middle, max(middle - 1, 0))}
        fanned = {number for fan in self.fans for number in fan.partners}
        for kind, items in (("places", self.questions.places), ("strings", self.questions.strings)):
            for number, sites in enumerate(items):
                if kind == "places" or number not in fanned:
                    key = self._span(sites)
                    getattr(tasks.setdefault(key, Task(*key)), kind).append(number)
        return list(tasks.values())

    @cached_property
    def passes(self) -> dict[tuple[int, int], range]:
        """The rows that the boundary of each direction and way has to pass."""
        passes = {}
        for direction, rows in enumerate(self.directions):
            if own := [task for task in self.tasks if task.direction == direction]:
                passes[direction, DOWN] = range(max(task.last if task.is_tall else task.first for task in own))
                passes[direction, UP] = range(len(rows) - 1, min(task.last for task in own), -1)
        if self.fans:
            count = len(self.directions[0])
            passes |= {(0, DOWN): range(count - 1), (0, UP): range(count - 1, 0, -1)}
        return passes

    @cached_property
    def _loads(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each site of each piece of work: the size of its open bond legs, the largest link there, and a count."""
        dims, loads = tuple(self.kets.dims), list[tuple[float, float, float]]()

        def add(rows: Rows, first: int, last: int, depth: int, count: float) -> None:
            widths = np.array(rows.widths(first, last, dims)) ** 2
            share = np.cumsum(np.log([dims[b] for _, bonds in rows.cut(first, DOWN) for b in bonds] or [1])) * 2
            link = min(share[-1] / 2, depth * math.log(widths[:, 1].max()), 30)
            loads.extend((wide, math.exp(link), count) for wide in widths[:, 0])

        for (direction, _), passed in self.passes.items():
            for depth, row in enumerate(passed, 1):
                add(self.directions[direction], row, row, depth, 9)
        for task in self.tasks:
            rows, count = self.directions[task.direction], 16 if task.places else 8
            extra = len(task.strings) * (14 * (task.last - task.first) if task.is_tall else 1)
            add(rows, task.last if task.is_tall else task.first, task.last, len(rows), count + extra)
        crossed = Counter(row for own in map(self._rows_of, self.fans) for row in range(min(own), max(own) + 1))
        for row, count in crossed.items():
            add(self.directions[0], row, row, len(self.directions[0]), 25.5 * count)
        wide, link, counts = np.array(loads).T
        return wide, link, counts

    def narrowest(self) -> float:
        """The size of all the ket bonds that the widest cut severs: a guide to what an exact contraction would cost."""
        logs = [
            max(
                sum(math.log(self.kets.dims[b]) for _, bonds in rows.cut(row, DOWN) for b in bonds)
                for row in range(len(rows))
            )
            for rows in self.directions
        ]
        return math.exp(min(*logs, 100))

    def work(self, chi: int) -> float:
        """About the multiplications that `read` takes, with Python's share counted at their rate."""
        wide, link, counts = self._loads
        size, d = np.minimum(link, chi), self.kets.tensors[0].size(PHYS)
        ket = d * float(max(self.kets.dims, default=1)) ** self._vertical_legs
        return float((counts * (size**2 * wide * (size + ket) * self._vertical_legs / 4 + PYTHON_WORK)).sum())

    @cached_property
    def _vertical_legs(self) -> int:
        """Of a site in the bulk: 2 on a square lattice, and 1 on a hexagonal one."""
        return max(max(map(len, self.kets.lattice.incident)) - 2, 1)

    def _bytes(self, chi: int, width: int) -> tuple[float, float, float]:
        """Of all the boundaries, of the largest intermediate with no physical leg, and of reading one strip."""
        wide, link, counts = self._loads
        d, bond = self.kets.tensors[0].size(PHYS), max(self.kets.dims, default=1)
        sizes = np.minimum(link, chi) ** 2 * wide * width
        row = (2 + d * d) * max(map(len, self.directions[-1].sites)) / bond**2
        strip = (2 * d * d + d) * min(self._vertical_legs + 0.3, 2) / 2 + row
        return float(sizes[counts == 9].sum() / bond**2), float(sizes.max()), float(sizes.max() * strip)

    @cached_property
    def _width(self) -> int:
        return 16 if any(t.is_complex for t in self.kets.tensors) else 8

    def _room(self, stored: float) -> float:
        """Bytes for the work on one stack: no more than the boundaries take, or a share of what they leave."""
        chunk = self.kets.tensors[0].device.chunk_bytes
        return min(ROOM * chunk, max(stored, LEAST_ROOM), (resources().memory - stored) / 8)

    def stack_sizes(self, chi: int, single: bool) -> tuple[int, int]:
        """How many passes go side by side, and how many strips. Threads have no say, since they change no digit."""
        stored, step, strip = self._bytes(chi, self._width // (1 + single))
        room = self._room(stored)
        return 4 if room > FOUR * step else 2 if room > TWO * step else 1, max(int(room / strip), 1)

    def memory(self, chi: int, threads: int) -> float:
        """Bytes for the boundaries, those of the last chi, and the largest step of each thread that has work."""
        stored, _, strip = self._bytes(chi, self._width)
        return stored + max(threads * strip, min(threads, 8) * self._room(stored))

    def _step_work(self, chi: int) -> float:
        return self.work(chi) / self._loads[2].sum() - PYTHON_WORK

    def gains_from_single(self, chi: int) -> bool:
        return self._step_work(chi) > SINGLE_WORK

    def gains_from_threads(self, chi: int) -> bool:
        return self._step_work(chi) > THREADED_WORK
