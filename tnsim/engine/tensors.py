"""Tensors with named legs, and the primitives that act on one leg or one entry at a time.

The order of the axes in memory is the engine's business: callers name legs and never count on their order.
No primitive alters its inputs.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tnsim.engine.device import CPU, Array, Device
from tnsim.engine.limits import resources
from tnsim.engine.tape import Traced, plain
from tnsim.errors import InputError, NumericalError

type Leg = Hashable
type Legs = tuple[Leg, ...]
type Shape = tuple[int, ...]

STACK = "<stack>"  # this leg numbers independent tensors of one shape; no primitive sums over it
TINY, TINY_SINGLE = 1e-300, 1e-37


class Tensor:
    """An array on a device, with a name for each axis. Make one with `tensor`."""

    __slots__ = ("data", "device", "legs")

    def __init__(self, data: Array, legs: Legs, device: Device) -> None:
        self.data = data
        self.legs = legs
        self.device = device

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.numpy(), self.legs, self.device)

    def __repr__(self) -> str:
        return f"Tensor({self.sizes}, {self.data.dtype}, {self.device.name})"

    @property
    def sizes(self) -> dict[Leg, int]:
        return dict(zip(self.legs, self.data.shape))

    @property
    def is_complex(self) -> bool:
        return self.data.dtype in self.device.complex_types

    @property
    def is_single(self) -> bool:
        return self.data.dtype in self.device.single_types

    @property
    def nbytes(self) -> int:
        return math.prod(self.data.shape) * (16 if self.is_complex else 8) // (1 + self.is_single)

    def size(self, leg: Leg) -> int:
        return self.data.shape[self.legs.index(leg)]

    def charges(self, leg: Leg) -> np.ndarray | None:
        """Those of a block-sparse tensor's leg."""
        return None

    def like(self, data: Array, legs: Legs | None = None) -> Tensor:
        return Tensor(data, self.legs if legs is None else legs, self.device)

    def rename(self, names: Mapping[Any, Leg]) -> Tensor:
        return Tensor(self.data, tuple(map(names.get, self.legs, self.legs)), self.device)

    def conj(self) -> Tensor:
        return self.like(self.device.xp.conj(self.data)) if self.is_complex else self

    def rounded(self, single: bool) -> Tensor:
        """In single or in double precision."""
        if single == self.is_single:
            return self
        xp = self.device.xp
        types = self.device.single_types if single else (xp.float64, xp.complex128)
        return self.like(xp.astype(self.data, types[self.is_complex]))

    def real(self) -> Tensor:
        return self.like(self.device.xp.real(self.data)) if self.is_complex else self

    def numpy(self, legs: Sequence[Leg] | None = None) -> np.ndarray:
        """The entries on the host, with the axes in the order of `legs`. This waits for the device."""
        array = np.asarray(self.data) if type(self.data) is Traced else self.device.to_host(self.data)  # which refuses
        return array if legs is None else array.transpose([self.legs.index(leg) for leg in legs])

    def item(self) -> Any:
        """The one entry of a tensor, as a Python number or, under differentiation, as a traced one."""
        return self.device.xp.reshape(self.data, ()) if type(self.data) is Traced else self.numpy().item()

    def constant(self) -> Tensor:
        """The same numbers, through which no gradient flows."""
        return self.like(self.data.value) if type(self.data) is Traced else self

    def aligned(self, legs: Legs) -> Array:
        """The data as a view that broadcasts against a tensor with these legs."""
        if legs == self.legs:
            return self.data
        xp = self.device.xp
        if len(legs) == len(self.legs):
            return xp.permute_dims(self.data, tuple(map(self.legs.index, legs)))
        order, shape = _alignment(self.legs, self.data.shape, legs)
        return xp.reshape(xp.permute_dims(self.data, order), shape)

    def arranged(self, legs: Legs, rows: int = 1) -> Tensor:
        """Stored in this order, as a matrix whose rows are the first `rows` legs."""
        xp, data = self.device.xp, self.aligned(legs)
        return Tensor(xp.reshape(xp.reshape(data, (-1,)), data.shape), legs, self.device)

    def entries(self, like: Tensor) -> Array:
        """As one vector, in the order in which `like` stores its own."""
        return self.device.xp.reshape(self.aligned(like.legs), (-1,))

    def matrices(self, columns: Legs) -> tuple[list[Array], Callable[[Sequence[Array], Leg], Tensor]]:
        """The blocks of the matrix from the other legs to `columns`, and what makes a tensor of their left factors."""
        xp, (order, shape, rows, sizes) = self.device.xp, _matrix_form(self.legs, self.data.shape, columns)

        def left(parts: Sequence[Array], new: Leg) -> Tensor:
            return Tensor(xp.reshape(parts[0], (*sizes, parts[0].shape[-1])), (*rows, new), self.device)

        return [xp.reshape(xp.permute_dims(self.data, order), shape)], left

    def contracted(self, other: Any) -> Tensor:
        """For the kinds of tensor that `chain` has no plans for."""
        raise NotImplementedError

    def _operand(self, other: Tensor | complex) -> Array:
        if not isinstance(other, Tensor):
            return other.item() if isinstance(other, np.generic) else other
        if not other.legs or (other.legs == self.legs and other.data.shape == self.data.shape):
            return other.data
        sizes = self.sizes
        for leg, size in zip(other.legs, other.data.shape):
            if sizes.get(leg) != size:  # broadcasting would hide this
                raise InputError(f"mismatched leg {leg!r}: the sizes are {sizes.get(leg, 'absent')} and {size}.")
        return other.aligned(self.legs)

    # Entry by entry. The right side is a number, or a tensor with some or all of the left side's legs.
    def __mul__(self, other: Tensor | complex) -> Tensor:
        return self.like(self.device.xp.multiply(self.data, self._operand(other)))

    def __truediv__(self, other: Tensor | complex) -> Tensor:
        return self.like(self.device.xp.divide(self.data, self._operand(other)))

    def __add__(self, other: Tensor | complex) -> Tensor:
        return self.like(self.device.xp.add(self.data, self._operand(other)))

    def __sub__(self, other: Tensor | complex) -> Tensor:
        return self.like(self.device.xp.subtract(self.data, self._operand(other)))

    def __neg__(self) -> Tensor:
        return self * -1

    __rmul__, __radd__ = __mul__, __add__
    __array_ufunc__ = None  # so that a NumPy number on the left defers to these


