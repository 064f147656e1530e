"""C++ projects of mostly small files and one large one, and makefiles that build them."""

from pathlib import Path

from benchmarks import workload

PROJECTS = 4
FILES = 8  # in each project

SMALL = """\
#include <map>
#include <vector>

int commonest_{n}(const std::vector<int>& values) {{
    std::map<int, int> counts;
    int best = {n};
    for (int value : values)
        if (++counts[value] > counts[best]) best = value;
    return best;
}}
"""

# GCC keeps every copy of the table that it makes: some 400 MB, within a second.
LARGE = """\
struct Table {{ unsigned entries[4000]; }};

constexpr Table stir(Table table, int i) {{
    table.entries[i] += {n};
    return table;
}}

constexpr Table compute() {{
    Table table{{}};
    for (int i = 0; i < 4000; i++) table.entries[i] = i;
    for (int i = 0; i < 1200; i++) table = stir(table, i);
    return table;
}}

constexpr Table table = compute();
unsigned look_up_{n}(int i) {{ return table.entries[i]; }}
"""


def compile_command(compiler: str, source: Path | str) -> str:
    return f"{compiler} -std=c++17 -O2 -c {source}"


def write_projects(top: Path, compiler: str) -> list[Path]:
    """Returns their directories. Neither a file's name nor its place says that it is large."""
    directories = [top / f"project{p}" for p in range(PROJECTS)]
    for p, directory in enumerate(directories):
        directory.mkdir()
        numbers = range(p * FILES, (p + 1) * FILES)
        for n in numbers:
            (directory / f"unit{n}.cpp").write_text((LARGE if _is_large(n) else SMALL).format(n=n))
        workload.write_makefile(
            directory, [compile_command(compiler, f"unit{n}.cpp") for n in numbers]
        )
    return directories


def _is_large(n: int) -> bool:
    project, place = divmod(n, FILES)
    return place == project * FILES // PROJECTS


def sources(top: Path, large: bool) -> list[Path]:
    numbers = (n for n in range(PROJECTS * FILES) if _is_large(n) == large)
    return [top / f"project{n // FILES}" / f"unit{n}.cpp" for n in numbers]


def write_best_schedule(top: Path, compiler: str) -> Path:
    """One makefile for all projects. Its first job compiles the large files, one at a time."""
    directory = top / "best"
    directory.mkdir()
    large = " && ".join(compile_command(compiler, file) for file in sources(top, large=True))
    small = [compile_command(compiler, file) for file in sources(top, large=False)]
    workload.write_makefile(directory, [large, *small])
    return directory
