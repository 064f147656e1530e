import pytest

from governor.core.settings import Settings
from governor.memory.estimates import Estimates
from governor.policy.classic import Classic
from tests.policy.simulator import Build, Simulation, Work

LIMITS = Settings(policy="classic", max_time=200).limits(cpus=2)


class Averaged(Simulation):
    """With a load average that the test dictates."""

    def __init__(self, builds, average):
        super().__init__(100, builds, policy=Classic(LIMITS, Estimates()))
        self.dictated = average

    def observe(self):
        self.average = self.dictated(self.now)
        super().observe()


def starts(*builds):
    return pytest.approx([work.began for build in builds for work in build.works], abs=0.2)


def test_the_defaults_are_the_manuals():
    limits = Settings(policy="classic").limits(cpus=2)
    assert (limits.load, limits.max_time, limits.interval) == (10, 4 * 3600, 60)


def test_below_the_limit_a_whole_burst_runs_and_nothing_is_ever_frozen():
    build = Build([Work(100) for _ in range(30)])
    run = Averaged([build], lambda now: 9 if now < 1 else 30).run()
    assert starts(build) == [0] * 30
    assert not any(work.freezes for work in build.works)
    assert run.policy.next_sample(run.now) is None


def test_jobs_are_released_at_each_check_in_proportion_to_the_headroom():
    build = Build([Work(1) for _ in range(5)])
    Averaged([build], lambda now: 12 if now < 30 else 7 if now < 90 else 9.5).run()
    assert starts(build) == [60, 60, 60, 120, 180]


def test_a_newcomer_joins_a_queue_that_is_not_empty_whatever_the_load():
    first, newcomer = Build([Work(1)]), Build([Work(1)], at=30)
    Averaged([first, newcomer], lambda now: 12 if now < 10 else 0).run()
    assert starts(first, newcomer) == [60, 60]


def test_above_the_limit_the_oldest_job_runs_after_the_longest_wait_one_a_check():
    build = Build([Work(1), Work(1)])
    Averaged([build], lambda now: 50).run()
    assert starts(build) == [240, 300]
