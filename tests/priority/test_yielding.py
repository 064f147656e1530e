import math

from governor.priority.yielding import Yielding


def yields_at(other_work, starved_since=math.inf, until=10):
    """The tenths of a second at which jobs on 4 CPUs give way."""
    yielding, tenths = Yielding(cpus=4), set()
    for tenth in range(until * 10):
        yielding.observe(other_work(tenth / 10), starved_since, tenth / 10)
        if yielding.yields:
            tenths.add(tenth)
    return tenths


def test_jobs_give_up_half_of_the_cpus_for_good():
    assert len(yields_at(lambda now: 2)) == 100


def test_jobs_give_up_all_cpus_for_a_moment_again_and_again():
    assert len(yields_at(lambda now: 9 if now % 2 < 1.5 else 0)) == 100


def test_jobs_compete_with_lasting_work_until_it_has_passed():
    tenths = yields_at(lambda now: 4 if now < 5 else 0)
    assert tenths == {*range(16), *range(60, 100)}


def test_a_starved_job_competes_for_as_long_as_the_work_that_starved_it_lasts():
    assert max(yields_at(lambda now: 1, starved_since=0)) < 20


def test_jobs_that_only_crowd_each_other_stay_lowered():
    assert len(yields_at(lambda now: 0, starved_since=0)) == 100
