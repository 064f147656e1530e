"""A stand-in for a coding agent. It runs each argument as a command, and saves its stderr.

As node does, it gives a command a socket and a session of its own. It takes over its terminal.
"""

import socket
import struct
import subprocess
import sys
import tty

if sys.stdin.isatty():
    tty.setraw(0)
for number, command in enumerate(sys.argv[1:]):
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    with theirs:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": theirs}
        subprocess.Popen(["bash", "-c", command], start_new_session=True, **streams)
    with open(f"stderr.{number}", "wb", buffering=0) as file:
        while (received := ours.recvmsg(4096, 64))[0]:
            writer = struct.unpack("iII", received[1][0][2])[0]
            file.write(b"%d %s" % (writer, received[0]))
