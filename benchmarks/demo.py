"""A burst of real compiles on two cores, without the governor and with it. Then two agents.

Four terminals each run `make -j8` on generated C++, while someone types in a fifth. Memory is the
private memory of everything started, so the governor's shells and daemon count against it.
"""

import hashlib
import statistics
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import peers, report, workload
from benchmarks.meter import Meter, warn_if_disturbed
from benchmarks.product import Governor
from benchmarks.sandbox import Sandbox, sandbox
from benchmarks.stand_in import Agent
from benchmarks.terminals import open_terminal, press_enter

TERMINALS = 4
SOURCES = 8  # for each terminal
SAMPLE_S = 0.2  # a compile lasts several of these
TIMEOUT_S = 300
BUDGET = "300M"


@dataclass
class Outcome:
    seconds: float
    compilers: int
    memory: int
    editor: float
    objects: list[str]


def sample(box: Sandbox) -> tuple[int, int]:
    """The compilers that want a core now, and the bytes of private memory in use."""
    compilers = memory = 0
    for process in box.processes():
        with suppress(psutil.Error), process.oneshot():
            usage = process.memory_info()
            memory += usage.rss - usage.shared
            compilers += (
                process.status() == psutil.STATUS_RUNNING
                and any(word.endswith(".cpp") for word in process.cmdline())
                and "python" not in process.exe()  # a shim has the compiler's arguments too
            )
    return compilers, memory


def build(peer: peers.Peer) -> Outcome:
    with sandbox() as box, peer(box, Path("c++")) as launch:
        workload.build_work(box)
        makes = []
        for number in range(TERMINALS):
            directory = box.path / f"project{number}"
            directory.mkdir()
            commands = [workload.write_source(directory, n, launch.job) for n in range(SOURCES)]
            workload.write_makefile(directory, commands)
            makes.append(open_terminal(box, directory, launch.build, launch.lowered))

        keys = workload.start_editor(box)
        meter = Meter(box)
        began = time.monotonic()
        for make in makes:
            press_enter(make)
        samples = []
        while any(make.poll() is None for make in makes):
            if time.monotonic() - began > TIMEOUT_S:
                raise box.failure(f"the builds took over {TIMEOUT_S} s")
            samples.append(sample(box))
            time.sleep(SAMPLE_S)
        seconds = time.monotonic() - began
        warn_if_disturbed("this build", meter.read()[1])
        for make in makes:
            box.check(make)

        objects = sorted(box.path.glob("project*/*.o"))
        return Outcome(
            seconds=seconds,
            # Not the peak: in a burst, all of them run for a moment before they are caught.
            compilers=statistics.median_high(compilers for compilers, _ in samples),
            memory=max(memory for _, memory in samples),
            editor=workload.slowdown(workload.read_log(keys)),
            objects=[hashlib.sha256(file.read_bytes()).hexdigest() for file in objects],
        )


def show_two_agents() -> None:
    report.note(
        "An agent starts two servers and exits. Another has a budget, and its tool leaks.\n"
    )
    with sandbox() as box:
        product = Governor(box)
        shell = product.command, "shell"
        web = Agent(box, "web", *shell, "--max-memory", BUDGET, "--")
        api = Agent(box, "api", *shell, "--")
        for _ in range(2):
            api.call(f"{sys.executable} -m http.server --bind 127.0.0.1 0 &")
        box.wait_until(lambda: product("ps").count("http.server") == 2, "the servers")
        api.leave()
        leak = web.call(f"{sys.executable} {workload.PROGRAMS}/grow.py 1000 200 0")
        print(f"The agent's hook says:\n{leak['told']}\n")
        if not (leak["status"] and web.call("true")["status"] == 0):
            raise report.Failed("the leak was not stopped, or its agent was")
        for command in ("ps", "rm --leftovers", "explain"):
            print(f"$ governor {command}", product(*command.split()), sep="\n", flush=True)


def main(argv: list[str]) -> None:
    args = report.options(__doc__).parse_args(argv)
    workload.need("c++", "g++")
    workload.need("make", "make")
    report.note(f"Compiling {TERMINALS * SOURCES} C++ files with `make -j8` ...")
    plain = build(peers.nothing)
    report.note("And again with `governor shell -- make -j8` ...\n")
    governed = build(peers.make_in_shell)

    both = plain, governed
    same = plain.objects == governed.objects
    rows = [
        ["editor slowdown", *(f"{o.editor:.1f}x" for o in both)],
        ["peak memory", *(f"{o.memory / report.MB:,.0f} MB" for o in both)],
        ["compilers at work (median)", *(str(o.compilers) for o in both)],
        ["time", *(f"{o.seconds:.1f} s" for o in both)],
        ["objects", str(len(plain.objects)), "identical" if same else "DIFFERENT"],
    ]
    title = f"{TERMINALS} terminals compile at once, while someone types in another"
    report.show(title, ["", "without", "with governor"], rows, args.markdown)
    if not same:
        raise report.Failed("the governed build made different objects")
    show_two_agents()


if __name__ == "__main__":
    report.launch(main)
