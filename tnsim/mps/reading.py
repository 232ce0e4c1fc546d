"""Exact measurements on an MPS. Products that begin alike share their work, so all pairs take quadratic time."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tnsim.engine import STACK, Tensor, blas_threads, chain, fuse, norm, normalise, stop_if_asked, tensor, total
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.readings import Questions, Reading, draw, real_factors
from tnsim.model.sites import ANCILLA, PHYS
from tnsim.model.surveys import ROUNDING
from tnsim.mps.brackets import BRA, NEXT_BRA, Bracket, as_bra, edge, moved_on, whole
from tnsim.mps.operator import DONE, NEW, NEXT_OP, OP, WAITING, build_mpo, identity_mpo, operator_tensor
from tnsim.mps.state import LEFT, RIGHT, Mps, threads_for, without_charges
from tnsim.mps.sweeps import Growth, half_sweep

CHEAP_ENTRIES = 2**19


@dataclass(eq=False)
class _Beginning:
    """The first factors of some products. By place: the operators that end one, and those that lead on."""

    odd: bool = False
    last: int = -1  # the last place at which it is needed
    ends: dict[int, list[tuple[int, np.ndarray]]] = field(default_factory=lambda: defaultdict(list))
    longer: dict[int, dict[bytes, tuple[np.ndarray, _Beginning]]] = field(default_factory=lambda: defaultdict(dict))


def _tree(state: Mps, questions: Questions) -> _Beginning:
    root, position = _Beginning(), np.argsort(state.order).tolist()
    strings = (dict(zip(place, term.operators)) for term in questions.terms for place in term.places.tolist())
    for number, string in enumerate(strings):
        factors, node = state.site.along(string, position), root
        *first, last = zip(factors, real_factors(list(factors.values())[::-1])[::-1])
        for place, operator in first:
            node.last = max(node.last, place)
            following = _Beginning(node.odd != state.site.is_odd(operator))
            node = node.longer[place].setdefault(operator.tobytes(), (operator, following))[1]
        node.last = max(node.last, last[0])
        node.ends[last[0]].append((number, last[1]))
    return root


def _acting(state: Mps, operator: np.ndarray, env: Tensor) -> Tensor:
    """With a channel for each charge that the product so far can have added."""
    sector, held = state.sector, env.charges(OP)
    before = np.zeros(1, np.int64) if held is None else -held
    changes = np.subtract.outer(sector.local, sector.local)[operator != 0] if sector else before[:0]
    after = np.unique(np.add.outer(before, changes)) if len(changes) else before
    array = np.broadcast_to(operator[..., None], (len(before), *operator.shape, len(after)))
    return operator_tensor(array, sector, before, after, state.device)


def mps_reading(state: Mps, questions: Questions) -> Reading:
    values, first = np.zeros(len(questions.bounds), dtype=complex), state.tensors[0]
    start = edge(first, identity_mpo(state.site, 1, state.sector, state.device).tensors, first, 0)
    active, signs = [(_tree(state, questions), start)], state.site.parity
    with blas_threads(threads_for(state.tensors)):
        for place, ket in enumerate(state.tensors):
            bra, going_on = as_bra(ket), []
            passing = bra, bra if signs is None else bra * tensor(signs, (NEW,), state.device)
            for node, env in [own for own in active if own[0].last >= place]:
                stop_if_asked()
                half = chain(env, ket)
                if place in node.ends:  # all that lies to the right is an isometry
                    density = chain(half, bra.rename({NEXT_BRA: RIGHT})).numpy((OP, PHYS, NEW)).sum(axis=0)
                    for number, operator in node.ends[place]:
                        values[number] = (density.T * operator).sum()
                for operator, longer in node.longer.get(place, {}).values():
                    going_on.append((longer, moved_on(chain(half, _acting(state, operator, env), bra))))
                if node.last > place:
                    going_on.append((node, moved_on(chain(half, passing[node.odd].rename({NEW: PHYS})))))
            active = going_on
    return Reading("exact", state.log_scale, values)


def energy_variance(state: Mps, hamiltonian: Hamiltonian) -> float:
    mpo, second = build_mpo(hamiltonian, state.order, state.sector, state.device), (OP, 1)
    env = edge(state.tensors[0], [mpo.tensors[0]] * 2, state.tensors[0], WAITING)
    for ket, operator in zip(state.tensors, mpo.tensors):
        stop_if_asked()
        again = operator.rename({OP: second, NEXT_OP: "last", PHYS: "between"})
        env = chain(env, ket, operator.rename({NEW: "between"}), again, as_bra(ket))
        env = env.rename({RIGHT: LEFT, NEXT_OP: OP, "last": second, NEXT_BRA: BRA})
    moments = env.numpy((OP, second, LEFT, BRA))[..., 0, 0].real
    return float(moments[DONE, DONE] - moments[DONE, WAITING] ** 2)


def missed_variance(state: Mps, hamiltonian: Hamiltonian) -> float:
    """The squared norm of what H makes of the state outside its tensors' reach, or 0 if that is too costly to find.

    The discarded weights only look two sites far. They miss a long term that the bonds have no room for at all, which
    happens while those are small.
    """
    mpo = build_mpo(hamiltonian, state.order, state.sector, state.device)
    if (state.bond_dim * mpo.channels) ** 2 > CHEAP_ENTRIES:
        return 0.0
    bracket, (mean, log_scale), squares = Bracket(mpo), whole(state.tensors, mpo, state.tensors), list[float]()
    energy = mean.real * math.exp(log_scale)

    def noting(operator: Callable[[Tensor], Tensor], sign: int) -> Callable[[Tensor], Tensor]:
        def note(t: Tensor) -> Tensor:
            squares.append(sign * norm(operator(t) - t * energy).item() ** 2)
            return t

        return note

    half_sweep(
        state.tensors, [bracket], Growth(state.bond_dim), noting(bracket.on_site, 1), noting(bracket.on_bond, -1)
    )
    return max(energy_variance(state, hamiltonian) - sum(squares) - ROUNDING * hamiltonian.bound**2, 0.0)


def log_overlap(one: Mps, two: Mps) -> float:
    """ln |<one|two>|, of the normalised states, which have one order."""
    alike = one.sector and two.sector and one.sector.totals.keys() == two.sector.totals.keys()
    bras, kets = (own.tensors if alike else list(map(without_charges, own.tensors)) for own in (one, two))
    value, log_scale = whole(bras, identity_mpo(one.site, len(bras), one.sector if alike else None, one.device), kets)
    return log_scale + float(np.log(abs(value))) if value else -np.inf


def mps_samples(state: Mps, count: int, random: np.random.Generator) -> np.ndarray:
    """A row of basis states for each sample, drawn site by site from their exact probabilities."""
    found, held = (
        np.zeros((count, len(state.order)), dtype=int),
        tensor(np.ones((count, 1)), (STACK, LEFT), state.device),
    )
    for site, t in zip(state.order, map(without_charges, state.tensors)):
        stop_if_asked()
        both = fuse(t, {LEFT: (LEFT,), PHYS: (PHYS, *[ANCILLA] * state.is_purified), RIGHT: (RIGHT,)})
        options = chain(held, both)
        drawn = draw(total(options * options.conj(), (STACK, PHYS)).numpy((STACK, PHYS)).real, random)
        held = normalise(chain(options, tensor(np.eye(both.size(PHYS))[drawn], (STACK, PHYS), state.device)))[0]
        held, found[:, site] = held.rename({RIGHT: LEFT}), drawn // (both.size(PHYS) // state.site.dim)
    return found
