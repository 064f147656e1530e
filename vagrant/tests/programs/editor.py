"""editor.py MIB: fills that much memory, listens on loopback, makes the file `ready`, and idles."""

import signal
import socket
import sys

memory = b"x" * (int(sys.argv[1]) << 20)
with socket.create_server(("127.0.0.1", 0)):
    open("ready", "w").close()
    signal.pause()
