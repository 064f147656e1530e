"""What a batch runner and the daemon say to each other: lines of JSON on a lasting connection.

The runner describes its next jobs as tickets, and reports which of them still wait. The daemon
grants a ticket a place, in which the runner starts that job and, for a moment, brief ones like it.
"""

from typing import Annotated

from msgspec import Meta, Struct

MOST_TICKETS = 512  # of one runner

Label = Annotated[str, Meta(pattern=r"^b[0-9]{1,18}\.[0-9a-f]{1,12}\Z")]  # a job and its attempt
Labels = Annotated[list[Label], Meta(max_length=4 * MOST_TICKETS)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=0, le=10**9)]


class Ticket(Struct, tag=True, omit_defaults=True):
    label: Label
    position: int  # in its store's order
    name: Annotated[str, Meta(max_length=1000)]
    directory: Annotated[str, Meta(max_length=2**14)]
    request: bytes  # as a shim would send it
    needs_process: bool = False  # it cannot be started in a place, and is to wait as a shim does
    is_held: bool = False  # by an admin, under an earlier daemon


class Used(Struct, array_like=True):
    """What the daemon cannot know of some jobs that have ended."""

    program: Annotated[str, Meta(max_length=255)]
    brief: Count  # how many were too brief for it to see
    cpu: Seconds  # of those
    waited: Seconds  # of all, since they were submitted


class Report(Struct, tag=True, omit_defaults=True):
    """A runner's whole state. The daemon forgets each ticket that it does not name."""

    waiting: Labels = []
    last: Labels = []  # jobs like these wait behind them, and have yet to be described
    places: Labels = []  # the granted tickets whose places are in use
    queued: Count = 0  # the jobs of its store that no runner has taken up
    undescribed: Count = 0  # those that this runner has taken up, and has no ticket for
    is_held: bool = False  # a new daemon learns of an admin's hold on the backlog from this
    # These count since the last report.
    removed: Count | None = None  # as it was told to
    finished: Count = 0  # jobs that were too brief for the daemon to see
    failed: Count = 0
    used: Annotated[list[Used], Meta(max_length=4 * MOST_TICKETS)] = []


class Orders(Struct, omit_defaults=True):
    """The daemon sends these in answer to each report, and whenever it has something to say."""

    start: list[str] = []  # each has a place now
    call: list[str] = []  # each is to come as a process
    remove: list[str] = []
    held: list[str] = []  # all of the runner's tickets that an admin holds
    is_held: bool = False
    hides_gpus: bool = False  # from the jobs that have asked for none
    remove_before: float | None = None  # an admin has removed the jobs submitted until then
    stopped: bool | None = None  # in its last message: whether it was by `ctl stop`
