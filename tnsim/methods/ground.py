"""The `ground_state` stage."""

import time
from typing import Any

from tnsim.dense.stepper import DenseStepper, check_krylov_room
from tnsim.errors import InputError
from tnsim.inputs.spec import Count, Positive
from tnsim.methods.stage import Clock, Position, Stage, StageSpec, SteppedStage
from tnsim.methods.states import State
from tnsim.methods.variational import Variational
from tnsim.model.hamiltonians import Hamiltonian

RESIDUAL = 1e-10  # the norm of (H - E) on the state, in units of Hamiltonian.scale
MAX_STEPS = 200


class GroundSpec(StageSpec):
    bond_dim: Count | None = None
    max_seconds: Positive | None = None

    def build(self, hamiltonian: Hamiltonian, kind: str, seed: int) -> Stage:
        if kind == "dense":
            return Lanczos(self, hamiltonian, seed)
        if self.bond_dim is None:
            raise InputError("bond_dim is missing. Add a cap on the bonds, such as `bond_dim: 4`")
        return Variational(hamiltonian, self.bond_dim, self.max_seconds, seed)


class Lanczos(SteppedStage):
    def __init__(self, spec: GroundSpec, hamiltonian: Hamiltonian, seed: int) -> None:
        check_krylov_room(hamiltonian, not hamiltonian.is_real)
        self.spec, self.seed, self.tolerance = spec, seed, RESIDUAL * hamiltonian.scale
        self.stepper = DenseStepper(hamiltonian)

    def begin(self, state: State) -> Position:
        return Position(self.stepper.shaken(state, self.seed), Clock(notes={"seconds": 0.0}))

    def advance(self, position: Position) -> Position:
        began, step = time.perf_counter(), position.clock.step + 1
        work, residual = self.stepper.descend(position.work, self.tolerance)
        seconds = position.clock.notes["seconds"] + time.perf_counter() - began if self.spec.max_seconds else 0.0
        ends = {
            "converged": residual <= self.tolerance,
            "max_seconds": seconds > (self.spec.max_seconds or 0),
            "max_steps": step == MAX_STEPS,
        }
        stopped_by = next((name for name, met in ends.items() if met), None)
        return Position(work, Clock(step, stopped_by=stopped_by, notes={"seconds": seconds, "residual": residual}))

    def fraction(self, clock: Clock) -> None:
        return None

    def report(self, clock: Clock) -> dict[str, Any]:
        residual = clock.notes["residual"]
        doubt = f"Lanczos was stopped by {clock.stopped_by} with a residual of {residual:.1e}"
        return {"discarded_weight": 0.0, "residual": residual, "warnings": [doubt] * (clock.stopped_by != "converged")}
