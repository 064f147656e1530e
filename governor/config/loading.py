"""Reading the settings: the config file, then its drop-ins in name order, then the flags."""

import re
import tomllib
from pathlib import Path
from typing import Any

from governor.config import schema
from governor.core.errors import Problem
from governor.core.settings import BudgetRule, Rule, Settings, Slurm

MAX_SIZE = 2**20  # bytes


def _syntax_problem(error: tomllib.TOMLDecodeError, text: str) -> str:
    found = re.search(r"line (\d+)", str(error))
    lines = text.split("\n")
    line = (lines[int(found[1]) - 1] if found else text.strip().rpartition("\n")[2]).strip()
    key, equals, value = (part.strip() for part in line.partition("="))
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        remedy = 'use straight quotes (")'
    elif any(character.isspace() and character not in " \t" for character in line):
        remedy = "it has an unusual space character; type it again"
    elif "overwrite" in str(error):
        remedy = "the key is set twice; keep one"
    elif re.fullmatch(r"\d+,\d+", value):
        remedy = f"write a fraction with a point, as {value.replace(',', '.')}"
    elif equals and value and value[0] not in "\"'[{":
        word = value.partition("#")[0].strip()
        written = word.lower() if word.lower() in ("true", "false") else f'"{word}"'
        remedy = f"write {key} = {written}"
    else:
        remedy = 'a setting is written as key = "value", and a comment begins with #'
    return f"{error} in {line[:60]!r}; {remedy}"


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
        if len(content) > MAX_SIZE:
            raise Problem(f"{path} is over the limit of 1 MiB; is it a config file?")
        text = content.decode("utf-8-sig")
        try:
            return schema.validate(tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise Problem(f"{path}: {_syntax_problem(error, text)}") from None
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise Problem(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Problem(f"{path}: {error}") from None


def load(path: Path, required: bool, flags: dict[str, Any]) -> Settings:
    """Read a config file and its drop-ins. Rules and budgets add up; other keys are replaced."""
    drop_ins = sorted(path.with_suffix(".d").glob("[!.]*.toml")) if path.name else []
    merged: dict[str, Any] = {}
    rules: tuple[Rule, ...] = ()
    budgets: tuple[BudgetRule, ...] = ()
    slurm: dict[str, Any] = {}
    for file in [path, *drop_ins] if required or path.exists() else drop_ins:
        merged |= read(file)
        rules += merged.pop("rules")
        budgets += merged.pop("budgets")
        slurm |= merged.pop("slurm")
    merged |= {key: value for key, value in flags.items() if value is not None}
    settings = Settings(**merged, rules=rules, budgets=budgets, slurm=Slurm(**slurm))
    if settings.overflows and not settings.slurm.shared_paths:
        raise Problem(
            f"{path}: a rule has `overflow_after`; set `shared_paths` in a `[slurm]` table too"
        )
    return settings
