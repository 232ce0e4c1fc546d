import numpy as np
import pytest

from tnsim import InputError, lattice


def test_numbering_and_order_of_bonds():
    square = lattice("square", [2, 2], boundary="cylinder")
    assert square.bonds.tolist() == [[0, 2, 0, 0], [0, 1, 0, 0], [1, 3, 0, 0], [1, 0, 0, 1], [2, 3, 0, 0], [3, 2, 0, 1]]
    honeycomb = lattice("Honeycomb", [2, 2])
    assert honeycomb.pairs == [[0, 1], [2, 1], [2, 3], [4, 1], [4, 5], [6, 3], [6, 5], [6, 7]]
    assert "".join(honeycomb.labels) == "zyzxzxyz"
    assert lattice("triangular", [2, 2]).pairs == [[0, 2], [0, 1], [1, 3], [2, 3], [2, 1]]


@pytest.mark.parametrize(
    ("kind", "degrees", "next_per_cell", "next_distance"),
    [
        ("square", {4}, 2, 2**0.5),
        ("hexagonal", {3}, 6, 3**0.5),
        ("triangular", {6}, 3, 3**0.5),
        ("kagome", {4}, 6, 3**0.5),
        ("heavy_hex", {2, 3}, 6, 3**0.5),
    ],
)
def test_geometry(kind, degrees, next_per_cell, next_distance):
    torus, patch = lattice(kind, [5, 4], boundary="periodic"), lattice(kind, [5, 4])
    assert set(map(len, torus.incident)) == degrees
    assert len(torus.next_bonds) == 20 * next_per_cell
    for rows, distance in ((patch.bonds, 1), (patch.next_bonds, next_distance)):
        np.testing.assert_allclose(np.linalg.norm(np.subtract(*patch.positions[rows[:, :2].T]), axis=1), distance)
    for own in (torus, patch):
        assert all(len(set(own.colours[list(bonds)])) == len(bonds) for bonds in own.incident)


def test_trim_removes_the_corners():
    trimmed = lattice("hexagonal", [2, 2], trim=True)
    assert (trimmed.sites, trimmed.pairs) == (6, [[1, 0], [1, 2], [3, 0], [3, 4], [5, 2], [5, 4]])


def test_sublattices():
    assert lattice("square", [2, 2]).sublattice.tolist() == [1, -1, -1, 1]
    assert lattice("chain", 5, boundary="periodic").sublattice is None


def test_a_cell_of_ones_own(tmp_path):
    (tmp_path / "ladder.yaml").write_text(
        "vectors: [[1, 0]]\nsites: [[0, 0], [0, 1]]\nbonds:\n- {sites: [0, 1], label: rung}\n"
        "- {sites: [0, 0], cell: [1]}\n- {sites: [1, 1], cell: [1]}"
    )
    ladder = lattice(file=tmp_path / "ladder.yaml", size=2)
    assert (ladder.pairs, ladder.labels) == ([[0, 1], [0, 2], [1, 3], [2, 3]], ("rung", "", "", "rung"))


CELL = {"vectors": [[1, 0]], "sites": [[0, 0]]}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"kind": "sqare", "size": [2, 2]}, "Did you mean square"),
        ({"kind": "square", "size": 4}, r"\[Lx, Ly\]"),
        ({"kind": "square", "size": [10**6, 10**6]}, "size.*limit"),
        ({"kind": "square", "size": [3, 1], "boundary": "cylinder"}, "itself"),
        ({"kind": "chain", "size": 4, "boundary": "cylinder"}, "periodic"),
        ({"kind": "chain", "size": 4, "trim": True}, "every site"),
        ({"kind": "graph", "bonds": [[1, 2]]}, "numbered from 0"),
        ({"kind": "graph", "bonds": [[0, 0]]}, "different"),
        ({"kind": "graph", "bonds": [[0, 1, 0.5]]}, "label"),
        ({"kind": "graph", "bonds": [[0, n] for n in range(1, 40)]}, "39 bonds"),
        ({"size": 3, "cell": CELL | {"bonds": [{"sites": [0, 1]}]}}, "site 1"),
        ({"size": 3, "cell": CELL | {"bonds": [{"sites": [0, 0], "cell": step} for step in (1, -1)]}}, "repeats"),
    ],
)
def test_refusals(keys, words):
    with pytest.raises(InputError, match=words):
        lattice(**keys)
