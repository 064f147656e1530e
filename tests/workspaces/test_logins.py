"""`governor install --user`. Each test has a user of its own, whose every process is governed."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pexpect
import pytest

from governor.core.errors import Problem
from governor.jobs import anchor as anchor_module
from governor.linux import proc
from governor.shim import locate
from governor.workspaces.logins import Logins
from tests.conftest import need_cgroups, need_programs
from tests.desktop import Desktop, cgroup_of
from tests.machine import BURN, PATIENCE_S, ROOMY, is_alive, is_frozen, lines, until

WAIT = "until [ -e end ]; do sleep 0.05; done; echo $0 >> log"
SHELLS = {"bash": "bash --norc -i", "zsh": "zsh -f -i", "fish": "fish -N -i"}


class Person:
    """A user on a machine with or without systemd."""

    def __init__(self, machine, uid, has_systemd):
        self.machine, self.uid = machine, uid
        self.home = machine.work / "home"
        if has_systemd:
            self.desktop = Desktop(machine, uid)
            self.place = self.desktop.at(self.desktop.terminal())
            machine.spool = self.desktop.runtime / "governor"
        else:
            self.place = {"uid": uid}
            self.home.mkdir()
            os.chown(self.home, uid, uid)
            machine.env |= {"HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}
            machine.spool = self.home / "governor"
        del machine.env["GOVERNOR_SPOOL"]
        self.cc = shutil.copy("/bin/sh", machine.directory / "cc")
        self.suite = shutil.copy("/bin/sh", machine.directory / "suite")

    def start(self, *argv, **options):
        """Start a program as a desktop does, with no terminal."""
        return self.machine.start(*argv, **self.place, **{"env": {"TERM": None}} | options)

    def run(self, *argv, **options):
        return self.machine.run(*argv, **self.place, **options)

    def terminal(self, command):
        enter = self.machine.entering(self.place.get("uid"), cgroups=self.place.get("cgroups", ()))
        terminal = pexpect.spawn(
            f"/usr/bin/env {command}",
            env=self.machine.env,
            cwd=self.machine.work,
            preexec_fn=lambda: (enter(), self.place.get("before", bool)()),
            timeout=PATIENCE_S,
        )
        self.machine.terminals.append(terminal)
        return terminal

    def configure(self, limit):
        script = 'mkdir -p ~/.config/governor; echo "$0" > ~/.config/governor/config.toml'
        self.run("sh", "-c", script, f"limit = {limit}")

    def install(self, limit=ROOMY):
        self.configure(limit)
        return self.run("governor", "install", "--user").stdout


@pytest.fixture
def alone(plain, own_user):
    return Person(plain, own_user, has_systemd=False)


@pytest.fixture
def on_desktop(plain, own_user):
    need_cgroups()
    need_programs("systemd-run", "unshare")
    return Person(plain, own_user, has_systemd=True)


@pytest.fixture(params=["alone", "on_desktop"])
def person(request):
    return request.getfixturevalue(request.param)


def programs(machine):
    return sorted(job["program"] for job in machine.jobs().values())


def test_terminals_that_are_open_are_governed_at_once(plain, on_desktop):
    need_programs("tmux", *SHELLS)
    terminals = [on_desktop.terminal(command) for command in SHELLS.values()]
    terminals.append(on_desktop.terminal(f"tmux -S {plain.work}/tmux -f /dev/null new /bin/sh"))
    for number, terminal in enumerate(terminals):
        terminal.sendline(f"touch open.{number}")
        until((plain.work / f"open.{number}").exists)
    assert "all your terminals are governed" in on_desktop.install(limit=0)
    for terminal in terminals:
        terminal.sendline(f"{on_desktop.cc} -c '{WAIT}' built")
    until(lambda: len(plain.in_state("queued")) == len(terminals))
    for pid in plain.jobs():
        until(lambda pid=pid: is_frozen(pid))
        assert on_desktop.desktop.tree in cgroup_of(pid).parents
    (plain.work / "end").touch()
    on_desktop.run("governor", "uninstall", "--user")
    until(lambda: lines(plain.log) == ["built"] * len(terminals))


def test_heavy_work_counts_in_a_terminal_or_detached_from_one_but_not_elsewhere(
    plain, alone, users
):
    names = ("service", "others", "off", "detached")
    service, others, off, detached = (shutil.copy("/bin/sh", plain.directory / n) for n in names)
    alone.start(service, "-c", BURN)
    plain.start(others, "-c", BURN, uid=users[0])
    terminal = alone.terminal(SHELLS["bash"])
    terminal.sendline(f"setsid -f {detached} -c '{BURN}'; LOAD=off {off} -c '{BURN}' &")
    terminal.sendline(f"env -i {alone.suite} -c '{BURN}' < /dev/null")
    alone.install()
    until(lambda: sum(job["ran"] > 1 for job in plain.jobs().values()) >= 2)
    assert programs(plain) == ["detached", "suite"]


def test_a_service_is_left_alone_although_the_desktop_has_given_it_the_logins_variables(
    plain, on_desktop
):
    on_desktop.install()
    units = ("sync.service", "dbus-:1.2-index@0.service", "libpod-1.scope", "app-ide@1.service")
    for unit in units:
        (cgroup := on_desktop.desktop.manager / "background.slice" / unit).mkdir(parents=True)
        variables = {"GOVERNOR_SHELL": "login", "TERM": "xterm"}
        burn = on_desktop.suite, "-c", BURN, unit
        plain.start(*burn, **on_desktop.desktop.at(cgroup), env=variables)
    until(lambda: any(job["ran"] > 1 for job in plain.jobs().values()))
    assert [job["argv"][-1] for job in plain.jobs().values()] == ["app-ide@1.service"]


def test_a_daemon_from_before_the_runtime_directory_gives_way_to_the_one_in_it(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    early = Logins(Path(os.fsdecode(locate.user_spool())))
    assert early.are_ours(os.geteuid())
    (spool := tmp_path / "runtime/governor").mkdir(parents=True)
    for name in (locate.CONTROL_SOCKET, locate.INSTALLED):
        (spool / name.decode()).touch()
    assert Logins(spool).are_ours(os.geteuid()) and not early.are_ours(os.geteuid())


def test_an_ide_is_left_alone_but_not_its_compilers_and_terminals(plain, on_desktop):
    on_desktop.install(limit='0\nwrap = "helper"')
    helper = shutil.copy("/bin/sh", plain.directory / "helper")
    ide = f"""
