"""What an earlier release made or stored keeps working. `stored/` has files that it wrote."""

import json
import signal
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from governor.config import loading
from governor.core.job import State
from governor.jobs.spool import decode_record
from governor.shim import protocol
from tests import installation
from tests.batch.conftest import GATE, Queue
from tests.conftest import need, need_cgroups, need_programs
from tests.machine import ROOMY, Machine, is_frozen, lines, makes_progress, until

FIRST_RELEASE = "b374e36"
FIRST_BATCH_QUEUE = "f119e49"
LAST_RELEASE = "be9da66"
STORED = Path(__file__).parent / "stored" / FIRST_RELEASE
HOG = "x = b'x' * 200 * 2**20\nwhile True: pass"


@contextmanager
def machine_with(commit, freezer, also=()):
    """Yield a machine that has an earlier release installed."""
    if freezer == "cgroup":
        need_cgroups()
    need_programs("git")
    command = ["git", "-C", installation.CHECKOUT, "archive", commit]
    archive = subprocess.run(command, capture_output=True)
    need(archive.returncode == 0, f"needs a clone with commit {commit}")
    with tempfile.TemporaryDirectory(prefix="gov-old-") as directory:
        source, installed = Path(directory, "source"), Path(directory, "prefix")
        source.mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
        installation.install(installed, source, also)
        with closing(Machine(installed, freezer)) as machine:
            yield machine


@pytest.fixture(params=["cgroup", "signal"])
def old(request, prefix):
    """A machine with the first release. It asks for `prefix` for that one's umask."""
    with machine_with(FIRST_RELEASE, request.param, also=["pydantic"]) as machine:
        yield machine


@pytest.fixture(params=["cgroup", "signal"])
def with_first_queue(request, prefix):
    with machine_with(FIRST_BATCH_QUEUE, request.param) as machine:
        yield machine


@pytest.fixture(params=["cgroup", "signal"])
def last(request, prefix):
    with machine_with(LAST_RELEASE, request.param) as machine:
        yield machine


def assert_knows_what_python_needs(machine):
    programs = json.loads((machine.state_directory / "estimates").read_text())["programs"]
    [sizes] = [sizes for (_, name), sizes in programs if name == "python"]
    assert max(sizes) > 200 * 2**20
    assert not (machine.spool / "peaks").exists()


def assert_history_has(machine, entries):
    shown = machine.json("history")["jobs"]
    assert entries and all(a.items() >= b.items() for a, b in zip(shown, entries, strict=True))


def test_a_new_release_takes_over_the_jobs_shims_and_files_of_the_first(old):
    config = (STORED / "config.toml").read_text()
    old.wrap("touch")
    shell_shim = old.governor("shell", "--wrap", "mkdir", "sh", "-c", "command -v mkdir").stdout
    old.start_daemon(config=config)
    hog = old.start("governor", "run", "python", "-c", HOG)
    until(lambda: old.jobs().get(hog.pid, {}).get("peak_memory", 0) > 200 * 2**20)
    old.kill(hog)
    running, held = old.submit("exec sleep 1000"), old.burner()
    old.ask("freeze", held)
    old.ask("thaw", old.burner())
    frozen = old.burner()
    old.ask("set", limit=0)
    until(lambda: old.state(frozen) == "frozen" and is_frozen(frozen.pid))
    queued = [old.marker("first"), old.start("touch", "second")]
    until(lambda: old.state(queued[1]))
    jobs, history = old.jobs(), old.ask("history")

    installation.install_package(old.prefix)
    old.kill_daemon(15)
    old.start_daemon(limit=0)

    def essentials(listed):
        return [(job["pid"], job["state"], job["argv"], job["folder"]) for job in listed.values()]

    assert sorted(essentials(old.jobs())) == sorted(essentials(jobs))
    assert old.in_state("queued") == [job.pid for job in queued]
    assert is_frozen(held.pid) and is_frozen(frozen.pid) and not is_frozen(running.pid)
    assert_history_has(old, history)

    queued.append(old.start(shell_shim.strip(), "third"))
    until(lambda: old.state(queued[2]) == "queued")
    old.ask("set", limit=ROOMY)
    old.ask("thaw", held)
    assert old.finish(*queued) == [0, 0, 0]
    assert lines(old.log) == ["first"] and {"second", "third"} <= {
        p.name for p in old.work.iterdir()
    }
    assert makes_progress(held.pid) and makes_progress(frozen.pid)
    old.ask("stop")
    assert_knows_what_python_needs(old)
    assert old.errors() == ""


