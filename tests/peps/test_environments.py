import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tnsim
from tnsim import hamiltonian, lattice, measure, start_state
from tnsim.methods import environments
from tnsim.peps import boundary, strips
from tnsim.peps.beliefs import propagate
from tnsim.peps.packed import pack_kets
from truth import LOPSIDED, expectation, lopsided_matrix, operator, random_state, vector_of


def assert_exact(state, tolerance=1e-9, **keys):
    """The energy, the norm, and operators near, far, repeated and not Hermitian, against the full vector."""
    graph, last = state.lattice, state.lattice.sites - 1
    asked = {
        "Sy": [[site] for site in range(graph.sites)],
        "Sx Sy": graph.pairs + [pair[::-1] for pair in graph.pairs[:2]] + [[0, last], [last // 2, 0], [last, last]],
        "Sp Sz Sy": [[last, 0, last // 2], [1, 2, 3]],
    }
    found = measure(
        state,
        hamiltonian(graph, **LOPSIDED),
        [{"op": op, "at": at} for op, at in asked.items()],
        tolerance=1e-11,
        **keys,
    )
    vector = vector_of(state)
    assert found["log_norm"].value == pytest.approx(np.log(np.linalg.norm(vector)), abs=tolerance)
    assert found["energy"].value == pytest.approx(expectation(vector, lopsided_matrix(graph)).real, abs=tolerance)
    for op, places in asked.items():
        values = found[op].value + (0 if found[op].imag is None else 1j * found[op].imag)
        np.testing.assert_allclose(
            values, [expectation(vector, operator(graph.sites, op, p)) for p in places], atol=tolerance
        )
    assert all(result.contraction_converged for result in found.values())
    return found


ROWS = [
    {"kind": "square", "size": [4, 3]},
    {"kind": "hexagonal", "size": [3, 2]},
    {"kind": "hexagonal", "size": [2, 3], "trim": True},
    {"kind": "triangular", "size": [3, 3]},
    {"kind": "kagome", "size": [2, 2]},
    {"kind": "heavy_hex", "size": [2, 1]},
    {"kind": "square", "size": [3, 3], "boundary": "cylinder"},
    {"kind": "chain", "size": 6},
]
TORUS = {"kind": "square", "size": [3, 2], "boundary": "periodic"}
PIECES = {"kind": "graph", "bonds": [[0, 1], [1, 2], [2, 0], [4, 5]], "sites": 7}


@pytest.fixture
def no_state_vector(monkeypatch):
    monkeypatch.setattr(environments, "vector_bytes", lambda *_: np.inf)


@pytest.mark.parametrize("shape", [*ROWS, TORUS, PIECES], ids=str)
def test_the_exact_network(shape, no_state_vector):
    assert_exact(random_state(lattice(**shape), [2, 1, 3, 2]), contraction="exact")


@pytest.mark.parametrize("shape", [ROWS[0], TORUS, PIECES], ids=str)
@pytest.mark.parametrize("dims", [[1], [3, 2]])
def test_auto_is_exact_on_small_states(shape, dims):
    assert assert_exact(random_state(lattice(**shape), dims)).contraction == "exact"


def test_slices(no_state_vector):
    with tnsim.using(memory="40 KiB"):
        assert_exact(random_state(lattice("square", [3, 3]), [2]), contraction="exact")


@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_a_large_enough_boundary_is_exact(shape):
    assert assert_exact(random_state(lattice(**shape), [2, 1, 3, 2]), contraction="boundary").contraction == "boundary"


def test_belief_propagation_is_exact_on_a_forest_and_on_one_loop():
    forest = lattice("graph", bonds=[[0, 1], [2, 1], [1, 3], [4, 3], [3, 5], [7, 8]], sites=9)
    assert_exact(random_state(forest, [3, 2, 1, 4]), contraction="bp")
    ring = random_state(lattice("chain", 5, boundary="periodic"), [3], offset=0.5)
    found, vector = measure(ring, hamiltonian(ring.lattice, **LOPSIDED), contraction="bp"), vector_of(ring)
    assert found["energy"].value == pytest.approx(expectation(vector, lopsided_matrix(ring.lattice)).real, abs=1e-9)
    assert found["log_norm"].value == pytest.approx(np.log(np.linalg.norm(vector)), abs=1e-9)


@pytest.mark.parametrize("size", [[7, 1], [3, 3]])
def test_after_a_circuit_the_weights_are_the_messages(size):
    graph = lattice("square", size)
    gates = [{"gate": "ry", "angle": 0.9}, {"gate": "rzz", "angle": 0.7}, {"gate": "rx", "angle": 0.4}]
    state = tnsim.evolve(start_state(graph, "up"), hamiltonian(graph, "ising"), "circuit", gates=gates).state
    assert propagate(pack_kets(state, by_sublattice=True), 1e-12).sweeps == 1
    found, vector = measure(state, None, "Sy", contraction="bp")["Sy"], vector_of(state)
    exact = [expectation(vector, operator(graph.sites, "Sy", [site])).real for site in range(graph.sites)]
    assert found.value == pytest.approx(exact, abs=1e-12)  # one layer's light cone holds no loop


def test_belief_propagation_joins_the_ends_of_a_bond_of_size_one():
    assert_exact(random_state(lattice("chain", 5, boundary="periodic"), [1, 2, 3, 2, 2]), contraction="bp")


def test_a_lopsided_gauge_does_not_mislead_the_boundary():
    square, random = lattice("square", [5, 5]), np.random.default_rng(1)
    fair = random_state(square, [2], offset=1.5, is_complex=False)
    tensors, weights = fair.arrays()
    for bond, pair in enumerate(square.pairs):
        gauge = np.linalg.qr(random.normal(size=(2, 2)))[0] * [1, 300]
        for site, matrix in zip(pair, (weights[bond][:, None] * gauge, np.linalg.inv(gauge).T)):
            axis = 1 + square.incident[site].index(bond)
            tensors[site] = np.moveaxis(np.moveaxis(tensors[site], axis, -1) @ matrix, -1, axis)
    model = hamiltonian(square, "heisenberg")
    found = measure(tnsim.peps_state(square, tensors), model, chi=8)["energy"]
    assert abs(found.value - measure(fair, model, contraction="exact")["energy"].value) < found.contraction_error < 1e-3


@pytest.mark.parametrize("contraction", ["exact", "boundary", "bp"])
def test_a_cat_state_keeps_both_branches_or_says_so(contraction):
    square = lattice("square", [4, 4])
    tensors = [np.zeros([2] * (1 + len(bonds))) for bonds in square.incident]
    for array in tensors:
        array.flat[0], array.flat[-1] = 1, 0.97
    found = measure(tnsim.peps_state(square, tensors), None, "Z", contraction=contraction)["Z"]
    assert np.abs(found.value - (1 - 0.97**32) / (1 + 0.97**32)).max() <= found.contraction_error + 1e-12
    assert found.contraction_converged == (contraction != "bp")


def test_a_product_state_past_float64():
    honeycomb = lattice("hexagonal", [20, 20])
    found = measure(start_state(honeycomb, [[3, 4]]), hamiltonian(honeycomb, "ising"), contraction="exact")
    assert found["log_norm"].value == pytest.approx(800 * np.log(5))
    assert found["energy"].value == pytest.approx(-1160 * 0.28**2)


@pytest.mark.parametrize("contraction", ["exact", "boundary", "bp"])
def test_a_zero_state_is_refused(contraction):
    tensors = [np.array([[1, 0], [1, 0]]), np.array([[0, 1], [0, 1]])]
    with pytest.raises(tnsim.InputError, match="zero"):
        measure(tnsim.peps_state(lattice("chain", 2), tensors), contraction=contraction)


def test_reductions():
    found = measure(
        start_state(lattice("chain", 4), ["up", "down", "down", "down"]),
        observables=[{"op": "Z", "name": name, "reduce": name} for name in ("mean", "staggered", "abs_mean")],
    )
    assert [found[name].value for name in ("mean", "staggered", "abs_mean")] == pytest.approx([-0.5, 0.5, 1])


def test_auto_falls_back_on_belief_propagation_only_on_a_large_torus_and_says_so():
    small, large = (random_state(lattice("square", [n, n], boundary="periodic"), [2], offset=2) for n in (3, 12))
    assert (measure(small).contraction, measure(small).warnings) == ("exact", [])
    assert measure(large).contraction == "bp"
    assert any("belief propagation was used" in text for text in measure(large).warnings)
    with pytest.raises(tnsim.InputError, match="open edges"):
        measure(large, contraction="boundary")


def test_too_large_for_exact_names_the_way_out():
    with pytest.raises(tnsim.TooLargeError, match="boundary"):
        measure(start_state(lattice("square", [20, 20]), "random", bond_dim=4), contraction="exact")


def test_chi_stops_at_the_memory_budget_and_stays_inside_it():
    state = random_state(lattice("square", [8, 8]), [3], is_complex=False)
    model = hamiltonian(state.lattice, "heisenberg")
    with tnsim.using(memory="6 MiB", threads=1):
        measure(state, model, contraction="boundary")  # plans are not arrays
        tracemalloc.start()
        found = measure(state, model, contraction="boundary")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not found["energy"].contraction_converged and "run.memory" in found.warnings[-1]
    assert peak < 6 * 2**20


@pytest.mark.parametrize("dims", [[2], [2, 2, 1, 2, 2]], ids=["even", "ragged"])
@pytest.mark.parametrize(("kind", "size"), [("square", [6, 6]), ("square", [7, 4]), ("hexagonal", [5, 5])], ids=str)
def test_rows_that_look_alike_share_a_stack_and_keep_their_own_values(kind, size, dims, monkeypatch):
    state = random_state(lattice(kind, size), dims, offset=0.5)
    model, asked = hamiltonian(state.lattice, **LOPSIDED), ["Sy", "Sx Sz"]
    exact = measure(state, model, asked, contraction="exact")
    spies = [(boundary, "fit_row"), (strips, "_read")]
    for module, name in spies:
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    with tnsim.using(precision="double"):
        for name, result in measure(state, model, asked, chi=64).items():
            assert result.value == pytest.approx(exact[name].value, abs=1e-10)
        boundary.fit_row.reset_mock(), strips._read.reset_mock()
        measure(state, model, asked, chi=4)
    if len(dims) == 1:  # at each of two chis, a call for each row would make 2 * sum(size) strips and twice the fits
        assert boundary.fit_row.call_count < 2 * sum(size) and strips._read.call_count < 1.3 * sum(size)


def test_a_warm_start_serves_whichever_way_its_sweeps_ended():
    """Stored ones, such as those of 0.2.0, can end at either side."""
    state = random_state(lattice("square", [5, 4]), [2], offset=0.5)
    first = measure(state, chi=12)
    turned = {key: replace(own, ends_right=key[2] % 2 == 0) for key, own in first.warm.boundaries.items()}
    found = measure(state, chi=16, after=replace(first, warm=replace(first.warm, boundaries=turned)))
    exact = measure(state, contraction="exact")["log_norm"].value
    assert turned and found["log_norm"].value == pytest.approx(exact, abs=1e-10)


def test_measuring_changes_nothing_and_threads_change_nothing():
    state = random_state(lattice("square", [5, 5]), [3], offset=1)
    model, before, results = hamiltonian(state.lattice, **LOPSIDED), state.arrays(), []
    for threads in (1, 2):
        with tnsim.using(threads=threads):
            results.append(measure(state, model, chi=16)["energy"])
    assert results[0] == results[1]
    assert all(np.array_equal(a, b) for old, new in zip(before, state.arrays()) for a, b in zip(old, new))


@pytest.mark.parametrize(("size", "time", "keys"), [([12, 4], 3, {"contraction": "exact"}), ([3, 3], 4, {"chi": 16})])
def test_cancellation_shows_in_a_lone_norm_and_an_untruncated_boundary(size, time, keys):
    model = hamiltonian(lattice("triangular", size), "ising", J=-1)
    state = tnsim.evolve(start_state(model, "plus"), model, time=time, bond_dim=2).state
    found = measure(state, model if "chi" in keys else None, **keys)
    assert not any(own.contraction_converged for own in found.values()) and "cancel" in found.warnings[-1]


def test_loops_that_leave_the_norm_alone_still_count_in_the_error():
    square = lattice("square", [3, 3])
    state = start_state(square, "up")
    for _ in range(2):
        state = tnsim.apply_gate(tnsim.apply_gate(state, "rx", "sites", 1.2), "rzz", "bonds", -np.pi / 2)
    found, exact = (measure(own, None, "Y Y", contraction="bp")["Y Y"] for own in (state, tnsim.to_dense(state)))
    assert 0.01 < np.abs(found.value - exact.value).max() < found.contraction_error


@pytest.mark.parametrize(("size", "cap"), [([2, 2], 4), ([3, 2], 6)])
def test_the_cluster_update_with_more_room_than_a_loop_can_use(size, cap):
    model = hamiltonian(lattice("square", size), "heisenberg")
    start = start_state(model, "neel")
    found = tnsim.evolve(start, model, time=0.5, bond_dim=cap, update="cluster").state
    assert tnsim.fidelity(found, tnsim.evolve(tnsim.to_dense(start), model, time=0.5).state).value > 1 - 1e-4


@pytest.mark.filterwarnings("ignore:heavy truncation")
@pytest.mark.parametrize("with_energy", [False, True])
def test_an_exact_measurement_after_another_takes_a_path_of_its_own_to_the_same_values(with_energy):
    model = hamiltonian(lattice("hexagonal", [4, 5]), "heisenberg")
    state = tnsim.evolve(start_state(model, "neel"), model, time=1, dt=0.1, bond_dim=3).state
    truth = measure(state, model, contraction="boundary", tolerance=1e-10)
    found = measure(state, model if with_energy else None, contraction="exact", after=truth)
    assert found.contraction == "exact" and not found.warnings
    for name, own in found.items():
        assert own.value == pytest.approx(truth[name].value, abs=1e-8)
