import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tnsim
from tnsim import contract, eigh, qr, svd, tensor, value_and_grad
from tnsim.engine import chain


def assert_slopes(function, *arrays, tolerance=2e-6):
    """The gradient against central differences, along a random direction for each argument."""
    random, step = np.random.default_rng(5), 1e-5
    value, gradients = value_and_grad(lambda arrays: function(*arrays))(list(arrays))
    assert value == pytest.approx(function(*arrays), abs=1e-6)
    for number, (array, gradient) in enumerate(zip(arrays, gradients)):
        way = random.normal(size=np.shape(array)) + (
            1j * random.normal(size=np.shape(array)) if np.iscomplexobj(array) else 0
        )
        ends = [function(*arrays[:number], array + sign * step * way, *arrays[number + 1 :]) for sign in (1, -1)]
        assert np.iscomplexobj(gradient) == np.iscomplexobj(array)
        assert np.vdot(gradient, way).real == pytest.approx(
            (ends[0] - ends[1]) / (2 * step), abs=tolerance, rel=tolerance
        )


def normal(random, shape, is_complex):
    return random.normal(size=shape) + (1j * random.normal(size=shape) if is_complex else 0)


def weighted(t, legs="ij"):
    weights = normal(np.random.default_rng(9), [t.size(leg) for leg in legs], True)
    return chain(t, tensor(weights, legs)).item().real


@given(st.lists(st.text("abcde", max_size=3), min_size=1, max_size=6), st.integers(0, 99))
def test_any_network(inputs, seed):
    random = np.random.default_rng(seed)
    sizes, output = dict(zip("abcde", random.integers(1, 4, 5))), sorted(set(inputs[0]))[:2]
    arrays = [normal(random, [sizes[leg] for leg in legs], random.random() < 0.5) for legs in inputs]
    assert_slopes(lambda *own: weighted(contract(*map(tensor, own, inputs), output=output).conj(), output), *arrays)


@given(st.integers(0, 999))
def test_every_layout_of_a_chain(seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip("abcdefghij", [12, 3, 4, 12, 3, 4, 9, 2, 3, 1]))
    inputs = ["".join(random.permutation(list(legs))) for legs in ("abcd", "aefg", "behi", "cfhj")]
    arrays = [normal(random, [sizes[leg] for leg in legs], random.random() < 0.3) / 3 for legs in inputs]
    assert_slopes(lambda *own: weighted(chain(*map(tensor, own, inputs)), "dgij"), *arrays)


@st.composite
def matrices(draw):
    """With singular values that may be equal, or zero."""
    random, is_complex = np.random.default_rng(draw(st.integers(0, 999))), draw(st.booleans())
    shape = draw(st.integers(1, 5)), draw(st.integers(1, 5))
    values = sorted(draw(st.lists(st.sampled_from([0, 0.5, 1, 1, 2]), min_size=min(shape), max_size=min(shape))))[::-1]
    u, v = (np.linalg.qr(normal(random, (size, min(shape)), is_complex))[0] for size in shape)
    return (u * values) @ v.conj().T, values


@given(matrices(), st.integers(1, 5))
def test_truncated_svd(case, rank):
    matrix, values = case
    while rank < len(values) and values[rank - 1] == values[rank]:
        rank += 1  # a cut through equal values has no derivative

    def truncated(array):
        u, s, v = svd(tensor(array, "ij"), ["j"], "k", rank)
        return weighted(chain(u * s, v))

    assert_slopes(truncated, matrix)


def test_the_truncation_of_equal_singular_values():
    def function(t):
        u, s, v = svd(t, ["j"], "k", 2)
        return contract(u * s, v, tensor(np.arange(1, 10).reshape(3, 3), "ij"))

    gradient = value_and_grad(function)(tensor(np.diag([1, 1, 0.5]), "ij"))[1]
    np.testing.assert_allclose(gradient.numpy("ij"), [[1, 2, 26 / 3], [4, 5, 40 / 3], [34 / 3, 44 / 3, 0]], atol=1e-6)


@given(matrices())
def test_qr(case):
    def invariant(array):
        q, r = qr(tensor(array, "ij"), ["j"], "k")
        return weighted(chain(q, r)) + weighted(chain(r, r.conj().rename({"j": "i"})))

    def factors(array):
        q, r = qr(tensor(array, "ij"), ["j"], "k")
        return weighted(q * q.conj(), "ik") + weighted(r * r.conj(), "kj")

    assert_slopes(invariant, case[0])
    if min(case[1]):
        assert_slopes(factors, case[0], tolerance=1e-4)


