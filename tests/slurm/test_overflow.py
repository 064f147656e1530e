"""Against real Slurm. The local limit is 0, so whatever runs has overflowed or been thawed."""

import os
import random
import re
import resource
import signal
import subprocess

import pytest

from tests.cluster import PROGRAMS, Cluster, free_ports
from tests.conftest import need_programs, need_root
from tests.machine import ROOMY, is_alive, lines, makes_progress, until

WHERE = "echo ${SLURM_JOB_ID:-local} >> log"
LONG = "echo $$ > remote.$SLURM_JOB_ID; while :; do sleep 0.1; done"

pytestmark = pytest.mark.xdist_group("slurm")  # so that one cluster serves all


@pytest.fixture(scope="module")
def cluster():
    need_root()
    need_programs(*PROGRAMS)
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def lab(plain, cluster):
    """Starts a daemon that overflows `sh`."""

    def start(slurm="", after=0, rate=6000, **options):
        plain.env |= cluster.env
        config = f"""
            [slurm]
            shared_paths = ["{plain.work}"]
            submissions_per_minute = {rate}
            {slurm}
            [[rule]]
            program = "sh"
            overflow_after = {after}
        """
        plain.start_daemon(config=config, **{"limit": 0} | options)
        return plain

    yield start
    cluster.drain()
    assert not list(plain.work.glob(".governor-*"))


def slurm_id(machine, job):
    number = until(lambda: machine.jobs()[getattr(job, "pid", job)]["slurm_id"])
    until(lambda: lines(machine.work / f"remote.{number}"))
    return number


@pytest.mark.parametrize("freezer", ["auto", "signal"])
def test_a_remote_job_has_the_same_user_arguments_directory_environment_and_streams(
    plain, lab, freezer, users
):
    plain.freezer = freezer
    machine = lab()
    data = random.Random(1).randbytes(300_000)
    script = f'{WHERE}; printf "[%s]" "$(id -u)" "$PWD" "$ODD" "$@" >&2; cat; exit 7'
    arguments = [":", "", "a 'b' \"$c\"\n", b"\xff", "--help"]
    nobody = 65534  # Slurm wants an account
    streams = {"stdin": subprocess.PIPE, "errors": None, "uid": nobody, "env": {"ODD": "x\ny"}}
    job = machine.start(
        "governor",
        "run",
        "sh",
        "-c",
        script,
        "sh",
        *arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **streams,
    )
    out, err = job.communicate(data)
    assert (job.returncode, out) == (7, data)
    assert err == b"".join(
        b"[%s]" % os.fsencode(word) for word in (str(nobody), machine.work, "x\ny", *arguments)
    )
    [entry] = until(lambda: machine.ask("history"))
    assert (entry["outcome"], [str(entry["slurm_id"])]) == ("remote", lines(machine.log))
    assert f"remote, Slurm job {entry['slurm_id']}" in machine.governor("history").stdout
    until(machine.is_clean)


def test_a_batch_job_overflows_with_its_output_and_exit_status(lab):
    machine = lab()
    machine.governor("submit", "sh", "-c", f"{WHERE}; echo out; exit 3")
    machine.governor("wait", "b1", status=3)
    [job] = machine.json("history")["jobs"]
    assert lines(machine.log) == [str(job["slurm_id"])]
    assert machine.governor("log", "b1").stdout == "out\n"


def test_a_failure_after_the_start_is_the_jobs_own_and_is_not_run_again(lab):
    machine = lab()
    jobs = [
        machine.submit(f"{WHERE}; {ending}") for ending in ("exit 1", "kill -USR1 $$", "exit 130")
    ]
    assert machine.finish(*jobs) == [1, -signal.SIGUSR1, 130]
    assert len(set(lines(machine.log))) == 3 and "local" not in lines(machine.log)
    assert machine.errors() == ""


def test_a_remote_crash_does_not_make_the_shim_dump_its_own_core(lab):
    def allow_cores():
        most = resource.getrlimit(resource.RLIMIT_CORE)[1]
        resource.setrlimit(resource.RLIMIT_CORE, (most, most))

    job = lab().submit("ulimit -c 0; kill -ABRT $$", before=allow_cores)
    flags = os.WEXITED | os.WNOWAIT | os.WNOHANG
    end = until(lambda: os.waitid(os.P_PID, job.pid, flags))
    assert (end.si_code, end.si_status) == (os.CLD_KILLED, signal.SIGABRT)


