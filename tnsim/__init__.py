"""Quantum lattice models with tensor networks. docs/python.md describes every name here."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.1"

# Names load on first use, so that `tnsim --help` does not wait for NumPy.
_HOMES = {
    "engine": ("Tensor", "compile_network", "contract", "contract_scaled", "eigh", "qr", "svd", "tensor", "using"),
    "errors": ("InputError", "NumericalError", "StoppedError", "TnsimError", "TooLargeError"),
    "methods.differentiable": ("apply_gate", "expectation", "gate", "value_and_grad"),
    "methods.measurement": ("measure",),
    "methods.overlaps": ("fidelity",),
    "methods.stages": ("evolve",),
    "methods.states": ("peps_state", "start_state", "to_dense"),
    "model.hamiltonians": ("hamiltonian",),
    "model.lattices": ("lattice",),
    "runs.state_file": ("load_state", "save_state"),
    "studies.launch": ("run",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)

if TYPE_CHECKING:
    from tnsim.engine import Tensor, compile_network, contract, contract_scaled, eigh, qr, svd, tensor, using
    from tnsim.errors import InputError, NumericalError, StoppedError, TnsimError, TooLargeError
    from tnsim.methods.differentiable import apply_gate, expectation, gate, value_and_grad
    from tnsim.methods.measurement import measure
    from tnsim.methods.overlaps import fidelity
    from tnsim.methods.stages import evolve
    from tnsim.methods.states import peps_state, start_state, to_dense
    from tnsim.model.hamiltonians import hamiltonian
    from tnsim.model.lattices import lattice
    from tnsim.runs.state_file import load_state, save_state
    from tnsim.studies.launch import run


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"tnsim.{module}"), name)
    raise AttributeError(f"module 'tnsim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
