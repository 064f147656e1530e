"""editor.py MIB: fills that much memory, listens on loopback, makes the file `ready`, and idles.

SIGUSR1 makes it compute, until the next SIGUSR1.
"""

import signal
import socket
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
memory = b"x" * (int(sys.argv[1]) << 20)
with socket.create_server(("127.0.0.1", 0)):
    open("ready", "w").close()
    while signal.sigwait([signal.SIGUSR1]):
        while not signal.sigtimedwait([signal.SIGUSR1], 0):
            sum(range(1000))
