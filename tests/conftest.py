import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings

from governor.linux import cgroup_limits
from tests import installation
from tests.desktop import Desktop
from tests.machine import SLOWNESS, USERS, Machine, can_make_cgroups, until

FIRST_OWN_USER = 1_900_000_000  # above the ranges that systemd hands out
SHARED_TIMEOUT_S = 600  # beside the others, a test takes four times as long as alone
MOST_WORKERS = 12  # each may have a daemon that looks at every other's processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def need(condition, reason):
    """Skip, except in CI, whose machine has to be able to run everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_programs(*names):
    for name in names:
        need(
            shutil.which(name, path="/usr/local/bin:/usr/bin:/bin:/usr/sbin"),
            f"{name} is not installed",
        )


def need_cgroups():
    need(can_make_cgroups(), "needs a cgroup v2 directory that this user may write to")


def need_root():
    need(os.geteuid() == 0, "needs root")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Most tests wait for part of their time."""
    return min(2 * len(os.sched_getaffinity(0)) + 1, MOST_WORKERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    is_side_by_side = hasattr(config, "workerinput")
    timeout = (SHARED_TIMEOUT_S if is_side_by_side else float(config.getini("timeout"))) * SLOWNESS
    for item in items:
        item.add_marker(pytest.mark.timeout(timeout))
        if "prefix" not in item.fixturenames:
            item.add_marker(pytest.mark.unit)


@pytest.fixture(scope="session")
def prefix():
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="gov-prefix-") as directory:
        os.chmod(directory, 0o755)
        installation.install(Path(directory))
        yield Path(directory)


@pytest.fixture
def plain(prefix):
    """A machine with whichever freezer works here."""
    machine = Machine(prefix)
    yield machine
    errors = machine.errors() if (machine.spool / "errors").is_file() else ""
    # pytest shows these if the test has failed.
    print("the log:", errors, "the processes:", *machine.describe_survivors(), sep="\n")
    with suppress(OSError):
        print("the queue:", (machine.spool / "list").read_text(), sep="\n")
    machine.close()
    assert "Traceback" not in errors, errors


@pytest.fixture(params=["cgroup", "signal"])
def machine(plain, request):
    """The test runs once under each freezer."""
    if request.param == "cgroup":
        need_cgroups()
    plain.freezer = request.param
    return plain


@pytest.fixture
def users(prefix):
    need_root()
    try:
        subprocess.run([prefix / "bin/python", "-c", "pass"], user=USERS[0], check=True, cwd="/")
    except (OSError, subprocess.CalledProcessError):
        need(False, "other users cannot run this Python")
    return USERS


@pytest.fixture
def own_user(users):
    """A uid that no other process has, since an installed daemon governs all of its user's."""
    return FIRST_OWN_USER + os.getpid()


@pytest.fixture
def desktop(plain, users):
    need_cgroups()
    need_programs("systemd-run", "unshare")
    return Desktop(plain, users[0])


@pytest.fixture
def confined(plain):
    """Makes a cgroup with a limit, on whichever hierarchy has the controller."""
    made = []

    def confine(controller, v1, v2):
        hierarchy = cgroup_limits.Hierarchy(controller)
        # On v2 only the root, or a cgroup with no process in it, passes controllers on.
        parent = os.environ.get("TEST_LIMITS_IN") or hierarchy.directory_of(os.getpid())
        directory = Path(parent or "/nonexistent", f"limit-{plain.directory.name}")
        need(os.access(directory.parent / "cgroup.procs", os.W_OK), "needs a cgroup to write to")
        directory.mkdir()
        made.append(directory)
        name, value = v1 if hierarchy.controller else v2
        need((directory / name).exists(), f"needs the {controller.decode()} controller")
        (directory / name).write_text(value)
        for swap in directory.glob("memory.swap*"):
            if swap.name in ("memory.swappiness", "memory.swap.max"):
                swap.write_text("0")
        return directory

    yield confine

    def is_removed(top):
        for directory, _, _ in os.walk(top, topdown=False):
            for pid in Path(directory, "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            with suppress(OSError):
                os.rmdir(directory)
        return not top.exists()

    for top in made:
        until(lambda top=top: is_removed(top))


@pytest.fixture
def memory_cgroup(confined):
    """Makes a cgroup that may use so many MiB."""

    def limited_to(mebibytes):
        size = str(mebibytes * 2**20)
        return confined(b"memory", ("memory.limit_in_bytes", size), ("memory.max", size))

    return limited_to
