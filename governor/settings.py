"""The daemon's settings as plain values. `config.py` reads and validates them."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from governor.job import Terms

PolicyName = Literal["adaptive", "classic"]
FreezerName = Literal["auto", "cgroup", "signal"]

CLASSIC_LIMIT = 10.0
DEFAULT_INTERVAL_S = {"adaptive": 1.0, "classic": 60.0}
RULE_KEYS = ("exempt", "weight", "nice", "max_time", "memory", "at_once", "overflow_after")


@dataclass(frozen=True)
class Reserve:
    """Memory to keep free: a number of bytes, or a fraction of the machine's."""

    size: int = 0
    fraction: float = 0.0

    def of(self, total: int) -> int:
        return self.size + int(self.fraction * total)


@dataclass(frozen=True)
class Rule:
    """Applies to a job that matches each of `program`, `user` and `group` that is not empty."""

    program: tuple[str, ...] = ()  # shell patterns, for the name without its folder
    user: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    exempt: bool | None = None
    weight: float | None = None
    nice: int | None = None
    max_time: float | None = None
    memory: int | None = None
    at_once: int | None = None
    overflow_after: float | None = None

    def names(self, program: str) -> bool:
        return any(fnmatchcase(program, pattern) for pattern in self.program)

    def matches(self, program: str, user: str, groups: Collection[str]) -> bool:
        return (
            (not self.program or self.names(program))
            and (not self.user or user in self.user)
            and (not self.group or any(group in groups for group in self.group))
        )


@dataclass(frozen=True)
class Slurm:
    shared_paths: tuple[str, ...] = ()
    partition: str | None = None
    account: str | None = None
    options: tuple[str, ...] = ()
    jobs_per_user: int = 8
    submissions_per_minute: float = 120.0

    def srun_options(self) -> list[str]:
        named = {"partition": self.partition, "account": self.account}
        return [*(f"--{key}={value}" for key, value in named.items() if value), *self.options]


@dataclass(frozen=True)
class Limits:
    """What a policy keeps to, with every default filled in."""

    load: float
    max_time: float
    interval: float


@dataclass(frozen=True)
class Settings:
    limit: float | None = None  # None: the policy's default
    max_time: float = 4 * 3600.0
    interval: float | None = None  # None: the policy's default
    policy: PolicyName = "adaptive"
    freezer: FreezerName = "auto"
    grace: float = 30.0
    nice: int = 10
    memory_reserve: Reserve = Reserve(fraction=0.05)
    admin_group: str | None = None
    watch: tuple[str, ...] = ()
    metrics_file: str | None = None
    slurm: Slurm = Slurm()
    rules: tuple[Rule, ...] = ()

    def limits(self, cpus: float) -> Limits:
        default = CLASSIC_LIMIT if self.policy == "classic" else cpus
        load = default if self.limit is None else self.limit
        return Limits(load, self.max_time, self.interval or DEFAULT_INTERVAL_S[self.policy])

    def terms(self, program: str, user: str, groups: Collection[str]) -> Terms:
        """Every matching rule applies; where two set the same key, the later one wins."""
        terms = Terms(nice=self.nice)
        for number, rule in enumerate(self.rules):
            if rule.matches(program, user, groups):
                for key in RULE_KEYS:
                    if (value := getattr(rule, key)) is not None:
                        setattr(terms, key, value)
                if rule.at_once is not None:
                    terms.at_once_rule = number
        return terms
