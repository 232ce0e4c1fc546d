"""OpenQASM 2 files as lists of gates, through Qiskit's parser."""

import re
from pathlib import Path
from typing import Any

from tnsim.errors import InputError
from tnsim.inputs.yaml_text import MAX_BYTES
from tnsim.model.gates import GATES, GateSpec

MAX_GATES = 200_000  # with all definitions expanded
MAX_REGISTER_DIGITS = 6


def _parsed(path: Path) -> Any:
    try:
        from qiskit import qasm2
    except ImportError:
        raise InputError("reading OpenQASM needs Qiskit. Install tnsim's qasm extra") from None
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB. Check the path")
        text = path.read_text(encoding="utf-8-sig")
        if re.search(rf"\b[qc]reg\s+\w+\s*\[\s*\d{{{MAX_REGISTER_DIGITS + 1}}}", text):
            raise InputError(f"{path} has a register of a million bits or more. Make it smaller")
        return qasm2.loads(text, include_path=(path.parent,), custom_instructions=qasm2.LEGACY_CUSTOM_INSTRUCTIONS)
    except (OSError, UnicodeError, RecursionError, qasm2.QASM2Error) as error:
        raise InputError(f"cannot read {path} as OpenQASM 2: {error}") from None


def read_qasm(path: Path) -> list[GateSpec]:
    """Qubit n, counted through the registers in order, is site n. Barriers and final measurements are left out."""
    circuit, gates, measured = _parsed(path), list[GateSpec](), set[int]()

    def steps(own: Any, sites: list[int]) -> list[tuple[Any, list[int]]]:
        return [(step, [sites[own.find_bit(qubit).index] for qubit in step.qubits]) for step in reversed(own.data)]

    pending = steps(circuit, list(range(circuit.num_qubits)))
    for _ in range(MAX_GATES):
        if not pending:
            return gates
        step, sites = pending.pop()
        operation = step.operation
        if step.name in ("barrier", "measure"):
            measured.update(sites if step.name == "measure" else ())
        elif measured.intersection(sites) or not (step.is_standard_gate() or getattr(operation, "definition", None)):
            raise InputError(
                f"{path}: {step.name} on qubit {sites[0]} is not a known unitary, or follows a measurement"
            )
        elif not step.is_standard_gate() or len(sites) > 2:
            pending += steps(operation.definition, sites)
        elif step.name in GATES:
            gates.append(GateSpec.parse({"gate": step.name, "at": [sites], "angle": next(iter(step.params), None)}))
        else:  # Qiskit's first qubit varies fastest
            gates.append(GateSpec.parse({"matrix": operation.to_matrix().tolist(), "at": [sites[::-1]]}))
    raise InputError(f"{path} has over {MAX_GATES:,} gates. Split it into stages")
