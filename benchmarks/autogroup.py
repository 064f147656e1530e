"""Lowers a whole Unix session, as `echo 19 > /proc/self/autogroup` in its terminal does."""

import os
from pathlib import Path

from benchmarks.cgroups import cgroup_of
from benchmarks.report import Unavailable
from benchmarks.sandbox import Sandbox

SWITCH = Path("/proc/sys/kernel/sched_autogroup_enabled")


def need_autogroups() -> None:
    if not SWITCH.exists() or SWITCH.read_text().strip() != "1":
        raise Unavailable(f"autogroups are off; they need {SWITCH} to be 1")
    if _under_cpu_controller():
        raise Unavailable("autogroups do not apply in a cgroup that has the cpu controller")


def _under_cpu_controller() -> bool:
    if v1 := cgroup_of(os.getpid(), "cpu"):
        return not (v1 / "release_agent").exists()  # only the true root has this file
    v2 = cgroup_of(os.getpid())
    return v2 is not None and any((above / "cpu.weight").exists() for above in (v2, *v2.parents))


def lower(box: Sandbox, leader: int) -> None:
    """Lowers the session that a process of the sandbox leads."""
    assert os.getsid(leader) == leader != os.getsid(0)

    def written() -> bool:
        try:
            Path(f"/proc/{leader}/autogroup").write_text("19")
        except BlockingIOError:  # without CAP_SYS_ADMIN, the machine gets 10 writes a second
            return False
        return True

    box.wait_until(written, "a turn to lower an autogroup")
