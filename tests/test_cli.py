import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
import yaml

import tnsim

pytestmark = pytest.mark.process

CONFIG = {
    "lattice": {"kind": "hexagonal", "size": [3, 3]},
    "model": {"kind": "heisenberg"},
    "state": {"start": "neel"},
    "stages": [{"method": "imaginary_time", "time": 3, "dt": 0.05, "bond_dim": 3}],
    "measure": {"every": 3, "history": ["log_norm"]},
    "run": {"checkpoint_seconds": 0, "device": "cpu"},
}


@pytest.fixture
def command(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(CONFIG))

    def start(*words, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([sys.executable, "-m", "tnsim", *words], cwd=tmp_path, text=True, **options)

    return start


def finished(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def wait_for_rows(folder, count):
    deadline = time.monotonic() + 60
    while not (folder / "history.csv").exists() or len((folder / "history.csv").read_text().splitlines()) <= count:
        assert time.monotonic() < deadline
        time.sleep(0.003)


def test_run_and_inspect(command, tmp_path):
    status, out, err = finished(command("run", "job.yaml", "--json", "--set", "stages.0.time=0.2"))
    assert status == 0 and json.loads(out) == json.loads((tmp_path / "runs/job/result.json").read_text())
    assert "H = 1 Sx Sx on bonds" in err and "\x1b" not in err
    assert "±" in finished(command("run", "job.yaml", "--set", "stages.0.time=0.2"))[1]
    assert yaml.safe_load(finished(command("inspect", "runs/job"))[1])["progress"] == "1 of 1 stages finished"


@pytest.mark.parametrize(
    "words", [["run", "absent.yaml"], ["run", "job.yaml", "--set", "model.J=.nan"], ["inspect", "job.yaml"]]
)
def test_a_refusal_is_one_line_and_exit_2(command, words):
    status, out, err = finished(command(*words))
    assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_kills_and_signals_leave_the_result_bit_for_bit(command, tmp_path):
    whole = json.loads(finished(command("run", "job.yaml", "--json", "--out", "whole"))[1])
    for rows, sent in enumerate((signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGUSR1), 1):
        process = command("run", "job.yaml", "--out", "broken")
        wait_for_rows(tmp_path / "broken", 3 * rows)
        process.send_signal(sent)
        assert finished(process)[0] == (-9 if sent == signal.SIGKILL else 75)
    assert (
        json.loads(finished(command("run", "job.yaml", "--json", "--out", "broken"))[1])["results"] == whole["results"]
    )
    assert (tmp_path / "broken/history.csv").read_text() == (tmp_path / "whole/history.csv").read_text()


def test_a_terminal_gets_a_live_display(command):
    ours, theirs = pty.openpty()
    process = command("run", "job.yaml", stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # the terminal closes
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert finished(process)[0] == 0 and b"\x1b[" in shown and b"stage 0" in shown


def test_help_needs_no_numpy():
    code = "import sys, tnsim.cli; assert not {'numpy', 'pydantic', 'h5py'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(tnsim, name) for name in tnsim.__all__)
