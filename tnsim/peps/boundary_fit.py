"""The MPS of bond size chi that best fits a boundary times one row of kets and bras, for a stack of such rows.

The fit is variational (Verstraete and Cirac, cond-mat/0407066). The ket enters first and then the bra, unless
they are small:

        +--- old ---            Closed on the right by the same figure, this is the best new tensor.
        |    | |                Its Q factor is kept, and closes the figure from below for the next site.
      [env]--ket|---
        |----|-bra--
        |    | |
        +---
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tnsim.engine import (
    STACK,
    Device,
    Leg,
    Legs,
    Tensor,
    chain,
    eigenvalues,
    isometry,
    join,
    log_products,
    normalise,
    overlaid,
    select,
    stop_if_asked,
    tensor,
)

RESCALE_EVERY = 7, 3  # sites; few enough for the range of double and of single precision
NOISE = 1e-3  # on a guess, so that it overlaps every direction

Steps = Sequence[tuple[Tensor, ...]]  # for each site of the row: the old boundary's tensors that it meets, and its own


@dataclass(frozen=True, eq=False)
class Fit:
    tensors: list[Tensor]
    log_scales: np.ndarray
    tails: np.ndarray
    exact: bool
    ends_forward: bool  # the last sweep ran in the order of the steps


def _bond_sizes(steps: Steps, emitted: Mapping[int, Legs]) -> tuple[list[float], list[dict[Leg, int]]]:
    """The size of each bond of the new MPS if nothing is truncated, and the sizes of each tensor's other legs."""
    held: dict[Leg, int] = {}
    limits, physical = list[float](), []
    for place, step in enumerate(steps):
        for t in step:
            for leg, size in zip(t.legs[1:], t.data.shape[1:]):
                if held.pop(leg, None) is None:
                    held[leg] = size
        if place in emitted:
            physical.append({leg: held.pop(leg) for leg in emitted[place]})
            limits.append(math.inf)
        if limits:
            limits[-1] = min(limits[-1], math.prod(held.values()))
    sizes, entries = [1.0, *limits[:-1], 1.0], [float(math.prod(own.values())) for own in physical]
    for bond in range(1, len(entries)):
        sizes[bond] = min(sizes[bond], sizes[bond - 1] * entries[bond - 1])
    for bond in reversed(range(1, len(entries))):
        sizes[bond] = min(sizes[bond], sizes[bond + 1] * entries[bond])
    return sizes, physical


@functools.lru_cache(maxsize=128)
def _blank(shape: tuple[int, ...], with_trace: bool, device: Device, single: bool) -> Tensor:
    """A stack of noise, drawn on the host so that all devices agree, and perhaps the trace over ket and bra."""
    values = np.random.default_rng(shape[1:]).normal(size=shape[1:]) * NOISE / math.sqrt(math.prod(shape[1:-1]))
    if with_trace:
        size = math.isqrt(math.prod(shape[2:-1]))
        values[0, ..., 0] += np.eye(size).reshape(shape[2:-1]) / math.sqrt(size)
    return tensor(np.broadcast_to(values, shape), range(len(shape)), device).rounded(single)


def _guess(old: Tensor | None, sizes: dict[Leg, int], like: Tensor) -> Tensor:
    """An earlier tensor, or else the trace, brought to these sizes."""
    blank = _blank(tuple(sizes.values()), old is None, like.device, like.is_single)
    blank = blank.like(blank.data, tuple(sizes))
    return blank if old is None else overlaid(blank, old.rounded(like.is_single))


def _tails(tensors: list[Tensor], links: Legs, limited: list[bool]) -> np.ndarray:
    """chi times the least Schmidt weights, summed over the `limited` links. It follows the weight that was cut off.

    All but the first tensor are isometries, and `links[n]` comes before `tensors[n]`.
    """
    count, primed = tensors[0].size(STACK), {link: number + 0.5 for number, link in enumerate(links)}
    density, found = tuple[Tensor, ...](), []
    for t, link, wanted in zip(tensors[: len(limited) - limited[::-1].index(True) - 1], links[1:], limited[1:]):
        t = t.constant().rounded(single=False)
        density = (chain(*density, t, t.conj().rename(primed)),)
        if wanted:
            found.append(density[0].rename({link: "ket", primed[link]: "bra"}))
    weights = np.abs(eigenvalues(join(found), ("bra",), "value").numpy())
    least = weights[:, : 1 + weights.shape[1] // 10].mean(axis=1)
    return least.reshape(-1, count).sum(axis=0) * weights.shape[1]


def fit_row(
    steps: Steps,
    emitted: Mapping[int, Legs],
    links: Legs,
    chi: int,
    guesses: Sequence[Tensor],
    forward: bool,
    sweeps: int,
) -> Fit:
    """The new MPS has a tensor for each place in `emitted`, with those legs. `guesses` may be empty, or of any size.

    Environments of the guess come first, from the end where it is made of isometries: `forward` says which.
    Then sweeps go to and fro.
    """
    like, (full, physical) = steps[0][-1], _bond_sizes(steps, emitted)
    count, kept = like.size(STACK), [int(min(chi, size)) for size in full]
    new: dict[int, Tensor] = {}  # by the place in the row of its site
    ends: dict[int, Legs] = {}
    for n, place in enumerate(emitted):
        ends[place] = links[n : n + 2]
        sizes = {STACK: count, links[n]: kept[n], **physical[n], links[n + 1]: kept[n + 1]}
        new[place] = _guess(guesses[n] if guesses else None, sizes, like)

    one = tensor(np.ones((count, 1)), (STACK, None), like.device).rounded(like.is_single)
    places = list(range(len(steps)))[:: 1 if forward else -1]
    ahead: dict[int, Tensor] = {}  # the environment beyond each place
    every = RESCALE_EVERY[like.is_single]
    for sweep in range(sweeps + 1):
        env, factors = one.rename({None: links[0 if forward else -1]}), []
        for place in places:
            stop_if_asked()
            behind = env
            if place not in new:
                env = chain(env, *steps[place])
            elif sweep == 0:
                env = chain(env, *steps[place], new[place].conj())
            else:
                link = ends[place][forward]
                block = chain(env, *steps[place], then=(ends[place][not forward], *emitted[place]))
                new[place] = isometry(chain(block, ahead[place]), (link,), link)
                env = chain(block, new[place].conj())
            if place % every == every - 1 or place == places[-1]:
                env, factor = normalise(env)
                factors.append(factor)
            ahead[place] = behind
        places, forward = places[::-1], not forward

    tensors, limited, back = list(new.values()), [size > chi for size in full], 1 if forward else -1
    tensors[0 if forward else -1] *= env  # all that is left of it is a phase
    for end in (0, -1):
        tensors[end] = select(tensors[end], links[end], 0)
    tails = _tails(tensors[::back], links[::back], limited[::back]) if any(limited) else np.zeros(count)
    return Fit(tensors, log_products(factors), tails, not any(limited), not forward)
