"""Where the entries of a block-sparse tensor lie, and the plans that move and multiply them. All of it is host work.

Each value of a leg has a charge, and only entries whose charges add up to zero are stored. Seen as a matrix from some
legs to the rest, the tensor then has one block for each charge, and its data is those blocks, end to end. A contraction
is one gather for each operand and one matrix product for each charge, however many legs and sectors there are.
"""

import functools
import itertools
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tnsim.engine.device import Array, Device
from tnsim.engine.layout import Order
from tnsim.errors import InputError

Axis = bytes  # a leg's charges, as int64: bytes hash and compare quickly

CACHE_BYTES, CACHE_TABLES = 2**27, 8  # the cache holds this much, or this many of its largest tables


class Form(NamedTuple):
    axes: tuple[Axis, ...]
    rows: int  # so many of the first legs number the rows


class Block(NamedTuple):
    where: slice
    shape: tuple[int, int]


def charges_of(axis: Axis) -> np.ndarray:
    return np.frombuffer(axis, dtype=np.int64)


def axis_of(charges: Any) -> Axis:
    return np.asarray(charges, dtype=np.int64).tobytes()


@functools.lru_cache(maxsize=4096)
def opposite(axis: Axis) -> Axis:
    return axis_of(-charges_of(axis))


_tables: OrderedDict[Any, tuple[Any, int]] = OrderedDict()
_held = {"bytes": 0.0, "largest": 0.0}
_lock = threading.Lock()


def _remembered[T](function: Callable[..., tuple[T, int]]) -> Callable[..., T]:
    """A cache that is limited by size. The function returns a table and the number of its entries."""

    @functools.wraps(function)
    def cached(*key: Any) -> T:
        with _lock:
            if found := _tables.get((function, key)):
                _tables.move_to_end((function, key))
                return found[0]
        table, entries = function(*key)
        with _lock:
            _tables[function, key] = table, (size := 8 * entries + 2000)
            _held.update(bytes=_held["bytes"] + size, largest=max(_held["largest"] * 0.999, size))
            while _held["bytes"] > max(CACHE_BYTES, CACHE_TABLES * _held["largest"]) and _tables:
                _held["bytes"] -= _tables.popitem(last=False)[1][1]
        return table

    return cached


def _sums(parts: Sequence[np.ndarray]) -> np.ndarray:
    """For each value of some legs taken as one, the sum of a number from each."""
    return functools.reduce(np.add.outer, parts).ravel() if parts else np.zeros(1, dtype=np.int64)


@_remembered
def members(axes: tuple[Axis, ...]) -> tuple[dict[int, np.ndarray], int]:
    """The values of some legs taken as one, by charge."""
    charges = _sums([charges_of(axis) for axis in axes])
    order = charges.argsort(kind="stable")
    found, start = {}, 0
    for charge, count in sorted(counts_of(axes).items()):
        found[charge] = order[start : (start := start + count)]
    return found, len(order)


@functools.lru_cache(maxsize=2**14)
def counts_of(axes: tuple[Axis, ...]) -> dict[int, int]:
    """How many values of some legs taken as one have each charge, in the order in which the charges first appear."""
    if len(axes) < 2:
        return dict(Counter(charges_of(axes[0]).tolist())) if axes else {0: 1}
    found: dict[int, int] = {}
    for (one, m), (two, n) in itertools.product(counts_of(axes[:-1]).items(), counts_of(axes[-1:]).items()):
        found[one + two] = found.get(one + two, 0) + m * n
    return found


@functools.lru_cache(maxsize=8192)
def blocks_of(form: Form) -> dict[int, Block]:
    """By the charge of the rows. Their order does not depend on the charges' sign, so a conjugate has the same."""
    columns, blocks, start = counts_of(form.axes[form.rows :]), {}, 0
    for charge, rows in counts_of(form.axes[: form.rows]).items():
        if -charge in columns:
            shape = rows, columns[-charge]
            blocks[charge] = Block(slice(start, start := start + shape[0] * shape[1]), shape)
    return blocks


def entries_of(form: Form) -> int:
    return next(reversed(blocks_of(form).values())).where.stop if blocks_of(form) else 0


