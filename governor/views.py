"""What the daemon shows of its jobs, and to whom."""

import time
from typing import Any

from governor import proc, text, users
from governor.job import Job, State
from governor.registry import Registry

View = dict[str, Any]


def in_order(registry: Registry) -> list[Job]:
    """Running jobs, waiting ones as they will run, then those that wait for a person."""
    running = sorted(registry.policy.running.values(), key=lambda job: job.rank)
    listed = [*running, *registry.policy.order()]
    return listed + sorted(set(registry.jobs.values()) - set(listed), key=lambda job: job.rank)


def reason(registry: Registry, job: Job, now: float) -> str:
    if job.state is State.HELD:
        return "held by an admin, until `governor ctl thaw`"
    if job.slurm_id:
        return f"Slurm job {job.slurm_id}"
    if job.state in (State.RUNNING, State.REMOTE):
        return registry.why.get(job, "")
    if job.suspended:
        return "stopped by its user"
    local = f"; stays local, as {job.stays_local}" if job.stays_local else ""
    return registry.policy.reason(job, now) + local


def censored(view: View, viewer: int | None) -> View:
    """Others see only the program's name. `viewer` is None for an admin."""
    if viewer in (None, view["uid"]):
        return view
    return {**view, "argv": [view["program"]], "folder": None}


def describe(job: Job, now: float) -> View:
    remote = job.time_in(State.REMOTE, now)
    return {
        "id": job.pid,
        "pid": job.pid,
        "uid": job.uid,
        "user": users.name(job.uid),
        "program": job.program,
        "argv": job.argv,
        "folder": job.folder,
        "started": round(proc.epoch_of(job.start), 2),
        "build": job.build,
        "waited": round(job.time_in(State.QUEUED, now) + (0 if job.slurm_id else remote), 3),
        "ran": round(job.time_in(State.RUNNING, now) + (remote if job.slurm_id else 0), 3),
        "frozen": round(job.time_in(State.FROZEN, now) + job.time_in(State.HELD, now), 3),
        "cpu": round(job.cpu, 3),
        "peak_memory": job.peak_memory,
        "slurm_id": job.slurm_id,
    }


def queue(registry: Registry, viewer: int | None) -> list[View]:
    now = time.monotonic()
    views = []
    for job in in_order(registry):
        view = describe(job, now)
        view.update(state=job.state.value, reason=reason(registry, job, now), cgroup=job.cgroup)
        view.update(load=round(registry.policy.demand(job), 2))
        views.append(censored(view, viewer))
    return views


def listing(registry: Registry) -> bytes:
    """The spool's `list` file, which everyone may read."""
    lines = (
        text.printable(f"{job.pid} {users.name(job.uid)} {job.state} {job.program}") + "\n"
        for job in in_order(registry)
    )
    return "".join(lines).encode()
