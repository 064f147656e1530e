"""What `governor doctor` looks at."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, Literal, NamedTuple

from governor.api import api
from governor.cli.common import FREEZERS, PRIORITIES, WATCHES
from governor.cli.setup import shims
from governor.config import loading, paths
from governor.core.errors import Problem
from governor.core.programs import COMPILER
from governor.core.settings import Slurm
from governor.jobs import job_cgroups, recovery, sensors
from governor.linux import exec_events, helpers, proc
from governor.linux.polling import until
from governor.shim import locate

SLURM_S = 30.0
PATIENCE_S = 20.0  # for each step of the trial job
STILL_S = 0.2  # for how long a frozen job must use no CPU


Verdict = Literal["ok", "note", "FAIL"]  # a note: it works, with less


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    fact: str
    remedy: str = ""
    mechanism: str = ""  # for `--verbose`


def _failure(subject: str, problem: Exception) -> Finding:
    fact, _, remedy = str(problem).partition("; ")
    return Finding("FAIL", subject, fact, remedy)


def daemon() -> Iterator[Finding]:
    try:
        status = api.ask(api.Request("status"))
    except api.NoDaemon:
        remedy = "`governor shell` starts one, and `governor install --user` one for good"
        yield Finding("note", "daemon", "none is running, so programs run ungoverned", remedy)
        for spool in api.spools():
            if any(spool.glob("jobs/*")) or any(job_cgroups.of_spool(spool.resolve())):
                yield Finding(
                    "FAIL", "jobs", f"some are left in {spool}", "run `governor ctl thaw --all`"
                )
    except Problem as problem:
        yield _failure("daemon", problem)
    else:
        fact = f"it runs, and keeps the load to {status['limit']:g}"
        yield Finding("ok", "daemon", fact, mechanism=f"pid {status['pid']}, {status['policy']}")
        if status.get("terminals"):
            yield Finding("ok", "terminals", "all yours are governed")
        else:
            fact, remedy = "only governed shells count", "`governor install --user` governs all"
            yield Finding("note", "terminals", fact, remedy)
        if status["dry_run"]:
            yield Finding(
                "note", "daemon", "this is a dry run", "restart it without --dry-run to govern"
            )


def spool() -> Iterator[Finding]:
    path = next((path for path in api.spools() if path.exists()), api.spools()[-1])
    try:
        locate.check_spool(bytes(path))
    except locate.UnusableSpool as problem:
        yield _failure("spool", problem)
        return
    except OSError:
        above = next(parent for parent in path.absolute().parents if os.path.exists(parent))
        if not (above.is_dir() and os.access(above, os.W_OK)):
            yield Finding(
                "FAIL",
                "spool",
                f"{path} cannot be made",
                "set GOVERNOR_SPOOL to a directory of your own",
            )
            return
    else:
        if shutil.disk_usage(path).free < 2**20:
            yield Finding(
                "FAIL", "spool", f"{path} is full, so jobs run at once", "free some space there"
            )
            return
    yield Finding("ok", "spool", str(path))


def settings() -> Iterator[Finding]:
    for path in (paths.SYSTEM_CONFIG, paths.user_config()):
        if os.access(path.parent, os.R_OK):
            try:
                loading.load(path, False, {})
                yield Finding("ok", "config", str(path))
            except Problem as problem:
                yield _failure("config", problem)


def path_order() -> Iterator[Finding]:
    on_path = shims.path_directories()
    wrapped = {shim.name: shim for directory in reversed(on_path) for shim in _shims_in(directory)}
    for name, shim in wrapped.items():
        ahead = (directory / name for directory in on_path[: on_path.index(shim.parent)])
        if real := next(filter(shims.is_real, ahead), None):
            yield Finding(
                "FAIL", "PATH", f"{real} comes before its shim", f"put {shim.parent} first on PATH"
            )
            return
    unused = [
        directory
        for directory in (paths.SYSTEM_SHIMS, paths.user_shims())
        if any(not COMPILER.fullmatch(shim.name) for shim in shims.in_directory(directory))
    ]
    if wrapped:
        yield Finding("ok", "PATH", f"shims come first for {len(wrapped)} programs")
    elif unused:
        yield Finding(
            "FAIL", "PATH", f"{unused[0]} is not on it", "log in again, or put it first on PATH"
        )
    else:
        yield Finding("ok", "PATH", "it has no shims, and needs none for compilers")


def shim_interpreters() -> Iterator[Finding]:
    """Find the shims whose Python has gone, and fix them."""
    known = [paths.SYSTEM_SHIMS, paths.user_shims(), *paths.shell_shims().glob("*")]
    found = {
        shim.resolve() for each in known + shims.path_directories() for shim in _shims_in(each)
    }
    for shim in filter(shims.has_lost_its_python, sorted(found)):
        try:
            shims.renew(shim)
        except Problem:
            remedy = "run `governor doctor` as its owner, or `governor unwrap` it"
            yield Finding("FAIL", "shims", f"the Python of {shim} has gone", remedy)
        else:
            yield Finding("ok", "shims", f"the Python of {shim} had gone; it now uses another")


def _shims_in(directory: Path) -> list[Path]:
    """Return a directory's shims, without reading every program on PATH."""
    has_shims = os.path.isdir(directory / shims.SUPPORT) or os.path.exists(
        paths.manifest(directory)
    )
    return shims.in_directory(directory) if has_shims else []


def _await(condition: Callable[[], Any], failure: str) -> Any:
    with suppress(api.NoDaemon):
        if result := until(condition, PATIENCE_S, api.NoDaemon):
            return result
    raise Problem(failure)


