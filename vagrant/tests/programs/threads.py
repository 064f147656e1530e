"""Keep a number of threads busy. Hashing lets them all run at once."""

import hashlib
import sys
import threading


def work() -> None:
    block = bytes(2**20)
    while True:
        hashlib.sha256(block)


for _ in range(int(sys.argv[1])):
    threading.Thread(target=work).start()
