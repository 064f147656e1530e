"""In the job tree the kernel keeps a workspace to its budget of CPUs, and to its weight."""

import pytest
from guest import BASH, PROGRAMS, until

EIGHT_THREADS = "xz -T8 --block-size=64KiB -0 </dev/urandom >/dev/null"
WINDOW_S = 15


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
        jobs.append([login.start(f"sh {PROGRAMS}/spin") for _ in range(2)])
    until(lambda: all(guest.is_in_a_tree(pid) for each in jobs for pid in each), "four jobs")
    logins[1].run("governor ctl set --workspace n0 --weight 4")
    favoured, other = cpus_used(guest, *jobs)
    assert favoured / (favoured + other) == pytest.approx(0.8, abs=0.08)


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
