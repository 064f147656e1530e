"""Finding a wait for a batch job that can never end, because the waiting side has the GPUs."""

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from msgspec import structs

from governor.core.job import Job
from governor.gpus.allocation import Gpus
from governor.gpus.fit import DISPLAYS_SHARE, Card

FORGET_S = 3.0  # a command that waits says so every second
MAX_WAITS = 256  # bounds the cost of judging one


class Wait(NamedTuple):
    around: tuple[int, ...]  # the pids of the jobs that cannot end while it lasts
    awaited: Collection[Job]


def _left_to(holders: Collection[int], card: Card) -> Card:
    """Return a GPU as it will be when all but these jobs have left it."""
    gpu = card.gpu
    used = {pid: size for pid, size in gpu.used.items() if pid in holders}
    free = gpu.total - min(gpu.unlisted, int(DISPLAYS_SHARE * gpu.total)) - sum(used.values())
    gpu = structs.replace(gpu, free=free, used=used, has_strangers=False, promised=None)
    return Card(gpu, {pid: grant for pid, grant in card.grants.items() if pid in holders})


def _is_endless(wait: Wait, others: Iterable[Wait], gpus: Gpus) -> bool:
    """Strike out the waits that can end, and so free their jobs, until no more can."""
    stuck, cards = [wait, *others], gpus.cards()
    while stuck and stuck[0] is wait:
        staying = {pid for each in stuck for pid in each.around}
        left = {uuid: _left_to(staying, card) for uuid, card in cards.items()}
        blocked = {
            job
            for job in {job for each in stuck for job in each.awaited}
            if (not gpus.could_start(job, left) if job.lacks_gpus else job.pid in staying)
        }
        before, stuck = len(stuck), [each for each in stuck if not blocked.isdisjoint(each.awaited)]
        if len(stuck) == before:
            return True
    return False


class GpuWaits:
    """The waits that commands have reported lately, each under a key of its own."""

    def __init__(self) -> None:
        self._heard: dict[Hashable, tuple[Wait, float]] = {}

    def note(self, key: Hashable, wait: Wait, now: float) -> None:
        self._heard = {k: each for k, each in self._heard.items() if now - each[1] < FORGET_S}
        if key in self._heard or len(self._heard) < MAX_WAITS:
            self._heard[key] = wait, now

    def give_up_if_endless(self, wait: Wait, unreported: list[Wait], gpus: Gpus) -> bool:
        """Forget an endless wait at once, so that those that it blocks are not refused too."""
        others = [each for each, _ in self._heard.values()]
        if is_endless := _is_endless(wait, others + unreported[:MAX_WAITS], gpus):
            self._heard = {k: v for k, v in self._heard.items() if v[0].around != wait.around}
        return is_endless
