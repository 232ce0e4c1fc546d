"""The routines that a GPU uses in place of CuPy's own: their logic on NumPy, and their results on the chosen device."""

import functools

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from tnsim import NumericalError, tensor
from tnsim.engine import STACK, qr, truncated_svd
from tnsim.engine.cholesky_qr import CholeskyQr
from tnsim.engine.gemm import plan_gemm

LEGS = (STACK, "row", "column")
TYPES = (np.float32, np.float64, np.complex64, np.complex128)


def random(seed, shape, dtype):
    values = np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def close(found, expected, roundings=100):
    assert found.shape == expected.shape and found.dtype == expected.dtype
    assert np.abs(found - expected).max() <= roundings * np.finfo(found.dtype).eps * np.abs(expected).max()


@st.composite
def operands(draw):
    """For each side of a product: an array, and how to permute and cut it into the stack of matrices."""
    loops, (m, k, n) = draw(st.lists(st.integers(1, 3), max_size=2)), (draw(st.integers(1, 4)) for _ in range(3))
    sides, dtype = [], draw(st.sampled_from(TYPES))
    for seed, matrix in enumerate([(m, k), (k, n)]):
        shape = [*(draw(st.sampled_from([size, 1])) for size in loops[draw(st.integers(0, 1)) :]), *matrix]
        order, margin = draw(st.permutations(range(len(shape)))), draw(st.integers(0, 1))
        whole = random(seed, [shape[axis] + margin for axis in order], dtype)
        sides.append((whole, tuple(np.argsort(order).tolist()), tuple(map(slice, shape))))
    return sides


@given(operands())
def test_a_plan_tells_blas_where_the_matrices_lie(sides):
    a, b = views = [whole.transpose(order)[cut] for whole, order, cut in sides]
    plan = plan_gemm(*[own for v in views for own in (v.shape, tuple(s // v.itemsize for s in v.strides))])
    if plan is None:
        assert any(v.itemsize not in v.strides[-2:] for v in views)
        return

    def read(whole, start, operand, rows, columns):
        assert operand.pitch >= (rows if operand.transposed else columns)  # BLAS insists
        down, across = (1, operand.pitch) if operand.transposed else (operand.pitch, 1)
        return whole.ravel()[start + np.add.outer(down * np.arange(rows), across * np.arange(columns))]

    (m, n), result = plan.shape[-2:], np.zeros(plan.shape, a.dtype)
    offsets = np.outer(plan.steps, range(plan.offsets.shape[1])) if plan.steps else plan.offsets
    for left, right, out in offsets.T:
        product = read(sides[0][0], left, plan.left, m, plan.summed)
        result.ravel()[out : out + m * n] = (product @ read(sides[1][0], right, plan.right, plan.summed, n)).ravel()
    close(result, a @ b)


@given(operands())
def test_a_device_multiplies_any_views(chosen_device, sides):
    xp = chosen_device.xp
    found = xp.matmul(*[xp.permute_dims(chosen_device.put(whole), order)[cut] for whole, order, cut in sides])
    close(chosen_device.to_host(found), np.matmul(*[whole.transpose(order)[cut] for whole, order, cut in sides]))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "shapes", [((3, 2, 9001), (3, 9001, 3)), ((70001, 3, 2), (2, 3)), ((301, 1, 3, 5), (233, 5, 1))]
)
def test_a_device_multiplies_long_sums_and_long_stacks(chosen_device, shapes, dtype):
    a, b = (random(seed, shape, dtype) for seed, shape in enumerate(shapes))
    close(chosen_device.to_host(chosen_device.xp.matmul(chosen_device.put(a), chosen_device.put(b))), a @ b)


def tall_stack(dtype, fault):
    matrices = random(0, (9, 70, 12), dtype)
    u, _, v = np.linalg.svd(matrices, full_matrices=False)
    graded, columns = np.logspace(0, -15, 12).astype(dtype), np.arange(12)
    return {
        "none": matrices,
        "graded values": (u * graded) @ v,
        "graded columns": matrices * graded,
        "low rank": (u * (columns < 5)) @ v,
        "a zero column": matrices * (columns != 3),
    }[fault]


FAULTS = ("none", "graded values", "graded columns", "low rank", "a zero column")


def check_qr(matrices, q, r):
    close(q @ r, matrices)
    close(q.conj().mT @ q, np.broadcast_to(np.eye(12, dtype=q.dtype), r.shape))
    assert not np.tril(r, -1).any()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_cholesky_qr_is_as_accurate_as_householders(dtype, fault):
    solver = CholeskyQr(np, functools.partial(scipy.linalg.solve_triangular, lower=True))
    matrices = tall_stack(dtype, fault)
    close(np.linalg.svdvals(solver.root(matrices)), np.linalg.svdvals(matrices), 2000)
    if fault == "a zero column":
        assert solver.factors(matrices) is None
    else:
        check_qr(matrices, *solver.factors(matrices))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_device_factors_a_tall_stack(chosen_device, dtype, fault):
    matrices = tall_stack(dtype, fault)
    on_device = chosen_device.put(matrices)
    check_qr(matrices, *map(chosen_device.to_host, chosen_device.xp.linalg.qr(on_device)))
    close(np.linalg.svdvals(chosen_device.to_host(chosen_device.qr_r(on_device))), np.linalg.svdvals(matrices), 2000)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(9, 20, 20), (520, 33, 33), (3, 70, 70), (1, 210, 210)])
def test_a_device_diagonalises_at_every_size(chosen_device, shape, dtype):
    matrices, linalg = random(0, shape, dtype), chosen_device.xp.linalg
    matrices = matrices + matrices.conj().mT
    lower = chosen_device.put(np.tril(matrices))
    values, vectors = map(chosen_device.to_host, linalg.eigh(lower))
    close((vectors * values[:, None]) @ vectors.conj().mT, matrices, 1000)
    close(chosen_device.to_host(linalg.eigvalsh(lower)), np.linalg.eigvalsh(matrices), 1000)
    u, s, v = map(chosen_device.to_host, chosen_device.svd(chosen_device.put(matrices)))
    close((u * s[:, None]) @ v, matrices, 1000)


@pytest.mark.parametrize("size", [12, 40])
def test_a_stack_that_is_not_finite_is_never_decomposed_in_silence(size):
    matrices = random(0, (9, size, size), float)
    matrices[4, 7, 5] = np.nan
    bad = tensor(np.ones_like(matrices), LEGS)
    bad = bad.like(bad.device.put(matrices))
    for precise in (False, True):
        with pytest.raises(NumericalError):
            truncated_svd(bad, ("column",), "new", 4, precise)
    assert np.isnan(qr(bad, ("column",), "new")[1].numpy()).any()
