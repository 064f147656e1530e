"""The ledger: what jobs have taken of each resource, and what keeps another from starting.

Each part of it is one file. It keeps its account up to date as jobs change, so that asking about
one job never means counting all the others.
"""

from typing import NamedTuple

from governor.core.job import Job
from governor.core.settings import Limits
from governor.policy.model import Sample


class Obstacle(NamedTuple):
    resource: "Resource"
    reason: str  # as `governor queue` shows it
    holds_up_terminal: bool = False  # the later jobs of the same terminal wait behind this one
    in_the_way: tuple[Job, ...] = ()  # a few of the jobs that have the resource, the biggest first


class Part:
    """Something that a policy keeps up to date."""

    limits: Limits  # the policy sets these

    def update(self, job: Job, now: float) -> None:
        """Take what a new or changed job uses in its present state, and give back the rest."""

    def remove(self, job: Job, now: float) -> None:
        """Give back all that an ended job had."""

    def observe(self, sample: Sample) -> None:
        """Correct the account from a measurement, and stop keeping anything for waiting jobs."""


class Resource(Part):
    """Something that jobs compete for. Only `obstacle` has to be overridden."""

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        """Say why a job cannot have this resource now. Asking changes nothing."""
        raise NotImplementedError

    def keep_for(self, job: Job, passed_since: float) -> None:
        """Keep what comes free for a refused job, if only jobs that passed it are in its way.

        Those are the jobs that started after `passed_since`.
        """
