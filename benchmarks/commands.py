"""The batch commands with a small and a large queue.

The daemon lets no job start. A command that changes nothing is timed as the median of five runs.
"""

import statistics
import time
from pathlib import Path

from benchmarks import product, report
from benchmarks.product import Governor
from benchmarks.sandbox import sandbox

# In this order. Each submission has half of the jobs.
STEPS = (
    "submit --name one --array-from list cp {} {.}.out",
    "submit --name two --array-from list --after-each one --max-fails 3 wc {.}.out",
    "show b7",
    "queue b7",
    "queue",
    "queue two",
    "wait --timeout 0 b7",
    "wait --any --timeout 0 two",
    "ctl set b7 --time-limit 1h",
    "ctl set two --time-limit 1h",
    "rm one",
    "history b7",
    "retry one",
    "rm one two",
    "submit --name one --array-from list cp {} {.}.out",
    "submit --array a=1-10 --array b=1-TWENTIETH true {a} {b}",
    "clean",
)
READING = ("show", "queue", "wait", "history")


def times(command: Path, count: int) -> list[float]:
    with sandbox() as box:
        Governor(box, command).start("-L", "0")
        (box.path / "list").write_text("".join(f"in/{n}.wav\n" for n in range(count // 2)))

        def seconds(words: list[str]) -> float:
            began = time.monotonic()
            process = box.spawn(str(command), *words)
            if process.wait() != 75:  # the time of a `wait` is up
                box.check(process)
            return time.monotonic() - began

        steps = (step.replace("TWENTIETH", str(count // 20)).split() for step in STEPS)
        return [
            statistics.median(seconds(words) for _ in range(5 if words[0] in READING else 1))
            for words in steps
        ]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--jobs", type=report.count, default=50_000, help="in the large queue")
    args = parser.parse_args(argv)
    with sandbox() as home:
        command = product.install(home).command
        rows = [
            [f"`{step}`", f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}"]
            for step, few, many in zip(
                STEPS, times(command, 100), times(command, args.jobs), strict=True
            )
        ]
    report.show("Commands", ["", "100 jobs", f"{args.jobs:,}", "ratio"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
