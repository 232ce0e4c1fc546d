"""The network of <state|state>, site by site: what the exact and boundary environments contract."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tnsim.engine import (
    STACK,
    Legs,
    Tensor,
    blas_threads,
    chain,
    join,
    log_product,
    norm,
    normalise,
    reciprocal,
    resize,
    sqrt,
    take,
    tensor,
    truncated_svd,
)
from tnsim.model.lattices import Lattice
from tnsim.model.sites import ANCILLA, String
from tnsim.peps.packed import Packed, pack_kets, rescaled, unpack_tensors
from tnsim.peps.simple_update import NEW_BOND, BondChange, change_bonds
from tnsim.peps.state import PHYS, Peps

BALANCING_SWEEPS = 20
BALANCED = 0.7  # a sweep that leaves every tensor this much of its norm is not worth keeping

DOUBLE_ENTRIES = 2**12  # up to here, a site's ket and bra are cheaper as one tensor than one after the other

Pair = tuple[Tensor, Tensor]  # a ket and its bra, in which the leg of bond b is called ~b


@dataclass(frozen=True, eq=False)
class Kets:
    """The state is exp(log_scale) times the network of `tensors`, which have norm 1 and hold the weights."""

    lattice: Lattice
    tensors: tuple[Tensor, ...]
    dims: list[int]
    log_scale: float
    bras: tuple[Tensor, ...] | None = None  # of another state, for an overlap

    @functools.cached_property
    def pairs(self) -> list[Pair]:
        found = []
        for site, (ket, bra, bonds) in enumerate(zip(self.tensors, self.bras or self.tensors, self.lattice.incident)):
            own = {PHYS: ket_leg(site), ANCILLA: (ANCILLA, site)}
            found.append((ket.rename(own), bra.conj().rename(own | {bond: ~bond for bond in bonds})))
        return found

    @functools.cached_property
    def closed(self) -> list[tuple[Tensor, ...]]:
        """The `pairs`, with the small ones contracted."""
        return [
            (chain(*pair),) if math.prod([self.dims[bond] for bond in bonds]) ** 2 <= DOUBLE_ENTRIES else pair
            for pair, bonds in zip(self.pairs, self.lattice.incident)
        ]

    @functools.cached_property
    def single(self) -> Kets:
        kets, bras = (tuple(t.rounded(single=True) for t in own) for own in (self.tensors, self.bras or ()))
        return replace(self, tensors=kets, bras=bras or None)

    @property
    def constant_kets(self) -> Kets:
        return replace(self, tensors=tuple(t.constant() for t in self.tensors))

    def constant(self, array: Any, legs: Legs = ()) -> Tensor:
        """A tensor on the kets' device, in their precision."""
        return tensor(array, legs, self.tensors[0].device).rounded(self.tensors[0].is_single)

    def opened(self, site: int) -> Pair:
        return opened(self.pairs[site], site)

    def acted_on(self, string: String) -> dict[int, Pair]:
        """With an operator between the ket and the bra."""
        changed = {}
        for site, operator in string.items():
            ket, bra = self.pairs[site]
            acted = chain(self.constant(operator, (PHYS, ket_leg(site))), ket)
            changed[site] = (acted.rename({PHYS: ket_leg(site)}), bra)
        return changed


def ket_leg(site: int) -> tuple[str, int]:
    return "ket", site


def bra_leg(site: int) -> tuple[str, int]:
    return "bra", site


def opened(pair: Sequence[Tensor], site: int) -> Pair:
    """With the physical legs left apart."""
    return pair[0], pair[1].rename({ket_leg(site): bra_leg(site)})


@functools.lru_cache(maxsize=2**14)
def _turn(legs: Legs, bonds: tuple[int, ...]) -> tuple[tuple[int, ...], Legs]:
    last = [leg for bond in bonds for leg in (bond, ~bond) if leg in legs]
    order = (*sorted(set(legs).difference(last), key=str), *last)
    return tuple(map(legs.index, order)), order


