"""The corner transfer matrix renormalisation group, for any repeating cell (Corboz, Rice and Troyer, PRL 113, 046402).

C0--T1--C1      Each unit cell has four corners and four edges, numbered clockwise, whose "next" leg meets the
|   |   |       following one's "prev". A step lets all of them grow by one cell at once. It is written for C0,
T0--o---T2      and the others are turned to look like it, so all go in one stack. The kets and bras of a cell
|   |   |       enter one by one.
C3--T3--C2
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tnsim.engine import (
    STACK,
    Device,
    Leg,
    Tensor,
    chain,
    fuse,
    map_stacked,
    merge,
    normalise,
    qr,
    resize,
    split,
    stop_if_asked,
    svd,
    tensor,
    to_host,
)
from tnsim.engine.tape import current_tape
from tnsim.errors import ZeroStateError
from tnsim.peps.grid import Cell, Grid, Key, turned

OVERSAMPLING = 4
CUTOFF, SINGLE_CUTOFF = 1e-14, 1e-11  # of the projectors' singular values, relative to the largest


@dataclass(frozen=True, eq=False)
class Environment:
    corners: dict[Key, Tensor]
    edges: dict[Key, Tensor]  # each as if it stood on side 0
    spectra: dict[Key, np.ndarray] = field(default_factory=dict)  # of the last step's projectors

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Environment:
        corners, edges = ({key: function(t) for key, t in own.items()} for own in (self.corners, self.edges))
        return Environment(corners, edges, self.spectra)

    def edge(self, k: int, cell: Cell) -> Tensor:
        return turned(self.edges[k % 4, cell], k)

    def cap(self, k: int, cell: Cell) -> tuple[Tensor, Tensor, Tensor]:
        """The edge on side k, between its two corners."""
        return self.corners[(k - 1) % 4, cell], self.edges[k % 4, cell], self.corners[k % 4, cell]

    def around(self, k: int, cell: Cell) -> tuple[Tensor, Tensor, Tensor]:
        """Corner k, between its two edges."""
        return self.edges[k, cell], self.corners[k, cell], self.edges[(k + 1) % 4, cell]


def trivial_environment(grid: Grid) -> Environment:
    """Each bond's ket is closed on its bra."""
    edges = {}
    for key, inside in grid.facing.items():
        size = next(t.size(("k", 0)) for t in inside if ("k", 0) in t.legs)
        edges[key] = grid.kets.constant(np.eye(size)[None, None], ("prev", "next", ("k", 0), ("b", 0)))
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


def _group(link: str, side: int) -> tuple[Leg, ...]:
    return link, ("k", side), ("b", side)


def large_corner(first: Tensor, corner: Tensor, second: Tensor, *inside: Tensor) -> Tensor:
    """A matrix from "in" to "out".

    corner--second--+
      |       |     +- out
    first---inside--+
      |       |
      +--in---+
    """
    stop_if_asked()
    half = in_turn(first, corner).rename({"next": "joint"})
    whole = merge(half, turned(second, 1).rename({"prev": "joint"}), *inside)
    return fuse(whole, {"in": _group("prev", 3), "out": _group("next", 2)})


def ring(grid: Grid, k: int, cell: Cell) -> list[Key]:
    """The four large corners that close on each other, starting from this one."""
    keys = [(k % 4, cell)]
    for turn in range(k, k + 3):
        keys.append(((turn + 1) % 4, grid.moved(keys[-1][1], turn + 2)))
    return keys


@functools.lru_cache(maxsize=64)
def _noise(rows: int, columns: int, device: Device, single: bool) -> Tensor:
    values = np.random.default_rng([rows, columns]).normal(size=(rows, columns)) * (1e-6 if single else 1e-9)
    return tensor(values, ("out", "x"), device).rounded(single)


def _from_right(matrices: Sequence[Tensor], thin: Tensor) -> Tensor:
    for matrix in matrices[::-1]:
        thin = chain(matrix, thin).rename({"in": "out"})
    return thin


