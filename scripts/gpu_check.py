#!/usr/bin/env python3
"""Everything to run on a GPU, in one go: the primitives' timings, the tests, and the benchmark.

    python scripts/gpu_check.py [--peers PYTHON_WITH_QUIMB_AND_CUPY] [--device cpu]

The timings are for choosing the solvers in tnsim/engine/factor.py. `--device cpu` tries the script without a GPU.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

import tnsim
from bench.ours import product_rate
from bench.side import best
from tnsim.engine import STACK, chain, eigh, gram_root, qr, total, truncated_svd

ROOT = Path(__file__).resolve().parent.parent


def seconds(work, *arguments) -> float:
    return best(lambda: total(work(*arguments), keep=()).item(), 0.1)["seconds"]  # `item` waits for the device


def random(**sizes):
    values = np.random.default_rng(0).normal(size=tuple(sizes.values()))
    return tnsim.tensor(values, tuple(sizes)).rename({"count": STACK})


def time_primitives(device: str) -> None:
    count, rate = 1024 if device == "gpu" else 64, product_rate(device)
    print(f"A large float64 product runs at {rate:.0f} GFLOP/s. Milliseconds for stacks of {count}:\n")
    on_tall = {
        "matmul": lambda t: chain(t, t.rename({"j": "k"})),
        "Cholesky root": lambda t: gram_root(t, ("j",), "k", precise=False),
        "QR root": lambda t: gram_root(t, ("j",), "k", precise=True),
        "QR": lambda t: qr(t, ("j",), "k")[1],
    }
    on_square = {
        "eigh": lambda t: eigh(t, {"i": "j"}, "k")[0],
        "truncation by eigh": lambda t: truncated_svd(t, ("j",), "k", 4, precise=False).s,
        "truncation by SVD": lambda t: truncated_svd(t, ("j",), "k", 4, precise=True).s,
    }
    print("| D | " + " | ".join([*on_tall, *on_square]) + " |\n" + "|---" * 8 + "|")
    for size in (4, 6, 8, 12):
        tall, small = random(count=count, i=size**3, j=2 * size), random(count=count, i=4 * size, j=4 * size)
        small = small + small.rename({"i": "j", "j": "i"})
        times = [seconds(work, t) for table, t in ((on_tall, tall), (on_square, small)) for work in table.values()]
        print(f"| {size} | " + " | ".join(f"{1e3 * own:.2f}" for own in times) + " |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="gpu", choices=["gpu", "cpu"])
    parser.add_argument("--peers", help="without it, the benchmark is left out")
    options = parser.parse_args()
    with tnsim.using(device=options.device):
        time_primitives(options.device)
    commands = [
        ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--device", options.device, "-m", "not process"]
    ]
    if options.peers:
        commands.append(["scripts/benchmark.py", "--peers", options.peers, "--device", options.device])
    return max(subprocess.run([sys.executable, *command], cwd=ROOT).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())
