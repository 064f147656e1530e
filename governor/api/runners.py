"""The daemon's side of the batch queue: which tickets wait in the policy, and who has a place.

Jobs go in their store's order, so only the next few take part in the policy. But one that waits for
a rule, memory or GPUs must not hold up others that could start, so those pass it.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from governor.api.listener import Peer
from governor.api.runner_messages import MOST_TICKETS, Orders, Report, Ticket
from governor.core.errors import Problem
from governor.core.job import Event, Job, State
from governor.jobs.intake import Intake
from governor.jobs.registry import Observer, Registry
from governor.jobs.scheduler import Scheduler
from governor.jobs.tickets import Tickets
from governor.linux import proc
from governor.linux.timer import Timer
from governor.policy.budgets import Budgets
from governor.policy.cpus import Cpus
from governor.shim import protocol

LEAST_WINDOW = 4  # jobs of a store that wait for a CPU, and processes of a kind that wait for more
SETTLED_S = 1.0  # a shorter wait beside a free CPU may only be for the next measurement
PLACE_S = 5.0  # a runner that keeps a place for this long has been stopped
ROUND_S = 0.5
MAX_TICKETS_PER_USER = 4 * MOST_TICKETS


@dataclass(eq=False)
class Runner:
    process: proc.Process
    who: proc.Credentials
    store: str  # a user's runners may share one
    send: Callable[[Orders], None]
    entries: dict[str, "Entry"] = field(default_factory=dict)  # by label
    report: Report = field(default_factory=Report)
    heard: float = 0.0
    orders: Orders | None = None  # those that are about to be sent

    @property
    def uid(self) -> int:
        return self.who.effective


@dataclass(eq=False)
class Entry:
    runner: Runner
    ticket: Ticket
    request: protocol.Request
    job: Job | None = None  # once its turn is near
    is_called: bool = False
    is_granted: bool = False

    @property
    def identity(self) -> tuple[int, str, str]:
        """The same for each attempt at a job."""
        return self.runner.uid, self.runner.store, self.ticket.label.partition(".")[0]

    @property
    def is_in_backlog(self) -> bool:
        return not (self.job or self.is_called or self.is_granted)


class Runners(Observer):
    def __init__(
        self,
        registry: Registry,
        tickets: Tickets,
        scheduler: Scheduler,
        intake: Intake,
        dry_run: bool,
    ) -> None:
        self.registry, self.tickets = registry, tickets
        self.scheduler, self.intake = scheduler, intake
        self.dry_run = dry_run
        self.open: list[Runner] = []
        self.processes: dict[str, Job] = {}  # the batch jobs of the registry, by label
        self.entry_of: dict[Job, Entry] = {}
        self.held: set[tuple[int, str, str]] = set()  # by an admin; this outlasts their runners
        self.timer, self.sender = Timer(self._round), Timer(self.answer)
        self.is_barred: Callable[[Runner], bool] = lambda runner: False  # by an admin
        self.complete: Callable[[Runner, Orders], None] = lambda runner, orders: None
        self.after_round: Callable[[], None] = lambda: None
        self.after_change: Callable[[Job], None] = lambda job: None
        tickets.after_change = self._follow

    # What runners say

    def add(self, runner: Runner) -> None:
        self.open.append(runner)
        self.intake.runners.add(runner.process.pid)

    def remove(self, runner: Runner) -> None:
        self.open.remove(runner)
        self.intake.runners.discard(runner.process.pid)
        for entry in runner.entries.values():
            self._forget(entry)
        self.advance()

    def hear(self, runner: Runner, message: Ticket | Report) -> None:
        """Raises ValueError for what no runner of ours would say."""
        if isinstance(message, Ticket):
            count = sum(len(each.entries) for each in self.open if each.uid == runner.uid)
            if count < MAX_TICKETS_PER_USER and message.label not in runner.entries:
                request = protocol.Request.decode(message.request[: protocol.MAX_MESSAGE])
                entry = runner.entries[message.label] = Entry(runner, message, request)
                message.is_held |= entry.identity in self.held
            return
        runner.report, runner.heard = message, time.monotonic()
        for label in runner.entries.keys() - {*message.waiting, *message.places}:
            self._forget(runner.entries.pop(label))
        self.orders_for(runner)

    def _forget(self, entry: Entry) -> None:
        if entry.job and self.entry_of.pop(entry.job, None):
            self.tickets.drop(entry.job)
            self.after_change(entry.job)

    def adopt(self, process: proc.Process, sender: Peer, ticket: Ticket, place: str) -> None:
        """Make a job of a process that has lasted, in the place that it was started in."""
        uid, who, is_child = sender.uid, proc.credentials(process.pid), process.parent == sender.pid
        if not (who and (is_child or who.effective == who.real == uid)):
            return
        if self.intake.is_taken(process.pid):
            return
        try:
            request = protocol.Request.decode(ticket.request[: protocol.MAX_MESSAGE])
        except ValueError:
            raise Problem("the ticket has no request") from None
        # If it has followed a brief job, its own ticket is not the one that has the place.
        found = (r.entries.get(k) for r in self.open if r.uid == uid for k in (ticket.label, place))
        entries = list(filter(None, found))
        before = entries[0].job if entries else None
        # It is its owner's even if it is `sudo` by now.
        job = self.intake.spawned(
            process,
            who._replace(effective=uid),
            request,
            supervisor=sender.pid if is_child else 0,
            ticket=before if place == ticket.label else None,
        )
        job.take_on(ticket.name, ticket.directory, self.intake.key(uid, ticket.directory, request))

        def take_over() -> None:
            for entry in entries:
                if entry.job and entry.job.state is State.HELD and job in self.registry:
                    self.registry.hold(job, entry.job.held_by_owner)
                self.held.discard(entry.identity)
                self._forget(entry)
                entry.job, entry.is_granted = None, True
            self.sender.within(0)

        if job.terms.exempt or self.intake.is_over_quota(uid):
            self.intake.left_out[process.pid] = True
            take_over()
        else:
            self.intake.take(job, take_over)

    # What we tell them

    def orders_for(self, runner: Runner) -> Orders:
        """Return the orders that a runner is about to get."""
        self.sender.within(0)
        runner.orders = runner.orders or Orders()
        return runner.orders

    def _follow(self, job: Job) -> None:
        """Tell a ticket's runner what has become of it."""
        entry = self.entry_of[job]
        orders = self.orders_for(entry.runner)
        if not job.is_held_by_admin or job.removed:
            self.held.discard(entry.identity)
        elif not (job.has_run or entry.ticket.is_held):
            self.held.add(entry.identity)
        if job.removed:
            orders.remove.append(entry.ticket.label)
        elif (
            job.state is not State.HELD and not entry.is_granted and self._needs_process(entry, job)
        ):
            self._forget(entry)  # it was a ticket only for its hold
            entry.job, entry.ticket.is_held = None, False
        elif job.state is State.RUNNING and not entry.is_granted:
            entry.is_granted = True
            orders.start.append(entry.ticket.label)
        self.after_change(job)

    def answer(self) -> None:
        if any(each.orders and each.orders.start for each in self.open):  # a CPU is idle
            self._flush()
        self.advance()
        self._flush()
        self.sender.cancel()

    def _flush(self) -> None:
        for runner in self.open:
            if orders := runner.orders:
                held = (e.job for e in runner.entries.values() if e.job and e.job.is_held_by_admin)
                orders.held, runner.orders = [str(job.batch) for job in held], None
                orders.hides_gpus = self.intake.settings.hide_gpus
                self.complete(runner, orders)
                runner.send(orders)

    # The policy's part

    def changed(self, job: Job) -> None:
        if job.batch:
            self.processes[job.batch] = job
            for runner in self.open:
                if runner.uid == job.uid and (entry := runner.entries.get(job.batch)):
                    job.name = entry.ticket.name
                    self.sender.within(0)

    def ended(self, job: Job) -> None:
        self.processes.pop(job.batch or "", None)

    def reconsider(self) -> None:
        """Apply new rules, and perhaps a new policy."""
        for job, entry in list(self.entry_of.items()):
            self.intake.apply_rules(job, entry.runner.who)
            self.tickets.note_change(job)
            if job.state is State.QUEUED and (job.terms.exempt or self._needs_process(entry, job)):
                self._forget(entry)
                entry.job = None
        self.sender.within(0)

    def _round(self) -> None:
        now = time.monotonic()
        for job, entry in list(self.entry_of.items()):
            if job.time_in(State.RUNNING, now) > PLACE_S:
                self._forget(entry)
        self.advance()
        self.after_round()

    def advance(self) -> None:
        """Bring the next jobs of each store into the policy, and have it decide."""
        if not self.registry.is_open:
            return
        stores: dict[tuple[int, str], list[Runner]] = {}
        for runner in self.open:
            stores.setdefault((runner.uid, runner.store), []).append(runner)
        for runners in stores.values():
            for entry in self._due(runners):
                self._bring_in(entry)
        self.scheduler.decide()
        if self.entry_of or self.processes:
            self.timer.within(ROUND_S)

    def _due(self, runners: list[Runner]) -> Iterator[Entry]:
        """Yield the entries to bring in. The caller does that before it asks for the next."""
        window = max(LEAST_WINDOW, math.ceil(self.scheduler.sensors.cpus))
        last = {label for runner in runners for label in runner.report.last}
        found = (each.entries.get(label) for each in runners for label in each.report.waiting)
        entries = sorted(filter(None, found), key=lambda entry: entry.ticket.position)
        yield from (each for each in entries if each.ticket.is_held and each.is_in_backlog)
        if any(map(self.is_barred, runners)):
            return
        ahead, hindered = 0, Counter[object]()
        for entry in entries:
            asked = entry.request
            kind = asked.argv[0], asked.memory, asked.gpus, asked.gpu_memory, asked.visible
            if entry.is_in_backlog:
                if hindered[kind] >= window:
                    continue
                yield entry
            job = self.processes.get(entry.ticket.label) if entry.is_called else entry.job
            if entry.is_called and not job:  # the next must not get there first
                return
            if job and self._is_hindered(job):
                hindered[kind] += entry.is_called  # a ticket costs nothing
                continue
            ahead += bool(job and job.state is State.QUEUED and not job.removed)
            if ahead >= window or entry.ticket.label in last:
                return

    def _is_hindered(self, job: Job) -> bool:
        """Whether a job waits for something other than a CPU."""
        policy, now = self.scheduler.policy, time.monotonic()
        if job.has_run or job.removed or job.state is State.REMOTE:
            return False
        if job not in policy.queue.ready or not policy.queue.gpus.fits(job):
            return True
        obstacle = policy.obstacle(job, now) if now - job.since >= SETTLED_S else None
        return obstacle is not None and not isinstance(obstacle.resource, Cpus | Budgets)

    def _needs_process(self, entry: Entry, job: Job) -> bool:
        """GPUs are leased to a process, and it is a process that goes to Slurm."""
        may_overflow = job.terms.overflow_after is not None
        return (
            entry.ticket.needs_process or bool(entry.request.gpus) or may_overflow or self.dry_run
        )

    def _bring_in(self, entry: Entry) -> None:
        runner, ticket = entry.runner, entry.ticket
        job = self.intake.ticket(runner.process, runner.who, entry.request)
        key = self.intake.key(job.uid, ticket.directory, entry.request)
        job.take_on(ticket.name, ticket.directory, key)
        if ticket.is_held:
            job.apply(Event.HOLD, job.since)
            entry.job, self.entry_of[job] = job, entry
            self.tickets.add(job)
        elif self._needs_process(entry, job):
            entry.is_called = True
            self.orders_for(runner).call.append(ticket.label)
        elif job.terms.exempt:
            entry.is_granted = True
            self.orders_for(runner).start.append(ticket.label)
        else:
            entry.job, self.entry_of[job] = job, entry
            self.tickets.add(job)
            if job.holders:
                self.tickets.hold(job, by_owner="admin" not in job.holders)
