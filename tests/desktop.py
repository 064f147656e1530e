"""A real `systemd --user` for one test, in the test's own cgroup and mount and cgroup namespaces.

It has only the controllers that the test's cgroup has, so weights and limits are tested in the VM.
"""

import ctypes
import os
from pathlib import Path

from governor.shim import cgroup
from tests.machine import until

SET_UP = """
set -e
umount --recursive --lazy /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/systemd/system /run/user/$0
install -d -m 700 -o $0 -g $0 runtime
mount --bind runtime /run/user/$0
touch namespaces-ready
exec sleep infinity
"""
MANAGER = next(
    filter(os.path.exists, ("/usr/lib/systemd/systemd", "/lib/systemd/systemd")), "systemd"
)


def cgroup_of(process):
    directory = cgroup.directory_of(getattr(process, "pid", process), cgroup.mount())
    return directory and Path(os.fsdecode(directory))


class Desktop:
    def __init__(self, machine, uid):
        self.machine = machine
        self.uid = uid
        self.root = machine.cgroup / "desktop"
        self.slice = self.root / f"user.slice/user-{uid}.slice"
        self.manager = self.slice / f"user@{uid}.service"
        self.runtime = machine.work / "runtime"  # XDG_RUNTIME_DIR, as seen from outside
        self.tree = self.manager / "governor.slice"
        self.manager.mkdir(parents=True)
        for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            os.chown(self.manager / name, uid, uid)
        home = machine.work / "home"
        home.mkdir()
        os.chown(home, uid, uid)
        machine.spool = machine.work / "spool"
        machine.env |= {
            "GOVERNOR_SPOOL": str(machine.spool),
            "HOME": str(home),
            "XDG_RUNTIME_DIR": f"/run/user/{uid}",
        }
        unshare = ("unshare", "--mount", "--propagation", "private", "--cgroup")
        self.namespaces = machine.start(*unshare, "sh", "-c", SET_UP, uid, cgroups=[self.root])
        until((machine.work / "namespaces-ready").exists, "the namespaces")
        self.systemd = machine.start(
            MANAGER, "--user", "--unit=basic.target", **self.at(self.manager)
        )
        until(lambda: self.systemctl("is-active", "basic.target", status=None).returncode == 0)

    def at(self, directory, as_root=False):
        """Return the options that start a process in one of this desktop's cgroups."""

        def enter():
            for kind in ("mnt", "cgroup"):
                handle = os.open(f"/proc/{self.namespaces.pid}/ns/{kind}", os.O_RDONLY)
                assert ctypes.CDLL(None).setns(handle, 0) == 0
            os.chdir(self.machine.work)
            if not as_root:
                os.setgroups([])
                os.setgid(self.uid)
                os.setuid(self.uid)

        return {"cgroups": [directory], "before": enter}

    def systemctl(self, *arguments, **options):
        return self.machine.run("systemctl", "--user", *arguments, **self.at(self.root), **options)

    def terminal(self, name="terminal", *settings, slice="app-Terminal.slice"):
        """Start a scope with one idle process, as a terminal does for its shell."""
        options = [f"--unit={name}", f"--slice={slice}", *(f"-p{each}" for each in settings)]
        command = ("systemd-run", "--user", "--scope", "--quiet", *options, "sleep", "infinity")
        shell = self.machine.start(*command, **self.at(self.manager / "init.scope"))
        until(lambda: cgroup_of(shell).name == f"{name}.scope", "the terminal's scope")
        return cgroup_of(shell)

    def login(self):
        (directory := self.slice / "session-1.scope").mkdir()
        return directory

    def start_daemon(self, as_root=False, **options):
        if as_root:
            self.machine.spool = self.machine.directory / "spool"
            self.machine.env["GOVERNOR_SPOOL"] = str(self.machine.spool)
        # From anywhere else, only the system's manager could move the daemon's keepers here.
        return self.machine.start_daemon(**self.at(self.manager / "init.scope", as_root), **options)

    def status(self, directory):
        return self.machine.json("status", **self.at(directory))

    def units(self):
        listed = self.systemctl("list-units", "--plain", "--no-legend", "governor*").stdout
        return [line.split()[0] for line in listed.splitlines()]
