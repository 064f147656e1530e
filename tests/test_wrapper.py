import subprocess

import pytest

from governor.jobs import job_cgroups
from tests.machine import ROOMY, lines, until


def test_a_queued_job_sleeps_and_holds_no_socket(machine):
    machine.start_daemon(limit=0)
    job = machine.marker("ran")
    descriptors = machine.directory.joinpath(f"/proc/{job.pid}/fd")
    until(lambda: sorted(path.name for path in descriptors.iterdir()) == ["0", "1", "2"])
    if machine.freezer == "cgroup":
        assert job.pid in job_cgroups.pids_in(machine.jobs()[job.pid]["cgroup"])
    else:
        assert machine.jobs()[job.pid]["cgroup"] is None
        assert machine.leftovers() == list(machine.spool.glob("jobs/*"))
    assert lines(machine.log) == []


@pytest.mark.parametrize(
    ("policy", "load", "printed"),
    [
        ("adaptive", None, ""),
        ("adaptive", "verbose", "queued\n"),
        ("classic", None, "queued\n"),
        ("classic", "quiet", ""),
    ],
)
def test_the_notice_off_a_terminal(plain, policy, load, printed):
    plain.start_daemon("--policy", policy, limit=0)
    job = plain.submit("true", env={"LOAD": load}, stderr=subprocess.PIPE, text=True)
    plain.ask("thaw", job)
    assert job.communicate()[1] == printed


@pytest.mark.parametrize(("load", "notices"), [("", 1), ("quiet", 0), ("verbose", 3)])
def test_a_terminal_gets_one_notice_for_a_build(plain, load, notices):
    plain.start_daemon(limit=0)
    terminal = plain.terminal(
        "/bin/sh", "-c", f"for n in 1 2 3; do LOAD={load} governor run true & done; wait"
    )
    until(lambda: len(plain.in_state("queued")) == 3)
    plain.ask("set", limit=ROOMY)
    assert terminal.read().count("queued") == notices


def test_load_off_and_a_request_for_the_version_go_straight_to_the_program(plain):
    plain.script("bin/gcc", 'echo "$@"')
    plain.script("bin/pytest", 'echo "$@"')
    plain.env["PATH"] = f"{plain.directory}/bin:{plain.env['PATH']}"
    plain.wrap("gcc", "pytest")
    plain.start_daemon(limit=0)
    assert plain.run("gcc", "a.c", env={"LOAD": "off"}).stdout == "a.c\n"
    for question in ("--version", "--help", "-v", "-dumpmachine"):
        assert plain.run("gcc", question).stdout == f"{question}\n"
    jobs = [plain.start("gcc", "-v", "a.c"), plain.start("pytest", "-v"), plain.start("gcc")]
    until(lambda: set(plain.in_state("queued")) == {job.pid for job in jobs})


@pytest.mark.parametrize("timeout", ["0", "0.2s"])
def test_a_timeout_gives_up_only_on_a_job_that_has_not_started(machine, timeout):
    machine.start_daemon(limit=0)
    assert "did not start within" in machine.refusal(
        "run", "--timeout", timeout, "touch", "log", status=125
    )
    assert not machine.log.exists()
    until(machine.is_clean)
    machine.ask("set", limit=ROOMY)
    machine.governor("run", f"--timeout={timeout}", "--", "sleep", 0.3)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["nonesuch"], 127, "not found"),
        (["./nonesuch"], 127, "not found"),
        ([""], 127, "not found"),
        (["/etc/passwd"], 126, "not an executable"),
        (["/etc"], 126, "not an executable"),
        ([], 125, "no command"),
        (["--timeout"], 125, "usage"),
        (["--timeout", "soon", "true"], 125, "not a time"),
        (["--memory", "8", "true"], 125, 'write "8M" or "8G"'),
        (["--memory=lots", "true"], 125, "not a size"),
        (["--cpus", "0", "true"], 125, "not a number of CPUs"),
        (["--fast", "true"], 125, "usage"),
    ],
)
def test_a_command_that_cannot_run_fails_without_waiting(plain, arguments, status, cause):
    plain.start_daemon(limit=0)
    assert cause in plain.refusal("run", *arguments, status=status)


def test_a_spool_path_too_long_for_a_socket_loses_no_job(plain):
    env = {"GOVERNOR_SPOOL": str(plain.directory / ("x" * 120))}
    assert plain.governor("run", "echo", "ran", env=env).stdout == "ran\n"
    assert "too long for a socket" in plain.refusal("daemon", env=env)


def test_the_shim_imports_nothing_slow(plain):
    plain.wrap("true")
    interpreter = (plain.shims / "true").read_text().split()[0][2:]

    def imports(*arguments):
        report = plain.run(interpreter, "-IS", "-X", "importtime", *arguments).stderr
        return {line.rpartition("|")[2].strip() for line in report.splitlines()}

    extra = imports(plain.shims / "true") - imports("-c", "pass")
    assert {name for name in extra if not name.startswith("governor")} <= {"_socket"}


def test_a_user_past_the_job_limit_is_refused_at_once(plain):
    lowered = "from governor import __main__; from governor.jobs import intake;"
    lowered += "intake.MAX_JOBS_PER_USER = 2; __main__.main()"
    plain.start_daemon(limit=0, command=("python", "-c", lowered))
    jobs = [plain.marker(n) for n in range(2)]
    assert "limit of 2 jobs" in plain.refusal("run", "true", status=125)
    assert plain.in_state("queued") == [job.pid for job in jobs]
