"""What a login does for the daemon of `governor install --user`.

With no systemd, it starts the daemon. With systemd, it leaves an anchor in an ssh login, which only
root could do from outside. The login's profile runs this in the background.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from governor.config import paths
from governor.jobs.spool import Spool
from governor.shim import cgroup, locate, login

START_S = 30.0  # at a first login, the daemon is still starting
POLL_S = 0.2


def has_systemd() -> bool:
    """Whether this user has a manager of their own."""
    runtime = os.path.dirname(locate.user_spool())
    return os.path.exists(runtime + b"/systemd/private")


def start_daemon(spool: Path) -> "subprocess.Popen[bytes]":
    """Start the user's daemon, which takes over from one that a shell has started."""
    nowhere = subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-I", "-m", "governor", "daemon", "--spool", str(spool)],
        stdin=nowhere,
        stdout=nowhere,
        stderr=nowhere,
        cwd="/",
        env={name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"},
        start_new_session=True,
    )


def leave_anchor(spool: Path) -> None:
    deadline = time.monotonic() + START_S
    if b"/session-" in (cgroup.directory_of(os.getpid(), cgroup.mount()) or b""):
        while not (spool / locate.INSTALLED.decode()).exists() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        login.anchor(bytes(spool))


def main() -> None:
    spool = Path(os.fsdecode(locate.user_spool())).resolve()
    if has_systemd():
        leave_anchor(spool)
    elif paths.governs_logins(spool) and not Spool(spool).signer():
        start_daemon(spool)


if __name__ == "__main__":
    main()
