"""How users' own daemons tell each other which GPUs they have given out.

The driver shows a job only once it allocates, which may take minutes. So a daemon binds an abstract
socket for each GPU that its jobs have, with the bytes that they have yet to use in its name. Every
user can list those names, nothing connects to them, and they go when their daemon does.
"""

import os
import re
import socket
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

MARK = re.compile(rb" @governor-gpu/([0-9a-f]+)/([\w-]+)/([0-9]{1,19})$", re.MULTILINE)


class Marks:
    def __init__(self) -> None:
        self._name = os.urandom(8).hex()
        self._bound: dict[str, socket.socket] = {}

    def publish(self, promised: Mapping[str, int]) -> None:
        """Replace our marks. The new ones are there before the old ones go."""
        names = {f"\0governor-gpu/{self._name}/{uuid}/{size}" for uuid, size in promised.items()}
        for name in names - self._bound.keys():
            self._bound[name] = socket.socket(socket.AF_UNIX)
            with suppress(OSError):  # someone has bound that name for us
                self._bound[name].bind(name)
        for name in self._bound.keys() - names:
            self._bound.pop(name).close()

    def of_others(self) -> dict[str, int]:
        """Return the bytes that other daemons have promised, by UUID.

        Root's daemon serves every user, and lets none of them keep a GPU by just saying so.
        """
        promised: Counter[str] = Counter()
        with suppress(OSError):
            listing = Path("/proc/net/unix").read_bytes() if os.geteuid() else b""
            for name, uuid, size in MARK.findall(listing):
                if name.decode() != self._name:
                    promised[uuid.decode()] += int(size)
        return dict(promised)
