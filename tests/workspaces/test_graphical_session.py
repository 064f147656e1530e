"""A real desktop with no screen: sway, foot, GNOME Terminal, PipeWire and mako."""

import html
import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from governor.workspaces.heavy import HEAVY_CPU_S, HEAVY_MEMORY
from tests.conftest import need_cgroups, need_programs
from tests.desktop import cgroup_of
from tests.machine import BURN, ROOMY, is_frozen, lines, until
from tests.promises.leaks import GROW
from tests.workspaces.test_logins import Person

SWAY_CONFIG = """
xwayland disable
input * repeat_rate 0
no_focus [title=".*"]
workspace_layout tabbed
bar {
    status_command cat status
}
"""
HEADLESS = {"WLR_BACKENDS": "headless", "WLR_RENDERER": "pixman", "WLR_LIBINPUT_NO_DEVICES": "1"}
EMULATORS = {"foot": ("foot",), "gnome-terminal": ("gnome-terminal", "--")}
BUSY_WINDOW = "foot -o scrollback.lines=200000 yes"  # its scrollback makes it large
MAKO = ("org.freedesktop.Notifications", "/fr/emersion/Mako", "fr.emersion.Mako")


class Session(Person):
    """A user who has logged in to sway, with a profile that `governor install` has marked."""

    def __init__(self, machine, uid):
        super().__init__(machine, uid, has_systemd=True)
        self.opened = 0
        self._add_account()
        machine.env |= {"GOVERNOR_SHELL": "login", "NO_AT_BRIDGE": "1"}
        (machine.work / "sway.conf").write_text(SWAY_CONFIG)
        os.mkfifo(machine.work / "status")
        login = self.desktop.at(self.desktop.login())
        machine.start("sway", "-c", "sway.conf", env=HEADLESS | {"TERM": None}, **login)
        [control] = until(lambda: list(self.desktop.runtime.glob("sway-ipc.*")), "sway")
        runtime = machine.env["XDG_RUNTIME_DIR"]
        machine.env |= {"SWAYSOCK": f"{runtime}/{control.name}", "WAYLAND_DISPLAY": "wayland-1"}
        until(lambda: self.named("swaybar"), "the bar")
        # A window that opens while there is no keyboard would miss the first keys.
        self.start("wtype", "-s", 10**9)
        until(lambda: json.loads(self.run("swaymsg", "-t", "get_inputs").stdout), "the keyboard")
        shared = ("WAYLAND_DISPLAY", "GOVERNOR_SHELL", "NO_AT_BRIDGE")
        self.desktop.systemctl("import-environment", *shared)
        self.desktop.systemctl("start", "pipewire", "mako")

    def _add_account(self):
        """The session bus refuses a user who has none."""
        account = f"person:x:{self.uid}:{self.uid}::{self.home}:/bin/bash\n"
        (passwd := self.machine.directory / "passwd").write_text(
            Path("/etc/passwd").read_text() + account
        )
        as_root = self.desktop.at(self.desktop.root, as_root=True)
        self.machine.run("mount", "--bind", passwd, "/etc/passwd", **as_root)

    def launch(self, *argv, cgroups=()):
        """Start an application in a scope of its own, as a desktop's menu does."""
        self.opened += 1
        scope = ("systemd-run", "--user", "--scope", "--quiet", f"--unit=app-{self.opened}")
        place = self.place | {"cgroups": [*cgroups, *self.place["cgroups"]]}
        return self.machine.start(*scope, *argv, env={"TERM": None}, **place)

    def windows(self):
        nodes = [json.loads(self.run("swaymsg", "-t", "get_tree").stdout)]
        for node in nodes:
            nodes += node["nodes"]
        return {node["id"] for node in nodes if "pid" in node}

    def open(self, emulator, **options):
        """Return the window of a new terminal, once that has a shell."""
        before, ready = self.windows(), self.machine.work / f"ready.{self.opened}"
        shell = ("sh", "-c", f": > {ready}; exec bash --norc -i")
        self.launch(*EMULATORS[emulator], *shell, **options)
        until(ready.exists, f"a shell in {emulator}")
        [window] = until(lambda: self.windows() - before, f"{emulator}'s window")
        return window

    def type(self, window, line):
        self.run("swaymsg", f"[con_id={window}] focus")
        self.run("wtype", line, "-k", "Return")

    def named(self, *names):
        found = []
        for pid in self.machine.survivors():
            with suppress(psutil.Error):
                found += [process] if (process := psutil.Process(pid)).name() in names else []
        return found

    def is_in_tree(self, process):
        return self.desktop.tree in cgroup_of(process).parents

    def notifications(self):
        """Return the bodies of those that mako shows. They are markup."""
        reply = self.run("busctl", "--user", "--json=short", "call", *MAKO, "ListNotifications")
        return [each["body"]["data"] for each in json.loads(reply.stdout)["data"][0]]

    def wait_for_a_heavy_job(self, window):
        """Give the daemon time to act on what has been heavy for longer than this job."""
        self.type(window, f"{self.suite} -c '{BURN}' last")
        jobs = self.machine.jobs
        until(lambda: any(j["argv"][-1] == "last" and j["ran"] > 1 for j in jobs().values()))


