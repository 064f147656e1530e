"""The daemon's side of the guardian: keeps one alive and informed."""

import asyncio
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import msgspec

from governor.core.job import Job
from governor.jobs.guardian import COMMAND, MIN_HANG_S, PING, Note, Pulse
from governor.jobs.spool import Spool, log
from governor.linux import helpers, pidfd, proc
from governor.priority.cpu_groups import Group
from governor.systemd import systemd

GUARDIAN_UNIT = "governor-guardian-"
RESPAWN_PAUSE_S = 0.5
MAX_UNSENT = 2**24  # bytes; a guardian this far behind is not reading


class GuardianLink:
    def __init__(self, spool: Spool, grace: float, for_shells: bool) -> None:
        self.spool = spool
        self.pulse = Pulse(grace, armed=False)
        if not for_shells and "NOTIFY_SOCKET" not in os.environ:  # those two restart it themselves
            with suppress(FileNotFoundError):
                words = os.getcwd(), sys.executable, *sys.orig_argv[1:]
                self.pulse.restart = list(map(os.fsencode, words))
        asyncio.get_running_loop().add_signal_handler(PING, lambda: self._send(self.pulse))
        self.noted: set[Job] = set()
        self.unsent = bytearray()
        self.dismissed = False
        # systemd kills all that is in a unit when it stops, so the guardian needs one of its own.
        self.own_unit = "NOTIFY_SOCKET" in os.environ and shutil.which("systemd-run") is not None
        self._spawn()

    def set_grace(self, grace: float) -> None:
        self.pulse.grace = grace
        self.beat(self.pulse.armed)

    def set_lowered(self, groups: set[Group]) -> None:
        self.pulse.lowered = list(groups)
        self._send(self.pulse)

    async def wait_until_safe(self) -> None:
        """Wait for the guardian to have its own unit. Until then it would be stopped with ours."""
        if self.own_unit:
            await asyncio.to_thread(systemd.await_scope, self.process.pid, GUARDIAN_UNIT)

    def _spawn(self) -> None:
        if self.dismissed:
            return
        me = proc.find(os.getpid())
        assert me
        command = [*COMMAND, str(me.pid), str(me.start)]
        if self.own_unit:
            manager = "--system" if os.geteuid() == 0 else "--user"
            scope = ["systemd-run", manager, "--scope", "--quiet", "--collect"]
            unit = f"--unit={GUARDIAN_UNIT}{time.monotonic_ns()}"
            command = [*scope, unit, "--description=governor's guardian", *command]
        # The first pulse is in the pipe before the guardian exists, however soon we die.
        reader, self.pipe = os.pipe()
        os.set_blocking(self.pipe, False)
        self.unsent.clear()
        self._send(self.pulse)
        # It inherits its FIFO, or a caller would find no guardian while it starts.
        fifo = []
        with suppress(OSError):
            fifo.append(self.spool.open_guardian_fifo())
        try:
            environment = os.environ | {"GOVERNOR_SPOOL": str(self.spool.path)}
            self.process = helpers.start(command, stdin=reader, pass_fds=fifo, env=environment)
        except OSError as error:  # out of processes or memory
            log.error("cannot start a guardian: %s; trying again", error)
            asyncio.get_running_loop().call_later(RESPAWN_PAUSE_S, self._respawn)
            return
        finally:
            for descriptor in (reader, *fifo):
                os.close(descriptor)
        handle = pidfd.open_process(self.process.pid)
        asyncio.get_running_loop().add_reader(handle, self._died, handle, time.monotonic())
        for job in list(self.noted):
            self.note(job)

    def _respawn(self) -> None:
        os.close(self.pipe)
        self._spawn()

    def _died(self, handle: int, born: float) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(handle)
        os.close(handle)
        status = self.process.wait()
        if self.dismissed:
            return
        log.error("the guardian ended with status %d, and is replaced", status)
        self.own_unit &= status < 0  # otherwise it is systemd-run that failed
        # One that cannot start at all, its package removed say, is not restarted at full speed.
        pause = RESPAWN_PAUSE_S if status > 0 and time.monotonic() - born < MIN_HANG_S else 0
        loop.call_later(pause, self._respawn)

    def _send(self, message: Pulse | Note) -> None:
        self.unsent += msgspec.json.encode(message) + b"\n"
        with suppress(BlockingIOError, BrokenPipeError):
            del self.unsent[: os.write(self.pipe, self.unsent)]
        if len(self.unsent) > MAX_UNSENT:
            self.process.kill()

    def beat(self, armed: bool) -> None:
        """Show that we are alive. While it is `armed`, the guardian takes silence for a hang."""
        self.pulse.armed = armed
        self._send(self.pulse)
        guardian = proc.find(self.process.pid)
        if guardian and guardian.stopped:
            self.process.kill()

    def arm(self) -> None:
        if not self.pulse.armed:
            self.beat(armed=True)

    def note(self, job: Job) -> None:
        """Tell the guardian of a job that has no cgroup to be found by, or that is aimed at."""
        if job.aim or not job.cgroup:
            self.noted.add(job)
            self._send(Note(job.pid, msgspec.structs.replace(job, argv=["?"], directory="")))

    def forget(self, job: Job) -> None:
        if job in self.noted and not job.aim:
            self.noted.remove(job)
            self._send(Note(job.pid, None))

    def dismiss(self) -> None:
        """End the guardian, when there is nothing left to guard."""
        self.dismissed = True
        with suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)  # with its understudy
        self.process.wait()
