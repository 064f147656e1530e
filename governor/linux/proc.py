"""Reading and signalling single processes.

psutil would do, at several times the cost; these reads run for every job many times a second.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from governor.linux import pidfd
from governor.shim.files import read

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
PF_FORKNOEXEC, PF_KTHREAD = 0x40, 0x00200000
THIS_BOOT = read("/proc/sys/kernel/random/boot_id").decode().strip()
MAX_DEPTH = 64  # of ancestors looked at, so that a deep chain cannot make one request slow


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    terminal: int
    foreground_group: int
    is_kernel: bool
    cpu: float  # seconds, with those of the children that it has waited for
    own_cpu: float
    nice: int
    threads: int
    start: int
    rss: int  # bytes, with mapped files
    image: int  # changes at an exec
    ignored: int  # a mask of signals
    is_fork: bool  # it has not made an exec, so it may still share its parent's pages
    faults: int

    @property
    def stopped(self) -> bool:
        return self.state == "T"


class Credentials(NamedTuple):
    real: int
    effective: int
    saved: int
    groups: list[int]


def bit(number: int) -> int:
    return 1 << (number - 1)


def _image(fields: list[bytes]) -> int:
    """Combine the addresses of the code's start and end, and of the stack."""
    return int(fields[23]) ^ int(fields[24]) ^ int(fields[25])


def find(pid: int, start: int | None = None) -> Process | None:
    """Return the live process with this pid, if it is the one that started at `start`."""
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(b")")
    f = tail.split()
    # A process whose first thread has exited shows as a zombie while the others work on.
    if not f or (f[0] in b"ZX" and f[17] in b"01") or start not in (None, int(f[19])):
        return None
    return Process(
        pid,
        head.partition(b"(")[2].decode(errors="backslashreplace"),
        f[0].decode(),
        int(f[1]),
        int(f[2]),
        int(f[3]),
        int(f[4]),
        int(f[5]),
        bool(int(f[6]) & PF_KTHREAD),
        (int(f[11]) + int(f[12]) + int(f[13]) + int(f[14])) / TICKS_PER_S,
        (int(f[11]) + int(f[12])) / TICKS_PER_S,
        int(f[16]),
        int(f[17]),
        int(f[19]),
        int(f[21]) * PAGE_SIZE,
        _image(f),
        int(f[30]),
        bool(int(f[6]) & PF_FORKNOEXEC),
        int(f[7]) + int(f[9]),
    )


def is_in_exec(process: Process) -> bool:
    """Whether it is in an exec or an exit, or has made an exec since it was read.

    Its arguments and environment may then have seemed empty.
    """
    f = read(f"/proc/{process.pid}/stat").rpartition(b")")[2].split()
    if not f or f[0] in b"ZX" or process.is_kernel:
        return False
    return f[23] == b"0" or _image(f) != process.image


