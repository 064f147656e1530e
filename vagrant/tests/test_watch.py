from guest import PROGRAMS, until

COMPILE = "/usr/bin/g++ -include string -x c++ -c /dev/null -o watched.o"


def test_a_compiler_called_by_its_full_path_is_caught(guest):
    guest.configure(limit=0, watch=["cc1plus"])
    login = guest.log_in()
    driver = login.start(f"LOAD=off {COMPILE}")  # or the login would catch g++ itself

    (job,) = until(guest.queue, "the compiler to become a job")
    assert job["argv"][0].endswith("/cc1plus")
    assert job["user"] == login.user
    assert job["cgroup"].startswith(f"{login.slice}/")
    until(lambda: guest.is_frozen(job["pid"]), "the compiler to be frozen")

    guest.run("systemctl restart governor")
    assert guest.states() == [(job["pid"], job["state"])]
    assert guest.is_frozen(job["pid"])

    guest.run("governor ctl set -L 2")
    login.run(f"wait {driver} && test -s watched.o")
    until(lambda: not guest.job_cgroups(), "its cgroup to go")


def test_a_logins_compilers_and_heavy_processes_are_jobs_with_no_shim(guest):
    guest.configure(limit=0)
    login = guest.log_in()
    spinner = login.start(f"sh {PROGRAMS}/spin")
    until(lambda: guest.states() == [(spinner, "running")], "the loop to become a job")
    driver = login.start(COMPILE)
    until(lambda: guest.is_frozen(driver), "the compiler to be frozen")
    assert [job["program"] for job in guest.queue()] == ["spin", "g++"]
