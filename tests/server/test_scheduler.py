import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from governor.core.estimates import Estimates
from governor.core.policy.model import Sample
from governor.server.scheduler import Scheduler


@pytest.mark.parametrize("paused", [False, True])
def test_a_reading_changes_no_job_once_the_daemon_has_given_them_up(paused):
    registry = Mock(on_change=[], on_end=[])
    departed = SimpleNamespace(absent=["job"])
    sensors = SimpleNamespace(cpus=2, jobs=departed, sample=lambda *_: Sample(now=1.0))

    async def read():
        scheduler = Scheduler(registry, sensors, Estimates())
        scheduler.paused = paused
        scheduler.load()

    asyncio.run(read())
    assert registry.notice_departure.called is not paused
