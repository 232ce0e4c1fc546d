"""Networks of one form, such as the rows of a lattice, stacked tensor by tensor so that Python's time is shared."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tnsim.engine.contraction import numbered
from tnsim.engine.stacks import by_shape, members
from tnsim.engine.tensors import STACK, Leg, Legs, Tensor

Parts = Sequence[tuple[Tensor, ...]]


@dataclass(frozen=True, eq=False)
class Job:
    """Two jobs have one form if they differ only in their entries and in the names of their legs."""

    parts: Parts
    later: Legs  # legs that only the results have
    label: Hashable  # all else that the work depends on


@dataclass(frozen=True, eq=False)
class Bundle:
    numbers: list[int]  # of its jobs, among those that were offered
    jobs: list[Job]
    names: list[dict[Leg, Leg]]  # what each job calls the legs of the first

    def stacked(self) -> list[tuple[Tensor, ...]]:
        """The parts, with the first job's names."""
        return [tuple(map(_stacked, *part)) for part in zip(*[job.parts for job in self.jobs])]

    def apart(self, results: Sequence[Tensor]) -> list[list[Tensor]]:
        """Each job's share of some stacks, with its own names."""
        found: list[list[Tensor]] = [[] for _ in self.jobs]
        for stack in results:
            for own, t, names in zip(found, members(stack), self.names):
                own.append(t.rename(names))
        return found


def _stacked(*tensors: Tensor) -> Tensor:
    first, xp = tensors[0], tensors[0].device.xp
    data = xp.stack([t.data for t in tensors]) if tensors[1:] else xp.reshape(first.data, (1, *first.data.shape))
    return Tensor(data, (STACK, *first.legs), first.device)


def bundles(jobs: Sequence[Job], most: int) -> list[Bundle]:
    """The jobs, grouped by form into even stacks of at `most` this many."""
    forms, legs = list[Hashable](), list[dict[Leg, int]]()
    for job in jobs:
        tensors = [t for part in job.parts for t in part]
        numbers, inputs = numbered([*[t.legs for t in tensors], job.later])
        forms.append((job.label, inputs, *map(len, job.parts), *[t.data.shape for t in tensors]))
        legs.append(numbers)
    found = []
    for group in by_shape(forms):
        count = math.ceil(len(group) / most)
        for own in (group[start::count] for start in range(count)):
            found.append(Bundle(own, [jobs[n] for n in own], [dict(zip(legs[own[0]], legs[n])) for n in own]))
    return found
