"""The content of result.json."""

from typing import Any

from tnsim import __version__
from tnsim.engine import resources
from tnsim.methods.measurement import Measurement
from tnsim.methods.states import State
from tnsim.runs.checkpoint import Record
from tnsim.runs.job import Job


def unfinished_report(job: Job, record: Record) -> dict[str, Any]:
    stages = []
    for number, report in enumerate(record.reports):
        own = [dict(energy) for energy in record.energies if energy["stage"] == number]
        stages.append(report | ({"energies": own} if own else {}))
    return {
        "status": "stopped",
        "version": __version__,
        "sites": job.lattice.sites,
        "device": resources().device.name,
        "threads": resources().threads,
        "memory": resources().memory,
        "hamiltonian": repr(job.hamiltonian),
        "start": record.start,
        "seconds": record.seconds,
        "stages": stages,
        "warnings": [],
        "results": {},
        "couplings": job.couplings(),
        "config": job.config.plain(),
    }


def finished_report(job: Job, record: Record, state: State, found: Measurement) -> dict[str, Any]:
    doubts = [f"stage {number}: {text}" for number, report in enumerate(record.reports) for text in report["warnings"]]
    head = {"status": "done", "bond_dim": state.bond_dim, "contraction": found.contraction, "chi": found.chi}
    tail = {
        "status": "done",
        "warnings": [*job.doubts(), *doubts, *found.warnings],
        "convergence": found.convergence,
        "results": {name: result.plain() for name, result in found.items()},
    }
    return head | unfinished_report(job, record) | tail


def is_current(report: dict[str, Any], job: Job, record: Record) -> bool:
    """Whether an earlier result is the answer to this job, so that nothing needs measuring again."""
    expected = unfinished_report(job, record)
    config = report.get("config", {})
    # Threads, time limits and the like change no result.
    asked = [(own.get("measure"), own.get("run", {}).get("precision")) for own in (config, expected["config"])]
    roomier = report.get("warnings") and config.get("run", {}).get("memory") != job.config.run.memory
    same = all(
        report.get(key) == expected[key] for key in ("version", "start", "stages", "device", "hamiltonian", "sites")
    )
    return same and asked[0] == asked[1] and not roomier and report.get("status") == "done"
