from guest import until

COMPILE = "/usr/bin/g++ -include string -x c++ -c /dev/null -o watched.o"


def test_a_compiler_called_by_its_full_path_is_caught(guest):
    guest.configure(limit=0, watch=["cc1plus"])
    login = guest.log_in()
    driver = login.start(COMPILE)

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
