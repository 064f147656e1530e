"""Carrying out the daemon's orders, and telling it how things stand."""

import math
import time
from collections import Counter
from typing import NamedTuple

from cachetools import TTLCache

from governor.api.runner_messages import Orders, Report, Ticket
from governor.batch.run import ending, task
from governor.batch.run.crew import Crew
from governor.batch.run.daemon_line import DaemonLine
from governor.batch.run.stock import Stock
from governor.batch.run.task import Answer, Task
from governor.batch.store import database
from governor.batch.store.attempt import Attempt
from governor.batch.store.job import BatchJob, Kind, Result, State
from governor.batch.store.store import Offered, Store

MOST_RUNNING = 256  # each costs a supervisor, and jobs that sleep or are exempt never wait
LEAST_DEPTH = 16  # tickets of each kind
TURN_S = 0.2  # for which a place is used for one brief job after another


def _number(label: str) -> int:
    return int(label[1:].partition(".")[0])


class Place(NamedTuple):
    label: str  # of the ticket that it was granted to
    last: BatchJob


class Dispatch:
    def __init__(self, stock: Stock, crew: Crew, line: DaemonLine) -> None:
        self.stock, self.crew, self.line = stock, crew, line
        self.granted: dict[str, bool] = {}  # labels to start, and whether each has a place
        self.turns: dict[str, float] = {}  # when each place that is in use must be given back
        self.free: list[Place] = []  # those of them whose job has just ended
        self.called: dict[str, BatchJob] = {}  # the jobs that wait as processes
        # The daemon may grant a ticket whose job has just been started in another place.
        self.started: TTLCache[str, BatchJob] = TTLCache(math.inf, 5 * TURN_S)
        self.brief: dict[Kind, float] = {}  # when a job of each kind last turned out to be
        self.held: set[int] = set()  # by an admin, as the whole backlog may be too
        self.is_held = False
        self.remove_before: float | None = None
        self.news = Report()
        self.has_news = False

    @property
    def cpus(self) -> int:
        return math.ceil(float(self.line.link.status.get("cpus", 1)))

    @property
    def depth(self) -> int:
        return max(LEAST_DEPTH, 2 * self.cpus)

    # What has happened

    def obey(self, orders: Orders) -> bool:
        """Return whether the store needs looking at."""
        self.granted |= dict.fromkeys(orders.start, True) | dict.fromkeys(orders.call, False)
        known = {_number(label) for label in self.line.told}
        before = self.is_held, self.held
        self.is_held = orders.is_held
        self.held = set() if orders.stopped else self.held - known | set(map(_number, orders.held))
        self.remove_before = orders.remove_before or self.remove_before
        for label in {*orders.held, *orders.remove} & self.turns.keys():
            self.turns[label] = 0
        for label in orders.remove:
            ending.remove(Attempt(self.stock.directory, label))
        self.stock.drop(self.stock.offers.keys() & orders.remove)
        return bool(orders.remove or orders.remove_before) or before != (self.is_held, self.held)

    def start_afresh(self) -> None:
        """Forget what a daemon that has gone has granted."""
        self.granted, self.turns = {}, dict.fromkeys(self.turns, 0)
        self.called.clear()  # those have records of their own

    def note_end(self, done: Task, answer: Answer) -> None:
        self.called.pop(done.job.label, None)
        if done.place and Answer.BRIEF in answer:
            self.brief[done.job.lane.kind] = time.monotonic()
            self.free.append(Place(done.place, done.job))
            if Answer.FAILED in answer:
                self.news.failed += 1
            else:
                self.news.finished += 1
        else:
            self.turns.pop(done.place or "", None)
            self.has_news = True

    # The store

    def follow(self, jobs: Store, may_refill: bool) -> None:
        """Catch up with what commands have changed, and take up more jobs."""
        stock, offered, now = self.stock, jobs.offered(), time.monotonic()
        stock.drop(stock.offers.keys() - offered.keys())
        if self.remove_before is not None:
            self.news.removed, self.remove_before = self._remove(jobs, self.remove_before), None
        ours = stock.offers.keys() | {each.job.label for each in self.crew.tasks if each.place}
        others = jobs.named([offered[label] for label in offered.keys() - ours])
        others = [j for j in others if j.token and not jobs.attempt(j).has_started()]
        stock.horizon = min((job.position for job in others), default=math.inf)
        self.called = {job.label: job for job in others if job.label in self.called}
        self.brief = {kind: at for kind, at in self.brief.items() if now - at < TURN_S}
        if may_refill and not self.is_held:
            waiting = (*(each.job for each in stock.offers.values()), *self.called.values())
            counted = Counter(job.lane.kind for job in waiting if job.number not in self.held)
            stock.refill(jobs, self.depth, self.brief, counted)
        self.news.queued, self.has_news = jobs.backlog(), True

    def _remove(self, jobs: Store, before: float) -> int:
        with database.using_reserve(jobs.directory), jobs.transaction():
            waiting = jobs.in_state(State.QUEUED, State.HELD)
            waiting += [each.job for each in self.stock.offers.values()]
            chosen = [job for job in waiting if job.submitted <= before and jobs.withdraw(job)]
            jobs.end(chosen, Result(State.REMOVED, time.time(), "an admin removed it"))
        self.stock.drop(self.stock.offers.keys() & {job.label for job in chosen})
        return len(chosen)

    # Starting jobs

    def start_jobs(self) -> None:
        is_dry_run = self.line.link.status.get("dry_run")  # such a daemon holds nothing back
        most = self.cpus if is_dry_run else max(MOST_RUNNING, 2 * self.cpus)
        while self.granted and self.crew.busy < most:
            has_place = self.granted.pop(label := next(iter(self.granted)))
            self.has_news = True
            if has_place:
                self.turns[label] = time.monotonic() + TURN_S
            if offer := self.stock.offers.get(label):
                self._start(offer, label if has_place else None)
            elif has_place and (job := self.started.get(label)):
                self.free.append(Place(label, job))
            else:
                self.turns.pop(label, None)
        self.free = [place for place in self.free if not self._use(place)]

    def _use(self, place: Place) -> bool:
        """Start the next job in a place that is still ours, if it is like the last."""
        is_ours = time.monotonic() < self.turns.get(place.label, 0) and not self.is_held
        if offer := self.stock.next_like(place.last, self.held) if is_ours else None:
            if offer.job.label in self.line.told:
                self.started[offer.job.label] = offer.job
            self._start(offer, place.label)
        return offer is not None

    def give_back_free_places(self) -> None:
        while self.free:
            self.turns.pop(self.free.pop().label, None)
            self.has_news = True

    def _start(self, offer: Offered, place: str | None) -> None:
        job = offer.job
        del self.stock.offers[job.label]
        if place is None:
            self.called[job.label] = job
        has_place = job.lane.name in self.stock.places
        self.crew.give(Task(job, offer.context, self.line.spool, has_place, place), offer.lock)

    # Telling the daemon

    def report(self) -> None:
        if not (self.has_news and self.line.is_open):
            return
        report, self.news, self.has_news = self.news, Report(queued=self.news.queued), False
        depth, described = self.depth, Counter[Kind]()
        report.waiting, report.last = [each for each in self.called if each in self.line.told], []
        for label, (job, _, _) in self.stock.offers.items():
            if job.number in self.held:
                report.waiting.append(label)
            elif described[job.lane.kind] < depth or label in self.line.told:
                described[job.lane.kind] += 1
                report.waiting.append(label)
                report.last += [label] * (described[job.lane.kind] == depth)
            else:
                report.undescribed += 1
        report.places, report.is_held = list(self.turns), self.is_held
        self.line.send(report, self._ticket)

    def _ticket(self, label: str) -> Ticket:
        offer = self.stock.offers[label]
        ticket = task.ticket_for(offer.job, offer.job.lane.name in self.stock.places)
        ticket.needs_process = self.stock.needs_process(offer)
        ticket.is_held = offer.job.number in self.held
        return ticket
