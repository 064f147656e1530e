"""Exiting with the status or signal of the process that this one stands in for."""

import os
import resource
import signal
from typing import NoReturn


def die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file would replace the program's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container outlives its own signals


def exit_as(status: int) -> NoReturn:
    """Exit with a status, or die of a signal if it is negative."""
    if status < 0:
        die_of(-status)
    os._exit(status)
