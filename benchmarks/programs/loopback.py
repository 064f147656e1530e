"""A server and its client on 127.0.0.1. They meet through files in the current directory.

loopback.py server   writes its port to `port`, and serves one client
loopback.py client   appends each request's seconds to `requests`, until `stop` exists
"""

import socket
import sys
import time
from pathlib import Path

HOST = "127.0.0.1"
REQUEST_CPU_S = 0.005  # a small web page
PAUSE_S = 0.05
LIFETIME_S = 120  # both end by themselves, even if nobody stops them


def server() -> None:
    with socket.create_server((HOST, 0)) as listener:
        Path("port.new").write_text(str(listener.getsockname()[1]))
        Path("port.new").rename("port")
        with listener.accept()[0] as connection:
            while request := connection.recv(1):
                end = time.process_time() + REQUEST_CPU_S
                while time.process_time() < end:
                    pass
                connection.sendall(request)


def client() -> None:
    address = HOST, int(Path("port").read_text())
    deadline = time.monotonic() + LIFETIME_S
    with socket.create_connection(address) as connection, open("requests", "a", 1) as log:
        answered = time.monotonic()
        while answered < deadline and not Path("stop").exists():
            # From when the request is due, so that the time a client is frozen counts too.
            due = answered + PAUSE_S
            time.sleep(PAUSE_S)
            connection.sendall(b"?")
            if not connection.recv(1):
                sys.exit("the server hung up")
            answered = time.monotonic()
            print(answered - due, file=log)


if __name__ == "__main__":
    socket.setdefaulttimeout(LIFETIME_S)
    {"server": server, "client": client}[sys.argv[1]]()
