"""The shim's side of an overflow: runs its job through Slurm, exactly once.

srun's exit status cannot tell "never started" from "failed", so the two sides race for a claim.
The shim makes a directory on the shared file system. The node has to make `claim` in it, say so,
and hear "go" before it runs the program. The shim removes the directory, and then either says "go"
or keeps the job; so a node that comes late, or twice, runs nothing.

Imported only after a long wait, so unlike the rest of the shim it may use the standard library.
"""

import ctypes
import errno
import os
import re
import select
import shlex
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from governor.shim import program, protocol, stay_local
from governor.shim.exit_status import die_of, exit_as

ALLOCATE_S = 5  # a cluster with no room by then is full, and the job does better to wait here
START_S = 60.0  # srun itself goes on trying a controller that is down
CLEAN_UP_S = 3.0  # from passing on Ctrl-C to cancelling
REPORT_AGAIN_S = 2.0
PR_SET_PDEATHSIG = 1
OURS = (protocol.REMOVED, signal.SIGPIPE)  # the second: the job's output cannot be written
ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, *OURS)
# With these srun would label, divert or add to the program's streams.
STREAM_SETTINGS = re.compile(
    r"(SLURM|SRUN)_(LABELIO|UNBUFFEREDIO|DEBUG|STD\w+MODE|INPUT|OUTPUT|ERROR)"
)
# The line in which srun repeats how the program ended, which the exit status says already.
SRUN_VERDICT = re.compile(rb"srun: error: \S+: task 0: (Exited with exit code \d+|(.+))\n")


def _make_claim_directory(shared: list[str]) -> str | None:
    for place in (os.path.realpath(os.path.expanduser("~")), os.getcwd()):
        if stay_local.is_under(place, shared):
            with suppress(OSError):
                return tempfile.mkdtemp(prefix=".governor-", dir=place)
    return None


