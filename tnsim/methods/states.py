"""The kinds of state, and how each one starts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainValidator, model_validator

from tnsim.dense.state import Dense, check_room, dense_from_array, dense_from_tensor, product_dense
from tnsim.errors import InputError
from tnsim.inputs.spec import AsJson, Count, Spec, as_list, named
from tnsim.inputs.values import number, plain_name, shown
from tnsim.model.hamiltonians import Hamiltonian, about
from tnsim.model.lattices import Lattice
from tnsim.model.sites import Site, find_site, site_name
from tnsim.model.starts import automatic_start, product_vectors
from tnsim.peps.exact import state_vector
from tnsim.peps.kets import kets_of
from tnsim.peps.state import Peps, peps_from_arrays, product_peps, random_peps

State = Peps | Dense


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.strip()[:1].isalpha()


def _start(value: Any) -> Any:
    if isinstance(value, Mapping):
        if list(value) != ["file"] or not isinstance(value["file"], str | Path) or not value["file"]:
            raise InputError(f"a stored start is written {{file: state.h5}}; got {shown(value)}")
        return {"file": str(value["file"])}
    items = as_list(value)
    if len(items) == 1 and _is_name(items[0]):
        if items[0].lower().endswith((".h5", ".hdf5")):
            raise InputError(f"a stored start is written {{file: {items[0]}}}")
        return plain_name(items[0])
    if not items:
        raise InputError("it is empty. Name a start, such as neel, or remove the key")
    if not any(_is_name(item) or isinstance(item, list | tuple | np.ndarray) for item in items):
        items = [items]  # a bare vector
    return [plain_name(item) if _is_name(item) else [number(part) for part in as_list(item)] for item in items]


class StateSpec(Spec):
    kind: Annotated[str, named("peps", "dense")] = "peps"
    start: Annotated[Any, PlainValidator(_start), AsJson] | None = None
    bond_dim: Count | None = None

    @model_validator(mode="after")
    def _bond_dim_is_for_random(self) -> Self:
        if self.bond_dim is not None and self.start != "random":
            raise InputError("bond_dim here sizes `start: random` alone. To cap the bonds, put bond_dim in a stage")
        if self.bond_dim is None and self.start == "random" and self.kind != "dense":
            raise InputError("a random start needs a bond_dim. Add one, such as `bond_dim: 2`")
        return self

    @property
    def file(self) -> Path | None:
        return Path(self.start["file"]) if isinstance(self.start, dict) else None


def to_dense(state: State) -> Dense:
    """The state vector of a small state."""
    if isinstance(state, Dense):
        return state
    state.lattice.require_finite("a state vector")
    check_room(state.lattice, state.site, any(t.is_complex for t in state.tensors))
    return dense_from_tensor(state.lattice, state.site, *state_vector(kets_of(state)))


def as_kind(state: State, kind: str) -> State:
    if kind not in ("dense", state.kind):
        raise InputError(f"it holds a {state.kind} state, which cannot start a {kind}. Set state.kind to {state.kind}")
    return to_dense(state) if kind == "dense" else state


def build_state(
    spec: StateSpec, lattice: Lattice, site: Site, hamiltonian: Hamiltonian | None, seed: int
) -> tuple[State, Any]:
    """Any start but a stored one, and what it was."""
    with about("state.start"):
        if spec.kind == "dense":
            lattice.require_finite("state.kind dense")
            check_room(lattice, site, is_complex=False)
        if spec.start == "random":
            if spec.bond_dim is None:
                amplitudes = np.random.default_rng([seed, 0]).normal(size=site.dim**lattice.sites)
                return dense_from_array(lattice, site, amplitudes), "random"
            return as_kind(random_peps(lattice, site, spec.bond_dim, seed), spec.kind), "random"
        if spec.start is not None and not spec.file:
            vectors, description = product_vectors(lattice, site, spec.start), spec.plain()["start"]
        elif hamiltonian is not None and not spec.file:
            vectors, description = automatic_start(hamiltonian, seed)
        else:
            raise InputError("name a start, or pass a Hamiltonian in place of the lattice. load_state reads a file")
        return (product_dense if spec.kind == "dense" else product_peps)(lattice, site, vectors), description


def start_state(
    on: Lattice | Hamiltonian,
    start: Any = None,
    *,
    kind: str = "peps",
    bond_dim: int | None = None,
    site: str = "spin-1/2",
    seed: int = 0,
) -> State:
    """A state from the keys of a configuration's `state` section. A Hamiltonian brings its lattice and its site."""
    spec = StateSpec.parse({"kind": kind, "start": start, "bond_dim": bond_dim}, "state")
    if isinstance(on, Hamiltonian):
        return build_state(spec, on.lattice, on.site, on, seed)[0]
    return build_state(spec, on, find_site(site_name(site)), None, seed)[0]


def peps_state(
    lattice: Lattice,
    tensors: Sequence[np.ndarray],
    weights: Sequence[np.ndarray] | None = None,
    log_scale: float = 0.0,
    site: str = "spin-1/2",
) -> Peps:
    """A PEPS from arrays: for each site, the physical axis and then one for each bond in `lattice.incident[site]`."""
    with about("tensors"):
        return peps_from_arrays(lattice, find_site(site_name(site)), tensors, weights, log_scale)


def check_match(state: State, hamiltonian: Hamiltonian) -> None:
    if not state.lattice.same_bonds(hamiltonian.lattice) or state.site is not hamiltonian.site:
        raise InputError(
            f"the state has {state.site.name} sites on a {state.lattice}, but the Hamiltonian has "
            f"{hamiltonian.site.name} sites on a {hamiltonian.lattice}. Build both on one lattice."
        )
