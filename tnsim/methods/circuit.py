"""The `circuit` stage. One step is one repeat of its gates."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from tnsim.dense.gates import apply_layer
from tnsim.dense.state import Dense, check_room
from tnsim.dense.stepper import DenseStepper
from tnsim.errors import InputError
from tnsim.inputs.spec import Count, Index, ListOf
from tnsim.methods.evolution import MAX_STEPS
from tnsim.methods.stage import Clock, Position, Setting, Stage, StageSpec, SteppedStage
from tnsim.methods.states import State
from tnsim.model.gates import GateSpec, build_layers
from tnsim.model.hamiltonians import Hamiltonian
from tnsim.model.qasm import read_qasm
from tnsim.mps.stepper import Chain, MpsStepper
from tnsim.peps.circuits import apply_rounds, schedule
from tnsim.peps.stepper import PackedStepper

DOUBTFUL_FIDELITY = 0.999


class CircuitSpec(StageSpec):
    gates: ListOf[GateSpec] = []
    qasm: Path | None = None
    repeat: Index = 1
    bond_dim: Count | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.gates) == bool(self.qasm) or self.model or self.repeat > MAX_STEPS:
            raise InputError(f"a circuit takes `gates` or a `qasm` file, at most {MAX_STEPS:,} repeats, and no `model`")
        return self

    def inlined(self, folder: Path) -> CircuitSpec:
        if self.qasm is None:
            return self
        return CircuitSpec.parse(dict(self) | {"qasm": None, "gates": read_qasm(folder / self.qasm.expanduser())})

    def build(self, hamiltonian: Hamiltonian, setting: Setting) -> Stage:
        return Circuit(self.inlined(Path()), hamiltonian, setting)


class Circuit(SteppedStage):
    unitary = True

    def __init__(self, spec: CircuitSpec, hamiltonian: Hamiltonian, setting: Setting) -> None:
        hamiltonian.lattice.require_finite("a circuit")
        if hamiltonian.site.name != "spin-1/2":
            raise InputError("a circuit acts on spin-1/2 sites. Remove model.site")
        self.spec, self.layers = spec, build_layers(spec.gates, hamiltonian.lattice, hamiltonian.parameters)
        if setting.sector:
            for layer in self.layers:
                setting.sector.check_matrix(layer.gate.matrix)
        if setting.kind == "dense":
            check_room(hamiltonian.lattice, hamiltonian.site, is_complex=True)
            self.stepper = DenseStepper(hamiltonian, setting.sector)
        elif setting.kind == "mps":
            self.stepper = MpsStepper(hamiltonian, setting.sector)
        else:
            self.stepper = PackedStepper(hamiltonian.lattice, hamiltonian.site)
            self.rounds = schedule(hamiltonian.lattice, self.layers)

    def begin(self, state: State) -> Position:
        work, notes = self.stepper.begin(state, settle=bool(self.spec.bond_dim)), {"largest": 0.0, "log_fidelity": 0.0}
        return Position(
            work,
            Clock(bond_dim=self.stepper.bond_dim(work), stopped_by=None if self.spec.repeat else "repeat", notes=notes),
        )

    def advance(self, position: Position) -> Position:
        work, notes, step = position.work, position.clock.notes, position.clock.step + 1
        if isinstance(work, Dense):
            vector, discarded = work.vector, np.zeros(0)
            for layer in self.layers:
                vector = apply_layer(vector, layer.gate, layer.places, layer.angle)
            work = self.stepper.begin(replace(work, vector=vector))
        elif isinstance(work, Chain):
            work, discarded = self.stepper.circuit(work, self.layers, self.spec.bond_dim or 2**52)
        else:
            work, discarded = apply_rounds(work, self.rounds, self.spec.bond_dim or 2**62)
        largest = float(discarded.max(initial=0))
        notes = {
            "largest": max(notes["largest"], largest),
            "log_fidelity": notes["log_fidelity"] + float(np.log1p(-discarded).sum()),
        }
        stopped_by = "repeat" if step == self.spec.repeat else None
        return Position(work, Clock(step, 0.0, self.stepper.bond_dim(work), largest, None, stopped_by, notes))

    def fraction(self, clock: Clock) -> float:
        return clock.step / self.spec.repeat

    def report(self, clock: Clock) -> dict[str, Any]:
        fidelity = math.exp(clock.notes["log_fidelity"])
        doubt = f"truncation at bond_dim {self.spec.bond_dim} leaves a fidelity of about {fidelity:.3g}. Raise bond_dim"
        return {
            "discarded_weight": clock.notes["largest"],
            "fidelity": fidelity,
            "warnings": [doubt] * (fidelity < DOUBTFUL_FIDELITY),
        }
