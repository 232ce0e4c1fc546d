"""The local executor for sweeps: a few worker processes, each on its own cores or GPU.

`ProcessPoolExecutor` would fail every point when one worker is killed, and needs a guard in the caller's script.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tnsim.engine.device import GPU_NUMBER

THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextlib.contextmanager
def worker_processes(count: int, threads: int) -> Iterator[Callable[[dict[str, Any]], Future[None]]]:
    """A function that submits a task for `run_chain`. Its future fails if the worker dies."""
    own, numbers = threading.local(), itertools.count()
    started: list[subprocess.Popen[str]] = []

    def run(task: dict[str, Any]) -> None:
        if not hasattr(own, "number"):
            own.number, own.process = next(numbers), None
        if own.process is None:
            settings = dict.fromkeys(THREAD_SETTINGS, str(threads)) | {GPU_NUMBER: str(own.number)}
            command = [sys.executable, "-P", "-m", "tnsim.studies.worker"]
            own.process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | settings)
            started.append(own.process)
        with contextlib.suppress(OSError):
            print(json.dumps(task), file=own.process.stdin, flush=True)
        if not own.process.stdout.readline():
            status, own.process = own.process.wait(), None
            raise ChildProcessError(
                f"its process ended with status {status}" + ", as when memory runs out" * (status == -9)
            )

    pool = ThreadPoolExecutor(count)
    try:
        yield lambda task: pool.submit(run, task)
    finally:
        pool.shutdown(cancel_futures=True)
        for process in started:
            process.communicate()
