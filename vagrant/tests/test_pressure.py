"""The kernel reports stalls for the whole machine, even those of one user at their own limit."""

from guest import PROGRAMS, USERS, until

OVER_ITS_LIMIT = f"python3 {PROGRAMS}/work.py 400 0"
SLOW_READ = "governor-run dd if=/usr/bin/python3 of=/dev/null bs=4k iflag=direct"


def assert_runs_two_jobs_at_once(login) -> None:
    pids = [login.start(f"governor-run sh {PROGRAMS}/spin") for _ in range(2)]
    running = {(pid, "running") for pid in pids}
    until(lambda: running <= set(login.guest.states()), "both jobs to run")


def test_one_users_memory_stalls_do_not_hold_back_another(guest):
    guest.configure(limit=8)
    confined, other = map(guest.log_in, USERS)
    confined.confine("MemoryHigh=100M")
    confined.start(f"LOAD=off {OVER_ITS_LIMIT}")
    confined.start(f"governor-run {OVER_ITS_LIMIT}")
    until(lambda: guest.status()["memory_pressure"] > 0.3, "memory pressure")

    assert_runs_two_jobs_at_once(other)
    assert guest.status()["memory_pressure"] > 0.1


def test_a_slow_disk_holds_back_only_the_program_that_waits_for_it(guest):
    guest.configure(limit=8)
    login = guest.log_in()
    login.run(f"{SLOW_READ} count=1")  # from now on the programs themselves are cached
    login.confine("IOReadBandwidthMax='/ 4K'")
    # A CPU counts as stalled only while nothing runs on it, so all else keeps to the other one.
    guest.run(f"taskset --all-tasks --pid --cpu-list 0 {guest.service('MainPID')}")
    login.run("taskset --pid --cpu-list 0 $$")
    login.start(f"taskset --cpu-list 1 {SLOW_READ}")
    until(lambda: login.governor("ctl status")["io_pressure"] > 0.3, "I/O pressure")

    login.run("governor-run true")

    def another_read_waits() -> bool:  # our own work makes the pressure dip, which lets one in
        login.start(SLOW_READ)
        return any("I/O pressure" in job["reason"] for job in login.governor("queue"))

    assert until(another_read_waits, "a read to wait")
