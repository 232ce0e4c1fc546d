import numpy as np
import pytest

from tnsim import InputError, hamiltonian, lattice
from tnsim.model.sites import find_site
from truth import LOPSIDED, lopsided_matrix, matrix_of, operator

RING = lattice("chain", 4, boundary="periodic")


@pytest.mark.parametrize("spin", ["1/2", "1", "5/2"])
def test_spin_algebra(spin):
    site = find_site(f"spin-{spin}")
    x, y, z = (site.operators[name] for name in ("Sx", "Sy", "Sz"))
    s = (site.dim - 1) / 2
    np.testing.assert_allclose(x @ y - y @ x, 1j * z, atol=1e-14)
    np.testing.assert_allclose(x @ x + y @ y + z @ z, s * (s + 1) * np.eye(site.dim), atol=1e-14)
    for name, matrix, value in (("up", z, s), ("down", z, -s), ("plus", x, s), ("minus", x, -s)):
        np.testing.assert_allclose(matrix @ site.states[name], value * site.states[name], atol=1e-14)


def test_the_models_have_their_signs_and_units():
    def terms(*items):
        return sum(c * operator(4, op, place) for c, op, places in items for place in places).toarray()

    sites, cell = [[n] for n in range(4)], lattice("hexagonal", [2, 1], boundary="periodic")
    np.testing.assert_allclose(matrix_of(hamiltonian(RING, **LOPSIDED)), lopsided_matrix(RING).toarray(), atol=1e-14)
    np.testing.assert_allclose(
        matrix_of(hamiltonian(RING, "ising", J=2, hx=0.5, hz=[1, 0, 0, 0])),
        terms((-2, "Z Z", RING.pairs), (-0.5, "X", sites), (-1, "Z", [[0]])),
    )
    np.testing.assert_allclose(
        matrix_of(hamiltonian(cell, "kitaev", Ky=2, Kz=3, hy=1)),
        terms(
            (-1, "Sx Sx", [[0, 3], [2, 1]]),
            (-2, "Sy Sy", [[0, 1], [2, 3]]),
            (-3, "Sz Sz", [[0, 1], [2, 3]]),
            (-1, "Sy", sites),
        ),
    )
    np.testing.assert_allclose(
        matrix_of(hamiltonian(lattice("square", [2, 2]), "heisenberg", J=0, J2=0.5, delta=2)),
        terms(*[(c, op, [[0, 3], [1, 2]]) for c, op in ((0.5, "Sx Sx"), (0.5, "Sy Sy"), (1, "Sz Sz"))]),
    )


def test_operators_on_one_site_multiply_as_written():
    built = hamiltonian(RING, "custom", terms={"op": "X Y Z", "at": [[1, 1, 3]], "coeff": "1j"})
    np.testing.assert_allclose(matrix_of(built), -operator(4, "Z Z", [1, 3]).toarray())


def test_parameters_and_random_couplings():
    named = hamiltonian(RING, "ising", {"g": 0.3}, J="g", hx="-g")
    np.testing.assert_allclose(matrix_of(named), matrix_of(hamiltonian(RING, "ising", J=0.3, hx=-0.3)))
    drawn = hamiltonian(RING, "heisenberg", J={"uniform": [1, 2]}, seed=3)
    values = drawn.drawn["J"]
    assert len(set(values)) == 4 and all(1 <= value <= 2 for value in values)
    np.testing.assert_allclose(matrix_of(drawn), matrix_of(hamiltonian(RING, "heisenberg", J=values)))
    with_field = hamiltonian(RING, "heisenberg", J={"uniform": [1, 2]}, hz={"uniform": [1, 2]}, seed=3)
    assert with_field.drawn["J"] == values != with_field.drawn["hz"]
    assert hamiltonian(RING, "heisenberg", J={"uniform": [1, 2]}, seed=4).drawn["J"] != values


def test_hermitian_sums_of_terms_that_are_not():
    hops = [{"op": "Sp Sm", "coeff": "1+2j"}, {"op": "Sm Sp", "coeff": "1-2j"}]
    across_places = [{"op": "Sp I", "at": [[0, 1]]}, {"op": "Sm", "at": [0]}]
    matrix = matrix_of(hamiltonian(RING, "custom", terms=hops + across_places))
    np.testing.assert_allclose(matrix, matrix.conj().T)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"kind": "custom", "terms": {"op": "Sp Sm"}}, "Hermitian"),
        ({"kind": "ising", "J": 1e6, "terms": {"op": "Sp", "at": [0], "coeff": 1e-4}}, "Hermitian"),
        ({"kind": "ising", "hx": "1j"}, "Hermitian"),
        ({"kind": "custom"}, "terms"),
        ({"kind": "ising", "delta": 1}, "unknown key 'delta'"),
        ({"kind": "ising", "J": [1, 2]}, "model.J.*2 value.*4 places"),
        ({"kind": "ising", "J": "g"}, "model.J.*parameter"),
        ({"kind": "ising", "site": "spin-1"}, "Sz"),
        ({"kind": "kitaev"}, "labelled 'y'"),
        ({"kind": "ising", "terms": {"op": "ZZ"}}, "terms.0.*unknown operator"),
        ({"kind": "ising", "terms": {"op": "Z", "at": "bonds"}}, "two operators"),
        ({"kind": "ising", "terms": {"op": "Z Z", "at": [[0, -1]]}}, "no site -1"),
        ({"kind": "ising", "terms": {"op": "Z Z", "at": [[0, 1], [2]]}}, "needs 2"),
    ],
)
def test_refusals(keys, words):
    with pytest.raises(InputError, match=words):
        hamiltonian(RING, **keys)
