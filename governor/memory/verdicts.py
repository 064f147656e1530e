"""What the rules for runaways ask about a job, and what they decide."""

from enum import Enum, auto
from typing import NamedTuple

from governor.core.job import Job


class Verb(Enum):
    AIM = auto()  # it comes at each sample, for as long as the job is the one to pay
    WARN = auto()  # it would be frozen, but is not ours to touch
    STOP = auto()
    RESUME = auto()
    SPARE = auto()  # the policy has frozen it, and must let it run for a moment
    TELL = auto()  # it waits for other jobs to make room
    ACCUSE = auto()  # it is a runaway, since no other job can
    MEASURE = auto()  # it seems to be over a limit of ours, which an exact reading must confirm
    END = auto()  # the part of it that grew
    END_ALL = auto()  # the whole job
    KILL = auto()  # it goes on growing after SIGTERM


class Verdict(NamedTuple):
    verb: Verb
    job: Job
    cause: str = ""
    delay: float = 0.0  # of an accusation
    jobs: list[Job] | None = None  # those to measure; None for all that is governed


class Suspect(NamedTuple):
    """What is known of the part of a job that has grown."""

    age: float = 0.0
    is_ours: bool = True  # nobody is using it, and nobody has asked us to leave it alone
    may_stop: bool = True  # no shell would see it stop
    dies_with_others: frozenset[str] = frozenset()  # if the kernel kills it for one of these pools
    is_protected: bool = False
