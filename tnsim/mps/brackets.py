"""The network <bra| MPO |ket>, contracted from the ends of the chain toward one site.

  +--- ket ---+
  |     |     |
behind--W--ahead        An environment has the legs LEFT, OP and BRA, whichever end it comes from.
  |     |     |
  +--- bra ---+
"""

import math
from collections.abc import Sequence

import numpy as np

from tnsim.engine import Tensor, chain, charged, resources, stop_if_asked
from tnsim.model.sites import ANCILLA, PHYS
from tnsim.mps.operator import NEW, NEXT_OP, OP, Mpo
from tnsim.mps.state import LEFT, RIGHT, mirrored

BRA, NEXT_BRA = "bra", "next bra"
STORED_SHARE = 0.4  # of the memory budget; past it, most environments are computed again when they are needed


def edge(ket: Tensor, operators: Sequence[Tensor], bra: Tensor, channel: int) -> Tensor:
    """The environment before these first tensors. With several operators, their legs are OP, (OP, 1), and so on."""
    array = np.zeros((1, *[w.size(OP) for w in operators], 1))
    array[(0, *[channel] * len(operators), 0)] = 1
    charges = [own if own is None else -own for own in (ket.charges(LEFT), *[w.charges(OP) for w in operators])]
    legs = (LEFT, OP, *[(OP, n) for n in range(1, len(operators))], BRA)
    return charged(array, legs, (*charges, bra.charges(LEFT)), ket.device)


def as_bra(t: Tensor) -> Tensor:
    return t.conj().rename({LEFT: BRA, PHYS: NEW, RIGHT: NEXT_BRA})


def moved_on(t: Tensor) -> Tensor:
    return t.rename({RIGHT: LEFT, NEXT_OP: OP, NEXT_BRA: BRA}).arranged((BRA, OP, LEFT), 2)


def absorbed(env: Tensor, ket: Tensor, operator: Tensor, bra: Tensor) -> Tensor:
    stop_if_asked()
    return moved_on(chain(env, ket, operator, as_bra(bra)))


def whole(bras: Sequence[Tensor], mpo: Mpo, kets: Sequence[Tensor]) -> tuple[complex, float]:
    """The bracket's value, as a mantissa and a log scale."""
    env, log_scale = edge(kets[0], mpo.tensors[:1], bras[0], mpo.ends[0]), 0.0
    for ket, operator, bra in zip(kets, mpo.tensors, bras):
        env = absorbed(env, ket, operator, bra)
        size = float(np.linalg.norm(env.device.to_host(env.entries(env)))) or 1.0
        env, log_scale = env / size, log_scale + math.log(size)
    return env.numpy((OP, LEFT, BRA))[mpo.ends[1], 0, 0].item(), log_scale


class Bracket:
    """The environments of a chain that is being swept, which is the bra and, unless `kets` are given, the ket too.

    They follow from the tensors alone, so a checkpoint holds none of them.
    """

    def __init__(self, mpo: Mpo, kets: Sequence[Tensor] | None = None) -> None:
        self.mpo, self.kets = mpo, kets
        self._ahead: dict[int, Tensor] = {}  # by the number of sites that each holds
        self._behind: dict[int, Tensor] = {}

    def _from_far_end(self, tensors: Sequence[Tensor], count: int) -> Tensor:
        if count not in self._ahead:
            bras, mpo = mirrored(tensors), self.mpo.mirrored
            kets = mirrored(self.kets) if self.kets else bras
            start = max((own for own in self._ahead if own < count), default=0)
            env = self._ahead[start] = self._ahead.get(start) or moved_on(
                edge(kets[0], mpo.tensors[:1], bras[0], mpo.ends[0])
            )
            for done in range(start, count):
                env = absorbed(env, kets[done], mpo.tensors[done], bras[done])
                self._store(self._ahead, done + 1, env, count - done <= math.isqrt(len(tensors)))
        return self._ahead[count].rename({LEFT: RIGHT, OP: NEXT_OP, BRA: NEXT_BRA})

    def _store(self, side: dict[int, Tensor], count: int, env: Tensor, soon: bool) -> None:
        held = env.nbytes * (len(self._ahead) + len(self._behind))
        if soon or count % math.isqrt(len(self.mpo.tensors)) == 0 or held < STORED_SHARE * resources().memory:
            side[count] = env

    def visit(self, tensors: Sequence[Tensor], place: int) -> None:
        """Make `behind`, `operator` and `ahead` those of this place, which is the first or follows the last one's."""
        self.place, self.operator = place, self.mpo.tensors[place]
        if place == 0:
            self.behind = moved_on(edge((self.kets or tensors)[0], [self.operator], tensors[0], self.mpo.ends[0]))
        count = len(tensors) - 1 - place
        self.ahead = self._from_far_end(tensors, count).arranged((NEXT_OP, RIGHT, NEXT_BRA), 2)
        del self._ahead[count]

    def beyond(self, tensors: Sequence[Tensor]) -> Tensor:
        """What the terms make of the next site that its tensor does not hold. It has the legs NEXT_OP and RIGHT."""
        t, far = tensors[self.place + 1], self._from_far_end(tensors, len(tensors) - 2 - self.place)
        acted = chain(far, t, self.mpo.tensors[self.place + 1]).rename(
            {OP: NEXT_OP, LEFT: RIGHT, NEW: "far", ANCILLA: "other"}
        )
        held = t.rename({LEFT: NEXT_BRA, PHYS: "far", ANCILLA: "other", RIGHT: "end"})
        return acted.rename({NEXT_BRA: "end"}) - chain(self.ahead, held)

    def on_site(self, ket: Tensor) -> Tensor:
        return chain(self.behind, ket, self.operator, self.ahead).rename({BRA: LEFT, NEW: PHYS, NEXT_BRA: RIGHT})

    def in_single(self) -> Bracket:
        """One that serves `on_site` at this place in single precision."""
        own = Bracket(self.mpo)
        own.behind, own.operator, own.ahead = (t.rounded(single=True) for t in (self.behind, self.operator, self.ahead))
        return own

    def on_bond(self, matrix: Tensor) -> Tensor:
        """After `leave`, on a matrix from LEFT to RIGHT."""
        return chain(self.behind, matrix, self.ahead.rename({NEXT_OP: OP})).rename({BRA: LEFT, NEXT_BRA: RIGHT})

    def leave(self, u: Tensor) -> None:
        """Move past this place, which keeps the isometry `u`."""
        self.behind = absorbed(self.behind, self.kets[self.place] if self.kets else u, self.operator, u)
        self._store(self._behind, self.place + 1, self.behind, False)

    def turn(self) -> None:
        self.mpo, self.kets = self.mpo.mirrored, self.kets and mirrored(self.kets)
        self._ahead, self._behind = self._behind, {}
