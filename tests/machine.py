"""A private machine for one test: its own spool, cgroup, home and processes."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pexpect
import psutil

from governor.api import api
from governor.cli.selection import owned_id
from governor.core.errors import Problem
from governor.linux import proc
from governor.shim import cgroup, files

SLOWNESS = float(os.environ.get("TEST_PATIENCE", "1"))
PATIENCE_S = 30 * SLOWNESS
POLL_S = 0.01 * SLOWNESS  # or on a slow machine the asking would itself be a load
ROOMY = 1000  # a limit that nothing else on the machine can reach
BURN = "while :; do :; done"
USERS = (61001, 61002, 61003)  # uids with no account; the kernel needs none


def until(condition, what=None):
    """A long wait looks less often, the more so if a look is slow, so that it spares the CPU."""
    began = looked_at = time.monotonic()
    while not (result := condition()):
        waited, took = time.monotonic() - began, time.monotonic() - looked_at
        assert waited < PATIENCE_S, f"gave up waiting for {what or condition}"
        time.sleep(max(min(max(waited / 10, POLL_S), 10 * POLL_S), min(waited / 3, 4 * took)))
        looked_at = time.monotonic()
    return result


def children(pid, is_wanted=lambda info: True, recursive=False):
    """Those whose `name` and `cmdline` are wanted. Any of them may end while we look."""
    found = []
    for child in psutil.Process(pid).children(recursive):
        with suppress(psutil.NoSuchProcess):
            if is_wanted(SimpleNamespace(name=child.name(), cmdline=child.cmdline())):
                found.append(child)
    return found


def own_cgroup():
    directory = cgroup.directory_of(os.getpid(), cgroup.mount())
    return directory and Path(os.fsdecode(directory))


def can_make_cgroups():
    return bool(own_cgroup()) and os.access(own_cgroup() / "cgroup.procs", os.W_OK)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def is_frozen(pid):
    """By the kernel's word, under either freezer."""
    directory = cgroup.directory_of(pid, cgroup.mount())
    with suppress(OSError, TypeError):
        if b"frozen 1" in files.read(directory + b"/cgroup.events"):
            return True
    # A parent in vfork sleeps until its stopped child execs, and only then takes its own SIGSTOP.
    is_in_kernel = psutil.Process(pid).status() == psutil.STATUS_DISK_SLEEP
    return (is_in_kernel and proc.is_stop_sent(pid)) or is_stopped(pid)


def makes_progress(pid):
    before = sum(psutil.Process(pid).cpu_times()[:2])
    return until(lambda: sum(psutil.Process(pid).cpu_times()[:2]) > before + 0.02, "progress")


