from unittest import mock

import h5py
import numpy as np
import pytest
from scipy.integrate import quad

import tnsim
from tnsim import InputError, evolve, hamiltonian, lattice, measure, start_state, value_and_grad
from tnsim.methods import variational
from tnsim.model.spirals import wanted_spiral
from tnsim.peps import infinite_reading
from tnsim.peps.symmetric_ctmrg import symmetric_energy
from tnsim.peps.symmetry import find_symmetry
from truth import LOPSIDED, random_state

pytestmark = pytest.mark.filterwarnings("ignore:heavy truncation", "ignore:stopped by")


def classical(kind, size, coupling):
    """Its norm is the partition function of the classical Ising model."""
    plane = lattice(kind, size, boundary="infinite")
    model = hamiltonian(plane, "ising")
    return evolve(start_state(plane, "plus"), model, time=coupling / 2, dt=1, bond_dim=2).state, model


def onsager(coupling):
    """ln Z for each site."""
    k = 2 * np.sinh(2 * coupling) / np.cosh(2 * coupling) ** 2
    integral = quad(lambda angle: np.log((1 + np.sqrt(1 - (k * np.sin(angle)) ** 2)) / 2), 0, np.pi)[0]
    return np.log(2 * np.cosh(2 * coupling)) + integral / (2 * np.pi)


@pytest.mark.parametrize("size", [[1, 1], [3, 2]])
@pytest.mark.parametrize("coupling", [0.3, 0.6], ids=["disordered", "cat"])
def test_onsagers_solution(size, coupling):
    found = measure(*classical("square", size, coupling), tolerance=1e-8)
    assert set(found) == {"energy_per_site", "log_norm_per_site"}
    assert found["log_norm_per_site"].value == pytest.approx((onsager(coupling) - np.log(2)) / 2, abs=1e-8)
    assert found["energy_per_site"].value == pytest.approx(
        (onsager(coupling - 1e-5) - onsager(coupling + 1e-5)) / 2e-5, abs=1e-7
    )


def test_correlations_along_a_chain():
    found = measure(*classical("chain", 1, 0.4), ["correlation_length", {"op": "Z Z", "line": 12}])
    np.testing.assert_allclose(found["Z Z"].value, np.tanh(0.4) ** np.arange(1, 13), atol=1e-10)
    assert found["correlation_length"].value == pytest.approx(-1 / np.log(np.tanh(0.4)))


@pytest.mark.slow
def test_a_chain_with_a_long_memory_against_its_transfer_matrix():
    """Its corners are trivial from the first step, while its edges take hundreds to settle."""
    chain, tensor = lattice("chain", 2, boundary="infinite"), np.random.default_rng(0).normal(size=(2, 2, 2)) * 0.15
    tensor[0] += np.diag([1, 0.95])
    found = measure(tnsim.peps_state(chain, [tensor.transpose(0, 2, 1), tensor]), None, "Z")
    layers = [np.kron(own, own) for own in tensor]
    values, right = np.linalg.eig(layers[0] + layers[1])
    top = np.argmax(abs(values))
    expected = (np.linalg.inv(right) @ (layers[0] - layers[1]) @ right)[top, top] / values[top]
    np.testing.assert_allclose(found["Z"].value, expected.real, atol=1e-9)
    assert found["log_norm_per_site"].value == pytest.approx(np.log(abs(values[top])) / 2, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("square", [2, 3]), ("hexagonal", [1, 2])])
