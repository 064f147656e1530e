"""What coding agents run, in four terminals, with and without a governed shell in each.

The terminals run `pytest -n2` (60 tests of 0.25 s, with a timeout of 5 s each), `tsc`, `cargo
build`, and a node server that a client outside them calls 20 times a second. Someone types in a
fifth. Nothing is named with --wrap. The share in jobs is the CPU time in `governor history`, over
all that the three busy terminals used. It needs node, npm (to fetch TypeScript) and cargo.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks import peers, report, workload
from benchmarks.meter import Meter, warn_if_disturbed
from benchmarks.product import Governor, add_freezer_option
from benchmarks.sandbox import Command, Sandbox, sandbox
from benchmarks.scenes import EDITOR
from benchmarks.terminals import open_terminal, press_enter, run_together

TIMEOUT_S = 180
TARGET_OUTSIDE_JOBS_PERCENT = 10
MODULES = 150
TESTS = """\
import time
import pytest

@pytest.mark.parametrize("number", range(60))
def test_work(number):
    end = time.process_time() + 0.25
    while time.process_time() < end:
        pass
"""
TYPESCRIPT = """\
export function top{n}<T extends {{ id: number }}>(rows: T[]): Map<number, Partial<T>[]> {{
    return new Map(rows.map((row) => [row.id + {n}, rows.filter((other) => other.id < row.id)]));
}}
"""
RUST = """\
pub fn count{n}(text: &str) -> usize {{
    let mut seen = std::collections::BTreeMap::<[u8; {n} + 1], usize>::new();
    text.bytes().for_each(|byte| *seen.entry([byte; {n} + 1]).or_default() += 1);
    seen.len()
}}
"""


def fetch_tsc() -> Path:
    prefix = Path(peers.shelf().name, "typescript")
    tsc = prefix / "node_modules/.bin/tsc"
    npm = workload.need("npm", "npm")
    command = [npm, "install", "--prefix", prefix, "--cache", prefix / "cache", "typescript@5"]
    if not tsc.exists() and subprocess.run(command, capture_output=True).returncode:
        raise report.Unavailable("npm could not fetch TypeScript")
    return tsc


def write_projects(path: Path) -> list[list[Command]]:
    """Returns the command for each."""
    (path / "test_work.py").write_text(TESTS)
    for n in range(MODULES):
        (path / f"module{n}.ts").write_text(TYPESCRIPT.format(n=n))
    (path / "tsconfig.json").write_text('{"compilerOptions": {"target": "es2022", "strict": true}}')
    (path / "src").mkdir()
    (path / "src/lib.rs").write_text("".join(RUST.format(n=n) for n in range(MODULES // 5)))
    (path / "Cargo.toml").write_text('[package]\nname = "words"\nversion = "0.1.0"\n')
    # rustup's proxies need the real home directory, so the system's cargo comes first.
    cargo = shutil.which("cargo", path=os.defpath) or workload.need("cargo", "cargo")
    return [
        [sys.executable, "-m", "pytest", "-q", "-n2", "--timeout=5", "test_work.py"],
        ["sh", "-ec", 'for n in 1 2 3; do "$0"; done', fetch_tsc()],
        [
            "env",
            f"PATH={Path(cargo).parent}:{os.defpath}",
            cargo,
            "build",
            "--release",
            "--offline",
        ],
    ]


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def play(box: Sandbox, governor: Governor | None) -> dict[str, str]:
    inside = (governor.command, "shell", "--") if governor else ()
    terminals = [open_terminal(box, box.path, c, inside=inside) for c in write_projects(box.path)]
    node = workload.need("node", "nodejs")
    server = [node, workload.PROGRAMS / "dev_server.js"]
    press_enter(open_terminal(box, box.path, server, inside=inside))
    box.wait_until((box.path / "port").exists, "the server to listen")
    client = box.spawn(sys.executable, "-IS", workload.PROGRAMS / "loopback.py", "client")
    requests = box.path / "requests"
    box.wait_until(lambda: requests.exists() and requests.read_text(), "the first answer")
    keys_log = workload.start_editor(box)

    meter = Meter(box)
    opening_s = sum(sum(psutil.Process(terminal.pid).cpu_times()[:2]) for terminal in terminals)
    before_s = children_cpu_s() + opening_s
    took_s = run_together(terminals, TIMEOUT_S)
    if took_s is None:
        raise box.failure(f"the agents took over {TIMEOUT_S} s")
    used_s, keys = children_cpu_s() - before_s, workload.read_log(keys_log)
    warn_if_disturbed("the agents", meter.read()[1])
    (box.path / "stop").touch()
    client.wait(TIMEOUT_S)

    outside = "-"
    if governor:
        in_jobs_s = sum(job["cpu"] for job in json.loads(governor("history", "--json"))["jobs"])
        percent = 100 * (1 - in_jobs_s / used_s)
        outside = report.against(percent, TARGET_OUTSIDE_JOBS_PERCENT, 1, "%")
    return {
        "time": f"{took_s:.1f} s",
        "commands that failed": str(sum(terminal.returncode != 0 for terminal in terminals)),
        "CPU time outside jobs": outside,
        "server's worst response": f"{1000 * max(map(float, requests.read_text().split())):.0f} ms",
        "editor, median": report.against(
            workload.slowdown(keys), EDITOR["key"] if governor else None
        ),
    }


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    add_freezer_option(parser)
    args = parser.parse_args(argv)
    with sandbox() as box:
        workload.build_work(box)
        plain = play(box, None)
    with sandbox(args.freezer) as box, Governor(box).daemon():
        workload.build_work(box)
        governed = play(box, Governor(box))
    rows = [[name, plain[name], governed[name]] for name in plain]
    title = f"Coding agents ({report.conditions(args.freezer)})"
    report.show(title, ["", "without", "in governed shells"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