@functools.lru_cache(maxsize=2**13)
def _alignment(legs: Legs, shape: Shape, wanted: Legs) -> tuple[Shape, Shape]:
    sizes = dict(zip(legs, shape))
    return tuple([legs.index(leg) for leg in wanted if leg in sizes]), tuple([sizes.get(leg, 1) for leg in wanted])


@functools.lru_cache(maxsize=2**13)
def _matrix_form(legs: Legs, shape: Shape, columns: Legs) -> tuple[Shape, Shape, Legs, Shape]:
    """The order of the axes and the shape as a matrix, or a stack of them, and the legs and sizes before `columns`."""
    lead, sizes = (STACK,) * (STACK in legs), dict(zip(legs, shape))
    rows = tuple([leg for leg in legs if leg not in columns and leg != STACK])
    groups = [*[lead] * len(lead), rows, columns]
    return (
        tuple(map(legs.index, lead + rows + columns)),
        tuple([math.prod([sizes[leg] for leg in group]) for group in groups]),
        lead + rows,
        tuple([sizes[leg] for leg in lead + rows]),
    )


def _rebuilt(array: np.ndarray, legs: Legs, device: Device) -> Tensor:
    return Tensor(device.put(array), legs, device)


def tensor(array: Any, legs: Sequence[Leg] = (), device: Device | None = None) -> Tensor:
    """A tensor from host data, in double precision, on `device` or the one in use."""
    if type(array) is Traced and array.ndim == len(legs):
        return Tensor(array, tuple(legs), array.tape.device)
    array = np.asarray(plain(array))
    if array.ndim != len(legs):
        raise InputError(f"an array with {array.ndim} axes needs as many legs, but got {len(legs)}: {list(legs)}.")
    array = np.array(array, dtype=complex if array.dtype.kind == "c" else float, order="C")
    if not np.isfinite(array).all():
        raise NumericalError(f"the tensor with legs {list(legs)} holds a number that is not finite.")
    device = device or resources().device
    return Tensor(device.put(array), tuple(legs), device)