import os, pty, socket, subprocess
display = socket.socket(socket.AF_UNIX)
display.connect("wayland-0")
subprocess.Popen(["{helper}", "-c", "{BURN}"], env={{"TERM": "xterm"}})
subprocess.Popen(["{on_desktop.cc}", "-c", "{WAIT}"])
pty.fork()[0] or os.execv("{on_desktop.suite}", ["suite", "-c", "{BURN}"])
while True: pass
"""
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        (plain.work / "wayland-0").chmod(0o666)
        on_desktop.start("python", "-c", ide)
        with display.accept()[0]:
            until(lambda: any(job["ran"] > 1.5 for job in plain.jobs().values()))
            states = {job["program"]: job["state"] for job in plain.jobs().values()}
    assert states == {"cc": "queued", "suite": "running"}


def test_it_takes_over_from_a_shells_daemon_with_the_queue_intact(plain, person):
    person.configure(limit=0)
    script = "for n in 1 2 3; do governor run sh -c 'echo $0 >> log' $n & read line; done; wait"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    shell = person.start("governor", "shell", "sh", "-c", script, **pipes)
    for count in (1, 2, 3):
        until(lambda count=count: len(queued(plain)) == count)
        shell.stdin.write(b"\n")
    before, first = plain.in_state("queued"), plain.ask("status")
    plain.ask("freeze", before[1])
    for _ in ("takes over", "upgrades"):
        person.install(limit=0)
        status = plain.ask("status")
        assert not is_alive(first["pid"]) and not status["for_shells"]
        assert (plain.in_state("queued"), plain.in_state("held")) == (before[::2], [before[1]])
        first = status
    assert not plain.log.exists()
    for pid in before:
        plain.ask("thaw", pid)
        until(lambda pid=pid: not plain.state(pid))
    assert plain.finish(shell) == [0] and lines(plain.log) == ["1", "2", "3"]
    assert b"ungoverned" not in shell.stderr.read()
    assert plain.ask("status")["pid"] == status["pid"]


def queued(machine):
    with suppress(Problem):
        return machine.in_state("queued")
    return []


@pytest.mark.parametrize("shell", SHELLS)
def test_a_login_finds_what_is_wrapped_and_starts_the_daemon_if_nothing_else_would(
    plain, alone, shell
):
    need_programs(shell)
    alone.run("sh", "-c", "mkdir -p ~/.config/fish; echo : > ~/.zshrc")
    alone.install()
    alone.run("governor", "wrap", "gzip")
    daemon = plain.ask("status")["pid"]
    plain.ask("stop")
    until(lambda: not is_alive(daemon))
    found = alone.run(shell, "-lc", "command -v gzip")
    assert (found.stdout, found.stderr) == (f"{alone.home}/.local/share/governor/bin/gzip\n", "")
    until(lambda: alone.run("governor", "status", status=None).returncode == 0)
    alone.run("governor", "uninstall", "--user")
    assert alone.run("grep", "-rl", "governor install", alone.home, status=None).stdout == ""


def named(login, word):
    """The processes in a login that `pkill -f` would find."""
    members = map(int, lines(login / "cgroup.procs"))
    return [pid for pid in members if word in b" ".join(proc.arguments(pid, 999))]


def test_an_ssh_login_has_an_anchor_for_as_long_as_anything_else_is_in_it(plain, on_desktop):
    on_desktop.install()
    login = on_desktop.desktop.login()
    shell = plain.start("bash", "-lc", "sleep 999; :", **on_desktop.desktop.at(login))
    until(lambda: named(login, b"read line"), "the anchor's understudy")
    [anchor] = named(login, b"governor.jobs.anchor")
    until(lambda: proc.age(proc.find(anchor).start) > 2.5 * anchor_module.POLL_S)
    os.killpg(shell.pid, signal.SIGKILL)
    until(lambda: not lines(login / "cgroup.procs"))


def test_an_anchor_that_is_killed_by_name_is_replaced_while_its_login_has_jobs(plain, desktop):
    login = desktop.login()
    (scope := desktop.tree / f"governor-jobs-{login.stat().st_ino}-1.scope").mkdir(parents=True)
    command = (
        "python",
        *anchor_module.COMMAND[1:],
        "/sys/fs/cgroup" / login.relative_to(desktop.root),
    )
    plain.start(*command, **desktop.at(login))

    def is_whole():
        return len(named(login, b"jobs.anchor")) == len(named(login, b"read line")) == 1

    for word in (b"python", b"governor", b"read line", b"python"):
        until(is_whole, "an anchor and its understudy")
        [victim] = named(login, word)
        os.kill(victim, signal.SIGKILL)
        until(lambda victim=victim: not is_alive(victim))
        assert lines(login / "cgroup.procs"), "logind would end an empty login"
    until(is_whole, "an anchor and its understudy")
    scope.rmdir()
    until(lambda: not lines(login / "cgroup.procs"), "both to end")


def test_the_doctor_says_whether_all_terminals_are_governed(plain, alone):
    alone.install()
    assert "all yours are governed" in alone.run("governor", "doctor", status=None).stdout


def test_uninstall_keeps_batch_jobs(alone):
    alone.install()
    alone.run("governor", "submit", "echo", "kept")
    alone.run("governor", "wait")
    peaks = "~/.local/state/governor/gpu-peaks"
    alone.run("sh", "-c", f"touch {peaks}")
    alone.run("governor", "uninstall", "--user")
    alone.run("sh", "-c", f"test ! -e {peaks}")
    assert alone.run("governor", "log", "b1").stdout == "kept\n"
    said = alone.run("governor", "status", env={"GOVERNOR_SHELL": "login"}, status=1).stderr
    assert "no daemon answers" in said  # and not that a sandbox hides it


# In a pid namespace of its own, the system's daemon cannot see the rest of this machine.
OWN_SYSTEM = """
set -e
for directory in /run /var/lib /usr/local/lib; do mount -t tmpfs -o mode=755 none $directory; done
install -D /dev/null /usr/local/lib/governor/installed.json
: > ready
exec governor daemon -L 0 --config /dev/null
"""


@pytest.fixture
def system(plain):
    """Starts the system's daemon in namespaces. Returns the words that run a command there."""
    need_cgroups()
    need_programs("unshare", "nsenter", "script", "zsh")
    del plain.env["GOVERNOR_SPOOL"]
    namespaces = ("--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup")
    outer = plain.start("unshare", *namespaces, "sh", "-c", OWN_SYSTEM)
    until((plain.work / "ready").exists)
    [daemon] = proc.children(outer.pid)
    plain.spool = Path(f"/proc/{daemon}/root/run/governor")
    return "nsenter", f"--target={daemon}", "--pid", "--mount", f"--wd={plain.work}"


