"""Contraction of a few tensors, by plans that are made once for each shape and then reused.

A leg that two tensors share is summed over, unless it is the stack leg.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnsim.engine.device import Array, Device
from tnsim.engine.layout import Order, Product, multiply, multiply_back, plan_product
from tnsim.engine.limits import stop_if_asked
from tnsim.engine.paths import TRAFFIC, Network, Path, grow_tree, in_order
from tnsim.engine.tape import Tape, Traced, plain, record
from tnsim.engine.tensors import STACK, Leg, Legs, Tensor, finite
from tnsim.errors import InputError

RESCALE_EVERY = 8  # products; this many tensors of order 1 can neither overflow nor underflow
KEPT_ENTRIES = 2**19  # larger intermediates take about as long to fetch from memory as to compute again
Kept = list[tuple[Array, Array, Array]]  # for each step: its two matrices, and the factor taken out, if any


@dataclass(frozen=True, slots=True)
class Plan:
    """Plain matrix products, with legs by number. Legs of size 1 take no part: there can be any number of them."""

    steps: tuple[tuple[int, int, Product], ...]
    legs: Order
    shape: Order

    @property
    def entries(self) -> int:
        """Of all the intermediates together."""
        return sum([math.prod(product.shape) for _, _, product in self.steps])


def make_plan(network: Network, path: Path, then: Order, cheap_loops: bool) -> Plan:
    sizes = network.sizes
    tree = grow_tree(network, path)
    count = len(network.inputs)
    orders = [tuple([leg for leg in legs if sizes[leg] > 1]) for legs in network.inputs]

    # Walking down from the root gives, for each leg of each result, the step that sums it.
    due: dict[int, dict[int, int]] = {len(tree.legs) - 1: {leg: count * (leg in then) for leg in tree.legs[-1]}}
    for number, pair in reversed(list(enumerate(path))):
        for node in pair:
            due[node] = {leg: due[count + number].get(leg, number) for leg in tree.legs[node]}
    steps = []
    for number, (a, b) in enumerate(path):
        steps.append((a, b, plan_product(orders[a], orders[b], sizes, due[count + number], cheap_loops)))
        orders.append(steps[-1][2].legs)
    legs = orders[-1] + tuple([leg for leg in network.output if sizes[leg] == 1])
    return Plan(tuple(steps), legs, tuple([sizes[leg] for leg in legs]))


def execute(
    plan: Plan, device: Device, arrays: Sequence[Array], factors: list[Array] | None = None, kept: Kept | None = None
) -> Array:
    """With `factors`, intermediates are held near 1, and what is taken out of them is appended there.

    `kept` receives what `execute_back` needs.
    """
    xp, rearrange, arrays = device.namespace, device.rearrange, list(arrays)
    unscaled = [0] * len(arrays)
    for a, b, product in plan.steps:
        if product.swap:
            a, b = b, a
        left, right, factor = rearrange(xp, arrays[a], product.left), rearrange(xp, arrays[b], product.right), None
        arrays[a] = arrays[b] = None
        arrays.append(multiply(product, left, right))
        if factors is not None:
            stop_if_asked()
            unscaled.append((unscaled[a] + unscaled[b] + 1) * (unscaled[a] + unscaled[b] + 1 < RESCALE_EVERY))
            if not unscaled[-1]:
                factor = xp.max(xp.abs(arrays[-1]))
                factor = xp.where(factor > 0, factor, 1.0)  # a zero can still have a gradient
                factors.append(factor)
                arrays[-1] = arrays[-1] / factor
        if kept is not None:
            kept.append((left, right, factor))
        del left, right
    return xp.reshape(arrays[-1], plan.shape)


def execute_back(
    plan: Plan, xp: Any, kept: Kept, gradient: Array, shapes: Sequence[Order], wanted: Sequence[bool]
) -> list[Array]:
    """The gradient of each wanted input, which has one of `shapes`, from that of the result."""
    wanted = list(wanted)
    for a, b, _ in plan.steps:
        wanted.append(wanted[a] or wanted[b])
    found = {len(wanted) - 1: gradient}
    for result, (a, b, product) in reversed(list(enumerate(plan.steps, len(shapes)))):
        left, right, factor = kept.pop()
        if wanted[result]:
            own = found.pop(result) if factor is None else found.pop(result) / factor
            found[a], found[b] = multiply_back(xp, product, left, right, own, (wanted[a], wanted[b]))
    return [xp.reshape(found[number], shape) if wanted[number] else None for number, shape in enumerate(shapes)]


def _traced_execute(plan: Plan, device: Device, inputs: list[Array], tape: Tape) -> Array:
    """Once the tape is half full, intermediates are dropped, and computed again on the way back."""
    arrays, kept = [plain(own) for own in inputs], Kept()
    wanted = [own is not array for own, array in zip(inputs, arrays)]
    keeping = tape.size + 32 * plan.entries < tape.budget / 2 and plan.entries < KEPT_ENTRIES
    result = execute(plan, device, arrays, kept=kept if keeping else None)

    def back(gradient: Array) -> list[Array]:
        if not keeping:
            execute(plan, device, arrays, kept=kept)
        return execute_back(plan, device.namespace, kept, gradient, [array.shape for array in arrays], wanted)

    return record(inputs, [result], back, [own for step in kept for own in step[:2]] if keeping else arrays)[0]


def leg_sizes(inputs: Sequence[Order], shapes: Sequence[Order], names: Sequence[Leg] | None = None) -> Order:
    sizes: dict[int, int] = {}
    for legs, shape in zip(inputs, shapes):
        for leg, size in zip(legs, shape):
            if sizes.setdefault(leg, size) != size:
                raise InputError(
                    f"mismatched bond {names[leg] if names else leg!r}: it has size {sizes[leg]} on one tensor "
                    f"and {size} on another. Give both ends the same size."
                )
    return tuple(sizes.values())


def _best_path(network: Network) -> Path:
    """The cheapest of all the trees, built up from the best one for each subset of the tensors."""

    def entries(legs: Iterable[int]) -> int:
        return math.prod([network.sizes[leg] for leg in legs])

    count, kept = len(network.inputs), frozenset(network.output)
    best: dict[int, tuple[int, frozenset[int], Any]] = {
        1 << n: (0, frozenset(own), n) for n, own in enumerate(network.inputs)
    }
    for subset in range(1, 1 << count):
        for part in [part for part in range(1, subset) if part & subset == part and part < subset - part]:
            (one, a, first), (two, b, second) = best[part], best[subset - part]
            legs = (a ^ b) | (a & b & kept)
            work = one + two + entries(a | b) + TRAFFIC * entries(legs)
            if subset not in best or work < best[subset][0]:
                best[subset] = work, legs, (first, second)
    path: list[tuple[int, int]] = []

    def number(branch: Any) -> int:
        if isinstance(branch, int):
            return branch
        path.append((number(branch[0]), number(branch[1])))
        return count + len(path) - 1

    number(best[(1 << count) - 1][2])
    return tuple(path)


@functools.lru_cache(maxsize=2**14)
def _plan(
    inputs: tuple[Order, ...], shapes: tuple[Order, ...], kept: Order, then: Order, loops: bool, search: bool
) -> Plan:
    uses = Counter(leg for legs in inputs for leg in legs)
    network = Network(inputs, leg_sizes(inputs, shapes), tuple(leg for leg in uses if uses[leg] == 1 or leg in kept))
    return make_plan(network, _best_path(network) if search else in_order(range(len(inputs))), then, loops)


def numbered(legs: Iterable[Legs]) -> tuple[dict[Leg, int], tuple[Order, ...]]:
    """Legs numbered in order of appearance, so that networks of one shape share a plan whatever their names."""
    numbers: dict[Leg, int] = {}
    return numbers, tuple([tuple([numbers.setdefault(leg, len(numbers)) for leg in own]) for own in legs])


@functools.lru_cache(maxsize=2**15)
def _named_plan(
    legs: tuple[Legs, ...], shapes: tuple[Order, ...], then: Legs, loops: bool, search: bool
) -> tuple[Plan, Legs]:
    numbers, inputs = numbered(legs)
    names, kept = list(numbers), (numbers[STACK],) if STACK in numbers else ()
    try:
        plan = _plan(inputs, shapes, kept, tuple([numbers[leg] for leg in then]), loops, search)
    except InputError:
        leg_sizes(inputs, shapes, names)  # the same refusal, with the leg's name
        raise
    return plan, tuple([names[leg] for leg in plan.legs])


def _contracted(tensors: Sequence[Tensor], then: Legs, search: bool) -> Tensor:
    if type(tensors[0]) is not Tensor:
        return functools.reduce(type(tensors[0]).contracted, tensors)
    device, arrays, names, shapes, traced = tensors[0].device, [], [], [], None
    for t in tensors:  # one loop takes half the time of three comprehensions, and this runs for every contraction
        arrays.append(data := t.data)
        names.append(t.legs)
        shapes.append(data.shape)
        traced = data if type(data) is Traced else traced
    plan, legs = _named_plan(tuple(names), tuple(shapes), then, device.cheap_loops, search)
    result = execute(plan, device, arrays) if traced is None else _traced_execute(plan, device, arrays, traced.tape)
    return Tensor(result, legs, device)


def chain(*tensors: Tensor, then: Legs = ()) -> Tensor:
    """Contract a few tensors from left to right: the workhorse, for where the best order is known.

    `then` names the legs that the caller will sum next, so that the result can be laid out for it.
    """
    return _contracted(tensors, then, False)


def merge(*tensors: Tensor) -> Tensor:
    """`chain`, in the cheapest order if there are at most seven tensors."""
    return _contracted(tensors, (), 2 < len(tensors) <= 7)


def overlap(a: Tensor, b: Tensor) -> complex:
    """Of two plain or block-sparse tensors with the same legs."""
    return a.device.to_host(a.device.xp.vecdot(a.entries(a), b.entries(a))).item()


def log_product(device: Device, factors: Sequence[Array]) -> float:
    """The log of the product of some positive numbers on the device, with one transfer to the host."""
    if not factors:
        return 0.0
    return math.fsum(
        np.log(finite(device.to_host(device.xp.stack(list(factors))), "a contraction's result"), dtype=float)
    )


def log_products(factors: Sequence[Tensor]) -> np.ndarray:
    """`log_product` for each member of some stacks of numbers."""
    device = factors[0].device
    values = finite(device.to_host(device.xp.stack([t.data for t in factors])), "a contraction's result")
    return np.log(values, dtype=float).sum(axis=0)
