"""The commands that act on jobs, and who may give them."""

from collections.abc import Callable
from typing import NamedTuple

from governor.api.api import Reply, Request
from governor.core.job import Job, Slot, State
from governor.jobs.registry import Registry
from governor.jobs.tickets import Tickets
from governor.linux import timer
from governor.linux.endings import OVER_WITHIN_S
from governor.report.history import id_of

CONFIRM_S = 2.0
LONGEST_ENDING_S = 300.0  # after this, a long `--kill-after` has to take turns again


class Jobs(NamedTuple):
    """All jobs, whether they have a process or not."""

    registry: Registry
    tickets: Tickets

    def all(self) -> list[Job]:
        return [*self.registry.jobs.values(), *self.tickets.jobs]

    def keeper(self, job: Job) -> Registry | Tickets:
        return self.tickets if job.is_ticket else self.registry


def _named(jobs: Jobs, request: Request) -> tuple[list[Job], list[str]]:
    """Return the jobs that a request gives one by one, and a message for each wrong id."""
    by_pid, labels = jobs.registry.jobs, set(request.labels)
    batch = [job for job in jobs.all() if job.batch] if labels or request.batch else []
    by_id = {f"{job.uid}/{str(job.batch).partition('.')[0]}": job for job in batch}
    named = [by_pid[id_] for id_ in request.ids if id_ in by_pid]
    named += [by_id[id_] for id_ in request.batch if id_ in by_id]
    named += [job for job in batch if job.batch in labels]
    missing: list[object] = [id_ for id_ in request.ids if id_ not in by_pid]
    for uid, _, id_ in (each.partition("/") for each in request.batch if each not in by_id):
        missing.append(f"{id_} among the running and next jobs of user {uid}")
    return named, [f"there is no job {id_}; `governor queue` lists them" for id_ in missing]


def _select(jobs: Jobs, request: Request, viewer: int | None) -> tuple[list[Job], list[str]]:
    """Return the jobs named, with those inside them, and a message for each wrong name."""
    registry, (named, problems) = jobs.registry, _named(jobs, request)
    builds = set(request.builds)
    named += [job for job in registry.jobs.values() if job.build in builds]
    for build in builds - {job.build for job in named}:
        problems.append(f"there is no build {build}; `governor queue` lists them")
    if request.everything or request.uid is not None:
        uid = viewer if request.uid is None else request.uid
        theirs = (job for job in jobs.all() if uid in (None, job.uid))
        # Nobody asked for a heavy process to be a job, so nobody expects `rm --all` to end it.
        named += [job for job in theirs if not (job.heavy and request.operation == "rm")]
    for job in named:
        if viewer not in (None, job.uid):
            problems.append(f"job {id_of(job)} is not yours; ask its owner or an admin")
    allowed = [job for job in named if viewer in (None, job.uid)]
    return registry.with_inner(allowed), problems


async def _not_done(jobs: list[Job], is_done: Callable[[Job], bool], seconds: float) -> list[Job]:
    await timer.until(lambda: all(map(is_done, jobs)), seconds)
    return [job for job in jobs if not is_done(job)]


async def remove(jobs: Jobs, request: Request, viewer: int | None) -> Reply:
    chosen, problems = _select(jobs, request, viewer)
    for job in chosen:
        if not job.removed:
            jobs.keeper(job).remove(job)
    for job in await _not_done(chosen, lambda job: job not in jobs.keeper(job), OVER_WITHIN_S):
        why = "it is in the kernel, or runs as another user"
        why = "its runner does not answer" if job.is_ticket else why
        problems.append(f"job {id_of(job)} has not ended; {why}")
    return Reply(len(chosen), problems, list(map(id_of, chosen)))


def note_ending(registry: Registry, request: Request, uid: int, is_admin: bool) -> None:
    """Record why the owner's side is about to end a job, and let it run so that it can clean up."""
    for job in filter(None, map(registry.jobs.get, request.ids)):
        if uid in (0, job.uid):
            may_run = is_admin or not job.is_held_by_admin
            if job.batch and job.has_run and may_run and not job.ended_as:
                seconds = min(request.kill_after, LONGEST_ENDING_S)
                registry.spare(job, "it is being ended", seconds)
            registry.note_ending(job, request.outcome)


