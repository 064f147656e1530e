"""How a user's requests are paced."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from governor.api.api import Reply
from governor.api.control import Control
from governor.core.errors import Problem
from tests.machine import USERS


def rest_after(work):
    """Return the seconds that a user must wait after a request that does this."""

    async def handle(request, peer, viewer):
        await work()
        return Reply()

    async def ask():
        control = Control(handle, lambda: None)
        await control._carry_out(SimpleNamespace(uid=USERS[0], received=b'{"operation": "status"}'))
        return control.rested_at[USERS[0]] - time.monotonic()

    return asyncio.run(ask())


def test_a_user_pays_for_the_daemons_work_and_not_for_its_waits():
    async def compute():
        await asyncio.sleep(0)
        until = time.thread_time() + 0.3
        while time.thread_time() < until:
            pass

    assert rest_after(lambda: asyncio.to_thread(time.sleep, 0.3)) < 0.3 < rest_after(compute)


def test_a_problem_in_a_thread_reaches_its_user():
    def fail():
        raise Problem("it has failed")

    with pytest.raises(Problem, match="it has failed"):
        rest_after(lambda: asyncio.to_thread(fail))
