"""The time that an overflow adds to a job, beside a bare `srun`, on a Slurm cluster on loopback.

The limit is 0 and the job overflows at once, so each figure is a median from spawn to exit of a
program that does nothing. The two take turns, each once the cluster is empty again.
"""

import os
import shutil
import statistics
import time

from benchmarks import report
from benchmarks.product import install
from benchmarks.sandbox import sandbox
from tests.cluster import PROGRAMS, Cluster

TARGET_MS = 100
CONFIG = """
[slurm]
shared_paths = ["{directory}"]
submissions_per_minute = 6000
[[rule]]
overflow_after = 0
"""


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--rounds", type=report.count, default=25)
    args = parser.parse_args(argv)
    if os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)):
        raise report.Unavailable("it needs root, and Debian's slurm-wlm and munge")

    with sandbox() as box, Cluster() as cluster:
        box.env |= cluster.env
        governor = install(box)
        commands = {
            "srun true": [shutil.which("srun"), "true"],
            "overflowed true": [governor.wrap("true")],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        with governor.daemon("-L", "0", config=CONFIG.format(directory=box.path)):
            for name, command in args.rounds * list(commands.items()):
                cluster.until(lambda: not cluster.jobs())
                began = time.perf_counter()
                box.run(*command)
                times[name].append(1000 * (time.perf_counter() - began))

    bare, overflowed = map(statistics.median, times.values())
    added = report.against(overflowed - bare, TARGET_MS, 0, " ms")
    rows = [[f"{bare:.0f} ms", f"{overflowed:.0f} ms", added]]
    report.show("Overflow to Slurm", [*commands, "added"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
