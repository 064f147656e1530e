import asyncio
import time

import pytest

from governor.cli.dashboard import panels
from governor.cli.dashboard.app import Top
from tests.machine import PATIENCE_S, is_alive, is_frozen, until
from tests.workspaces.conftest import Desk

GATE = "until [ -e go ]; do sleep 0.02; done"


async def settled(pilot, condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        await pilot.pause(0.01)


def test_keys_act_on_a_job_or_a_whole_workspace(plain, monkeypatch):
    monkeypatch.setenv("GOVERNOR_SPOOL", str(plain.spool))
    plain.start_daemon(limit=0)
    lone = plain.submit("sleep 1000", "[bold]x\x1b")
    build = plain.start("sh", "-c", "governor run true & governor run true & wait")
    until(lambda: len(plain.jobs()) == 3)

    async def drive():
        app = Top()
        async with app.run_test(size=(160, 30)) as pilot:
            await settled(pilot, lambda: len(app.rows) == 5)
            assert [row.kind[0] for row in app.rows] == list("wcwcc")
            assert app.rows[1].cells[-1].plain == "the limit is 0"
            assert r"[bold]x\x1b" in app.rows[1].cells[-2].plain
            await pilot.press("down")
            await pilot.press("M")
            await settled(pilot, lambda: plain.in_state("queued")[-1] == lone.pid)
            await pilot.press("f")
            await settled(pilot, lambda: plain.state(lone) == "held")
            await pilot.press("t")
            await settled(pilot, lambda: plain.state(lone) == "running")
            for answer, left in (("n", 3), ("y", 1)):
                app.table.move_cursor(row=[r.kind for r in app.rows].index("workspace", 1))
                await pilot.press("d")
                await settled(pilot, lambda: len(app.screen_stack) == 2)
                await pilot.press(answer)
                await settled(pilot, lambda left=left: len(plain.jobs()) == left)
            plain.ask("stop")
            await settled(pilot, lambda: "no daemon" in str(app.summary.content))
            await settled(pilot, lambda: not app.rows)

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
            await settled(pilot, lambda: len(app.rows) == 3)
            assert [row.key for row in app.rows[1:]] == [("group", "sweep"), ("batch", "b4")]
            assert app.rows[1].cells[-1].plain.startswith("1 done, 1 failed, 1 running, 0 waiting")
            await pilot.press("down")
            await settled(pilot, lambda: str(app.output.content) == r"[bold]2%\x1b")
            await pilot.press("down", "f")
            await settled(pilot, lambda: app.rows[2].cells[4].plain == "held")
            await pilot.press("up", "f")
            await settled(pilot, lambda: app.rows[1].cells[4].plain == "held")

    asyncio.run(drive())


def test_top_runs_in_a_real_terminal(plain):
    plain.start_daemon(limit=0)
    job = plain.marker("x")
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "top")
    terminal.expect("the limit is 0")
    terminal.send("\x1b[Bt")
    assert plain.finish(job) == [0]
    terminal.send("q")
    terminal.read()
    assert terminal.wait() == 0
    assert "needs a terminal" in plain.refusal("top")


def test_the_load_is_drawn_on_one_line():
    assert panels.sparkline([0, 1, 4], limit=2).plain == " ▂█"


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


def test_keys_favour_pause_protect_and_clean_up(plain, monkeypatch):
    monkeypatch.setenv("GOVERNOR_SPOOL", str(plain.spool))
    plain.start_daemon()
    desk = Desk(plain)
    gone, live = desk.agent("[b]old"), desk.agent("web")
    gone.call("serve one 1 &")
    live.call("serve two 100 &")
    (left, _), (server, port) = desk.served("[b]old/one"), desk.served("web/two")
    gone.leave()

    async def drive():
        app = Top()
        async with app.run_test(size=(100, 24)) as pilot:
            await settled(pilot, lambda: "1 leftover" in str(app.leftovers.content))
            titles = [row.cells[-2].plain.strip() for row in app.rows]
            assert titles == [
                "helper@[b]old",
                "serve one 1",
                "helper@web",
                "helper",
                "serve two 100",
            ]
            assert f"port {port}" in app.rows[-1].cells[-1].plain
            app.table.move_cursor(row=4)
            await pilot.press("plus")
            await settled(pilot, lambda: "weight 4" in app.rows[2].cells[-1].plain)
            await pilot.press("k")
            await settled(pilot, lambda: app.rows[-1].cells[4].plain == "protected")
            await pilot.press("p")
            await settled(pilot, lambda: is_frozen(server) and app.rows[2].cells[4].plain == "held")
            await pilot.press("p")
            await settled(pilot, lambda: not is_frozen(server))
            await pilot.press("c")
            await settled(pilot, lambda: len(app.screen_stack) == 2)
            assert "serve one 1" in app.screen.question
            await pilot.press("y")
            await settled(pilot, lambda: not is_alive(left) and not app.leftovers.display)

    asyncio.run(drive())
    assert is_alive(server)
