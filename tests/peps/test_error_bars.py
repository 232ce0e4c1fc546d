"""Error bars against exact contraction."""

import functools
import warnings

import numpy as np
import pytest

import tnsim
from tnsim import evolve, hamiltonian, lattice, measure, start_state
from truth import LOPSIDED, random_state

OBSERVABLES = ["Sx", "Sz Sz", {"name": "far", "op": "Sx Sx", "at": [[3, 17]]}]


@functools.cache
def cases():
    found = []
    for kind, size, bond_dim in (("square", [6, 5], 2), ("square", [4, 5], 3), ("hexagonal", [4, 4], 3)):
        graph = lattice(kind, size)
        states = [
            random_state(graph, [bond_dim], seed, offset, seed % 2) for seed, offset in enumerate((0, 0.3, 0.6, 1.5))
        ]
        for keys, start, method, time in (
            (LOPSIDED, "neel", "imaginary_time", 2),
            ({"kind": "ising", "hx": 2.2}, "up", "imaginary_time", 1),
            ({"kind": "heisenberg", "delta": 0.3}, ["up", "plus", "down"], "real_time", 0.9),
        ):
            with warnings.catch_warnings(action="ignore"):
                states.append(
                    evolve(
                        start_state(graph, start),
                        hamiltonian(graph, **keys),
                        method,
                        time=time,
                        dt=0.1,
                        bond_dim=bond_dim,
                    ).state
                )
        model = hamiltonian(graph, **LOPSIDED)
        found += [(state, model, measure(state, model, OBSERVABLES, contraction="exact")) for state in states]
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"chi": 6}, {"chi": 11}, {"contraction": "boundary", "max_chi": 16}, {"contraction": "bp"}], ids=str
)
def test_errors_cover_the_truth_without_overstating_it(keys):
    ratios = []
    for state, model, exact in cases():
        for name, result in measure(state, model, OBSERVABLES, **keys).items():
            off = np.abs(result.value - exact[name].value).max()
            if off > 1e-11 and "per_site" not in name:
                ratios.append(result.contraction_error / off)
                assert not result.contraction_converged or off < 1e-6 * (
                    state.lattice.sites if name in ("energy", "log_norm") else 1
                )
    print(
        f"{keys}: {len(ratios)} values, {np.mean(np.array(ratios) >= 1):.0%} covered, median {np.median(ratios):.0f}x"
    )
    assert np.mean(np.array(ratios) >= 1) >= 0.95 and min(ratios) > 0.25
    assert np.median(ratios) < 30


@pytest.mark.parametrize("chi", [1, 2, 3])
def test_a_tiny_chi_is_never_converged(chi):
    state = random_state(lattice("square", [4, 4]), [3])
    assert not any(result.contraction_converged for result in measure(state, None, "Sz", chi=chi).values())


def test_single_precision_is_part_of_the_error():
    state = random_state(lattice("square", [4, 4]), [3], offset=1)
    model = hamiltonian(state.lattice, **LOPSIDED)
    exact = measure(state, model, "Sz", contraction="exact")
    with tnsim.using(precision="single"):
        for name, result in measure(state, model, "Sz", chi=81).items():
            assert 1e-11 < np.abs(result.value - exact[name].value).max() < result.contraction_error
    assert measure(state, model, chi=81)["energy"].value == pytest.approx(exact["energy"].value, abs=1e-10)


@pytest.mark.slow
def test_a_norm_from_one_chi_covers_the_truth():
    keys, ratios = {"contraction": "boundary", "tolerance": 1e-4, "max_chi": 24}, []
    for state, _, exact in cases():
        unlike = random_state(state.lattice, [state.bond_dim], offset=1.5)
        for after in (None, measure(state, **keys), measure(unlike, **keys)):
            found = measure(state, after=after, **keys)["log_norm"]
            if (off := abs(found.value - exact["log_norm"].value)) > 1e-11:
                ratios.append(found.contraction_error / off)
    print(f"a norm alone: {len(ratios)} values, least {min(ratios):.1f}x, median {np.median(ratios):.0f}x")
    assert min(ratios) >= 1 and np.median(ratios) < 100


def entangled_at_one_edge(seed, strength):
    square, random = lattice("square", [10, 7]), np.random.default_rng(seed)
    tensors = [
        random.normal(0, strength if x < 2 else 1e-3, size=(2, *[2] * len(bonds)))
        for x, bonds in zip(square.coordinates[:, 0], square.incident)
    ]
    for own in tensors:
        own.flat[0] += 1
    return tnsim.peps_state(square, tensors, [np.ones(2)] * len(square.bonds))


@pytest.mark.parametrize("seed", range(6))
def test_a_norm_whose_entanglement_lies_far_from_the_middle_rows(seed):
    state, keys = entangled_at_one_edge(seed, 1), {"contraction": "boundary", "tolerance": 1e-3}
    truth = measure(state, contraction="exact")["log_norm"].value
    for after in (None, measure(entangled_at_one_edge(seed + 10, 0.3), **keys)):
        found = measure(state, after=after, **keys)
        assert len(found.convergence) > 1
        assert abs(found["log_norm"].value - truth) < found["log_norm"].contraction_error


def test_a_norm_whose_boundaries_are_unlike():
    """The rows of sparse tensors filter out most of a boundary, which magnifies what it lost before."""
    cylinder, random, tensors = lattice("square", [5, 4], boundary="cylinder"), np.random.default_rng(867320), []
    random.integers(cylinder.sites)
    for bonds in cylinder.incident:
        shape = (2,) * (1 + len(bonds))
        tensors.append((random.normal(size=shape) + 1j * random.normal(size=shape)) * (random.random(shape) < 0.25))
        tensors[-1].flat[0] = 1
    state = tnsim.peps_state(cylinder, tensors, [np.ones(2)] * len(cylinder.bonds))
    truth = measure(state, contraction="exact")["log_norm"].value
    assert not measure(state, contraction="boundary", max_chi=12)["log_norm"].contraction_converged
    assert measure(state, contraction="boundary")["log_norm"].value == pytest.approx(truth, abs=1e-9)


def test_orthogonal_states_have_a_converged_fidelity_of_zero():
    model = hamiltonian(lattice("square", [5, 5]), "heisenberg")
    with warnings.catch_warnings(action="ignore"):
        state = evolve(start_state(model, "neel"), model, "real_time", time=0.2, dt=0.1, bond_dim=3).state
    found = tnsim.fidelity(state, tnsim.apply_gate(state, "x", [0]), contraction="boundary", max_chi=16)
    assert found.contraction_converged and found.value + found.contraction_error < 1e-9


def test_a_norm_alone_needs_no_more_memory_than_an_energy():
    model = hamiltonian(lattice("square", [10, 10]), "heisenberg")
    with warnings.catch_warnings(action="ignore"):
        state = evolve(start_state(model, "neel"), model, time=0.3, dt=0.1, bond_dim=3).state
    with tnsim.using(memory="750 kB", threads=1):
        assert measure(state).chi == measure(state, model).chi == 4
