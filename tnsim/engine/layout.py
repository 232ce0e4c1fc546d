"""Turns the contraction of two tensors into one `matmul`, laid out so that large tensors are not copied.

    big[loops, rows, summed] @ small[summed, columns]  ->  result[loops, rows, columns]

A product needs its summed legs side by side in memory, and transposing a large tensor costs about as much as
multiplying it. `matmul` loops over leading axes at any stride, so legs that are in the way can become loops
instead. That also frees their order in the result, which is chosen to suit the next step.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tnsim.engine.device import Array, Move
from tnsim.engine.rules import conjugate, unbroadcast

Order = tuple[int, ...]  # legs, by number, from the slowest axis to the fastest

SMALL = 20_000  # entries; below this a copy costs less than thinking about it
CACHED = 2**15  # entries that stay in a core's own cache
# Rough costs in nanoseconds. Only their ratios matter.
COPY_ENTRY, COPY_RUN, PRODUCT_CALL, PRODUCT_ENTRY = 0.3, 1.5, 400.0, 0.5
TRANSPOSING = 3  # times the cost of a copy that keeps the last axis


@dataclass(frozen=True, slots=True)
class Product:
    """How to multiply two arrays. The result has the entries of `shape`, and is left as a matrix."""

    swap: bool
    left: Move
    right: Move
    outer: bool  # nothing is summed
    shape: Order
    legs: Order


@dataclass(frozen=True, slots=True)
class _Layout:
    loops: Order
    rows: Order  # of the larger tensor
    summed: Order
    columns: Order  # of the smaller one
    columns_first: bool

    @property
    def legs(self) -> Order:
        return self.loops + (self.columns + self.rows if self.columns_first else self.rows + self.columns)


def multiply(product: Product, a: Array, b: Array) -> Array:
    """Of the two matrices."""
    return a * b if product.outer else a @ b


def multiply_back(
    xp: Any, product: Product, a: Array, b: Array, gradient: Array, wanted: Sequence[bool]
) -> list[Array]:
    """From the two matrices and the result's gradient: the entries of those of the two arrays, where wanted."""
    loops = tuple(map(max, a.shape[:-2], b.shape[:-2]))
    gradient, found = xp.reshape(gradient, (*loops, a.shape[-2], b.shape[-1])), list[Array]()
    for side, (own, (source, order, _)) in enumerate(zip((a, b), (product.left, product.right))):
        if not wanted[side != product.swap]:
            found.append(None)
            continue
        whole = conjugate(xp, a).mT @ gradient if side else gradient @ conjugate(xp, b).mT
        whole = unbroadcast(xp, whole, own.shape)
        if order is not None:
            whole = xp.permute_dims(xp.reshape(whole, tuple([source[axis] for axis in order])), _inverse(order))
        found.append(whole)
    return found[:: -1 if product.swap else 1]


@functools.cache
def _inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _adjacent(order: Order, legs: Order) -> bool:
    start = order.index(legs[0]) if legs else 0
    return order[start : start + len(legs)] == legs


def _cost(layout: _Layout, big: Order, small: Order, sizes: Sequence[int], due_next: set[int]) -> float:
    def count(legs: Order) -> int:
        return math.prod([sizes[leg] for leg in legs])

    def copying(order: Order, free: Order, free_last: bool) -> float:
        if (
            _adjacent(order, layout.summed)
            and _adjacent(order, free)
            and (order[-1:] in (free[-1:], layout.summed[-1:]))
        ):
            return 0
        last = (layout.summed + free if free_last else free + layout.summed)[-1]
        return count(order) * (COPY_ENTRY + COPY_RUN / sizes[last]) * (1 if last == order[-1] else TRANSPOSING)

    m, k, n = count(layout.rows), count(layout.summed), count(layout.columns)
    cost = count(layout.loops) * (PRODUCT_CALL + PRODUCT_ENTRY * (m * k + k * n + m * n))
    cost += count(layout.legs) * COPY_ENTRY * (m * n > CACHED)  # BLAS passes over its result twice
    cost += copying(big, layout.rows, layout.columns_first) + copying(small, layout.columns, not layout.columns_first)
    legs = layout.legs
    places = [place for place, leg in enumerate(legs) if leg in due_next]
    if places:  # the next step copies the result, or loops over what stands before these legs
        next_cost = count(legs) * (COPY_ENTRY + COPY_RUN / sizes[legs[-1]])
        if places[-1] - places[0] == len(places) - 1:
            calls = count(legs[: places[0]]) if places[-1] < len(legs) - 1 else 0
            next_cost = min(next_cost, calls * PRODUCT_CALL)
        cost += next_cost
    return cost


