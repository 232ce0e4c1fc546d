"""Needs a Slurm of its own: scripts/one_node_slurm.sh starts one and runs this file."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tnsim

SCAN = Path(__file__).parents[2] / "configs/hexagonal_ising_scan.yaml"
LONG = """
lattice: {kind: hexagonal, size: [6, 6]}
model: heisenberg
state: {start: neel}
stages: {method: imaginary_time, time: 180, dt: 0.02, bond_dim: 3}
slurm: {time: 00:01:00, warning_seconds: 50, cpus: 1}
"""


def submit(config, out, *sets):
    words = [word for item in sets for word in ("--set", item)]
    command = [sys.executable, "-m", "tnsim", "slurm", config, "--out", out, "--submit", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1]


def queue(job):
    """The states of the job's unfinished tasks. One that is requeued need not wait for Slurm's delay."""
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], capture_output=True)
    return subprocess.run(["squeue", "-h", "-j", job, "-o", "%T"], capture_output=True, text=True).stdout.split()


def wait_until(met, seconds=400):
    deadline = time.monotonic() + seconds
    while not met():
        assert time.monotonic() < deadline
        time.sleep(1)


@pytest.mark.parametrize(
    "sets", [["slurm.array_size=5"], ["slurm.ranks=3", "slurm.setup=export SLURM_MPI_TYPE=pmi2"]], ids=["array", "mpi"]
)
def test_the_scan_gives_the_summary_of_a_plain_run(tmp_path, tmp_path_factory, sets):
    plain = tmp_path_factory.getbasetemp() / "plain"
    tnsim.run(SCAN, plain, quiet=True)
    out = tmp_path / """it's a "scan" #1 $(touch hacked) 100%j"""
    job = submit(SCAN, out, *sets)
    wait_until(lambda: not queue(job))
    assert (out / "summary.csv").read_text() == (plain / "summary.csv").read_text()
    assert len(list(out.glob("slurm-*.log"))) == (5 if len(sets) == 1 else 1) and not list(tmp_path.rglob("hacked"))


@pytest.mark.parametrize("sets", [[], ["sweep={model.hx: 0}"]], ids=["single", "array"])
def test_the_time_limit_saves_and_requeues_until_done(tmp_path, sets):
    (tmp_path / "long.yaml").write_text(LONG)
    job = submit(tmp_path / "long.yaml", tmp_path / "out", *sets)
    plain = tnsim.run(tmp_path / "long.yaml", tmp_path / "plain", quiet=True)
    wait_until(lambda: not queue(job))
    assert "stopped by SIGUSR1" in next((tmp_path / "out").glob("slurm-*.log")).read_text()
    report = json.loads((tmp_path / "out/result.json").read_text())
    assert (report["points"][0] if sets else report)["results"] == plain["results"]


def test_a_cancelled_job_saves_and_stays_cancelled(tmp_path):
    (tmp_path / "long.yaml").write_text(LONG)
    job = submit(tmp_path / "long.yaml", tmp_path / "out", "slurm.time=00:30:00")
    wait_until((tmp_path / "out/progress.txt").exists)
    subprocess.run(["scancel", job], check=True)
    wait_until(lambda: not queue(job), seconds=30)
    assert json.loads((tmp_path / "out/result.json").read_text())["status"] == "stopped"
