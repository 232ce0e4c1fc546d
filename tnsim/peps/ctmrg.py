"""The corner transfer matrix renormalisation group, for any repeating cell (Corboz, Rice and Troyer, PRL 113, 046402).

C0--T1--C1      Each unit cell has four corners and four edges, numbered clockwise, whose "next" leg meets the
|   |   |       following one's "prev". A step lets all of them grow by one cell at once. It is written for a
T0--o---T2      side k, so there is one copy for all four. The kets and bras of a cell enter one by one.
|   |   |
C3--T3--C2
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tnsim.engine import (
    Device,
    Tensor,
    chain,
    fuse,
    merge,
    normalise,
    parallel_map,
    qr,
    resize,
    split,
    sqrt,
    stop_if_asked,
    svd,
    tensor,
    unsqueeze,
)
from tnsim.errors import InputError, ZeroStateError
from tnsim.model.lattices import Lattice
from tnsim.peps.kets import Kets, Pair

Cell = tuple[int, int]
Key = tuple[int, Cell]  # a side or a corner, and a cell
STEPS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # toward each side
OVERSAMPLING = 8
CUTOFF = 1e-14  # of the projectors' singular values, relative to the largest


@functools.lru_cache(maxsize=8)
def cell_sides(lattice: Lattice) -> dict[tuple[int, int], int]:
    """The side through which each bond leaves the cell of each of its sites, by site and bond."""
    assert lattice.coordinates is not None
    sides: dict[tuple[int, int], int] = {}
    cells = lattice.coordinates[:, :2]
    for bond, (a, b, *wraps) in enumerate(lattice.bonds.tolist()):
        step = tuple((cells[b] + np.multiply(wraps, lattice.size) - cells[a]).tolist())
        if step in STEPS:
            sides[a, bond], sides[b, bond] = STEPS.index(step), (STEPS.index(step) + 2) % 4
        if (step != (0, 0) and step not in STEPS) or len({(*cells[s], side) for (s, _), side in sides.items()}) < len(
            sides
        ):
            raise InputError(
                "an infinite lattice is measured by CTMRG, which needs each unit cell joined to its four neighbours by "
                "at most one bond each, as on the square and hexagonal lattices. Use a finite boundary."
            )
    return sides


@dataclass(frozen=True, eq=False)
class Grid:
    """The kets and bras of each unit cell. The legs on side k are called ("k", k) and ("b", k)."""

    kets: Kets

    def moved(self, cell: Cell, *sides: int) -> Cell:
        x, y = (sum(STEPS[side % 4][axis] for side in sides) + cell[axis] for axis in (0, 1))
        return x % self.kets.lattice.size[0], y % self.kets.lattice.size[1]

    @functools.cached_property
    def sites(self) -> dict[Cell, list[int]]:
        lattice = self.kets.lattice
        count = lattice.sites // math.prod(lattice.size)
        return {
            divmod(n, lattice.size[1]): list(range(n * count, (n + 1) * count)) for n in range(math.prod(lattice.size))
        }

    @functools.cached_property
    def keys(self) -> list[Key]:
        return [(k, cell) for cell in self.sites for k in range(4)]

    def tensors(self, cell: Cell, changed: Mapping[int, Pair] | None = None) -> list[Tensor]:
        sides, found = cell_sides(self.kets.lattice), []
        for site in self.sites[cell]:
            own = {bond: sides[site, bond] for bond in self.kets.lattice.incident[site] if (site, bond) in sides}
            ket, bra = (changed or {}).get(site) or self.kets.pairs[site]
            found += [
                ket.rename({b: ("k", k) for b, k in own.items()}),
                bra.rename({~b: ("b", k) for b, k in own.items()}),
            ]
        missing = [k for k in range(4) if not any(("k", k) in t.legs for t in found)]  # as above and below a chain
        found[:2] = [unsqueeze(t, tuple((layer, k) for k in missing)) for t, layer in zip(found, "kb")]
        return found


@dataclass(frozen=True, eq=False)
class Environment:
    corners: dict[Key, Tensor]
    edges: dict[Key, Tensor]
    # From the last step, for each projector: its singular vectors, as a start and in the basis kept, and its values.
    sketches: dict[Key, tuple[Tensor, Tensor]] = field(default_factory=dict)
    spectra: dict[Key, np.ndarray] = field(default_factory=dict)

    def constant(self) -> "Environment":
        corners, edges = ({key: t.constant() for key, t in own.items()} for own in (self.corners, self.edges))
        return Environment(corners, edges, self.sketches, self.spectra)


@dataclass(frozen=True)
class Projectors:
    after: Tensor  # from the three legs that leave something, to "next"
    before: Tensor  # from the three that enter the following thing, to "prev"
    sketch: tuple[Tensor, Tensor]
    spectrum: np.ndarray


def trivial_environment(grid: Grid) -> Environment:
    """Each bond's ket is closed on its bra."""
    edges = {}
    for k, cell in grid.keys:
        size = next(t.size(("k", k)) for t in grid.tensors(cell) if ("k", k) in t.legs)
        edges[k, cell] = grid.kets.constant(np.eye(size)[None, None], ("prev", "next", ("k", k), ("b", k)))
    return Environment(dict.fromkeys(grid.keys, grid.kets.constant([[1]], ("prev", "next"))), edges)


def in_turn(*tensors: Tensor) -> Tensor:
    """Corners and edges, joined clockwise."""
    last = len(tensors) - 1
    return chain(
        *[
            t.rename({"prev": ("joint", n) if n else "prev", "next": ("joint", n + 1) if n < last else "next"})
            for n, t in enumerate(tensors)
        ]
    )


