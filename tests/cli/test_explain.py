import os
import re
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor.cli import moments
from governor.core.job import Delay, Rival
from governor.report import explanation
from governor.report.view import Ended
from tests.machine import BURN, ROOMY, until
from tests.promises import test_9_runaways as runaways

HOG = 'exec python -c "$0"', "x = b'x' * 2**27\nwhile True: pass"


def has_waited(machine):
    """Wait until some job has waited for long enough to be worth a line, and return its pid."""
    jobs = lambda: machine.jobs().values()  # noqa: E731
    return until(lambda: [j["pid"] for j in jobs() if j["waited"] > 1 and j["delay"]])[0]


def test_it_says_so_when_governor_did_nothing(plain):
    assert "no job has run" in plain.governor("explain").stdout
    plain.start_daemon()
    job = plain.submit("exit 3")
    until(lambda: plain.ask("history"))
    assert "1 job ran.\nNo job waited" in plain.governor("explain").stdout
    assert "It exited with status 3" in plain.governor("explain", job.pid).stdout
    assert "knows of no job" in plain.refusal("explain", "b9")
    assert "is not a time" in plain.refusal("explain", "--since", "soon", status=2)


def test_a_timeout_is_traced_to_the_job_that_had_the_memory_after_the_daemon_has_gone(plain):
    web, api = (plain.directory / "home" / name for name in ("web", "api\x1b"))
    web.mkdir(parents=True)
    api.mkdir()
    plain.start_daemon()
    hog = plain.submit(*HOG, cwd=web)
    until(lambda: plain.jobs()[hog.pid]["peak_memory"] > 2**27)
    test = plain.start("governor", "run", "--memory", "100T", "true", cwd=api)
    has_waited(plain)
    assert "so far" in plain.governor("explain", test.pid).stdout
    plain.kill(test)
    plain.ask("stop")
    [line] = plain.governor("explain", test.pid).stdout.splitlines()
    assert r"true in ~/api\x1b waited" in line
    assert "for memory, because sh in ~/web had grown to 1" in line
    assert line.endswith("run it again.")
    assert plain.json("explain", "--since", "0s")["events"] == []


def test_a_server_that_is_no_job_is_named_if_it_has_the_memory(plain):
    plain.start_daemon()
    (plain.work / "vite").write_text(
        "import socket, time; s = socket.create_server(('127.0.0.1', 0))\n"
        "x = b'x' * 2**28; time.sleep(99)"
    )
    plain.start("governor", "shell", "--", "python", "vite")
    plain.burner()
    test = plain.start("governor", "run", "--memory", "100T", "true")
    said = lambda: plain.governor("explain", test.pid, status=None).stdout  # noqa: E731
    assert until(lambda: re.search(r"because vite in \S+ had grown to 2\d\d MiB", said()))


@pytest.mark.parametrize("is_rebooted", [False, True])
def test_a_job_that_governor_ended_comes_first_with_its_cause(plain, is_rebooted):
    plain.start_daemon()
    plain.governor("run", "--max-memory", "50M", "python", "-c", HOG[1], status=None)
    until(lambda: plain.ask("history"))
    plain.ask("stop")
    if is_rebooted:
        shutil.rmtree(plain.spool)
    opening, _, heading, line, *_ = plain.governor("explain").stdout.splitlines()
    assert opening == "Since yesterday: 1 job ran. 1 job ran out of memory."
    assert heading == "Stopped because of memory:"
    assert "was ended by governor" in line and "50 MiB" in line


def test_a_runaway_is_explained_while_it_is_frozen_and_so_is_a_job_that_it_stops(plain):
    runaways.start(plain, after="never")
    runaways.shell(plain, runaways.LEAK)
    runaways.await_runaway(plain)
    runaways.shell(plain, "./grow small 250 100")
    small = runaways.pid_of(plain, "small")
    until(lambda: plain.state(small) == "frozen" and plain.jobs()[small]["delay"])
    said = plain.governor("explain").stdout.splitlines()
    assert "was frozen for" in said[3] and "It had grown to" in said[3]
    assert "for memory, because grow in" in plain.governor("explain", small).stdout


def test_the_callers_terminal_comes_first_also_from_a_session_of_its_own(plain):
    plain.start_daemon(limit=0)
    ours, other = plain.terminal(), plain.terminal()
    ours.sendline("setsid -w governor run true; setsid -w governor explain")
    other.sendline("governor run false")
    until(lambda: sum(job["waited"] > 1 for job in plain.jobs().values()) == 2)
    plain.ask("set", limit=ROOMY)
    ours.expect(r"(?s)In this terminal:\s+\S+ true in .*Elsewhere:\s+\S+ false in ")


def test_of_another_user_only_the_programs_name_is_shown(plain, users):
    (secret := plain.work / "s3cret").mkdir()
    plain.start_daemon(limit=1)
    theirs = plain.submit(BURN, "s3cret", uid=users[0], cwd=secret)
    plain.ask("thaw", theirs)
    plain.marker("ours", uid=users[1])
    has_waited(plain)
    said = plain.governor("explain", uid=users[1]).stdout
    assert "for a CPU, behind another user's sh" in said
    assert "another user's sh" in plain.refusal("explain", theirs.pid, uid=users[1])
    for command in ("explain", "queue"):
        assert "s3cret" not in plain.governor(command, "--json", uid=users[1]).stdout
    plain.ask("set", limit=ROOMY)
    until(lambda: plain.ask("history"))
    plain.ask("stop")
    assert "another user's sh" in plain.governor("explain", uid=users[1]).stdout
    assert plain.json("explain", uid=users[2])["events"] == []


