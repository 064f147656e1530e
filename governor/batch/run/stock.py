"""The jobs that a runner has taken up, and has yet to start. The daemon decides which of them do.

It takes up the next few of each kind, so that the daemon can let one kind pass another.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Collection

from governor.api.runner_messages import MOST_TICKETS
from governor.batch.store.context import Context
from governor.batch.store.directory import LOOK, Directory
from governor.batch.store.job import NO_POST, BatchJob, Kind, State
from governor.batch.store.journal import Journal
from governor.batch.store.store import Offered, Store

BRIEF_DEPTH = 400  # of a kind whose jobs are brief, so that one transaction serves many
MOST_BYTES = 2**20  # of the commands in one task
VACANT_S = 5.0  # a killed runner is replaced sooner, by one with the right inheritance


class Stock:
    def __init__(self, directory: Directory, post: str) -> None:
        self.directory, self.post = directory, post
        self.own = Context.of_this_process()
        self.offers: dict[str, Offered] = {}  # by label, in their order
        self.journals: dict[str, tuple[Journal, int]] = {}  # by token, each with our lock
        self.places: dict[str, int] = {}  # how many jobs of each name may run at once
        self.horizon = math.inf  # the position of the first waiting job that is not ours to start
        self.vacant_since: dict[str, float] = {}  # by post
        self.spawnable: dict[int, bool] = {}  # by submission

    def needs_process(self, offer: Offered) -> bool:
        return not self.spawnable[offer.job.submission]

    def run_like(self, job: BatchJob, barred: Collection[int]) -> list[BatchJob]:
        """Return the jobs that are next, for as long as they ask just what this one does."""
        run, size = [], 0
        for each, _ in self.offers.values():
            if each.number in barred:
                continue
            is_like = (each.submission, each.lane) == (job.submission, job.lane)
            size += len(each.command)
            if not is_like or each.position > self.horizon or size > MOST_BYTES:
                break
            if not each.lane.program and each.program != job.program:
                break
            run.append(each)
        return run

    def keep_only(self, offered: Collection[str]) -> None:
        """Forget the jobs that have been started or withdrawn, and let go of spent journals."""
        tokens = {label.partition(".")[2] for label in offered}
        for token in self.journals.keys() - tokens:
            os.close(self.journals.pop(token)[1])
        for each, _ in self.journals.values():
            each.catch_up()
        self.offers = {
            label: offer
            for label, offer in self.offers.items()
            if label in offered
            and not self.journals[offer.job.token or ""][0].notes.get(offer.job.number)
        }

    def refill(
        self, jobs: Store, depth: int, brief: Collection[Kind], counted: Counter[Kind]
    ) -> None:
        """Take up jobs until each kind has `depth` that wait, of which some are `counted`."""
        new, lock = jobs.offer(lambda: self._choose(jobs, depth, brief, counted))
        if lock is None:
            return
        self.journals[new[0].job.token or ""] = jobs.attempt(new[0].job).journal, lock
        offers = sorted([*self.offers.values(), *new], key=lambda each: each.job.position)
        self.offers = {each.job.label: each for each in offers}
        known, contexts = self.spawnable, {each.job.submission: each.context for each in offers}
        self.spawnable = {
            key: known[key] if key in known else context.can_be_spawned_from(self.own)
            for key, context in contexts.items()
        }
        for post in self.directory.posts():
            if post.key != self.post:  # it may have let these go first
                post.tell(LOOK)

    def _choose(
        self, jobs: Store, depth: int, brief: Collection[Kind], counted: Counter[Kind]
    ) -> list[BatchJob]:
        self.places = jobs.groups.places()
        free = {name: most - jobs.groups.taken(name) for name, most in self.places.items()}
        room: dict[Kind, int] = {}
        lanes, candidates, awaited = Counter[Kind](), [], math.inf
        for lane, number in jobs.lanes():
            most = max(depth, BRIEF_DEPTH if lane.kind in brief else 0) - counted[lane.kind]
            if lane.post == self.post and most < depth // 2:  # not yet worth a transaction
                continue
            if free.get(lane.name, 1) <= 0 or lanes[lane.kind] >= room.setdefault(lane.kind, most):
                continue
            found = jobs.ready(number, min(most, free.get(lane.name, most)))
            if self._is_ours(found[0]) and not self._harm(jobs, found[0]):
                lanes[lane.kind] += 1
                candidates += found
                continue
            self.horizon = min(self.horizon, found[0].position)
            if abs(time.time() - found[0].submitted) < VACANT_S:  # its runner may be starting
                awaited = min(awaited, found[0].position)
        chosen = []
        for job in sorted(candidates, key=lambda job: job.position):
            kind, name = job.lane.kind, job.lane.name
            # A damaged job has lost its lane.
            if (
                job.position < awaited
                and room.setdefault(kind, depth) > 0
                and free.get(name, 1) > 0
            ):
                chosen.append(job)
                room[kind] -= 1
                if name in free:
                    free[name] -= 1
        return chosen[: max(MOST_TICKETS - len(self.offers), 0)]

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

    def _harm(self, jobs: Store, job: BatchJob) -> str | None:
        """Name a restriction that a job of another post would get from this runner."""
        context = None if job.lane.post == self.post else jobs.context(job)
        if context is None or not (context.restrictions and self.own.restrictions):
            return None
        return self.own.restrictions.beyond(context.restrictions)