def _group(link: str, side: int) -> tuple[object, ...]:
    return link, ("k", side % 4), ("b", side % 4)


def large_corner(env: Environment, k: int, cell: Cell, inside: Sequence[Tensor], scaled: bool = True) -> Tensor:
    """A corner with its two edges and the cell, as a matrix from "in" to "out"."""
    stop_if_asked()
    whole = merge(in_turn(env.edges[k, cell], env.corners[k, cell], env.edges[(k + 1) % 4, cell]), *inside)
    matrix = fuse(whole, {"in": _group("prev", k + 3), "out": _group("next", k + 2)})
    return normalise(matrix)[0] if scaled else matrix


def ring(grid: Grid, k: int, cell: Cell) -> list[Key]:
    """The four large corners that close on each other, starting from this one."""
    keys = [(k % 4, cell)]
    for turn in range(k, k + 3):
        keys.append(((turn + 1) % 4, grid.moved(keys[-1][1], turn + 2)))
    return keys


@functools.lru_cache(maxsize=64)
def _noise(rows: int, columns: int, device: Device) -> Tensor:
    return tensor(np.random.default_rng([rows, columns]).normal(size=(rows, columns)) * 1e-9, ("out", "x"), device)


def _projectors(corners: Sequence[Tensor], sketch: tuple[Tensor, Tensor] | None, chi: int) -> Projectors:
    """For the cut after the first of a ring. The product of all four is only applied to thin matrices."""
    left, right = (corners[3], corners[0]), corners[1:3]

    def from_right(matrices: Sequence[Tensor], thin: Tensor) -> Tensor:
        for matrix in matrices[::-1]:
            thin = chain(matrix, thin).rename({"in": "out"})
        return thin

    def from_left(thin: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        for matrix in matrices:
            thin = chain(thin, matrix).rename({"out": "in"})
        return thin

    stop_if_asked()
    size = right[1].size("out")
    start = _noise(size, min(chi + OVERSAMPLING, size), corners[0].device)
    warm = sketch is not None and sketch[0].size("out") == size
    if sketch and warm:
        start = start + resize(sketch[0], {"x": start.size("x")})
    for _ in range(1 if warm else 2):
        basis = qr(from_right(left, from_right(right, start)), ("x",), "y")[0].conj().rename({"out": "in"})
        half = from_left(basis, left)
        u, s, v = svd(from_left(half, right), ("in",), "x")
        start = v.conj().rename({"in": "out"})
    values = s.constant().numpy()
    if not values[0] > 0:
        raise ZeroStateError
    rank = {"x": min(chi, int((values > CUTOFF * values[0]).sum()))}
    root, kept = sqrt(resize(s, rank)), resize(start, rank)
    after, before = from_right(right, kept) / root, chain(resize(u, rank).conj(), half) / root

    # Singular vectors come with arbitrary signs. Turning them toward the last step's keeps the next start good.
    kept = kept.constant()
    if sketch and sketch[1].sizes == kept.sizes:
        one, _, two = svd(chain(kept.conj(), sketch[1].rename({"x": "old"})), ("old",), "z")
        turn = chain(one, two)
        after, before, kept = (
            chain(t, own).rename({"old": "x"}) for t, own in ((after, turn), (before, turn.conj()), (kept, turn))
        )
    return Projectors(
        after.rename({"x": "next"}),
        before.rename({"x": "prev"}),
        (start.constant(), kept),
        values[: rank["x"]] / values.sum(),
    )


def grown(grid: Grid, env: Environment, chi: int, threaded: bool) -> Environment:
    """One step."""
    inside = {cell: grid.tensors(cell) for cell in grid.sites}
    large = dict(zip(grid.keys, parallel_map(lambda key: large_corner(env, *key, inside[key[1]]), grid.keys, threaded)))
    found = parallel_map(
        lambda key: _projectors([large[own] for own in ring(grid, *key)], env.sketches.get(key), chi),
        grid.keys,
        threaded,
    )
    cuts = dict(zip(grid.keys, found))

    def renewed(key: Key) -> tuple[Tensor, Tensor]:
        (k, cell), side = key, (key[0] + 1) % 4
        corner = chain(cuts[(k - 1) % 4, grid.moved(cell, k + 3)].before, large[key], cuts[key].after)
        edge, sizes = (
            env.edges[side, cell].rename({"prev": "from", "next": "to"}),
            {leg: n for t in inside[cell] for leg, n in t.sizes.items()},
        )
        before, after = (
            split(t, leg, {own: (sizes | edge.sizes)[own] for own in group})
            for t, leg, group in (
                (cuts[k, grid.moved(cell, k)].before, "in", _group("from", k)),
                (cuts[key].after, "out", _group("to", k + 2)),
            )
        )
        edge = chain(merge(chain(before, edge), *inside[cell]), after)
        return normalise(corner)[0], normalise(edge.rename({(layer, (k + 3) % 4): (layer, side) for layer in "kb"}))[0]

    new = dict(zip(grid.keys, parallel_map(renewed, grid.keys, threaded)))
    return Environment(
        {(k, grid.moved(cell, k + 2, k + 3)): own[0] for (k, cell), own in new.items()},
        {((k + 1) % 4, grid.moved(cell, k + 3)): own[1] for (k, cell), own in new.items()},
        {key: own.sketch for key, own in cuts.items()},
        {key: own.spectrum for key, own in cuts.items()},
    )