def entries(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def thread_states(process: Process) -> str:
    if process.threads == 1:
        return process.state
    tasks = f"/proc/{process.pid}/task"
    lines = (read(f"{tasks}/{thread}/stat") for thread in entries(tasks))
    return b"".join(line.rpartition(b")")[2][1:2] for line in lines).decode()


def field(status: bytes, name: bytes) -> list[bytes]:
    """Return the words of a line such as `Uid: 0 0 0 0`. It must not be the first line."""
    return status.partition(b"\n" + name + b":")[2].partition(b"\n")[0].split()


def size(status: bytes, *names: bytes) -> int:
    """Return the bytes in lines such as `VmSwap: 4 kB`, taken together."""
    return sum(int(kib) for name in names for kib in field(status, name)[:1]) * 1024


def credentials(pid: int) -> Credentials | None:
    status = read(f"/proc/{pid}/status")
    if not status:
        return None
    real, effective, saved, _ = map(int, field(status, b"Uid"))
    groups = [*field(status, b"Gid")[1:2], *field(status, b"Groups")]
    return Credentials(real, effective, saved, [int(group) for group in groups])


def pending_signals(pid: int) -> int:
    status = read(f"/proc/{pid}/status")
    own, shared = status.find(b"\nSigPnd:\t") + 9, status.find(b"\nShdPnd:\t") + 9
    return int(status[own : own + 16], 16) | int(status[shared : shared + 16], 16) if status else 0


def is_stop_sent(pid: int) -> bool:
    """Whether a SIGSTOP from kill(2) is pending. gdb leaves one too, but for a single thread."""
    shared = field(read(f"/proc/{pid}/status"), b"ShdPnd")
    return bool(shared and int(shared[0], 16) & bit(signal.SIGSTOP))


def ancestors(process: Process) -> Iterator[Process]:
    for _ in range(MAX_DEPTH):
        parent = find(process.parent) if process.parent > 1 else None
        if parent is None:
            return
        yield (process := parent)


def children(pid: int) -> list[int]:
    """Return the children of a process's first thread, oldest first."""
    return list(map(int, read(f"/proc/{pid}/task/{pid}/children").split()))


def with_descendants(
    roots: Iterable[Process], is_inside: Callable[[Process, Process], bool]
) -> list[Process]:
    """Return processes and those below them, parents first, as far as `is_inside(parent, child)`.

    While some of a process's children end, the kernel's list can lack another.
    """
    found = {root.pid: root for root in roots}
    parents = list(found.values())
    for parent in parents:
        tasks = f"/proc/{parent.pid}/task"
        for thread in entries(tasks) if parent.threads > 1 else [str(parent.pid)]:
            for pid in map(int, read(f"{tasks}/{thread}/children").split()):
                if pid not in found and (child := find(pid)) and is_inside(parent, child):
                    parents.append(found.setdefault(pid, child))
    return sorted(parents, key=lambda each: each.start)


def everything(without: Container[int] = ()) -> list[Process]:
    pids = map(int, filter(str.isdecimal, entries("/proc")))
    return [process for pid in pids if pid not in without and (process := find(pid))]


def is_in_first_pid_namespace() -> bool:
    return link(os.getpid(), "ns/pid") == "pid:[4026531836]"  # PROC_PID_INIT_INO


def link(pid: int, name: str) -> str:
    """Return where a link such as `exe` or `fd/0` leads, or nothing if it is gone or hidden."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def working_directory(pid: int) -> str:
    return os.fsencode(link(pid, "cwd")).decode(errors="backslashreplace")


def open_handle(pid: int, start: int) -> int | None:
    """Return a pidfd for exactly this process."""
    try:
        handle = pidfd.open_process(pid)
    except (ProcessLookupError, FileNotFoundError):
        return None
    if find(pid, start):
        return handle
    os.close(handle)
    return None


def may_signal(uid: int, pid: int) -> bool:
    """Apply kill(2)'s rule. A job can run `sudo`, and its owner must not reach that through us."""
    who = credentials(pid)
    return who is not None and uid in (0, who.real, who.saved)


def send(pid: int, start: int, *numbers: int) -> None:
    """Signal a process, unless it has gone; never whoever has its pid now."""
    handle = open_handle(pid, start) if find(pid, start) else None
    if handle is not None:
        with suppress(ProcessLookupError, PermissionError):
            for number in numbers:
                pidfd.send_signal(handle, number)
        os.close(handle)


def ticks_now() -> int:
    """Return the `start` of a process that begins now."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * TICKS_PER_S // 10**9


def age(start: int) -> float:
    """Return the seconds since a process started."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start / TICKS_PER_S


def smoothed_load(before: float, cpu: float, seconds: float) -> float:
    """Return the CPUs used over about the last second, after `cpu` more in so many `seconds`."""
    return before + (cpu / max(seconds, 1e-3) - before) * -math.expm1(-seconds)


def epoch_of(start: int) -> float:
    return time.time() - age(start)


def newest_pid() -> int:
    return int(read("/proc/loadavg").split()[-1])


def exists(pid: int) -> bool:
    """Whether this is a process. /proc would also answer for a thread."""
    try:
        os.close(pidfd.open_process(pid))
    except OSError:
        return False
    return True


def session(pid: int) -> int:
    """Return 0 if the process has gone, or its session is outside our pid namespace."""
    with suppress(OSError):
        return os.getsid(pid)
    return 0


def short_name(pid: int) -> bytes:
    return read(f"/proc/{pid}/comm").removesuffix(b"\n")


def arguments(pid: int, limit: int) -> list[bytes]:
    return read(f"/proc/{pid}/cmdline", limit).removesuffix(b"\0").split(b"\0")


def environment(pid: int) -> list[bytes]:
    return read(f"/proc/{pid}/environ", 2**20).split(b"\0")


def written(pid: int) -> int:
    """Return the bytes that a process has written, with the children that it has waited for."""
    return sum(map(int, field(read(f"/proc/{pid}/io"), b"wchar")))


def cgroups(pid: int) -> bytes:
    return read(f"/proc/{pid}/cgroup")


def shield_from_oom_killer() -> None:
    with suppress(PermissionError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"-900")  # as systemd's own services do; lowering it takes CAP_SYS_RESOURCE
