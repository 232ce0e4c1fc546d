"""A PEPS as a few stacks, so that a layer of work costs a few calls on a lattice of any size.

Bonds are coloured so that no two of one colour meet. A site's legs are then named by colour, and all the sites with
the same colours form one stack. Bonds of one colour share a size; the smaller ones are padded with zeros.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tnsim.engine import (
    STACK,
    Array,
    Device,
    Tensor,
    chain,
    chunk_counts,
    cut,
    finite,
    join,
    largest,
    log,
    members,
    normalise,
    parallel_map,
    positions,
    reciprocal,
    resize,
    sqrt,
    stack,
    take,
    total,
)
from tnsim.model.lattices import Lattice
from tnsim.model.sites import ANCILLA, Site
from tnsim.peps.state import PHYS, Peps

THREADED_BYTES = 2**20  # a state smaller than this gains nothing from threads


@dataclass(frozen=True, eq=False)
class Colour:
    """The bonds of one colour. Their *ends* are numbered as their sites follow each other through the stacks."""

    bonds: np.ndarray
    end_of_site: np.ndarray  # -1 where a site lacks the colour
    first: Array  # the end at each bond's first site
    second: Array
    bond_of_end: Array  # by position in `bonds`
    side_of_end: Array  # by position in all first ends followed by all second ends
    opposite: Array  # the other end of the same bond


@dataclass(frozen=True, eq=False)
class Wiring:
    lattice: Lattice
    groups: dict[tuple[int, tuple[int, ...]], np.ndarray]  # the sites of each sublattice and set of colours
    colours: tuple[Colour, ...]

    @functools.cached_property
    def order(self) -> np.ndarray:
        return np.concatenate(list(self.groups.values()))


@functools.lru_cache(maxsize=8)
def find_wiring(lattice: Lattice, device: Device, by_sublattice: bool) -> Wiring:
    signs = lattice.sublattice if by_sublattice and lattice.sublattice is not None else np.ones(lattice.sites, int)
    colour_of = lattice.colours.tolist()
    members: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for site, (own_bonds, sign) in enumerate(zip(lattice.incident, signs.tolist())):
        members.setdefault((sign, tuple(sorted([colour_of[bond] for bond in own_bonds]))), []).append(site)
    groups = {key: np.array(members[key]) for key in sorted(members)}
    colours = []
    for colour in range(max(colour_of, default=-1) + 1):
        bonds = np.flatnonzero(lattice.colours == colour)
        sites = np.concatenate([sites for (_, own), sites in groups.items() if colour in own])
        end_of_site = np.full(lattice.sites, -1)
        end_of_site[sites] = np.arange(len(sites))
        first, second = end_of_site[lattice.bonds[bonds, :2].T]
        side = np.argsort(np.concatenate([first, second]))
        tables = (first, second, side % len(bonds), side, np.concatenate([second, first])[side])
        colours.append(Colour(bonds, end_of_site, *[positions(table, device) for table in tables]))
    return Wiring(lattice, groups, tuple(colours))


@dataclass(frozen=True, eq=False)
class Packed:
    """Each of `stacks` holds consecutive sites of `wiring.order`. They may hold some power of the `weights`."""

    wiring: Wiring
    site: Site
    stacks: tuple[Tensor, ...]  # legs: STACK, PHYS and the colours
    weights: tuple[Tensor, ...]  # for each colour; legs: STACK and the colour
    log_scale: float

    @property
    def device(self) -> Device:
        return self.stacks[0].device

    @property
    def worth_threads(self) -> bool:
        return sum(t.nbytes for t in self.stacks) > THREADED_BYTES

    def sites(self) -> list[np.ndarray]:
        """The sites of each stack."""
        return np.split(self.wiring.order, np.cumsum([t.size(STACK) for t in self.stacks])[:-1])

    @functools.cached_property
    def homes(self) -> dict[int, tuple[int, int]]:
        """Each site's stack, and its place there."""
        return {site: (n, row) for n, sites in enumerate(self.sites()) for row, site in enumerate(sites.tolist())}

    def having(self, colour: int) -> list[int]:
        return [number for number, t in enumerate(self.stacks) if colour in t.legs]

    def each[T](self, function: Callable[[int], T], numbers: Sequence[int]) -> dict[int, T]:
        """`function` of each of these stacks' numbers. The largest go first, so that the threads end together."""
        queue = sorted(numbers, key=lambda number: -self.stacks[number].nbytes)
        found = dict(zip(queue, parallel_map(function, queue, self.worth_threads)))
        return {number: found[number] for number in numbers}

    def to_stacks(self, colour: int, ends: Tensor) -> dict[int, Tensor]:
        """Hand something that each end of a colour has to the stacks, by their numbers."""
        numbers = self.having(colour)
        return dict(zip(numbers, cut(ends, [self.stacks[number].size(STACK) for number in numbers])))

    def changed(self, colour: int, stacks: dict[int, Tensor], weights: Tensor, log_factor: float) -> Packed:
        return Packed(
            self.wiring,
            self.site,
            in_chunks([stacks.get(number, t) for number, t in enumerate(self.stacks)]),
            (*self.weights[:colour], weights, *self.weights[colour + 1 :]),
            self.log_scale + log_factor,
        )

    def ranks(self) -> list[np.ndarray]:
        """For each colour, the size of each bond without its padding."""
        return [w.size(c) - np.argmax(w.numpy((STACK, c))[:, ::-1] > 0, axis=1) for c, w in enumerate(self.weights)]


