"""Things to run: `work.c` and its log, an editor, C++ sources and makefiles."""

import math
import os
import secrets
import shutil
import statistics
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Unavailable
from benchmarks.sandbox import Sandbox

PROGRAMS = Path(__file__).with_name("programs")
KEY_CPU_S = 0.01  # what an editor spends on a keystroke
KEY_PAUSE_S = 0.1  # fast typing

SOURCE = """\
#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <vector>

std::string commonest_{n}(const std::string& text) {{
    std::map<std::string, int> counts;
    std::istringstream words(text);
    for (std::string word; words >> word;) counts[word] += {n};
    std::vector<std::pair<int, std::string>> ranked;
    for (const auto& entry : counts) ranked.emplace_back(-entry.second, entry.first);
    std::sort(ranked.begin(), ranked.end());
    return ranked.empty() ? "" : ranked.front().second;
}}
"""


class Piece(NamedTuple):
    """One line of a log of `work.c`, in seconds on the monotonic clock."""

    start: float
    end: float
    cpu: float


def need(program: str, package: str) -> str:
    if found := shutil.which(program):
        return found
    raise Unavailable(f"`{program}` is not on PATH; install it (Debian: apt install {package})")


def build_work(box: Sandbox) -> Path:
    """Compiles `work.c` onto PATH, under a name that no other process on the machine has."""
    work = box.path / "bin" / f"work-{secrets.token_hex(4)}"
    work.parent.mkdir()
    box.run(need("cc", "gcc"), "-O1", "-pthread", "-o", work, PROGRAMS / "work.c")
    # The same program under a name that nothing governs.
    shutil.copy(work, work.with_name("foreground"))
    box.env["PATH"] = f"{work.parent}{os.pathsep}{box.env['PATH']}"
    return work


def read_log(log: Path) -> list[Piece]:
    lines = log.read_text().splitlines() if log.exists() else []
    return [Piece(*map(float, line.split())) for line in lines]


def most_at_once(pieces: Sequence[Piece]) -> int:
    steps = sorted([(p.start, 1) for p in pieces] + [(p.end, -1) for p in pieces])
    return max(accumulate(step for _, step in steps), default=0)


def start_editor(box: Sandbox) -> Path:
    """Starts typing in a terminal of its own, and returns the log of the keystrokes."""
    log = box.path / "keys.log"
    box.spawn("foreground", log, "keys", str(KEY_PAUSE_S), str(KEY_CPU_S))
    return log


def slowdown(keys: Sequence[Piece]) -> float:
    return statistics.median((key.end - key.start) / key.cpu for key in keys)


def slowdown_p95(keys: Sequence[Piece]) -> float:
    ranked = sorted((key.end - key.start) / key.cpu for key in keys)
    return ranked[math.ceil(0.95 * len(ranked)) - 1]


def write_source(directory: Path, n: int, compiler: str = "c++") -> str:
    """Writes a C++ file, and returns the command that compiles it."""
    (directory / f"unit{n}.cpp").write_text(SOURCE.format(n=n))
    return f"{compiler} -O2 -c unit{n}.cpp"


def write_build(directory: Path, work: str, jobs: int, cpu_s: float) -> Path:
    """Makes the directory, with a makefile of equal jobs, and returns it."""
    directory.mkdir()
    write_makefile(directory, [f"{work} job{n}.log job 0 {cpu_s} 1" for n in range(jobs)])
    return directory


def write_makefile(directory: Path, commands: Sequence[str]) -> None:
    rules = {f"job{n}": command for n, command in enumerate(commands)}
    recipes = "".join(f"{target}:\n\t@{command}\n" for target, command in rules.items())
    (directory / "Makefile").write_text(f"all: {' '.join(rules)}\n{recipes}")
