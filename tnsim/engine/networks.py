"""Contraction of any network: a path is searched for once, and sliced to fit the memory budget."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnsim.engine.contraction import Kept, Plan, execute, execute_back, leg_sizes, make_plan, numbered
from tnsim.engine.device import Array, Device
from tnsim.engine.layout import Order
from tnsim.engine.limits import resources
from tnsim.engine.paths import Network, Path, find_slices, find_tree, grow_tree
from tnsim.engine.slices import Part, least_slices, sliced_view, sum_slices
from tnsim.engine.tape import record, tape_of
from tnsim.engine.tensors import STACK, Leg, Legs, Tensor, finite, largest, tensor
from tnsim.errors import InputError, NumericalError, TooLargeError

ZERO_SLICE = 1e9  # taken off the log scale of a slice that is zero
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
    differentiable: bool  # the slices leave room for the way back

    def _arrays(self, tensors: Sequence[Tensor], fixed: dict[Leg, int]) -> list[Array]:
        if not fixed:
            return [t.data for t in (*tensors, *self.helpers)]
        return [
            sliced_view(t.like(t.data, legs), fixed).data for t, legs in zip((*tensors, *self.helpers), self.inputs)
        ]

    def _one_slice(self, tensors: Sequence[Tensor], careful: bool, kept: Kept | None, fixed: dict[Leg, int]) -> Part:
        """Unless `careful`, the log scale is NaN if some intermediate may have overflowed or underflowed."""
        device, xp, taken = tensors[0].device, tensors[0].device.namespace, list[Array]()
        with np.errstate(all="ignore"):
            result = execute(self.plan, device, self._arrays(tensors, fixed), taken, kept)
            sizes = device.to_host(xp.stack([*taken, xp.max(xp.abs(result))]))
            logs = np.log(np.where(sizes == 0, 1, sizes))
            mantissa = Tensor(xp.permute_dims(result / (float(sizes[-1]) or 1.0), self.order), self.output, device)
        safe = careful or (sizes[-1] > 0 and np.abs(logs).max() < math.log(SAFE_RANGE))
        if kept:
            a, b, factor = kept[-1]
            kept[-1] = a, b, (1.0 if factor is None else factor) * (float(sizes[-1]) or 1.0)
        # A slice that is zero must not set the scale of the sum.
        return (float(logs.sum()) if safe else math.nan) - ZERO_SLICE * (
            sizes[-1] == 0 and kept is None and bool(self.sliced)
        ), [mantissa]

    def _traced(self, tensors: Sequence[Tensor], mantissa: Tensor, log_scale: float) -> Tensor:
        """Put the result on the tape. The way back contracts each slice again, so the tape holds only the inputs."""
        device, xp, bare = mantissa.device, mantissa.device.namespace, [t.constant() for t in tensors]
        wanted = [t is not own for t, own in zip(tensors, bare)] + [False] * len(self.helpers)

        def back(gradient: Array) -> list[Array]:
            gradient, found = xp.permute_dims(gradient, tuple(np.argsort(self.order).tolist())), list[Array]()
            found += [
                xp.zeros(
                    t.data.shape, dtype=(gradient * mantissa.data[(0,) * gradient.ndim]).dtype, device=device.handle
                )
                for t in bare
            ]
            for values in np.ndindex(*self.sliced.values()):
                fixed, kept = dict(zip(self.sliced, values)), Kept()
                log_part = self._one_slice(bare, True, kept, fixed)[0] if self.plan.steps else 0.0
                shapes = [array.shape for array in self._arrays(bare, fixed)]
                parts = execute_back(self.plan, xp, kept, gradient * math.exp(log_part - log_scale), shapes, wanted)
                for whole, part, legs in zip(found, parts, self.inputs):
                    if part is not None:
                        whole[(*[fixed.get(leg, slice(None)) for leg in legs], ...)] += part
            return found

        return mantissa.like(record([t.data for t in tensors], [mantissa.data], back, [t.data for t in bare])[0])

    def scaled(self, *tensors: Tensor) -> tuple[Tensor, float]:
        """`(mantissa, log_scale)`: the result is exp(log_scale) times the mantissa."""
        if len(tensors) != len(self.legs) or any(
            not isinstance(t, Tensor) or (t.legs != legs and set(t.legs) != set(legs))
            for t, legs in zip(tensors, self.legs)
        ):
            raise InputError("a compiled network takes tensors with the legs that it was compiled for, in that order.")
        given = [t.like(t.aligned(legs), legs) if t.legs != legs else t for t, legs in zip(tensors, self.legs)]
        if tuple([t.data.shape for t in given]) != self.shapes:
            raise InputError("these tensors do not have the sizes that the network was compiled for. Compile it again.")
        traced = tape_of([t.data for t in given])
        if traced and not self.differentiable:  # the way back holds all intermediates, so it may need more slices
            return compile_network(*given, output=self.output, path=None if self.helpers else self.path).scaled(*given)
        log_scale, (mantissa,) = (
            (math.nan, given[:1]) if self.sliced else self._one_slice([t.constant() for t in given], False, None, {})
        )
        log_inputs = 0.0
        if math.isnan(log_scale):  # scaling each input first takes longer than a small contraction itself
            factors = [largest(t, keep=()).item() or 1.0 for t in given]
            given, log_inputs = (
                [t / factor for t, factor in zip(given, factors)],
                math.fsum(np.log(finite(np.array(factors), "a tensor"))),
            )
            work = functools.partial(self._one_slice, [t.constant() for t in given], True, None)
            log_scale, (mantissa,) = sum_slices(work, self.sliced)
            log_scale = 0.0 if log_scale < -ZERO_SLICE / 2 else log_scale
        finite(np.array(log_scale), "a contraction's result")
        return self._traced(given, mantissa, log_scale) if traced else mantissa, log_scale + log_inputs

    def __call__(self, *tensors: Tensor) -> Tensor:
        mantissa, log_scale = self.scaled(*tensors)
        if log_scale > 709 or (log_scale < -708 and largest(mantissa, keep=()).item() > 0):
            raise NumericalError(f"the result is about exp({log_scale:.0f}), outside float64. Use contract_scaled.")
        return mantissa * math.exp(log_scale)


@functools.lru_cache(maxsize=256)
def _sliced_plan(
    network: Network, path: Path | None, uses: float, width: int, budget: int, shared: bool, traced: bool, loops: bool
) -> tuple[Plan, Path, Order]:
    """Legs of size 1 are left out of the search: there can be any number of them."""
    plain = tuple(tuple(leg for leg in legs if network.sizes[leg] > 1) for legs in (*network.inputs, network.output))
    bare = Network(plain[:-1], network.sizes, plain[-1])
    tree = find_tree(bare, uses=uses) if path is None else grow_tree(bare, path)
    tree, sliced = find_slices(
        tree,
        lambda own: width * (own.peak() + traced * 2 * sum(map(own.entries, own.legs))),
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
    traced: bool,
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
        plan, found, sliced = _sliced_plan(network, path, uses, width, budget, shared, traced, device.cheap_loops)
    except TooLargeError as error:
        raise TooLargeError(
            f"the contraction is too large: {error}. Raise the budget, or shrink the network."
        ) from None
    order = tuple(plan.legs.index(leg) for leg in kept)
    slices: dict[Leg, int] = {leg: sizes[leg] for leg in sliced}
    return CompiledNetwork(legs, shapes, output, found, network.inputs, tuple(helpers), slices, plan, order, traced)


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
        tape_of([t.data for t in tensors]) is not None,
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
