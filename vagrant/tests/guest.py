"""The VM as the system tests see it: a root shell, real logins, and what the kernel says."""

import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PATIENCE = float(os.environ.get("TEST_PATIENCE", "1"))
WAIT_S = 20 * PATIENCE
BOOT_S = 120 + WAIT_S
POLL_S = 0.25
GRACE_S = 3  # so that the tests need not wait for the default

USERS = ("user1", "user2")
PROGRAMS = "/opt/test-programs"
BASH = "env PS1= bash --norc"
COMPILE = f"make -f {PROGRAMS}/compile.mk --always-make COUNT=1"
PIP = "/opt/governor/bin/python -m pip --quiet"
CONFIG = "/etc/governor/config.d/test.toml"
OOMD_CONFIG = "/run/systemd/oomd.conf.d/test.conf"
ESTIMATES = "/var/lib/governor/estimates"
JOB_CGROUPS = r"find /sys/fs/cgroup -type d -regex '.*/governor-[0-9a-f]+-[0-9]+-[0-9]+'"


def not_heavy(jobs: list[dict]) -> list[dict]:
    """On an emulated CPU even `make` can become a heavy job, beside the compiler that it starts."""
    return [job for job in jobs if not job["heavy"]]


def until(condition: Callable[[], Any], what: str, seconds: float = WAIT_S) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(POLL_S)
    return result


