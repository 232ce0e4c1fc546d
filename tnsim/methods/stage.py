"""What every stage is: steps over explicit state. A stage knows nothing of files, signals or terminals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Protocol

import numpy as np
from pydantic import BeforeValidator

from tnsim.inputs.spec import AsJson, Spec, section
from tnsim.methods.states import State
from tnsim.model.charges import Sector
from tnsim.model.hamiltonians import Hamiltonian


@dataclass(frozen=True)
class Clock:
    """How far a stage has come. With the working arrays, this is all that its later steps depend on."""

    step: int = 0
    time: float = 0.0
    bond_dim: int | None = None  # the largest bond now
    discarded_weight: float = 0.0  # the largest of any gate in the last step
    finished_cap: int | None = None  # the last step ended the work at this bond_dim, one of several
    stopped_by: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # the method's own, as JSON
    remark: str = ""  # for the progress display


@dataclass(frozen=True)
class Position:
    work: Any  # the state, in the form that the stage works on
    clock: Clock


class Stage(Protocol):
    unitary: bool  # it should keep the norm

    def begin(self, state: State) -> Position: ...

    def advance(self, position: Position) -> Position:
        """One step. The stage has ended once `clock.stopped_by` is set."""

    def state(self, position: Position) -> State: ...

    def save(self, position: Position) -> dict[str, np.ndarray]: ...

    def load(self, arrays: Mapping[str, np.ndarray], clock: Clock) -> Position: ...

    def fraction(self, clock: Clock) -> float | None:
        """How much is done, if that is known."""

    def report(self, clock: Clock) -> dict[str, Any]:
        """How good the finished state is, for `stages` in the result. Doubts go under `warnings`."""


@dataclass(frozen=True)
class Setting:
    """What a stage must know of the state that it will get, and of the run."""

    kind: str
    sector: Sector | None = None
    purified: bool = False
    seed: int = 0
    every: int | None = None  # the state is looked at after each this many steps


class StageSpec(Spec):
    method: str
    model: Annotated[dict[str, Any], BeforeValidator(section), AsJson] = {}

    def inlined(self, folder: Path) -> StageSpec:
        """With the content of any file that it names in place of the name."""
        return self

    def build(self, hamiltonian: Hamiltonian, setting: Setting) -> Stage:
        """The stage for a kind of state. What cannot work is refused here, before any stage has run."""
        raise NotImplementedError


class SteppedStage:
    """The parts of a stage that its stepper, one for each kind of state, provides."""

    stepper: Any
    unitary = False

    def state(self, position: Position) -> State:
        return self.stepper.finish(position.work)

    def save(self, position: Position) -> dict[str, np.ndarray]:
        return self.stepper.save(position.work)

    def load(self, arrays: Mapping[str, np.ndarray], clock: Clock) -> Position:
        return Position(self.stepper.load(arrays), clock)