def test_a_new_release_takes_over_waiting_running_and_ended_batch_jobs(with_first_queue):
    machine, queue = with_first_queue, Queue(with_first_queue)
    machine.start_daemon()
    queue.submit("echo done", "--name", "early")
    queue.submit("test -e fixed")
    queue.submit("echo skipped >> log", "--after", "b2")
    queue("wait", status=1)
    queue.submit(f"echo before; {GATE}; echo after; exit 3")
    running = queue.pid("b4", "running")
    until(lambda: queue("log", "b4"))
    machine.ask("set", limit=0)
    waiting = queue.submit_lines(*(f"echo {n} >> log" for n in range(6)))
    queue.submit("echo dependent >> log", "--after", waiting[-1])
    queue("ctl", "freeze", waiting[-1])
    queue.pid("b8", "queued")
    plain_job = machine.marker("plain")
    listed, ended = queue.listed(), queue.ended()

    installation.install_package(machine.prefix)
    machine.kill_daemon(15)
    machine.start_daemon(limit=0)

    def essentials(jobs):
        return {id_: (job["state"], job["argv"], job["folder"]) for id_, job in jobs.items()}

    assert essentials(queue.listed()) == essentials(listed)
    for id_, job in ended.items():
        assert queue.ended()[id_].items() >= job.items()
    assert queue.pid("b4", "running") == running and queue("log", "b1") == "done\n"
    machine.ask("set", limit=ROOMY)
    queue.open_gate()
    queue("wait", "b4", status=3)
    assert queue("log", "b4") == "before\nafter\n"
    queue("wait", *waiting[:-1])
    assert machine.finish(plain_job) == [0]
    assert sorted(lines(machine.log)) == [*"01234", "plain"]

    (machine.work / "fixed").touch()
    queue("retry", "b2")
    queue("ctl", "thaw", waiting[-1])
    queue("wait", "b3", "b11", queue.submit("true"))
    assert sorted(lines(machine.log)) == [*"012345", "dependent", "plain", "skipped"]
    assert queue.submit("true") == "b13" and machine.errors() == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_new_release_takes_over_the_waiting_frozen_and_batch_jobs_of_the_last(last, number):
    queue = Queue(last)
    last.wrap("touch")
    last.start_daemon()
    queue.submit(f"echo before; {GATE}; echo after; exit 3")
    running = queue.pid("b1", "running")
    last.ask("thaw", running)  # so that it is not frozen with the others
    held = last.burner()
    last.ask("freeze", held)
    frozen = last.frozen_job()
    queued = [last.marker("first"), last.start("touch", "second")]
    waiting = queue.submit_lines(*(f"echo {n} >> log" for n in range(6)))
    queue.pid(waiting[3], "queued")
    until(lambda: last.state(queued[1]))

    def essentials():
        return {id_: (job["state"], job["argv"]) for id_, job in queue.listed().items()}

    before = essentials()
    installation.install_package(last.prefix)
    last.kill_daemon(number)
    last.start_daemon(limit=0)

    assert essentials() == before and queue.pid("b1", "running") == running
    assert is_frozen(held.pid) and is_frozen(frozen.pid)
    interrupted = last.start("touch", "never")  # the old release's shim, new to this daemon
    until(lambda: last.state(interrupted) == "queued")
    interrupted.send_signal(signal.SIGINT)
    assert last.finish(interrupted) == [-signal.SIGINT]
    last.ask("set", limit=ROOMY)
    last.ask("thaw", held)
    queue.open_gate()
    queue("wait", "b1", status=3)
    queue("wait", *waiting)
    assert queue("log", "b1") == "before\nafter\n" and last.finish(*queued) == [0, 0]
    assert sorted(lines(last.log)) == [*"012345", "first"] and (last.work / "second").exists()
    assert makes_progress(held.pid) and makes_progress(frozen.pid)
    last.kill(held, frozen)
    until(last.is_clean)
    assert last.errors() == ""


@pytest.mark.parametrize("with_first_queue", ["signal"], indirect=True)
def test_a_daemon_of_an_earlier_release_is_named_as_the_problem(with_first_queue):
    machine = with_first_queue
    machine.start_daemon()
    installation.install_package(machine.prefix)
    assert "earlier release; restart it" in machine.refusal("status")
    assert machine.governor("shell", "--", "governor", "run", "echo", "ran").stdout == "ran\n"


def test_the_first_history_and_peaks_open(plain):
    plain.spool.mkdir()
    for name in ("history", "peaks"):
        (plain.spool / name).write_bytes((STORED / name).read_bytes())
    stored = [json.loads(line) for line in (STORED / "history").read_text().splitlines()]
    assert_history_has(plain, stored)
    plain.start_daemon()
    assert_history_has(plain, stored)
    assert "killed while queued" in plain.governor("history").stdout
    plain.ask("stop")
    assert_knows_what_python_needs(plain)


def test_the_first_config_opens():
    settings = loading.load(STORED / "config.toml", True, {})
    assert (settings.max_time, settings.nice, settings.slurm.partition) == (7200, 12, "short")
    terms = settings.terms("ld", 0, [0])
    assert (terms.memory, terms.at_once, terms.weight) == (8 * 2**30, 1, 0.5)


def test_the_first_job_records_open():
    jobs = [decode_record(path.read_bytes())[0] for path in (STORED / "jobs").iterdir()]
    assert {job.state for job in jobs} == set(State) - {State.REMOTE}
    assert {job.directory for job in jobs} == {"/src"}


def test_the_first_shims_request_is_read_and_it_can_read_the_answer():
    request = protocol.Request.decode(b"1\0ty\0" + b"412\0\0/usr/bin/cc\0a.c")
    assert (request.argv, request.shell) == ([b"/usr/bin/cc", b"a.c"], b"412")
    assert request.has_timeout and request.on_terminal
    assert protocol.encode_answer(protocol.RUN, b"10") == b"run\x0010\0c"