class Login:
    """An interactive login shell, over an ssh connection of its own."""

    def __init__(self, guest: "Guest", user: str) -> None:
        self.guest = guest
        self.user = user
        self.home = f"/home/{user}"
        self.typed = 0
        descriptor, name = tempfile.mkstemp(dir=guest.scratch)
        self.transcript = Path(name)
        with open(descriptor, "wb") as output:
            self.ssh = subprocess.Popen(
                [*guest.ssh, "-tt", f"{user}@default"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                env={**os.environ, "TERM": "dumb"},
            )
        self.run("stty -echo; PS1= PS2=")
        self.uid = int(self.run("echo $UID"))
        self.session = self.run("echo $XDG_SESSION_ID")
        self.slice = f"/sys/fs/cgroup/user.slice/user-{self.uid}.slice"
        self.manager = f"{self.slice}/user@{self.uid}.service"
        self.tree = f"{self.manager}/governor.slice"
        self.scope = f"{self.slice}/session-{self.session}.scope"

    def screen(self) -> str:
        return self.transcript.read_text(errors="replace").replace("\r", "")

    def type(self, line: str) -> None:
        self.ssh.stdin.write(f"{line}\n".encode())

    def attempt(self, command: str, seconds: float = WAIT_S) -> tuple[int, str]:
        """Type a command, and return its exit status and output."""
        self.typed += 1
        self.type(f"echo '<'{self.typed}'>'; {command}; echo '</'{self.typed} $?'>'")
        marks = re.compile(rf"<{self.typed}>\n(.*)</{self.typed} (\d+)>", re.DOTALL)
        found = until(lambda: marks.search(self.screen()), f"`{command}`", seconds)
        return int(found[2]), found[1].strip()

    def run(self, command: str, seconds: float = WAIT_S) -> str:
        status, output = self.attempt(command, seconds)
        assert status == 0, f"`{command}` ended with {status}: {output}"
        return output

    def start(self, command: str) -> int:
        """Start a command in the background, and return its pid."""
        output = self.run(f"{command} & echo pid=$!")
        return int(re.search(r"pid=(\d+)", output)[1])

    def enter_app_scope(self, name: str, *limits: str, slice: str = "app.slice") -> None:
        """Move to a scope of the user's manager, where a desktop puts each terminal."""
        options = " ".join([f"--unit={name}", *(f"--property={limit}" for limit in limits)])
        self.type(f"exec systemd-run --user --quiet --scope --slice={slice} {options} {BASH}")
        self.scope = self.guest.cgroup(int(self.run("echo $$")))
        assert self.scope.startswith(self.manager) and self.scope.endswith(f"/{name}.scope")

    def enter_governed_shell(self, limit: int | None = None) -> None:
        """Start `governor shell`, with a daemon of the user's own."""
        self.type(f"governor shell {'' if limit is None else f'-L {limit}'} -- {BASH}")
        assert self.run("echo $GOVERNOR_SPOOL")
        assert self.governor("ctl status")["uid"] == self.uid

    def start_editor(self, mib: int = 0) -> int:
        """Start an idle process that is not a job, holds that much memory, and listens."""
        pid = self.start(f"python3 {PROGRAMS}/editor.py {mib}")
        self.run("until rm ready 2>/dev/null; do sleep 0.5; done")
        return pid

    def start_job(self, command: str, prefix: str = "") -> int:
        """Start a job in the background, and return its pid once it is the program."""
        pid = self.start(f"{prefix} governor-run {command}")
        name = command.split()[0]
        until(lambda: self.guest.succeeds(f"grep -qx {name} /proc/{pid}/comm"), "the job to start")
        return pid

    def log_out(self) -> None:
        """Leave every shell, as by `exit`."""
        for _ in range(int(self.run("echo $SHLVL"))):
            self.type("exit")
        until(lambda: self.ssh.poll() is not None, "the logout")

    def queue_job(self, name: str) -> int:
        """A job that has not started, and adds its name to ~/ran when it does."""
        pid = self.start(f"governor-run sh -c 'echo {name} >>ran'")
        until(lambda: self.guest.is_waiting(pid), f"job {name} to wait")
        return pid

    def confine(self, limit: str) -> None:
        self.guest.run(f"systemctl set-property --runtime user-{self.uid}.slice {limit}")

    def ran(self) -> list[str]:
        return self.guest.run(f"cat {self.home}/ran || true").split()

    def governor(self, command: str) -> Any:
        self.run(f"governor {command} --json >answer")  # the terminal has others' output too
        return json.loads(self.guest.run(f"cat {self.home}/answer"))

    def hang_up(self) -> None:
        self.ssh.kill()
        self.ssh.wait()
        self.ssh.stdin.close()


class Guest:
    def __init__(self, ssh_config: Path, scratch: Path) -> None:
        self.scratch = scratch
        self.logins: list[Login] = []
        # OpenSSH's default key exchange takes seconds on an emulated CPU.
        self.ssh = ["ssh", "-F", str(ssh_config), "-o", "KexAlgorithms=curve25519-sha256"]
        shared = ["ControlMaster=auto", f"ControlPath={scratch}/root", "ControlPersist=60"]
        alive = ["ConnectTimeout=10", "ServerAliveInterval=10", "ServerAliveCountMax=12"]
        self.as_root = [*self.ssh, *(f"-o{option}" for option in shared + alive), "root@default"]

    def attempt(self, script: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            [*self.as_root, f"set -e; {script}"], input=stdin, capture_output=True, timeout=BOOT_S
        )

    def succeeds(self, script: str) -> bool:
        result = self.attempt(script)
        assert result.returncode != 255, f"the guest does not answer: {result.stderr.decode()}"
        return result.returncode == 0

    def run(self, script: str, stdin: bytes = b"") -> str:
        result = self.attempt(script, stdin)
        said = (result.stdout + result.stderr).decode(errors="replace")
        assert result.returncode == 0, f"`{script}` ended with {result.returncode}: {said}"
        return result.stdout.decode(errors="replace").strip()

    def write(self, path: str, content: bytes) -> None:
        self.run(f"install -D -m 644 /dev/stdin {shlex.quote(path)}", content)

    def disconnect(self) -> None:
        subprocess.run([*self.as_root, "-O", "exit"], capture_output=True, check=False)

    def log_in(self, user: str = "user1") -> Login:
        self.logins.append(Login(self, user))
        return self.logins[-1]

    # The governor

    def configure(self, **settings: Any) -> None:
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        self.write(CONFIG, "".join(lines).encode())
        self.run("governor ctl reload")

    def status(self) -> dict[str, Any]:
        return json.loads(self.run("governor ctl status --json"))

    def queue(self) -> list[dict[str, Any]]:
        return json.loads(self.run("governor queue --json"))

    def states(self) -> list[tuple[int, str]]:
        return [(job["pid"], job["state"]) for job in self.queue()]

    def outcomes(self) -> dict[int, str]:
        jobs = json.loads(self.run("governor history --json"))["jobs"]
        return {job["pid"]: job["outcome"] for job in jobs}

    def service(self, name: str) -> str:
        return self.run(f"systemctl show --value --property {name} governor")

    # The kernel

    def is_alive(self, pid: int) -> bool:
        return self.succeeds(f"grep -q '^State:.[^Z]' /proc/{pid}/status")

    def is_stopped(self, pid: int) -> bool:
        return self.succeeds(f"grep -q '^State:.T' /proc/{pid}/status")

    def is_frozen(self, pid: int) -> bool:
        directory = f"/sys/fs/cgroup$(sed -n s/^0:://p /proc/{pid}/cgroup)"
        return self.succeeds(f"grep -q 'frozen 1' {directory}/cgroup.events")

    def is_waiting(self, pid: int) -> bool:
        """Whether a shim sleeps until the daemon wakes it."""
        return self.succeeds(f"grep -q sigtimedwait /proc/{pid}/wchan")

    def cgroup(self, pid: int) -> str:
        return self.run(f"sed -n s,^0::,/sys/fs/cgroup,p /proc/{pid}/cgroup")

    def is_in_a_tree(self, pid: int) -> bool:
        return "/governor-jobs-" in self.cgroup(pid)

    def trees(self) -> list[str]:
        names = "-name 'governor-jobs-*' -o -name 'governor-released-*' -o -name governor.slice"
        return self.run(f"find /sys/fs/cgroup/user.slice {names} || true").split()

    def job_cgroups(self) -> list[str]:
        return self.run(f"{JOB_CGROUPS} || true").split()  # one may go while find reads it

    def count(self, path: str, key: str) -> int:
        """A figure from one of the kernel's tables of names and values."""
        return int(self.run(f"sed -n 's/^{key} //p' {path}"))

    def mib(self, path: str, key: str) -> int:
        """A size from /proc/meminfo or /proc/PID/status."""
        return int(self.run(f"grep ^{key}: {path}").split()[1]) >> 10

    # The machine

    def start_stock_oomd(self, uid: int) -> None:
        """Start systemd-oomd as Ubuntu sets it up. Needs swap."""
        self.write(OOMD_CONFIG, b"[OOM]\nDefaultMemoryPressureDurationSec=20s\n")
        watched = "ManagedOOMMemoryPressure=kill ManagedOOMMemoryPressureLimit=50%"
        self.run(f"systemctl set-property --runtime user@{uid}.service {watched}")
        self.run("systemctl unmask systemd-oomd.socket systemd-oomd.service")
        self.run("systemctl start systemd-oomd")

    def boot_id(self) -> bytes:
        return self.attempt("cat /proc/sys/kernel/random/boot_id").stdout

    def reboot(self, verb: str = "reboot") -> None:
        before = self.boot_id()
        self.attempt(f"systemctl {verb}")  # the connection may drop before the answer
        self.disconnect()
        until(lambda: self.boot_id() not in (before, b""), "the next boot", BOOT_S)
        self.attempt("systemctl is-system-running --wait")

    def reset(self) -> None:
        """Back to a new machine with no daemon, whatever a test did or failed to do."""
        while self.logins:
            self.logins.pop().hang_up()
        self.run(f"bash {PROGRAMS}/reset {CONFIG} {ESTIMATES} {' '.join(USERS)}")
