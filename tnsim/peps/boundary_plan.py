"""Which rows serve which question of a boundary contraction."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from tnsim.model.readings import Questions, real_factors
from tnsim.model.sites import String
from tnsim.peps.kets import Kets
from tnsim.peps.rows import DOWN, UP, Rows, find_rows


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

    def rows_of(self, fan: Fan) -> list[int]:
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
