"""Carrying out the daemon's orders, and telling it how things stand."""

import math
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from governor.api.runner_messages import MOST_TICKETS, Orders, Report, Ticket, Used
from governor.batch.run import ending, task
from governor.batch.run.crew import Crew
from governor.batch.run.daemon_line import DaemonLine
from governor.batch.run.stock import Stock
from governor.batch.run.task import Answer, Task
from governor.batch.store import attempt, database
from governor.batch.store.attempt import Start
from governor.batch.store.job import BatchJob, Kind, Result, State
from governor.batch.store.store import Offered, Store

MOST_RUNNING = 256  # each costs a supervisor, and jobs that sleep or are exempt never wait
LEAST_DEPTH = 16  # tickets of each kind
BRIEF_KEPT_S = 0.5


def _number(label: str) -> int:
    return int(label[1:].partition(".")[0])


class Dispatch:
    def __init__(self, stock: Stock, crew: Crew, line: DaemonLine) -> None:
        self.stock, self.crew, self.line = stock, crew, line
        self.granted: dict[str, bool] = {}  # labels to start, and whether each has a place
        self.called: dict[str, BatchJob] = {}  # the jobs that wait as processes
        # Those of the last two reports. A ticket may be granted just as its job starts elsewhere.
        self.described: list[dict[str, Offered]] = [{}, {}]
        self.brief: dict[Kind, float] = {}  # when a job of each kind last turned out to be
        self.held: set[int] = set()  # by an admin, as the whole backlog may be too
        self.is_held = self.hides_gpus = False
        self.remove_before: float | None = None
        self.knows_failures = False  # the store has counted every job that may have failed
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
        before = self.is_held, self.held
        if orders.stopped is not False:  # a daemon that hands over to another ends no hold
            self.is_held, self.held = orders.is_held, set(map(_number, orders.held))
        self.hides_gpus = orders.hides_gpus
        self.remove_before = orders.remove_before or self.remove_before
        for label in orders.remove:
            ending.remove(attempt.of(self.stock.directory, label))
        places = {each.place for each in self.crew.tasks}
        has_changed = before != (self.is_held, self.held) or orders.remove_before
        if has_changed or not places.isdisjoint(orders.remove):
            self.crew.end_turns()
        granted = filter(None, map(self._offer, (*orders.start, *orders.call)))
        return bool(has_changed or orders.remove or any(o.job.options.max_fails for o in granted))

    def _offer(self, label: str) -> Offered | None:
        found = (each.get(label) for each in (self.stock.offers, *self.described))
        return next(filter(None, found), None)

    def start_afresh(self) -> None:
        """Forget what a daemon that has gone has granted."""
        self.granted.clear()
        self.called.clear()  # those have records of their own
        self.crew.end_turns()

    def note_end(self, done: Task, answer: Answer) -> None:
        first = done.jobs[0]
        self.called.pop(first.label, None)
        if answer.finished or answer.failed:
            self.brief[first.lane.kind] = time.monotonic()
        self.news.finished += answer.finished
        self.news.failed += answer.failed
        program = first.program.decode(errors="replace")[:255]
        brief = answer.finished + answer.failed
        self.news.used = [
            *self.news.used[-MOST_TICKETS:],
            Used(program, brief, answer.cpu, answer.waited),
        ]
        self.has_news = True

    # The store

    def take_stock(self, offered: Collection[str]) -> None:
        """Withdraw each job that has left the stock, and that no supervisor is going to start."""
        stock = self.stock
        stock.keep_only(offered)
        given = {each.jobs[0].label for each in self.crew.tasks}
        for label in set(offered) - stock.offers.keys() - given:
            each = attempt.of(stock.directory, label)
            if label.partition(".")[2] in stock.journals and not each.last_seen:
                with suppress(OSError):  # the disk is full, so the next round tries again
                    each.withdraw()

    def follow(self, jobs: Store, may_refill: bool) -> None:
        """Catch up with what supervisors and commands have done, and take up more jobs."""
        stock, offered, now = self.stock, jobs.offered(), time.monotonic()
        if self.remove_before is not None:
            self.news.removed, self.remove_before = self._remove(jobs, self.remove_before), None
            offered = jobs.offered()
        stock.keep_only(offered)
        ours = stock.offers.keys() | {each.jobs[0].label for each in self.crew.tasks if each.place}
        others = (attempt.of(stock.directory, label) for label in offered.keys() - ours)
        waiting = jobs.named([each.number for each in others if not each.has_started()])
        stock.horizon = min((job.position for job in waiting), default=math.inf)
        self.called = {job.label: job for job in waiting if job.label in self.called}
        self.brief = {kind: at for kind, at in self.brief.items() if now - at < BRIEF_KEPT_S}
        if may_refill and not self.is_held:
            ahead = (*(each.job for each in stock.offers.values()), *self.called.values())
            counted = Counter(job.lane.kind for job in ahead if job.number not in self.held)
            stock.refill(jobs, self.depth, self.brief, counted)
        self.news.queued, self.has_news = jobs.backlog(), True
        counted_tasks = (each for each in self.crew.tasks if each.jobs[0].options.max_fails)
        labels = {job.label for each in counted_tasks for job in each.jobs} & offered.keys()
        self.knows_failures = not any(map(self._may_have_failed, labels - stock.offers.keys()))

    def _may_have_failed(self, label: str) -> bool:
        """The daemon gives an ended job's place to the next before we hear how it has ended."""
        each = attempt.of(self.stock.directory, label)
        if result := each.read(Result):
            return result.state is not State.FINISHED
        return (start := each.read(Start)) is not None and not start.is_alive()

    def _remove(self, jobs: Store, before: float) -> int:
        with database.using_reserve(jobs.directory), jobs.transaction():
            waiting = jobs.in_state(State.QUEUED, State.HELD)
            waiting += [each.job for each in self.stock.offers.values()]
            chosen = [job for job in waiting if job.submitted <= before and jobs.withdraw(job)]
            jobs.end(chosen, Result(State.REMOVED, time.time(), "an admin removed it"))
        return len(chosen)

    # Starting jobs

    def start_jobs(self) -> None:
        is_dry_run = self.line.link.status.get("dry_run")  # such a daemon holds nothing back
        most = self.cpus if is_dry_run else max(MOST_RUNNING, 2 * self.cpus)
        for label in [label for label in self.granted if _number(label) not in self.held]:
            if self.crew.busy >= most:
                break
            offer = self._offer(label)
            if offer and offer.job.options.max_fails and not self.knows_failures:
                continue
            has_place, self.has_news = self.granted.pop(label), True
            if offer:
                self._start(offer, label if has_place else None)
        self.knows_failures = False

    def _start(self, offer: Offered, place: str | None) -> None:
        job, stock = offer.job, self.stock
        jobs = [job] if stock.offers.pop(job.label, None) else []
        if place is None:
            self.called |= {each.label: each for each in jobs}
        elif not self.is_held:
            jobs += stock.run_like(job, self.held)
        if jobs:
            has_place = job.lane.name in stock.places
            self.crew.give(
                Task(jobs, offer.context, self.line.spool, has_place, place, self.hides_gpus)
            )

    # Telling the daemon

    def report(self) -> None:
        if not (self.has_news and self.line.is_open):
            return
        report, self.news, self.has_news = self.news, Report(queued=self.news.queued), False
        depth, described = self.depth, Counter[Kind]()
        report.waiting, report.last = [each for each in self.called if each in self.line.told], []
        for label, (job, _) in self.stock.offers.items():
            if job.number in self.held:
                report.waiting.append(label)
            elif described[job.lane.kind] < depth or label in self.line.told:
                described[job.lane.kind] += 1
                report.waiting.append(label)
                report.last += [label] * (described[job.lane.kind] == depth)
            else:
                report.undescribed += 1
        report.places = [each.place for each in self.crew.tasks if each.place]
        report.is_held = self.is_held
        now = {label: offer for label in report.waiting if (offer := self.stock.offers.get(label))}
        self.described = [now, self.described[0]]
        self.line.send(report, self._ticket)

    def _ticket(self, label: str) -> Ticket:
        offer = self.stock.offers[label]
        ticket = task.ticket_for(offer.job, offer.job.lane.name in self.stock.places)
        ticket.needs_process = self.stock.needs_process(offer)
        ticket.is_held = offer.job.number in self.held
        return ticket
