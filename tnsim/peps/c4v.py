"""Infinite square PEPS made of one tensor with all the symmetries of the square, turned on one sublattice.

One corner and one edge then serve every side, and a thin QR gives the projector (Zhang, Yang and Corboz,
arXiv:2505.00494), so a step costs a small part of a general one.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnsim.engine import Tensor, chain, eigenvalues, normalise, qr, resize, stop_if_asked, tensor
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.lattices import Lattice
from tnsim.model.trotter import local_terms
from tnsim.peps.ctmrg import Environment, Grid, cell_sides, in_turn
from tnsim.peps.state import PHYS


@dataclass(frozen=True, eq=False)
class Symmetry:
    lattice: Lattice
    turn: np.ndarray  # acts on the sites of the second sublattice

    def _frame(self, site: int) -> tuple[dict[int, tuple[str, int]], Tensor]:
        """A site's bonds by side, and the turn from the one tensor to its own."""
        assert self.lattice.sublattice is not None
        turn = self.turn if self.lattice.sublattice[site] < 0 else np.eye(len(self.turn))
        sides = {bond: ("k", cell_sides(self.lattice)[site, bond]) for bond in self.lattice.incident[site]}
        return sides, tensor(turn, (PHYS, "turned"))

    def spread(self, one: Tensor) -> list[Tensor]:
        """The cell's tensors, from the symmetric part of one with the legs "turned" and ("k", side)."""
        images = [
            one.rename({("k", k): ("k", (way * k + shift) % 4) for k in range(4)})
            for way, shift in itertools.product((1, -1), range(4))
        ]
        one, frames = sum(images[1:], images[0]) / 8, map(self._frame, range(self.lattice.sites))
        return [chain(turn, one).rename({side: bond for bond, side in sides.items()}) for sides, turn in frames]

    def projected(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        parts = [
            chain(turn, t.rename(sides)) for t, (sides, turn) in zip(tensors, map(self._frame, range(len(tensors))))
        ]
        return self.spread(sum(parts[1:], parts[0]) / len(parts))

    def start(self, bond_dim: int, seed: int) -> list[Tensor]:
        array = np.random.default_rng([seed, 4]).uniform(size=(len(self.turn), *[bond_dim] * 4))
        return self.spread(tensor(array, ("turned", *[("k", k) for k in range(4)])))


def find_symmetry(hamiltonian: Hamiltonian) -> Symmetry | None:
    """The turn that makes a bond's lowest state a positive matrix, if all bonds are then alike from both ends."""
    lattice, d = hamiltonian.lattice, hamiltonian.site.dim
    if (
        not (lattice.is_infinite and lattice.spec.kind == "square" and hamiltonian.is_real)
        or lattice.sublattice is None
    ):
        return None
    terms = local_terms(hamiltonian)[0]
    matrices = ((terms.vectors * terms.energies[:, None]) @ terms.vectors.mT)[terms.which].reshape(-1, d, d, d, d)
    forward = (lattice.sublattice[lattice.bonds[:, 0]] > 0).reshape(-1, 1, 1, 1, 1)
    matrices = np.where(forward, matrices, matrices.transpose(0, 2, 1, 4, 3)).real
    u, _, v = np.linalg.svd(np.linalg.eigh(matrices[0].reshape(d * d, -1))[1][:, 0].reshape(d, d))
    turn = (u @ v).T
    turned = np.einsum("npqrs,qQ,sS->npQrS", matrices, turn, turn)
    if not np.allclose(turned, turned[0].transpose(1, 0, 3, 2), rtol=0, atol=1e-10 * hamiltonian.scale):
        return None
    return Symmetry(lattice, turn)


def symmetric_step(grid: Grid, env: Environment, chi: int, threaded: bool) -> Environment:
    """`ctmrg.grown`, for such a state."""
    stop_if_asked()
    corner, edge, (ket, bra) = env.corners[0, (0, 0)], env.edges[0, (0, 0)], grid.tensors((0, 0))
    sides = [{(layer, 0): (layer, k) for layer in "kb"} for k in range(4)]
    half = in_turn(corner, edge).rename({"prev": "from"})
    columns = min(chi, half.size("from") * half.size(("k", 0)) ** 2)
    if half.size("next") < columns:  # room to grow
        sizes = half.sizes | {"next": columns}
        half = tensor(
            np.random.default_rng(columns).normal(size=tuple(sizes.values())) * 1e-8, tuple(sizes), half.device
        ) + resize(half, sizes)
    projector = qr(half, ("next",), "new")[0]
    onward = projector.rename(sides[2] | {"from": "to", "new": "next"})
    # The row above, with the cell, projected on its right: closed on the left by the projector, it is the new edge,
    # and by the old corner and edge, the new corner.
    row = chain(onward, edge.rename(sides[1] | {"prev": "from", "next": "to"}), ket, bra)
    old = in_turn(edge, corner).rename({"prev": "down", "next": "from"})
    corner = chain(row, old, projector.rename(sides[3] | {"from": "down", "new": "prev"}))
    edge = chain(row, projector.rename({"new": "prev"})).rename({(layer, 3): (layer, 0) for layer in "kb"})
    corner, edge = (normalise(t + t.rename({"prev": "next", "next": "prev"}))[0] for t in (corner, edge))
    weights = np.sort(eigenvalues(corner.constant(), ("next",), "value").numpy() ** 4)[::-1]
    return Environment(
        dict.fromkeys(grid.keys, corner),
        {(k, cell): edge.rename(sides[k]) for k, cell in grid.keys},
        spectra=dict.fromkeys(grid.keys[:1], weights / weights.sum()),
    )
