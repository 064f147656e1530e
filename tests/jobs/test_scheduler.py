import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from governor.core.job import Event
from governor.jobs.scheduler import Scheduler
from governor.memory.estimates import Estimates
from governor.policy.model import Action, Sample


@pytest.mark.parametrize("paused", [False, True])
def test_a_reading_changes_no_job_once_the_daemon_has_given_them_up(paused):
    registry = Mock()
    departed = Mock(absent=["job"])
    sensors = SimpleNamespace(cpus=2, jobs=departed, sample=lambda *_: Sample(now=1.0))

    async def read():
        scheduler = Scheduler(
            registry, sensors, Estimates(), Mock(**{"runaways.next_sample": lambda: None})
        )
        registry.is_open = not paused
        scheduler.load()

    asyncio.run(read())
    assert registry.notice_departure.called is not paused


def carry_out(event, is_stopped=False):
    """Return the names of the registry's methods that an action calls to change a job."""
    registry = Mock(is_stopped_by_user=lambda job: is_stopped)

    async def decide():
        scheduler = Scheduler(
            registry,
            Mock(cpus=2, pools={}),
            Estimates(),
            Mock(**{"runaways.next_sample": lambda: None}),
        )
        scheduler.policy.decide = lambda now: iter(
            [Action(Mock(is_ticket=False), event, "a reason")]
        )
        scheduler.decide()

    asyncio.run(decide())
    return [name for name, _, _ in registry.method_calls]


def test_a_job_is_started_or_frozen_as_the_policy_asks_unless_its_user_has_stopped_it():
    assert carry_out(Event.ADMIT) == ["admit"]
    assert carry_out(Event.PREEMPT) == ["preempt"]
    assert carry_out(Event.ADMIT, is_stopped=True) == ["set_suspended"]