def test_the_systems_daemon_governs_everybodys_terminals_but_no_service(plain, users, system):
    cc = shutil.copy("/bin/sh", plain.directory / "cc")
    user = f"setpriv --reuid {users[0]}"
    starts = {
        "service": ("system.slice/a.service", 'script -qc "$0" /dev/null'),
        "su": ("system.slice/b.service", 'GOVERNOR_SHELL=login sh -c "$0"'),
        "container": ("lxc", 'unshare --pid --fork script -qc "$0" /dev/null'),
        "manager": ("user.slice/user-1.slice/user@1.service", f'{user} sh -c "$0"'),
        "cron": ("cron", 'sh -c "$0"'),
        "ssh": ("system.slice/ssh.service", 'GOVERNOR_SHELL=login script -qc "$0" /dev/null'),
        "wsl2": ("init.scope", 'script -qc "$0" /dev/null'),
        "zsh": ("login", f'SHELL=zsh {user} script -qc "$0" /dev/null'),
        "ide": ("user.slice/ide.scope", f'{user} sh -c "$0"'),
    }
    for name, (cgroup, start) in starts.items():
        (plain.cgroup / cgroup).mkdir(parents=True)
        command = f"{cc} -c ': > began.$0; {WAIT}' {name}; :"
        options = {"cgroups": [plain.cgroup / cgroup], "stdin": subprocess.PIPE}
        plain.start(*system, "sh", "-c", start, command, **options)
        if name == "cron":  # these five are there before any that is caught
            until(lambda: len(list(plain.work.glob("began.*"))) == 5)
    until(lambda: len(queued(plain)) >= 4)
    caught = sorted(job["argv"][-1] for job in plain.jobs().values())
    assert caught == ["ide", "ssh", "wsl2", "zsh"]
    plain.spool = plain.directory


def test_the_systems_daemon_leaves_alone_what_changes_the_system(plain, users, system):
    for name in ("resize2fs", "dpkg", "trigger", "suite"):
        shutil.copy("/bin/sh", plain.work / name)
    keep = "+setuid --ambient-caps +setuid"  # in place of sudo's setuid bit
    user, sudo = f"setpriv --reuid {users[0]} --inh-caps {keep}", "setpriv --reuid 0"
    plain.script("work/burn", f": > began.$1; {BURN}")
    starts = [
        f"{user} sh -c '{sudo} ./resize2fs < burn -s 1; :'",
        f"./dpkg -c '{user} ./trigger < burn -s 2; :'",  # in root's own login
        "./suite < burn -s 3",
    ]
    for number, start in enumerate(starts, 1):
        plain.start(*system, "script", "-qc", start, "/dev/null", stdin=subprocess.PIPE)
        until((plain.work / f"began.{number}").exists)
    until((plain.spool / locate.CONTROL_SOCKET.decode()).exists, "the daemon")
    until(lambda: any(j["program"] == "suite" and j["ran"] > 1 for j in plain.jobs().values()))
    assert [job["program"] for job in plain.jobs().values()] == ["suite"]