def turned(tensors: Sequence[Tensor], bonds: tuple[int, ...]) -> tuple[Tensor, ...]:
    """A site's tensors with their axes in the order of `bonds`, so that sites in like positions can be stacked."""
    found = []
    for t in tensors:
        axes, legs = _turn(t.legs, bonds)
        found.append(Tensor(t.device.xp.permute_dims(t.data, axes), legs, t.device))
    return tuple(found)


def density_legs(place: list[int]) -> tuple[tuple[str, int], ...]:
    return (*map(ket_leg, place), *map(bra_leg, place))


def _balance(packed: Packed, colour: int) -> Packed:
    """Choose the basis on each bond that gives its two tensors the least norm. The state does not change."""

    def rule(root_a: Tensor, root_b: Tensor) -> BondChange:
        a, b = root_a.rename({"root": "a"}), root_b.rename({"root": "b"})
        kept = truncated_svd(chain(a, b), ("b",), NEW_BOND, 2**62)
        scale = reciprocal(sqrt(kept.s * tensor(kept.norm, (STACK,), a.device)))
        first, second = chain(kept.v.conj(), b) * scale, chain(kept.u.conj(), a) * scale
        return BondChange(first, second, kept.s.rename({NEW_BOND: colour}), 0.0, kept.discarded, kept.rank)

    return change_bonds(packed, colour, (colour,), rule, (), precise=True)[0]


def _lopsidedness(packed: Packed) -> float:
    """The distance between the Gram matrices of a bond's ends. It bounds what `_balance` takes of a squared norm."""
    gaps = []
    for colour, wires in enumerate(packed.wiring.colours):
        own = [packed.stacks[number] for number in packed.having(colour)]
        grams = join([chain(t, t.conj().rename({colour: ~colour})) for t in own])
        gap = norm(take(grams, wires.first) - take(grams, wires.second).conj())
        gaps.append(gap * (grams.size(colour) ** 0.5 / 2))
    return float(join(gaps).numpy().max()) if gaps else 0.0


def _balanced(packed: Packed) -> Packed:
    """Undo a lopsided choice of bases on the bonds, which would mislead a truncation. A fair one is left alone."""
    for _ in range(BALANCING_SWEEPS * (_lopsidedness(packed) * len(packed.weights) > 1 - BALANCED**2)):
        better = functools.reduce(_balance, range(len(packed.weights)), packed)
        if join([norm(t) for t in better.stacks]).numpy().min() > BALANCED:
            break
        packed = rescaled(better, norm)
    return packed


def kets_of(state: Peps) -> Kets:
    with blas_threads(1):
        packed = _balanced(rescaled(pack_kets(state), norm))
    return Kets(state.lattice, *unpack_tensors(packed), packed.log_scale)


def overlap_kets(one: Peps, two: Peps) -> Kets:
    """Their "squared norm" is the size of <one|two>."""
    bras, kets = kets_of(one), kets_of(two)
    dims = dict(enumerate(map(max, bras.dims, kets.dims)))
    padded = [tuple(resize(t, dims) for t in own.tensors) for own in (kets, bras)]
    return Kets(two.lattice, padded[0], list(dims.values()), (bras.log_scale + kets.log_scale) / 2, padded[1])


def bare_kets(state: Peps, weighted: bool = True) -> Kets:
    """The kets in the state's own gauge, in steps that a tape can follow. Weights of 1 can be skipped."""
    tensors, factors = [], []
    for t, bonds in zip(state.tensors, state.lattice.incident):
        for bond in bonds if weighted else ():
            t = t * sqrt(state.weights[bond])
        t, factor = normalise(t)
        tensors.append(t)
        factors.append(factor.data)
    return Kets(state.lattice, tuple(tensors), state.bond_dims, state.log_scale + log_product(state.device, factors))
