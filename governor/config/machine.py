"""The name under which this machine keeps its files in a state directory.

Several machines may share that directory, and no single fact tells them apart: DHCP changes the
host name, and clones have the same machine id. So a machine keeps the host name that it had at
first, and a record under that name says how to recognise it.
"""

import os
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import msgspec

from governor.linux import open_file_locks, proc
from governor.shim import files, locate

LOCAL_FILE_SYSTEMS = (b"ext4", b"xfs", b"btrfs", b"f2fs", b"bcachefs", b"zfs", b"ecryptfs")
MAX_ADDRESSES = 16


class Machine(msgspec.Struct):
    id: str
    host: str
    boot: str
    pid_namespace: str
    addresses: list[str] = []  # of its network cards, as built in


def pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def _digest(path: str | Path) -> str:
    return locate.digest(files.read(str(path)).strip()).decode()  # a machine id is confidential


def _this() -> Machine:
    host = os.uname().nodename.encode(errors="surrogateescape").decode(errors="backslashreplace")
    boot = _digest("/proc/sys/kernel/random/boot_id")
    return Machine(_digest("/etc/machine-id"), host.replace("/", "_"), boot, pid_namespace())


def _addresses() -> list[str]:
    cards = (device.parent for device in sorted(Path("/sys/class/net").glob("*/device")))
    built_in = (card for card in cards if files.read(f"{card}/addr_assign_type") == b"0\n")
    return [_digest(card / "address") for card in built_in][:MAX_ADDRESSES]


def _is_on_own_disk(path: Path) -> bool:
    target = os.fsencode(os.path.realpath(path)) + b"/"
    mounts = (line.split() for line in reversed(files.read("/proc/self/mounts").splitlines()))
    above = (mount for mount in mounts if target.startswith(mount[1].rstrip(b"/") + b"/"))
    kind = max(above, key=lambda mount: len(mount[1]), default=[b""] * 3)[2]
    return kind in LOCAL_FILE_SYSTEMS and proc.is_in_first_pid_namespace()


class Machines:
    """The machines that have used one state directory."""

    def __init__(self, state: Path) -> None:
        self.path = state / "machines"
        self.this = _this()

    def name(self) -> str:
        """Return this machine's name, or the one that it is to get."""
        host = self.this.host
        if (record := self._read(host)) and self._is_this_boot(record):
            return host
        names = sorted(os.listdir(self.path)) if os.access(self.path, os.R_OK) else []
        records = {name: record for name in names if (record := self._read(name))}
        same_host_first = sorted(records, key=lambda name: records[name].host != host)
        return next(
            chain(
                (name for name in same_host_first if self._is_this_boot(records[name])),
                (name for name in same_host_first if self._is_earlier_boot(name, records[name])),
                (
                    name
                    for n in count(1)
                    if (name := f"{host}~{n}".removesuffix("~1")) not in records
                ),
            )
        )

    def claim(self, name: str) -> None:
        """Record that this machine has the name. A record is a link, so it changes whole."""
        this, record = self.this, self._read(name)
        if record and (record.boot, record.host) == (this.boot, this.host):
            return
        this.addresses = _addresses()
        draft = self.path / f".{this.boot}.{os.getpid()}"
        with suppress(OSError):  # a later command tries again
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            os.symlink(msgspec.json.encode(this), draft)
            draft.replace(self.path / name)

    def mark_in_use(self, name: str) -> None:
        """Keep other machines from taking the name, for as long as this process lives."""
        with suppress(OSError):
            mark = os.open(self._mark(name), os.O_RDWR | os.O_CREAT, 0o600)
            open_file_locks.take(mark, is_shared=True)

    def _read(self, name: str) -> Machine | None:
        with suppress(OSError, msgspec.DecodeError):
            if not name.startswith("."):
                return msgspec.json.decode(os.readlink(bytes(self.path / name)), type=Machine)
        return None

    def _is_this_boot(self, record: Machine) -> bool:
        """Containers share their host's boot, but not its processes or its name."""
        this = self.this
        is_same_system = record.pid_namespace == this.pid_namespace or record.host == this.host
        return (record.boot, record.id) == (this.boot, this.id) and is_same_system

    def _is_earlier_boot(self, name: str, record: Machine) -> bool:
        """Two of the id, the host name and the hardware must be the same."""
        this = self.this
        if record.boot == this.boot or open_file_locks.is_held(self._mark(name)):
            return False
        is_same_hardware = bool({*record.addresses} & {*_addresses()}) or _is_on_own_disk(self.path)
        return (record.id == this.id) + (record.host == this.host) + is_same_hardware >= 2

    def _mark(self, name: str) -> Path:
        return self.path / f".{name}.lock"
