"""Contraction of any network: a path is searched for once, and sliced to fit the memory budget."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnsim.engine.contraction import Plan, execute, leg_sizes, log_product, make_plan, numbered
from tnsim.engine.device import Array, Device
from tnsim.engine.layout import Order
from tnsim.engine.limits import resources
from tnsim.engine.paths import Network, Path, find_slices, find_tree, grow_tree
from tnsim.engine.slices import Part, least_slices, sliced_view, sum_slices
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

    def _one_slice(self, tensors: Sequence[Tensor], careful: bool, fixed: dict[Leg, int]) -> Part:
        """Unless `careful`, the log scale is NaN if some intermediate may have overflowed or underflowed."""
        device, xp, taken = tensors[0].device, tensors[0].device.xp, list[Array]()
        leaves = [sliced_view(t.like(t.data, legs), fixed) for t, legs in zip((*tensors, *self.helpers), self.inputs)]
        with np.errstate(all="ignore"):
            result = execute(self.plan, device, [t.data for t in leaves], taken)
            taken.append(xp.max(xp.abs(result)) + TINY)
            logs = np.log(device.to_host(xp.stack(taken)))
            mantissa = Tensor(xp.permute_dims(result / taken[-1], self.order), self.output, device)
        return float(logs.sum()) if careful or np.abs(logs).max() < math.log(SAFE_RANGE) else math.nan, [mantissa]

    def scaled(self, *tensors: Tensor) -> tuple[Tensor, float]:
        """`(mantissa, log_scale)`: the result is exp(log_scale) times the mantissa."""
        if len(tensors) != len(self.legs) or any(set(t.legs) != set(legs) for t, legs in zip(tensors, self.legs)):
            raise InputError("these tensors do not have the legs that the network was compiled for. Compile it again.")
        given = [t.like(t.aligned(legs), legs) if t.legs != legs else t for t, legs in zip(tensors, self.legs)]
        if tuple([t.data.shape for t in given]) != self.shapes:
            raise InputError("these tensors do not have the sizes that the network was compiled for. Compile it again.")
        log_scale, (mantissa,) = (math.nan, given[:1]) if self.sliced else self._one_slice(given, False, {})
        if math.isnan(log_scale):  # scaling each input first takes longer than a small contraction itself
            leaves, factors = zip(*[normalise(t, lambda t: largest(t, keep=())) for t in given])
            log_scale, (mantissa,) = sum_slices(functools.partial(self._one_slice, leaves, True), self.sliced)
            log_scale += log_product(given[0].device, [factor.data for factor in factors])
        return mantissa, float(finite(np.array(log_scale), "a contraction's result"))

    def __call__(self, *tensors: Tensor) -> Tensor:
        mantissa, log_scale = self.scaled(*tensors)
        if log_scale > 709 or (log_scale < -708 and largest(mantissa, keep=()).item() > 0):
            raise NumericalError(f"the result is about exp({log_scale:.0f}), outside float64. Use contract_scaled.")
        return mantissa * math.exp(log_scale)


@functools.lru_cache(maxsize=256)
def _sliced_plan(
    network: Network, path: Path | None, uses: float, width: int, budget: int, shared: bool, loops: bool
) -> tuple[Plan, Path, Order]:
    """Legs of size 1 are left out of the search: there can be any number of them."""
    plain = tuple(tuple(leg for leg in legs if network.sizes[leg] > 1) for legs in (*network.inputs, network.output))
    bare = Network(plain[:-1], network.sizes, plain[-1])
    tree = find_tree(bare, uses=uses) if path is None else grow_tree(bare, path)
    tree, sliced = find_slices(
        tree,
        lambda own: width * own.peak(),
        budget,
        reorder=path is None,
        at_least=least_slices(tree.work()) if shared else 1,
    )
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
    shared: bool,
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
        plan, found, sliced = _sliced_plan(network, path, uses, width, budget, shared, device.cheap_loops)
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
        resources().executor is not None,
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
