"""Finding a wait for a batch job that can never end, because the waiting side has the GPUs."""

from collections.abc import Collection

from msgspec import structs

from governor.core.job import Job
from governor.core.policy.gpu_room import DISPLAYS_SHARE, Room
from governor.core.policy.gpus import Gpus

FORGET_S = 3.0  # a command that waits says so every second

Holders = tuple[int, ...]  # the pids of the jobs with GPUs that a waiting command runs inside


def _left_to(holders: Collection[int], room: Room) -> Room:
    """Return a GPU as it will be when all but these jobs have left it."""
    gpu = room.gpu
    used = {pid: size for pid, size in gpu.used.items() if pid in holders}
    free = gpu.total - min(gpu.unlisted, int(DISPLAYS_SHARE * gpu.total)) - sum(used.values())
    gpu = structs.replace(gpu, free=free, used=used, has_strangers=False, promised=None)
    return Room(gpu, {pid: grant for pid, grant in room.grants.items() if pid in holders})


class GpuWaits:
    def __init__(self) -> None:
        self._heard_at: dict[tuple[Holders, Job], float] = {}

    def is_endless(self, holders: Holders, awaited: Job, gpus: Gpus, now: float) -> bool:
        """Note a wait, and judge it. An endless one is given up, which lets the others go on."""
        self._heard_at[holders, awaited] = now
        self._heard_at = {
            wait: at
            for wait, at in self._heard_at.items()
            if now - at < FORGET_S and wait[1].lacks_gpus
        }
        stuck, rooms = set(self._heard_at), gpus.rooms()
        while (holders, awaited) in stuck:
            staying = {pid for pids, _ in stuck for pid in pids}
            left = {uuid: _left_to(staying, room) for uuid, room in rooms.items()}
            if not (ending := {wait for wait in stuck if gpus.could_start(wait[1], left)}):
                self._heard_at = {w: at for w, at in self._heard_at.items() if w[0] != holders}
                return True
            stuck -= ending
        return False
