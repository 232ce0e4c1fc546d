"""A lattice cut into rows, such that each bond lies in a row or joins two neighbouring ones.

A hexagonal row is a zigzag chain whose sites have a bond up or a bond down; no sites are merged and no legs added.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tnsim.model.lattices import Lattice

DOWN, UP = 1, -1
Cut = list[tuple[int, tuple[int, ...]]]  # the sites of a row that have bonds into the next, with those bonds


@dataclass(frozen=True, eq=False)
class Rows:
    lattice: Lattice
    level: list[int]  # each site's row
    along: list[float]  # and its position in it
    sites: list[list[int]]
    _meetings: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sites)

    def strip(self, first: int, last: int) -> list[int]:
        """The sites of some rows, from left to right."""
        return sorted(itertools.chain(*self.sites[first : last + 1]), key=self.along.__getitem__)

    def cut(self, row: int, way: int) -> Cut:
        """Where a boundary that has passed `row` has its tensors."""
        return self._cuts.get((row, way), [])

    @functools.cached_property
    def _cuts(self) -> dict[tuple[int, int], Cut]:
        cuts: dict[tuple[int, int], Cut] = {}
        for (row, sites), way in itertools.product(enumerate(self.sites), (DOWN, UP)):
            for site in sites:
                bonds = [
                    b for b in self.lattice.incident[site] if self.level[self.lattice.across(b, site)] == row + way
                ]
                if bonds:
                    cuts.setdefault((row, way), []).append((site, tuple(bonds)))
        return cuts

    @functools.cached_property
    def around(self) -> list[tuple[int, ...]]:
        """Each site's bonds, by where they lead: row by row, and from left to right."""
        where, across = list(zip(self.level, self.along)), self.lattice.across
        return [
            tuple(bond for _, bond in sorted((where[across(bond, site)], bond) for bond in bonds))
            for site, bonds in enumerate(self.lattice.incident)
        ]

    def meetings(self, row: int, way: int, order: Sequence[int]) -> list[int]:
        """For each tensor of the boundary past `row`, the first place in `order` of a site that it has a bond to."""
        if (key := (row, way, *order)) not in self._meetings:
            place, across = {site: number for number, site in enumerate(order)}, self.lattice.across
            self._meetings[key] = [min(place[across(b, site)] for b in bonds) for site, bonds in self.cut(row, way)]
        return self._meetings[key]

    @functools.lru_cache(maxsize=1024)  # noqa: B019 - `find_rows` keeps its rows anyway
    def widths(self, first: int, last: int, dims: tuple[int, ...]) -> list[tuple[float, float]]:
        """For each site of a strip: the size of the open ket legs at their widest, and once the site is absorbed."""
        order = self.strip(first, last)
        entering: list[list[int]] = [[] for _ in order]
        for (_, bonds), place in zip(self.cut(first - 1, DOWN), self.meetings(first - 1, DOWN, order)):
            entering[place] += bonds
        leaving, held, widths = dict(self.cut(last, DOWN)), set[int](), []
        for site, arriving in zip(order, entering):
            before = held = held.union(arriving)
            after = held.symmetric_difference(self.lattice.incident[site])
            held = after.difference(leaving.get(site, ()))
            sizes = [math.prod([float(dims[bond]) for bond in legs]) for legs in (before, after, held)]
            widths.append((max(sizes), sizes[2]))
        return widths


def _rows(lattice: Lattice, axis: int) -> Rows | None:
    """Rows of unit cells, each with one value of the coordinate `axis`."""
    if lattice.cell is None or lattice.coordinates is None or lattice.positions is None:
        return None
    level = np.unique(lattice.coordinates[:, axis], return_inverse=True)[1]
    steps = np.abs(level[lattice.bonds[:, 0]] - level[lattice.bonds[:, 1]])
    along = np.round(lattice.positions @ lattice.cell.geometry()[0][1 - axis], 6)
    if steps.max(initial=0) > 1 or lattice.bonds[steps == 1, 3 - axis].any():
        return None
    order = np.lexsort((along, level))
    sites = [row.tolist() for row in np.split(order, np.flatnonzero(np.diff(level[order])) + 1)]
    rows = Rows(lattice, level.tolist(), along.tolist(), sites)
    for row, way in [(row, DOWN) for row in range(len(rows) - 1)] + [(row, UP) for row in range(1, len(rows))]:
        meetings = rows.meetings(row, way, sites[row + way])
        if not meetings or meetings != sorted(meetings):  # the rows fall apart, or bonds cross
            return None
    return rows


@functools.lru_cache(maxsize=8)
def find_rows(lattice: Lattice) -> tuple[Rows, ...]:
    """The ways to cut the lattice into rows, the shorter rows first: two if it is open, and none if it is a torus."""
    found = [rows for axis in (0, 1) if (rows := _rows(lattice, axis))]
    return tuple(sorted(found, key=lambda rows: -len(rows)))
