"""The process that stands in for a login's jobs, once those have moved out of the login.

When a login is empty, logind stops the user's manager with all that is below it, and removes the
user's runtime directory and shared memory. So the anchor stays in the login for as long as any
process from there lives in our scopes. If systemd ends the login, the anchor ends those too.

It also stays while anyone has its standard input open for writing: they may yet start a job.
"""

import glob
import os
import select
import signal
import sys
import time

POLL_S = 1.0
SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


def scopes_of(login: str, inode: int) -> list[str]:
    places = ("", "user@*.service/governor.slice/", "user@*.service/app.slice/")
    user_slice = os.path.dirname(login)
    patterns = (f"{user_slice}/{place}governor-*-{inode}-*.scope" for place in places)
    return [os.path.basename(path) for pattern in patterns for path in glob.glob(pattern)]


def is_held() -> bool:
    return not select.select([0], [], [], 0)[0] or bool(os.read(0, 2**16))


def is_login_ending() -> bool:
    """Whether systemd has sent SIGTERM. One from `pkill python` must not end the jobs."""
    while received := signal.sigtimedwait(SIGNALS, 0):
        if (received.si_signo, received.si_pid) == (signal.SIGTERM, 1):
            return True
    return False


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, SIGNALS)
    login = sys.argv[1]
    inode = os.stat(login).st_ino
    while True:
        time.sleep(POLL_S)
        scopes = scopes_of(login, inode)
        if is_login_ending():
            if scopes:
                manager = "--system" if os.geteuid() == 0 else "--user"
                os.environ["XDG_RUNTIME_DIR"] = f"/run/user/{os.geteuid()}"
                os.execlp("systemctl", "systemctl", manager, "stop", "--no-block", *scopes)
            return
        if not (scopes or is_held()):
            return


if __name__ == "__main__":
    main()
