"""The processes that have been given GPUs, in the spool's file `gpus`.

A job's record goes when the job is let go, by `ctl stop` or after a crash. Its lease stays for as
long as its process does, so that the next daemon does not give its GPUs again.
"""

from typing import NamedTuple

import msgspec

from governor.core.gpu import Grant
from governor.core.job import Job, Pid
from governor.jobs.spool import Spool, read_json, replace
from governor.linux import proc


class Lease(NamedTuple):
    start: int
    grant: Grant


class Leases:
    def __init__(self, spool: Spool) -> None:
        self._path, self._boot = spool.path / "gpus", spool.boot
        boot, leases = read_json(self._path, tuple[str, dict[Pid, Lease]], ("", {}))
        self.by_pid = leases if boot == self._boot else {}

    def add(self, job: Job, grant: Grant) -> None:
        """Raises OSError, and adds nothing, if the lease cannot be written."""
        leases = self.by_pid | {job.pid: Lease(job.start, grant)}
        replace(self._path, msgspec.json.encode((self._boot, leases)))
        self.by_pid = leases

    def drop_ended(self) -> None:
        self.by_pid = {pid: each for pid, each in self.by_pid.items() if proc.find(pid, each.start)}

    def of(self, process: proc.Process) -> Lease | None:
        lease = self.by_pid.get(process.pid)
        return lease if lease and lease.start == process.start else None