def test_on_the_node_a_job_is_not_queued_again(lab):
    machine = lab()
    machine.wrap("id")
    assert machine.governor("run", "sh", "-c", "id -u").stdout == "0\n"


def test_only_a_job_of_a_rule_overflows_and_only_after_its_wait(lab):
    machine = lab(after='"1h"')
    early = machine.submit(WHERE)
    other = machine.start("governor", "run", "true")
    until(lambda: machine.state(other))
    assert machine.in_state("queued") == [early.pid, other.pid]
    machine.config.write_text(machine.config.read_text().replace('"1h"', "0.1"))
    machine.ask("reload")
    assert machine.finish(early) == [0]
    assert machine.state(other) == "queued"


def test_a_remote_job_is_shown_is_no_load_is_not_frozen_and_survives_a_restart(lab, cluster):
    machine = lab()
    job = machine.submit(LONG)
    number = slurm_id(machine, job)
    assert cluster.jobs() == [str(number)]
    assert "cannot be frozen" in machine.refusal("ctl", "freeze", job.pid)
    machine.ask("freeze", everything=True)
    machine.kill_daemon()
    lab()
    listed = machine.jobs()[job.pid]
    assert (listed["state"], listed["slurm_id"], listed["load"]) == ("remote", number, 0)
    assert f"Slurm job {number}" in machine.governor("queue").stdout
    machine.governor("rm", job.pid)
    assert machine.finish(job) == [125]
    until(lambda: not cluster.jobs())
    assert len(list(machine.work.glob("remote.*"))) == 1


