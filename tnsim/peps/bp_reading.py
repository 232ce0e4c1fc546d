"""Belief propagation as an environment, corrected for each short loop.

A *patch* is a few sites and bonds, contracted exactly and closed by messages. A place's patch without loops gives
belief propagation's value. Adding one loop at a time gives the first order of the loop series (Evenbly et al.,
arXiv:2409.03108), and the size of that order gives the error.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tnsim.engine import (
    STACK,
    Leg,
    Tensor,
    chain,
    chunk_counts,
    join,
    merge,
    norm,
    parallel_map,
    positions,
    resources,
    stop_if_asked,
    take,
    tensor,
)
from tnsim.model.readings import Questions, Reading, String
from tnsim.peps.beliefs import Beliefs, balanced, dressed, opposed, propagate
from tnsim.peps.loops import Bonds, Graph, graph_of, loop_patches, short_loops
from tnsim.peps.packed import pack_kets
from tnsim.peps.state import PHYS, Peps

MARGIN = 2.0
MAX_LOOP_WORK = 2e12  # multiplications; a minute or two
RESIDUAL = 1e-12
SLOW_MODES = 100  # how much further than their last change the messages may be from the fixed point

Shape = tuple[tuple[int, tuple[tuple[int, int], ...], int], ...]  # each site's stack, (colour, bond) legs, and role
CLOSED, ACTED_ON = -1, -2  # the other roles are positions in the open place


@dataclass(frozen=True)
class Patch:
    place: Sequence[int]
    bonds: Bonds
    opened: bool = False
    string: String = field(default_factory=dict)


def _ordered(graph: Graph, patch: Patch) -> list[int]:
    """The patch's sites, each after those beyond it, so that the place and its open legs come last."""
    order: list[int] = []
    seen: set[int] = set()
    for root in patch.place:
        trail = [] if root in seen else [root]
        seen.add(root)
        while trail:
            near = [graph.lattice.across(b, trail[-1]) for b in graph.incident[trail[-1]] if b in patch.bonds]
            if ahead := [site for site in near if site not in seen]:
                trail.append(max(ahead, key=patch.place.__contains__))
                seen.add(trail[-1])
            else:
                order.append(trail.pop())
    return order