def _from_left(thin: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    for matrix in matrices:
        thin = chain(thin, matrix).rename({"out": "in"})
    return thin


def _turned_out(own: Tensor, partner: Tensor) -> Tensor:
    """With only the part of its derivative that leaves the kept space. The rest changes the basis, and can be vast."""
    fixed, wide = own.constant(), "in" if "in" in own.legs else "out"
    moved = own - fixed
    inside = chain(moved, partner.constant().rename({"in": wide, "out": wide, "prev": "kept", "next": "kept"}))
    return own - chain(inside, fixed.rename({"prev": "kept", "next": "kept"}))


def _projectors(chi: int, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the cut after the first of a ring of large corners, from the leading singular vectors of their product.

    That is only applied to thin matrices. The old cap in the place of the second corner is so good a start that one
    round of subspace iteration is enough. Gradients follow the halves, but not the choice of vectors.

    Returns the projector from "out" to "next", the one from "in" to "prev", and the singular values that they keep.
    """
    left, right, single = (tensors[3], tensors[0]), tensors[1:3], tensors[0].is_single
    fixed = [t.constant() for t in (*left, *right)]
    cap = fuse(in_turn(*[t.constant() for t in tensors[4:]]), {"out": _group("prev", 0), "x": ("next",)})
    columns = min(chi + OVERSAMPLING, cap.size("out"))
    start = resize(cap, {"x": columns}) + _noise(cap.size("out"), columns, cap.device, single)
    u = qr(_from_right(fixed[:2], start), ("x",), "y")[0].conj().rename({"out": "in"})
    before = _from_left(u, left)
    v = qr(_from_left(before.constant(), fixed[2:]), ("y",), "x")[0].conj().rename({"in": "out"})
    after = _from_right(right, v)
    before, after = before.rounded(single=False), after.rounded(single=False)

    u, s, v = svd(chain(before.constant().rename({"in": "out"}), after.constant()), ("x",), "new")
    values = s.numpy((STACK, "new"))
    if not (values[:, 0] > 0).all():
        raise ZeroStateError
    kept = values[:, :chi] > (SINGLE_CUTOFF if single else CUTOFF) * values[:, :1]
    rank = int(kept.sum(axis=1).max())
    shares, values = (values / values.sum(axis=1, keepdims=True))[:, :rank] * kept[:, :rank], values[:, :rank]
    scale = tensor(kept[:, :rank] / np.sqrt(values + ~kept[:, :rank]), (STACK, "new"), s.device)
    before = chain(resize(u, {"new": rank}).conj() * scale, before).rename({"new": "prev"})
    after = chain(after, resize(v, {"new": rank}).conj() * scale).rename({"new": "next"})
    if current_tape.get():
        before, after = _turned_out(before, after), _turned_out(after, before)
    return after.rounded(single), before.rounded(single), tensor(shares, (STACK, "new"), s.device)


def _renewed(
    below: Tensor, large: Tensor, after: Tensor, before: Tensor, edge: Tensor, *inside: Tensor
) -> tuple[Tensor, Tensor]:
    """The new corner, and the new edge that follows it.

    large--after--                  +---edge---+
      |                   --before--|    |     |--after--
    below                           +--inside--+
      |                                  |
    """
    edge = turned(edge, 1).rename({"prev": "from", "next": "to"})
    sizes = {leg: size for t in (edge, *inside) for leg, size in t.sizes.items()}
    ends = [
        split(t, leg, {own: sizes[own] for own in group})
        for t, leg, group in ((before, "in", _group("from", 0)), (after, "out", _group("to", 2)))
    ]
    return normalise(chain(below, large, after))[0], normalise(turned(merge(ends[0], edge, *inside, ends[1]), 1))[0]


def grown(grid: Grid, env: Environment, chi: int, threaded: bool) -> Environment:
    """One step."""
    size = max(t.nbytes for t in env.edges.values()) * max(grid.kets.dims, default=1) ** 2  # of a large corner
    run = functools.partial(map_stacked, bytes_each=size, threaded=threaded)
    corners = run(lambda *own: [large_corner(*own)], {key: (*env.around(*key), *grid.facing[key]) for key in grid.keys})
    jobs: dict[Key, tuple[Tensor, ...]] = {}
    for k, cell in grid.keys:
        jobs[k, cell] = *[corners[key][0] for key in ring(grid, k, cell)], *env.cap(k + 2, cell)
    cuts = run(functools.partial(_projectors, chi), jobs)
    for k, cell in grid.keys:
        below, before = cuts[(k - 1) % 4, grid.moved(cell, k + 3)][1], cuts[k, grid.moved(cell, k)][1]
        edge, after = env.edges[(k + 1) % 4, cell], cuts[k, cell][0]
        jobs[k, cell] = below, *corners[k, cell], after, before, edge, *grid.facing[k, cell]
    new, spectra = run(_renewed, jobs), to_host([(own[2], ("new",)) for own in cuts.values()])
    return Environment(
        {(k, grid.moved(cell, k + 2, k + 3)): own[0] for (k, cell), own in new.items()},
        {((k + 1) % 4, grid.moved(cell, k + 3)): own[1] for (k, cell), own in new.items()},
        {key: own[own > 0] for key, own in zip(cuts, spectra)},
    )