def in_chunks(stacks: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Cut the stacks that have outgrown the device's favourite size."""
    chunks: list[Tensor] = []
    for t in stacks:
        small = t.nbytes < 1.5 * t.device.chunk_bytes
        chunks += [t] if small else cut(t, chunk_counts(t.size(STACK), t.nbytes // t.size(STACK), t.device))
    return tuple(chunks)


def rescaled(packed: Packed, by: Callable[[Tensor], Tensor] = largest) -> Packed:
    """Move each tensor's size into the log scale."""
    stacks, factors = zip(*[normalise(t, by) for t in packed.stacks])
    log_factor = finite(total(log(join(factors)), keep=()).numpy(), "a tensor of the state")
    return replace(packed, stacks=stacks, log_scale=packed.log_scale + float(log_factor))


def absorbed(packed: Packed, function: Callable[[Tensor], Tensor]) -> Packed:
    """Multiply each leg of each tensor by a function of its bond's weights."""
    factors: list[list[Tensor]] = [[] for _ in packed.stacks]
    for colour, (weights, wires) in enumerate(zip(packed.weights, packed.wiring.colours)):
        for number, own in packed.to_stacks(colour, take(function(weights), wires.bond_of_end)).items():
            factors[number].append(own)
    return replace(packed, stacks=tuple(t * chain(*own) if own else t for t, own in zip(packed.stacks, factors)))


def pack(state: Peps, by_sublattice: bool = False) -> Packed:
    """The bare tensors, scaled to order 1 like the weights."""
    lattice, dims = state.lattice, np.array(state.bond_dims, dtype=int)
    wiring, colour_of = find_wiring(lattice, state.device, by_sublattice), dict(enumerate(lattice.colours.tolist()))
    sizes = [int(dims[wires.bonds].max()) for wires in wiring.colours]

    def stacked(tensors: Sequence[Tensor], colours: Sequence[int]) -> Tensor:
        wanted = {colour: sizes[colour] for colour in colours}
        return stack([resize(t.rename(colour_of), wanted) for t in tensors])

    weights, log_scale = [], state.log_scale
    for colour, wires in enumerate(wiring.colours):
        scaled, factors = normalise(stacked([state.weights[bond] for bond in wires.bonds], [colour]), largest)
        weights.append(scaled)
        log_scale += total(log(factors), keep=()).item()
    stacks = [stacked([state.tensors[site] for site in sites], own) for (_, own), sites in wiring.groups.items()]
    return rescaled(Packed(wiring, state.site, in_chunks(stacks), tuple(weights), log_scale))


def pack_kets(state: Peps, by_sublattice: bool = False) -> Packed:
    """Tensors that each hold the root of their bonds' weights, and so form the whole network."""
    return rescaled(absorbed(pack(state, by_sublattice), sqrt))


def unpack_tensors(packed: Packed) -> tuple[tuple[Tensor, ...], list[int]]:
    """One tensor for each site, as the stacks hold it, without padding, and the size of each bond."""
    lattice, ranks = packed.wiring.lattice, packed.ranks()
    colour_of, dims = lattice.colours.tolist(), np.zeros(len(lattice.pairs), dtype=int)
    for wires, own in zip(packed.wiring.colours, ranks):
        dims[wires.bonds] = own
    padded = any(own.min() < packed.weights[colour].size(colour) for colour, own in enumerate(ranks))
    sizes, tensors = dict(enumerate(dims.tolist())), {}
    for t, sites in zip(packed.stacks, packed.sites()):
        last = (ANCILLA,) * (ANCILLA in t.legs)
        for site, member in zip(sites.tolist(), members(t)):
            bonds = lattice.incident[site]
            member = member.like(
                member.aligned((PHYS, *map(colour_of.__getitem__, bonds), *last)), (PHYS, *bonds, *last)
            )
            tensors[site] = resize(member, sizes) if padded else member
    return tuple([tensors[site] for site in range(lattice.sites)]), list(sizes.values())


def unpack(packed: Packed) -> Peps:
    (tensors, dims), weights = unpack_tensors(packed), {}
    for stacked, wires in zip(packed.weights, packed.wiring.colours):
        for bond, own in zip(wires.bonds.tolist(), members(stacked)):
            weights[bond] = own.like(own.data[: dims[bond]], (bond,))
    ordered = tuple([weights[bond] for bond in range(len(dims))])
    return Peps(packed.wiring.lattice, packed.site, tensors, ordered, packed.log_scale)


def unpack_centred(packed: Packed) -> Peps:
    """The PEPS of stacks in which each tensor holds all of its bonds' weights."""
    return unpack(absorbed(packed, reciprocal))
