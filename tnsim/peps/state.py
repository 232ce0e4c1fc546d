"""A PEPS is a graph of tensors: one on each site, with a leg for each of its bonds, and weights on the bonds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tnsim.engine import Device, Tensor, resources, to_device, to_host
from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.values import show_bytes
from tnsim.model.lattices import Lattice
from tnsim.model.sites import ANCILLA, PHYS, Gibbs, Site
from tnsim.model.starts import unit_vectors


@dataclass(frozen=True, eq=False, repr=False)
class Peps:
    """exp(log_scale) times the network of `tensors`, with the diagonal matrix of its `weights` on each bond.

    A bond's leg is the bond's number.
    """

    kind: ClassVar[str] = "peps"
    sector: ClassVar[None] = None

    lattice: Lattice
    site: Site
    tensors: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]  # none is negative
    log_scale: float = 0.0
    gibbs: Gibbs | None = None

    def __repr__(self) -> str:
        return f"<PEPS of bond size {self.bond_dim} on a {self.lattice}>"

    @property
    def device(self) -> Device:
        return self.tensors[0].device

    @property
    def is_purified(self) -> bool:
        return ANCILLA in self.tensors[0].legs

    @property
    def bond_dims(self) -> list[int]:
        return [weights.data.shape[0] for weights in self.weights]

    @cached_property
    def bond_dim(self) -> int:
        return max(self.bond_dims, default=1)

    def arrays(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """On the host: the tensors, with the physical axis, the bonds in order and any ancilla, and the weights."""
        tensors = to_host(
            [
                (t, (PHYS, *bonds, *[ANCILLA] * self.is_purified))
                for t, bonds in zip(self.tensors, self.lattice.incident)
            ]
        )
        return tensors, to_host([(weights, weights.legs) for weights in self.weights])


def peps_from_arrays(
    lattice: Lattice,
    site: Site,
    tensors: Sequence[np.ndarray],
    weights: Sequence[np.ndarray | None] | None = None,
    log_scale: float = 0.0,
    purified: bool = False,
) -> Peps:
    """Undo `Peps.arrays`, and check that the arrays fit together."""
    tensors = [np.asarray(array) for array in tensors]
    if len(tensors) != lattice.sites:
        raise InputError(f"there are {len(tensors)} tensors for {lattice.sites} sites. Give one for each site")
    for number, (array, bonds) in enumerate(zip(tensors, lattice.incident)):
        if array.ndim != 1 + len(bonds) + purified or {array.shape[0], array.shape[-purified]} != {site.dim}:
            raise InputError(
                f"the tensor of site {number} has shape {array.shape}, but a {site.name} site with {len(bonds)} bonds "
                f"needs an axis of size {site.dim} and then one for each bond. Check the lattice and model.site"
            )
        if not np.isfinite(array).all() or not array.any():
            raise InputError(f"the tensor of site {number} is zero or holds a number that is not finite. Replace it")
    positive = []
    for bond, (a, b) in enumerate(lattice.pairs):
        axis = 1 + lattice.incident[a].index(bond)
        size, other = tensors[a].shape[axis], tensors[b].shape[1 + lattice.incident[b].index(bond)]
        values = weights[bond] if weights else None
        values = np.ones(size) if values is None else np.asarray(values)
        if size != other or values.shape != (size,):
            raise InputError(
                f"the bond from site {a} to site {b} is mismatched: it has size {size} at one end and {other} at the "
                f"other, and {values.size} weights. Make them equal"
            )
        if not np.isfinite(values).all() or not values.any():
            raise InputError(f"the weights of the bond from site {a} to site {b} are zero or not finite. Replace them")
        positive.append(np.abs(values))
        if (positive[-1] != values).any():  # signs and phases move into the tensor
            tensors[a] = np.moveaxis(np.moveaxis(tensors[a], axis, -1) * np.sign(values), -1, axis)
    return Peps(
        lattice,
        site,
        tuple(
            to_device(
                [(array, (PHYS, *bonds, *[ANCILLA] * purified)) for array, bonds in zip(tensors, lattice.incident)]
            )
        ),
        tuple(to_device([(values, (bond,)) for bond, values in enumerate(positive)])),
        log_scale,
    )


def product_peps(lattice: Lattice, site: Site, vectors: np.ndarray) -> Peps:
    """`vectors` may have an ancilla axis last."""
    units, log_norm = unit_vectors(vectors.reshape(len(vectors), -1))
    tensors = [
        own.reshape(site.dim, *[1] * len(bonds), *vectors.shape[2:]) for own, bonds in zip(units, lattice.incident)
    ]
    return peps_from_arrays(lattice, site, tensors, log_scale=log_norm, purified=vectors.ndim == 3)


def reachable_dims(lattice: Lattice, d: int, cap: int) -> list[int]:
    """A bond cannot outgrow the other legs of either of its sites."""
    dims = [min(cap, 2**20)] * len(lattice.bonds)
    for _ in range(min(cap, 2**20).bit_length()):
        sizes = [d * math.prod([dims[bond] for bond in bonds]) for bonds in lattice.incident]
        dims = [min(dim, sizes[a] // dim, sizes[b] // dim) for dim, (a, b) in zip(dims, lattice.pairs)]
    return dims


def tensor_bytes(lattice: Lattice, site: Site, bond_dim: int) -> float:
    """The size of all the real tensors, if every bond had this size."""
    degrees = np.array([len(bonds) for bonds in lattice.incident])
    return float(8 * site.dim * (float(min(bond_dim, 10**9)) ** degrees).sum())


def random_peps(lattice: Lattice, site: Site, bond_dim: int, seed: int) -> Peps:
    """Real entries from a normal distribution, drawn on the host so that every device gets the same state."""
    needed = 3 * tensor_bytes(lattice, site, bond_dim)
    if needed > resources().memory:
        raise TooLargeError(
            f"a random state of bond_dim {bond_dim} needs {show_bytes(needed)}, over the budget of "
            f"{show_bytes(resources().memory)}. Lower bond_dim, or raise run.memory"
        )
    random = np.random.default_rng([seed, 0])
    tensors = [random.normal(size=(site.dim, *[bond_dim] * len(bonds))) for bonds in lattice.incident]
    return peps_from_arrays(lattice, site, tensors)
