"""Where the spool is, and whether to trust it. Built-in modules only."""

import posix

SYSTEM_SPOOL = b"/run/governor"
MESSAGE_SOCKET = b"msgsock"
CONTROL_SOCKET = b"cntrlsock"
GUARDIAN_FIFO = b"guardian"  # a byte written to it has the guardian check on the daemon
RESCUE_COMMAND = b"rescue"  # the command that lets jobs go, its words separated by NULs
ANCHOR_COMMAND = b"anchor"  # the same for a login's anchor, while the daemon wants those
INSTALLED = b"installed"  # present if `governor install` has set up this spool's daemon
NO_CGROUPS = b"nocgroups"  # tells the shims of earlier releases not to make their own cgroups
MAX_SPOOL_PATH = 107 - len(b"/" + CONTROL_SOCKET)  # sun_path holds 108 bytes with its NUL


class UnusableSpool(Exception):
    """Says why, and what to do about it."""


def user_spool() -> bytes:
    uid = posix.geteuid()
    # After `su`, XDG_RUNTIME_DIR can still name the previous user's directory.
    for runtime in (posix.environ.get(b"XDG_RUNTIME_DIR", b""), b"/run/user/%d" % uid):
        try:
            if runtime.startswith(b"/") and posix.stat(runtime).st_uid == uid:
                return runtime + b"/governor"
        except OSError:
            continue
    shared = b"/dev/shm" if posix.access(b"/dev/shm", posix.W_OK) else b"/tmp"
    return b"%s/governor-%d" % (shared, uid)


def spools() -> list[bytes]:
    """Return the spools to try, in order."""
    chosen = posix.environ.get(b"GOVERNOR_SPOOL")
    return [chosen] if chosen else [SYSTEM_SPOOL, user_spool()]


def _may_be_roots(spool: bytes, owner: int) -> bool:
    """Whether a spool may be root's, as seen from inside a user namespace.

    There root shows as uid 65534, as the owner of /proc does. So does every other stranger, who
    could have made the default spool in /dev/shm or /tmp.
    """
    return owner == posix.stat(b"/proc").st_uid and spool != user_spool()


def check_spool(spool: bytes) -> int:
    """Return a spool's owner, or refuse it. Others could pose as the daemon, or plant records."""
    name = repr(spool.decode(errors="replace"))
    if len(spool) > MAX_SPOOL_PATH:
        raise UnusableSpool(
            f"the spool path {name} is too long for a socket; "
            f"set GOVERNOR_SPOOL to one of at most {MAX_SPOOL_PATH} bytes"
        )
    status = posix.stat(spool)
    if status.st_uid not in (0, posix.geteuid()) and not _may_be_roots(spool, status.st_uid):
        raise UnusableSpool(
            f"the spool {name} belongs to another user (uid {status.st_uid}); "
            "set GOVERNOR_SPOOL to a directory of your own"
        )
    if status.st_mode & 0o022:
        raise UnusableSpool(f"other users can write to the spool {name}; run `chmod go-w` on it")
    return status.st_uid


def digest(data: bytes) -> bytes:
    """Return a short fingerprint that guards against accidents. hashlib is slow to import."""
    return b"%012x" % (int.from_bytes(data) % 0x9E3779B97F51)  # a prime far from any power of two