def random_like(t: Tensor, random: np.random.Generator) -> Tensor:
    """Real, of norm 1, and drawn on the host so that all devices agree."""
    values = random.normal(size=t.data.shape)
    return t.like(t.device.put(values / np.linalg.norm(values)))


def hollow(sizes: Mapping[Any, int], is_complex: bool = False) -> Tensor:
    """A tensor of these sizes that takes no memory, for working out costs."""
    return Tensor(
        np.broadcast_to(np.ones((), complex if is_complex else float), tuple(sizes.values())), tuple(sizes), CPU
    )


def finite(array: np.ndarray, what: str) -> np.ndarray:
    """Check numbers that have reached the host. Non-finite ones spread, so this guards all work before them."""
    if not np.isfinite(array).all():
        raise NumericalError(f"{what} is not finite. Check the sizes of the couplings, the time step and the tensors.")
    return array


def _summed(t: Tensor, data: Array, keep: Legs, reduce: Any) -> Tensor:
    axes = tuple([axis for axis, leg in enumerate(t.legs) if leg not in keep])
    return t.like(reduce(data, axis=axes), tuple([leg for leg in t.legs if leg in keep]))


def total(t: Tensor, keep: Legs = (STACK,)) -> Tensor:
    """The sum over all legs but `keep`."""
    return _summed(t, t.data, keep, t.device.xp.sum)


def largest(t: Tensor, keep: Legs = (STACK,)) -> Tensor:
    """The largest magnitude over all legs but `keep`. It serves as a scale, and has no gradient."""
    sizes = t.device.xp.abs(plain(t.data))
    return (
        _summed(t, sizes, keep, t.device.xp.max) if type(t) is Tensor else Tensor(t.device.xp.max(sizes), (), t.device)
    )


def norm(t: Tensor) -> Tensor:
    """The Frobenius norm of a tensor, or of each one in a stack. The squares must fit a float."""
    xp, lead = t.device.xp, (STACK,) * (STACK in t.legs)
    data = t.data if t.legs[: len(lead)] == lead else t.aligned((STACK, *[leg for leg in t.legs if leg != STACK]))
    flat = xp.reshape(data, (*data.shape[: len(lead)], -1))
    return Tensor(xp.sqrt(xp.abs(xp.vecdot(flat, flat))), lead, t.device)


def normalise(t: Tensor, by: Any = norm) -> tuple[Tensor, Tensor]:
    """`t` over its norm (or over `largest`, which cannot overflow), and that factor. Zero stays zero.

    The factor is a constant to gradients, so it must reach a log scale or cancel in a ratio.
    """
    size, xp = by(t.constant()), t.device.xp
    factor = size.data + (TINY_SINGLE if t.is_single else TINY)
    shape = tuple([-1 if leg == STACK else 1 for leg in t.legs]) if size.legs else ()
    # A product is several times as fast as a quotient.
    return t.like(xp.multiply(t.data, xp.reshape(1 / factor, shape))), size.like(factor)


def log(t: Tensor) -> Tensor:
    return t.like(t.device.xp.log(t.data))


def exp(t: Tensor) -> Tensor:
    return t.like(t.device.xp.exp(t.data))


def sqrt(t: Tensor) -> Tensor:
    return t.like(t.device.xp.sqrt(t.data))


