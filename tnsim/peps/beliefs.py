"""Belief propagation (Tindall and Fishman, SciPost Phys. 15, 222): the environment of a site as one matrix per bond.

A site's message along a bond is its ket and bra, closed by the messages that come in along its other bonds:

        m
       / \\
   m--ket-bra--m        Exact on a tree. On a bipartite lattice the two sublattices take turns,
       | |              which halves the number of sweeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tnsim.engine import (
    STACK,
    Tensor,
    chain,
    cut,
    finite,
    join,
    largest,
    log,
    norm,
    normalise,
    parallel_map,
    positions,
    sqrt,
    stop_if_asked,
    take,
    tensor,
    total,
)
from tnsim.engine.tensors import TINY
from tnsim.errors import ZeroStateError
from tnsim.peps.packed import Packed

Messages = list[dict[int, Tensor]]  # for each stack and colour; legs: STACK, the colour and, for the bra, ~colour
MAX_SWEEPS = 1000
DAMP_AFTER = 60  # sweeps; by then the messages are more likely circling than converging


@dataclass(frozen=True, eq=False)
class Beliefs:
    kets: Packed
    incoming: Messages
    residual: float  # the largest change of a message in the last sweep
    sweeps: int
    decay: float  # by how much a disturbance fades along a bond, from how fast the messages settled


def dressed(ket: Tensor, messages: Sequence[Tensor], colours: Sequence[int]) -> Tensor:
    """The ket with the messages of these colours applied, ready to meet the bra there."""
    return chain(ket, *messages).rename({~colour: colour for colour in colours}) if colours else ket


def _outgoing(ket: Tensor, bra: Tensor, incoming: dict[int, Tensor], colours: Sequence[int]) -> dict[int, Tensor]:
    """The messages along `colours`. Each half of them shares the work of applying the other half's."""
    if len(colours) <= 1:
        return {colour: chain(ket, bra.rename({colour: ~colour})) for colour in colours}
    halves = colours[: len(colours) // 2], colours[len(colours) // 2 :]
    found: dict[int, Tensor] = {}
    for wanted, applied in (halves, halves[::-1]):
        found |= _outgoing(dressed(ket, [incoming[c] for c in applied], applied), bra, incoming, wanted)
    return found


def _identities(kets: Packed) -> Messages:
    def identity(t: Tensor, colour: int) -> Tensor:
        matrix = np.eye(t.size(colour)) / np.sqrt(t.size(colour))
        return tensor(np.broadcast_to(matrix, (t.size(STACK), *matrix.shape)), (STACK, colour, ~colour), t.device)

    return [{leg: identity(t, leg) for leg in t.legs if isinstance(leg, int)} for t in kets.stacks]


def opposed(beliefs: Beliefs) -> Messages:
    """Messages that favour what these neglect: a start from which another fixed point, if any, can be found."""
    return [
        {colour: identity * (1.001 * identity.size(colour) ** 0.5) - own[colour] for colour, identity in ones.items()}
        for own, ones in zip(beliefs.incoming, _identities(beliefs.kets))
    ]


def propagate(kets: Packed, tolerance: float, start: Messages | None = None) -> Beliefs:
    """Pass messages until none changes by more than `tolerance`, or for `MAX_SWEEPS`."""
    wiring, sites = kets.wiring, kets.sites()
    incoming = [dict(own) for own in start or _identities(kets)]
    bras = [t.conj() for t in kets.stacks]
    side_of_site = {int(site): side for (side, _), group in wiring.groups.items() for site in group}
    sides = [side_of_site[int(own[0])] for own in sites]

    # For each side and colour: the stacks that speak, those that listen, and where each listener's message stands.
    routes = []
    for side in sorted(set(sides)):
        speakers = [number for number, own in enumerate(sides) if own == side]
        listeners = [number for number, own in enumerate(sides) if own != side] or speakers
        by_colour = {}
        for colour, wires in enumerate(wiring.colours):
            a, b = wiring.lattice.bonds[wires.bonds, :2].T
            partner, place = np.zeros((2, wiring.lattice.sites), dtype=int)
            partner[a], partner[b] = b, a
            spoken = np.concatenate([sites[number] for number in speakers if colour in incoming[number]])
            place[spoken] = np.arange(len(spoken))
            hearing = [number for number in listeners if colour in incoming[number]]
            by_colour[colour] = (
                hearing,
                positions(place[partner[np.concatenate([sites[n] for n in hearing])]], kets.device),
            )
        routes.append((speakers, by_colour))

    def speak(number: int) -> dict[int, Tensor]:
        colours = [leg for leg in kets.stacks[number].legs if isinstance(leg, int)]
        return _outgoing(kets.stacks[number], bras[number], incoming[number], colours)

    residuals = [0.0] * (not wiring.colours)
    for sweep in range(1, MAX_SWEEPS + 1 if wiring.colours else 0):
        stop_if_asked()
        changes = []
        for speakers, by_colour in routes:
            said = parallel_map(speak, speakers, kets.worth_threads)
            for colour, (hearing, where) in by_colour.items():
                old = join([incoming[number][colour] for number in hearing])
                new = take(join([own[colour] for own in said if colour in own]), where)
                # Rounding leaves a part that is not Hermitian, and on loops that can grow.
                new = normalise(new + new.conj().rename({colour: ~colour, ~colour: colour}))[0]
                changes.append(norm(new - old))
                if sweep > DAMP_AFTER:
                    new = normalise(new + old * 0.5)[0]
                for number, part in zip(hearing, cut(new, [len(sites[number]) for number in hearing])):
                    incoming[number][colour] = part
        residuals.append(float(finite(largest(join(changes), keep=()).numpy(), "a message")))
        stalled = sweep > 2 * DAMP_AFTER and min(residuals[-DAMP_AFTER:]) > 0.9 * min(residuals[:-DAMP_AFTER])
        if residuals[-1] <= tolerance or (stalled and len(wiring.lattice.bonds) >= wiring.lattice.sites):
            break
    recent = [residual for residual in residuals if residual > 1e-14][-8:]
    decay = (recent[-1] / recent[0]) ** (1 / (len(recent) - 1) / len(routes)) if len(recent) > 1 else 0.0
    return Beliefs(kets, incoming, residuals[-1], len(residuals), decay)


def balanced(beliefs: Beliefs) -> Beliefs:
    """Scale messages and kets so that every bond and every site contracts to 1.

    The log scale is then belief propagation's estimate of the log norm, and any patch of the network is near 1.
    """
    kets, incoming = beliefs.kets, [dict(own) for own in beliefs.incoming]
    for colour, wires in enumerate(kets.wiring.colours):
        ends = join([incoming[number][colour] for number in kets.having(colour)])
        overlaps = largest(chain(ends, take(ends, wires.opposite))) + TINY
        for number, part in kets.to_stacks(colour, ends / sqrt(overlaps)).items():
            incoming[number][colour] = part
    sizes = [
        sqrt(largest(chain(dressed(t, list(own.values()), list(own)), t.conj())) + TINY)
        for t, own in zip(kets.stacks, incoming)
    ]
    if join(sizes).numpy().min() < 1e-100:
        raise ZeroStateError
    stacks = tuple(t / size for t, size in zip(kets.stacks, sizes))
    log_scale = kets.log_scale + total(log(join(sizes)), keep=()).item()
    return replace(beliefs, kets=replace(kets, stacks=stacks, log_scale=log_scale), incoming=incoming)