def _run_trial_job() -> tuple[str, dict[str, Any]]:
    """Queue, start, freeze and thaw a job. Returns its freezer, and the daemon's status.

    It has a daemon of its own, so anyone may run it and it disturbs nobody.
    """
    with ExitStack() as stack:
        spool = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="governor-")))
        environment = {**os.environ, "GOVERNOR_SPOOL": str(spool), "LOAD": "quiet"}
        environment["XDG_STATE_HOME"] = str(spool)  # it must not replace the real estimates

        def start(*arguments: str) -> helpers.Helper:
            command = helpers.python("governor", *arguments)
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdin=DEVNULL))
            stack.callback(process.kill)
            return process

        def ask(operation: api.Operation) -> Any:
            return api.ask(api.Request(operation, everything=True), [spool])

        def stop() -> None:
            with suppress(Problem):
                ask("stop")

        stack.callback(recovery.thaw_without_daemon, spool)
        start("daemon", "-L", "0", "--grace", "0", "--config", os.devnull)
        stack.callback(stop)
        _await(lambda: ask("status"), "a daemon did not start")
        job = start("run", "/bin/sh", "-c", "while :; do :; done")

        def cpu() -> float:
            process = proc.find(job.pid)
            return process.cpu if process and process.name == "sh" else 0.0

        [listed] = _await(lambda: ask("queue"), "the job was not queued")
        ask("thaw")
        _await(cpu, "the job did not start")
        ask("freeze")
        frozen_at = cpu()
        time.sleep(STILL_S)
        if cpu() != frozen_at:
            raise Problem("the job went on while it was frozen")
        ask("thaw")
        _await(lambda: cpu() > frozen_at, "the job did not go on when it was thawed")
        return "cgroup" if listed["cgroup"] else "signal", ask("status")


def trial_job() -> Iterator[Finding]:
    try:
        freezer, status = _run_trial_job()
    except (Problem, OSError) as problem:
        yield Finding(
            "FAIL",
            "trial job",
            str(problem),
            "Linux 5.3 or later is needed; try `--freezer signal`",
        )
        return
    yield Finding(
        "ok",
        "trial job",
        "it was queued, run, frozen and thawed",
        mechanism=f"the {freezer} freezer",
    )
    with suppress(Problem):  # a running daemon may have other rights and settings than the trial's
        status = api.ask(api.Request("status"))
    yield from _this_terminal(status)


def _this_terminal(status: dict[str, Any]) -> Iterator[Finding]:
    """Say what a job gets that starts here."""
    if status["freezer"] == "cgroup":
        yield Finding("ok", "pausing", FREEZERS["cgroup"], mechanism="cgroups")
    else:
        remedy = "to have that paused too, put `governor shell --` in front of it"
        yield Finding("note", "pausing", FREEZERS["signal"], remedy, "signals")
    mechanism = status["priority"]
    if mechanism == "off":
        yield Finding(
            "note", "priority", PRIORITIES["off"], "see `low_priority` and `policy` in the config"
        )
    else:
        verdict: Verdict = "note" if mechanism == "nice" else "ok"
        yield Finding(verdict, "priority", PRIORITIES[mechanism], mechanism=mechanism)
    of_the_kernel = sensors.missing().values()  # `measurements` reports those
    for note in status["notes"]:
        if note not in of_the_kernel:
            fact, _, remedy = note.partition("; ")
            yield Finding("note", "terminal", fact, remedy)


def measurements() -> Iterator[Finding]:
    missing = sensors.missing()
    if "psi=1" not in missing:
        yield Finding(
            "ok",
            "pressure",
            "fewer jobs start while memory or a disk is overloaded",
            mechanism="PSI",
        )
    for option, note in missing.items():
        yield Finding("note", "kernel", note, f"boot with {option}")


def connector() -> Iterator[Finding]:
    if events := exec_events.subscribe() if os.geteuid() == 0 else None:
        events.close()
        yield Finding("ok", "catching", WATCHES["connector"], mechanism="the process connector")
    else:
        with closing(exec_events.FileOpens()) as loader:
            method = "inotify" if loader.watch() else "polling"
        remedy = "a shim or a root daemon leaves no delay"
        yield Finding("note", "catching", WATCHES[method], remedy, method)


def slurm() -> Iterator[Finding]:
    system = paths.SYSTEM_CONFIG
    with suppress(Problem):  # `settings` reports it
        chosen = loading.load(system if system.exists() else paths.user_config(), False, {})
        if chosen.overflows:
            yield from _cluster(chosen.slurm)


def _cluster(cluster: Slurm) -> Iterator[Finding]:
    for path in cluster.shared_paths:
        if not os.path.isdir(path):
            yield Finding(
                "FAIL", "shared paths", f"{path} is not a directory here", "correct `shared_paths`"
            )
    # --test-only asks whether Slurm would take the job, and submits nothing.
    command = ["srun", "--test-only", "--ntasks=1", *cluster.srun_options(), "true"]
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SLURM_S,
            stdin=DEVNULL,
        )
    except FileNotFoundError:
        yield Finding("FAIL", "Slurm", "srun is not on PATH", "install Slurm's client")
    except subprocess.TimeoutExpired:
        yield Finding("FAIL", "Slurm", "its controller does not answer", "see `scontrol ping`")
    else:
        if result.returncode:
            yield Finding(
                "FAIL", "Slurm", " ".join(result.stderr.split()), "check `[slurm]` against `sinfo`"
            )
        else:
            yield Finding("ok", "Slurm", "it would take a job")


def run() -> Iterator[Finding]:
    for check in (
        daemon,
        spool,
        settings,
        path_order,
        shim_interpreters,
        trial_job,
        measurements,
        connector,
        slurm,
    ):
        yield from check()
