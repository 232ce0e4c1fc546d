"""Lattices: numbered sites and directed bonds, from a unit cell or from a list."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tnsim.errors import InputError
from tnsim.inputs.values import shown
from tnsim.model.cell import Link, UnitCell, built_in_cell
from tnsim.model.lattice_spec import MAX_SITES, LatticeSpec

WRAPS = 1024  # on an infinite lattice, a site in another copy of the cell has the wraps, modulo this, in its number
MAX_COORDINATION = 30  # an HDF5 dataset has at most 32 axes


@dataclass(frozen=True, eq=False, repr=False)
class Lattice:
    """Sites 0 to `sites` - 1. A bond is a row (a, b, dx, dy), where dx and dy count the wraps from a to b."""

    spec: LatticeSpec
    sites: int
    bonds: np.ndarray
    labels: tuple[str, ...]
    size: tuple[int, int] = (1, 1)
    cell: UnitCell | None = None  # None for a graph
    coordinates: np.ndarray | None = None  # (x, y, site in the cell) of each site

    @property
    def boundary(self) -> str:
        return self.spec.boundary

    @property
    def is_infinite(self) -> bool:
        return self.boundary == "infinite"

    @property
    def was_enlarged(self) -> bool:
        return self.cell is not None and math.prod(self.size) != math.prod(self.spec.size or ())

    def require_finite(self, what: str) -> None:
        if self.is_infinite:
            raise InputError(f"{what} needs a finite lattice. Change lattice.boundary")

    def in_copy(self, site: Any, dx: Any, dy: Any) -> Any:
        """The number of a site in another copy of the repeating cell. Modulo `sites`, it is the site itself."""
        return site + self.sites * ((dx % WRAPS) * WRAPS + dy % WRAPS) * self.is_infinite

    def far_end(self, bond: int) -> int:
        return self.in_copy(*self.bonds[bond, 1:].tolist())

    def cell_of(self, site: int) -> tuple[int, int]:
        """The unit cell, in the whole plane, of a site of any copy."""
        assert self.coordinates is not None
        wraps = (np.array(divmod(site // self.sites, WRAPS)) + WRAPS // 2) % WRAPS - WRAPS // 2
        x, y = (self.coordinates[site % self.sites, :2] + wraps * self.size).tolist()
        return x, y

    def site_at(self, x: int, y: int, inside: int) -> int:
        """Undo `cell_of`, on a lattice that wraps both ways."""
        (dx, x), (dy, y) = divmod(x, self.size[0]), divmod(y, self.size[1])
        return self.in_copy((x * self.size[1] + y) * self.sites // math.prod(self.size) + inside, dx, dy)

    @cached_property
    def cover(self) -> tuple[Lattice, np.ndarray]:
        """A finite lattice that looks like this one nearby, and the bond here for each of its bonds."""
        if not self.is_infinite or self.cell is None:
            return self, np.arange(len(self.bonds))
        size = [length * math.ceil(8 / length) for length in self.size[: len(self.cell.vectors)]]
        torus = build_lattice(self.spec.model_copy(update={"size": size, "boundary": "periodic"}))
        x, y, link = np.indices((*torus.size, len(self.cell.bonds))).reshape(3, -1)
        return torus, ((x % self.size[0]) * self.size[1] + y % self.size[1]) * len(self.cell.bonds) + link

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.size[: len(self.cell.vectors)])) + f" {self.boundary} " if self.cell else ""
        return f"{shape}{self.spec.kind or 'custom'} lattice, {self.sites} sites, {len(self.bonds)} bonds"

    @cached_property
    def pairs(self) -> list[list[int]]:
        return self.bonds[:, :2].tolist()

    @cached_property
    def incident(self) -> tuple[tuple[int, ...], ...]:
        """The bonds at each site, in order."""
        found: list[list[int]] = [[] for _ in range(self.sites)]
        for bond, (a, b) in enumerate(self.pairs):
            found[a].append(bond)
            found[b].append(bond)
        return tuple(map(tuple, found))

    def across(self, bond: int, site: int) -> int:
        return sum(self.pairs[bond]) - site

    @cached_property
    def positions(self) -> np.ndarray | None:
        if self.cell is None or self.coordinates is None:
            return None
        vectors, sites = self.cell.geometry()
        return self.coordinates[:, :2] @ vectors + sites[self.coordinates[:, 2]]

    @cached_property
    def next_bonds(self) -> np.ndarray:
        """Next-nearest pairs, as rows like those of `bonds`. On a graph: pairs that are two bonds apart."""
        if self.cell is not None and self.coordinates is not None:
            rows = _repeat(self.cell.next_links(), self.coordinates, self.size, self.boundary)[0]
            return rows[(rows[:, 0] != rows[:, 1]) | self.is_infinite]
        near = [{self.across(bond, site) for bond in bonds} for site, bonds in enumerate(self.incident)]
        pairs = {(a, b, 0, 0) for around in near for a in around for b in around - near[a] if a < b}
        return np.array(sorted(pairs), dtype=int).reshape(-1, 4)

    @cached_property
    def sublattice(self) -> np.ndarray | None:
        """+1 on site 0's sublattice and -1 on the other, or None if the lattice is not bipartite."""
        signs = [0] * self.sites
        for root in range(self.sites):
            found = [] if signs[root] else [root]
            signs[root] = signs[root] or 1
            for site in found:
                for other in [self.across(bond, site) for bond in self.incident[site]]:
                    if signs[other] == signs[site]:
                        return None
                    if not signs[other]:
                        signs[other] = -signs[site]
                        found.append(other)
        return np.array(signs)

    @cached_property
    def colours(self) -> np.ndarray:
        """A colour for each bond, such that the bonds of one colour share no site.

        Each label has its own colours, so that a regular lattice gets a regular pattern.
        """
        used: list[set[tuple[str, int]]] = [set() for _ in range(self.sites)]
        chosen = []
        for (a, b), label in zip(self.pairs, self.labels):
            colour = (label, 0)
            while colour in used[a] or colour in used[b]:
                colour = (label, colour[1] + 1)
            used[a].add(colour)
            used[b].add(colour)
            chosen.append(colour)
        numbers = {colour: number for number, colour in enumerate(sorted(set(chosen)))}
        return np.array([numbers[colour] for colour in chosen], dtype=int)

    def loose_sites(self, incident: Sequence[Sequence[int]]) -> list[int]:
        """The sites with at most one of these bonds, and those that their removal leaves so: all of a tree's."""
        degree = [len(bonds) for bonds in incident]
        loose = [site for site, count in enumerate(degree) if count <= 1]
        for site in loose:
            for other in [self.across(bond, site) for bond in incident[site]]:
                degree[other] -= 1
                if degree[other] == 1:
                    loose.append(other)
        return loose

    @cached_property
    def has_loops(self) -> bool:
        return len(self.loose_sites(self.incident)) < self.sites

    def same_bonds(self, other: Lattice) -> bool:
        return self is other or (self.sites == other.sites and np.array_equal(self.bonds, other.bonds))


