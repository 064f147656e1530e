"""What the daemon shows of itself and its jobs, and to whom."""

import time
from collections import Counter
from typing import Any

from governor.api.backlogs import Backlogs
from governor.core import text
from governor.core.job import Job, State
from governor.jobs.registry import Registry
from governor.jobs.scheduler import Scheduler
from governor.jobs.tickets import Tickets
from governor.linux import users
from governor.policy.model import MACHINE
from governor.report import history

View = dict[str, Any]
HIDDEN = ("folder", "delay", "name")


def as_seen_by(viewer: int | None, view: View) -> View:
    """Hide all but the program's name from other users. `viewer` is None for an admin."""
    if viewer in (None, view["uid"]):
        return view
    return {**view, "argv": [view["program"]], "cause": "", **dict.fromkeys(HIDDEN)}


class Reports:
    def __init__(
        self, registry: Registry, tickets: Tickets, scheduler: Scheduler, backlogs: Backlogs
    ) -> None:
        self.registry, self.tickets = registry, tickets
        self.scheduler = scheduler
        self.backlogs = backlogs

    def jobs(self) -> list[Job]:
        return [*self.registry.jobs.values(), *self.tickets.jobs]

    def _in_order(self) -> list[Job]:
        """List running jobs, waiting ones as they will run, then those that wait for a person."""
        listed = [
            *sorted(self.scheduler.policy.running, key=lambda job: job.order),
            *self.scheduler.policy.order(),
        ]
        rest = set(self.jobs()) - set(listed)
        return listed + sorted(rest, key=lambda job: job.order)

    def reason(self, job: Job) -> str:
        if job.state is State.HELD:
            who = "its owner" if job.held_by_owner else "an admin"
            return f"held by {who}, until `governor ctl thaw`"
        if job.slurm_id:
            return f"Slurm job {job.slurm_id}"
        if job.state in (State.RUNNING, State.REMOTE) or job.out_of_room:
            return job.reason
        if job.suspended:
            return "stopped by its user"
        local = f"; stays local, as {job.stays_local}" if job.stays_local else ""
        return self.scheduler.policy.reason(job, time.monotonic()) + local

    def describe(self, job: Job) -> View:
        view = history.describe(job, time.monotonic())
        view.update(state=job.state.value, reason=self.reason(job), cgroup=job.cgroup)
        view.update(load=round(self.scheduler.policy.demand(job), 2))
        view.update(held_by_admin=job.is_held_by_admin)
        return view

    def queue(self, viewer: int | None) -> list[View]:
        return [as_seen_by(viewer, self.describe(job)) for job in self._in_order()]

    def listing(self) -> bytes:
        """Return the spool's `list` file, which everyone may read."""
        lines = (
            text.printable(f"{job.pid} {users.name(job.uid)} {job.state} {job.program}") + "\n"
            for job in self._in_order()
            if not job.is_ticket
        )
        return "".join(lines).encode()

    def figures(self) -> View:
        """Return the limits, measurements and counts for `ctl status` and the metrics."""
        load = self.scheduler.load()  # first, since it may take a new sample
        limits, sample = self.scheduler.policy.limits, self.scheduler.latest
        held, reserved = self.scheduler.policy.memory_use()
        states = Counter(job.state for job in self.jobs())
        backlogs = self.backlogs.listed()
        for backlog in backlogs:
            states[State.HELD if backlog["held"] else State.QUEUED] += backlog["jobs"]
        return {
            "limit": limits.load,
            "max_time": limits.max_time,
            "interval": limits.interval,
            "load": round(load, 2),
            "memory_free": sample.free.get(MACHINE, 0),
            "memory_held": held,
            "memory_reserved": reserved,
            "memory_pressure": round(sample.memory_pressure, 3),
            "io_pressure": round(sample.io_pressure, 3),
            "jobs": {state.value: states[state] for state in State},
            "backlogs": backlogs,
        }
