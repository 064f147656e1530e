"""The spool directory: its lock, sockets, job records and error log."""

import logging
import os
import re
import socket
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from cachetools.func import ttl_cache

from governor.core import text
from governor.core.errors import Problem
from governor.core.job import Job, Origin
from governor.linux import proc
from governor.linux.open_file_locks import flock
from governor.linux.polling import until
from governor.priority.cpu_groups import Group
from governor.shim import locate

RECORD_VERSION = 2
COMPLAIN_EVERY_S = 600.0
LOG_SIZE = 512 * 1024  # bytes, for `errors` and again for `errors.1`
BACKLOG = 256  # the kernel queues further callers in order; a longer one only helps a flood

log = logging.getLogger("governor")
T = TypeVar("T")


@ttl_cache(ttl=COMPLAIN_EVERY_S)
def complain(message: str) -> None:
    """Log an error that could come with every job, but only now and then."""
    log.error("%s", message)


class Record(msgspec.Struct):
    version: int
    boot: str
    job: msgspec.Raw


class BadRecord(Exception):
    pass


def encode_record(job: Job, boot: str) -> bytes:
    return msgspec.json.encode(Record(RECORD_VERSION, boot, msgspec.Raw(msgspec.json.encode(job))))


class DroppedFields(msgspec.Struct):
    """What only a record of version 1 has."""

    heavy: bool = False
    place: int | None = None


def _from_version_1(job: Job, old: DroppedFields) -> Job:
    changes: dict[str, Any] = {"slot": msgspec.structs.replace(job.slot, position=old.place)}
    if re.fullmatch(r"b[0-9]+\.[0-9a-f]+", job.shell):
        changes |= {"origin": Origin.BATCH, "batch": job.shell, "shell": ""}
    elif old.heavy:
        changes["origin"] = Origin.HEAVY
    elif job.first_image is None and job.launched:
        changes["origin"] = Origin.CAUGHT
    return msgspec.structs.replace(job, **changes)


def decode_record(content: bytes) -> tuple[Job, str]:
    try:
        record = msgspec.json.decode(content, type=Record)
        if record.version > RECORD_VERSION:
            raise BadRecord(f"its version, {record.version}, is newer than this release reads")
        job = msgspec.json.decode(record.job, type=Job)
        if record.version == 1:
            job = _from_version_1(job, msgspec.json.decode(record.job, type=DroppedFields))
        return job, record.boot
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadRecord(f"it is damaged ({error})") from None


def _readable_by(uid: int | None) -> bytes:
    """Return an ACL as in linux/posix_acl_xattr.h. A user who owned the file could fill it."""
    owner, user, group, mask, other, nobody = 0x01, 0x02, 0x04, 0x10, 0x20, 2**32 - 1
    rights = {owner: 0o6, user: 0o4, group: 0, mask: 0o4, other: 0}
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", tag, bits, uid if tag == user else nobody)
        for tag, bits in rights.items()
    )


