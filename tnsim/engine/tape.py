"""Reverse-mode differentiation: a flat tape of the steps taken, replayed backwards.

The gradient of a real f at z is df/dRe(z) + i df/dIm(z), the direction of steepest ascent. Factors that are taken
out of a tensor to keep it near 1 count as constants, which is exact as long as they reach the log scale unchanged.
The tape is a list, so neither its depth nor Python's recursion limit matters.
"""

import contextlib
import contextvars
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.values import show_bytes

Back = Callable[..., Sequence[Any]]  # from the gradient of each output, or None, to that of each input


@functools.cache
def _describe(dtype: Any) -> tuple[int, bool]:
    """An entry's bytes, and whether it is complex, for any library's type."""
    name = str(dtype)
    return 16 if "128" in name else 4 if "32" in name else 8, "complex" in name


def nbytes(array: Any) -> int:
    return math.prod(array.shape) * _describe(array.dtype)[0] if hasattr(array, "dtype") else 0


def is_complex(array: Any) -> bool:
    return _describe(array.dtype)[1] if hasattr(array, "dtype") else isinstance(array, complex)


@dataclass(eq=False)
class Tape:
    device: Any
    budget: int
    steps: list[tuple[Back, tuple[int, ...], range]] = field(default_factory=list)
    types: list[Any] = field(default_factory=list)  # for each traced value, by its number
    held: dict[int, Any] = field(default_factory=dict)  # the arrays that the way back needs, by identity
    size: int = 0
    memo: dict[Any, Any] = field(default_factory=dict)  # traced results that callers may want again

    def trace(self, value: Any) -> Traced:
        self.types.append(value.dtype)
        return Traced(value, len(self.types) - 1, self)

    def hold(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            if id(array) not in self.held:
                self.held[id(array)] = array
                self.size += nbytes(array)
        if self.size > self.budget:
            raise TooLargeError(
                f"after {len(self.steps):,} steps the gradient needs more than the budget of {show_bytes(self.budget)} "
                "to hold its inputs. Raise the memory budget, or differentiate fewer or smaller steps."
            )

    def gradients(self, result: Traced, leaves: Sequence[Traced], poll: Callable[[], None]) -> list[Any]:
        xp = self.device.namespace
        found = {result.number: xp.ones_like(result.value)}
        self.held.clear()
        while self.steps:
            poll()
            back, inputs, outputs = self.steps.pop()
            given = [found.pop(number, None) for number in outputs]
            if all(gradient is None for gradient in given):
                continue
            for number, gradient in zip(inputs, back(*given)):
                if number >= 0 and gradient is not None:
                    if gradient.dtype != (dtype := self.types[number]):
                        real = is_complex(gradient) and not _describe(dtype)[1]
                        gradient = xp.astype(xp.real(gradient) if real else gradient, dtype, copy=False)
                    found[number] = found[number] + gradient if number in found else gradient
        return [found[leaf.number] if leaf.number in found else xp.zeros_like(leaf.value) for leaf in leaves]


current_tape: contextvars.ContextVar[Tape | None] = contextvars.ContextVar("tape", default=None)


@contextlib.contextmanager
def recording(tape: Tape | None) -> Iterator[None]:
    token = current_tape.set(tape)
    try:
        yield
    finally:
        current_tape.reset(token)


def plain(array: Any) -> Any:
    """The value alone, through which no gradient flows."""
    return array.value if type(array) is Traced else array


def tape_of(arrays: Sequence[Any]) -> Tape | None:
    for array in arrays:
        if type(array) is Traced:
            return array.tape
    return None


def record(inputs: Sequence[Any], outputs: Sequence[Any], back: Back, needs: Sequence[Any] = ()) -> list[Any]:
    """Put a step on the tape, if any input is on one, and trace its outputs. `back` keeps the arrays in `needs`."""
    tape = tape_of(inputs)
    if tape is None:
        return list(outputs)
    if tape is not current_tape.get():
        raise InputError("a value that is being differentiated was used outside its function, or in another thread.")
    tape.hold(needs)
    sources = tuple([own.number if type(own) is Traced else -1 for own in inputs])  # so most values are freed at once
    tape.steps.append((back, sources, range(len(tape.types), len(tape.types) + len(outputs))))
    return [tape.trace(output) for output in outputs]


def _through(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        device = self.tape.device
        if others and hasattr(others[0], "legs"):
            return NotImplemented
        operands = [self, *[own if isinstance(own, Traced) else device.number(own) for own in others]]
        return getattr(device.traced, name)(*operands[:: -1 if reflected else 1])

    return method


def _compared(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: compare(self.host(), other.host() if isinstance(other, Traced) else other)


class Traced:
    """An array whose gradient is wanted. It refuses any operation that it cannot follow."""

    __slots__ = ("number", "tape", "value")

    def __init__(self, value: Any, number: int, tape: Tape) -> None:
        self.value, self.number, self.tape = value, number, tape

    shape = property(lambda self: self.value.shape)
    dtype = property(lambda self: self.value.dtype)
    ndim = property(lambda self: self.value.ndim)
    real, imag = property(_through("real")), property(_through("imag"))
    conj = conjugate = _through("conj")
    exp, log, sqrt, sin, cos = map(_through, ("exp", "log", "sqrt", "sin", "cos"))
    __abs__, __neg__, __pow__ = _through("abs"), _through("negative"), _through("pow")
    __rpow__ = _through("pow", reflected=True)
    __add__, __sub__, __mul__, __truediv__ = map(_through, ("add", "subtract", "multiply", "divide"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _through(name, True) for name in ("add", "subtract", "multiply", "divide")
    )
    __lt__, __le__, __gt__, __ge__ = map(_compared, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_compared, (operator.eq, operator.ne))

    def sum(self, axis: int | None = None) -> Traced:
        return self.tape.device.traced.sum(self, None if axis is None else (axis % self.ndim,))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keys: Any) -> Any:
        """So that `np.sin(x)`, and an array times x, work here as they do on plain numbers."""
        name, device = (
            {"power": "pow", "conjugate": "conj", "absolute": "abs"}.get(ufunc.__name__, ufunc.__name__),
            self.tape.device,
        )
        if method != "__call__" or keys or not (name == "conj" or name in vars(device.traced)):
            return NotImplemented
        return getattr(device.traced, name)(*[own if isinstance(own, Traced) else device.number(own) for own in inputs])

    def host(self) -> Any:
        return self.tape.device.to_host(self.value)

    def __getitem__(self, index: Any) -> Traced:
        return self.tape.device.traced.getitem(self, index)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[number] for number in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.host())

    def __repr__(self) -> str:
        return f"Traced({self.host()})"

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "turning this value into a plain number or array would lose its gradient. "
            "Use arithmetic, np.exp, np.sin and the like, or tnsim's functions."
        )

    __float__ = __complex__ = __array__ = _refuse
