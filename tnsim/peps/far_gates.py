"""Gates on sites that no single bond joins. Each is split along a tree of bonds, which widen and are then truncated.

  |         |            |     |    |
[    gate     ]    =    [a]-s-[1]-s-[b]        The parts hold the weights s, as the state's tensors hold theirs.
  |         |            |     |    |
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnsim.engine import STACK, Tensor, chain, fuse, tensor
from tnsim.errors import InputError
from tnsim.model.lattices import Lattice
from tnsim.peps.loops import Bonds, Graph
from tnsim.peps.packed import Packed, in_chunks
from tnsim.peps.state import PHYS


@dataclass(frozen=True)
class FarRound:
    """Places whose trees have the same colours and share no site, by their number."""

    colours: tuple[int, ...]
    trees: dict[int, Bonds]


@dataclass(frozen=True)
class Widening:
    """What one round multiplies into the state. The sites and bonds that it does not touch get identities."""

    parts: dict[int, np.ndarray]  # by site: new and old physical axes, then one for each colour of the round
    weights: dict[int, np.ndarray]  # by bond


def far_rounds(lattice: Lattice, places: Sequence[Sequence[int]]) -> list[FarRound]:
    (cover, bond_here), rounds = lattice.cover, list[tuple[FarRound, set[int]]]()
    for number, place in enumerate(places):
        there = (
            [cover.site_at(*lattice.cell_of(site), site % lattice.sites % len(lattice.cell.sites)) for site in place]
            if lattice.is_infinite and lattice.cell
            else place
        )
        way = Graph(cover, cover.incident).tree(there)
        tree, graph = frozenset(bond_here[list(way)].tolist()), Graph(lattice, lattice.incident)
        sites, colours = graph.sites(tree), tuple(sorted({int(lattice.colours[bond]) for bond in tree}))
        if lattice.is_infinite and len(sites) != len(way) + 1:
            raise InputError("a term reaches two copies of one site, and no gate can. Make lattice.size larger")
        if len(sites) != len(tree) + 1 or not sites.issuperset(site % lattice.sites for site in place):
            raise InputError(f"no bonds join the sites {list(place)} of a term, so a PEPS cannot hold it. Add a bond")
        own = next((own for own in rounds if own[0].colours == colours and own[1].isdisjoint(sites)), None)
        if own is None:
            rounds.append(own := (FarRound(colours, {}), set()))
        own[0].trees[number] = tree
        own[1].update(sites)
    return [own for own, _ in rounds]


def split_gate(
    lattice: Lattice, gate: np.ndarray, place: Sequence[int], tree: Bonds, colours: Sequence[int]
) -> Widening:
    """Peel the tree's leaves off, one SVD each."""
    d, count = round(len(gate) ** (1 / len(place))), len(place)
    rest = (
        gate.reshape([d] * 2 * count)
        .transpose([n + half for n in range(count) for half in (0, count)])
        .reshape([d * d] * count)
    )
    owners: list[tuple[int, int | None]] = [
        (site % lattice.sites, None) for site in place
    ]  # each axis's site, and its colour if a bond's
    left, found = set(tree), Widening({}, {})

    def keep(site: int, part: np.ndarray, axes: list[int | None]) -> None:
        if None not in axes:  # the tree only passes through
            part, axes = np.multiply.outer(part, np.eye(d).ravel()), [*axes, None]
        part = part.transpose([axes.index(own) for own in (None, *colours) if own in axes])
        sizes = iter(part.shape[1:])
        found.parts[site] = part.reshape(d, d, *[next(sizes) if colour in axes else 1 for colour in colours])

    while left:
        ends = list(itertools.chain(*[lattice.pairs[bond] for bond in sorted(left)]))
        site = next(end for end in ends if ends.count(end) == 1)
        (bond,) = left.intersection(lattice.incident[site])
        own = [axis for axis, owner in enumerate(owners) if owner[0] == site]
        rest = np.moveaxis(rest, own, range(len(own)))
        u, s, v = np.linalg.svd(rest.reshape(int(np.prod(rest.shape[: len(own)])), -1), full_matrices=False)
        rank, colour = int((s > 1e-14 * s[0]).sum()), int(lattice.colours[bond])
        keep(
            site,
            (u[:, :rank] * s[:rank] / s[0]).reshape(*rest.shape[: len(own)], rank),
            [*[owners[axis][1] for axis in own], colour],
        )
        found.weights[bond] = s[:rank] / s[0]
        rest = (s[:rank, None] * v[:rank]).reshape(rank, *rest.shape[len(own) :])
        owners = [(lattice.across(bond, site), colour), *[owner for owner in owners if owner[0] != site]]
        left.remove(bond)
    keep(owners[0][0], rest, [owner[1] for owner in owners])
    return found


def widened(packed: Packed, colours: Sequence[int], splits: Sequence[Widening]) -> Packed:
    """Multiply the parts in, with nothing truncated."""
    lattice, d = packed.wiring.lattice, packed.site.dim
    parts = {site: part for own in splits for site, part in own.parts.items()}
    sizes: Any = np.max([part.shape[2:] for part in parts.values()], axis=0)
    table: Any = np.zeros((lattice.sites, d, d, *sizes), dtype=np.result_type(*{part.dtype for part in parts.values()}))
    table[(..., *[0] * len(colours))] = np.eye(d)
    for site, part in parts.items():
        table[(site, *map(slice, part.shape))] = part

    def joined(t: Tensor) -> Tensor:
        links = {colour: (colour, ("link", colour)) for colour in colours if colour in t.legs}
        return fuse(t, {leg: links.get(leg, (leg,)) for leg in t.legs if leg != STACK and not isinstance(leg, tuple)})  # type: ignore[call-overload]

    stacks, weights = [], list(packed.weights)
    for t, sites in zip(packed.stacks, packed.sites()):
        own = table[(sites, ..., *[slice(None) if colour in t.legs else 0 for colour in colours])]
        legs = (STACK, "new", PHYS, *[("link", colour) for colour in colours if colour in t.legs])
        stacks.append(joined(chain(tensor(own, legs, t.device), t).rename({"new": PHYS})))
    for colour, size in zip(colours, sizes):
        rows = np.tile(np.eye(size)[0], (len(lattice.bonds), 1))
        for bond, values in (
            item for own in splits for item in own.weights.items() if lattice.colours[item[0]] == colour
        ):
            rows[bond, : len(values)] = values
        links = tensor(rows[packed.wiring.colours[colour].bonds], (STACK, ("link", colour)), packed.device)
        weights[colour] = joined(chain(weights[colour], links))
    return replace(packed, stacks=in_chunks(stacks), weights=tuple(weights))