def _contract_patches(beliefs: Beliefs, graph: Graph, patches: Sequence[Patch]) -> list[np.ndarray]:
    """Each patch's number or density matrix. Patches of one shape form a stack."""
    kets, colour_of = beliefs.kets, graph.lattice.colours.tolist()
    home = {site: (number, row) for number, sites in enumerate(kets.sites()) for row, site in enumerate(sites.tolist())}
    groups: dict[Shape, list[tuple[int, list[int]]]] = {}
    for number, patch in enumerate(patches):
        order, names = _ordered(graph, patch), dict[int, int]()
        shape = tuple(
            (
                home[site][0],
                tuple(
                    sorted(
                        (colour_of[b], names.setdefault(b, len(names)))
                        for b in graph.incident[site]
                        if b in patch.bonds
                    )
                ),
                ACTED_ON
                if site in patch.string
                else patch.place.index(site)
                if patch.opened and site in patch.place
                else CLOSED,
            )
            for site in order
        )
        groups.setdefault(shape, []).append((number, order))

    def contract(job: tuple[Shape, list[tuple[int, list[int]]]]) -> np.ndarray:
        shape, members = job
        parts: list[Tensor] = []
        for step, (number, legs, role) in enumerate(shape):
            stop_if_asked()
            rows = positions([home[order[step]][1] for _, order in members], kets.device)
            closed = [colour for colour in beliefs.incoming[number] if colour not in dict(legs)]
            ket = take(kets.stacks[number], rows)
            bra = ket.conj().rename({colour: ("bra", bond) for colour, bond in legs})
            ket = dressed(ket, [take(beliefs.incoming[number][colour], rows) for colour in closed], closed)
            ket = ket.rename({colour: ("ket", bond) for colour, bond in legs})
            if role == ACTED_ON:
                operators = [patches[member].string[order[step]] for member, order in members]
                ket = chain(tensor(operators, (STACK, "new", PHYS), kets.device), ket).rename({"new": PHYS})
            elif role != CLOSED:
                ket, bra = ket.rename({PHYS: ("ket phys", role)}), bra.rename({PHYS: ("bra phys", role)})
            joined = [part for part in parts if any(("ket", bond) in part.legs for _, bond in legs)]
            parts = [part for part in parts if part not in joined] + [merge(ket, *joined, bra)]
        roles = sorted(role for _, _, role in shape if role >= 0)
        legs_out: list[Leg] = [(side, role) for side in ("ket phys", "bra phys") for role in roles]
        return chain(*parts).numpy((STACK, *legs_out))

    jobs = []
    for shape, members in groups.items():
        size = max(kets.stacks[n].nbytes // kets.stacks[n].size(STACK) for n, _, _ in shape)
        widest = max(w.size(colour) for colour, w in enumerate(kets.weights)) if kets.weights else 1
        start = 0
        for count in chunk_counts(len(members), (size + 8 * widest**4) // 4, kets.device):
            jobs.append((shape, members[start : (start := start + count)]))
    results = parallel_map(contract, jobs, kets.worth_threads)
    found = {
        number: value for (_, members), values in zip(jobs, results) for (number, _), value in zip(members, values)
    }
    return [found[number] for number in range(len(patches))]


def _values(beliefs: Beliefs, graph: Graph, questions: Questions, choices: list[list[Bonds]]) -> list[np.ndarray]:
    """The values from each question's first patch, then from its second (or first, if it has no more), and so on."""
    count = len(questions.places)
    patches = [Patch(place, bonds, opened=True) for place, own in zip(questions.places, choices) for bonds in own]
    for string, own in zip(questions.strings, choices[count:]):
        patches += [Patch(list(string), bonds, string=acting) for bonds in own for acting in (string, {})]
    results = iter(_contract_patches(beliefs, graph, patches))
    answers = [
        [next(results) if number < count else next(results) / next(results) for _ in own]
        for number, own in enumerate(choices)
    ]
    columns = [
        [own[n] if n < len(own) else own[0] for own in answers] for n in range(max(map(len, choices), default=1))
    ]
    return [questions.values(column[:count], column[count:]) for column in columns]  # type: ignore[arg-type]


def _affordable(state: Peps, patches: Sequence[Bonds]) -> bool:
    dims, d = state.bond_dims, state.site.dim
    widest = [max(dims[bond] for bond in patch) for patch in patches]
    work = sum(len(patch) * d * float(size) ** 6 for patch, size in zip(patches, widest))
    return work <= MAX_LOOP_WORK and 16 * 8 * d * d * max(widest, default=1) ** 5 <= resources().memory


def bp_reading(state: Peps, questions: Questions) -> Reading:
    kets, graph = pack_kets(state, by_sublattice=True), graph_of(state.lattice, state.bond_dims)
    found = propagate(kets, RESIDUAL)
    beliefs, loops = balanced(found), short_loops(graph)
    bases = [(place, frozenset[int]()) for place in questions.places[: len(questions.sites)]]
    bases += [
        (state.lattice.pairs[b], frozenset([b]).intersection(graph.incident[state.lattice.pairs[b][0]]))
        for b in questions.bonds
    ]
    bases += [(list(string), graph.tree(list(string))) for string in questions.strings]
    trees, patches = [[tree] for _, tree in bases], loop_patches(graph, loops, bases)
    reading = functools.partial(Reading, "bp")
    warnings = () if found.residual <= 1e-8 else (f"belief propagation did not settle in {found.sweeps} sweeps",)
    unsettled = SLOW_MODES * found.residual

    if not _affordable(state, [*loops, *[patch for own in patches for patch in own]]):
        (values,) = _values(beliefs, graph, questions, trees)
        warnings += ("the bonds are too large for belief propagation's loop correction, so its error is unknown",)
        return reading(beliefs.kets.log_scale, values, math.inf, spread=np.full(len(values), np.inf), warnings=warnings)

    plain, *others = _values(beliefs, graph, questions, [tree + own for tree, own in zip(trees, patches)])
    corrections = np.array([other - plain for other in others]).reshape(len(others), len(plain))
    spread = MARGIN * np.abs(corrections).sum(axis=0) + unsettled
    ratios = np.real(_contract_patches(beliefs, graph, [Patch(sorted(graph.sites(loop))[:1], loop) for loop in loops]))
    gains = np.log(np.maximum(ratios, 1e-3)) / 2
    log_norm = beliefs.kets.log_scale + float(gains.sum())
    # The norm's next order is pairs of loops that share bonds: more than the square of one loop, less than one.
    norm_error = (
        float((MARGIN * np.minimum(np.abs(gains), 4 * np.abs(gains) ** 1.5)).sum()) + state.lattice.sites * unsettled**2
    )

    if loops:  # a cat state has several fixed points, and no loop around one of them shows the others
        second = propagate(kets, RESIDUAL, opposed(found))
        if _distance(found, second) > 1e-3:
            second = balanced(second)
            excess = float(np.logaddexp(0, 2 * (second.kets.log_scale - beliefs.kets.log_scale)))
            spread = spread + MARGIN * -math.expm1(-excess) * np.abs(
                _values(second, graph, questions, trees)[0] - plain
            )
            norm_error += excess
    return reading(log_norm, plain + corrections.sum(axis=0), norm_error, spread=spread, warnings=warnings)


def _distance(one: Beliefs, other: Beliefs) -> float:
    gaps = [norm(own[colour] - theirs[colour]) for own, theirs in zip(one.incoming, other.incoming) for colour in own]
    return float(join(gaps).numpy().max())