def kill_together(processes):
    """Kill them so that none can react to another's death."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)
    until(lambda: not any(is_alive(process.pid) for process in processes))


def lines(path):
    return path.read_text().split() if path.exists() else []


class Machine:
    def __init__(self, prefix, freezer="auto"):
        self.prefix = prefix
        self.freezer = freezer
        self.directory = Path(tempfile.mkdtemp(prefix="gov-"))
        self.directory.chmod(0o755)
        self.work = self.directory / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.spool = self.directory / "spool"
        self.shims = self.directory / "shims"
        self.config = self.directory / "config.toml"
        self.config.touch()
        self.state_directory = self.directory / "home/.local/state/governor"
        self.log = self.work / "log"
        self.env = {
            "PATH": f"{prefix}/bin:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.directory / "home"),
            "GOVERNOR_SPOOL": str(self.spool),
            "TEST_MACHINE": self.directory.name,
            "LANG": "C.UTF-8",
            "TERM": "xterm",
        }
        self.processes = []
        self.terminals = []
        self.daemon = None
        self.cgroup = None
        if can_make_cgroups():
            self.cgroup = own_cgroup() / f"test-{self.directory.name}"
            self.cgroup.mkdir()

    # Processes

    def entering(self, uid=None, groups=(), cgroups=()):
        def enter():
            for directory in filter(None, (self.cgroup, *cgroups)):
                (directory / "cgroup.procs").write_text("0")
            # nohup and `&` ignore these.
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            if uid is not None:
                os.setgroups(groups)
                os.setgid(uid)
                os.setuid(uid)

        return enter

    def start(self, *argv, uid=None, groups=(), cgroups=(), env=(), before=None, **options):
        """Each process leads a session, as if in a terminal of its own."""
        enter = self.entering(uid, groups, cgroups)
        defaults = {"cwd": self.work, "stdin": subprocess.DEVNULL, "start_new_session": True}
        process = subprocess.Popen(
            [word if isinstance(word, bytes) else str(word) for word in argv],
            env={k: v for k, v in {**self.env, **dict(env)}.items() if v is not None},
            preexec_fn=lambda: (enter(), before and before()),
            **defaults | options,
        )
        self.processes.append(process)
        return process

    def run(self, *argv, status=0, patience=1, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.start(*argv, **pipes | {"errors": "surrogateescape"} | options)
        out, err = process.communicate(timeout=PATIENCE_S * patience)
        assert status in (None, process.returncode), (argv, process.returncode, out, err)
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def governor(self, *arguments, **options):
        return self.run("governor", *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.governor(*arguments, "--json", **options).stdout)

    def refusal(self, *arguments, status=1, **options):
        """The one line with which a command fails."""
        [line] = self.governor(*arguments, status=status, **options).stderr.splitlines()
        assert line.startswith("governor: ")
        return line

    def terminal(self, *argv, cgroups=()):
        terminal = pexpect.spawn(
            argv[0] if argv else "/bin/bash",
            list(argv[1:]) if argv else ["--norc", "-i"],
            env={**self.env, "PS1": "ready> "},
            cwd=self.work,
            preexec_fn=self.entering(cgroups=cgroups),
            timeout=PATIENCE_S,
            encoding="utf-8",
            dimensions=(40, 160),
        )
        terminal.delaybeforesend = None
        self.terminals.append(terminal)
        if not argv:
            terminal.expect("ready> ")
        return terminal

    def script(self, path, body):
        path = self.directory / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def add_to_path(self, name):
        """Give the machine a program from the PATH of the tests."""
        self.script(f"extra/{name}", f'exec {shlex.quote(shutil.which(name))} "$@"')
        self.env["PATH"] += f":{self.directory}/extra"

    def wrap(self, *names):
        self.governor("wrap", *names, "--dir", self.shims)
        self.env["PATH"] = f"{self.shims}:{self.env['PATH']}"

    # The daemon

    def start_daemon(self, *flags, limit=ROOMY, config=None, command=("governor",), **options):
        if config is not None:
            self.config.write_text(config)
        flags = ("--freezer", self.freezer, "--config", self.config, *flags)
        limits = () if limit is None else ("-L", limit)
        self.daemon = daemon = self.start(*command, "daemon", *limits, *flags, **options)

        def is_up():
            with suppress(Problem):
                return self.ask("status")["pid"] == daemon.pid
            return daemon.poll() is not None

        until(is_up, "the daemon")
        assert daemon.returncode in (None, -signal.SIGKILL)
        return daemon

    def kill_daemon(self, number=signal.SIGKILL):
        self.daemon.send_signal(number)
        self.daemon.wait(PATIENCE_S)

    def daemon_and_helpers(self):
        """The daemon, its guardian and the guardian's understudy, once all three run."""
        status = self.ask("status")
        daemon, guardian = psutil.Process(status["pid"]), psutil.Process(status["guardian"])
        understudy = until(lambda: children(guardian.pid, lambda each: each.name == "sh"))
        return [daemon, guardian, *understudy]

    def ask(self, operation, *jobs, **fields):
        client = api.Client([self.spool])
        try:
            ids = [getattr(job, "pid", job) for job in jobs if not isinstance(job, str)]
            owned = (owned_id(job) for job in jobs if isinstance(job, str))
            fields["batch"] = [f"{uid}/{id_}" for uid, id_ in owned]
            reply = client.ask(api.Request(operation, ids=ids, **fields))
        finally:
            client.close()
        assert not reply.problems
        return reply.result

    def errors(self):
        return (self.spool / "errors").read_text()

    # Jobs

    def jobs(self):
        """The daemon's jobs by pid or, for a batch job that has no process, by id."""
        return {job["pid"] or job["id"]: job for job in self.ask("queue")}

    def in_state(self, state):
        """A batch job counts as running once the daemon has its process."""
        jobs = ((key, job) for key, job in self.jobs().items() if job["pid"] or state != "running")
        return [key for key, job in jobs if job["state"] == state]

    def state(self, job):
        return self.jobs().get(getattr(job, "pid", job), {}).get("state")

    def submit(self, script, *arguments, **options):
        """Run a shell script as a job, and return once the daemon has it, or it has ended."""
        job = self.start("governor", "run", "/bin/sh", "-c", script, *arguments, **options)

        def is_settled():
            # On a small machine a program not yet seen waits a moment for memory.
            listed = self.jobs().get(job.pid)
            return "memory" not in listed["reason"] if listed else job.poll() is not None

        until(is_settled, "the job to be listed")
        return job

    def marker(self, name, **options):
        return self.submit(f"echo {shlex.quote(str(name))} >> log", **options)

    def burner(self, prelude=":", **options):
        job = self.submit(f"{prelude}; : > began.$$; {BURN}", **options)
        if self.state(job) == "running":
            until((self.work / f"began.{job.pid}").exists, "the job to begin")
        return job

    def allow_freezing(self):
        """From now on a started job may be frozen for a CPU at once."""
        self.config.with_suffix(".d").mkdir(exist_ok=True)
        self.config.with_suffix(".d").joinpath("freeze.toml").write_text("freeze_after = 0")
        if self.daemon:
            self.ask("reload")

    def frozen_job(self, prelude=":"):
        """A started job that the policy has frozen, beside one that may not be."""
        self.allow_freezing()
        pinned = self.burner()
        self.ask("thaw", pinned)
        job = self.burner(prelude)
        self.ask("set", limit=0)
        until(lambda: self.state(job) == "frozen" and is_frozen(job.pid), "the job to freeze")
        self.kill(pinned)
        return job

    def kill(self, *jobs):
        """Kill jobs, and wait until the daemon has seen them end."""
        for job in jobs:
            job.kill()
        until(lambda: self.jobs().keys().isdisjoint(job.pid for job in jobs), "the jobs to end")

    def finish(self, *jobs):
        return [job.wait(PATIENCE_S) for job in jobs]

    def leftovers(self):
        cgroups = list(self.cgroup.glob("**/governor-*")) if self.cgroup else []
        return cgroups + list(self.spool.glob("jobs/*"))

    def is_clean(self):
        with suppress(OSError):  # a cgroup went while it was being listed
            return not self.leftovers()
        return False

    # Afterwards

    def survivors(self):
        if self.cgroup:
            with suppress(OSError):
                return [int(pid) for f in self.cgroup.glob("**/cgroup.procs") for pid in lines(f)]
        processes = psutil.process_iter(["environ"])
        name = self.directory.name
        return [p.pid for p in processes if (p.info["environ"] or {}).get("TEST_MACHINE") == name]

    def describe_survivors(self):
        for pid in self.survivors()[:20]:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                state = "frozen" if is_frozen(pid) else process.status()
                yield f"{pid} {state} {shlex.join(process.cmdline())[:200]!a}"

    def close(self):
        def is_gone():
            survivors = self.survivors()
            for pid in survivors:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for directory, _, _ in os.walk(self.cgroup, topdown=False) if self.cgroup else ():
                with suppress(OSError):
                    os.rmdir(directory)
            return not survivors and not (self.cgroup and self.cgroup.exists())

        for process in self.processes:
            process.kill()
        until(is_gone, "the test's processes to end")
        for process in self.processes:
            with process:
                pass
        for terminal in self.terminals:
            terminal.close()
        shutil.rmtree(self.directory)