@pytest.fixture
def session(plain, own_user):
    need_cgroups()
    need_programs("systemd-run", "unshare", "sway", "wtype", "pipewire", "mako", *EMULATORS)
    return Session(plain, own_user)


def has_worked(process):
    return sum(process.cpu_times()[:2]) > 3 * HEAVY_CPU_S


def test_the_desktop_and_its_busy_large_windows_are_left_alone(plain, session):
    first, second = session.open("gnome-terminal"), session.open("foot")
    session.install()
    session.launch(*BUSY_WINDOW.split())
    session.type(first, BUSY_WINDOW)
    plain.start("sh", "-c", "exec seq inf > status")  # for the bar to draw
    parts = ("sway", "swaybar", "pipewire", "mako", "gnome-terminal-server", "foot")

    def large_windows():
        return [each for each in session.named("foot") if each.memory_info().rss > HEAVY_MEMORY]

    until(lambda: len(large_windows()) == 2, "two large windows")
    until(lambda: all(map(has_worked, large_windows() + session.named("swaybar"))))
    session.wait_for_a_heavy_job(second)
    assert {each.name() for each in session.named(*parts)} == set(parts)
    for process in session.named(*parts):
        assert not (session.is_in_tree(process) or is_frozen(process.pid) or process.nice())
        assert lines(Path(f"/proc/{process.pid}/autogroup"))[-1:] in ([], ["0"])
    ever = [*plain.jobs().values(), *plain.ask("history")]
    assert {Path(job["argv"][0]).name for job in ever}.isdisjoint(parts)


def test_commands_are_governed_in_terminals_from_before_and_after_the_install(plain, session):
    windows = [session.open(emulator) for emulator in EMULATORS]
    session.install(limit=0)
    windows += [session.open(emulator) for emulator in EMULATORS]
    for window in windows:
        session.type(window, f"{session.cc} -c 'sleep 999; :' & {session.suite} -c '{BURN}'")
    expected = [("cc", "queued")] * len(windows) + [("suite", "running")] * len(windows)
    until(lambda: sorted((j["program"], j["state"]) for j in plain.jobs().values()) == expected)
    assert all(map(session.is_in_tree, plain.jobs()))
    until(lambda: all(map(is_frozen, plain.in_state("queued"))))


def test_a_window_does_not_stay_in_the_job_of_the_command_that_has_opened_it(plain, session):
    first, second = session.open("foot"), session.open("foot")
    session.install()
    script = f"until [ -e go ]; do :; done; foot sleep 999 & echo $! > window; {BURN}"
    session.type(first, f"{session.suite} -c '{script}'")
    [launcher] = until(plain.jobs, "the launcher to be a job")
    (plain.work / "go").touch()
    window = int(until(lambda: lines(plain.work / "window"))[0])
    until(lambda: not session.is_in_tree(window), "the window to leave the job")
    session.wait_for_a_heavy_job(second)
    assert not session.is_in_tree(window)
    assert [job["id"] for job in plain.ask("history")].count(launcher) == 1  # it is not taken again
    os.kill(window, signal.SIGKILL)
    until(lambda: plain.state(launcher), "the launcher to be a job again")


def test_the_freeze_and_the_end_of_a_leak_are_shown_with_its_name_as_text(
    plain, session, memory_cgroup
):
    name = "<b>a&amp;<i>"
    plain.script(f"work/{name}", "").write_text(GROW)
    window = session.open("foot", cgroups=[memory_cgroup(1200)])
    session.install(limit=f"{ROOMY}\nmemory_limit = '150M'\nend_runaway_after = '0.5s'")
    session.type(window, f"'./{name}' leak 900 100")
    until(lambda: len(session.notifications()) >= 2, "two notifications")
    [pid] = lines(plain.work / "leak.pid")
    start = re.escape(f"{html.escape(name)} (job {pid})")
    cause = r"It had grown to \d+ MiB, and the memory_limit of 150 MiB was used up\."
    ended, frozen = sorted(session.notifications())
    assert re.match(rf"{start} is frozen\. {cause}", frozen)
    assert re.match(rf"{start} is ended: out of memory\. {cause}", ended)


def test_the_kernels_kill_is_shown_after_the_freeze(plain, session, memory_cgroup):
    plain.script("work/grow", "").write_text(GROW)
    # The desktop's namespaces would hide the limit. This shell's daemon ends with the leak.
    outside = {"uid": session.uid, "env": {"XDG_RUNTIME_DIR": str(session.desktop.runtime)}}
    leak = ("sh", "-c", "./grow leak 900 100; :")
    plain.start("governor", "shell", *leak, cgroups=[memory_cgroup(400)], **outside)
    until(lambda: any("The kernel killed it" in body for body in session.notifications()))


def test_the_desktop_is_told_of_a_command_that_has_gone_already(plain, session):
    gone = session.start("true")
    gone.wait()
    (plain.work / "news").write_text("it is ended\n")
    with (plain.work / "news").open() as news:
        messenger = ("python", "-m", "governor.report.messenger", "owner", gone.pid, 1, session.uid)
        session.run(*messenger, stdin=news)
    assert session.notifications() == ["it is ended"]
