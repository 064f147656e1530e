import asyncio

from governor.linux.timer import Timer


def test_a_timer_goes_off_once_at_the_earliest_time_asked_for():
    async def run():
        calls = asyncio.Queue()
        timer = Timer(lambda: calls.put_nowait("off"))
        for seconds in (1000, 0, 2000):
            timer.within(seconds)
        await calls.get()
        assert not timer.is_set and calls.empty()

    asyncio.run(run())
