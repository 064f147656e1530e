"""`--max-memory` and the rule `max_memory`, on their way from the user to the job."""

import pytest

from governor.jobs.spool import decode_record

RULE = '[[rule]]\nprogram = "sleep"\nmax_memory = "2G"'


def limit_of(machine, pid):
    [record] = machine.spool.glob(f"jobs/{pid}-*")
    return decode_record(record.read_bytes())[0].max_memory


def test_a_job_has_the_lower_of_its_own_limit_and_its_rules(queue):
    machine = queue.machine
    machine.start_daemon(config=RULE)
    wanted = {
        "tail -f /dev/null": None,
        "--max-memory 3G tail -f /dev/null": 3 << 30,
        "sleep 999": 2 << 30,
        "--max-memory 3G sleep 999": 2 << 30,
    }
    for words, limit in wanted.items():
        assert (
            limit_of(machine, queue.pid(queue("submit", *words.split()).strip(), "running"))
            == limit
        )
    queue("rm", "b1", "b2")
    queue("retry", "b2", "--max-memory", "1G")
    assert limit_of(machine, queue.pid("b2", "running")) == 1 << 30
    queue("rm", "b2")
    assert "more than --max-memory" in queue.refusal("retry", "b2", "--memory", "2G", status=2)


@pytest.mark.parametrize(("command", "status"), [("run", 125), ("submit", 2)])
def test_a_need_above_the_limit_is_refused(plain, command, status):
    words = command, "--memory", "2G", "--max-memory", "1G", "true"
    assert "more than --max-memory" in plain.refusal(*words, status=status)


def test_run_says_when_nothing_enforces_the_limit(plain):
    def warning(program, **options):
        return plain.governor("run", "--max-memory", "1G", program, **options).stderr

    [line] = warning("true").splitlines()
    assert "--max-memory is not enforced" in line
    plain.start_daemon(config='[[rule]]\nprogram = "id"\nexempt = true')
    assert warning("true") == ""
    assert warning("id") == warning("true", env={"LOAD": "off"}) == f"{line}\n"
