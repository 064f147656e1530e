import re

import pytest
from guest import PROGRAMS, until

STALE = "/var/tmp/stale-spool"
RESTORE_STALE = "/etc/tmpfiles.d/stale-spool.conf"
V1_ONLY = "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1"


def test_shutdown_does_not_wait_for_frozen_jobs_and_the_next_boot_is_governed(guest, backlog):
    backlog.assert_intact()
    began = guest.run("date +%s")
    guest.reboot()

    shutdown = guest.run(f"journalctl --boot -1 --since @{began} --output cat")
    assert "Reached target shutdown.target" in shutdown
    assert not re.findall(r".*(?:timed out|Killing process).*", shutdown)
    assert guest.run("systemctl is-system-running") == "running"
    assert guest.run("stat --file-system --format %T /sys/fs/cgroup") == "cgroup2fs"
    assert guest.service("NRestarts") == "0"
    assert guest.status()["pid"] == int(guest.service("MainPID"))
    assert guest.is_alive(guest.log_in().queue_job("after"))


@pytest.fixture
def stale_spool(guest, backlog):
    """/run is emptied at a boot, so put the spool back as a spool on disk would have stayed."""
    guest.run(f"cp -a /run/governor {STALE}; find {STALE} -type s -delete")
    guest.write(RESTORE_STALE, f"C /run/governor - - - - {STALE}\n".encode())
    yield
    guest.run(f"rm -r {STALE} {RESTORE_STALE}")


def test_state_from_before_a_crash_is_harmless(guest, backlog, stale_spool):
    assert len(guest.run(f"ls {STALE}/jobs").split()) == len(backlog.pids)
    guest.run(f"touch {STALE}/restored; sync")
    guest.reboot("reboot --force --force")

    assert guest.succeeds("test -e /run/governor/restored")
    assert guest.service("NRestarts") == "0"
    assert guest.queue() == []
    assert guest.run("ls /run/governor/jobs") == ""
    assert guest.run("cat /run/governor/lock") == guest.service("MainPID")
    pid = guest.log_in().queue_job("after")
    assert guest.states() == [(pid, "queued")]


@pytest.fixture
def cgroup_v1(guest):
    """kexec changes the kernel's arguments for one boot, whichever way the box is booted."""
    images = "/boot/vmlinuz-$(uname -r) --initrd /boot/initrd.img-$(uname -r)"
    guest.run(f'kexec --load {images} --command-line "$(cat /proc/cmdline) {V1_ONLY}"')
    guest.reboot("kexec")
    yield
    guest.reboot()


def test_with_cgroup_v1_only_it_falls_back_to_signals_and_says_so(guest, cgroup_v1):
    assert "cgroup2" not in guest.run("cat /proc/mounts")
    assert guest.status()["freezer"] == "signal"
    assert "signal" in guest.attempt("governor doctor --verbose").stdout.decode()

    guest.configure(limit=0)
    login = guest.log_in()
    pid = login.start(f"governor-run sh {PROGRAMS}/await-go")
    (job,) = until(guest.queue, "the job to be queued")
    assert (job["pid"], job["state"], job["cgroup"]) == (pid, "queued", None)
    assert not guest.succeeds(f"test -e {login.home}/started")

    guest.configure(limit=2)
    until(lambda: guest.succeeds(f"test -e {login.home}/started"), "the job to start")
    guest.run(f"governor ctl freeze {pid}")
    until(lambda: guest.is_stopped(pid), "the job to stop")
    guest.run(f"touch {login.home}/go; governor ctl thaw {pid}")
    until(lambda: login.ran() == ["held"], "the job to finish")
