"""Runs `governor`, killing it just before its Nth act on a record, a cgroup, a job or a shim."""

import itertools
import os
import signal
import socket
import sys

from governor.__main__ import main
from governor.linux import pidfd

last = int(sys.argv.pop(1))
steps = itertools.count(1)


def step():
    if next(steps) == last:
        os.kill(os.getpid(), signal.SIGKILL)


def audit(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir") or (
        event == "open" and arguments[2] & os.O_WRONLY
    ):
        path = str(arguments[0])
        # Opening a draft changes nothing that the rename after it does not.
        if "/governor-" in path or ("/jobs/" in path and event != "open"):
            step()


def stepping(function, applies=lambda *_: True):
    def wrapped(*arguments):
        if applies(*arguments):
            step()
        return function(*arguments)

    return wrapped


sys.addaudithook(audit)
pidfd.send_signal = stepping(pidfd.send_signal)
socket.socket.send = stepping(socket.socket.send, lambda s, *_: s.type == socket.SOCK_SEQPACKET)
main()