@pytest.mark.parametrize("handler", ["echo cleaned > log; exit", ""], ids=["handled", "ignored"])
def test_one_ctrl_c_cancels_the_slurm_job(lab, cluster, handler):
    machine = lab()
    terminal = machine.terminal()
    terminal.sendline(f"governor run sh -c 'trap \"{handler}\" INT; {LONG}'")
    number = slurm_id(machine, until(lambda: machine.in_state("remote"))[0])
    terminal.sendcontrol("c")
    terminal.expect("ready> ")
    assert "srun" not in terminal.before
    terminal.sendline("echo status $?")
    terminal.expect("status 130")
    until(
        lambda: (
            not cluster.jobs() and not is_alive(int(lines(machine.work / f"remote.{number}")[0]))
        )
    )
    assert lines(machine.log) == (["cleaned"] if handler else [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_killing_the_shim_cancels_the_slurm_job(lab, cluster, number):
    machine = lab()
    job = machine.submit(LONG)
    slurm_id(machine, job)
    job.send_signal(number)
    assert machine.finish(job) == [-number]
    until(lambda: not cluster.jobs())


@pytest.mark.parametrize("trouble", ["refuses", "is full", "is down"])
def test_when_slurm_will_not_start_it_a_job_keeps_its_place_and_its_input(lab, cluster, trouble):
    machine = lab('partition = "nonesuch"' if trouble == "refuses" else 'options = "--immediate=1"')
    if trouble == "is full":
        machine.start("srun", "--exclusive", "-N2", "sleep", 1000)
        until(lambda: cluster.ask("squeue", "-h", "-o%T") == "RUNNING\n")
    elif trouble == "is down":
        config = machine.directory / "slurm.conf"
        port = f"SlurmctldPort={free_ports(1)[0]}"
        config.write_text(
            re.sub(r"SlurmctldPort=\d+", port, (cluster.directory / "slurm.conf").read_text())
        )
        machine.env["SLURM_CONF"] = str(config)
    first = machine.submit(
        f"{WHERE}; cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    first.stdin.write(b"input")
    first.stdin.flush()
    second = machine.submit(WHERE)
    until(lambda: machine.errors() and machine.in_state("queued") == [first.pid, second.pid])
    third = machine.submit(WHERE)
    assert machine.state(third) == "queued"
    machine.ask("set", limit=ROOMY)
    assert first.communicate()[0] == b"input"
    assert machine.finish(first, second, third) == [0, 0, 0]
    assert lines(machine.log) == ["local"] * 3
    assert machine.errors().count("Slurm did not start") == 1


@pytest.mark.parametrize("first", ["the node", "the shim"])
def test_a_job_runs_once_when_srun_fails_around_its_start(lab, first):
    """srun is lost, but the job that it submitted goes on: before the shim looks, or after."""
    machine = lab()
    real = '/usr/bin/srun "$@" </dev/null >/dev/null 2>&1; : > remote-done'
    late = f"(until [ -e log ]; do sleep 0.01; done; {real}) >/dev/null 2>&1 &"
    srun = machine.script("bin/srun", f"{real if first == 'the node' else late}\nexit 1")
    machine.env["PATH"] = f"{srun.parent}:{machine.env['PATH']}"
    job = machine.submit(WHERE)
    until(lambda: machine.errors() and machine.state(job) == "queued")
    machine.ask("thaw", job)
    assert machine.finish(job) == [0]
    until((machine.work / "remote-done").exists)
    assert lines(machine.log) == ["local"]


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        ({"cwd": "/"}, [], "its directory is not shared"),
        ({"before": lambda: os.dup2(0, 9), "close_fds": False}, [], "descriptors"),
        ({"env": {"MAKEFLAGS": "-j --jobserver-auth=fifo:/tmp/x"}}, [], "jobserver"),
        ({}, ["--output=/tmp/result"], "a file that is not shared"),
    ],
)
def test_a_job_that_could_not_work_elsewhere_stays_local(lab, options, arguments, cause):
    machine = lab()
    job = machine.submit(f"cd {machine.work}; {WHERE}", *arguments, **options)
    until(lambda: cause in machine.jobs()[job.pid]["reason"])
    machine.ask("thaw", job)
    assert machine.finish(job) == [0]
    assert (lines(machine.log), machine.errors()) == (["local"], "")


@pytest.mark.parametrize("bound", [{"slurm": "jobs_per_user = 1"}, {"rate": 0.01}])
def test_submissions_are_limited(lab, bound):
    machine = lab(**bound)
    first, second = machine.submit(LONG), machine.submit(LONG)
    slurm_id(machine, first)
    assert machine.state(second) == "queued"
    if "slurm" in bound:
        first.terminate()
        assert slurm_id(machine, second)


def test_it_asks_for_the_memory_that_the_program_has_been_seen_to_need(lab):
    machine = lab(limit=ROOMY)
    job = machine.submit('exec python -c "$0"', "x = b'x' * 200 * 2**20\nwhile True: pass")
    until(lambda: machine.jobs()[job.pid]["peak_memory"] > 200 * 2**20)
    makes_progress(job.pid)
    machine.kill(job)
    machine.ask("set", limit=0)
    cores, memory = machine.governor(
        "run", "sh", "-c", "squeue -h -j $SLURM_JOB_ID -o '%c %m'"
    ).stdout.split()
    assert cores == "1" and 300 < int(memory.removesuffix("M")) < 450


def test_a_memory_limit_is_what_it_asks_for_unless_a_need_is_stated(lab):
    machine, asked = lab(), ("sh", "-c", "squeue -h -j $SLURM_JOB_ID -o %m")
    assert machine.governor("run", "--max-memory=90M", *asked).stdout == "90M\n"
    assert machine.governor("run", "--max-memory=90M", "--memory=70M", *asked).stdout == "70M\n"


def test_a_job_whose_gpus_are_not_here_gets_them_from_slurm_or_is_refused(lab):
    machine, asked = lab(limit=ROOMY), ("--gpus=2", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
    assert machine.governor("run", *asked).stdout == "0,1\n"
    assert machine.governor("submit", "--follow", *asked).stdout == "0,1\n"
    assert "directory is not shared" in machine.refusal("run", *asked, cwd="/", status=125)
    assert "no NVIDIA driver" in machine.refusal("submit", "--gpus=2", "true")


@pytest.mark.parametrize(("partition", "verdict"), [("main", "ok"), ("nonesuch", "FAIL")])
def test_doctor_asks_slurm(lab, partition, verdict):
    machine = lab(f'partition = "{partition}"')
    config = machine.directory / "home/.config/governor/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text(machine.config.read_text())
    findings = machine.json("doctor", status=None)
    assert [f["verdict"] for f in findings if f["subject"] == "Slurm"] == [verdict]


def test_a_remote_job_ends_when_its_output_cannot_be_written(lab):
    machine = lab()
    script = "governor run sh -c yes | head -1; echo ${PIPESTATUS[0]}"
    assert machine.run("bash", "-c", script).stdout == "y\n141\n"
    with open("/dev/full", "w") as full:
        assert "No space left" in machine.refusal(
            "run", "sh", "-c", "echo x", stdout=full, status=125
        )


def test_neither_sruns_variables_nor_the_claim_show_in_a_jobs_output(lab):
    env = {"SLURM_LABELIO": "1", "SLURM_STDERRMODE": "none", "SLURM_STDOUTMODE": "none"}
    assert lab().governor("run", "sh", "-c", "ls -A; echo a", env=env).stdout == "a\n"
