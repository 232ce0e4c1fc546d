"""The GPU: CuPy's arrays, and the routine that serves each product and decomposition.

The limits below come from the timings of scripts/gpu_check.py. Importing this file needs CuPy.
"""

import contextlib
import functools
import math
import os
import types

import cupy
import cupyx
import numpy as np
from array_api_compat import cupy as standard
from array_api_compat.cupy import linalg as standard_linalg
from cupyx.scipy.linalg import solve_triangular
from nvmath.bindings import cublas, cusolverDn

from tnsim.engine.cholesky_qr import CholeskyQr
from tnsim.engine.device import CPU, GPU_NUMBER, Array, Device
from tnsim.engine.gemm import Gemm, plan_gemm

JACOBI_SIZE = 32  # up to this size, CuPy's own `eigh` and `svd` are fast on a whole stack
JACOBI_COUNT = 8  # and from this count, that beats the host
HOST_SVD_WORK = 200**3  # rows times columns times rank; a smaller SVD is faster on the host, with both transfers
CHOLESKY_COLUMNS = 100  # of a whole stack; from here on, Cholesky QR beats Householder's, which takes one at a time
EIGH_CHUNK = 512  # matrices; cuSOLVER wants up to 1 MiB of room for each, however small

BLAS_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}  # by NumPy's letter for the type
CUDA_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # cudaDataType
_ONE_AND_ZERO = {letter: np.array([1, 0], letter) for letter in BLAS_LETTERS}


