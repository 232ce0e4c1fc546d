"""What both sides share: the request, the inputs, the clock and the memory gauge. It needs NumPy alone."""

import json
import sys
import time
import tracemalloc
import types
from pathlib import Path

import numpy as np

CHIS = (4, 6, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 36, 40, 48, 56, 64, 80, 96, 128, 160, 192, 256)
DT, STEPS = 0.05, 20
ANGLES = np.array([[0.4, 0.9], [0.7, 0.5], [0.2, 0.3]])  # of rzz and rx, in each layer of a circuit


def read_inputs(request):
    with np.load(Path(request.folder) / "state.npz") as file:
        pairs, cells = file["pairs"].tolist(), file["cells"]
        return types.SimpleNamespace(
            pairs=pairs,
            cells=cells,
            colours=file["colours"],
            signs=file["signs"],
            tensors=[file[f"tensor{site}"] for site in range(len(cells))],
            weights=[file[f"weights{bond}"] for bond in range(len(pairs))],
            incident=[[bond for bond, pair in enumerate(pairs) if site in pair] for site in range(len(cells))],
        )


def once(work):
    began = time.perf_counter()
    answer = work()  # a host number, so a GPU has finished
    return {"seconds": time.perf_counter() - began, "answer": answer}


def best(work, seconds=2.0):
    """The fastest of a few calls."""
    runs = [once(work), once(work)]
    while sum(run["seconds"] for run in runs) < seconds and len(runs) < 30:
        runs.append(once(work))
    return min(runs, key=lambda run: run["seconds"])


def peak(work):
    """The most memory that a call allocates. The gauge does not see a GPU's."""
    if "cupy" in sys.modules:
        return 0
    tracemalloc.start()
    work()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


def least_chi(energy, request, low=0, high=CHIS[-1]):
    """The first chi that reaches the accuracy asked for."""
    chis = [chi for chi in CHIS if max(low, getattr(request, "first_chi", 0)) <= chi <= high]
    return next((chi for chi in chis if abs(energy(chi) - request.reference) <= request.accuracy), None)


def serve(jobs):
    request = types.SimpleNamespace(**json.loads(sys.argv[1]))
    print(json.dumps(jobs[request.job](request, read_inputs(request)), default=lambda value: value.tolist()))