def reciprocal(t: Tensor) -> Tensor:
    """1/t for weights, and 0 where a weight is 0."""
    xp = t.device.xp
    present = t.data > TINY
    return t.like(xp.where(present, 1 / xp.where(present, t.data, 1.0), 0.0))


def squeeze(t: Tensor, keep: Legs = ()) -> Tensor:
    """Drop the legs of size 1."""
    sizes = {leg: size for leg, size in t.sizes.items() if size > 1 or leg in keep}
    return t.like(t.device.xp.reshape(t.data, tuple(sizes.values())), tuple(sizes))


def unsqueeze(t: Tensor, legs: Legs) -> Tensor:
    """Add legs of size 1."""
    return t.like(t.device.xp.reshape(t.data, (*t.data.shape, *[1] * len(legs))), (*t.legs, *legs))


def fuse(t: Tensor, groups: Mapping[Any, Sequence[Leg]]) -> Tensor:
    """Join each group of legs into one new leg, the first varying slowest. The stack leg needs no group."""
    xp, sizes = t.device.xp, t.sizes
    if STACK in sizes:
        groups = {STACK: (STACK,), **groups}
    order = tuple([t.legs.index(leg) for group in groups.values() for leg in group])
    shape = tuple([math.prod([sizes[leg] for leg in group]) for group in groups.values()])
    return t.like(xp.reshape(xp.permute_dims(t.data, order), shape), tuple(groups))


def split(t: Tensor, leg: Leg, sizes: Mapping[Any, int]) -> Tensor:
    """Undo `fuse` for one leg."""
    axis, shape = t.legs.index(leg), t.data.shape
    data = t.device.xp.reshape(t.data, (*shape[:axis], *sizes.values(), *shape[axis + 1 :]))
    return t.like(data, (*t.legs[:axis], *sizes, *t.legs[axis + 1 :]))


def gathered(t: Tensor, legs: Legs) -> Tensor:
    """The same tensor, stored so that several contractions over `legs`, or over all the others, copy nothing."""
    sizes = t.sizes
    rest = [leg for leg in t.legs if leg not in legs and leg != STACK]
    order = (*[STACK] * (STACK in sizes), *legs, *rest)
    data = fuse(t, {0: (*legs, *rest)}).data
    return t.like(t.device.xp.reshape(data, tuple([sizes[leg] for leg in order])), order)


def select(t: Tensor, leg: Leg, index: int | slice) -> Tensor:
    """Fix a leg to one value, which removes it, or to a range."""
    axis = t.legs.index(leg)
    data = t.data[(*[slice(None)] * axis, index, ...)]
    return t.like(data, t.legs if isinstance(index, slice) else t.legs[:axis] + t.legs[axis + 1 :])


def trace(t: Tensor, one: Leg, other: Leg) -> Tensor:
    """The sum along the diagonal of two small legs."""
    parts = [select(select(t, one, index), other, index) for index in range(t.size(one))]
    return sum(parts[1:], parts[0])


def resize(t: Tensor, sizes: Mapping[Any, int]) -> Tensor:
    """Cut legs to the given sizes, or pad them with zeros."""
    for leg, held in zip(t.legs, t.data.shape):
        extra = sizes.get(leg, held) - held
        if extra < 0:
            t = select(t, leg, slice(sizes[leg]))
        elif extra > 0:
            xp = t.device.xp
            zeros = xp.zeros(tuple((t.sizes | {leg: extra}).values()), dtype=t.data.dtype, device=t.device.handle)
            t = t.like(xp.concat([t.data, zeros], axis=t.legs.index(leg)))
    return t


def overlaid(base: Tensor, t: Tensor) -> Tensor:
    """`base + resize(t, base.sizes)`, where a leg that `t` lacks has size 1. It has no gradient."""
    xp, data = base.device.namespace, t.aligned(base.legs)
    corner, whole = tuple(map(slice, map(min, data.shape, base.data.shape))), xp.astype(base.data, data.dtype)
    whole[corner] += data[corner]
    return base.like(whole)
