"""A small machine under QEMU, for scenes in which a whole machine runs out of memory.

It boots Debian's kernel in seconds, with no systemd and no network, and has this machine's files
as its read-only root. Its clock counts instructions, so a busy host changes little.
"""

import os
import platform
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pexpect

from benchmarks.report import Failed, Unavailable
from benchmarks.workload import PROGRAMS

MEMORY_MIB = 1024
SWAP_MIB = 300
SWAP = "/dev/vdb"  # it is off until `swapon`
WORK = "/var/tmp"  # an empty disk
HOSTNAME = "governor-guest"
ARCHITECTURES = {  # Debian's name, QEMU's options, and the console
    "aarch64": ("arm64", "-M virt -cpu cortex-a57", "ttyAMA0"),
    "x86_64": ("amd64", "-M q35 -cpu max", "ttyS0"),
}
MODULES = ("virtio_pci", "virtio_blk", "virtio_balloon", "9pnet_virtio", "9p", "crc32c", "ext4")
INIT = f"""#!/busybox sh
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 host /new
cd /new
/busybox mount -t proc proc proc
/busybox mount -t sysfs sysfs sys
/busybox mount -t cgroup2 cgroup2 sys/fs/cgroup
/busybox mount -t devtmpfs devtmpfs dev
/busybox mkdir dev/pts dev/shm
/busybox ln -s /proc/self/fd dev/fd
/busybox mount -t devpts devpts dev/pts
/busybox mount -t tmpfs tmpfs dev/shm
/busybox mount -t tmpfs tmpfs run
/busybox mount -t ext4 dev/vda .{WORK}
/busybox chmod 1777 .{WORK}
/busybox ifconfig lo up
/busybox hostname {HOSTNAME}
export PATH=/usr/sbin:/usr/bin TMPDIR={WORK} PS1=booted
exec /busybox switch_root /new /bin/sh -c 'cd {WORK}; exec bash --norc --noediting'
"""


def _output(*command: str | Path, cwd: Path | None = None) -> str:
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    try:
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise Unavailable(f"the guest needs `{command[0]}`; see CONTRIBUTING.md") from None
    if done.returncode:
        raise Unavailable(f"the guest needs `{command[0]}`, which says: {done.stderr.strip()}")
    return done.stdout


def unpack(packages: list[str], directory: Path) -> None:
    """Fetch Debian's packages, and unpack them without installing them."""
    with tempfile.TemporaryDirectory() as downloads:
        _output("apt-get", "-qq", "download", *packages, cwd=Path(downloads))
        for package in Path(downloads).iterdir():
            _output("dpkg", "-x", package, directory)


def _build(directory: Path, architecture: str) -> None:
    """Put the newest kernel that Debian offers into a directory, with an initrd for it."""
    offered = _output("apt-cache", "pkgnames", "linux-image-").split()
    names = [
        name for name in offered if re.fullmatch(rf"linux-image(-[\d.]+)?-{architecture}", name)
    ]
    if not names:
        raise Unavailable("the guest needs Debian's kernel; run `apt-get update`")
    kernel = re.findall(
        r"Depends: (linux-image\S+)", _output("apt-cache", "depends", max(names, key=len))
    )
    with tempfile.TemporaryDirectory() as scratch:
        files, early = Path(scratch, "files"), Path(scratch, "early")
        unpack([*kernel, "busybox-static"], files)
        [image] = files.glob("boot/vmlinuz-*")
        version = image.name.removeprefix("vmlinuz-")
        if not (files / "lib").exists():
            (files / "lib").symlink_to("usr/lib")
        _output("depmod", "-b", files, version)
        steps = _output("modprobe", "-d", files, "-S", version, "--show-depends", "-a", *MODULES)
        for name in ("new", "modules"):
            (early / name).mkdir(parents=True)
        for number, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", steps))):
            shutil.copy(module, early / f"modules/{number:02}-{Path(module).name}")
        shutil.copy(next(files.glob("**/bin/busybox")), early)
        (early / "init").write_text(INIT)
        (early / "init").chmod(0o755)
        archive = "find . | ./busybox cpio -o -H newc >../initrd"
        _output("sh", "-c", archive, cwd=early)
        shutil.copy(image, directory / "kernel")
        shutil.copy(Path(scratch, "initrd"), directory)
    (directory / "init").write_text(INIT)


def _boot_files(architecture: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "governor-guest")
    if not (cache / "init").exists() or (cache / "init").read_text() != INIT:
        cache.mkdir(parents=True, exist_ok=True)
        _build(cache, architecture)
    return cache