async def freeze(jobs: Jobs, request: Request, viewer: int | None) -> Reply:
    jobs.registry.freezer.check_hold()
    chosen, problems = _select(jobs, request, viewer)
    problems += await hold(jobs, chosen, _named(jobs, request)[0], by_owner=viewer is not None)
    return Reply(len(chosen), problems)


async def hold(jobs: Jobs, chosen: list[Job], named: list[Job], by_owner: bool) -> list[str]:
    """Return a message for each job that goes on running."""
    problems, registry = [], jobs.registry
    for job in chosen:
        if not job.is_ticket:
            registry.notice_launch(job)
        if job.state is State.REMOTE:
            if job in named:
                problems.append(
                    f"job {id_of(job)} is in Slurm, and cannot be frozen; `governor rm` cancels it"
                )
        elif not job.removed and not jobs.keeper(job).hold(job, by_owner):
            problems.append(f"job {id_of(job)} runs, as {job.reason}; see the spool's `errors`")

    def is_done(job: Job) -> bool:
        return job not in registry.paused or registry.freezer.is_frozen(job)

    for job in await _not_done(chosen, is_done, CONFIRM_S):
        problems.append(f"job {id_of(job)} is held, but will freeze only when it leaves the kernel")
    return problems


async def thaw(jobs: Jobs, request: Request, viewer: int | None) -> Reply:
    """Run jobs now or, for an owner who is no admin, only end that owner's holds."""
    chosen, problems = _select(jobs, request, viewer)
    count, named = 0, set(_named(jobs, request)[0])
    for job in chosen:
        if viewer is None:
            jobs.keeper(job).admit(job, "thawed by an admin", pin=True)
            if job.lacks_gpus and job in named:
                problems.append(f"job {id_of(job)} starts only when it has a free GPU")
        elif job.state is State.HELD and job.held_by_owner:
            jobs.keeper(job).end_hold(job)
        else:
            if job.state is State.HELD:
                problems.append(f"an admin holds job {id_of(job)}, so only an admin may thaw it")
            elif job in named and job.state in (State.QUEUED, State.FROZEN):
                problems.append(
                    f"job {id_of(job)} is not held; only an admin may run it out of turn"
                )
            continue
        count += 1
    return Reply(count, problems)


def _move_among_own(jobs: Jobs, own: list[Job], moving: list[Job], position: int) -> None:
    """Reorder one user's waiting jobs. Between them they keep the turns that they had."""
    slots = [job.slot for job in own]
    chosen = set(moving)
    order = [job for job in own if job not in chosen]
    order[position - 1 : position - 1] = moving
    for job, before, slot in zip(order, own, slots, strict=True):
        if job is not before:
            job.slot = slot
            jobs.keeper(job).note_change(job)


def move(jobs: Jobs, order: list[Job], request: Request, viewer: int | None) -> Reply:
    """Fix the order up to the job's new position; fair shares go on deciding the rest."""
    (allowed, problems), named = _select(jobs, request, viewer), set(_named(jobs, request)[0])
    chosen = {job for job in allowed if job in named or job.build in request.builds}
    moving = [job for job in order if job in chosen]
    if not moving:
        return Reply(problems=problems or ["only a queued or frozen job has a place to change"])
    if viewer is not None:
        own = [job for job in order if job.uid == viewer]
        _move_among_own(jobs, own, moving, request.position)
        return Reply(len(moving), problems)
    placed = sum(job.slot.position is not None for job in order if job not in chosen)
    order = [job for job in order if job not in chosen]
    order[request.position - 1 : request.position - 1] = moving
    fixed = max(request.position - 1, placed) + len(moving)
    for position, other in enumerate(order[:fixed]):
        if other.slot.position != position:
            other.slot = Slot(other.terminal, other.order, position)
            jobs.keeper(other).note_change(other)
    return Reply(len(moving))


BY_OPERATION = {"rm": remove, "freeze": freeze, "thaw": thaw}
