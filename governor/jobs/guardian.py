"""The process that thaws everything when the daemon is gone.

It reads a pipe from the daemon: the end of file is its death and, while jobs wait, silence a hang.
Everything is imported at the start, since the package may be removed before it is needed.
"""

import math
import os
import select
import signal
import sys
import time
from pathlib import Path

import msgspec

from governor.core.errors import Problem
from governor.core.job import Job
from governor.jobs import recovery
from governor.jobs.spool import Spool, log
from governor.kernel import proc
from governor.kernel.cpu_groups import Group

POLL_S = 0.1
SILENCE_SLICE_S = 1.0
STARVING_S = 2.0  # of silence: the daemon is no longer there to see that lowered jobs starve
MIN_HANG_S = 3.0  # however short the grace, a busy machine must not get its daemon killed


class Pulse(msgspec.Struct, tag=True):
    grace: float
    armed: bool  # jobs wait, so more pulses are owed
    lowered: list[Group] = []  # while there are any, pulses are owed too


class Note(msgspec.Struct, tag=True):
    """A waiting job under signals, in case the spool is deleted."""

    pid: int
    job: Job | None  # None: it runs again


class Guardian:
    def __init__(self, spool: Spool, daemon: tuple[int, int]) -> None:
        self.spool = spool
        self.daemon = daemon
        self.pulse = Pulse(0.0, armed=False)
        self.noted: dict[int, Job] = {}
        self.terminated_at = -math.inf

    def outlive_daemon(self) -> float:
        """Return, with the grace that is left, when the daemon is gone."""
        decoder = msgspec.json.Decoder(Pulse | Note)
        unread = b""
        silence = 0.0  # counted in slices, so that time for which we too were paused is left out
        while True:
            is_owed = self.pulse.armed or self.pulse.lowered
            if not select.select([0], [], [], SILENCE_SLICE_S if is_owed else None)[0]:
                silence += SILENCE_SLICE_S
                if silence == STARVING_S:
                    recovery.restore_priorities(self.pulse.lowered)
                if silence >= max(self.pulse.grace, MIN_HANG_S):
                    log.error("the daemon (pid %d) hangs, and is killed", self.daemon[0])
                    proc.send(*self.daemon, signal.SIGKILL)
                    return 0.0
                continue
            received = os.read(0, 2**20)
            if not received:
                return self.pulse.grace
            silence = 0.0
            *lines, unread = (unread + received).split(b"\n")
            for message in map(decoder.decode, lines):
                if isinstance(message, Pulse):
                    self.pulse = message
                elif message.job is None:
                    self.noted.pop(message.pid, None)
                else:
                    self.noted[message.pid] = message.job

    def is_replaced(self, grace: float) -> bool:
        """Wait for a new daemon, and return whether one took over in time."""
        died_at = time.monotonic()
        while self.spool.signer() in (None, self.daemon[0]):
            if self.terminated_at > died_at - MIN_HANG_S or time.monotonic() >= died_at + grace:
                return False
            time.sleep(POLL_S)
        return True

    def stand_by(self) -> None:
        # A shutdown sends TERM to the daemon and to us, and KILL soon after: it ends the grace.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated_at", time.monotonic()))
        grace = self.outlive_daemon()
        recovery.restore_priorities(self.pulse.lowered)
        replaced = self.is_replaced(grace)
        recorded: list[Job] = []
        try:
            if not replaced:
                self.spool.check()
                # The lock keeps a new daemon from adopting jobs while we let them go.
                replaced = not self.spool.lock(MIN_HANG_S) and self.spool.signer() is not None
        except (OSError, Problem):  # deleted, read-only, or no longer ours
            pass
        if not replaced:
            recorded = recovery.recover(self.spool)
            if recorded:
                log.warning("no daemon has taken over, so %d jobs are let go", len(recorded))
            recovery.release_all(self.spool, recorded)
            recovery.forget_priorities(self.spool, [])
        for job in recorded:
            self.noted.pop(job.pid, None)
        for job in sorted(self.noted.values(), key=lambda job: job.rank):
            if not (replaced and (self.spool.jobs / f"{job.pid}-{job.start}").exists()):
                recovery.release(job)


def main() -> None:
    pid, start = sys.argv[1:]
    proc.shield_from_oom_killer()
    spool = Spool(Path(os.environ["GOVERNOR_SPOOL"]))
    spool.start_log()
    Guardian(spool, (int(pid), int(start))).stand_by()


if __name__ == "__main__":
    main()