@given(matrices())
def test_a_function_of_a_hermitian_matrix(case):
    def cubed(array):
        t = tensor(array, "ij")
        values, vectors = eigh(t + t.conj().rename({"i": "j", "j": "i"}), {"i": "j"}, "k")
        return weighted(chain(vectors * (values * values * values), vectors.conj().rename({"i": "j"})))

    assert_slopes(cubed, case[0] @ case[0].conj().T / 8)


def test_python_control_flow_and_scalars():
    def function(x, z):
        result = tensor(z).conj()
        for outer in range(len(x)):
            for inner in range(outer):
                if x[inner] < 0:
                    continue
                result = result * (tensor(x[inner] ** 2) + tensor(z) / x[outer])
        while abs(result.item()) < 50:
            result = 2 * result
        return abs(result.item()) - result.item().imag

    assert_slopes(function, np.array([0.3, -1.0, 0.8, 2.0]), 0.4 + 0.7j)


def test_ten_thousand_steps():
    def function(angle):
        vector, turn = tensor([1, 0], "a"), tnsim.gate("ry", ["b", "a"], angle)
        for _ in range(10_000):
            vector = chain(turn, vector).rename({"b": "a"})
        return chain(vector, tensor([0, 1], "a"))

    assert value_and_grad(function)(1e-4) == pytest.approx((np.sin(0.5), 5000 * np.cos(0.5)))


@pytest.mark.slow
def test_the_way_back_is_sliced_to_fit_and_a_compiled_network_serves_it(chosen_device):
    lattice, random = tnsim.lattice("square", [5, 5]), np.random.default_rng(0)
    tensors = [tensor(random.uniform(size=[5] * len(bonds)), bonds) for bonds in lattice.incident]
    network = tnsim.compile_network(*tensors, uses=1)
    function = value_and_grad(lambda own: network.scaled(*own)[0].item().log())
    whole = function(tensors)[1]
    assert chain(whole[7], tensors[7]).item() == pytest.approx(1)  # the network is linear in each tensor
    with tnsim.using(memory="1200 KiB"):
        function(tensors)
        tracemalloc.start()
        sliced = function(tensors)[1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1200 * 1024
    np.testing.assert_allclose(sliced[12].numpy(), whole[12].numpy())


def test_a_zero_value_has_a_gradient():
    def function(x):
        return contract(
            tensor(x, "a"),
            *[tensor(np.eye(2), legs) for legs in zip("abcdefghijk", "bcdefghijkl")],
            tensor([3, 4], "l"),
        )

    assert value_and_grad(function)(np.zeros(2))[1].tolist() == pytest.approx([3, 4])


def test_a_tape_past_the_budget_is_refused():
    def function(t):
        for _ in range(100):
            t = chain(t, t.rename({"i": "j", "j": "k"})).rename({"k": "j"})
        return weighted(t)

    with tnsim.using(memory="1 MiB"), pytest.raises(tnsim.TooLargeError, match="gradient"):
        value_and_grad(function)(tensor(np.eye(100), "ij"))


@pytest.mark.parametrize("leak", [float, np.tanh, np.asarray, lambda x: tensor(x).numpy()])
def test_a_gradient_is_never_lost_silently(leak):
    with pytest.raises(TypeError):
        value_and_grad(leak)(0.3)


def test_a_complex_value_is_refused():
    with pytest.raises(tnsim.InputError, match="real"):
        value_and_grad(lambda x: x * 1j)(0.3)


def test_everyday_arithmetic():
    def function(x):
        powers = sum(x[0, 0] ** k for k in range(3)) + 2 ** x[1, 0]
        return powers + (np.array([1.0, 2.0]) * np.sin(x).sum(axis=0) / np.sqrt(np.exp(x[1]))).sum()

    assert_slopes(function, np.array([[0.0, 0.3], [0.7, -1.2]]))


@pytest.mark.parametrize(
    "call", [lambda t: qr(t, ["j"], "i"), lambda t: svd(t, ["j"], "k", 0), lambda t: eigh(t, {"i": "k"}, "n")]
)
def test_bad_factorisations_are_refused(call):
    with pytest.raises(tnsim.InputError):
        call(tensor(np.eye(3), "ij"))
