import asyncio
import re
import time

import pytest
from rich.console import Console

from governor.cli.dashboard import panels, terminal_panel
from governor.cli.dashboard.app import Top
from governor.report import view
from tests.machine import PATIENCE_S, until

GATE = "until [ -e go ]; do sleep 0.02; done"


async def settled(pilot, condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        await pilot.pause(0.01)


def test_keys_act_on_a_job_or_a_whole_build(plain, monkeypatch):
    monkeypatch.setenv("GOVERNOR_SPOOL", str(plain.spool))
    plain.start_daemon(limit=0)
    lone = plain.submit("sleep 1000", "[bold]x\x1b")
    build = plain.start("sh", "-c", "governor run true & governor run true & wait")
    until(lambda: len(plain.jobs()) == 3)

    async def drive():
        app = Top()
        async with app.run_test(size=(160, 30)) as pilot:
            await settled(pilot, lambda: len(app.rows) == 4)
            assert [row.kind for row in app.rows] == ["job", "build", "job", "job"]
            assert app.rows[1].cells[-2].plain == str(plain.work)
            assert app.rows[0].cells[-1].plain == "the limit is 0"
            assert r"[bold]x\x1b" in app.rows[0].cells[-2].plain
            await pilot.press("M")
            await settled(pilot, lambda: plain.in_state("queued")[-1] == lone.pid)
            await pilot.press("f")
            await settled(pilot, lambda: plain.state(lone) == "held")
            await pilot.press("t")
            await settled(pilot, lambda: plain.state(lone) == "running")
            for answer, left in (("n", 3), ("y", 1)):
                app.table.move_cursor(row=1)
                await pilot.press("d")
                await settled(pilot, lambda: len(app.screen_stack) == 2)
                await pilot.press(answer)
                await settled(pilot, lambda left=left: len(plain.jobs()) == left)
            plain.ask("stop")
            await settled(pilot, lambda: "no daemon" in str(app.summary.content))
            await settled(pilot, lambda: not app.rows and not app.graphs.display)

    asyncio.run(drive())
    assert plain.finish(build) == [0]


def test_batch_jobs_are_shown_with_progress_and_output_and_the_keys_act_on_them(plain, monkeypatch):
    for name in ("GOVERNOR_SPOOL", "HOME"):
        monkeypatch.setenv(name, plain.env[name])
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    plain.start_daemon()
    for script in ("true", "false", r"printf '1%%\r[bold]2%%\033\n'; exec sleep 1000"):
        plain.governor("submit", "--name", "sweep", "sh", "-c", f"{GATE}; {script}")
    plain.governor("submit", "--after", "b3", "true")
    (plain.work / "go").touch()

    async def drive():
        app = Top()
        async with app.run_test(size=(160, 30)) as pilot:
            figures = "1 done, 1 failed, 1 running, 1 waiting"
            await settled(pilot, lambda: figures in str(app.progress.content))
            assert [(row.kind, row.number) for row in app.rows] == [("group", 3), ("batch", 4)]
            assert app.rows[0].cells[0].plain == "sweep"
            assert app.rows[0].cells[-1].plain.startswith("1 done, 1 failed, 1 running, 0 waiting")
            await settled(pilot, lambda: str(app.output.content) == r"[bold]2%\x1b")
            await pilot.press("down", "f")
            await settled(pilot, lambda: app.rows[1].cells[2].plain == "held")
            await pilot.press("up", "f")
            await settled(pilot, lambda: app.rows[0].cells[2].plain == "held")

    asyncio.run(drive())


def test_top_runs_in_a_real_terminal(plain):
    plain.start_daemon(limit=0)
    job = plain.marker("x")
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "top")
    terminal.expect("the limit is 0")
    terminal.send("t")
    assert plain.finish(job) == [0]
    terminal.send("q")
    terminal.read()
    assert terminal.wait() == 0
    assert "needs a terminal" in plain.refusal("top")


def test_the_chart_draws_the_load_against_the_limit():
    assert panels.chart([0, 1, 3], limit=2, width=10, height=3).plain.split("\n") == [
        "  3.0    █",
        "    2 ╌╌╌█",
        "        ██",
    ]


@pytest.mark.parametrize("size", [(80, 24), (200, 60)])
def test_memory_the_command_and_the_reason_are_on_the_screen(plain, monkeypatch, size):
    monkeypatch.setenv("GOVERNOR_SPOOL", str(plain.spool))
    plain.start_daemon(limit=0)
    big = plain.start("governor", "run", "--memory", "100M", "sleep", "999")
    until(plain.jobs)
    plain.ask("thaw", big)
    plain.submit("true", "x" * 300)
    status = until(lambda: (found := plain.ask("status"))["memory_held"] and found)
    assert status["memory_held"] + status["memory_reserved"] == pytest.approx(100 * 2**20)

    async def drive():
        app = Top()
        async with app.run_test(size=size) as pilot:
            wanted = ("MiB reserved for growth", "sleep 999", "the limit is 0")
            screen = lambda: app.export_screenshot().replace("&#160;", " ")  # noqa: E731
            await settled(pilot, lambda: all(words in screen() for words in wanted))

    asyncio.run(drive())


def test_each_terminal_is_shown_with_its_directory_and_all_its_memory(plain, monkeypatch):
    monkeypatch.setenv("GOVERNOR_SPOOL", str(plain.spool))
    plain.start_daemon(limit=0)
    (project := plain.work / "[b]web").mkdir()
    # No job, in a session of its own, and with a fork that shares its memory.
    hog = "import os, time; x = b'x' * 2**27; os.fork() and print(6 * 7); time.sleep(99)"
    terminal = plain.terminal()
    terminal.sendline(f"cd '{project}'; setsid -w python -c \"{hog}\" & governor run true")
    terminal.expect(r"42\r")
    until(plain.jobs)

    async def drive():
        app = Top()
        async with app.run_test(size=(160, 60)) as pilot:
            await settled(pilot, lambda: app.rows and app.by_terminal.display)
            [line] = [line for line in terminal_panel.read.read() if line.directory == str(project)]
            assert 2**27 < line.memory < 1.5 * 2**27
            console = Console(width=160)
            with console.capture() as drawn:
                console.print(terminal_panel.draw([line], view.queue(), 1))
            assert re.search(r"pts/\d+ +\S+ +1\d\d MiB +0.0 +1 +\S+/\[b\]web", drawn.get())
            assert not app.shares.display

    asyncio.run(drive())
