"""Checking a config file's keys against `Settings`, with a message for each kind of mistake."""

from collections.abc import Callable
from typing import Any, get_type_hints

from governor.core import values
from governor.core.job import Terms
from governor.core.settings import BudgetRule, Rule, Settings, Slurm
from governor.linux import users

Reader = Callable[[Any], Any]

# Readers that need the name service, which `core` may not use.
LOOK_UPS: dict[str, list[Reader]] = {
    "user": [lambda names: tuple(map(users.existing_uid, names))],
    "group": [lambda names: tuple(map(users.existing_gid, names))],
    "admin_group": [users.existing_gid, users.group_name],
}


def _keys(declared: type) -> dict[str, list[Reader]]:
    """Return the fields that are annotated with readers, and those readers."""
    keys = {}
    for name, hint in get_type_hints(declared, include_extras=True).items():
        if readers := [each for each in getattr(hint, "__metadata__", ()) if callable(each)]:
            keys[name] = readers + LOOK_UPS.get(name, [])
    return keys


TOP, MATCHERS = _keys(Settings), _keys(Rule)
TABLES = {
    "": TOP,
    "rule": MATCHERS | _keys(Terms),
    "slurm": _keys(Slurm),
    "budget": _keys(BudgetRule),
}


def _unknown_key(key: str, table: str) -> str:
    top_level = [*TOP, *filter(None, TABLES)]
    if table and key in top_level:
        return "it belongs at the top of the file, above the first table"
    for other, keys in TABLES.items():
        if not table and key in keys:
            return f"it belongs in a `{other}` table"
    known = TABLES[table] if table else top_level
    if guess := values.nearest(key, known):
        return f"unknown key; did you mean `{guess}`?"
    return f"unknown key; the keys are {', '.join(known)}"


def _read_table(content: dict[str, Any], table: str, place: str) -> dict[str, Any]:
    settings = {}
    for key, value in content.items():
        try:
            if key not in TABLES[table]:
                raise ValueError(_unknown_key(key, table))
            for read in TABLES[table][key]:
                value = read(value)
        except ValueError as error:
            raise ValueError(f"{place}`{key}`: {error}") from None
        settings[key] = value
    return settings


def _read_rule(content: dict[str, Any], number: int) -> Rule:
    terms = _read_table(content, "rule", f"`rule` #{number} ")
    matchers = {key: terms.pop(key) for key in MATCHERS if key in terms}
    return Rule(**matchers, terms=terms)


def _read_budget(content: dict[str, Any], number: int) -> BudgetRule:
    budget = BudgetRule(**_read_table(content, "budget", f"`budget` #{number} "))
    if not budget.per:
        raise ValueError(
            f'`budget` #{number}: say whom it is for, with per = "user" or "workspace"'
        )
    if not budget.limits:
        keys = "`memory`, `cpus`, `gpus` or `time_limit`"
        raise ValueError(f"`budget` #{number}: it limits nothing; give {keys}")
    return budget


def _pop_tables(content: dict[str, Any], name: str, read: Callable[..., Any]) -> tuple[Any, ...]:
    tables = content.pop(name, [])
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise ValueError(
            f"`{name}`: begin each {name} with a line `[[{name}]]`, in double brackets"
        )
    return tuple(read(table, number) for number, table in enumerate(tables, 1))


def validate(content: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a file gives. Raises ValueError, naming the key."""
    slurm = content.pop("slurm", {})
    if not isinstance(slurm, dict):
        raise ValueError("`slurm`: begin it with a line `[slurm]`, in single brackets")
    tables = {
        "rules": _pop_tables(content, "rule", _read_rule),
        "budgets": _pop_tables(content, "budget", _read_budget),
        "slurm": _read_table(slurm, "slurm", "`slurm` "),
    }
    return _read_table(content, "", "") | tables