def test_a_complex_cell_agrees_with_the_middle_of_a_large_lattice(kind, size):
    plane, patch = lattice(kind, size, boundary="infinite"), lattice(kind, [13, 13])
    state = random_state(plane, [2, 2, 3], offset=2.5)
    (tensors, weights), links = state.arrays(), len(plane.cell.bonds)

    def home(x, y, inside, count):
        return ((x % size[0]) * size[1] + y % size[1]) * count + inside

    labels = [bond.label for bond in plane.cell.bonds]
    bonds = [
        home(*patch.coordinates[a, :2], labels.index(label), links) for (a, _), label in zip(patch.pairs, patch.labels)
    ]
    arrays = []
    for site, own in enumerate(patch.incident):
        there = home(*patch.coordinates[site], len(plane.cell.sites))
        axes = [1 + plane.incident[there].index(bonds[bond]) for bond in own]
        cut = [axis for axis in range(1, tensors[there].ndim) if axis not in axes]
        arrays.append(tensors[there].transpose(0, *axes, *cut).sum(axis=tuple(range(-len(cut), 0))))
    large = tnsim.peps_state(patch, arrays, [weights[bond] for bond in bonds])

    def middle(rows):
        return [row[:2] for row in rows.tolist() if patch.coordinates[row[0], :2].tolist() == [6, 6]]

    for op, at, rows in (("Sx Sy", "bonds", patch.bonds), ("Sy Sz", "next_bonds", patch.next_bonds)):
        expected = measure(large, None, {"op": op, "at": middle(rows)}, chi=12)[op].value
        np.testing.assert_allclose(
            measure(state, None, {"op": op, "at": at}, chi=16)[op].value[: len(expected)], expected, atol=2e-6
        )


def test_a_product_state_and_an_enlarged_cell(tmp_path):
    config = {
        "lattice": {"kind": "square", "size": [1, 1], "boundary": "infinite"},
        "model": {"kind": "heisenberg", "J2": 0.4},
    }
    for contraction in ("auto", "boundary"):
        report = tnsim.run(config | {"state": {"start": "neel"}, "measure": {"contraction": contraction}}, tmp_path)
        assert report["results"]["energy_per_site"]["value"] == pytest.approx(-0.3)
        assert "enlarged to [2, 2]" in report["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("update", ["simple", "cluster"])
def test_updates_act_as_on_a_torus_of_many_cells(update):
    values = []
    for size, boundary in (([2, 2], "infinite"), ([6, 6], "periodic")):
        graph = lattice("square", size, boundary=boundary)
        model = hamiltonian(graph, "heisenberg", J2=0.3, delta=0.7)
        state = evolve(start_state(graph, "neel"), model, time=0.2, dt=0.02, bond_dim=2, update=update).state
        values.append(state.log_scale / graph.sites)
    assert values[0] == pytest.approx(values[1], rel=1e-3)


@pytest.mark.slow
def test_the_gradient_and_the_ground_state(monkeypatch):
    plane = lattice("hexagonal", [1, 1], boundary="infinite")
    state, way, model = (
        random_state(plane, [2], offset=1.5),
        random_state(plane, [2], seed=1).tensors,
        hamiltonian(plane, **LOPSIDED),
    )
    gradient = value_and_grad(tnsim.expectation)(state, model, chi=12)[1]
    moved = [
        tnsim.peps_state(plane, [(t + w * step).numpy() for t, w in zip(state.tensors, way)], state.arrays()[1])
        for step in (1e-4, -1e-4)
    ]
    up, down = (tnsim.expectation(own, model, chi=12) for own in moved)
    assert sum(tnsim.contract(g.conj(), w).item().real for g, w in zip(gradient, way)) == pytest.approx(
        (up - down) / 2e-4, abs=1e-5
    )

    monkeypatch.setattr(variational, "MAX_STEPS", 3)
    chain = hamiltonian(lattice("chain", 2, boundary="infinite"), "ising", hx=2)
    exact = -quad(lambda k: np.sqrt(5 - 4 * np.cos(k)), 0, np.pi)[0] / np.pi  # Pfeuty's solution
    found = measure(evolve(start_state(chain), chain, "ground_state", bond_dim=3).state, chain)
    assert exact < found["energy_per_site"].value < exact + 1e-4 and abs(found["log_norm_per_site"].value) < 1e-8


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        ({"lattice.kind": "triangular"}, "four neighbours"),
        ({"state.kind": "dense"}, "peps"),
        ({"measure.contraction": "exact"}, "boundary"),
        ({"stages": {"method": "circuit", "gates": {"gate": "h"}}}, "finite"),
        ({"model.J2": 1, "lattice.kind": "hexagonal", "stages": {"method": "imaginary_time", "bond_dim": 2}}, "larger"),
        ({"lattice.size": [3, 3], "measure.observables": {"op": "Z Z", "at": [0, 8]}}, "two by two"),
        ({"lattice.boundary": "open", "measure.observables": "correlation_length"}, "infinite"),
    ],
)
def test_refusals(tmp_path, sets, words):
    with pytest.raises(InputError, match=words):
        tnsim.run(
            {"lattice": {"kind": "square", "size": [1, 1], "boundary": "infinite"}, "model": "heisenberg"},
            tmp_path,
            sets,
        )


