"""The environment variables that tell a batch job about itself."""

import math

from governor.batch.store.job import BatchJob

JOB, INDEX, CPUS = b"GOVERNOR_JOB", b"GOVERNOR_INDEX", b"GOVERNOR_CPUS"
# OpenBLAS, MKL, BLIS, numexpr and PyTorch follow the first. Their own variables are left unset,
# since those would override an OMP_NUM_THREADS that the job's script sets.
THREADS = (
    *(b"OMP_NUM_THREADS", b"RAYON_NUM_THREADS", b"GOMAXPROCS", b"POLARS_MAX_THREADS"),
    *(b"TF_NUM_INTRAOP_THREADS", b"LOKY_MAX_CPU_COUNT", b"PYTHON_CPU_COUNT"),
)


def index(name: bytes) -> bytes:
    return INDEX + b"_" + name if name else INDEX


def of(job: BatchJob, submitted: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Return a job's environment, given that of its `submit`."""
    variables = submitted | {index(name): value for name, value in job.values.items()}
    variables[JOB] = job.id.encode()
    if outer := variables.pop(CPUS, None):  # it was submitted by a job, for which we set these
        for name in (name for name in THREADS if variables.get(name) == outer):
            del variables[name]
    if job.options.cpus:
        cpus = b"%d" % math.ceil(job.options.cpus)
        variables = dict.fromkeys((CPUS, *THREADS), cpus) | variables
    return variables
