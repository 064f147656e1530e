"""What a runner gives a supervisor to do, and how a job is described to the daemon."""

import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.api.runner_messages import Ticket
from governor.batch.store.context import Context
from governor.batch.store.job import BatchJob
from governor.core.errors import Problem
from governor.shim import locate, protocol

HEADER = 8  # bytes, for the length of a message


class Task(msgspec.Struct):
    """The first job that nobody has started is to run, and the next ones while all are brief."""

    jobs: list[BatchJob]  # of one submission
    context: Context | None  # None for that of the supervisor's last task
    spool: bytes
    has_place: bool  # their owner has said how many such jobs may run at once
    place: str | None  # the label of the ticket that was granted; None if it is to wait as a shim
    hides_gpus: bool = False


class Answer(msgspec.Struct):
    """From a supervisor that has done a task. It counts the jobs that the daemon never saw."""

    finished: int = 0
    failed: int = 0
    cpu: float = 0.0
    waited: float = 0.0  # this is for all the jobs
    # A job may have been unable to start, and the next should not try at once.
    is_stuck: bool = False
    is_leaving: bool = False


def send(connection: socket.socket, message: Task | Answer | None) -> None:
    """None tells a supervisor that there are no more tasks."""
    body = msgspec.msgpack.encode(message)
    connection.sendall(len(body).to_bytes(HEADER) + body)


def _receive(connection: socket.socket) -> bytes:
    with suppress(OSError):
        size = int.from_bytes(connection.recv(HEADER, socket.MSG_WAITALL))
        if size and len(body := connection.recv(size, socket.MSG_WAITALL)) == size:
            return body
    raise EOFError


def receive_task(connection: socket.socket) -> Task | None:
    """Raises EOFError if the runner has died."""
    return _decode_task(_receive(connection))


def receive_answer(connection: socket.socket) -> Answer:
    with suppress(EOFError):
        return msgspec.msgpack.decode(_receive(connection), type=Answer)
    return Answer(is_stuck=True, is_leaving=True)


_decode_task: Callable[[bytes], Task | None] = msgspec.msgpack.Decoder(Task | None).decode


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
