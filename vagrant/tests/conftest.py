"""The system tests run on the host, since they reboot the guest, and reach it over ssh."""

import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

pytest.register_assert_rewrite("guest")

from guest import OOMD_CONFIG, PROGRAMS, Guest, Login, until  # noqa: E402

HERE = Path(__file__).parent
LOGIND_CONFIG = "/etc/systemd/logind.conf.d/test.conf"
SWAP_FILE = "/var/tmp/swap"


@pytest.fixture(scope="session")
def machine() -> Iterator[Guest]:
    asked = subprocess.run([HERE.parent / "vm", "ssh-config"], capture_output=True, check=False)
    if asked.returncode:
        pytest.exit("no VM is up; use vagrant/run-tests, or `vagrant/vm up` first", 1)
    with tempfile.TemporaryDirectory() as scratch:  # short enough for ssh's socket
        config = Path(scratch, "config")
        config.write_bytes(asked.stdout)
        guest = Guest(config, Path(scratch))
        for program in (HERE / "programs").iterdir():
            guest.write(f"{PROGRAMS}/{program.name}", program.read_bytes())
        yield guest
        guest.disconnect()


@pytest.fixture
def guest(machine: Guest, request: pytest.FixtureRequest) -> Iterator[Guest]:
    """Root's daemon runs, unless the test has `no_root_daemon` or a user's as its `daemon`."""
    is_users = (
        getattr(request.node, "callspec", None)
        and request.node.callspec.params.get("daemon") == "user's"
    )
    is_unwanted = is_users or "no_root_daemon" in request.fixturenames
    machine.run(f"systemctl {'stop' if is_unwanted else 'start'} governor")
    yield machine
    for login in machine.logins:
        print(f"--- {login.user}'s terminal\n{login.screen()}")
    machine.reset()


@pytest.fixture
def no_restart(guest: Guest) -> Iterator[None]:
    directory = "/run/systemd/system/governor.service.d"
    guest.write(f"{directory}/test.conf", b"[Service]\nRestart=no\n")
    guest.run("systemctl daemon-reload")
    yield
    guest.run(f"rm -r {directory}; systemctl daemon-reload")


@pytest.fixture
def no_root_daemon() -> None:
    """`guest` looks for this. Starting a daemon only to stop it takes long on an emulated CPU."""


@pytest.fixture(params=["root's", "user's"])
def daemon(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def kill_at_logout(guest):
    guest.write(LOGIND_CONFIG, b"[Login]\nKillUserProcesses=yes\n")
    guest.run("systemctl restart systemd-logind")
    yield
    guest.run(f"rm {LOGIND_CONFIG}; rmdir $(dirname {LOGIND_CONFIG}) || true")
    guest.run("systemctl restart systemd-logind")


@pytest.fixture
def swap(guest):
    """The reset turns it off again, which is quick once the jobs have gone."""
    guest.run(f"umask 077; fallocate --length 1G {SWAP_FILE}; mkswap {SWAP_FILE}")
    guest.run(f"swapon {SWAP_FILE}")


@pytest.fixture
def zram(guest):
    guest.run("modprobe zram; echo 1 >/sys/block/zram0/reset; echo 1G >/sys/block/zram0/disksize")
    guest.run("mkswap /dev/zram0; swapon /dev/zram0")


@pytest.fixture
def oomd(guest, swap):
    guest.write(OOMD_CONFIG, b"[OOM]\nDefaultMemoryPressureDurationSec=2s\n")  # not 30 s
    guest.run("systemctl unmask systemd-oomd.socket systemd-oomd.service")
    guest.run("systemctl start systemd-oomd")


@dataclass
class Backlog:
    """Three queued jobs and one that an admin holds."""

    login: Login
    queued: list[int]
    held: int

    @property
    def pids(self) -> list[int]:
        return [*self.queued, self.held]

    def assert_intact(self) -> None:
        guest = self.login.guest
        assert guest.states() == [*((pid, "queued") for pid in self.queued), (self.held, "held")]
        assert all(map(guest.is_waiting, self.queued)) and guest.is_frozen(self.held)
        assert self.login.ran() == []

    def assert_each_runs_once(self) -> None:
        guest = self.login.guest
        until(lambda: not any(map(guest.is_alive, self.pids)), "the jobs to end")
        assert sorted(self.login.ran()) == ["a", "b", "c", "held"]
        until(lambda: not guest.job_cgroups(), "their cgroups to go")


@pytest.fixture
def backlog(guest: Guest) -> Backlog:
    login = guest.log_in()
    held = login.start(f"governor-run sh {PROGRAMS}/await-go")
    until(lambda: guest.succeeds(f"test -e {login.home}/started"), "the first job to start")
    guest.run(f"governor ctl freeze {held}; touch {login.home}/go")
    guest.configure(limit=0)
    return Backlog(login, [login.queue_job(name) for name in "abc"], held)
