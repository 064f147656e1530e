"""The manual's table of other tools' commands. Each test runs one tool's cells, and then ours."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.batch.conftest import GATE
from tests.conftest import need_programs
from tests.installation import CHECKOUT
from tests.machine import is_alive, lines, until

TABLE = (CHECKOUT / "docs/batch.md").read_text().partition("## From task-spooler, pueue")[2]
ROWS = [line.strip("|").split("|") for line in TABLE.splitlines() if line.startswith("| ")][1:]
CELLS = {
    task.strip(): {
        name: re.findall("`(.*?)`", cell)
        for name, cell in (("tsp", tsp), ("parallel", parallel), ("governor", ours))
    }
    for task, tsp, _, parallel, ours in ROWS
    if (tsp + parallel).strip()
}


class Tool:
    """Runs what one column of the table says."""

    def __init__(self, machine, name):
        self.machine, self.name = machine, name

    def commands(self, task, script="", **values):
        def fill(word):
            if word == "CMD":
                return values.get("CMD") or ["sh", "-c", script]
            return [re.sub(r"(?<!^-)\b[A-Z]+\b", lambda at: str(values.get(at[0], at[0])), word)]

        for cell in CELLS[task][self.name]:
            words = cell.removeprefix(self.name).split()
            yield [self.name, *(each for word in words for each in fill(word))]

    def __call__(self, task, script="", status=0, **values):
        commands = self.commands(task, script, **values)
        return "".join(self.machine.run(*each, status=status).stdout for each in commands).strip()

    def follow(self, task, id_):
        [command] = self.commands(task, ID=id_)
        return self.machine.start(*command, stdout=subprocess.PIPE, text=True).stdout

    def start_gate(self, before=":", after=":"):
        """Submit a job that runs until the gate opens, and return its id once it runs."""
        id_ = self("submit", f"{before}; echo $$ > pid; {GATE}; {after}")
        until(lambda: lines(self.machine.work / "pid"))
        return id_

    def open_gate(self):
        (self.machine.work / "go").touch()


@pytest.fixture(params=["tsp", "governor"])
def tool(request, plain):
    if request.param == "tsp":
        need_programs("tsp")
        plain.env |= {"TS_SOCKET": str(plain.directory / "tsp"), "TMPDIR": str(plain.work)}
    else:
        plain.start_daemon()
    return Tool(plain, request.param)


def test_every_cell_is_used_here():
    source = Path(__file__).read_text()
    assert len(CELLS) > 10 and [task for task in CELLS if f'("{task}"' not in source] == []


def test_jobs_are_named_listed_waited_for_and_cleared(tool):
    tool("wait", ID=tool("name it", "exit 3", NAME="early"), status=3)
    tool("name it", GATE, NAME="late")
    assert {"early", "late"} <= set(re.findall(r"\[(\w+)\]", tool("list")))
    tool("clear ended jobs")
    assert "[early]" not in tool("list") and "[late]" in tool("list")


@pytest.mark.parametrize(("end", "ran"), [("true", ["first", "second"]), ("false", ["first"])])
def test_a_job_runs_after_another_only_if_that_succeeds(tool, plain, end, ran):
    tool("set the jobs at once", N=2)
    first = tool.start_gate(after=f"echo first >> log; {end}")
    second = tool("run after another", "echo second >> log", ID=first)
    tool.open_gate()
    tool("wait", ID=second, status=None)
    assert lines(plain.log) == ran


def test_a_job_in_the_foreground_gives_its_output_and_status(tool):
    assert tool("run in the foreground", "echo out; exit 3", status=3) == "out"


def test_as_many_jobs_run_at_once_as_is_set(tool, plain):
    tool("set the jobs at once", N=2)
    ids = [tool("submit", f"echo start >> log; {GATE}; echo end >> log") for _ in range(3)]
    until(lambda: len(lines(plain.log)) >= 2)
    tool.open_gate()
    tool("wait", ID=ids[-1])
    assert lines(plain.log)[:3] == ["start", "start", "end"]


def test_a_job_that_uses_every_cpu_keeps_the_next_one_waiting(tool, plain):
    tool("set the jobs at once", N=2)
    if plain.daemon:
        plain.ask("set", limit=2)
    tool("use several CPUs", f"echo start >> log; {GATE}; echo end >> log", N=2)
    until(lambda: lines(plain.log))
    second = tool("submit", "echo second >> log")
    until(lambda: not plain.daemon or plain.in_state("queued"))
    tool.open_gate()
    tool("wait", ID=second)
    assert lines(plain.log) == ["start", "end", "second"]


def test_the_output_is_followed_to_the_end(tool):
    id_ = tool.start_gate(before="seq 20", after="echo last")
    everything = tool.follow("follow all the output", id_)
    assert [everything.readline() for _ in range(20)] == [f"{n}\n" for n in range(1, 21)]
    tail = tool.follow("follow from the last lines", id_)
    assert [tail.readline() for _ in range(10)] == [f"{n}\n" for n in range(11, 21)]
    tool.open_gate()
    assert everything.read() == tail.read() == "last\n"


def test_waiting_jobs_are_reordered_and_removed_and_a_running_one_is_ended(tool, plain):
    tool("set the jobs at once", N=1)
    running = tool.start_gate()
    a, b, c, d, e = (tool("submit", f"echo {name} >> log") for name in "abcde")
    tool("remove a waiting job", ID=c)
    tool("reorder", ID=a, OTHER=b, POSITION=2)
    tool("put it first", ID=e)
    tool("end a running job", ID=running)
    tool("wait", ID=d)
    assert lines(plain.log) == [*"ebad"]
    assert not is_alive(int(*lines(plain.work / "pid")))


@pytest.fixture(params=["parallel", "governor"])
def sweep(request, plain):
    """Run a cell to its end, one job at a time, and return the lines of the log."""
    if request.param == "parallel":
        need_programs("parallel")
        plain.env["PARALLEL"] = "--will-cite -j1 --joblog LOG"
    else:
        plain.start_daemon()
        plain.governor("ctl", "set", "--at-once", 1)
    note = plain.script("note", 'printf "[%s]" "$@" >> log; echo >> log')

    def sweep(task, content="", **values):
        (plain.work / "FILE").write_text(content)
        Tool(plain, request.param)(task, status=None, CMD=[note], **values)
        if plain.daemon:
            plain.governor("wait", status=None)
        return plain.log.read_text().splitlines()

    return sweep


def test_a_job_runs_for_each_value(sweep):
    assert sweep("run a job for each value") == ["[a]", "[b]"]
    assert sweep("run every combination")[2:] == ["[a][1]", "[a][2]", "[b][1]", "[b][2]"]


def test_values_come_from_a_file(sweep):
    assert sweep("take values from a file", "in.d/a b.tar.gz\nit's\n") == [
        "[in.d/a b.tar][a b.tar.gz][a b.tar][in.d]",
        "[it's][it's][it's][.]",
    ]
    assert sweep("take them from `find -print0`", "a\nb\0$c\0")[2:] == ["[a", "b]", "[$c]"]


def test_the_lines_of_a_file_run_side_by_side(sweep):
    meet = "touch {0}; until [ -e {1} ]; do sleep 0.02; done; echo met >> log\n"
    content = meet.format("a", "b") + meet.format("b", "a")
    assert sweep("run a file of commands, N at once", content, N=2) == ["met", "met"]


def test_failures_stop_a_sweep(sweep):
    content = "".join(f"echo {n} >> log; test {n} = 2\n" for n in range(1, 6))
    assert sweep("stop after N failures", content, N=2) == [*"123"]


def test_a_failure_is_tried_again_at_once_and_later(sweep, plain):
    content = "echo a >> log\necho b >> log; test -e fixed\n"
    assert sweep("try three times", content) == [*"abbb"]
    (plain.work / "fixed").touch()
    assert sweep("run all failures again") == [*"abbbb"]


def test_a_job_is_ended_at_its_time_limit(sweep):
    assert sweep("limit the time", "echo a >> log; sleep 99; echo b >> log\n", N=1) == ["a"]


def test_a_job_gets_time_for_a_checkpoint(sweep):
    content = "trap 'sleep 6; echo saved >> log; exit' TERM; sleep 99 & wait\n"
    assert sweep("give 8 s for a checkpoint", content, N=1) == ["saved"]
