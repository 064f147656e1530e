"""The GPUs: which jobs have them, and which waiting jobs may have them next.

A job has its GPUs from its start to its end, also while it is frozen or has yet to use them. The
queue sets a waiting job aside until it has an offer here, so that it holds up no other job.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from governor.core import text
from governor.core.gpu import FRESH_S, WHOLE, Ask, Gpu, Grant, Reading
from governor.core.job import Job
from governor.core.workspace import Workspace, whose
from governor.gpus.fit import Card
from governor.memory.estimates import MARGIN, Estimates
from governor.policy.ledger import Obstacle, Resource
from governor.policy.line import Line
from governor.policy.model import is_waiting
from governor.policy.turns import Contender, Turns

MAX_TRIED_PER_USER = 32  # bounds the cost of a decision
UNREAD = "it waits for the GPU driver to answer"


def _position(job: Job) -> float:
    return math.inf if job.slot.position is None else job.slot.position


class Gpus(Resource):
    """`on_change` is told of each waiting job that begins or ceases to fit, or to have an offer.

    Only a job that fits waits for a place under `at_once`, and only one that `has_place` gets an
    offer. So a job never keeps one of the two from others while it waits for the other.
    """

    def __init__(
        self,
        on_change: Callable[[Job], None],
        has_place: Callable[[Job], bool],
        estimates: Estimates,
    ) -> None:
        self.on_change = on_change
        self.has_place = has_place
        self.reading = Reading(problem=UNREAD)
        self.share_of = estimates.gpu_share
        self.holders: dict[int, Job] = {}  # by pid
        self.waiting: defaultdict[int, Line[Job]] = defaultdict(Line)  # by user
        self.turns = Turns(self.size)
        self.fitting: set[Job] = set()
        self.offers: dict[Job, Grant] = {}
        self.kept: dict[str, Job] = {}  # by UUID: no later job is given it
        self.kept_budgets: set[Workspace] = set()  # the same for the room in these
        self.has_changed = False
        # A job that its own budget of CPUs or memory holds back must keep no GPU from others.
        self.is_held_back: Callable[[Job, float], bool] = lambda job, now: False
        self.held_back: set[Job] = set()

    def fits(self, job: Job) -> bool:
        return not job.lacks_gpus or job in self.fitting

    def allows(self, job: Job) -> bool:
        return not job.lacks_gpus or job in self.offers

    # The account

    def see(self, reading: Reading) -> None:
        self.reading, self.has_changed = reading, True

    def update(self, job: Job, now: float) -> None:
        if ask := job.gpu_ask:
            self.remove(job, now)
            if job.gpus:
                self.holders[job.pid] = job
                self.turns.hold(job, self.size(job), now)
            elif job.lacks_gpus and is_waiting(job):
                self.waiting[job.uid].put(job, (not ask.lenders, _position(job), job.order))

    def remove(self, job: Job, now: float) -> None:
        if job.gpu_ask:
            self.holders.pop(job.pid, None)
            self.turns.hold(job, 0, now)
            self.waiting[job.uid].discard(job)
            self.fitting.discard(job)
            self.held_back.discard(job)
            self.offers.pop(job, None)
            self.has_changed = True

    def take(self, job: Job) -> Grant | None:
        """Return a job's offer, which then lapses."""
        if offer := self.offers.pop(job, None):
            self.has_changed = True
            self.on_change(job)
        return offer

    def cards(self) -> dict[str, Card]:
        cards = {gpu.uuid: Card(gpu, {}) for gpu in self.reading.gpus}
        held = {pid: job.gpus for pid, job in self.holders.items() if job.gpus}
        for pid, grant in (self.reading.orphans | held).items():
            for uuid in cards.keys() & grant.uuids:
                cards[uuid].grants[pid] = grant
        return cards

    # Who is next

    def hand_out(self, now: float) -> None:
        """Make the offers afresh, if anything has changed. Each decision begins with this."""
        is_fresh = now - self.reading.at <= FRESH_S
        if not (self.has_changed or self.held_back or (self.fitting and not is_fresh)):
            return
        self.has_changed = False
        cards, offered_before, untried = self.cards(), set(self.offers), set(self.fitting)
        self.offers, self.kept = {}, {}
        self.held_back, self.kept_budgets, contending = set(), set(), set()
        for job in list(self.order(MAX_TRIED_PER_USER)) if is_fresh else ():
            ask = job.gpu_ask or Ask()
            untried.discard(job)
            chosen = self._choose(job, ask, cards)
            self._set_fitting(job, bool(chosen))
            if self.is_held_back(job, now):
                self.held_back.add(job)
            elif not chosen:
                passers = self._passers(job, cards, now)
                if over := self._exceeded(job, ask, cards):
                    self._keep_room_for(job, ask, cards, passers, over)
                elif self.kept_budgets.isdisjoint(job.workspaces):
                    contending.add(job.uid)
                    self._keep_for(job, ask, cards, passers)
            elif self.has_place(job):
                gpus = sorted((card.gpu.index, card.gpu.uuid) for card in chosen)
                indices, uuids = zip(*gpus, strict=True)
                self.offers[job] = Grant(uuids, indices, self.share_of(job), now)
                for card in chosen:
                    card.grants[job.pid] = self.offers[job]
        self.turns.set_waiting(contending, now)
        for job in untried:
            self._set_fitting(job, False)
        for job in offered_before ^ self.offers.keys():
            self.on_change(job)

    def _set_fitting(self, job: Job, fits: bool) -> None:
        if fits != (job in self.fitting):
            self.fitting ^= {job}
            self.on_change(job)

    def size(self, job: Job) -> float:
        """Return the GPUs that a job counts for. What it borrows counts for its lender."""
        ask, share = job.gpu_ask or Ask(), job.gpus.share if job.gpus else self.share_of(job)
        total = max((gpu.total for gpu in self.reading.gpus), default=0)
        return 0 if ask.lenders else ask.count * (min(share / total, 1) if share and total else 1)

    def order(self, most_per_user: int | None = None) -> Iterator[Job]:
        """Yield the waiting jobs as they are to be served. `ctl move` goes before fairness."""
        lines = {uid: list(islice(line, most_per_user)) for uid, line in self.waiting.items()}
        moved = (job for line in lines.values() for job in line if job.slot.position is not None)
        yield from sorted(moved, key=_position)
        lines = {uid: [j for j in line if j.slot.position is None] for uid, line in lines.items()}
        yield from self.turns.order(
            {
                uid: Contender(line[0], iter(line), line[0].order)
                for uid, line in lines.items()
                if line
            }
        )

    def _suitable(self, ask: Ask, share: int) -> list[Gpu]:
        """Leave out the GPUs that an estimate's peak would not fit on, unless it fits too few."""
        usable = [gpu for gpu in self.reading.allowed(ask) if not gpu.unusable]
        large = [gpu for gpu in usable if gpu.total * MARGIN >= share]
        return large if len(large) >= ask.count else usable

    def _open_to(self, ask: Ask, share: int, cards: dict[str, Card]) -> list[Card]:
        """Nothing is kept from a job inside another, whose end the keeper may be waiting for."""
        suitable = self._suitable(ask, share)
        return [cards[gpu.uuid] for gpu in suitable if ask.lenders or gpu.uuid not in self.kept]

    def _choose(self, job: Job, ask: Ask, cards: dict[str, Card]) -> list[Card]:
        """A share goes on the fullest GPU that it fits, which leaves others whole."""
        share = self.share_of(job)
        if not (ask.lenders or self.kept_budgets.isdisjoint(job.workspaces)):
            return []
        fitting = [card for card in self._open_to(ask, share, cards) if card.fits(ask, share)]
        fitting.sort(key=lambda card: card.spare(ask), reverse=share == WHOLE)
        if share != WHOLE:  # an estimate may be too large for an idle GPU, and still be tried there
            fitting.sort(key=lambda card: card.spare(ask) < share)
        return self._within_budgets(job, ask, fitting, cards)

    def _budgets(self, job: Job, cards: dict[str, Card]) -> Iterator[tuple[Workspace, set[str]]]:
        """Yield each budget of GPUs around a job, with the UUIDs of those that its jobs are on."""
        for each in (each for each in job.workspaces if each.budget.gpus is not None):
            pids = {j.pid for j in (*self.holders.values(), *self.offers) if each in j.workspaces}
            yield each, {uuid for uuid, card in cards.items() if not pids.isdisjoint(card.grants)}

    def _within_budgets(
        self, job: Job, ask: Ask, fitting: list[Card], cards: dict[str, Card]
    ) -> list[Card]:
        """Return as many of these GPUs as a job needs, or none."""
        budgets, chosen = list(self._budgets(job, cards)), dict[str, Card]()
        for card in fitting:
            more = {*chosen, card.gpu.uuid}
            if all(more <= has or len(has | more) <= (w.budget.gpus or 0) for w, has in budgets):
                chosen[card.gpu.uuid] = card
            if len(chosen) == ask.count:
                return list(chosen.values())
        return []

    def _exceeded(self, job: Job, ask: Ask, cards: dict[str, Card]) -> Workspace | None:
        """Return what has a budget that would be passed if a job got further GPUs."""
        budgets = self._budgets(job, cards)
        return next((w for w, has in budgets if len(has) + ask.count > (w.budget.gpus or 0)), None)

    def could_start(self, job: Job, cards: dict[str, Card]) -> bool:
        """Whether a job would fit in these cards, if none were kept for another."""
        assert job.gpu_ask
        ask, share = job.gpu_ask, self.share_of(job)
        suitable = (cards[gpu.uuid] for gpu in self._suitable(ask, share))
        fitting = [card for card in suitable if card.fits(ask, share)]
        return bool(self._within_budgets(job, ask, fitting, cards))

    def _passers(self, job: Job, cards: dict[str, Card], now: float) -> dict[str, set[int]]:
        """Return the pids on each GPU of the jobs that have passed a waiting job.

        A job that waits for batch jobs is left out: it may be waiting for one that the GPUs would
        be kept from.
        """
        waiters = {pid for pid, holder in self.holders.items() if holder.waits_until > now}
        return {
            uuid: {pid for pid, g in card.grants.items() if g.since >= job.waiting_since} - waiters
            for uuid, card in cards.items()
        }

    def _keep_room_for(
        self,
        job: Job,
        ask: Ask,
        cards: dict[str, Card],
        passers: dict[str, set[int]],
        over: Workspace,
    ) -> None:
        """Keep the room in a budget for a job once only jobs that have passed it are in its way."""
        older = {
            uuid: Card(card.gpu, {p: g for p, g in card.grants.items() if p not in passers[uuid]})
            for uuid, card in cards.items()
        }
        if not self._exceeded(job, ask, older):
            self.kept_budgets.add(over)

    def _keep_for(
        self, job: Job, ask: Ask, cards: dict[str, Card], passers: dict[str, set[int]]
    ) -> None:
        """Keep GPUs for a job once only jobs that have passed it are in its way.

        Until then they could stand idle for as long as an older job or a stranger runs.
        """
        share = self.share_of(job)
        candidates = self._open_to(ask, share, cards)
        wanted = [card for card in candidates if card.fits(ask, share, passers[card.gpu.uuid])]
        if len(wanted) >= ask.count:
            wanted.sort(key=lambda card: (len(card.grants), card.gpu.index))
            self.kept |= {card.gpu.uuid: job for card in wanted[: ask.count]}

    # Why a job waits

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        ask = job.gpu_ask
        if not ask or self.allows(job) or (job in self.fitting and not self.has_place(job)):
            return None
        if job in self.held_back:  # that budget gives the reason
            return None
        if cause := self.reading.refusal(ask) or (
            UNREAD if now - self.reading.at > FRESH_S else ""
        ):
            return Obstacle(self, cause)
        every, share = self.cards(), self.share_of(job)
        if over := self._exceeded(job, ask, every):
            most = text.count(over.budget.gpus or 0, "GPU")
            needs = f"needs {ask.count} GPUs, and " * (ask.count > (over.budget.gpus or 0) > 0)
            return Obstacle(self, f"{needs}its {whose(over.id)} has a budget of {most}")
        cards = [every[gpu.uuid] for gpu in self._suitable(ask, share)]
        free = [card for card in cards if card.fits(ask, share)]
        if len(free) >= ask.count:
            return Obstacle(self, "the free GPUs are kept for a job ahead of it")
        needs = text.count(ask.count, "GPU")
        if share == WHOLE:
            reason = f"needs {needs}, {len(free)} free"
        else:
            spare = sorted(card.spare(ask) for card in cards)[-ask.count]
            reason = f"needs {text.size(share)} on {needs}, {text.size(spare)} free"
        if taken := sum(
            card.gpu.promised is not None or (card.gpu.has_strangers and not card.grants)
            for card in cards
        ):
            reason += f"; other work uses {taken}"
        pids = Counter(pid for card in cards for pid in card.grants if pid not in ask.lenders)
        rivals = [self.holders[pid] for pid, _ in pids.most_common() if pid in self.holders]
        return Obstacle(self, reason, in_the_way=tuple(rivals[:3]))
