"""The process that thaws everything when the daemon is gone.

It reads a pipe from the daemon. The end of file is the daemon's death. Silence is a hang, while
jobs wait or once a caller has complained.
Everything is imported at the start, since the package may be removed before it is needed.
"""

import math
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.core.errors import Problem
from governor.core.job import Job
from governor.jobs import recovery
from governor.jobs.spool import Spool, log
from governor.linux import helpers, proc
from governor.linux.polling import until
from governor.memory import oom_score
from governor.priority.cpu_groups import Group
from governor.shim import rescue

COMMAND = helpers.python("governor.jobs.guardian")
CALL_PAUSE_S = 0.1
SILENCE_SLICE_S = 1.0
STARVING_S = 2.0  # after this much silence, nobody is watching whether lowered jobs starve
UNANSWERED_S = 8.0  # the silence that is allowed once a caller has complained
PING = signal.SIGUSR1  # the daemon answers it with a pulse
MIN_HANG_S = 3.0  # however short the grace, a busy machine must not get its daemon killed


class Pulse(msgspec.Struct, tag=True):
    grace: float
    armed: bool  # jobs wait, so more pulses are owed
    restart: list[bytes] = []  # its directory and command, if nothing else would replace it
    lowered: list[Group] = []  # while there are any, pulses are owed too


class Note(msgspec.Struct, tag=True):
    """Tells of a job that is aimed at or waits under signals, in case the spool is lost."""

    pid: int
    job: Job | None  # None: it runs again


class Guardian:
    def __init__(self, spool: Spool, daemon: tuple[int, int]) -> None:
        self.spool = spool
        self.daemon = daemon
        self.pulse = Pulse(0.0, armed=False)
        self.noted: dict[int, Job] = {}
        self.terminated_at = -math.inf
        self.has_hung = False
        self.inputs = [0]
        self.understudy: helpers.Understudy | None = None

    def is_relieved(self) -> bool:
        """Wait for the daemon to start another guardian. Returns False if it dies first."""
        until(lambda: not proc.find(*self.daemon) or rescue.call_guardian(bytes(self.spool.path)))
        return proc.find(*self.daemon) is not None

    def _brief_understudy(self) -> None:
        """Keep a small process ready that becomes a guardian, in case we die with the daemon."""
        self.dismiss_understudy()
        command = [*COMMAND, *map(str, (*self.daemon, self.pulse.grace))]
        self.understudy = helpers.Understudy(helpers.becoming(command))

    def dismiss_understudy(self) -> None:
        if self.understudy:
            self.understudy.close()

    def outlive_daemon(self) -> float:
        """Return, with the grace that is left, when the daemon is gone."""
        decoder = msgspec.json.Decoder(Pulse | Note)
        unread = b""
        silence = 0.0  # counted in slices, so that time for which we too were paused is left out
        is_pinged = False
        while True:
            is_owed = self.pulse.armed or self.pulse.lowered or is_pinged
            inputs = [0] if is_pinged else self.inputs
            ready = select.select(inputs, [], [], SILENCE_SLICE_S if is_owed else None)[0]
            if not ready:
                silence += SILENCE_SLICE_S
                if silence == STARVING_S:
                    recovery.restore_priorities(self.pulse.lowered)
                if silence >= (UNANSWERED_S if is_pinged else max(self.pulse.grace, MIN_HANG_S)):
                    log.error("the daemon (pid %d) hangs, and is killed", self.daemon[0])
                    proc.send(*self.daemon, signal.SIGKILL)
                    self.has_hung = True
                    return self.pulse.grace if is_pinged and not self.pulse.restart else 0.0
                continue
            if 0 not in ready:
                with suppress(BlockingIOError):
                    os.read(ready[0], 2**16)
                time.sleep(CALL_PAUSE_S)  # anyone may call, so this bounds what calls can cost
                proc.send(*self.daemon, PING)
                is_pinged = True
                continue
            received = os.read(0, 2**20)
            if not received:
                return self.pulse.grace
            silence, is_pinged = 0.0, False
            *lines, unread = (unread + received).split(b"\n")
            for message in map(decoder.decode, lines):
                if isinstance(message, Pulse):
                    before, self.pulse = self.pulse, message
                    if self.understudy is None or before.grace != message.grace:
                        self._brief_understudy()
                elif message.job is None:
                    self.noted.pop(message.pid, None)
                else:
                    self.noted[message.pid] = message.job

    def _has_new_daemon(self) -> bool:
        """Ours keeps the lock, even after SIGKILL, for as long as it waits for a disk."""
        return self.spool.signer() not in (None, self.daemon[0])

    def is_replaced(self, grace: float) -> bool:
        """Wait for a new daemon, and return whether one took over in time."""
        died_at = time.monotonic()
        until(lambda: self._has_new_daemon() or self.terminated_at > died_at - MIN_HANG_S, grace)
        return self._has_new_daemon()

    def stand_by(self) -> None:
        # A shutdown sends TERM to the daemon and to us, and KILL soon after: it ends the grace.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated_at", time.monotonic()))
        grace = self.outlive_daemon()
        recovery.restore_priorities(self.pulse.lowered)
        for job in self.noted.values():
            oom_score.give_back(job, self.noted.values())
        replaced = self.is_replaced(grace)
        recorded: list[Job] = []
        try:
            if not replaced:
                self.spool.check()
                # The lock keeps a new daemon from adopting jobs while we let them go.
                replaced = not self.spool.lock(MIN_HANG_S) and self._has_new_daemon()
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
        for job in sorted(self.noted.values(), key=lambda job: job.order):
            if not (replaced and (self.spool.jobs / f"{job.pid}-{job.start}").exists()):
                recovery.release(job)

    def restart_daemon(self) -> None:
        directory, *command = self.pulse.restart
        self.spool.unlock()
        helpers.start(command, cwd=directory)


def main() -> None:
    """Guard a daemon or, with no arguments, free the jobs of a dead one.

    The arguments are the daemon's pid and start. An understudy adds the grace.
    """
    spool = Spool(Path(os.environ["GOVERNOR_SPOOL"]))
    spool.start_log()
    if not sys.argv[1:]:
        with suppress(Problem):  # a daemon has come back
            if count := recovery.thaw_without_daemon(spool.path, patience=0):
                log.warning("the daemon and its guardian are gone, so %d jobs are let go", count)
        return
    pid, start, *grace = sys.argv[1:]
    proc.shield_from_oom_killer()
    guardian = Guardian(spool, (int(pid), int(start)))
    if not grace:
        with suppress(OSError):
            guardian.inputs.append(spool.open_guardian_fifo())
    elif guardian.is_relieved():
        return
    else:
        guardian.pulse = Pulse(float(grace[0]), armed=False, lowered=spool.lowered())
    try:
        guardian.stand_by()
    finally:
        guardian.dismiss_understudy()
    if guardian.has_hung and guardian.pulse.restart:
        guardian.restart_daemon()


if __name__ == "__main__":
    main()
