"""The process that stands in for a login's jobs, once those have moved out of the login.

When a login is empty, logind stops the user's manager with all that is below it, and removes the
user's runtime directory and shared memory. So the anchor stays in the login for as long as any
process from there lives in our scopes. If systemd ends the login, the anchor ends those too.

It also stays while anyone has its standard input open for writing: they may yet start a job.
After `governor install --user`, so may any process in the login.

Nothing outside a login can put a new anchor into it without root. So the anchor keeps an
understudy there, which becomes the anchor if that is killed.
"""

import glob
import os
import select
import signal
import sys
import time
from contextlib import closing

from governor.linux import helpers
from governor.shim import files, locate, login

POLL_S = 1.0
SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
COMMAND = helpers.python("governor.jobs.anchor")


def scopes_of(home: str, inode: int) -> list[str]:
    places = ("", f"user@*.service/{login.SLICE}/", "user@*.service/app.slice/")
    user_slice = os.path.dirname(home)
    patterns = (f"{user_slice}/{place}{login.scope_prefix('*', inode)}*.scope" for place in places)
    return [os.path.basename(path) for pattern in patterns for path in glob.glob(pattern)]


def is_held() -> bool:
    return not select.select([0], [], [], 0)[0] or bool(os.read(0, 2**16))


def members(home: str) -> list[int]:
    return list(map(int, files.read(f"{home}/cgroup.procs").split()))


def may_get_jobs(home: str) -> bool:
    """Whether the daemon governs all terminals, and the login has more than anchors in it."""
    spool = os.environb.get(b"GOVERNOR_SPOOL")
    if not (spool and os.path.exists(spool + b"/" + locate.INSTALLED)):
        return False
    own = files.read("/proc/self/cmdline")
    commands = (files.read(f"/proc/{pid}/cmdline") for pid in members(home))
    return any(command != own and helpers.UNDERSTUDY not in command for command in commands)


def is_login_ending() -> bool:
    """Whether systemd has sent SIGTERM. One from `pkill python` must not end the jobs."""
    while received := signal.sigtimedwait(SIGNALS, 0):
        if (received.si_signo, received.si_pid) == (signal.SIGTERM, 1):
            return True
    return False


def stay(home: str, inode: int) -> list[str]:
    """Return when the login needs no anchor, or with the scopes to stop when it is ended."""
    script = f"sleep 1; {helpers.becoming([*COMMAND, home])}"  # it outlasts a series of kills
    while True:
        with closing(helpers.Understudy(script, stdin=0)) as understudy:
            while True:
                time.sleep(POLL_S)
                if is_login_ending():
                    return scopes_of(home, inode)
                if not (may_get_jobs(home) or is_held() or scopes_of(home, inode)):
                    return []
                if understudy.pid not in members(home):  # killed, or root had yet to move us
                    break


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, SIGNALS)
    home = sys.argv[1]
    if scopes := stay(home, os.stat(home).st_ino):
        manager = "--system" if os.geteuid() == 0 else "--user"
        os.environ["XDG_RUNTIME_DIR"] = f"/run/user/{os.geteuid()}"
        os.execlp("systemctl", "systemctl", manager, "stop", "--no-block", *scopes)


if __name__ == "__main__":
    main()
