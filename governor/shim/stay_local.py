"""Reasons why a job must stay on this machine, and cannot overflow to Slurm."""

import os
import shlex
from collections.abc import Iterable

MAX_SCRIPT = 100_000  # bytes; the kernel allows one argument 128 KiB
ON_EVERY_NODE = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/etc",
    "/opt",
    "/dev/null",
    "/dev/zero",
    "/dev/urandom",
)
STREAMS = ("/dev/stdin", "/dev/stdout", "/dev/stderr")

ALL = (
    UNSHARED := "its directory is not shared",
    DESCRIPTORS := "it holds descriptors besides the standard three, or uses a jobserver",
    LOCAL_FILE := "an argument names a file that is not shared",
    IN_SLURM := "it is inside a Slurm job already",
    TOO_LONG := "its arguments are too long",
    NO_CLAIM := "it has no shared directory that it may write to",
)


def is_under(path: str, directories: Iterable[str]) -> bool:
    """Whether `path`, which has no symbolic links in it, is in one of the directories."""
    tops = (os.path.realpath(directory).rstrip("/") + "/" for directory in directories)
    return path.startswith("/") and any(f"{path}/".startswith(top) for top in tops)


def _names_local_file(argument: str, shared: list[str]) -> bool:
    """Look for a local path, such as `/tmp/in`, `-o/tmp/out` or `--log=/tmp/log`."""
    after_option = argument[2:] if argument.startswith("-") else ""
    for word in {argument, argument.partition("=")[2], after_option}:
        if word and word not in STREAMS and len(word) < 4096:
            path = os.path.realpath(word)
            directory = os.path.dirname(path)
            is_path = os.path.exists(path) or (directory != "/" and os.path.isdir(directory))
            if is_path and path != "/" and not is_under(path, [*shared, *ON_EVERY_NODE]):
                return True
    return False


def reason(argv: list[str], shared: list[str]) -> str | None:
    """Say why the calling process must stay local, if it must."""
    if not is_under(os.path.realpath("/proc/self/cwd"), shared):
        return UNSHARED
    # The listing's own descriptor has been closed by the time that it is looked at.
    held = {
        name for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")
    }
    if held != {"0", "1", "2"} or "jobserver-auth=fifo" in os.environ.get("MAKEFLAGS", ""):
        return DESCRIPTORS
    if "SLURM_JOB_ID" in os.environ:
        return IN_SLURM
    if len(os.fsencode(shlex.join(argv))) > MAX_SCRIPT:
        return TOO_LONG
    return LOCAL_FILE if any(_names_local_file(argument, shared) for argument in argv) else None
