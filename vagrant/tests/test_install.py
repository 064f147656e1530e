import re
import subprocess
import sys
from pathlib import Path

import pytest
from guest import COMPILE, CONFIG, PIP, until

NEWER = "999.0"


def test_the_doctor_finds_nothing_wrong_for_a_user(guest):
    status, report = guest.log_in().attempt("governor doctor")
    assert status == 0, report


@pytest.fixture
def package_restored(guest):
    yield
    guest.run(f"{PIP} install --no-index --no-deps --force-reinstall /opt/payload/*.whl")


@pytest.fixture
def newer_wheel(guest, package_restored, tmp_path):
    """The source that is installed, under a higher version number."""
    source = guest.attempt("cat /opt/payload/source.tar").stdout
    subprocess.run(["tar", "-x"], input=source, cwd=tmp_path, check=True)
    project = tmp_path / "pyproject.toml"
    project.write_text(re.sub(r"(?m)^version = .*", f'version = "{NEWER}"', project.read_text()))
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-twheel"], cwd=tmp_path, check=True
    )
    (wheel,) = tmp_path.glob("dist/*.whl")
    guest.write(f"/tmp/{wheel.name}", wheel.read_bytes())
    return f"/tmp/{wheel.name}"


def test_the_queue_survives_an_upgrade(guest, backlog, newer_wheel):
    daemon = guest.service("MainPID")
    guest.run(f"{PIP} install --no-index --no-deps --upgrade {newer_wheel}")
    assert guest.succeeds(f"test -d /opt/governor/lib/*/site-packages/governor-{NEWER}.dist-info")
    guest.run("governor install")
    assert guest.service("MainPID") != daemon
    backlog.assert_intact()

    guest.run(f"governor ctl set -L 2; governor ctl thaw {backlog.held}")
    backlog.assert_each_runs_once()
    backlog.login.run(COMPILE)


def test_removing_the_package_does_not_break_the_compilers(guest, package_restored):
    login = guest.log_in()
    assert login.run("command -v c++") == "/usr/bin/c++"
    guest.run("governor wrap c++")
    assert login.run("hash -r; command -v c++") != "/usr/bin/c++"
    guest.run(f"{PIP} uninstall --yes governor")
    try:
        login.run(COMPILE)
    finally:
        guest.run("rm /usr/local/lib/governor/{bin,shims}/c++")


def test_uninstall_leaves_no_file_unit_or_cgroup(guest, backlog):
    guest.run(f"rm -r {Path(CONFIG).parent}; governor uninstall")
    backlog.assert_each_runs_once()

    until(lambda: not guest.succeeds("pgrep --full '[/]opt/governor/'"), "its processes to end")
    assert guest.run("systemctl list-units --all --no-legend 'governor*'") == ""
    named = "find /etc /run /usr /var /sys/fs/cgroup -name '*governor*' -not -path '/usr/lib/mod*'"
    assert sorted(guest.run(named).split()) == [
        "/usr/local/bin/governor",  # the package's own two commands
        "/usr/local/bin/governor-run",
    ]
    before = set(guest.run("cat /opt/files-before-install").splitlines())
    added = set(guest.run("find /etc /usr/local /var/lib").splitlines()) - before
    assert {path for path in added if not path.startswith("/var/lib/systemd/")} == set()
    backlog.login.run(COMPILE)
    assert guest.log_in("user2").run("command -v c++") == "/usr/bin/c++"


def test_a_user_installs_a_service_of_their_own_without_root(guest):
    guest.run("systemctl stop governor")
    guest.log_in().run("governor install --user")

    login = guest.log_in()
    assert login.run("command -v c++") == "/usr/bin/c++"
    assert login.governor("ctl status")["uid"] == login.uid
    login.run("governor ctl set -L 0")
    # A shim, since signals cannot stop a compiler that is caught in the background.
    make = login.start(f"{COMPILE} CXX='governor-run c++'")
    until(lambda: login.governor("queue"), "the compile to be queued")

    login.run("governor uninstall --user")
    login.run(f"wait {make}")
    assert guest.run(f"find {login.home} /run/user/{login.uid} -name '*governor*'") == ""
