"""Time steps on a PEPS: the layers of a Trotter step, each a stacked simple update."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tnsim.engine import STACK, Device, Tensor, blas_threads, chain, norm, resources, stop_if_asked, tensor
from tnsim.errors import TooLargeError
from tnsim.inputs.values import show_bytes
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.trotter import local_terms, trotter_layers
from tnsim.peps.packed import Colour, Packed, absorbed, find_wiring, pack, rescaled, unpack_centred
from tnsim.peps.simple_update import GATE_LEGS, apply_gates
from tnsim.peps.state import PHYS, Peps

MAX_EXPONENT = 4.0  # dt times a bond's range of energies; far beyond it, rounding noise outgrows the state
SETTLING_SWEEPS, SETTLED = 30, 1e-4
WORKING_COPIES = 4  # of the tensors, alive during a layer


def spectra(packed: Packed, width: int) -> np.ndarray:
    """The weights of all bonds, each padded to `width`."""
    rows = np.zeros((len(packed.wiring.lattice.bonds), width))
    for colour, (weights, wires) in enumerate(zip(packed.weights, packed.wiring.colours)):
        rows[wires.bonds, : weights.size(colour)] = weights.numpy((STACK, colour))
    return rows


def _widest(*states: Packed) -> int:
    return max((w.size(colour) for packed in states for colour, w in enumerate(packed.weights)), default=1)


def weight_change(before: Packed, after: Packed) -> float:
    """The distance between old and new weights, as a root mean square over the bonds."""
    difference = spectra(after, _widest(before, after)) - spectra(before, _widest(before, after))
    return float(np.sqrt(np.square(difference).sum() / max(len(difference), 1)))


def _check_room(packed: Packed, colour: int, cap: int) -> None:
    """Refuse a layer whose result may not fit. The run's last checkpoint stays good."""
    size = packed.weights[colour].size(colour)
    growth = max(1, min(cap / size, packed.site.dim**2))
    needed = WORKING_COPIES * growth * sum(t.nbytes for t in packed.stacks)
    if needed > resources().memory:
        raise TooLargeError(
            f"bonds of size {size} on the way to bond_dim {cap} need {show_bytes(needed)}, over the budget of "
            f"{show_bytes(resources().memory)}. Lower bond_dim, or raise run.memory."
        )


class PepsStepper:
    """Works on `Packed` states in which each tensor holds all of its bonds' weights."""

    def __init__(self, hamiltonian: Hamiltonian, order: int) -> None:
        self.hamiltonian = hamiltonian
        self._on_bonds, self._on_sites = local_terms(hamiltonian)
        self._layers = trotter_layers(order, int(hamiltonian.lattice.colours.max(initial=-1)) + 1)
        self._gates = functools.lru_cache(maxsize=len(self._layers) + 1)(self._make_gates)
        self.longest_step = MAX_EXPONENT / max(self._on_bonds.spread, 1e-300)

    def _make_gates(self, wires: Colour, factor: complex, device: Device) -> tuple[Tensor, float]:
        matrices, log_factor = self._on_bonds.gates(wires.bonds, factor)
        return tensor(matrices.reshape(-1, *[self.hamiltonian.site.dim] * 4), GATE_LEGS, device), log_factor

    def begin(self, state: Peps) -> Packed:
        """Pack the state. Gates that do nothing then let the weights settle, for they may mean nothing yet."""
        packed = rescaled(absorbed(pack(state), lambda weights: weights), norm)
        with blas_threads(1):
            for _ in range(SETTLING_SWEEPS if state.bond_dim > 1 else 0):
                before = packed
                for colour, wires in enumerate(packed.wiring.colours):
                    stop_if_asked()
                    packed, _ = apply_gates(packed, colour, self._gates(wires, 0.0, packed.device)[0], 2**62)
                if weight_change(before, packed) < SETTLED:
                    break
        return packed

    def step(self, packed: Packed, factor: complex, cap: int) -> tuple[Packed, np.ndarray]:
        """Apply exp(factor * H). Returns the state, and the discarded weight of every gate."""
        losses = [np.zeros(0)]
        with blas_threads(1):
            for colour, fraction in self._layers:
                stop_if_asked()
                _check_room(packed, colour, cap)
                gates, log_factor = self._gates(packed.wiring.colours[colour], fraction * factor, packed.device)
                packed, discarded = apply_gates(packed, colour, gates, cap)
                packed = replace(packed, log_scale=packed.log_scale + log_factor)
                losses.append(discarded)
        return self._step_lone_sites(packed, factor), np.concatenate(losses)

    def _step_lone_sites(self, packed: Packed, factor: complex) -> Packed:
        if all(len(t.legs) > 2 for t in packed.stacks):
            return packed
        stacks, log_scale = list(packed.stacks), packed.log_scale
        pieces = int(abs(factor.real) * self._on_sites.spread / 100) + 1  # so that no amplitude underflows at once
        for number, sites in enumerate(packed.sites()):
            if len(stacks[number].legs) == 2:
                matrices, log_factor = self._on_sites.gates(sites, factor / pieces)
                lone = replace(packed, stacks=(stacks[number],), log_scale=pieces * log_factor)
                gate = tensor(matrices, (STACK, "new", PHYS), packed.device)
                for _ in range(pieces):
                    lone = rescaled(replace(lone, stacks=(chain(gate, lone.stacks[0]).rename({"new": PHYS}),)), norm)
                stacks[number], log_scale = lone.stacks[0], log_scale + lone.log_scale
        return replace(packed, stacks=tuple(stacks), log_scale=log_scale)

    change = staticmethod(weight_change)
    bond_dim = staticmethod(_widest)
    finish = staticmethod(unpack_centred)

    def save(self, packed: Packed) -> dict[str, np.ndarray]:
        """The stacks exactly as they are: their cuts and their axis order affect the last digits of later steps."""
        tensors = (*packed.stacks, *packed.weights)
        layout = {"legs": [t.legs for t in tensors], "stacks": len(packed.stacks), "log_scale": packed.log_scale}
        arrays = {str(number): t.numpy() for number, t in enumerate(tensors)}
        return arrays | {"layout": np.frombuffer(json.dumps(layout).encode(), dtype=np.uint8)}

    def load(self, arrays: Mapping[str, np.ndarray]) -> Packed:
        layout = json.loads(arrays["layout"].tobytes())
        tensors = tuple(tensor(arrays[str(number)], legs) for number, legs in enumerate(layout["legs"]))
        wiring, count = find_wiring(self.hamiltonian.lattice, resources().device, False), layout["stacks"]
        return Packed(wiring, self.hamiltonian.site, tensors[:count], tensors[count:], layout["log_scale"])
