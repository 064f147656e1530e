"""Whether a job fits on one GPU, beside the jobs that have been given it and everything else."""

from collections.abc import Collection
from typing import NamedTuple

from governor.core.gpu import AUTO, WHOLE, Ask, Gpu, Grant

DISPLAYS_SHARE = 1 / 16  # of an idle GPU's memory, which a display server may keep


class Card(NamedTuple):
    """A job's `lenders` wait for it, so what they have been given is its own.

    Where a method takes `gone`, it answers as if the jobs with those pids had ended.
    """

    gpu: Gpu
    grants: dict[int, Grant]  # by pid

    def reserved(self, without: Collection[int] = ()) -> int:
        """Return the bytes that jobs have been given, and have yet to use."""
        return sum(
            max((grant.share or self.gpu.total) - self.gpu.used.get(pid, 0), 0)
            for pid, grant in self.grants.items()
            if pid not in without
        )

    def spare(self, ask: Ask, gone: Collection[int] = ()) -> int:
        gpu, without = self.gpu, {*ask.lenders, *gone}
        if any(grant.share == WHOLE for pid, grant in self.grants.items() if pid not in without):
            return 0
        freed = sum(gpu.used.get(pid, 0) for pid in gone)
        free = gpu.total if self._are_strangers(gone) else gpu.free + freed
        return max(free - self.reserved(without) - (gpu.promised or 0), 0)

    def is_whole(self, ask: Ask, gone: Collection[int] = ()) -> bool:
        gpu = self.gpu
        if (self.grants.keys() | gpu.used.keys()) - {*ask.lenders, *gone}:
            return False
        if any(grant.share == WHOLE for pid, grant in self.grants.items() if pid in ask.lenders):
            return True
        return gpu.promised is None and (not gpu.has_strangers or self._are_strangers(gone))

    def _are_strangers(self, gone: Collection[int]) -> bool:
        """Whether the strangers may be these jobs, as they are in a container."""
        unseen = self.grants.keys() - self.gpu.used.keys()
        return self.gpu.has_strangers and not unseen.isdisjoint(gone)

    def fits(self, ask: Ask, share: int, gone: Collection[int] = ()) -> bool:
        gpu = self.gpu
        if gpu.unusable or gpu.total < ask.memory:
            return False
        spare = self.spare(ask, gone)
        if self.is_whole(ask, gone):
            never_free = gpu.unlisted + DISPLAYS_SHARE * gpu.total
            return ask.memory == AUTO or share <= spare + never_free
        return share != WHOLE and not gpu.is_exclusive and share <= spare