def _repeat(
    links: Sequence[Link], coordinates: np.ndarray, size: tuple[int, int], boundary: str
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a cell's links give between the sites present, and the link that each came from."""
    table = np.array(links, dtype=int).reshape(-1, 4)
    numbers = np.full((*size, max(coordinates[:, 2].max(), table[:, :2].max(initial=0)) + 1), -1)
    numbers[tuple(coordinates.T)] = np.arange(len(coordinates))
    x, y, link = np.indices((*size, len(table))).reshape(3, -1)
    a, b, dx, dy = table[link].T
    (wraps_x, far_x), (wraps_y, far_y) = np.divmod(x + dx, size[0]), np.divmod(y + dy, size[1])
    rows = np.stack([numbers[x, y, a], numbers[far_x, far_y, b], wraps_x, wraps_y], axis=1)
    present = (rows[:, :2] >= 0).all(axis=1)
    if boundary in ("open", "cylinder"):
        present &= wraps_x == 0
    if boundary == "open":
        present &= wraps_y == 0
    return rows[present], link[present]


def _from_cell(spec: LatticeSpec) -> Lattice:
    cell = spec.cell or built_in_cell(spec.kind)
    name, lengths = spec.kind or "custom", spec.size or []
    if len(lengths) != len(cell.vectors):
        wanted = "[Lx, Ly]" if len(cell.vectors) == 2 else "[L]"
        raise InputError(f"lattice.size: a {name} lattice takes {wanted} in unit cells, got {shown(lengths)}.")
    if math.prod(lengths) * max(len(cell.sites), len(cell.bonds) // 8) > MAX_SITES:
        raise InputError(f"lattice.size: {shown(lengths)} is over the limit of {MAX_SITES:,} sites. Make it smaller.")
    if spec.boundary == "cylinder" and len(lengths) == 1:
        raise InputError("lattice.boundary: a cylinder wraps y, which a chain lacks. Use periodic for a ring.")
    size = (lengths[0], (*lengths, 1)[1])
    for a, b, *step in [bond.link for bond in cell.bonds] if spec.boundary == "infinite" else ():
        while a == b and not (step[0] % size[0] or step[1] % size[1]):  # a gate needs two different tensors
            size = (2 * size[0], size[1]) if step[0] else (size[0], 2 * size[1])
    coordinates = np.indices((*size, len(cell.sites))).reshape(3, -1).T
    bonds, links = _repeat([bond.link for bond in cell.bonds], coordinates, size, spec.boundary)
    if (bonds[:, 0] == bonds[:, 1]).any():
        raise InputError(
            f"lattice.size: with a {spec.boundary} boundary, {lengths} joins a site to itself. "
            "Make the wrapped direction longer, or open it."
        )
    labels = tuple(cell.bonds[link].label for link in links.tolist())
    return Lattice(spec, len(coordinates), bonds, labels, size, cell, coordinates)


def _from_graph(spec: LatticeSpec) -> Lattice:
    rows = spec.bonds or []
    bonds = np.array([[*row[:2], 0, 0] for row in rows], dtype=int).reshape(-1, 4)
    named_sites = int(bonds[:, :2].max(initial=-1)) + 1
    if spec.sites is None and bonds[:, :2].min() > 0:
        raise InputError(
            "lattice.bonds: no bond touches site 0, and sites are numbered from 0. Renumber them, "
            f"or add `sites: {named_sites}` if site 0 really stands alone."
        )
    if spec.sites is not None and not named_sites <= spec.sites <= MAX_SITES:
        raise InputError(f"lattice.sites must be between {named_sites}, which the bonds need, and {MAX_SITES:,}.")
    return Lattice(spec, spec.sites or named_sites, bonds, tuple((*row, "")[2] for row in rows))


def _trimmed(whole: Lattice) -> Lattice:
    kept = np.ones(whole.sites, dtype=bool)
    kept[whole.loose_sites(whole.incident)] = False
    if not kept.any():
        raise InputError(
            "lattice.trim removes every site, because the lattice has no loop. Enlarge it, or do not trim."
        )
    present = kept[whole.bonds[:, :2]].all(axis=1)
    bonds = whole.bonds[present]
    bonds[:, :2] = (np.cumsum(kept) - 1)[bonds[:, :2]]
    return replace(
        whole,
        sites=int(kept.sum()),
        bonds=bonds,
        labels=tuple(label for label, stays in zip(whole.labels, present) if stays),
        coordinates=None if whole.coordinates is None else whole.coordinates[kept],
    )


def build_lattice(spec: LatticeSpec) -> Lattice:
    built = _from_graph(spec) if spec.kind == "graph" else _from_cell(spec.inlined())
    coordination = np.bincount(built.bonds[:, :2].ravel(), minlength=1)
    if coordination.max() > MAX_COORDINATION:
        raise InputError(
            f"lattice: site {coordination.argmax()} has {coordination.max()} bonds, over the limit of "
            f"{MAX_COORDINATION}. With state.kind dense, terms at listed places need no bonds."
        )
    if spec.trim:
        built.require_finite("lattice.trim")
    return _trimmed(built) if spec.trim else built


def lattice(kind: str | None = None, size: int | Sequence[int] | None = None, **keys: Any) -> Lattice:
    """A lattice from the keys of a configuration's `lattice` section, as in `lattice("hexagonal", [6, 6])`."""
    return build_lattice(LatticeSpec.parse({"kind": kind, "size": size, **keys}, "lattice"))
