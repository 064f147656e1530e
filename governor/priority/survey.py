"""A look at the processes that are not jobs. It reads each of them, so it runs in a thread."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from governor.linux import proc, sockets, tty
from governor.linux.job_control import BUILD_TOOLS
from governor.priority.cpu_groups import Group

BACKGROUND_NICE = 10  # what plain `nice` gives
NEW_S = 0.2  # a process younger than this may be a shim on its way to becoming a job
PASSING_S = 1.0  # one younger than this, beside jobs, is taken for a step of their build
WORKING_ABOVE = 0.02  # CPUs
BYSTANDER_KEPT_S = 5.0  # after it was last seen to work


@dataclass
class Survey:
    groups: Collection[Group] = ()  # that were searched for bystanders
    bystanders: set[Group] = field(default_factory=set)
    runnable: int = 0  # threads, of the processes that are neither new nor part of a build
    background: int = 0  # how many of those threads have a low priority
    cost: float = 0.0  # the CPU seconds that it took


def _is_background(process: proc.Process) -> bool:
    with suppress(OSError):
        if os.sched_getscheduler(process.pid) & ~os.SCHED_RESET_ON_FORK == os.SCHED_IDLE:
            return True
    return process.nice >= BACKGROUND_NICE


def _outside(pids: Iterable[int], jobs: set[int]) -> dict[int, proc.Process]:
    """Return the processes that are not the kernel's, nor jobs or their descendants."""
    inside, outside = set(jobs), dict[int, proc.Process]()
    found = filter(None, (proc.find(pid) for pid in pids if pid not in jobs))
    for process in sorted(found, key=lambda each: (each.start, each.pid)):
        above = (each.pid for each in proc.ancestors(process))  # for a parent not among `pids`
        if process.is_kernel or process.parent in inside:
            inside.add(process.pid)
        elif process.parent in outside or jobs.isdisjoint(above):
            outside[process.pid] = process
        else:
            inside.add(process.pid)
    return outside


class Surveyor:
    def __init__(self) -> None:
        self.before: dict[int, proc.Process] = {}
        self.before_at = 0.0
        self.runnable: dict[int, int] = {}
        self.worked_at: dict[Group, float] = {}

    def take(self, jobs: set[int], groups: Collection[Group], now: float, is_alone: bool) -> Survey:
        """Find other work, and the groups where lowering the jobs would slow something else.

        While the jobs are alone at work, only their own sessions need reading.
        """
        began, by_session = time.thread_time(), {g.session: g for g in groups if g.session}
        pids = (pid for pid in psutil.pids() if not is_alone or proc.session(pid) in by_session)
        outside = _outside(pids, jobs)
        survey, listeners = Survey(groups), sockets.Listeners()
        runnable = {}
        for pid, process in outside.items():
            group = by_session.get(process.session)  # the job tree has nothing but jobs
            age = proc.age(process.start)
            used = process.own_cpu - self.before.get(pid, process).own_cpu
            if group and (process.name in BUILD_TOOLS or process.stopped):
                continue
            if group and (tty.is_interactive(process) or listeners.include(pid)):
                survey.bystanders.add(group)
            if age < (PASSING_S if group else NEW_S) or pid == os.getpid():
                continue
            # Reading every thread is slow, and one that slept and has used no CPU still sleeps.
            if used or process.threads == 1 or self.runnable.get(pid, 1):
                runnable[pid] = proc.thread_states(process).count("R")
            threads = runnable.setdefault(pid, 0)
            survey.runnable += threads
            if threads and _is_background(process):
                survey.background += threads
            enough = max(WORKING_ABOVE * (now - self.before_at), 1.5 / proc.TICKS_PER_S)
            if group and (used >= enough or (threads and self.runnable.get(pid))):
                self.worked_at[group] = now
        self.worked_at = {g: at for g, at in self.worked_at.items() if now - at < BYSTANDER_KEPT_S}
        survey.bystanders.update(self.worked_at)
        self.before, self.before_at, self.runnable = outside, now, runnable
        survey.cost = time.thread_time() - began
        return survey
