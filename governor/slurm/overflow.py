"""Choosing the jobs that go to Slurm. Their shims submit them; the daemon runs nothing."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from governor.core.job import Job, State
from governor.core.settings import Slurm
from governor.jobs.registry import Observer, Registry
from governor.jobs.spool import log
from governor.linux import users
from governor.linux.timer import Timer
from governor.memory.estimates import RUNS_KEPT
from governor.report.history import History
from governor.shim import protocol, stay_local

FIRST_PAUSE_S = 10.0
LONGEST_PAUSE_S = 600.0
RETRY_S = 1.0  # for a job that is due, but that its user has stopped
# Slurm kills a job that outgrows its request, where here it would only have been slow.
MEMORY_MARGIN = 1.5
MEMORY_FLOOR = 64 * 2**20


@dataclass
class BackOff:
    """One user's pause after Slurm has failed. It must not stop other users."""

    pause: float = 0.0
    until: float = 0.0


class Overflow(Observer):
    def __init__(self, registry: Registry, history: History, cluster: Callable[[], Slurm]) -> None:
        self.registry = registry
        self.history = history
        self.cluster = cluster
        self.candidates: set[Job] = set()
        self.remote: set[Job] = set()
        self.back_offs: defaultdict[int, BackOff] = defaultdict(BackOff)
        self.next_submission = 0.0
        self.timer = Timer(self._review)

    def reconsider(self) -> None:
        """Look at every job again, since the rules may have changed."""
        for job in self.registry.jobs.values():
            self.changed(job)

    def changed(self, job: Job) -> None:
        was_remote = job in self.remote
        self.candidates.discard(job)
        self.remote.discard(job)
        state = job.state if job in self.registry else None
        may_go = job.terms.overflow_after is not None and not (job.launched or job.stays_local)
        if state is State.REMOTE:
            self.remote.add(job)
        elif state is State.QUEUED and may_go:
            self.candidates.add(job)
            self.timer.by(self._due(job))
        if was_remote:
            self.timer.by(self.next_submission)

    def _due(self, job: Job) -> float:
        waited = job.waiting_since + (job.terms.overflow_after or 0.0)
        return max(waited, self.back_offs[job.uid].until, self.next_submission)

    def _review(self) -> None:
        now = time.monotonic()
        in_slurm = Counter(job.uid for job in self.remote)
        # While Slurm is failing a user, one job at a time finds out whether it still does.
        probing = {
            job.uid for job in self.remote if not job.slurm_id and self.back_offs[job.uid].pause
        }
        candidates = self.candidates if self.registry.is_open else ()
        for job in sorted(candidates, key=lambda job: (in_slurm[job.uid], job.order)):
            if in_slurm[job.uid] >= self.cluster().jobs_per_user or job.uid in probing:
                continue  # the next change to one of those brings us back
            if (due := self._due(job)) > now:
                self.timer.by(due)
            elif self.registry.is_stopped_by_user(job):
                self.timer.by(now + RETRY_S)
            else:
                self.next_submission = now + 60 / self.cluster().submissions_per_minute
                self.registry.overflow(job)

    def terms(self, job: Job) -> bytes:
        """Return what the shim needs in order to submit the job."""
        runs = [
            entry
            for entry in self.history.entries
            if (entry["uid"], entry["program"]) == (job.uid, job.program)
            and entry["outcome"] in ("finished", "failed", "ended")
        ][-RUNS_KEPT:]
        cores = max((run["cpu"] / max(run["ran"], 0.1) for run in runs), default=1)
        options = [f"--cpus-per-task={max(1, math.ceil(job.stated_cpus or cores - 0.2))}"]
        if job.gpu_ask:
            options.append(f"--gres=gpu:{job.gpu_ask.count}")
        peak = max((run["peak_memory"] for run in runs), default=0)
        stated = min(filter(None, (job.stated_memory, job.max_memory)), default=None)
        memory = stated or (peak and peak * MEMORY_MARGIN + MEMORY_FLOOR)
        cluster = self.cluster()
        # srun refuses --mem beside --mem-per-cpu; otherwise the admin's options come last and win.
        if memory and not any(option.startswith("--mem-per-") for option in cluster.options):
            options.append(f"--mem={math.ceil(memory / 2**20)}M")
        return "\n".join([*cluster.shared_paths, "", *options, *cluster.srun_options()]).encode()

    def hear(self, job: Job, report: bytes) -> bool:
        """Take a remote job's report. Returns whether the job has come back."""
        kind, _, detail = report.partition(b" ")
        words, back_off = detail.decode(errors="replace"), self.back_offs[job.uid]
        if kind == protocol.STARTED and detail.isdigit():
            job.slurm_id = int(detail) % 2**32
            self.registry.note_change(job)
            back_off.pause = 0.0
        elif kind == protocol.UNFIT:
            # The reason is shown to everyone, so it has to be one of ours.
            job.stays_local = words if words in stay_local.ALL else "its shim cannot submit it"
            self.next_submission = 0.0
        elif kind == protocol.FAILED:
            now = time.monotonic()
            if not back_off.pause:
                log.warning(
                    "Slurm did not start a job of %s, which stays queued: %s",
                    users.name(job.uid),
                    words,
                )
            if now >= back_off.until:  # jobs that fail together count once
                back_off.pause = min(max(2 * back_off.pause, FIRST_PAUSE_S), LONGEST_PAUSE_S)
                back_off.until = now + back_off.pause
        return kind in (protocol.UNFIT, protocol.FAILED)
