"""A Hamiltonian as a matrix product operator, with as few channels as its terms allow.

At each cut, the terms that cross it are a matrix from the channels to the *endings*: the operators that they still
have to apply. One SVD at each site, for each charge, turns that matrix into the next channels.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tnsim.engine import Device, Tensor, charged, stop_if_asked
from tnsim.model.charges import Sector
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.ordering import Order
from tnsim.model.readings import real_factors
from tnsim.model.sites import PHYS, Site
from tnsim.model.terms import real_if_possible

OP, NEXT_OP, NEW = "op", "next op", "new phys"
WAITING, DONE = 0, 1  # the channels in which no term has begun, and in which one has ended
CUTOFF = 1e-14


@dataclass(frozen=True, eq=False)
class Mpo:
    """Its tensors have the legs NEW, NEXT_OP, OP and PHYS. `ends` are the channels that its two ends are in."""

    tensors: tuple[Tensor, ...]
    ends: tuple[int, int] = (WAITING, DONE)

    @property
    def channels(self) -> int:
        return max(t.size(OP) for t in self.tensors)

    @functools.cached_property
    def mirrored(self) -> Mpo:
        tensors = [t.rename({OP: NEXT_OP, NEXT_OP: OP}).arranged((NEW, NEXT_OP, OP, PHYS), 2) for t in self.tensors]
        other = Mpo(tuple(tensors[::-1]), (self.ends[1], self.ends[0]))
        vars(other)["mirrored"] = self
        return other


def operator_tensor(
    array: np.ndarray, sector: Sector | None, before: np.ndarray, after: np.ndarray, device: Device
) -> Tensor:
    """From an array with the axes OP, NEW, PHYS and NEXT_OP, and the charges that its channels have added."""
    charges = (before, sector.local, -sector.local, -after) if sector else [None]
    return charged(real_if_possible(array), (OP, NEW, PHYS, NEXT_OP), charges, device).arranged(
        (NEW, NEXT_OP, OP, PHYS), 2
    )


def identity_mpo(site: Site, sites: int, sector: Sector | None, device: Device) -> Mpo:
    zero = np.zeros(1, np.int64)
    return Mpo((operator_tensor(np.eye(site.dim)[None, ..., None], sector, zero, zero, device),) * sites, (0, 0))


@dataclass(frozen=True, eq=False)
class _Ending:
    place: int
    operator: np.ndarray
    rest: _Ending | None
    odd: bool  # the sites before it take their parity


def _beginnings(hamiltonian: Hamiltonian, order: Order) -> dict[int, dict[_Ending, complex]]:
    """By their first place: the terms, with their coefficients in units of the Hamiltonian's scale."""
    site, position = hamiltonian.site, np.argsort(order).tolist()
    known: dict[tuple[int, bytes, _Ending | None], _Ending] = {}
    found: dict[int, dict[_Ending, complex]] = defaultdict(lambda: defaultdict(complex))
    for string, coefficient in hamiltonian.products():
        factors, rest = site.along(string, position), None
        for place, operator in list(zip(factors, real_factors(list(factors.values()))))[::-1]:
            odd = site.is_odd(operator) != bool(rest and rest.odd)
            rest = known.setdefault((place, operator.tobytes(), rest), _Ending(place, operator, rest, odd))
        assert rest is not None
        found[rest.place][rest] += coefficient / hamiltonian.scale
    return found


@functools.lru_cache(maxsize=4)
def build_mpo(hamiltonian: Hamiltonian, order: Order, sector: Sector | None, device: Device) -> Mpo:
    site, d, beginnings = hamiltonian.site, hamiltonian.site.dim, _beginnings(hamiltonian, order)
    changes = np.subtract.outer(sector.local, sector.local) if sector else np.zeros((d, d), np.int64)
    crossing: dict[_Ending, np.ndarray] = {}  # each one's coefficient in each channel
    charges, tensors = np.zeros(2, np.int64), []
    for place in range(len(order)):
        stop_if_asked()
        waiting = np.eye(len(charges))[WAITING]
        columns: dict[_Ending | None, np.ndarray] = {None: np.zeros((len(charges), d, d))}
        for ending, shares in [*crossing.items(), *[(own, c * waiting) for own, c in beginnings[place].items()]]:
            passing = np.diag(site.parity) if ending.odd and site.parity is not None else site.operators["I"]
            operator, rest = (ending.operator, ending.rest) if ending.place == place else (passing, ending)
            columns[rest] = columns.get(rest, 0) + np.multiply.outer(shares, operator)
        fixed = np.zeros((len(charges), d, d, 2), dtype=complex)
        fixed[..., DONE] = columns.pop(None) * hamiltonian.scale
        fixed[WAITING, ..., WAITING] = fixed[DONE, ..., DONE] = np.eye(d)

        matrix = real_if_possible(np.reshape(list(columns.values()), (len(columns), len(charges) * d * d)).T)
        rows, used = np.add.outer(charges, changes).ravel(), matrix.any(axis=1)
        parts, rests, charges_after = [fixed.reshape(-1, 2)], [np.zeros((2, len(columns)))], [0, 0]
        for charge in np.unique(rows[used]).tolist():
            own = used & (rows == charge)
            _, s, v = np.linalg.svd(matrix[own], full_matrices=False)
            rests.append(v[s > CUTOFF * np.linalg.norm(matrix)])
            parts.append((matrix * own[:, None]) @ rests[-1].conj().T)
            charges_after += [charge] * len(rests[-1])
        array = np.hstack(parts).reshape(len(charges), d, d, -1)
        tensors.append(operator_tensor(array, sector, charges, charges := np.array(charges_after, np.int64), device))
        crossing = {ending: shares for ending, shares in zip(columns, np.vstack(rests).T) if ending}
    return Mpo(tuple(tensors))