def _layout(array: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return array.shape, tuple([stride // array.itemsize for stride in array.strides])


@functools.lru_cache(maxsize=2**10)
def _byte_offsets(plan: Gemm, width: int) -> list[Array]:
    return list(cupy.asarray(plan.offsets * width))


def matmul(a: Array, b: Array, result: Array | None = None) -> Array:
    """Of matrices or stacks of them, read where they lie. A given `result` is contiguous."""
    if a.dtype != b.dtype:
        a, b = (own.astype(np.result_type(a.dtype, b.dtype), copy=False) for own in (a, b))
    if (plan := plan_gemm(*_layout(a), *_layout(b))) is None:
        return matmul(cupy.ascontiguousarray(a), cupy.ascontiguousarray(b), result)
    result = cupy.empty(plan.shape, a.dtype) if result is None else result
    handle, width, name = cupy.cuda.device.get_cublas_handle(), a.itemsize, BLAS_LETTERS[a.dtype.char] + "gemm"
    cublas.set_stream(handle, cupy.cuda.get_current_stream().ptr)
    one, (rows, columns) = _ONE_AND_ZERO[a.dtype.char].ctypes.data, plan.shape[-2:]
    # BLAS lays matrices out column by column, so it is asked for the transposed product.
    head = handle, plan.right.transposed, plan.left.transposed, columns, rows, plan.summed, one
    starts, count, zero = (a.data.ptr, b.data.ptr, result.data.ptr), plan.offsets.shape[1], one + width
    if plan.one_by_one:
        for left, right, out in (plan.offsets.T * width + starts).tolist():
            getattr(cublas, name)(*head, right, plan.right.pitch, left, plan.left.pitch, zero, out, columns)
    elif plan.steps:
        left, right, out = zip(starts, (plan.left.pitch, plan.right.pitch, columns), plan.steps)
        getattr(cublas, name + "_strided_batched")(*head, *right, *left, zero, *out, count)
    else:
        tables = [offsets + start for offsets, start in zip(_byte_offsets(plan, width), starts)]
        left, right, out = zip([table.data.ptr for table in tables], (plan.left.pitch, plan.right.pitch, columns))
        getattr(cublas, name + "_batched")(*head, *right, *left, zero, *out, count)
    return result


def vecdot(a: Array, b: Array) -> Array:
    return matmul(a.conj()[..., None, :], b[..., None])[..., 0, 0]


def _is_tall_stack(matrices: Array) -> bool:
    count, (rows, columns) = math.prod(matrices.shape[:-2]), matrices.shape[-2:]
    return count > 1 and rows >= columns and count * columns >= CHOLESKY_COLUMNS


def qr(matrices: Array) -> tuple[Array, Array]:
    with cupyx.errstate(linalg="ignore"):  # it checks its own result, with one wait
        found = _cholesky_qr.factors(matrices) if _is_tall_stack(matrices) else None
    return found or cupy.linalg.qr(matrices)


def qr_r(matrices: Array) -> Array:
    if _is_tall_stack(matrices):
        with contextlib.suppress(np.linalg.LinAlgError), cupyx.errstate(linalg="raise"):
            return _cholesky_qr.root(matrices)
    return cupy.linalg.qr(matrices, mode="r")


def svd(matrices: Array) -> tuple[Array, ...]:
    count, (small, large) = math.prod(matrices.shape[:-2]), sorted(matrices.shape[-2:])
    if (large <= JACOBI_SIZE and count >= JACOBI_COUNT) or large * small**2 > HOST_SVD_WORK:
        return cupy.linalg.svd(matrices, full_matrices=False)
    return tuple(map(cupy.asarray, CPU.svd(cupy.asnumpy(matrices))))


_solver_settings = functools.cache(cusolverDn.create_params)


def _stacked_eigh(matrices: Array, with_vectors: bool) -> tuple[Array, Array]:
    """cusolverDnXsyevBatched, which CuPy lacks. It overwrites a matrix, column by column, with its vectors."""
    size, kind, real = matrices.shape[-1], CUDA_TYPES[matrices.dtype.char], matrices.dtype.char.lower()
    vectors, values = matrices.mT.copy(order="C"), cupy.empty(matrices.shape[:-1], real)
    handle, failed = cupy.cuda.device.get_cusolver_handle(), cupy.empty(len(matrices), np.int32)
    cusolverDn.set_stream(handle, cupy.cuda.get_current_stream().ptr)
    for first in range(0, len(matrices), EIGH_CHUNK):
        own, found, count = vectors[first].data.ptr, values[first].data.ptr, min(len(matrices) - first, EIGH_CHUNK)
        job = [handle, _solver_settings(), with_vectors, cublas.FillMode.LOWER, size]
        job += [kind, own, size, CUDA_TYPES[real], found, kind]
        on_device, on_host = cusolverDn.xsyev_batched_buffer_size(*job, count)
        room, host_room = cupy.empty(on_device, np.uint8), np.empty(on_host, np.uint8)
        rooms = room.data.ptr, on_device, host_room.ctypes.data, on_host
        cusolverDn.xsyev_batched(*job, *rooms, failed[first].data.ptr, count)
    if failed.any():
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return values, vectors.mT


def _is_past_jacobi(matrices: Array) -> bool:
    return matrices.ndim == 3 and matrices.shape[-1] > JACOBI_SIZE


def eigh(matrices: Array) -> tuple[Array, Array]:
    return _stacked_eigh(matrices, True) if _is_past_jacobi(matrices) else cupy.linalg.eigh(matrices)


def eigvalsh(matrices: Array) -> Array:
    return _stacked_eigh(matrices, False)[0] if _is_past_jacobi(matrices) else cupy.linalg.eigvalsh(matrices)


_linalg = types.SimpleNamespace(**vars(standard_linalg) | {"qr": qr, "eigh": eigh, "eigvalsh": eigvalsh})
_namespace = types.SimpleNamespace(**vars(standard) | {"matmul": matmul, "vecdot": vecdot, "linalg": _linalg})
_cholesky_qr = CholeskyQr(_namespace, functools.partial(solve_triangular, lower=True))


def open_gpu() -> Device:
    count = cupy.cuda.runtime.getDeviceCount()
    cupy.cuda.Device(int(os.environ.get(GPU_NUMBER, 0)) % count).use()
    # A visible device proves little: run a kernel, cuBLAS and cuSOLVER.
    probe = cupy.eye(2)[None] + 1
    _stacked_eigh(matmul(probe, probe), False)
    return Device(
        name="gpu",
        namespace=_namespace,
        to_host=cupy.asnumpy,
        qr_r=qr_r,
        svd=svd,
        multiply_into=matmul,
        checked=functools.partial(cupyx.errstate, linalg="raise"),
        cheap_loops=True,
        memory=int(cupy.cuda.Device().mem_info[1]),
        count=count,
    )
