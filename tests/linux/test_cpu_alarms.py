import signal
from subprocess import PIPE, Popen

from governor.linux import cpu_alarms
from tests.machine import BURN, until


def test_only_a_process_that_works_or_ends_rings(request):
    before = signal.signal(cpu_alarms.SIGNAL, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(cpu_alarms.SIGNAL, before))
    alarms, command = cpu_alarms.CpuAlarms(), ["sh", "-c", f"read line; {BURN}"]
    sleeps, works, ends = all_three = [Popen(command, stdin=PIPE) for _ in range(3)]
    for process in all_three:
        request.addfinalizer(process.communicate)
        request.addfinalizer(process.kill)
        assert alarms.set(process.pid)
    assert list(alarms.take_rung()) == []
    works.stdin.write(b"\n")
    works.stdin.flush()
    assert until(lambda: list(alarms.take_rung())) == [works.pid]
    ends.kill()
    ends.wait()
    assert list(alarms.take_rung()) == [ends.pid]
    assert list(alarms.timers) == [sleeps.pid]
