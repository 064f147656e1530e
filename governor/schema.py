"""The keys of a config file, and the message for each way of getting one wrong."""

import difflib
import grp
import pwd
import re
import shlex
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
)

from governor import users, values
from governor.settings import FreezerName, PolicyName, Reserve, Rule


def _nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(known), 1, 0.55)), None)


def _one_of(choices: tuple[str, ...]) -> BeforeValidator:
    def check(value: object) -> str:
        word = str(value).strip().lower()
        if word in choices:
            return word
        guess = _nearest(word, choices)
        remedy = f'did you mean "{guess}"?' if guess else f"choose from {', '.join(choices)}"
        raise ValueError(f"{value!r} is not known; {remedy}")

    return BeforeValidator(check)


def _names(value: object) -> tuple[str, ...]:
    """A list, or one string with commas in it."""
    items = value if isinstance(value, list) else [value]
    if not all(type(item) in (str, int) for item in items):
        raise ValueError(f'{value!r} is not a name or a list of names, such as ["cc1", "ld"]')
    return tuple(name for item in items for name in re.split(r"[,;\s]+", str(item)) if name)


def _programs(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if "/" in name:
            raise ValueError(
                f'{name!r} is a path; give the name alone, "{name.rpartition("/")[2]}"'
            )
    return names


def _existing(
    kind: str, look_up: Callable[[str], object], name_of: Callable[[int], str]
) -> Callable[[str], str]:
    def check(name: str) -> str:
        name = name.strip()
        try:
            if name.isdecimal():
                return name_of(int(name))
            look_up(name)
        except (KeyError, OverflowError):
            raise ValueError(f"there is no {kind} {name!r}; check with `getent`") from None
        return name

    return check


def _not_empty(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise ValueError("it is empty; name something, or leave the key out to match everything")
    return names


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number")
    return value


def _absolute(path: str) -> str:
    if not path.strip().startswith("/"):
        raise ValueError(f"{path!r} is not an absolute path; begin it with /")
    return path.strip()


def _one_line(word: str) -> str:
    if not word.strip() or not word.isprintable():
        raise ValueError(f"{word!r} is empty or has a control character; write it on one line")
    return word.strip()


def _paths(value: object) -> object:
    return re.split(r"[,;:]\s*(?=/)", value) if isinstance(value, str) else value


def _options(value: object) -> object:
    """As for a shell, so that `"--time 10"` is two words also inside a list."""
    items = value if isinstance(value, list) else [value]
    words = [word for item in items for word in shlex.split(str(item))]
    if words and not words[0].startswith("-"):
        raise ValueError(f'{words[0]!r} is not an option of srun; write one as "--time=10"')
    return words


OneLine = AfterValidator(_one_line)
_user = _existing("user", pwd.getpwnam, users.name)
_group = _existing("group", grp.getgrnam, users.group_name)
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Matcher = Annotated[Names, AfterValidator(_not_empty)]
Time = Annotated[float, PlainValidator(values.time)]
Number = BeforeValidator(_no_boolean)
Nice = Annotated[int, Field(ge=0, le=19), Number]
AbsolutePath = Annotated[str, AfterValidator(_absolute)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def given(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.model_fields_set}


class RuleTable(Table):
    program: Annotated[Matcher, AfterValidator(_programs)] = ()
    user: Annotated[Matcher, AfterValidator(lambda names: tuple(map(_user, names)))] = ()
    group: Annotated[Matcher, AfterValidator(lambda names: tuple(map(_group, names)))] = ()
    exempt: bool | None = None
    weight: Annotated[float, Field(ge=0.01, le=100), Number] | None = None
    nice: Nice | None = None
    max_time: Time | None = None
    memory: Annotated[int, PlainValidator(values.size)] | None = None
    at_once: Annotated[int, Field(ge=1, le=10**6), Number] | None = None
    overflow_after: Time | None = None


class SlurmTable(Table):
    shared_paths: Annotated[
        tuple[Annotated[AbsolutePath, OneLine], ...], BeforeValidator(_paths)
    ] = ()
    partition: Annotated[str, OneLine] | None = None
    account: Annotated[str, OneLine] | None = None
    options: Annotated[tuple[Annotated[str, OneLine], ...], BeforeValidator(_options)] = ()
    jobs_per_user: Annotated[int, Field(ge=1, le=10**4), Number] | None = None
    submissions_per_minute: Annotated[float, Field(ge=0.01, le=10**5), Number] | None = None


class File(Table):
    limit: Annotated[float, PlainValidator(values.load)] | None = None
    max_time: Time | None = None
    interval: Annotated[float, PlainValidator(values.interval)] | None = None
    policy: Annotated[PolicyName, _one_of(get_args(PolicyName))] | None = None
    freezer: Annotated[FreezerName, _one_of(get_args(FreezerName))] | None = None
    grace: Time | None = None
    nice: Nice | None = None
    memory_reserve: Annotated[Reserve, PlainValidator(values.reserve)] | None = None
    admin_group: Annotated[str, AfterValidator(_group)] | None = None
    watch: Annotated[Names, AfterValidator(_programs)] = ()
    metrics_file: AbsolutePath | None = None
    slurm: SlurmTable = SlurmTable()
    rule: list[RuleTable] = []


TABLES: dict[str, type[Table]] = {"": File, "rule": RuleTable, "slurm": SlurmTable}


def _unknown_key(key: str, table: str) -> str:
    if table and key in File.model_fields:
        return "it belongs at the top of the file, above the first table"
    for other, model in TABLES.items():
        if not table and key in model.model_fields:
            return f"it belongs in a `{other}` table"
    known = TABLES[table].model_fields
    guess = _nearest(key, known)
    return (
        f"unknown key; did you mean `{guess}`?"
        if guess
        else f"unknown key; the keys are {', '.join(known)}"
    )


def validate(content: dict[str, Any]) -> dict[str, Any]:
    """The settings that a file gives. Raises ValueError, naming the key."""
    try:
        settings = File.model_validate(content).given()
    except ValidationError as failure:
        error = failure.errors()[0]
        place = error["loc"]
        key = " ".join(f"#{part + 1}" if isinstance(part, int) else f"`{part}`" for part in place)
        if error["type"] == "extra_forbidden":
            cause = _unknown_key(str(place[-1]), str(place[0]) if len(place) > 1 else "")
        elif error["type"] == "value_error":
            cause = str(error["ctx"]["error"])
        elif place == ("slurm",):
            cause = "begin it with a line `[slurm]`, in single brackets"
        elif place == ("rule",):
            cause = "begin each rule with a line `[[rule]]`, in double brackets"
        else:
            cause = f"{error['msg'].replace('Input', 'it')}, not {error['input']!r}"
        raise ValueError(f"{key}: {cause}") from None
    settings["rules"] = tuple(Rule(**table.given()) for table in settings.pop("rule", []))
    settings["slurm"] = settings.get("slurm", SlurmTable()).given()
    return settings
