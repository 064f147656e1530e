"""pool.py MIB WORKERS: a multiprocessing pool whose workers all read one shared array."""

import mmap
import multiprocessing
import sys
import time
import zlib

size, workers = (int(word) for word in sys.argv[1:])
array = mmap.mmap(-1, size << 20)
while array.tell() < len(array):
    array.write(b"x" * 2**20)


def checksum(_):
    found = zlib.adler32(array)
    time.sleep(1)
    return found


with multiprocessing.get_context("fork").Pool(workers) as pool:
    time.sleep(0.5)
    assert len(set(pool.map(checksum, range(workers), chunksize=1))) == 1