class Submission:
    def __init__(self, argv: list[str], claims: str) -> None:
        self.argv = argv
        self.claims = claims
        self.token = os.path.basename(claims)
        self.unread = b""  # what srun wrote before the job started
        self.slurm_id: bytes | None = None
        self.died_of_signal = False
        self.ended_by: int | None = None
        self.withdrawn = False
        self.write_error: OSError | None = None
        self.drainer = threading.Thread(target=self._drain, daemon=True)

    def _script(self) -> str:
        """Return the node's script as one word, since to srun a lone `:` begins another job."""
        directory, path, claim = map(
            shlex.quote, (os.getcwd(), self.argv[0], f"{self.claims}/claim")
        )
        return (
            # Where a node lacks the directory, Slurm runs the job in /tmp instead.
            f"[ . -ef {directory} ] && [ -x {path} ] || "
            "{ echo the node lacks the directory or the program >&2; exit 1; }; "
            f"mkdir {claim} || exit; echo {self.token} $SLURM_JOB_ID >&2; "
            "read GOVERNOR_GO || exit; "
            f"export {protocol.REMOTE_MARK.decode()}=1; exec {shlex.join(self.argv)}"
        )

    def start(self, srun: bytes, options: list[str]) -> None:
        ours = [
            *("--quiet", "--nodes=1", "--ntasks=1", "--export=ALL", f"--immediate={ALLOCATE_S}"),
            "--disable-status",  # or it would take two Ctrl-Cs
            f"--job-name={os.path.basename(self.argv[0])}",
        ]
        command = [srun, *map(os.fsencode, [*ours, *options, "/bin/sh", "-c", self._script()])]
        input_end, self.input = os.pipe()
        self.output, output_end = os.pipe()
        # Datagrams keep srun's own messages apart from the program's.
        self.errors, errors_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        shim, libc = os.getpid(), ctypes.CDLL(None)
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()  # the terminal's signals are for us to pass on
                libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # a killed shim cancels its job
                os.dup2(input_end, 0)
                os.dup2(output_end, 1)
                for name in filter(STREAM_SETTINGS.fullmatch, os.environ):
                    os.unsetenv(name)
                os.dup2(errors_end.fileno(), 2)
                program.restore_environment()
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                if os.getppid() == shim:
                    os.write(2, str(program.become(command)).encode())
            finally:
                os._exit(1)
        os.close(input_end)
        os.close(output_end)
        errors_end.close()

    def _feed(self) -> None:
        """Pass on standard input. Not before the claim: a local run would find it gone."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [*ENDING, signal.SIGTTIN])
        with suppress(OSError), open(self.input, "wb") as sink:
            os.write(self.input, b"go\n")
            while True:
                select.select([0], [], [])
                try:
                    data = os.read(0, 2**16)
                except BlockingIOError:
                    continue
                except OSError as error:
                    if error.errno != errno.EIO or not os.isatty(0):
                        raise
                    time.sleep(0.5)  # we are in the background, so the keys are not ours
                    continue
                if not data:
                    return
                sink.write(data)
                sink.flush()

    def _drain(self) -> None:
        """Pass on standard output. srun would go on, and succeed, after a write has failed."""
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
        while data := os.read(self.output, 2**16):
            try:
                while data and not self.write_error:
                    select.select([], [1], [])
                    with suppress(BlockingIOError):
                        data = data[os.write(1, data) :]
            except OSError as error:
                self.write_error = error
                os.kill(os.getpid(), signal.SIGPIPE)

    def _hear(self, message: bytes) -> None:
        if self.slurm_id is None:
            self.unread = self.unread[-(2**16) :] + message
            found = re.search(re.escape(self.token.encode()) + rb" (\d+)\n", self.unread)
            if not found or self.withdrawn:
                return
            self.slurm_id, message = found[1], self.unread[found.end() :]
            self.withdraw()
            self.drainer.start()
            threading.Thread(target=self._feed, daemon=True).start()
        if verdict := SRUN_VERDICT.fullmatch(message):
            self.died_of_signal = verdict[2] is not None
        elif self.ended_by is None or not message.startswith((b"srun: ", b"slurmstepd")):
            with suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(message)

    def follow(self, deadline: float, report: Callable[[bytes], bool]) -> int:
        """Wait for srun to end, and return its exit status."""
        signals, wake_up = socket.socketpair()
        wake_up.setblocking(False)
        signal.set_wakeup_fd(wake_up.fileno())
        handled = [n for n in ENDING if signal.getsignal(n) != signal.SIG_IGN or n in OURS]
        handlers = {number: signal.signal(number, lambda *_: None) for number in handled}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [protocol.REMOVED])
        cancel_at: float | None = min(deadline, time.monotonic() + START_S)
        is_reported = False
        while True:
            if self.slurm_id and self.ended_by is None:
                cancel_at = None
                is_reported = is_reported or report(protocol.STARTED + b" " + self.slurm_id)
            wait = None if is_reported else REPORT_AGAIN_S
            if cancel_at is not None:
                wait = max(0.0, cancel_at - time.monotonic())
            ready = select.select([signals, self.errors], [], [], wait)[0]
            if signals in ready:
                self.ended_by = signals.recv(1)[0]
                cancel_at = time.monotonic()
                self.withdraw()
                if self.ended_by == signal.SIGINT and self.slurm_id:
                    os.kill(self.pid, signal.SIGINT)  # srun passes this one on to the program
                    cancel_at += CLEAN_UP_S
            elif ready:
                if not (message := self.errors.recv(2**17)):
                    break
                self._hear(message)
            elif cancel_at is not None:
                self.withdraw()
                os.kill(self.pid, signal.SIGTERM)
                cancel_at = None
        signal.pthread_sigmask(signal.SIG_BLOCK, [protocol.REMOVED])
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        for end in (signals, wake_up, self.errors):
            end.close()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def withdraw(self) -> None:
        """Make sure that no node can start the job from now on."""
        self.withdrawn = True
        with suppress(OSError):  # first out of a late node's reach, in one step
            os.rename(self.claims, f"{self.claims}.done")
        shutil.rmtree(f"{self.claims}.done", ignore_errors=True)


def attempt(
    words: list[bytes],
    terms: bytes,
    deadline: float,
    report: Callable[[bytes], bool],
    give_up: Callable[[str], NoReturn],
) -> bytes:
    """Run the job in Slurm, and exit as it does. If it never starts, return the reason."""
    argv = [os.fsdecode(word) for word in words]
    shared, _, options = (part.split("\n") for part in os.fsdecode(terms).partition("\n\n"))
    if reason := stay_local.reason(argv, shared):
        return protocol.UNFIT + b" " + reason.encode()
    srun = next((path for path in program.on_path(b"srun") if os.access(path, os.X_OK)), None)
    if srun is None:
        return protocol.FAILED + b" srun is not on the job's PATH"
    claims = _make_claim_directory(shared)
    if claims is None:
        return protocol.UNFIT + b" " + stay_local.NO_CLAIM.encode()

    submission = Submission(argv, claims)
    try:
        submission.start(srun, options)
    except OSError as error:
        submission.withdraw()
        return b"%s %a" % (protocol.FAILED, error.strerror)
    children = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the status would be lost
    try:
        status = submission.follow(deadline, report)
    except Exception as error:  # it may have started, so it must not fall back to running here
        give_up(f"lost track of the job in Slurm ({error}); see `squeue`")
    signal.signal(signal.SIGCHLD, children)
    submission.withdraw()
    if submission.slurm_id and submission.ended_by is None:
        submission.drainer.join()

    if isinstance(submission.write_error, BrokenPipeError):
        die_of(signal.SIGPIPE)
    if submission.write_error:
        give_up(f"cannot write the job's output: {submission.write_error.strerror}")
    if submission.ended_by == protocol.REMOVED:
        signal.raise_signal(protocol.REMOVED)  # pending again, as it is for a job that waits
        give_up(protocol.REMOVED_CAUSE.decode())
    if submission.ended_by is not None:
        die_of(submission.ended_by)
    if submission.slurm_id is None:
        os.close(submission.input)
        os.close(submission.output)
        cause = b" ".join(submission.unread.replace(b"\0", b"").split())
        return protocol.FAILED + b" " + (cause or b"it did not start in time")
    is_signal = submission.died_of_signal and 128 < status < 128 + signal.NSIG
    return exit_as(128 - status if is_signal else status)
