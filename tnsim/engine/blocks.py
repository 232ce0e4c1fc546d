"""Block-sparse tensors, for conserved charges. They serve `chain`, `norm`, `qr`, `dominant` and the Krylov methods."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tnsim.engine.device import Array, Device
from tnsim.engine.layout import Order
from tnsim.engine.sectors import (
    BlockProduct,
    Form,
    axis_of,
    blocks_of,
    charges_of,
    dense_places,
    entries_of,
    gathering,
    leg_values,
    opposite,
    permuted,
    plan_blocks,
)
from tnsim.engine.slabs import slab_moves
from tnsim.engine.tensors import Leg, Legs, Tensor, tensor


class BlockTensor(Tensor):
    """`data` holds the entries whose charges add up to zero, as `form` lays them out."""

    __slots__ = ("form",)

    def __init__(self, data: Array, legs: Legs, device: Device, form: Form) -> None:
        self.data, self.legs, self.device, self.form = data, legs, device, form

    def __reduce__(self) -> tuple[Any, ...]:
        return from_entries, (self.device.to_host(self.data), self.legs, self.form, self.device)

    @property
    def sizes(self) -> dict[Leg, int]:
        return {leg: len(axis) // 8 for leg, axis in zip(self.legs, self.form.axes)}

    def size(self, leg: Leg) -> int:
        return len(self.form.axes[self.legs.index(leg)]) // 8

    def charges(self, leg: Leg) -> np.ndarray:
        return charges_of(self.form.axes[self.legs.index(leg)])

    def like(self, data: Array, legs: Legs | None = None) -> BlockTensor:
        return BlockTensor(data, self.legs if legs is None else legs, self.device, self.form)

    def rename(self, names: Mapping[Any, Leg]) -> BlockTensor:
        return BlockTensor(self.data, tuple(map(names.get, self.legs, self.legs)), self.device, self.form)

    def conj(self) -> BlockTensor:
        data, form = self.device.xp.conj(self.data) if self.is_complex else self.data, self.form
        return BlockTensor(data, self.legs, self.device, Form(tuple(map(opposite, form.axes)), form.rows))

    def numpy(self, legs: Sequence[Leg] | None = None) -> np.ndarray:
        entries, sizes = self.device.to_host(self.data), self.sizes
        array = np.zeros(tuple(sizes.values()), dtype=entries.dtype)
        array.reshape(-1)[dense_places(self.form)] = entries
        return array if legs is None else array.transpose([self.legs.index(leg) for leg in legs])

    def arranged(self, legs: Legs, rows: int = 1) -> BlockTensor:
        if legs == self.legs and rows == self.form.rows:
            return self
        order = tuple(map(self.legs.index, legs))
        return BlockTensor(self._moved(order, rows), legs, self.device, permuted(self.form, order, rows))

    def _moved(self, order: Order, rows: int) -> Array:
        if self.device.move and (moves := slab_moves(self.form, order, rows)):
            return self.device.move(self.data, moves)
        return self.device.xp.take(self.data, gathering(self.form, order, rows, self.device))

    def entries(self, like: Tensor) -> Array:
        assert isinstance(like, BlockTensor)
        return self.arranged(like.legs, like.form.rows).data

    def _operand(self, other: Tensor | complex) -> Array:
        if isinstance(other, BlockTensor):
            return other.entries(self)
        if isinstance(other, Tensor) and other.legs:  # a diagonal matrix on one leg
            (leg,) = other.legs
            return self.device.xp.take(other.data, leg_values(self.form, self.legs.index(leg), self.device))
        return super()._operand(other)

    def contracted(self, other: BlockTensor) -> BlockTensor:
        (plan, legs), xp = _plan(self.legs, other.legs, self.form, other.form), self.device.xp
        a, b = (
            t._moved(*own.moved) if own.moved else t.data
            for t, own in zip((other, self) if plan.swap else (self, other), plan.operands)
        )
        reshape, one, two = xp.reshape, plan.operands[0].transposed, plan.operands[1].transposed
        data = xp.empty(entries_of(plan.form), dtype=xp.result_type(a, b), device=self.device.handle)
        for left, right, result in plan.pairs:
            if left and right:
                x, y = reshape(a[left.where], left.shape), reshape(b[right.where], right.shape)
                place = reshape(data[result.where], result.shape)
                self.device.multiply_into(x.mT if one else x, y.mT if two else y, place)
            else:
                data[result.where] = 0
        return BlockTensor(data, legs, self.device, plan.form)

    def matrices(self, columns: Legs) -> tuple[list[Array], Callable[[Sequence[Array], Leg], Tensor]]:
        rows = tuple([leg for leg in self.legs if leg not in columns])
        whole, xp = self.arranged(rows + columns, len(rows)), self.device.xp
        blocks = blocks_of(whole.form)

        def left(parts: Sequence[Array], new: Leg) -> Tensor:
            axis = axis_of(np.repeat([-charge for charge in blocks], [part.shape[1] for part in parts]))
            data = xp.concat([xp.reshape(part, (-1,)) for part in parts if part.shape[1]])
            return BlockTensor(data, (*rows, new), self.device, Form((*whole.form.axes[: len(rows)], axis), len(rows)))

        return [xp.reshape(whole.data[block.where], block.shape) for block in blocks.values()], left


@functools.lru_cache(maxsize=8192)
def _plan(one: Legs, two: Legs, a: Form, b: Form) -> tuple[BlockProduct, Legs]:
    plan = plan_blocks(a, b, tuple([(n, two.index(leg)) for n, leg in enumerate(one) if leg in two]))
    return plan, tuple([(one + two)[n] for n in plan.legs])


def from_entries(entries: np.ndarray, legs: Legs, form: Form, device: Device | None = None) -> BlockTensor:
    flat = tensor(entries, ("entry",), device)
    return BlockTensor(flat.data, legs, flat.device, form)


def charged(array: Any, legs: Legs, charges: Sequence[np.ndarray | None], device: Device | None = None) -> Tensor:
    """The part of an array whose charges add up to zero, or all of it as a plain tensor if the charges are None."""
    if any(own is None for own in charges):
        return tensor(array, legs, device)
    form = Form(tuple(map(axis_of, charges)), 1)
    return from_entries(np.reshape(array, -1)[dense_places(form)], legs, form, device)
