#!/usr/bin/env python3
"""Everything to run on a GPU, in one go: the routines' timings, large contractions, the tests, and the benchmark.

    python scripts/gpu_check.py [--peers PYTHON_WITH_QUIMB_AND_CUPY] [--no-tests]

The timings are for choosing the limits in tnsim/engine/gpu.py.
"""

import argparse
import functools
import subprocess
import sys
from pathlib import Path

import cupy

import tnsim
from bench.ours import flops, product_rate
from bench.rows import heisenberg_state
from bench.side import best
from tnsim.engine import gpu

ROOT = Path(__file__).resolve().parent.parent
TALL = (1000, 512, 16), (16, 4096, 68), (2, 4096, 64), (1, 16384, 128)
SQUARE = (512, 32, 32), (512, 64, 64), (16, 128, 128), (1, 256, 256), (1, 1024, 1024)
ROUTINES = {  # CuPy's, tnsim's, and the shapes
    "Gram matrix": (lambda a: a.mT @ a, lambda a: gpu.matmul(a.mT, a), TALL),
    "QR": (cupy.linalg.qr, gpu.qr, TALL),
    "eigh": (cupy.linalg.eigh, gpu.eigh, SQUARE),
    "SVD": (functools.partial(cupy.linalg.svd, full_matrices=False), gpu.svd, SQUARE[:1] + SQUARE[2:]),
}


def milliseconds(routine, matrices) -> float:
    def work():
        routine(matrices)
        cupy.cuda.Device().synchronize()

    return 1e3 * best(work, 0.05)["seconds"]


def time_routines() -> None:
    print("| routine | stack | CuPy, ms | tnsim, ms |\n" + "|---" * 4 + "|")
    for name, (*routines, shapes) in ROUTINES.items():
        for shape in shapes:
            matrices = cupy.random.default_rng(0).standard_normal(shape)
            times = " | ".join(f"{milliseconds(routine, matrices):.3g}" for routine in routines)
            print(f"| {name} | {' x '.join(map(str, shape))} | {times} |", flush=True)


def time_large_contraction(kind: str, size: tuple[int, int], chi: int, rate: float) -> None:
    state = heisenberg_state(kind, size, 8)
    model = tnsim.hamiltonian(state.lattice, "heisenberg")
    work = functools.partial(tnsim.measure, state, model, contraction="boundary", chi=chi)
    count, seconds = flops(work), best(work, 0)["seconds"]
    print(f"{state.lattice} at D = 8 and chi {chi}: {seconds:.3g} s, {count / seconds / 1e9 / rate:.0%} of that rate.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", help="without it, the benchmark is left out")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    with tnsim.using(device="gpu", precision="double"):
        time_routines()
        print(f"\nA large float64 product runs at {(rate := product_rate('gpu')):.0f} GFLOP/s.")
        time_large_contraction("square", (8, 8), 128, rate)
        time_large_contraction("infinite square", (2, 2), 128, rate)
    cupy.get_default_memory_pool().free_all_blocks()
    tests = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--device", "gpu", "-m", "not process"]
    commands = [tests] * (not options.no_tests)
    if options.peers:
        commands.append(["scripts/benchmark.py", "--peers", options.peers, "--device", "gpu"])
    return max((subprocess.run([sys.executable, *command], cwd=ROOT).returncode for command in commands), default=0)


if __name__ == "__main__":
    sys.exit(main())