def check_inside() -> None:
    """Call this before anything that uses up a whole machine's memory."""
    if socket.gethostname() != HOSTNAME:
        raise Unavailable("this would use up the machine's memory, so it runs only in a guest")


@dataclass
class Guest:
    console: pexpect.spawn
    monitor: Path

    def attempt(self, script: str, hours: float = 0.1) -> tuple[int, str]:
        """Run a script in root's shell, and return its status and output."""
        self.console.sendline(f'eval {shlex.quote(script)} </dev/null; echo "<status $?>"')
        try:
            self.console.expect(r"<status (\d+)>", timeout=3600 * hours)
        except pexpect.ExceptionPexpect:
            raise Failed(f"the guest has not finished `{script}`:\n{self.console.before}") from None
        return int(self.console.match[1]), self.console.before.replace("\r", "").strip()

    def run(self, script: str, hours: float = 0.1) -> str:
        status, output = self.attempt(script, hours)
        if status:
            raise Failed(f"in the guest, `{script}` ended with status {status}:\n{output}")
        return output

    def add_user(self, commands: Path) -> None:
        """Define `user COMMAND...`, which runs that without root, with these commands on PATH.

        The user finds the benchmarks' programs in $PROGRAMS. Their jobs' cgroups have the memory
        controller, as in the job tree under systemd.
        """
        self.run(
            f"cp -r {shlex.quote(str(PROGRAMS))} {WORK}/programs; chmod -R a+rX {WORK}/programs\n"
            f"export PROGRAMS={WORK}/programs HOME={WORK} PATH={shlex.quote(str(commands))}:$PATH\n"
            "echo +memory >/sys/fs/cgroup/cgroup.subtree_control\n"
            "chown nobody /sys/fs/cgroup /sys/fs/cgroup/cgroup.procs; chmod u+w /sys/fs/cgroup\n"
            "set -o pipefail; user() {\n"
            'setsid -w setpriv --reuid nobody --regid nogroup --clear-groups "$@" 2>&1 | cat; }'
        )

    def shrink_to(self, mebibytes: int) -> None:
        """Inflate the balloon. The guest gets that memory back only as it is about to kill."""
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(self.monitor))
            monitor.sendall(b"balloon %d\n" % mebibytes)
            answer = b""
            while b"actual=%d" % mebibytes not in answer:
                monitor.sendall(b"info balloon\n")
                answer = answer[-100:] + monitor.recv(2**16)


@contextmanager
def boot(disk_mib_per_s: int = 0) -> Iterator[Guest]:
    """Boot a new guest. With a speed, its disk at `WORK` is that slow."""
    if platform.machine() not in ARCHITECTURES:
        raise Unavailable("the guest runs on x86_64 and aarch64 only")
    architecture, machine, console = ARCHITECTURES[platform.machine()]
    if not (qemu := shutil.which(f"qemu-system-{platform.machine()}")):
        raise Unavailable("the guest needs QEMU; see CONTRIBUTING.md")
    files = _boot_files(architecture)
    with tempfile.TemporaryDirectory(prefix="guest-") as scratch:
        _output("mke2fs", "-q", "-t", "ext4", f"{scratch}/work", "4G")
        _output("truncate", "-s", f"{SWAP_MIB}M", f"{scratch}/swap")
        _output("mkswap", f"{scratch}/swap")
        disk = "if=virtio,format=raw,cache=unsafe"
        options = [
            *f"{machine} -m {MEMORY_MIB} -icount shift=0 -nic none -display none".split(),
            *("-no-reboot", "-serial", "stdio"),
            *("-monitor", f"unix:{scratch}/monitor,server,nowait"),
            *("-kernel", f"{files}/kernel", "-initrd", f"{files}/initrd"),
            *("-append", f"console={console} loglevel=1 panic=-1 mitigations=off"),
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            *("-drive", f"{disk},file={scratch}/work,throttling.bps-total={disk_mib_per_s << 20}"),
            *("-drive", f"{disk},file={scratch}/swap"),
            *("-device", "virtio-balloon-pci,deflate-on-oom=on"),
        ]
        process = pexpect.spawn(qemu, options, encoding="utf-8", codec_errors="replace")
        try:
            if process.expect(["booted", pexpect.EOF, pexpect.TIMEOUT], timeout=120):
                raise Failed(f"the guest has not booted:\n{process.before}")
            guest = Guest(process, Path(scratch, "monitor"))
            guest.run("stty -F /dev/console -echo; PS1= PS2=")
            yield guest
        finally:
            process.close(force=True)