def _candidates(plain: _Layout, big: Order, due: Mapping[int, int], due_next: set[int]) -> list[_Layout]:
    def soonest_first(legs: Sequence[int]) -> Order:
        return tuple(sorted(legs, key=due.__getitem__))

    def soonest_last(legs: Sequence[int]) -> Order:
        return tuple(sorted(legs, key=lambda leg: -due[leg]))

    row_choices = [plain.rows, soonest_first(plain.rows), soonest_last(plain.rows)]
    runs = [tuple(run) for free, run in itertools.groupby(big, plain.rows.__contains__) if free]
    if runs:  # the innermost free legs as they lie, with or without those that the next step sums
        row_choices += [runs[-1], tuple(itertools.takewhile(lambda leg: leg not in due_next, runs[-1][::-1]))[::-1]]
    row_choices += [rows[start:] for rows in row_choices[3:4] + row_choices[1:2] for start in (1, 2, 3)]
    column_choices = [plain.columns, soonest_first(plain.columns), soonest_last(plain.columns)]
    return [
        _Layout(plain.loops + soonest_last([leg for leg in plain.rows if leg not in rows]), rows, plain.summed, *rest)
        for rows in dict.fromkeys(row_choices)
        for rest in itertools.product(dict.fromkeys(column_choices), (False, True))
    ]


def plan_product(a: Order, b: Order, sizes: Sequence[int], due: Mapping[int, int], cheap_loops: bool) -> Product:
    """`due` holds the legs that the result keeps, each with the number of the step that needs it next (0: none)."""

    def count(legs: Order) -> int:
        return math.prod([sizes[leg] for leg in legs])

    a_is_big = count(a) >= count(b)
    big, small = (a, b) if a_is_big else (b, a)
    layout = _Layout(
        loops=tuple([leg for leg in big if leg in small and leg in due]),
        rows=tuple([leg for leg in big if leg not in small]),
        summed=tuple([leg for leg in big if leg not in due]),
        columns=tuple([leg for leg in small if leg not in big]),
        columns_first=bool(big) and big[-1] not in small and a_is_big == (big[0] in small),
    )
    if layout.summed and max(count(big), count(layout.legs)) > SMALL:
        soonest = min((step for step in due.values() if step), default=0)
        due_next = {leg for leg in layout.legs if due[leg] == soonest > 0}
        options = _candidates(layout, big, {leg: step or 2**62 for leg, step in due.items()}, due_next)
        options = [option for option in options if cheap_loops or option.loops == layout.loops]
        layout = min(options, key=lambda option: _cost(option, big, small, sizes, due_next))

    operands = [(big, layout.rows), (small, layout.columns)][:: -1 if layout.columns_first else 1]
    moves = []
    for side, (order, free) in enumerate(operands):
        matrix = (layout.summed, free) if side else (free, layout.summed)
        wanted = tuple([leg for leg in layout.loops if leg in order]) + matrix[0] + matrix[1]
        shape = (*[sizes[leg] if leg in order else 1 for leg in layout.loops], *map(count, matrix))
        source = tuple([sizes[leg] for leg in order])
        moves.append(Move(source, None if wanted == order else tuple(map(order.index, wanted)), shape))
    return Product(
        swap=a_is_big == layout.columns_first,
        left=moves[0],
        right=moves[1],
        outer=not layout.summed,
        shape=tuple([sizes[leg] for leg in layout.legs]),
        legs=layout.legs,
    )
