"""typed.py LINE: types LINE into an interactive shell, and waits for it to make the file `next`."""

import os
import pty
import sys
import time

pid, terminal = pty.fork()
if not pid:
    os.execlp("bash", "bash", "--norc", "-i")
os.write(terminal, f"{sys.argv[1]}\n".encode())
deadline = time.monotonic() + 60
while not os.path.exists("next"):
    if time.monotonic() > deadline:
        sys.exit("the next command has not run")
    time.sleep(0.02)
