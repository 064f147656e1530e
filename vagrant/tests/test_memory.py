from guest import PROGRAMS, WAIT_S

BUILD = f"make -f {PROGRAMS}/hungry.mk -j5"


def test_a_build_that_the_oom_killer_ends_finishes_when_governed(guest):
    guest.configure(limit=8)  # room for all five, so that only memory holds any back
    login = guest.log_in()
    kills = guest.count("/proc/vmstat", "oom_kill")

    status, output = login.attempt(BUILD, 3 * WAIT_S)
    assert status != 0
    assert "Killed" in output
    assert guest.count("/proc/vmstat", "oom_kill") > kills

    login.run(f"governor-run python3 {PROGRAMS}/work.py 0 0")  # a past that misleads
    kills = guest.count("/proc/vmstat", "oom_kill")
    login.run(f"{BUILD} PREFIX=governor-run", 3 * WAIT_S)
    assert guest.count("/proc/vmstat", "oom_kill") == kills
    assert guest.service("NRestarts") == "0"
