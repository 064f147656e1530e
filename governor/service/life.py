"""The stages of a daemon's life, for the parts that wait for one or ask for the end."""

import asyncio


class Life:
    def __init__(self, is_for_shells: bool) -> None:
        self.is_for_shells = is_for_shells
        self.ready = asyncio.Event()
        # Its result says whether to let the jobs go.
        self.ending: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()

    @property
    def is_ending(self) -> bool:
        return self.ending.done()

    def end(self, let_go: bool) -> None:
        if not self.is_ending:
            self.ending.set_result(let_go)