@pytest.mark.parametrize(
    ("keys", "found"),
    [
        ({"kind": "heisenberg"}, True),
        ({"kind": "ising", "J": -1, "hx": 3}, True),
        (LOPSIDED, False),
        ({"kind": "ising", "J": [1, 2] * 4}, False),
    ],
)
def test_the_symmetric_form_is_found_where_the_model_has_it(keys, found):
    model = hamiltonian(lattice("square", [2, 2], boundary="infinite"), **keys)
    assert (find_symmetry(model) is not None) == found


@pytest.mark.slow
def test_the_published_heisenberg_energy_at_bond_size_2(monkeypatch):
    """-0.660231, from Hasik, Poilblanc and Becca's states: github.com/jurajHasik/j1j2_ipeps_states (CC BY 4.0)."""
    monkeypatch.setattr(variational, "MAX_STEPS", 2)
    model = hamiltonian(lattice("square", [2, 2], boundary="infinite"), "heisenberg")
    result = evolve(start_state(model), model, "ground_state", bond_dim=2)
    assert measure(result.state, model)["energy_per_site"].value == pytest.approx(-0.660231, abs=2e-5)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("square", {"kind": "heisenberg", "J2": 0.4, "terms": {"op": "I", "coeff": 2}}),
        ("square", {"kind": "ising", "J": -1, "hx": 3}),
        ("hexagonal", {"kind": "heisenberg", "site": "spin-1"}),
    ],
)
def test_the_symmetric_forms_agree_with_the_general_one(kind, keys):
    model = hamiltonian(lattice(kind, [1, 1], boundary="infinite"), **keys)
    symmetry, plane = find_symmetry(model), model.lattice
    one = symmetry.one_tensor(symmetry.start(2, [0]))
    one = one * one * one  # less like a product state
    arrays = [t.numpy(("phys", *bonds)) for t, bonds in zip(symmetry.spread(one), plane.incident)]
    general = measure(tnsim.peps_state(plane, arrays, site=model.site.name), model, tolerance=1e-8)["energy_per_site"]
    value, gradient = value_and_grad(lambda t: symmetric_energy(symmetry, t, 12, {}))(one)
    assert value / plane.sites == pytest.approx(general.value, abs=1e-8)
    way = symmetry.one_tensor(symmetry.start(2, [1]))
    up, down = (symmetric_energy(symmetry, one + way * step, 12, {}) for step in (1e-4, -1e-4))
    assert tnsim.contract(gradient, way).item() == pytest.approx((up - down) / 2e-4, rel=1e-4)


@pytest.mark.parametrize("lopsided", [0, 1e-6])
def test_only_a_symmetric_state_is_measured_in_the_cheap_form(lopsided, monkeypatch):
    model = hamiltonian(lattice("square", [2, 2], boundary="infinite"), "heisenberg", J2=0.2)
    symmetry, plane = find_symmetry(model), model.lattice
    one = symmetry.one_tensor(symmetry.start(2, [0]))
    arrays = [t.numpy(("phys", *bonds)) for t, bonds in zip(symmetry.spread(one * one * one), plane.incident)]
    arrays[3] = arrays[3] + lopsided * np.random.default_rng(0).normal(size=arrays[3].shape)
    state, asked = tnsim.peps_state(plane, arrays), ["Sz", {"op": "Sx Sx", "line": 3}, "correlation_length"]
    general = measure(state, model, asked, chi=12)
    monkeypatch.setattr(infinite_reading.InfiniteContraction, "gains_from_threads", lambda *_: True)
    cheap = mock.Mock(wraps=infinite_reading.symmetric_environment)
    monkeypatch.setattr(infinite_reading, "symmetric_environment", cheap)
    for name, result in measure(state, model, asked, chi=12).items():
        assert result.value == pytest.approx(general[name].value, abs=1e-3 if "length" in name else 1e-8)
    assert cheap.called == (not lopsided)