def replace(path: Path | str, content: bytes, mode: int = 0o600, reader: int | None = None) -> None:
    """Write a file so that a reader, or a crash, sees all of the old content or all of the new.

    The user `reader` may read it too.
    """
    directory, name = os.path.split(path)
    draft = f"{directory}/.{name}.{os.getpid()}.new"
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode)
        try:
            os.fchmod(descriptor, mode)
            if reader not in (None, os.geteuid()):
                os.setxattr(descriptor, "system.posix_acl_access", _readable_by(reader))
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def read_json(path: Path, kind: type[T], default: T) -> T:
    """Read a file that can be done without."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return default


def save_state(path: Path, value: object) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    replace(path, msgspec.json.encode(value))


class OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return text.printable(super().formatMessage(record))


class PrivateLog(RotatingFileHandler):
    def _open(self):  # type: ignore[no-untyped-def]
        return open(self.baseFilename, "a", opener=lambda p, flags: os.open(p, flags, 0o600))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. A full spool is reported elsewhere, and stderr has this line."""


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.jobs = self.path / "jobs"
        self.boot = proc.THIS_BOOT
        self._lock: int | None = None

    def check(self) -> None:
        try:
            locate.check_spool(bytes(self.path))
        except locate.UnusableSpool as problem:
            raise Problem(str(problem)) from None
        if self.path.stat().st_uid != os.geteuid():
            raise Problem(
                f"the spool {self.path} belongs to root; use sudo, or a spool of your own"
            )
        # Whoever can write to a directory above can swap the spool for one of their own.
        for parent in self.path.parents:
            status = parent.stat()
            is_open = status.st_mode & 0o002 and not status.st_mode & 0o1000
            if is_open or (os.geteuid() == 0 and status.st_uid != 0):
                raise Problem(
                    f"others can write to {parent}, above the spool; choose another spool"
                )

    def create(self) -> None:
        try:
            with suppress(FileExistsError):
                if len(bytes(self.path)) <= locate.MAX_SPOOL_PATH:
                    self.path.mkdir(0o700, parents=True)
                    if os.geteuid() == 0:  # root's daemon serves everyone
                        self.path.chmod(0o755)
            self.check()
            self.jobs.mkdir(0o700, exist_ok=True)
            if self.jobs.lstat().st_uid != os.geteuid() or self.jobs.is_symlink():
                raise Problem(f"{self.jobs} is not a directory of ours; remove it")
            self.jobs.chmod(0o700)
        except OSError as error:
            raise self.unusable(error) from None

    def unusable(self, error: OSError) -> Problem:
        return Problem(
            f"cannot write to the spool {self.path}: {error.strerror}; "
            "choose another with --spool or GOVERNOR_SPOOL"
        )

    def start_log(self) -> None:
        handlers: tuple[logging.Handler, ...] = (
            logging.StreamHandler(sys.stderr),
            PrivateLog(self.path / "errors", maxBytes=LOG_SIZE, backupCount=1, delay=True),
        )
        for handler, prefix in zip(handlers, ("governor:", "%(asctime)s"), strict=True):
            handler.setFormatter(OneLine(f"{prefix} %(message)s"))
        logging.basicConfig(handlers=handlers, force=True)
        log.setLevel(logging.INFO)
        with suppress(OSError):
            (self.path / "errors").touch(0o600)

    # The lock, not the pid in it, says whether a daemon lives.

    def lock(self, patience: float = 0.0) -> bool:
        # Private, since whoever can open a lock can hold it.
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if not until(lambda: flock(descriptor), patience):
            os.close(descriptor)
            return False
        self.unlock()
        self._lock = descriptor
        os.ftruncate(descriptor, 0)
        return True

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def sign_lock(self) -> None:
        """Say that this daemon is in charge, so that the last one's guardian may go."""
        assert self._lock is not None
        os.pwrite(self._lock, b"%d\n" % os.getpid(), 0)

    def signer(self) -> int | None:
        """Return the pid of the daemon that holds the lock."""
        with suppress(OSError, ValueError), open(self.path / "lock", "rb") as file:
            return None if flock(file.fileno(), is_shared=True) else int(file.read())
        return None

    def is_intact(self) -> bool:
        try:
            ours = (
                self._lock is not None
                and os.stat(self.path / "lock").st_ino == os.fstat(self._lock).st_ino
            )
        except OSError:
            return False
        return ours and all(p.exists() for p in (self.jobs, *self._sockets()))

    def _sockets(self) -> list[Path]:
        return [
            self.path / name.decode() for name in (locate.MESSAGE_SOCKET, locate.CONTROL_SOCKET)
        ]

    def listen(self) -> tuple[socket.socket, socket.socket]:
        """Make the sockets for shims and for control."""
        listeners = []
        for path, kind in zip(
            self._sockets(), (socket.SOCK_SEQPACKET, socket.SOCK_STREAM), strict=True
        ):
            path.unlink(missing_ok=True)
            listener = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
            listener.bind(bytes(path))
            path.chmod(0o666 if os.geteuid() == 0 else 0o600)
            listener.listen(BACKLOG)
            listeners.append(listener)
        return listeners[0], listeners[1]

    def open_guardian_fifo(self) -> int:
        path = self.path / locate.GUARDIAN_FIFO.decode()
        with suppress(FileExistsError):
            os.mkfifo(path)
        path.chmod(0o622 if os.geteuid() == 0 else 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)  # as a writer too, it never sees an end

    def mark(self, name: bytes, words: list[str] | None) -> None:
        """Write a file that shims look for or, given None, remove it. `locate` has the names."""
        if words is None:
            (self.path / name.decode()).unlink(missing_ok=True)
        else:
            replace(self.path / name.decode(), os.fsencode("\0".join(words)))

    def remove_sockets(self) -> None:
        for path in self._sockets():
            with suppress(OSError):
                path.unlink()

    def save_lowered(self, groups: Collection[Group]) -> None:
        replace(self.path / "lowered", msgspec.json.encode((self.boot, list(groups))))

    def lowered(self) -> list[Group]:
        """Return the groups whose CPU priority a daemon has lowered, and not yet restored."""
        boot, groups = read_json(self.path / "lowered", tuple[str, list[Group]], ("", []))
        return groups if boot == self.boot else []

    # A record's name is enough to find its process, should the content be lost.

    def save(self, job: Job) -> None:
        replace(f"{self.jobs}/{job.pid}-{job.start}", encode_record(job, self.boot))

    def delete(self, pid: int, start: int) -> None:
        with suppress(OSError):  # a record whose process is gone is dropped when next read
            os.unlink(f"{self.jobs}/{pid}-{start}")

    def records(self) -> Iterator[tuple[int, int, Job | None]]:
        """Yield each record's pid, start and job, or None if unreadable. This needs the lock."""
        for path in list(self.jobs.glob("*")):
            pid, _, start = path.name.partition("-")
            job = None
            if pid.isdecimal() and start.isdecimal():
                try:
                    job, boot = decode_record(path.read_bytes())
                    if (job.pid, job.start) != (int(pid), int(start)):
                        raise BadRecord("it describes another process")
                except (BadRecord, OSError) as error:
                    log.warning("cannot use the record %s, as %s; its job is let go", path, error)
                    job, boot = None, self.boot
                if boot == self.boot:
                    yield int(pid), int(start), job
                    continue
            with suppress(OSError):  # from an earlier boot, or a draft that a crash cut short
                path.unlink()
