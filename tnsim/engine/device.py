"""Where arrays live. All that differs between NumPy and CuPy is in this file."""

import contextlib
import functools
import os
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tnsim.engine.rules import TracedNamespace
from tnsim.engine.tape import current_tape
from tnsim.errors import InputError

GPU_NUMBER = "TNSIM_GPU"  # an environment variable: which of the visible GPUs this process takes
LONG_COPY = 2048  # entries

type Array = Any  # an array of the device's namespace
type View = tuple[tuple[int, ...], int, tuple[int, ...]]  # into a flat array: a shape, a start and strides


class Move(NamedTuple):
    """From an array's entries to a matrix: seen with the shape `source`, permuted unless `order` is None, reshaped."""

    source: tuple[int, ...]
    order: tuple[int, ...] | None
    shape: tuple[int, ...]


def _rearrange(xp: Any, array: Array, move: Move) -> Array:
    source, order, shape = move
    return xp.reshape(array if order is None else xp.permute_dims(xp.reshape(array, source), order), shape)


def _multiply_into(a: Array, b: Array, result: Array) -> None:
    result[...] = a @ b


@dataclass(frozen=True, eq=False)
class Device:
    """An array-API namespace, and the few calls that the standard lacks."""

    name: str
    namespace: Any
    to_host: Callable[[Array], np.ndarray]
    qr_r: Callable[[Array], Array]  # the triangular factor alone
    svd: Callable[[Array], Sequence[Array]]
    rearrange: Callable[[Any, Array, Move], Array] = _rearrange  # given the namespace
    multiply_into: Callable[[Array, Array, Array], Any] = _multiply_into
    move: Callable[[Array, Sequence[tuple[View, View]]], Array] | None = None  # where small copies are cheap
    handle: Any = None  # the namespace's own `device=` argument
    checked: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # makes a failed solver raise
    chunk_bytes: int = 2**30  # stacks are cut into pieces of about this size
    threaded: bool = False  # independent work gains from host threads
    cheap_loops: bool = False  # many small matrix products cost less than a transposed copy
    memory: int | None = None  # bytes; None for the host's own memory
    count: int = 1  # of such devices on this machine

    @property
    def xp(self) -> Any:
        return self.namespace if current_tape.get() is None else self.traced

    @functools.cached_property
    def traced(self) -> Any:
        return TracedNamespace(self)

    @functools.cached_property
    def complex_types(self) -> tuple[Any, Any]:
        return self.put(np.zeros(0, np.complex64)).dtype, self.put(np.zeros(0, np.complex128)).dtype

    @functools.cached_property
    def single_types(self) -> tuple[Any, Any]:
        return self.put(np.zeros(0, np.float32)).dtype, self.complex_types[0]

    def put(self, array: np.ndarray) -> Array:
        return self.namespace.asarray(array, device=self.handle)

    def number(self, value: Any) -> Any:
        """A host number or array, fit for arithmetic with this device's arrays."""
        value = np.asarray(value)
        return self.put(value.astype(complex if value.dtype.kind == "c" else float)) if value.ndim else value.item()

    def __reduce__(self) -> tuple[Any, ...]:
        return find_device, (self.name,)  # another process uses its own

    def __repr__(self) -> str:
        return f"<device {self.name}>"


def _numpy_svd(matrices: np.ndarray) -> Sequence[Array]:
    if not np.isfinite(matrices).all():  # LAPACK can hang on an infinity
        raise np.linalg.LinAlgError("the matrix is not finite")
    try:
        return np.linalg.svd(matrices, full_matrices=False)
    except np.linalg.LinAlgError:
        import scipy.linalg  # gesvd converges on rare matrices where NumPy's gesdd does not

        return scipy.linalg.svd(matrices, full_matrices=False, lapack_driver="gesvd")


# glibc hands large blocks back to the system, and each new temporary then pays for its page faults again.
# Freeing one block just under its 32 MiB ceiling raises that threshold (mallopt(3), M_MMAP_THRESHOLD).
np.empty(31 * 2**20, dtype=np.uint8)


