"""Recognising the ranks of a parallel program, by what their launcher puts in the environment."""

from itertools import islice

from governor.linux import proc

# From Open MPI, MPICH and Intel MPI, srun, and torchrun and its like
RANK_VARIABLES = (
    b"OMPI_COMM_WORLD_RANK=", b"PMIX_RANK=", b"PMI_RANK=", b"SLURM_PROCID=", b"LOCAL_RANK=",
)  # fmt: skip
MAX_DEPTH = 8  # of ancestors; an environment may be large
MAX_TASK = 200  # bytes


def _task(pid: int) -> str:
    marks = (each for each in proc.environment(pid) if each.startswith(RANK_VARIABLES))
    return b" ".join(sorted(marks))[:MAX_TASK].decode(errors="replace")


def rank_of(process: proc.Process, ancestors: list[proc.Process]) -> tuple[int, str]:
    """Return the pid of the launcher above a process, and its rank's name. Or else 0 and ""."""
    if task := _task(process.pid):
        for ancestor in islice(ancestors, MAX_DEPTH):
            if _task(ancestor.pid) != task:
                return ancestor.pid, task
    return 0, ""
