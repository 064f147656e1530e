"""A user's queue filled to its limit of 10,000 jobs, and how soon one more is refused.

That many shims would need tens of gigabytes, so the queue is filled with stand-ins: processes that
ask the daemon as a shim does, and then become `sleep`. The job that is refused is a real one.
"""

import os
import socket
import subprocess
import time
from functools import partial

import psutil

from benchmarks import report, workload
from benchmarks.product import Governor
from benchmarks.sandbox import PATIENCE_S, Sandbox, sandbox
from governor.shim import protocol

JOBS = 10_000
STAND_IN_BYTES = 500_000  # with what the kernel keeps for a process and its cgroup


def ask(address: str) -> None:
    """Runs between fork and exec. The exec hangs up, which is the daemon's cue to freeze."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(PATIENCE_S)
    connection.connect(address)
    connection.send(protocol.Request([b"sleep"], b"", False, False).encode())
    verdict, *_ = protocol.decode_answer(connection.recv(protocol.MAX_MESSAGE))
    if verdict != protocol.QUEUED:
        raise ValueError(verdict)
    connection.detach()


def fill(box: Sandbox) -> None:
    sleep = workload.need("sleep", "coreutils")
    asks = partial(ask, os.path.join(box.env["GOVERNOR_SPOOL"], "msgsock"))
    for n in range(JOBS):
        try:
            box.spawn(sleep, "3600", preexec_fn=asks, close_fds=False)
        except BlockingIOError:
            raise report.Unavailable(f"only {n:,} processes fit; raise `ulimit -u`") from None
        except subprocess.SubprocessError:
            raise box.failure(f"job {n + 1:,} was not queued") from None


def main(argv: list[str]) -> None:
    args = report.options(__doc__).parse_args(argv)
    if (needed := JOBS * STAND_IN_BYTES) > psutil.virtual_memory().available:
        raise report.Unavailable(f"{JOBS:,} jobs need {needed / report.MB:,.0f} MB of free memory")
    with sandbox() as box:
        governor = Governor(box)
        governor.start("-L", "0")
        fill(box)
        began = time.monotonic()
        timeout = f"--timeout={PATIENCE_S}"
        extra = box.spawn(governor.command, "run", timeout, "true", stderr=subprocess.PIPE)
        _, said = extra.communicate()
        took_ms = 1000 * (time.monotonic() - began)

    rows = [
        ["time to its answer", f"{took_ms:,.0f} ms"],
        ["exit status", str(extra.returncode)],
        ["message", said.decode().strip()],
    ]
    report.show(f"One more job after {JOBS:,}", ["", "measured"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
