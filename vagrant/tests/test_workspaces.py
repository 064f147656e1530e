"""In the job tree the kernel keeps a workspace to its budget of CPUs, and to its weight."""

import json
import re
from pathlib import Path

import pytest
from guest import BASH, COMPILE, PROGRAMS, WAIT_S, until

EIGHT_THREADS = f"python3 {PROGRAMS}/threads.py 8"
WINDOW_S = 15
AGENT = Path(__file__).parents[2] / "benchmarks/programs/agent.py"


def cpus_used(guest, *groups: list[int]) -> list[float]:
    """Return the CPUs that each group of processes uses over a while."""
    files = " ".join(f"/proc/{pid}/stat" for group in groups for pid in group)
    read = f"awk '{{print $14 + $15}}' {files}; cut -d' ' -f1 /proc/uptime"
    numbers = [float(word) for word in guest.run(f"{read}; sleep {WINDOW_S}; {read}").split()]
    half = len(numbers) // 2
    *ticks, seconds = (b - a for a, b in zip(numbers[:half], numbers[half:], strict=True))
    each = iter(ticks)
    return [sum(next(each) for _ in group) / 100 / seconds for group in groups]


def enter_shell(login, options: str) -> None:
    login.type(f"governor shell -L 16 {options} -- {BASH}")
    assert login.run("echo $GOVERNOR_SPOOL")


@pytest.mark.parametrize("place", ["desktop terminal", "ssh login"])
def test_a_job_of_eight_threads_keeps_to_one_cpu(guest, daemon, place):
    login = guest.log_in()
    if place == "desktop terminal":
        login.enter_app_scope("terminal")
    enter_shell(login, "--max-cpus 1")
    job = login.start(EIGHT_THREADS)
    until(lambda: guest.is_in_a_tree(job), "it to become a job")
    assert cpus_used(guest, [job]) == [pytest.approx(0.9, abs=0.15)]

    login.run("governor ctl set --workspace . --max-cpus 0.5; systemctl --user daemon-reload")
    assert cpus_used(guest, [job]) == [pytest.approx(0.5, abs=0.07)]
    login.run("governor ctl set --workspace . --max-cpus none")
    assert cpus_used(guest, [job])[0] > 1.2


@pytest.mark.usefixtures("no_root_daemon")
def test_heavy_work_in_a_favoured_workspace_gets_its_weight(guest):
    logins, jobs = [guest.log_in() for _ in range(2)], []
    for number, login in enumerate(logins):
        login.enter_app_scope(f"terminal{number}")
        enter_shell(login, f"--name n{number}")
        # The kernel shares each CPU by weight, but may put both favoured threads on one.
        jobs.append([login.start(f"taskset -c {cpu} sh {PROGRAMS}/spin") for cpu in range(2)])
    until(lambda: all(guest.is_in_a_tree(pid) for each in jobs for pid in each), "four jobs")
    logins[1].run("governor ctl set --workspace n0 --weight 4")
    favoured, other = cpus_used(guest, *jobs)
    assert favoured / (favoured + other) == pytest.approx(0.8, abs=0.08)


@pytest.mark.usefixtures("no_root_daemon")
def test_three_agents_are_seen_capped_and_cleaned_up_after(guest):
    guest.write(f"{PROGRAMS}/agent.py", AGENT.read_bytes())
    owner, logins = guest.log_in(), {}
    owner.run("governor install --user", seconds=3 * WAIT_S)
    for name in ("engine", "web", "api"):
        login = logins[name] = guest.log_in()
        login.enter_app_scope(name)
        login.run(f"mkdir {name}; cd {name}")
        login.type(f"python3 {PROGRAMS}/agent.py")
        until(lambda login=login: "agent is ready" in login.screen(), "the agent")

    def call(name: str, command: str) -> dict:
        results = lambda: re.findall(r'\{"status".*\}\n', logins[name].screen())  # noqa: E731
        before = len(results())
        logins[name].type(command)
        return json.loads(until(lambda: results()[before:], f"`{command}`", 3 * WAIT_S)[0])

    owner.run("governor ctl set --workspace api --max-memory 200M")
    call("web", "python3 -m http.server --bind 127.0.0.1 8123 &")
    assert call("engine", COMPILE)["status"] == 0
    leak = call("api", f"python3 {PROGRAMS}/work.py 600 60")
    assert leak["status"] and "was ended by governor" in leak["told"]
    assert "budget of 200 MiB" in leak["told"]
    logins["web"].type("exit")
    until(lambda: re.search(r"8123 +leftover of agent.py", owner.run("governor ps | cat")), "it")
    print(owner.run("governor ps | cat; governor explain"))
    assert "ended 1 command" in owner.run("governor rm --leftovers --yes")
    assert call("api", "true")["status"] == 0
    owner.run("governor uninstall --user")


def test_what_a_closed_login_has_left_is_cleaned_up_from_another(guest):
    gone, other = guest.log_in(), guest.log_in()
    server = gone.start(f"nohup python3 {PROGRAMS}/editor.py 1 >/dev/null 2>&1")
    gone.run("until rm ready 2>/dev/null; do sleep 0.5; done; eval $(ssh-agent)")
    keys = int(gone.run("echo $SSH_AGENT_PID"))
    gone.log_out()

    def leftovers() -> list[int]:
        return [c["id"] for w in other.governor("ps") for c in w["commands"] if c["leftover"]]

    assert until(leftovers, "a leftover") == [server]
    other.run("governor rm --leftovers --yes")
    assert not guest.is_alive(server) and guest.is_alive(keys)
