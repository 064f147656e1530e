"""What a shim and the daemon say to each other. Built-in modules only.

A message is one SOCK_SEQPACKET datagram of NUL-separated fields. A shim directory has its own copy
of this file and outlives upgrades, so the daemon must go on reading every version it once read.
"""

VERSION = b"1"
MAX_MESSAGE = 16384  # bytes; arguments are only displayed, so longer ones are cut
CUT = b"..."
NO_GPU = b"none"  # in place of a job's GPUs: it is to see none
# These follow a request's flags. Add new ones at the end, where an older daemon ignores them.
NUMBERS = ("memory", "centi_cpus", "max_memory", "gpus", "gpu_memory", "gpu_group")
VISIBLE_GPUS = b"CUDA_VISIBLE_DEVICES"
MAX_VISIBLE = 2048  # bytes of its value

RUN = b"run"  # detail: the nice value
QUEUED = b"queued"  # detail: NOTICE, if the shim should say so
POLL = b"poll"  # ask again
TERMINATE = b"terminate"  # detail: why
OVERFLOW = b"overflow"  # detail: the shared paths, an empty line, and srun's options, a line each

# What a shim reports of an overflow, followed by a space and the Slurm id or the cause.
STARTED = b"started"
FAILED = b"failed"  # Slurm did not start it
UNFIT = b"unfit"  # it could not work on another machine
REMOTE_MARK = b"GOVERNOR_REMOTE"  # in a job's environment on the node

SHELL_MARK = b"GOVERNOR_SHELL"  # in a governed shell's environment: its pid, or LOGIN
LOGIN = "login"

NOTICE = b"notice"

# The flags of an answer.
KEEP_CGROUP = b"c"  # without it, a shim of an earlier release leaves the cgroup that it has made
LIMITED = b"m"  # the daemon ends the job if it uses too much memory

# A waiting shim holds no socket; it sleeps until WAKE arrives.
WAKE = 23  # SIGURG: ignored by default, so harmless should the program have started already
REMOVED = 63  # SIGRTMAX-1: left pending before a WAKE, it holds even if the daemon then dies
REMOVED_CAUSE = b"the job was removed from the queue with `governor rm`"

FORBIDDEN = (1, 13, 97)  # EPERM, EACCES and EAFNOSUPPORT: how a sandbox refuses a Unix socket

EXIT_REFUSED = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


class Request:
    """A request to run. Who asks is taken from the socket, never from here."""

    def __init__(self, argv: list[bytes], shell: bytes, has_timeout: bool, on_terminal: bool):
        self.argv = argv
        self.shell = shell  # which `governor shell` counts this job, if any; or a batch label
        self.has_timeout = has_timeout
        self.on_terminal = on_terminal
        self.report = b""
        self.memory = 0  # bytes, if the user has stated it
        self.centi_cpus = 0  # the same, in hundredths of a CPU
        self.max_memory = 0  # bytes above which the job is to be ended
        self.gpus = 0
        self.gpu_memory = 0  # bytes on each GPU: 0 for all of it, and -1 for `auto`
        self.gpu_group = 0  # a digest of a batch job's name
        self.visible: bytes | None = None  # the VISIBLE_GPUS of a job that asks for some
        self.has_place = False  # a batch job under `--at-once`, which keeps no CPU while it sleeps
        self.joins = False  # the shim enters the cgroup that an answer names

    def is_batch(self) -> bool:
        return self.shell[:1] == b"b" and self.shell[1:2].isdigit()

    def encode(self) -> bytes:
        flags = (b"t" if self.has_timeout else b"") + (b"y" if self.on_terminal else b"")
        flags += (b"p" if self.has_place else b"") + (b"j" if self.joins else b"")
        numbers = [getattr(self, name) for name in NUMBERS]
        if any(numbers):
            flags += b"".join(b" %d" % number for number in numbers)
        if self.visible is not None:  # in hex, which has none of the flags' letters
            flags += b" =" + self.visible[:MAX_VISIBLE].hex().encode()
        message = b"\0".join([VERSION, flags, self.shell[:32], self.report[:300], *self.argv])
        if len(message) > MAX_MESSAGE:
            return message[: MAX_MESSAGE - len(CUT)] + CUT
        return message

    @classmethod
    def decode(cls, message: bytes) -> "Request":
        version, flags, shell, report, program, *arguments = message.split(b"\0")
        if version != VERSION or not program:
            raise ValueError("not a request")
        request = cls([program, *arguments], shell, b"t" in flags, b"y" in flags)
        request.report, request.has_place, request.joins = (
            report[:300],
            b"p" in flags,
            b"j" in flags,
        )
        flags, equals, visible = flags.partition(b" =")
        request.visible = bytes.fromhex(visible.decode())[:MAX_VISIBLE] if equals else None
        for name, number in zip(NUMBERS, flags.split(b" ")[1:], strict=False):
            setattr(request, name, min(max(int(number), -1 if name == "gpu_memory" else 0), 2**62))
        return request


def encode_answer(
    verdict: bytes, detail: bytes, cgroup: bytes = b"", is_limited: bool = False, gpus: bytes = b""
) -> bytes:
    flags = KEEP_CGROUP + (LIMITED if is_limited else b"")
    return b"\0".join([verdict, detail, flags, gpus, cgroup]).rstrip(b"\0")


def decode_answer(message: bytes) -> list[bytes]:
    """Return the verdict, its detail, its flags, the indices of the job's GPUs, and its cgroup."""
    return (message + b"\0\0").split(b"\0")[:5]
