"""Contraction of any network: a path is searched for once, and sliced to fit the memory budget."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnsim.engine.contraction import Plan, each_slice, execute, leg_sizes, log_product, make_plan, numbered, sliced_view
from tnsim.engine.device import Array, Device
from tnsim.engine.layout import Order
from tnsim.engine.limits import resources
from tnsim.engine.paths import Network, Path, find_slices, find_tree, grow_tree
from tnsim.engine.tensors import STACK, TINY, Leg, Legs, Tensor, finite, largest, normalise, tensor
from tnsim.errors import InputError, NumericalError, TooLargeError

SAFE_RANGE = 1e100  # intermediates within this factor of 1 have lost nothing to overflow or underflow


@dataclass(frozen=True, eq=False)
class CompiledNetwork:
    """Contracts tensors with the legs and sizes that it was compiled for, again and again."""

    legs: tuple[Legs, ...]
    shapes: tuple[Order, ...]
    output: Legs
    path: Path
    inputs: tuple[Order, ...]  # the legs by number
    helpers: tuple[Tensor, ...]  # identities and vectors of ones, for traces and sums
    sliced: dict[Leg, int]
    plan: Plan
    order: Order  # of the output, among the plan's legs

    def _slices(self, tensors: Sequence[Tensor]) -> tuple[Tensor, float, float]:
        """The sum of the slices, its log scale, and the largest size of a log that was taken out on the way."""
        device, numbers = tensors[0].device, self.inputs
        leaves = [t.like(t.data, legs) for t, legs in zip((*tensors, *self.helpers), numbers)]
        result, log_scale, extreme = None, -math.inf, 0.0
        for values in each_slice(self.sliced):
            taken: list[Array] = []
            part = execute(self.plan, device, [sliced_view(t, values).data for t in leaves], taken)
            taken.append(device.xp.max(device.xp.abs(part)) + TINY)
            logs = np.log(device.to_host(device.xp.stack(taken)))
            part, log_part, extreme = part / taken[-1], float(logs.sum()), np.maximum(extreme, np.abs(logs).max())
            top = max(log_scale, log_part)
            result = part if result is None else result * math.exp(log_scale - top) + part * math.exp(log_part - top)
            log_scale = top
        return Tensor(device.xp.permute_dims(result, self.order), self.output, device), log_scale, float(extreme)

    def scaled(self, *tensors: Tensor) -> tuple[Tensor, float]:
        """`(mantissa, log_scale)`: the result is exp(log_scale) times the mantissa."""
        if len(tensors) != len(self.legs) or any(set(t.legs) != set(legs) for t, legs in zip(tensors, self.legs)):
            raise InputError("these tensors do not have the legs that the network was compiled for. Compile it again.")
        given = [t.like(t.aligned(legs), legs) if t.legs != legs else t for t, legs in zip(tensors, self.legs)]
        if tuple([t.data.shape for t in given]) != self.shapes:
            raise InputError("these tensors do not have the sizes that the network was compiled for. Compile it again.")
        with np.errstate(all="ignore"):
            mantissa, log_scale, extreme = self._slices(given)
            if not extreme < math.log(SAFE_RANGE):  # rare, so the inputs are scaled only now
                leaves, factors = zip(*[normalise(t, lambda t: largest(t, keep=())) for t in given])
                mantissa, log_scale, _ = self._slices(leaves)
                log_scale += log_product(mantissa.device, [factor.data for factor in factors])
        return mantissa, float(finite(np.array(log_scale), "a contraction's result"))

    def __call__(self, *tensors: Tensor) -> Tensor:
        mantissa, log_scale = self.scaled(*tensors)
        if log_scale > 709 or (log_scale < -708 and largest(mantissa, keep=()).item() > 0):
            raise NumericalError(f"the result is about exp({log_scale:.0f}), outside float64. Use contract_scaled.")
        return mantissa * math.exp(log_scale)


@functools.lru_cache(maxsize=256)
def _sliced_plan(
    network: Network, path: Path | None, uses: float, width: int, budget: int, loops: bool
) -> tuple[Plan, Path, Order]:
    """Legs of size 1 are left out of the search: there can be any number of them."""
    plain = tuple(tuple(leg for leg in legs if network.sizes[leg] > 1) for legs in (*network.inputs, network.output))
    bare = Network(plain[:-1], network.sizes, plain[-1])
    tree = find_tree(bare, uses=uses) if path is None else grow_tree(bare, path)
    tree, sliced = find_slices(tree, lambda own: width * own.peak(), budget, reorder=path is None)
    inputs = tuple(tuple(leg for leg in legs if leg not in sliced) for legs in network.inputs)
    return make_plan(Network(inputs, network.sizes, network.output), tree.path, (), loops), tree.path, sliced


@functools.lru_cache(maxsize=256)
def _compile(
    legs: tuple[Legs, ...],
    shapes: tuple[Order, ...],
    output: Legs | None,
    path: Path | None,
    uses: float,
    width: int,
    budget: int,
    device: Device,
) -> CompiledNetwork:
    counts = Counter(leg for own in legs for leg in own)
    output = tuple(leg for leg in counts if counts[leg] == 1 or leg == STACK) if output is None else output
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise InputError(f"output {list(output)} must name legs of the network, each once.")
    numbers, inputs = numbered(legs)
    sizes, distinct, helpers = list(leg_sizes(inputs, shapes, list(numbers))), [], []
    kept = tuple(numbers[leg] for leg in output)
    for names, own in zip(legs, map(list, inputs)):
        for axis, (name, leg) in enumerate(zip(names, own)):
            if leg in own[:axis]:
                own[axis] = len(sizes)
                sizes.append(sizes[leg])
                helpers.append(tensor(np.eye(sizes[leg]), (leg, own[axis]), device))
            elif counts[name] == 1 and leg not in kept:
                helpers.append(tensor(np.ones(sizes[leg]), (leg,), device))
        distinct.append(tuple(own))
    if path is not None and helpers:
        raise InputError("a given path cannot hold traces or sums over a single leg. Leave `path` out.")
    network = Network((*distinct, *[t.legs for t in helpers]), tuple(sizes), kept)  # type: ignore[arg-type]
    try:
        plan, found, sliced = _sliced_plan(network, path, uses, width, budget, device.cheap_loops)
    except TooLargeError as error:
        raise TooLargeError(
            f"the contraction is too large: {error}. Raise the budget, or shrink the network."
        ) from None
    order = tuple(plan.legs.index(leg) for leg in kept)
    slices: dict[Leg, int] = {leg: sizes[leg] for leg in sliced}
    return CompiledNetwork(legs, shapes, output, found, network.inputs, tuple(helpers), slices, plan, order)


def compile_network(
    *tensors: Tensor,
    output: Sequence[Leg] | None = None,
    path: Sequence[Sequence[int]] | None = None,
    uses: float = 1000,
) -> CompiledNetwork:
    """Plan the contraction of tensors like these.

    `output` lists the result's legs; by default, those that appear once. `path` lists pairs of tensors to contract,
    by position, where each result takes the next free number. By default one is searched for, for as long as
    `uses` contractions are worth.
    """
    if not tensors or not all(isinstance(t, Tensor) and t.device is tensors[0].device for t in tensors):
        raise InputError("a network is one or more tensors on one device. Make each with tnsim.tensor(array, legs).")
    return _compile(
        tuple([t.legs for t in tensors]),
        tuple([t.data.shape for t in tensors]),
        None if output is None else tuple(output),
        None if path is None else tuple(tuple(pair) for pair in path),
        uses,
        16 if any(t.is_complex for t in tensors) else 8,
        resources().memory,
        tensors[0].device,
    )


def contract_scaled(
    *tensors: Tensor, output: Sequence[Leg] | None = None, path: Sequence[Sequence[int]] | None = None
) -> tuple[Tensor, float]:
    """Contract any network to `(mantissa, log_scale)`. The keys are those of `compile_network`."""
    return compile_network(*tensors, output=output, path=path, uses=1).scaled(*tensors)


def contract(
    *tensors: Tensor, output: Sequence[Leg] | None = None, path: Sequence[Sequence[int]] | None = None
) -> Tensor:
    """`contract_scaled`, for a result that fits a float."""
    return compile_network(*tensors, output=output, path=path, uses=1)(*tensors)
