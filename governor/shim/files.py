"""Reading and writing the kernel's files, at a third of the cost of `open()`."""

import posix

CHUNK = 16384  # bytes
# EPERM, ENOENT, ESRCH, EACCES and ENODEV: the process or cgroup has gone, or is hidden from us.
UNAVAILABLE = (1, 2, 3, 13, 19)


def read(path: bytes | str, limit: int = 2**30) -> bytes:
    """Return up to `limit` bytes of a file, or nothing if it has gone or is hidden."""
    try:
        descriptor = posix.open(path, posix.O_RDONLY)
        try:
            parts = []
            while limit and (part := posix.read(descriptor, min(limit, CHUNK))):
                parts.append(part)
                limit -= len(part)
            return b"".join(parts)
        finally:
            posix.close(descriptor)
    except OSError as error:
        if error.errno not in UNAVAILABLE:
            raise
        return b""


def write(path: bytes | str, content: bytes) -> None:
    descriptor = posix.open(path, posix.O_WRONLY)
    try:
        posix.write(descriptor, content)
    finally:
        posix.close(descriptor)