def test_a_rule_and_a_hold_are_named(plain):
    plain.start_daemon(config='[[rule]]\nprogram = "sh"\nat_once = 1')
    first, second = plain.submit("sleep 99"), plain.marker("x")
    plain.ask("freeze", first)
    has_waited(plain)
    assert "for its turn, behind sh in" in plain.governor("explain", second.pid).stdout
    assert "it was held with" in plain.governor("explain", first.pid).stdout


def test_a_batch_job_is_found_by_its_id(plain):
    plain.start_daemon(limit=0)
    plain.governor("submit", "true")
    plain.governor("submit", "--after", "b1", "true")
    has_waited(plain)
    assert "the limit is 0" in plain.governor("explain", "b1").stdout
    assert "it comes after b1" in plain.governor("explain", "b2").stdout


def test_it_opens_with_what_it_has_counted(plain):
    plain.start_daemon(limit=0, config='[[rule]]\nprogram = "cc"\nat_once = 2')
    cc = shutil.copy("/bin/sh", plain.directory / "cc")
    jobs = [
        plain.start("governor", "run", cc, "-c", "until [ -e go ]; do :; done") for _ in "12345"
    ]
    until(lambda: len(plain.jobs()) == 5)
    plain.ask("set", limit=ROOMY)
    until(lambda: len(plain.in_state("running")) == 2)
    (plain.work / "go").touch()
    plain.finish(*jobs, plain.marker("x"))
    opening = "5 compilers ran, at most 2 at once of the 5 that were asked for. 1 other job ran."
    until(lambda: plain.governor("explain").stdout.startswith(f"Since yesterday: {opening}"))


def ended(number, program="cc", **fields):
    usual = {"uid": os.geteuid(), "user": "u", "folder": "/p", "started": 0, "waited": 2}
    usual |= {"outcome": "finished", "exit_status": 0, "ended": number, "build": 1}
    return Ended(id=number, program=program, argv=[program], **usual | fields)


def test_after_a_night_what_was_ended_comes_first_and_a_build_is_one_line():
    delay = Delay("cpus", "load 2.0, limit 2", [Rival("cc", "/p", 1, 1)])
    jobs = [
        ended(1, "leak", outcome="out of memory", cause="it had grown to 9 GiB"),
        ended(0, "make", cause="It had grown to 8 GiB.", oom_killed=True),
        ended(2, "pytest", outcome="failed", exit_status=1),
        ended(3, outcome="failed", exit_status=1),
        *(ended(number, waited=number, delay=delay) for number in range(4, 10)),
    ]
    assert [event.text for event in explanation.events(jobs, lambda job: False)] == [
        "leak in /p was ended by governor. It had grown to 9 GiB.",
        "make in /p had a process ended by governor. It had grown to 8 GiB. "
        "It exited with status 0.",
        "pytest in /p waited 2.0s. It exited with status 1. "
        "If it timed out, the wait may be why; run it again.",
        "cc (7 jobs) in /p waited up to 9.0s for a CPU, behind its own build (load 2.0, limit 2).",
    ]


def test_like_events_share_a_line():
    cause = "It had grown to {} MiB, and the memory_limit of 1.0 GiB was used up."
    jobs = [ended(n, "xz", build=n, cause=cause.format(100 * n), frozen=n) for n in range(1, 7)]
    jobs += [ended(n, "pytest", build=n) for n in range(7, 10)]
    events = explanation.events(jobs, lambda job: False)
    assert [event.text.partition(" in ")[0] for event in events] == [
        "xz (6 jobs)",
        "pytest (3 jobs)",
    ]


OUTCOMES = ("finished", "failed", "out of memory", "killed while frozen", "gave up while waiting")
JOBS = st.tuples(
    st.sampled_from(OUTCOMES), st.floats(0, 9), st.integers(1, 3), st.sampled_from(("", "big"))
)


@given(st.lists(JOBS))
def test_every_job_is_told_of_once_and_in_order(described):
    jobs = [
        ended(n, outcome=outcome, waited=waited, build=build, cause=cause)
        for n, (outcome, waited, build, cause) in enumerate(described)
    ]
    events = explanation.events(jobs, lambda job: job.build == 1)
    assert sorted(id_ for event in events for id_ in event.ids) == list(range(len(jobs)))
    order = [(not explanation.is_grave(event), not event.here) for event in events]
    assert order == sorted(order)


@pytest.mark.parametrize(
    ("given", "least", "most"),
    [("2h", 7200, 7200), ("0:00", 0, 90000), ("23:59:59", 0, 90000), ("2020-01-31", 1e8, 1e10)],
)
def test_since_is_in_the_past(given, least, most):
    assert least - 9 <= time.time() - moments.read(given, is_past=True) <= most + 9
