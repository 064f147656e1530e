"""The commands that act on jobs, and who may give them."""

from collections.abc import Callable

from governor.api.api import Reply, Request
from governor.core.job import Job, Slot, State
from governor.jobs.registry import Registry
from governor.linux import timer
from governor.linux.endings import OVER_WITHIN_S

CONFIRM_S = 2.0


def _select(
    registry: Registry, request: Request, viewer: int | None
) -> tuple[list[Job], list[str]]:
    """Return the jobs named, with those inside them, and a message for each wrong name."""
    problems = []
    named = [registry.jobs[id_] for id_ in request.ids if id_ in registry.jobs]
    for id_ in request.ids:
        if id_ not in registry.jobs:
            problems.append(f"there is no job {id_}; `governor queue` lists them")
    builds = set(request.builds)
    named += [job for job in registry.jobs.values() if job.build in builds]
    for build in builds - {job.build for job in named}:
        problems.append(f"there is no build {build}; `governor queue` lists them")
    if request.everything or request.uid is not None:
        uid = viewer if request.uid is None else request.uid
        theirs = (job for job in registry.jobs.values() if uid in (None, job.uid))
        # Nobody asked for a heavy process to be a job, so nobody expects `rm --all` to end it.
        named += [job for job in theirs if not (job.heavy and request.operation == "rm")]
    for job in named:
        if viewer not in (None, job.uid):
            problems.append(f"job {job.pid} is not yours; ask its owner or an admin")
    allowed = [job for job in named if viewer in (None, job.uid)]
    return registry.with_inner(allowed), problems


async def _not_done(jobs: list[Job], is_done: Callable[[Job], bool], seconds: float) -> list[Job]:
    await timer.until(lambda: all(map(is_done, jobs)), seconds)
    return [job for job in jobs if not is_done(job)]


async def remove(registry: Registry, request: Request, viewer: int | None) -> Reply:
    jobs, problems = _select(registry, request, viewer)
    for job in jobs:
        if not job.removed:
            registry.remove(job)
    for job in await _not_done(jobs, lambda job: job not in registry, OVER_WITHIN_S):
        problems.append(
            f"job {job.pid} has not ended; it is in the kernel, or runs as another user"
        )
    return Reply(len(jobs), problems, [job.pid for job in jobs])


def note_ending(registry: Registry, request: Request, uid: int) -> None:
    """Record why the owner's side is about to end a job."""
    for job in filter(None, map(registry.jobs.get, request.ids)):
        if uid in (0, job.uid):
            registry.note_ending(job, request.outcome)


async def freeze(registry: Registry, request: Request, viewer: int | None) -> Reply:
    registry.freezer.check_hold()
    jobs, problems = _select(registry, request, viewer)
    problems += await hold(registry, jobs, request.ids, by_owner=viewer is not None)
    return Reply(len(jobs), problems)


async def hold(registry: Registry, jobs: list[Job], named: list[int], by_owner: bool) -> list[str]:
    """Return a message for each job that goes on running."""
    problems = []
    for job in jobs:
        registry.notice_launch(job)
        if job.state is State.REMOTE:
            if job.pid in named:
                problems.append(
                    f"job {job.pid} is in Slurm, and cannot be frozen; `governor rm` cancels it"
                )
        elif not job.removed and not registry.hold(job, by_owner):
            problems.append(f"job {job.pid} runs, as {job.reason}; see the spool's `errors`")

    def is_done(job: Job) -> bool:
        return job not in registry.paused or registry.freezer.is_frozen(job)

    for job in await _not_done(jobs, is_done, CONFIRM_S):
        problems.append(f"job {job.pid} is held, but will freeze only when it leaves the kernel")
    return problems


async def thaw(registry: Registry, request: Request, viewer: int | None) -> Reply:
    """Run jobs now or, for an owner who is no admin, only end that owner's holds."""
    jobs, problems = _select(registry, request, viewer)
    count = 0
    for job in jobs:
        if viewer is None:
            registry.admit(job, "thawed by an admin", pin=True)
            if job.lacks_gpus and job.pid in request.ids:
                problems.append(f"job {job.pid} starts only when it has a free GPU")
        elif job.state is State.HELD and job.held_by_owner:
            registry.end_hold(job)
        else:
            if job.state is State.HELD:
                problems.append(f"an admin holds job {job.pid}, so only an admin may thaw it")
            elif job.pid in request.ids and job.state in (State.QUEUED, State.FROZEN):
                problems.append(f"job {job.pid} is not held; only an admin may run it out of turn")
            continue
        count += 1
    return Reply(count, problems)


def _move_among_own(registry: Registry, own: list[Job], moving: list[Job], position: int) -> None:
    """Reorder one user's waiting jobs. Between them they keep the turns that they had."""
    slots = [job.slot for job in own]
    chosen = set(moving)
    order = [job for job in own if job not in chosen]
    order[position - 1 : position - 1] = moving
    for job, before, slot in zip(order, own, slots, strict=True):
        if job is not before:
            job.slot = slot
            registry.note_change(job)


def move(registry: Registry, order: list[Job], request: Request, viewer: int | None) -> Reply:
    """Fix the order up to the job's new position; fair shares go on deciding the rest."""
    named, problems = _select(registry, request, viewer)
    chosen = {job for job in named if job.pid in request.ids or job.build in request.builds}
    moving = [job for job in order if job in chosen]
    if not moving:
        return Reply(problems=problems or ["only a queued or frozen job has a place to change"])
    if viewer is not None:
        own = [job for job in order if job.uid == viewer]
        _move_among_own(registry, own, moving, request.position)
        return Reply(len(moving), problems)
    placed = sum(job.slot.position is not None for job in order if job not in chosen)
    order = [job for job in order if job not in chosen]
    order[request.position - 1 : request.position - 1] = moving
    fixed = max(request.position - 1, placed) + len(moving)
    for position, other in enumerate(order[:fixed]):
        if other.slot.position != position:
            other.slot = Slot(other.terminal, other.order, position)
            registry.note_change(other)
    return Reply(len(moving))


BY_OPERATION = {"rm": remove, "freeze": freeze, "thaw": thaw}
