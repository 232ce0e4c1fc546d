"""The device, memory and threads that the engine may use, and the pool for independent work."""

import contextlib
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from tnsim.engine.device import CPU, Device, find_device
from tnsim.engine.tape import current_tape
from tnsim.errors import StoppedError
from tnsim.inputs.values import byte_count, one_of, whole_number

PRECISIONS = ("auto", "single", "double")
MEMORY_SHARE = 0.6  # of the machine's or the card's memory, when no budget is given


@dataclass(frozen=True)
class Resources:
    device: Device
    memory: int  # bytes, for arrays
    threads: int
    precision: str = "auto"  # or single, or double: where an algorithm has the choice
    executor: Executor | None = None  # takes the slices of exact contractions
    stop: Callable[[], bool] = lambda: False  # polled between pieces of work


def allowed_cores() -> int:
    """The cores of this process's allocation, not of the node."""
    return os.process_cpu_count() or 1


@functools.cache
def allowed_memory() -> int:
    """The machine's memory, or the tightest control-group limit (a container's, a Slurm job's) over this process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**33]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, version 2
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{folder}", name).read_text()))
    return min(limits)


def _default_memory(device: Device) -> int:
    return int(MEMORY_SHARE * (device.memory or allowed_memory()))


_current: contextvars.ContextVar[Resources] = contextvars.ContextVar("resources")


@functools.cache
def _defaults() -> Resources:
    return Resources(CPU, _default_memory(CPU), allowed_cores())


def resources() -> Resources:
    return _current.get(None) or _defaults()


@contextlib.contextmanager
def using(
    device: str | Device | None = None,
    memory: str | int | None = None,
    threads: int | None = None,
    precision: str | None = None,
    executor: Executor | None = None,
    stop: Callable[[], bool] | None = None,
) -> Iterator[Resources]:
    """Set the device for new tensors, the memory budget, the threads and the precision inside a `with` block.

    The setting belongs to the calling thread. An `executor` gets the slices of exact contractions.
    Once `stop()` is true, long work raises `StoppedError`.
    """
    chosen = resources()
    if device is not None:
        found = find_device(device) if isinstance(device, str) else device
        if found is not chosen.device:
            chosen = replace(chosen, device=found, memory=_default_memory(found))
    if memory is not None:
        chosen = replace(chosen, memory=byte_count(memory))
    if threads is not None:
        chosen = replace(chosen, threads=min(whole_number(threads, "threads"), allowed_cores()))
    if precision is not None:
        chosen = replace(chosen, precision=one_of(precision, PRECISIONS, "precision"))
    token = _current.set(replace(chosen, executor=executor or chosen.executor, stop=stop or chosen.stop))
    try:
        with blas_threads(chosen.threads) if threads is not None else contextlib.nullcontext():
            yield resources()
    finally:
        _current.reset(token)


def stop_if_asked() -> None:
    if resources().stop():
        raise StoppedError("stopped on request")


_blas = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))
_blas_lock = threading.Lock()
_blas_requests: list[int] = []
_blas_original: list[Any] = []


@contextlib.contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Cap BLAS's threads. The setting is process-wide, so the lowest request that is open holds."""

    def change(edit: Callable[[int], None]) -> None:
        with _blas_lock:
            before = min(_blas_requests, default=None)
            edit(count)
            after = min(_blas_requests, default=None)
            if before is None:
                _blas_original.append(_blas().limit(limits=after))
            elif after is None:
                _blas_original.pop().restore_original_limits()
            elif after != before:
                _blas().limit(limits=after)

    change(_blas_requests.append)
    try:
        yield
    finally:
        change(_blas_requests.remove)


_pool = functools.cache(lambda threads: ThreadPoolExecutor(threads, thread_name_prefix="tnsim"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a forked child has the pool but not its threads


def parallel_map[A, B](function: Callable[[A], B], items: Iterable[A], worth_threads: bool = True) -> list[B]:
    """`function` on each of some independent items, in order. Call it under `blas_threads(1)`.

    Small arrays hold Python's lock for most of their time, so the caller says whether threads are worth it.
    """
    items, outer = list(items), resources()
    if not (worth_threads and outer.device.threaded and outer.threads > 1 and len(items) > 1) or current_tape.get():
        return [function(item) for item in items]
    abandoned, waiting, results = threading.Event(), iter(list(enumerate(items))), dict[int, B]()
    inner = replace(outer, threads=1, stop=lambda: abandoned.is_set() or outer.stop())
    failures: list[BaseException] = []

    def work() -> None:
        """The caller works too, and each thread fetches its own items: waking one takes as long as a small item."""
        _current.set(inner)
        try:
            for number, item in itertools.takewhile(lambda _: not failures, waiting):
                results[number] = function(item)
        except BaseException as error:
            failures.append(error)
            abandoned.set()

    helpers = [_pool(outer.threads - 1).submit(work) for _ in range(min(outer.threads, len(items)) - 1)]
    contextvars.copy_context().run(work)
    wait([helper for helper in helpers if not helper.cancel()])
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(items))]
