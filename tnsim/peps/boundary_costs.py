"""What a boundary contraction takes in time and memory, and how to spread it over stacks and threads."""

import math
from collections import Counter
from functools import cached_property

import numpy as np

from tnsim.engine import resources
from tnsim.peps.boundary_plan import BoundaryPlan
from tnsim.peps.rows import DOWN, Rows
from tnsim.peps.state import PHYS

PASS_STEPS = 9  # products for each site of a pass. No other work has this count
ROOM_CHUNKS = 4  # of the device's, for all the work on one stack
ROOM_SHARE = 8  # and no more than this fraction of the memory that the boundaries leave
# The room that passes need to go side by side, in units of their largest intermediate. Four leave nothing to threads.
TWO_ABREAST, FOUR_ABREAST = 6, 32

# In multiplications for each step:
PYTHON_WORK = 3e5  # what takes as long as Python's part
SINGLE_WORK, THREADED_WORK = 2e4, 2e5  # from here on single precision helps, and threads


class BoundaryCosts(BoundaryPlan):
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
                add(self.directions[direction], row, row, depth, PASS_STEPS)
        for task in self.tasks:
            rows, count = self.directions[task.direction], 16 if task.places else 8
            extra = len(task.strings) * (14 * (task.last - task.first) if task.is_tall else 1)
            add(rows, task.last if task.is_tall else task.first, task.last, len(rows), count + extra)
        crossed = Counter(row for own in map(self.rows_of, self.fans) for row in range(min(own), max(own) + 1))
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
        return float(sizes[counts == PASS_STEPS].sum() / bond**2), float(sizes.max()), float(sizes.max() * strip)

    @cached_property
    def _width(self) -> int:
        return 16 if any(t.is_complex for t in self.kets.tensors) else 8

    def _room(self, stored: float) -> float:
        """Bytes for the work on one stack: a chunk, or a few if the boundaries take as much anyway."""
        chunk = self.kets.tensors[0].device.chunk_bytes
        return max(min(ROOM_CHUNKS * chunk, max(stored, chunk), (resources().memory - stored) / ROOM_SHARE), 0)

    def stack_sizes(self, chi: int, single: bool) -> tuple[int, int]:
        """How many passes go side by side, and how many strips. Threads have no say, since they change no digit."""
        stored, step, strip = self._bytes(chi, self._width // (1 + single))
        room = self._room(stored)
        return 4 if room > FOUR_ABREAST * step else 2 if room > TWO_ABREAST * step else 1, max(int(room / strip), 1)

    def memory(self, chi: int, threads: int) -> float:
        """Bytes for the boundaries, those of the last chi, and the largest step of each thread that has work."""
        stored, _, strip = self._bytes(chi, self._width)
        return stored + max(threads * strip, min(threads, ROOM_SHARE) * self._room(stored))

    def _step_work(self, chi: int) -> float:
        return self.work(chi) / self._loads[2].sum() - PYTHON_WORK

    def gains_from_single(self, chi: int) -> bool:
        return self._step_work(chi) > SINGLE_WORK

    def gains_from_threads(self, chi: int) -> bool:
        return self._step_work(chi) > THREADED_WORK