def test_a_stored_cell_whose_site_neighbours_itself(tmp_path):
    array, weights = np.random.default_rng(0).normal(1.5, size=(2, 3, 3, 2, 2)), np.array([1, 0.5, 0.2])
    with h5py.File(tmp_path / "one.h5", "w") as file:
        file.attrs.update(format="tnsim", format_version=1)
        file.create_group("state").attrs.update(kind="peps", log_scale=0.5)
        file["state/bonds"] = [[0, 0, 0, -1], [0, 0, 1, 0]]  # so the axes are -y, +y, +x, -x
        file["state/tensors/0"], file["state/weights/0"] = array, weights
    plane = lattice("square", [1, 1], boundary="infinite")
    state = tnsim.load_state(tmp_path / "one.h5", plane)
    for site, (found, bonds) in enumerate(zip(state.arrays()[0], plane.incident)):
        ways = [(plane.labels[bond], plane.pairs[bond][0] == site) for bond in bonds]
        order = [1 + ways.index(way) for way in (("y", False), ("y", True), ("x", True), ("x", False))]
        np.testing.assert_array_equal(found.transpose(0, *order), array)
    assert state.log_scale == 2 and state.arrays()[1][1].tolist() == weights.tolist()


def test_the_gradient_reaches_as_far_as_the_correlations():
    """A field on the weights of the classical Ising chain gives its susceptibility."""
    state, _ = classical("chain", [2], 1.5)
    gradient = value_and_grad(lambda own: tnsim.expectation(own, "Z", "sites", chi=4) / 2)(state)[1]
    parts = [(own.numpy(t.legs) * t.numpy()).reshape(2, -1).sum(axis=1) for own, t in zip(gradient, state.tensors)]
    assert sum(parts) @ [1, -1] == pytest.approx(2 * np.exp(3), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "size", "keys", "turns"),
    [
        ("square", [3, 2], {}, (180, 180)),
        ("square", [2, 2], {"J2": 0.8}, None),
        ("hexagonal", [1, 1], {}, None),
        ("chain", [3], {"site": "spin-1"}, (180, 0)),
        ("chain", [2], {"J2": 0.5}, (120, 0)),
        ("chain", [3], {"hz": 3}, None),
    ],
)
def test_an_order_that_the_cell_cannot_hold(kind, size, keys, turns):
    assert wanted_spiral(hamiltonian(lattice(kind, size, boundary="infinite"), "heisenberg", **keys)) == turns


def test_a_twisted_ferromagnet_does_not_stick_in_the_uniform_state(tmp_path):
    """It is the XXZ chain in a turning frame, whose Bethe energy is -0.369304."""
    config = {
        "lattice": {"kind": "chain", "size": 2, "boundary": "infinite"},
        "model": {"kind": "heisenberg", "J": -1, "terms": [{"op": "Sx Sy"}, {"op": "Sy Sx", "coeff": -1}]},
        "stages": [{"method": "imaginary_time", "bond_dim": 4, "dt": 0.1, "tolerance": 1e-3}],
    }
    report = tnsim.run(config, tmp_path)
    assert report["results"]["energy_per_site"]["value"] == pytest.approx(-0.369304, abs=3e-3)
    assert "45 degrees" in report["warnings"][0]


def test_a_short_cooling_that_loses_most_of_each_gate_says_so():
    model = hamiltonian(lattice("chain", 2, boundary="infinite"), "heisenberg")
    with pytest.warns(UserWarning, match="heavy truncation"):
        evolve(start_state(model), model, "thermal", beta=0.05, bond_dim=2)


def test_the_correlation_length_of_a_cat_state_is_not_converged():
    line, copy = lattice("chain", 2, boundary="infinite"), np.eye(2)[:, :, None] * np.eye(2)
    found = measure(tnsim.peps_state(line, [copy, copy]), None, "correlation_length")["correlation_length"]
    assert found.value > 1e6 and not found.contraction_converged
