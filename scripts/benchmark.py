#!/usr/bin/env python3
"""Time tnsim beside its peers, on the same inputs in one run, and check that the answers agree.

    python -m venv .venv-peers && .venv-peers/bin/pip install -r scripts/bench/peers.txt
    python scripts/benchmark.py --peers .venv-peers/bin/python [-k REGEX] [--other] [--rounds N] [--device gpu]

Each side runs in a process of its own, on one thread. A row is timed after a warm-up on the same shapes, unless it
says that set-up is included. `--other` runs the same rows on other lattices and bond sizes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tnsim
from bench.ours import product_rate
from bench.rows import Row, all_rows

HERE = Path(__file__).parent
THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def run_side(python: str, side: str, row: Row, folder: Path, threads: int = 1, **settings) -> dict:
    request = {"job": row.job, "folder": str(folder), "threads": threads, **row.settings, **settings}
    environment = os.environ | dict.fromkeys(THREAD_SETTINGS, str(threads))
    command = [python, "-m", f"bench.{side}", json.dumps(request)]
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{side} failed on {row.name}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def run_row(row: Row, peers: str, options) -> tuple[dict, dict, dict | None]:
    """The best run of tnsim, of the peer, and of tnsim on two cores. They take turns, since speeds drift."""
    ours, theirs, both = [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tnsim.using(device=options.device):
            own = peer = row.prepare(folder) | {"device": options.device}
        for _ in range(options.rounds):
            ours.append(run_side(sys.executable, "ours", row, folder, **own))
            theirs.append(run_side(peers, row.peer, row, folder, **peer | ours[0].get("told", {})))
            own, peer = own | ours[0].get("chosen", {}), peer | theirs[0].get("chosen", {})  # search only once
            if not options.one_core and ours[0]["seconds"] > 0.02 and options.device == "cpu":
                both.append(run_side(sys.executable, "ours", row, folder, 2, **own))
    return tuple(min(runs, key=lambda run: run["seconds"], default=None) for runs in (ours, theirs, both))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("-k", default="", help="only the rows whose name matches this regular expression")
    parser.add_argument("--other", action="store_true")
    parser.add_argument("--one-core", action="store_true", help="leave out the runs on two cores")
    parser.add_argument("--rounds", type=int, default=1, help="run each row this often, and keep each side's best")
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    options = parser.parse_args()
    peers, rate, failed = os.path.abspath(options.peers), product_rate(options.device), False
    print(
        f"{'One thread' if options.device == 'cpu' else 'The GPU'} multiplies float64 matrices at {rate:.0f} GFLOP/s.\n"
    )
    print("| work | peer | tnsim | ratio | at least | peak MiB, peer / tnsim | two cores | share of rate | notes |")
    print("|---" * 9 + "|")
    for row in all_rows(options.other, options.device):
        if not re.search(options.k, row.name):
            continue
        ours, theirs, both = run_row(row, peers, options)
        gap = float(np.abs(np.subtract(ours["answer"], theirs["answer"])).max())
        failed |= not gap <= row.agree
        notes = [
            ours.get("note"),
            theirs.get("note"),
            f"answers {'differ by' if gap <= row.agree else 'DISAGREE by'} {gap:.0e}",
        ]
        cells = [
            row.name,
            *[f"{side['seconds']:.3g} s" for side in (theirs, ours)],
            f"**{theirs['seconds'] / ours['seconds']:.1f}x**",
            f"{row.target:g}x",
            " / ".join(f"{side['peak'] / 2**20:.1f}" if side["peak"] else "?" for side in (theirs, ours)),
            f"{ours['seconds'] / both['seconds']:.1f}x" if both else "",
            f"{ours['flops'] / ours['seconds'] / 1e9 / rate:.0%}"
            if ours["seconds"] > 0.02 and ours["flops"] > 1e8
            else "",
            "; ".join(filter(None, notes)),
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
