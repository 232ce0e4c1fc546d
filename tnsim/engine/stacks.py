"""Stacks: many tensors of one shape, worked on in one call."""

import itertools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from tnsim.engine.blocks import BlockTensor, from_entries
from tnsim.engine.device import Array, Device
from tnsim.engine.limits import parallel_map, stop_if_asked
from tnsim.engine.sectors import Form, axis_of, charges_of
from tnsim.engine.tape import plain, record
from tnsim.engine.tensors import STACK, Leg, Legs, Tensor, resize, select, tensor


def stack(tensors: Sequence[Tensor], leg: Leg = STACK) -> Tensor:
    """Tensors with the same legs and sizes, along a new leg."""
    first = tensors[0]
    if len(tensors) == 1:
        return first.like(first.device.xp.reshape(first.data, (1, *first.data.shape)), (leg, *first.legs))
    return first.like(first.device.xp.stack([t.aligned(first.legs) for t in tensors]), (leg, *first.legs))


def join(stacks: Sequence[Tensor], leg: Leg = STACK) -> Tensor:
    """Stacks with the same legs, end to end along `leg`. Smaller legs are padded with zeros."""
    first = stacks[0]
    if len(stacks) == 1:
        return first
    arrays = [t.aligned(first.legs) for t in stacks]
    axis = first.legs.index(leg)
    if len({a.shape[:axis] + a.shape[axis + 1 :] for a in arrays}) > 1:
        sizes = {other: max(t.size(other) for t in stacks) for other in first.legs if other != leg}
        arrays = [resize(t, sizes).aligned(first.legs) for t in stacks]
    return first.like(first.device.xp.concat(arrays, axis=axis))


def cut(t: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Undo `join`: consecutive stacks of these lengths."""
    parts, start = [], 0
    for count in counts:
        parts.append(select(t, STACK, slice(start, start + count)))
        start += count
    return parts


def members(t: Tensor) -> list[Tensor]:
    """Undo `stack`."""
    legs = tuple([leg for leg in t.legs if leg != STACK])
    data, xp = t.aligned((STACK, *legs)), t.device.namespace
    parts = [plain(data)[number, ...] for number in range(data.shape[0])]

    def back(*gradients: Array) -> list[Array]:
        return [xp.stack([xp.zeros_like(part) if own is None else own for own, part in zip(gradients, parts)])]

    return [Tensor(part, legs, t.device) for part in record([data], parts, back)]


def positions(numbers: Sequence[int] | np.ndarray, device: Device) -> Array:
    """Positions in a stack, placed on the device once for many calls of `take`."""
    return device.put(np.asarray(numbers, dtype=np.int64))


def take(t: Tensor, where: Array) -> Tensor:
    return t.like(t.device.xp.take(t.data, where, axis=t.legs.index(STACK)))


def chunk_counts(count: int, bytes_each: int, device: Device, at_least: int = 1) -> list[int]:
    """How to cut `count` items into equal chunks that suit the device: a CPU's cache, or much of a GPU."""
    chunks = min(count, max(at_least, round(count * bytes_each / device.chunk_bytes)))
    return [(count + index) // chunks for index in range(chunks)]


def by_shape(shapes: Sequence[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for number, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(number)
    return list(groups.values())


def map_stacked[K](
    function: Callable[..., Sequence[Tensor]], jobs: Mapping[K, Sequence[Tensor]], bytes_each: int, threaded: bool
) -> dict[K, tuple[Tensor, ...]]:
    """`function` on the tensors of each job. Jobs with the same legs and sizes go through it together, as stacks."""
    keys, chunks = list(jobs), []
    for group in by_shape([tuple([(t.legs, t.data.shape) for t in own]) for own in jobs.values()]):
        waiting = iter([keys[number] for number in group])
        counts = chunk_counts(len(group), bytes_each, jobs[keys[0]][0].device)
        chunks += [list(itertools.islice(waiting, count)) for count in counts]

    def run(chunk: list[K]) -> dict[K, tuple[Tensor, ...]]:
        stop_if_asked()
        return dict(zip(chunk, zip(*map(members, function(*map(stack, zip(*[jobs[key] for key in chunk])))))))

    found = {key: own for part in parallel_map(run, chunks, threaded) for key, own in part.items()}
    return {key: found[key] for key in keys}


def to_host(items: Sequence[tuple[Tensor, Legs]]) -> list[np.ndarray]:
    """Many small tensors as host arrays, each with its axes in the order given, in one transfer for each shape."""
    arrays = [t.aligned(legs) for t, legs in items]
    for group in by_shape([array.shape for array in arrays]):
        device = items[group[0]][0].device
        for number, array in zip(group, device.to_host(device.xp.stack([arrays[n] for n in group]))):
            arrays[number] = array
    return arrays


def to_device(items: Sequence[tuple[np.ndarray, Legs]], device: Device | None = None) -> list[Tensor]:
    """Undo `to_host`."""
    found: dict[int, Tensor] = {}
    for group in by_shape([array.shape for array, _ in items]):
        whole = tensor(np.stack([items[n][0] for n in group]), (STACK, *items[group[0]][1]), device)
        found |= {n: whole.like(whole.data[place, ...], items[n][1]) for place, n in enumerate(group)}
    return [found[number] for number in range(len(items))]


def to_arrays(name: str, tensors: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """For a checkpoint: with their axes as they lie, since that order affects the last digits of later work."""
    heads = [[t.legs, t.form.rows if isinstance(t, BlockTensor) else None] for t in tensors]
    arrays = {name: np.frombuffer(json.dumps(heads).encode(), dtype=np.uint8)}
    for number, t in enumerate(tensors):
        arrays[f"{name} {number}"] = t.device.to_host(t.data)
        for axis, charges in enumerate(t.form.axes if isinstance(t, BlockTensor) else ()):
            arrays[f"{name} {number} {axis}"] = charges_of(charges)
    return arrays


def from_arrays(name: str, arrays: Mapping[str, np.ndarray]) -> list[Tensor]:
    """Undo `to_arrays`. Legs are texts, numbers, or tuples of them."""
    tensors = []
    for number, (names, rows) in enumerate(json.loads(arrays[name].tobytes())):
        array, legs = arrays[f"{name} {number}"], tuple(tuple(leg) if isinstance(leg, list) else leg for leg in names)
        axes = tuple(axis_of(arrays[f"{name} {number} {axis}"]) for axis in range(len(legs) * (rows is not None)))
        tensors.append(tensor(array, legs) if rows is None else from_entries(array, legs, Form(axes, rows)))
    return tensors
