"""What a login does for the daemon of `governor install --user`.

With no systemd, it starts the daemon. With systemd, it leaves an anchor in an ssh login, which only
root could do from outside. The login's profile runs this in the background.
"""

import os
from pathlib import Path

from governor.api import link
from governor.config import paths
from governor.jobs.spool import Spool
from governor.linux.polling import until
from governor.shim import cgroup, locate, login

START_S = 30.0  # at a first login, the daemon is still starting


def has_systemd() -> bool:
    """Whether this user has a manager of their own."""
    runtime = os.path.dirname(locate.user_spool())
    return os.path.exists(runtime + b"/systemd/private")


def leave_anchor(spool: Path) -> None:
    if b"/session-" in (cgroup.directory_of(os.getpid(), cgroup.mount()) or b""):
        until((spool / locate.INSTALLED.decode()).exists, START_S)
        login.anchor(bytes(spool))


def main() -> None:
    spool = Path(os.fsdecode(locate.user_spool())).resolve()
    if has_systemd():
        leave_anchor(spool)
    elif paths.governs_logins(spool) and not Spool(spool).signer():
        link.start_daemon(spool, [])  # it takes over from one that a shell has started


if __name__ == "__main__":
    main()
