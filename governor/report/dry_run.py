"""A dry run: the daemon decides as usual, with a freezer and a spool that do nothing."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from governor.core.errors import Problem
from governor.core.job import Job, State
from governor.core.settings import Settings
from governor.freezer import Freezer
from governor.jobs import recovery
from governor.jobs.registry import Observer, Registry
from governor.jobs.scheduler import Scheduler
from governor.jobs.spool import Spool, log
from governor.memory.enforcer import Enforcer
from governor.memory.verdicts import Verb, Verdict


class DryFreezer(Freezer):
    def stops(self, job: Job) -> bool:
        return False

    def check_hold(self) -> None:
        raise Problem("a dry run freezes nothing; restart the daemon without --dry-run")

    def may_stop(self, job: Job) -> bool:
        return True

    def freeze(self, job: Job, record: Callable[[Job], None]) -> None:
        pass

    def is_frozen(self, job: Job) -> bool:
        return True


class DrySpool(Spool):
    def save(self, job: Job) -> None:
        pass

    def records(self) -> Iterator[tuple[int, int, Job | None]]:
        """Let go of the jobs that an earlier daemon has left, instead of handing them on."""
        records = list(super().records())
        recovery.release_all(self, [job for _, _, job in records if job])
        return (record for record in records if record[2] is None)


def harmless(settings: Settings) -> Settings:
    """Leave out the settings that would act on a job by other means than the freezer."""
    acting = ("nice", "overflow_after")
    rules = tuple(
        dataclasses.replace(rule, terms={k: v for k, v in rule.terms.items() if k not in acting})
        for rule in settings.rules
    )
    return dataclasses.replace(settings, freezer="signal", low_priority=False, nice=0, rules=rules)


class DryEnforcer(Enforcer):
    def carry_out(self, verdict: Verdict) -> None:
        verb, job, cause = verdict.verb, verdict.job, verdict.cause
        if verb in (Verb.STOP, Verb.END_ALL) and not job.cause:
            self.note_cause(job, cause)
            would = "freeze" if verb is Verb.STOP else "end"
            log.info("would %s job %d (%s): %s", would, job.pid, job.program, cause)


class Commentary(Observer):
    """Logs each decision that would have changed something."""

    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self.registry, self.scheduler = registry, scheduler
        self.told: WeakKeyDictionary[Job, State] = WeakKeyDictionary()

    def changed(self, job: Job) -> None:
        # A new job is queued for an instant, before the policy has decided on it.
        asyncio.get_running_loop().call_soon(self._tell, job)

    def _tell(self, job: Job) -> None:
        if job not in self.registry or job.state is self.told.get(job, State.RUNNING):
            return
        self.told[job] = job.state
        if job.state is State.QUEUED:
            verb, reason = "queue", self.scheduler.policy.reason(job, time.monotonic())
        else:
            verb = "run" if job.state is State.RUNNING else "freeze"
            reason = job.reason
        log.info("would %s job %d (%s): %s", verb, job.pid, job.program, reason)
