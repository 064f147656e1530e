from pathlib import Path

from governor.core.job import Aim, Job
from governor.linux import proc
from governor.memory import oom_score


def score(process):
    return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())


def aim_at(child, uid):
    process = proc.find(child.pid)
    order = {"build": 1, "seniority": (1, 1), "since": 0.0}
    job = Job(pid=process.pid, start=process.start, uid=uid, argv=["sleep"], **order)
    job.aim = Aim(proc.ticks_now(), oom_score.to_raise(job, [process]))
    oom_score.raise_for(job.aim.scores)
    return job


def test_giving_back_one_aim_leaves_other_jobs_and_other_users_processes_alone(plain, users):
    first = plain.start("sleep", 999)
    before, jobs = score(first), [aim_at(first, 0)]
    second, stranger = plain.start("sleep", 999), plain.start("sleep", 999, uid=users[0])
    jobs.append(aim_at(second, 0))
    aim_at(stranger, users[0])
    oom_score.give_back(jobs[0], jobs)
    assert score(first) == before < score(second) == score(stranger)
