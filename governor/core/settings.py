"""The daemon's settings. A field that is annotated with readers is a key of the config file."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from governor.core import programs, values
from governor.core.job import FREEZE_AFTER_S, Terms
from governor.core.values import Amount
from governor.core.workspace import Budget

CLASSIC_LIMIT = 10.0
DEFAULT_INTERVAL_S = {"adaptive": 1.0, "classic": 60.0}


@dataclass(frozen=True)
class Rule:
    """Applies to a job that matches each of `program`, `user` and `group` that is not empty."""

    program: Annotated[tuple[str, ...], values.programs, values.not_empty] = ()  # patterns
    user: Annotated[tuple[int, ...], values.names, values.not_empty] = ()  # looked up when read
    group: Annotated[tuple[int, ...], values.names, values.not_empty] = ()
    terms: dict[str, Any] = field(default_factory=dict)  # its other keys, declared in `Terms`

    def matches(self, program: str, user: int, groups: Collection[int]) -> bool:
        return (
            (not self.program or programs.matches(program, self.program))
            and (not self.user or user in self.user)
            and (not self.group or any(group in groups for group in self.group))
        )


@dataclass(frozen=True)
class BudgetRule:
    """A `[[budget]]` table. `user` and `group` select, as in a rule."""

    per: Annotated[str, values.one_of("workspace", "user")] = ""
    user: Annotated[tuple[int, ...], values.names, values.not_empty] = ()
    group: Annotated[tuple[int, ...], values.names, values.not_empty] = ()
    memory: Annotated[Amount | None, values.memory_limit] = None
    cpus: Annotated[float | None, values.cpus] = None
    gpus: Annotated[int | None, values.integer(0, 10**4)] = None
    time_limit: Annotated[float | None, values.interval] = None

    @property
    def limits(self) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in Budget.__struct_fields__}
        return {key: value for key, value in given.items() if value is not None}


@dataclass(frozen=True)
class Slurm:
    shared_paths: Annotated[tuple[str, ...], values.paths] = ()
    partition: Annotated[str | None, values.line] = None
    account: Annotated[str | None, values.line] = None
    options: Annotated[tuple[str, ...], values.srun_options] = ()
    jobs_per_user: Annotated[int, values.integer(1, 10**4)] = 8
    submissions_per_minute: Annotated[float, values.number(0.01, 10**5)] = 120.0

    def srun_options(self) -> list[str]:
        named = {"partition": self.partition, "account": self.account}
        return [*(f"--{key}={value}" for key, value in named.items() if value), *self.options]


@dataclass(frozen=True)
class Limits:
    """What a policy keeps to, with every default filled in."""

    load: float
    max_time: float
    interval: float
    strict: bool = False  # someone has set the load, so no extra job runs above it


@dataclass(frozen=True)
class Settings:
    limit: Annotated[float | None, values.load] = None  # None: the policy's default
    max_time: Annotated[float, values.time] = 4 * 3600.0
    interval: Annotated[float | None, values.interval] = None  # None: the policy's default
    policy: Annotated[str, values.one_of("adaptive", "classic")] = "adaptive"
    freezer: Annotated[str, values.one_of("auto", "cgroup", "signal")] = "auto"
    grace: Annotated[float, values.time] = 30.0
    freeze_after: Annotated[float, values.time] = FREEZE_AFTER_S
    low_priority: Annotated[bool, values.boolean] = True
    nice: Annotated[int | None, values.integer(0, 19)] = None
    memory_reserve: Annotated[Amount, values.reserve] = Amount(fraction=0.05)  # noqa: RUF009
    memory_limit: Annotated[Amount | None, values.memory_limit] = None
    end_runaway_after: Annotated[float | None, values.time_or_never] = None  # None: by its age
    hide_gpus: Annotated[bool, values.boolean] = False
    admin_group: Annotated[str | None, values.line] = None
    watch: Annotated[tuple[str, ...], values.programs] = ()
    wrap: Annotated[tuple[str, ...], values.programs] = ()
    metrics_file: Annotated[str | None, values.path] = None
    slurm: Slurm = Slurm()
    rules: tuple[Rule, ...] = ()
    budgets: tuple[BudgetRule, ...] = ()

    def limits(self, cpus: float) -> Limits:
        default = CLASSIC_LIMIT if self.policy == "classic" else cpus
        load = default if self.limit is None else self.limit
        interval = self.interval or DEFAULT_INTERVAL_S[self.policy]
        return Limits(load, self.max_time, interval, strict=self.limit is not None)

    @property
    def lowers_jobs(self) -> bool:
        return self.low_priority and self.policy == "adaptive"

    @property
    def overflows(self) -> bool:
        return any("overflow_after" in rule.terms for rule in self.rules)

    @property
    def _plain_terms(self) -> Terms:
        return Terms(nice=self.nice, freeze_after=self.freeze_after)

    @property
    def named_programs(self) -> tuple[str, ...]:
        """Return the patterns that every governed shell governs, besides compilers and linkers."""
        in_rules = (name for rule in self.rules for name in rule.program if name.strip("*"))
        return (*self.wrap, *in_rules)

    def may_overflow(self, names: Collection[str], user: int, groups: Collection[int]) -> bool:
        return all(self.terms(name, user, groups).overflow_after is not None for name in names)

    def budget(self, per: str, user: int, groups: Collection[int], total_memory: int) -> Budget:
        """Return a user's budget, or their workspaces'. Where two set a key, the later one wins."""
        keys: dict[str, Any] = {}
        for each in self.budgets:
            if each.per == per and Rule(user=each.user, group=each.group).matches("", user, groups):
                keys |= each.limits
        if memory := keys.get("memory"):
            keys["memory"] = max(memory.of(total_memory), values.LEAST_MEMORY_LIMIT)
        return Budget(**keys)

    def has_same_terms(self, other: "Settings") -> bool:
        return (self.rules, self._plain_terms) == (other.rules, other._plain_terms)

    def terms(self, program: str, user: int, groups: Collection[int]) -> Terms:
        """Apply every matching rule. Where two set the same key, the later one wins."""
        terms = self._plain_terms
        for number, rule in enumerate(self.rules):
            if rule.matches(program, user, groups):
                per_user = terms.per_user
                terms = msgspec.structs.replace(terms, **rule.terms)
                if "at_once" in rule.terms:
                    terms.at_once_rule, terms.per_user = number, rule.terms.get("per_user", False)
                else:  # it says only how the `at_once` of its own rule is counted
                    terms.per_user = per_user
        return terms
