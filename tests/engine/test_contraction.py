import math
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tnsim
from tnsim import InputError, NumericalError, TooLargeError, contract, contract_scaled, tensor
from tnsim.engine import STACK, chain, merge, paths


@st.composite
def networks(draw):
    """Any einsum: traces, hyperedges, sums over one leg, scalars and legs of size 1."""
    sizes = dict(zip("abcdefg", draw(st.lists(st.integers(1, 3), min_size=7, max_size=7))))
    inputs = draw(st.lists(st.text("abcdefg", max_size=4), min_size=1, max_size=9))
    used = sorted(set("".join(inputs)))
    output = draw(st.lists(st.sampled_from(used), unique=True)) if used else []
    random = np.random.default_rng(draw(st.integers(0, 99)))
    arrays = [random.normal(size=[sizes[leg] for leg in legs]) * draw(st.sampled_from([1, 1j])) for legs in inputs]
    return inputs, output, arrays


@given(networks())
def test_any_network_equals_einsum(network):
    inputs, output, arrays = network
    result = contract(*map(tensor, arrays, inputs), output=output)
    assert result.legs == tuple(output)
    np.testing.assert_allclose(
        result.numpy(), np.einsum(",".join(inputs) + "->" + "".join(output), *arrays), atol=1e-10
    )


@given(st.integers(0, 10**6), st.booleans())
def test_every_layout_of_a_large_chain_equals_einsum(seed, stacked):
    random = np.random.default_rng(seed)
    sizes = dict(zip("abcdefghijs", [12, 3, 4, 12, 3, 4, 9, 2, 3, 4, 2]))
    inputs = ["".join(random.permutation(list(legs + "s" * stacked))) for legs in ("abcd", "aefg", "behi", "cfhj")]
    arrays = [random.normal(size=[sizes[leg] for leg in legs]) for legs in inputs]
    tensors = [tensor(array, legs).rename({"s": STACK}) for array, legs in zip(arrays, inputs)]
    output = "dgij" + "s" * stacked
    expected = np.einsum(",".join(inputs) + "->" + output, *arrays, optimize=True)
    for result in (chain(*tensors, then=tuple(random.choice(list("dgij"), 2, replace=False))), merge(*tensors)):
        np.testing.assert_allclose(result.rename({STACK: "s"}).numpy(output), expected, atol=1e-9)


def grid(length, size, seed=0):
    random = np.random.default_rng(seed)
    lattice = tnsim.lattice("square", [length, length])
    return [tensor(random.uniform(size=[size] * len(bonds)), bonds) for bonds in lattice.incident]


def test_thousands_of_size_one_bonds_and_a_result_past_float64():
    lattice = tnsim.lattice("square", [40, 40])
    tensors = [tensor(np.full([1] * len(bonds), -1e200), bonds) for bonds in lattice.incident]
    mantissa, log_scale = contract_scaled(*tensors)
    assert math.log(mantissa.item()) + log_scale == pytest.approx(1600 * 200 * math.log(10), rel=1e-13)
    with pytest.raises(NumericalError, match="contract_scaled"):
        contract(*tensors)


def test_a_long_ring_neither_overflows_nor_underflows():
    for entry in (1e-30, 1e30):
        ring = [tensor(np.full((3, 3), entry), (n, (n + 1) % 3000)) for n in range(3000)]
        mantissa, log_scale = contract_scaled(*ring)
        assert math.log(mantissa.item()) + log_scale == pytest.approx(3000 * math.log(3 * entry), rel=1e-12)


def test_a_zero_network_is_zero():
    assert contract(tensor([1, 0], "a"), tensor([0, 1], "a"), tensor(2.0)).item() == 0


def test_slices_give_the_same_value_inside_the_budget(chosen_device):
    tensors = grid(5, 6)
    whole = contract(*tensors).item()
    with tnsim.using(memory="128 KiB"):
        assert contract(*tensors).item() == pytest.approx(whole, rel=1e-12)
        tracemalloc.start()
        contract(*tensors)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 128 * 1024 + sum(t.nbytes for t in tensors) + 40_000  # Python's own objects


def test_a_hopeless_network_is_refused():
    with pytest.raises(TooLargeError, match="too large"):
        contract(*grid(30, 4))


def test_a_plan_is_found_once_for_each_shape(monkeypatch):
    contract(*grid(4, 5))
    monkeypatch.setattr(paths, "grow_tree", None)
    renamed = [t.rename({leg: f"bond {leg}" for leg in t.legs}) for t in grid(4, 5, seed=1)]
    assert contract(*renamed).item() > 0


@pytest.mark.process
def test_the_search_does_not_depend_on_cotengrust(tmp_path):
    names = "optimize_greedy = optimize_optimal = optimize_random_greedy_track_flops"
    (tmp_path / "cotengrust.py").write_text(f"{names} = lambda *_, **keys: exit('cotengrust was called')")
    script = """
import tnsim
lattice = tnsim.lattice("hexagonal", [4, 4])
with tnsim.using(device="cpu", memory="8 MiB"):
    state = tnsim.start_state(lattice, "random", bond_dim=4)
    print(tnsim.measure(state, tnsim.hamiltonian(lattice, "heisenberg"), contraction="exact")["energy"].value)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == "" and math.isfinite(float(done.stdout))


def test_a_given_path_is_used_and_checked():
    tensors = [tensor(np.arange(4.0).reshape(2, 2) + n, (n, n + 1)) for n in range(3)]
    expected = np.linalg.multi_dot([t.numpy() for t in tensors])
    np.testing.assert_allclose(contract(*tensors, path=[(1, 2), (0, 3)]).numpy(), expected)
    for path in ([(1, 2)], [(1, 2), (1, 3)], [(0, 7), (1, 2)]):
        with pytest.raises(InputError, match="path"):
            contract(*tensors, path=path)


def test_threads_share_plans_and_get_their_own_results():
    cases = [grid(4, 3, seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda tensors: contract(*tensors).item(), cases))
    assert together == [contract(*tensors).item() for tensors in cases]


@pytest.mark.parametrize("operation", [contract, chain, lambda a, b: a * b])
def test_a_size_one_leg_is_not_broadcast(operation):
    with pytest.raises(InputError, match=r"mismatched.*'left'"):
        operation(tensor(np.ones((2, 3)), ["left", "up"]), tensor(np.ones(1), ["left"]))


def test_numbers_that_are_not_finite_are_caught():
    with pytest.raises(NumericalError):
        tensor([1, np.nan], "a")
    good = tensor([1.0, 2.0], "a")
    with pytest.raises(NumericalError), np.errstate(all="ignore"):
        contract(good * np.inf, good)
