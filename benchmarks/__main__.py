"""Runs every benchmark, one after another.

Options go to `benchmarks.storms`, and `--freezer` to the others that take it.
"""

from functools import partial

from benchmarks import (
    agents,
    batch,
    commands,
    comparison,
    harm,
    idle,
    leaks,
    memory,
    overflow,
    overhead,
    real_programs,
    refusal,
    report,
    running,
    scale,
    shell,
    storms,
    sweeps,
    tight_fits,
    watch,
    workspaces,
)

# The storms come before those that leave a load average which `classic` would feel.
BENCHMARKS = (
    comparison,
    overhead,
    overflow,
    idle,
    watch,
    shell,
    storms,
    agents,
    workspaces,
    harm,
    leaks,
    memory,
    tight_fits,
    real_programs,
    running,
    batch,
    sweeps,
    commands,
    scale,
    refusal,
)


def main(argv: list[str]) -> None:
    args = storms.parse(argv)
    markdown = ["--markdown"] if args.markdown else []
    with_freezer = [*markdown, "--freezer", args.freezer]
    options = {storms: argv} | dict.fromkeys((harm, leaks, memory, tight_fits), with_freezer)
    report.run_all({b.__name__: partial(b.main, options.get(b, markdown)) for b in BENCHMARKS})


if __name__ == "__main__":
    report.launch(main)
