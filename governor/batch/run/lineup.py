"""Choosing the job that a runner offers next.

Jobs go in order, and only a few wait at the daemon, since each costs processes. But one that waits
there for a rule, memory or GPUs must not hold up others that could start, so those pass it.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from governor.api.api import Hindrance
from governor.batch.store.directory import LOOK, Directory
from governor.batch.store.job import NO_POST, BatchJob, Lane, State
from governor.batch.store.store import Store
from governor.linux.inheritance import Restrictions

WINDOW = 4  # jobs that wait for a CPU at the daemon, and jobs of one lane that wait for more
MOST_WAITING = 16  # before no more are tried from a lane that lacks memory
VACANT_S = 5.0  # a killed runner is replaced sooner, by one with the right inheritance
PATIENCE_S = 15.0  # with another runner, whose job is next

Hindrances = Mapping[str, Hindrance | None]  # of the jobs that wait at the daemon, by label


class Lineup:
    def __init__(self, directory: Directory, post: str) -> None:
        self.directory = directory
        self.post = post
        self.restrictions = Restrictions.of(os.getpid())
        self.vacant_since: dict[str, float] = {}  # by post
        self.awaited: dict[str, tuple[int, float]] = {}  # each post's next job, and since when

    def choose(self, jobs: Store, hindered: Hindrances) -> BatchJob | None:
        """Return the job to offer now, if any."""
        offered = jobs.in_state(State.OFFERED)
        waiting = [job for job in offered if not jobs.attempt(job).has_started()]
        if sum(not hindered.get(job.label) for job in waiting) >= WINDOW:
            return None
        # Another runner's job may be on its way to the daemon, and ours must not get there first.
        others = (
            job for job in waiting if job.lane.post != self.post and job.label not in hindered
        )
        if any(jobs.attempt(job).age() < PATIENCE_S for job in others):
            return None
        taken = Counter(job.lane.name for job in offered)
        full = {name for name, places in jobs.groups.places().items() if taken[name] >= places}
        tried = set()  # posts
        for job in self._candidates(jobs, waiting, hindered, full):
            if job.lane.post in tried:
                continue
            tried.add(job.lane.post)
            if not self._is_ours(job):
                if self._should_wait_for(job):
                    return None
            elif not self._harm(jobs, job):
                return job
        return None

    def _candidates(
        self,
        jobs: Store,
        waiting: list[BatchJob],
        hindered: Hindrances,
        full: set[str],
    ) -> Iterator[BatchJob]:
        """Yield the first job of each lane that has room, and whose name is not `full`."""

        # A lane is full if enough jobs like its own are hindered, whatever their names and posts.
        # A job that is still on its way to the daemon may turn out to be.
        def lanes_with(hindrance: Hindrance) -> list[Lane]:
            return [job.lane for job in waiting if hindered.get(job.label, hindrance) == hindrance]

        ruled = Counter(lane.program for lane in lanes_with("rule"))
        needy = Counter(map(_needs, lanes_with("room")))

        def has_room(lane: Lane) -> bool:
            return max(ruled[lane.program], needy[_needs(lane)]) < WINDOW

        yield from (
            job for job in jobs.ready(1) if has_room(job.lane) and job.lane.name not in full
        )
        lanes = [each for each in jobs.lanes() if each[0].name not in full]
        numbers = [number for lane, number in lanes if has_room(lane)]
        if len(waiting) < MOST_WAITING:  # commands of one program may differ in their estimates
            numbers += [
                number
                for lane, number in lanes
                if ruled[lane.program] < WINDOW <= needy[lane.program, None, None, ""]
                and not (lane.cpus or lane.memory or lane.gpus)
            ]
        for number in numbers:
            yield from jobs.named([number])

    def harms(self, jobs: Store) -> set[str | None]:
        """Name what this runner would impose on each job that has no other, or None if nothing."""
        firsts = [number for blocked in (False, True) for _, number in jobs.lanes(blocked)]
        return {
            self._harm(jobs, job)
            for job in (*jobs.in_state(State.OFFERED), *jobs.named(firsts))
            if job.lane.post == self.post or not self.directory.post(job.lane.post).is_attended()
        }

    def _is_ours(self, job: BatchJob) -> bool:
        post = job.lane.post
        if post in (self.post, NO_POST):
            return True
        if self.directory.post(post).is_attended():
            self.vacant_since.pop(post, None)
            return False
        vacant = time.monotonic() - self.vacant_since.setdefault(post, time.monotonic())
        # A job that has only just come is about to get its own runner.
        return min(vacant, abs(time.time() - job.submitted)) >= VACANT_S

    def _should_wait_for(self, job: BatchJob) -> bool:
        """Keep the order between runners, unless the other one does not take its turn."""
        post = job.lane.post
        if self.awaited.get(post, (0, 0.0))[0] != job.number:
            self.awaited[post] = job.number, time.monotonic()
            self.directory.post(post).tell(LOOK)
        return time.monotonic() - self.awaited[post][1] < PATIENCE_S

    def _harm(self, jobs: Store, job: BatchJob) -> str | None:
        """Name a restriction that a job of another post would get from this runner."""
        context = None if job.lane.post == self.post else jobs.context(job)
        if context is None or context.restrictions is None:
            return None
        return self.restrictions.beyond(context.restrictions)


def _needs(lane: Lane) -> tuple[object, ...]:
    return lane.program, lane.cpus, lane.memory, lane.gpus
