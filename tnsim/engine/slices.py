"""Summing a contraction over its slices, here or through the executor in use."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tnsim.engine.limits import resources, stop_if_asked, using
from tnsim.engine.tensors import Leg, Tensor

Part = tuple[float, list[Any]]  # a log scale, and tensors, arrays or numbers on that scale
BATCHES = 64  # the same with and without an executor, so that the sums run in one order
SHARED_WORK, SHARED_SLICES = 1e10, 8  # an executor gets this many slices, at least, of a contraction of this size


def least_slices(work: float) -> int:
    return SHARED_SLICES if resources().executor and work > SHARED_WORK else 1


def sliced_view(t: Tensor, values: dict[Leg, int]) -> Tensor:
    if values.keys().isdisjoint(t.legs):
        return t
    data = t.data[tuple([values.get(leg, slice(None)) for leg in t.legs])]
    return t.like(data, tuple([leg for leg in t.legs if leg not in values]))


def _added(parts: Iterable[Part]) -> Part:
    def add(one: Part, two: Part) -> Part:
        top = max(one[0], two[0])
        return top, [a * math.exp(one[0] - top) + b * math.exp(two[0] - top) for a, b in zip(one[1], two[1])]

    return functools.reduce(add, parts)


def _batch(contract: Callable[[dict[Leg, int]], Part], sizes: dict[Leg, int], numbers: range) -> Part:
    shape = tuple(sizes.values())
    return _added(contract(dict(zip(sizes, map(int, np.unravel_index(number, shape))))) for number in numbers)


def _batch_elsewhere(contract: Callable[[dict[Leg, int]], Part], sizes: dict[Leg, int], numbers: range) -> Part:
    with using(threads=1):  # the executor's workers are the parallelism
        return _batch(contract, sizes, numbers)


def sum_slices(contract: Callable[[dict[Leg, int]], Part], sizes: dict[Leg, int]) -> Part:
    """Add up `contract` over all values of the sliced legs. It must pickle, to reach another process."""
    if not sizes:
        return contract({})
    count, executor = math.prod(sizes.values()), resources().executor
    step = -(-count // BATCHES)
    batches = [range(start, min(start + step, count)) for start in range(0, count, step)]
    if executor is None:
        return _added(_batch(contract, sizes, numbers) for numbers in batches)
    futures = [executor.submit(_batch_elsewhere, contract, sizes, numbers) for numbers in batches]

    def waited(future: concurrent.futures.Future[Part]) -> Part:
        while not concurrent.futures.wait([future], timeout=0.2).done:
            stop_if_asked()
        return future.result()

    try:
        return _added(map(waited, futures))
    finally:
        for future in futures:
            future.cancel()
