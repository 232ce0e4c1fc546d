import contextlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tnsim import NumericalError, tensor
from tnsim.engine import STACK, chain, eigh, gram_root, qr, truncated_svd
from tnsim.engine.krylov import exponential, lowest
from tnsim.errors import ZeroStateError

LEGS = (STACK, "row", "column")


@st.composite
def stacks(draw):
    """Stacks of matrices that may be complex, wide, tall, rank-deficient and far from 1 in size."""
    random = np.random.default_rng(draw(st.integers(0, 999)))
    rows, columns, rank = (draw(st.integers(1, 7)) for _ in range(3))
    factors = [random.normal(size=(3, *shape, 2)) @ [1, 1j] for shape in ((rows, rank), (rank, columns))]
    matrices = factors[0] @ factors[1] if draw(st.booleans()) else factors[0].real @ factors[1].real
    return matrices * draw(st.sampled_from([1e-60, 1, 1e60])), min(rows, columns, rank)


def close(found, expected, tolerance=1e-11):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@given(stacks(), st.booleans(), st.integers(1, 7))
def test_truncation_is_the_best_of_its_rank(case, precise, cap):
    matrices, rank = case
    kept = truncated_svd(tensor(matrices, LEGS), ("column",), "new", cap, precise)
    u, s, v = np.linalg.svd(matrices, full_matrices=False)
    rank = min(rank, cap)
    assert kept.rank.tolist() == [rank] * 3
    product = chain(kept.u * kept.s, kept.v).numpy(LEGS) * kept.norm[:, None, None]
    close(product, (u[..., :rank] * s[:, None, :rank]) @ v[:, :rank], 1e-11 if precise else 1e-7)
    np.testing.assert_allclose(kept.discarded, (s[:, rank:] ** 2).sum(1) / (s**2).sum(1), atol=1e-12)


def test_members_of_lower_rank_are_padded_with_zeros():
    kept = truncated_svd(tensor([np.diag([2, 1, 0]), np.diag([3, 1e-14, 0])], LEGS), ("column",), "new", 3)
    assert kept.rank.tolist() == [2, 1]
    assert not kept.u.numpy((STACK, "row", "new"))[1, :, 1].any()


@given(stacks(), st.booleans())
def test_a_root_has_the_same_gram_matrix(case, precise):
    root = gram_root(tensor(case[0], LEGS), ("column",), "row", precise).numpy(LEGS)
    close(root.conj().mT @ root, case[0].conj().mT @ case[0])


@given(stacks())
def test_qr_and_eigh_rebuild_their_input(case):
    q, r = qr(tensor(case[0], LEGS), ("column",), "new")
    close(chain(q, r).numpy(LEGS), case[0])
    isometry = q.numpy((STACK, "row", "new"))
    close(isometry.conj().mT @ isometry, np.broadcast_to(np.eye(q.size("new")), (3, q.size("new"), q.size("new"))))
    gram = case[0] @ case[0].conj().mT
    values, vectors = eigh(tensor(gram, LEGS), {"row": "column"}, "new")
    close(chain(vectors * values, vectors.conj().rename({"row": "column"})).numpy(LEGS), gram)


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize("factor", [np.inf, np.nan, 0.0])
def test_a_matrix_that_is_zero_or_not_finite_is_caught(precise, factor):
    with pytest.raises(NumericalError if factor else ZeroStateError), np.errstate(all="ignore"):
        truncated_svd(tensor(np.ones((1, 3, 3)), LEGS) * factor, ("column",), "new", 2, precise)


def test_a_solver_that_fails_silently_is_caught(chosen_device):
    """CuPy returns wrong numbers without a word, unless the call is inside the device's `checked`."""
    checking = []

    @contextlib.contextmanager
    def checked():
        checking.append(True)
        yield

    def failing(matrix):
        if checking:
            raise np.linalg.LinAlgError("did not converge")
        return chosen_device.svd(matrix * 2)

    broken = replace(chosen_device, svd=failing, checked=checked)
    with pytest.raises(NumericalError, match="did not converge"):
        truncated_svd(tensor(np.ones((1, 3, 3)), LEGS, broken), ("column",), "new", 2)


@pytest.mark.parametrize("factor", [-0.3, -40.0, -0.5j, -25j])
def test_lanczos_against_the_full_matrix(factor):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(60, 60, 2)) @ [1, 1j] / 10
    matrix, start = matrix + matrix.conj().T, np.ones(60) / 60**0.5
    values, vectors = np.linalg.eigh(matrix)

    def operator(vector):
        return chain(tensor(matrix, "ba"), vector).rename({"b": "a"})

    result, log_norm = exponential(operator, tensor(start, "a"), factor, vectors=12)
    close(result.numpy() * np.exp(log_norm), vectors @ (np.exp(factor * values) * (vectors.conj().T @ start)), 1e-10)
    vector, value, residual = lowest(operator, tensor(start, "a"), vectors=12, restarts=100, tolerance=1e-10)
    assert value == pytest.approx(values[0], abs=1e-12)
    assert np.linalg.norm(matrix @ vector.numpy() - value * vector.numpy()) == pytest.approx(residual, abs=1e-11)