_item = functools.lru_cache(maxsize=1024)(lambda size: np.dtype(f"V{size}"))


def _numpy_reshape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """NumPy copies a permuted array in one call for each run of its last axes. Seen as items, runs move faster."""
    if array.size < LONG_COPY or array.flags.c_contiguous or array.strides[-1] != array.itemsize:
        return array.reshape(shape)
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        outer, run = array.ndim, array.itemsize
        while array.strides[outer - 1] == run:
            outer, run = outer - 1, run * array.shape[outer - 1]
        items = array.reshape(*array.shape[:outer], -1).view(_item(run))
        return items.copy().view(array.dtype).reshape(shape)


def _numpy_rearrange(_: Any, array: np.ndarray, move: Move) -> np.ndarray:
    source, order, shape = move
    if order is not None:
        array = array.reshape(source).transpose(order)
    return array.reshape(shape) if array.size < LONG_COPY else _numpy_reshape(array, shape)


def _numpy_move(entries: np.ndarray, moves: Sequence[tuple[View, View]]) -> np.ndarray:
    """A new flat array, in which each first view holds what the second shows of `entries`."""
    entries, moved, width = np.ascontiguousarray(entries), np.empty(len(entries), entries.dtype), entries.itemsize

    def view(array: np.ndarray, shape: tuple[int, ...], start: int, strides: tuple[int, ...]) -> np.ndarray:
        return np.ndarray(shape, array.dtype, array, width * start, [width * stride for stride in strides])

    for target, source in moves:
        view(moved, *target)[...] = view(entries, *source)
    return moved


# NumPy's function forms spend longer on dispatch than a small product takes.
_numpy = types.SimpleNamespace(
    **vars(np)
    | {"reshape": _numpy_reshape, "permute_dims": lambda array, axes: array.transpose(axes), "stack": np.array}
)

CPU = Device(
    name="cpu",
    namespace=_numpy,
    to_host=np.asarray,
    qr_r=functools.partial(np.linalg.qr, mode="r"),
    svd=_numpy_svd,
    rearrange=_numpy_rearrange,
    multiply_into=np.matmul,
    move=_numpy_move,
    chunk_bytes=2**20,
    threaded=True,
    cheap_loops=True,
)


@functools.cache
def _gpu() -> Device:
    import cupy
    import cupyx
    from array_api_compat import cupy as xp

    cupy.cuda.Device(int(os.environ.get(GPU_NUMBER, 0)) % cupy.cuda.runtime.getDeviceCount()).use()
    # A visible device proves little: run a kernel, cuBLAS and cuSOLVER.
    probe = cupy.eye(2) + 1
    float(cupy.linalg.eigvalsh(probe @ probe)[0])
    return Device(
        name="gpu",
        namespace=xp,
        to_host=cupy.asnumpy,
        qr_r=functools.partial(cupy.linalg.qr, mode="r"),
        svd=functools.partial(cupy.linalg.svd, full_matrices=False),
        checked=functools.partial(cupyx.errstate, linalg="raise"),
        memory=int(cupy.cuda.Device().mem_info[1]),
        count=cupy.cuda.runtime.getDeviceCount(),
    )


def find_device(name: str) -> Device:
    """The device for `auto`, `cpu` or `gpu`. Only `auto` falls back to the CPU."""
    if name not in ("auto", "cpu", "gpu"):
        raise InputError(f"unknown device {name!r}. Use auto, cpu or gpu.")
    if name == "cpu":
        return CPU
    try:
        with warnings.catch_warnings(action="ignore"):
            return _gpu()
    except Exception as error:  # CuPy, the driver and the CUDA libraries each fail in their own way
        if name == "auto":
            return CPU
        raise InputError(
            f"run.device is gpu, but no working GPU was found ({type(error).__name__}: {error}). "
            "Install tnsim's cuda12 or cuda13 extra on a machine with an NVIDIA GPU, or set run.device to cpu or auto."
        ) from None
