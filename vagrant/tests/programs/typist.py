"""typist.py [COMMAND...]: works in short bursts, as an editor does for each key, and prints its
slowdown: the median of each burst's time over its CPU time.

With a command it is an agent. It takes the terminal, listens on a socket, and runs the command.
"""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import termios
import time
import tty

KEYS = 60
KEY_CPU_S = 0.02
PAUSE_S = 0.1


def key() -> float:
    time.sleep(PAUSE_S)
    began, used = time.monotonic(), time.thread_time()
    while time.thread_time() < used + KEY_CPU_S:
        sum(range(100))
    return (time.monotonic() - began) / (time.thread_time() - used)


with contextlib.ExitStack() as stack:
    if sys.argv[1:]:
        stack.callback(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))
        tty.setcbreak(0, termios.TCSANOW)
        stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, check=True)
    while not os.path.exists("type"):
        time.sleep(PAUSE_S)
    os.remove("type")
    print(f"slowdown={statistics.median(key() for _ in range(KEYS)):.2f}")
