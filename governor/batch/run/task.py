"""What a runner gives a supervisor to do, and how a job is described to the daemon."""

import os
import socket
from contextlib import suppress
from enum import IntFlag, auto
from pathlib import Path

import msgspec

from governor.api import api
from governor.api.runner_messages import Ticket
from governor.batch.store.context import Context
from governor.batch.store.job import BatchJob
from governor.core.errors import Problem
from governor.shim import locate, protocol

HEADER = 8  # bytes, for the length of a task


class Task(msgspec.Struct):
    job: BatchJob
    context: Context | None  # None for that of the supervisor's last task
    spool: bytes
    has_place: bool  # its owner has said how many such jobs may run at once
    place: str | None  # the label of the ticket that was granted; None if it is to wait as a shim


class Answer(IntFlag):
    """One byte, from a supervisor that has done a task."""

    STUCK = auto()  # the job could not start for now, and is queued again
    BRIEF = auto()  # the daemon never saw it, so its place is still ours
    FAILED = auto()
    LEAVING = auto()  # this supervisor takes no more tasks


_decode = msgspec.msgpack.Decoder(Task).decode


def send(connection: socket.socket, task: Task, lock: int) -> None:
    body = msgspec.msgpack.encode(task)
    message = len(body).to_bytes(HEADER) + body
    if rest := message[socket.send_fds(connection, [message], [lock]) :]:
        connection.sendall(rest)


def receive(connection: socket.socket) -> tuple[Task, int] | bool:
    """Return a task and its attempt's lock or, if there are no more, whether the runner said so."""
    try:
        header, locks, *_ = socket.recv_fds(connection, HEADER, 1)
        if not locks:
            return bool(header)
        os.set_inheritable(locks[0], False)
        return _decode(connection.recv(int.from_bytes(header), socket.MSG_WAITALL)), locks[0]
    except (OSError, msgspec.DecodeError):
        return False


def request_for(job: BatchJob, argv: list[bytes], has_place: bool) -> protocol.Request:
    """Describe a job as a shim would. A line of a file is known by its own program."""
    options, ask = job.options, job.options.gpu_ask
    shown = [job.program, argv[-1]] if options.has_lines else argv
    request = protocol.Request(shown, job.label.encode(), has_timeout=False, on_terminal=False)
    request.memory = job.lane.memory or options.memory or 0  # more, after it has run out
    request.centi_cpus = round(100 * (options.cpus or 0))
    request.max_memory, request.has_place = options.max_memory or 0, has_place
    if ask:
        request.gpus, request.gpu_memory = ask.count, ask.memory
        request.visible = None if ask.visible is None else ask.visible.encode()
        request.gpu_group = int(locate.digest(options.name.encode()), 16) if options.name else 0
    return request


def tell_daemon(
    job: BatchJob, pid: int, has_place: bool, place: str, spools: list[Path] | None
) -> bool:
    """Have the daemon govern a job that has been spawned. Returns whether one has heard."""
    with suppress(Problem):
        api.ask(api.Request("adopt", [pid], ticket=ticket_for(job, has_place), place=place), spools)
        return True
    return False


def ticket_for(job: BatchJob, has_place: bool) -> Ticket:
    directory = job.directory.decode(errors="backslashreplace")
    request = request_for(job, job.argv, has_place).encode()
    return Ticket(job.label, job.position, job.options.name or "", directory[-4096:], request)
