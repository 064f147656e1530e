"""What `governor doctor` looks at."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from governor import api, cgroup, config, execs, folders, locate, proc, shims, trial
from governor.errors import Problem
from governor.freezer import Freezers, job_cgroups
from governor.sensors import Sensors
from governor.settings import Slurm

SLURM_S = 30.0


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]  # a note: it works, with less
    subject: str
    fact: str
    remedy: str = ""


def _failure(subject: str, problem: Exception) -> Finding:
    fact, _, remedy = str(problem).partition("; ")
    return Finding("FAIL", subject, fact, remedy)


def daemon() -> Iterator[Finding]:
    try:
        with closing(api.Client()) as client:
            status = client.ask(api.Request("status")).result
    except api.NoDaemon:
        remedy = "`governor shell` starts one, and `governor install` one for good"
        yield Finding("note", "daemon", "none is running, so programs run ungoverned", remedy)
        for spool in api.spools():
            if any(spool.glob("jobs/*")) or any(job_cgroups(spool.resolve())):
                yield Finding(
                    "FAIL", "jobs", f"some are left in {spool}", "run `governor ctl thaw --all`"
                )
    except Problem as problem:
        yield _failure("daemon", problem)
    else:
        yield Finding(
            "ok", "daemon", f"pid {status['pid']}, {status['policy']}, limit {status['limit']:g}"
        )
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
                "set GOVERNOR_SPOOL to a folder of your own",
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
    for path in (folders.SYSTEM_CONFIG, folders.user_config()):
        if os.access(path.parent, os.R_OK):
            try:
                config.load(path, False, {})
                yield Finding("ok", "config", str(path))
            except Problem as problem:
                yield _failure("config", problem)


def path_order() -> Iterator[Finding]:
    on_path = shims.path_folders()
    wrapped = {shim.name: shim for folder in reversed(on_path) for shim in _shims_in(folder)}
    for name, shim in wrapped.items():
        ahead = (folder / name for folder in on_path[: on_path.index(shim.parent)])
        if real := next(filter(shims.is_real, ahead), None):
            yield Finding(
                "FAIL", "PATH", f"{real} comes before its shim", f"put {shim.parent} first on PATH"
            )
            return
    unused = [
        folder for folder in (folders.SYSTEM_SHIMS, folders.user_shims()) if shims.in_folder(folder)
    ]
    if wrapped:
        yield Finding("ok", "PATH", f"shims come first for {len(wrapped)} programs")
    elif unused:
        yield Finding(
            "FAIL", "PATH", f"{unused[0]} is not on it", "log in again, or put it first on PATH"
        )
    else:
        yield Finding(
            "note", "PATH", "it has no shims", "use `governor shell`, `wrap` or `install`"
        )


def _shims_in(folder: Path) -> list[Path]:
    # Any folder of shims has this, which spares reading every program on PATH.
    return shims.in_folder(folder) if os.path.isdir(folder / shims.SUPPORT) else []


def trial_job() -> Iterator[Finding]:
    try:
        freezer = trial.run()
    except (Problem, OSError) as problem:
        yield Finding(
            "FAIL",
            "trial job",
            str(problem),
            "Linux 5.3 or later is needed; try `--freezer signal`",
        )
        return
    yield Finding("ok", "trial job", f"queued, run, frozen and thawed by the {freezer} freezer")
    if freezer == "signal":
        fact, remedy = (
            "this cgroup is not yours to write to",
            "a root daemon, or `governor shell` under systemd, gets cgroups",
        )
        if cgroup.mount() is None:
            fact, remedy = (
                "cgroup v2 is not mounted",
                "boot with systemd.unified_cgroup_hierarchy=1",
            )
        yield Finding("note", "cgroups", f"{fact}, so fewer started jobs can be frozen", remedy)


def measurements() -> Iterator[Finding]:
    missing = Sensors(Freezers()).missing()
    if not any("PSI" in note for note in missing):
        yield Finding("ok", "PSI", "memory and I/O pressure are measured")
    for note in missing:
        yield Finding(
            "note",
            "kernel",
            note,
            "boot with " + ("psi=1" if "PSI" in note else "cgroup_enable=memory"),
        )
    if any(proc.read(f"/proc/{pid}/comm") == b"systemd-oomd\n" for pid in psutil.pids()):
        fact = "it passes over a scope while that has a job's cgroup in it"
        yield Finding("note", "systemd-oomd", fact, 'if you rely on it, set freezer = "signal"')


def connector() -> Iterator[Finding]:
    if events := execs.subscribe() if os.geteuid() == 0 else None:
        events.close()
        yield Finding("ok", "netlink", "the process connector reports each exec")
    else:
        fact = "the process connector is not available here, so `watch` polls"
        yield Finding("note", "netlink", fact, "it takes a root daemon outside a container")


def slurm() -> Iterator[Finding]:
    system = folders.SYSTEM_CONFIG
    with suppress(Problem):  # `settings` reports it
        chosen = config.load(system if system.exists() else folders.user_config(), False, {})
        if any(rule.overflow_after is not None for rule in chosen.rules):
            yield from _cluster(chosen.slurm)


def _cluster(cluster: Slurm) -> Iterator[Finding]:
    for path in cluster.shared_paths:
        if not os.path.isdir(path):
            yield Finding(
                "FAIL", "shared paths", f"{path} is not a folder here", "correct `shared_paths`"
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
            stdin=subprocess.DEVNULL,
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
    for check in (daemon, spool, settings, path_order, trial_job, measurements, connector, slurm):
        yield from check()