def _offsets(axes: Sequence[Axis], strides: Sequence[int]) -> np.ndarray:
    return _sums([np.arange(len(axis) // 8) * stride for axis, stride in zip(axes, strides)])


def _by_entry(form: Form, strides: Sequence[int]) -> np.ndarray:
    """For each entry, the sum of its indices times these strides."""
    sides = slice(form.rows), slice(form.rows, None)
    rows, columns = (members(form.axes[side]) for side in sides)
    by_row, by_column = (_offsets(form.axes[side], strides[side]) for side in sides)
    found = np.empty(entries_of(form), dtype=np.int64)
    for charge, (where, shape) in blocks_of(form).items():
        np.add(by_row[rows[charge], None], by_column[columns[-charge]], out=found[where].reshape(shape))
    return found


def _strides(axes: Sequence[Axis]) -> list[int]:
    return [math.prod([len(axis) // 8 for axis in axes[n + 1 :]]) for n in range(len(axes))]


def dense_places(form: Form) -> np.ndarray:
    """Of the entries, in the flattened full array."""
    return _by_entry(form, _strides(form.axes))


@_remembered
def leg_values(form: Form, leg: int, device: Device) -> tuple[Array, int]:
    """Each entry's index along one leg."""
    found = _by_entry(form, [int(n == leg) for n in range(len(form.axes))])
    return device.put(found), len(found)


def permuted(form: Form, order: Order, rows: int) -> Form:
    return Form(tuple([form.axes[n] for n in order]), rows)


@functools.lru_cache(maxsize=4096)
def _runs(axis: Axis) -> tuple[Axis, np.ndarray] | None:
    """A leg with one value for each charge, and the lengths of their runs, if it has each charge in one run."""
    counts = counts_of((axis,))
    short, lengths = np.array(list(counts), np.int64), np.array(list(counts.values()))
    return (short.tobytes(), lengths) if short.repeat(lengths).tobytes() == axis else None


def _sources(form: Form, target: Form, order: Order, lengths: np.ndarray | None) -> np.ndarray:
    """With `lengths`, each value of the last leg of both forms stands for a run of so many entries."""
    sides = form.axes[: form.rows], form.axes[form.rows :]
    by_row, by_column = map(members, sides)
    starts, ranks = (np.empty(sum(map(len, own.values())), dtype=np.int64) for own in (by_row, by_column))
    start = 0
    for charge, (_, (height, width)) in blocks_of(form).items():
        columns = by_column[-charge]
        ends = np.arange(width + 1) if lengths is None else np.append(0, lengths.take(columns % len(lengths)).cumsum())
        starts[by_row[charge]], ranks[columns] = (
            np.arange(start, start := start + height * int(ends[-1]), ends[-1]),
            ends[:-1],
        )
    # One number holds an entry's row and its column in `form`.
    bits = len(ranks).bit_length()
    strides = [stride << bits for stride in _strides(sides[0])] + _strides(sides[1])
    both = _by_entry(target, [strides[n] for n in order])
    columns = both & ((1 << bits) - 1)
    found = starts.take(both >> bits) + ranks.take(columns)
    if lengths is None:
        return found
    counts = lengths.take(columns % len(lengths))
    ends = counts.cumsum()
    return (found - ends + counts).repeat(counts) + np.arange(start)


@_remembered
def gathering(form: Form, order: Order, rows: int, device: Device) -> tuple[Array, int]:
    """Where each entry of the `permuted` form comes from."""
    runs = _runs(form.axes[-1]) if order[-1] == len(order) - 1 >= max(rows, form.rows) else None
    short = Form((*form.axes[:-1], runs[0]), form.rows) if runs else form
    found = _sources(short, permuted(short, order, rows), order, runs and runs[1])
    return device.put(found), len(found)


@dataclass(frozen=True, slots=True)
class Operand:
    moved: tuple[Order, int] | None  # the order and the rows to gather it into, unless it lies well
    transposed: bool


@dataclass(frozen=True, slots=True)
class BlockProduct:
    swap: bool
    operands: tuple[Operand, Operand]
    pairs: tuple[tuple[Block | None, Block | None, Block], ...]  # the two that make each block of the result
    form: Form
    legs: Order  # among those of both tensors, in the order given


def _operand(form: Form, free: Order, summed: Order, on_left: bool) -> tuple[Operand, dict[int, Block]]:
    """Also returns its blocks, by the charge of the result's rows."""
    legs = tuple(range(len(form.axes)))
    stored = legs[: form.rows], legs[form.rows :]
    # A gather that keeps the last leg last reads memory in runs.
    sides = stored if stored in ((free, summed), (summed, free)) else (free, summed)[:: 1 if legs[-1] in summed else -1]
    moved = None if sides == stored else (sides[0] + sides[1], len(sides[0]))
    transposed = sides != ((free, summed) if on_left else (summed, free))
    blocks = blocks_of(permuted(form, *moved) if moved else form)
    return Operand(moved, transposed), {-charge if transposed else charge: block for charge, block in blocks.items()}


def plan_blocks(a: Form, b: Form, shared: tuple[tuple[int, int], ...]) -> BlockProduct:
    """`shared` pairs the legs that are summed."""
    if any(a.axes[one] != opposite(b.axes[two]) for one, two in shared):
        raise InputError("mismatched bond: its two ends do not have opposite charges.")
    forms, big = (a, b), int(entries_of(b) > entries_of(a))
    summed = [tuple([pair[side] for pair in sorted(shared, key=lambda pair: pair[big])]) for side in (0, 1)]
    free = [tuple([n for n in range(len(form.axes)) if n not in own]) for form, own in zip(forms, summed)]
    left = big if len(forms[big].axes) - 1 in summed[big] else 1 - big
    sides = left, 1 - left
    (one, first), (two, second) = (_operand(forms[side], free[side], summed[side], side == left) for side in sides)
    form = Form(tuple([forms[side].axes[n] for side in sides for n in free[side]]), len(free[left]))
    pairs = [(first.get(q), second.get(q), own) for q, own in blocks_of(form).items()]
    legs = [n + side * len(a.axes) for side in sides for n in free[side]]
    return BlockProduct(bool(left), (one, two), tuple(pairs), form, tuple(legs))
