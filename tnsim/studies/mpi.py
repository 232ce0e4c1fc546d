"""Under mpirun or srun, rank 0 leads the run, and the other ranks serve it through mpi4py's executor."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from tnsim.errors import InputError

# The launchers of Open MPI, of MPICH and Intel MPI, and of Slurm. A batch script's own shell has none of these.
RANK_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    return next((int(os.environ[name]) for name in RANK_COUNTS if os.environ.get(name, "").isdecimal()), 1)


@contextlib.contextmanager
def ranks() -> Iterator[tuple[bool, Any]]:
    """Whether this process leads, and its executor. The others enter the block only when the leader has left it."""
    if launched_ranks() == 1:
        yield True, None
        return
    try:
        from mpi4py import MPI
        from mpi4py.futures import MPICommExecutor
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"{launched_ranks()} ranks were started, but mpi4py does not load ({error}). Install the mpi extra."
        ) from None
    from tnsim.engine.device import GPU_NUMBER
    from tnsim.engine.limits import MEMORY_SHARE, allowed_cores, allowed_memory

    world = MPI.COMM_WORLD
    if world.size == 1:
        raise InputError(
            "each rank sees only itself. Use the launcher of the MPI that mpi4py loads, or srun --mpi=pmi2."
        )
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    os.environ.setdefault(GPU_NUMBER, str(node.rank))
    cores = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    sharing = node.allgather(cores if world.rank else "leader").count(cores) or 1
    shares = world.allgather((max(1, allowed_cores() // sharing), int(MEMORY_SHARE * allowed_memory() / node.size)))
    with MPICommExecutor(world) as executor:
        if executor is not None:
            executor.tnsim_shares = tuple(map(min, zip(*shares[1:])))  # type: ignore[attr-defined, unused-ignore]
        yield executor is not None, executor
