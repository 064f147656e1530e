"""The shim: asks the daemon, waits for its turn, and becomes the program.

Built-in modules only, for start-up time. On any failure of its own it gets out of the way.
"""

import _socket
import posix
import sys
import time

from governor.shim import files, locate, program, protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as _signal
    from typing import NoReturn
else:
    import _signal

PATIENCE_S = 28.0  # with start-up, under the 30 s by which a hung daemon may delay a program
RESEND_AFTER_S = 9.0
REPORT_PATIENCE_S = 0.5
POLL_PAUSE_S = 0.05
ASK_AGAIN_AFTER_S = 900.0  # the last resort, should daemon and guardian both be gone
OUR_SIGNALS = (protocol.WAKE, protocol.REMOVED)

USAGE = (
    "usage: governor run [--timeout TIME] [--memory SIZE] [--max-memory SIZE] [--cpus N] "
    "[--gpus N] [--gpu-memory SIZE] [--] COMMAND..."
)
NO_GPUS = "no daemon has given the job its GPUs; run it in `governor shell`, or use `submit`"


def on_terminal() -> bool:
    return sys.stderr is not None and posix.isatty(2)


def say(text: str) -> None:
    if sys.stderr is None:  # descriptor 2 was closed, and may now be our socket
        return
    # With `stty tostop`, a write from the background would stop the whole build.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTTOU])
    try:
        posix.write(2, text.encode(errors="replace") + b"\n")
    except OSError:
        return
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def fail(cause: object, status: int = protocol.EXIT_REFUSED) -> "NoReturn":
    say(f"governor: {cause}")
    posix._exit(status)


class Sandboxed(OSError):
    """A sandbox keeps us from a daemon that may be there."""


def _is_sandboxed(spool: bytes, error: OSError) -> bool:
    if isinstance(error, FileNotFoundError):  # a governed shell's spool stays when the shell ends
        is_given = {protocol.SHELL_MARK, b"GOVERNOR_SPOOL"} <= posix.environ.keys()
        return is_given and not posix.access(spool, posix.F_OK)
    is_there = posix.access(spool + b"/" + locate.MESSAGE_SOCKET, posix.F_OK)
    return is_there and error.errno in protocol.FORBIDDEN


def connect(timeout: float) -> _socket.socket | None:
    """Connect to a daemon that we trust, if there is one."""
    for spool in locate.spools():
        connection = None
        try:
            owner = locate.check_spool(spool)
            connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            # Python's own timeout would make connect fail at once while the backlog is full.
            timeval = memoryview(bytearray(16)).cast("l")
            timeval[0], timeval[1] = divmod(int(timeout * 1e6), 10**6)
            connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, timeval)
            connection.connect(spool + b"/" + locate.MESSAGE_SOCKET)
            peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if memoryview(peer).cast("I")[1] in (0, posix.geteuid(), owner):
                connection.settimeout(timeout)
                return connection
        except locate.UnusableSpool as problem:
            if on_terminal() or posix.environ.get(b"LOAD") == b"verbose":
                say(f"governor: running ungoverned, as {problem}")
        except ConnectionRefusedError:  # a daemon that ends properly removes its socket
            from governor.shim import rescue

            rescue.free_abandoned_jobs(spool)
        except OSError as error:
            if _is_sandboxed(spool, error):
                raise Sandboxed from None
            if not isinstance(error, (FileNotFoundError, NotADirectoryError, PermissionError)):
                raise
        if connection:
            connection.close()
    return None


class Turn:
    """One job's wait for its turn."""

    def __init__(self, argv: list[bytes], options: dict[bytes, float]):
        timeout = options.get(b"--timeout")
        shell = posix.environ.get(protocol.SHELL_MARK, b"")
        self.request = protocol.Request(argv, shell, timeout is not None, on_terminal())
        self.request.joins = True
        self.request.memory = int(options.get(b"--memory", 0))
        self.request.max_memory = int(options.get(b"--max-memory", 0))
        self.request.centi_cpus = round(100 * options.get(b"--cpus", 0))
        self.request.gpu_memory = int(options.get(b"--gpu-memory", 0))
        self.request.gpus = int(options.get(b"--gpus", 0) or bool(self.request.gpu_memory))
        if self.request.gpus:
            self.request.visible = posix.environ.get(protocol.VISIBLE_GPUS)
        self.gpus = b""  # those that it has been given
        self.timeout = timeout
        self.deadline = time.monotonic() + (1e9 if timeout is None else timeout)
        self.anchor: int | None = None  # a descriptor, which the exec closes
        self.announced = self.is_sandboxed = False
        self.is_limited = False  # a daemon has let it run, and enforces `--max-memory`

    def wait(self) -> None:
        """Return when the program may run."""
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, OUR_SIGNALS)
        try:
            verdict, detail = self.ask()
            while verdict in (protocol.QUEUED, protocol.OVERFLOW):
                self.request.report = b""
                if verdict == protocol.QUEUED:
                    self.sleep(min(ASK_AGAIN_AFTER_S, self.deadline - time.monotonic()))
                else:
                    self.request.report = self.overflow(detail)
                self.check_deadline()
                verdict, detail = self.ask()
            if verdict == protocol.TERMINATE:
                self.give_up(detail.decode(errors="replace"))
            self.sleep(0)  # the program must not inherit a pending signal of ours
            if int(detail) > max(0, posix.getpriority(posix.PRIO_PROCESS, 0)):
                posix.setpriority(posix.PRIO_PROCESS, 0, int(detail))
        except (OSError, ValueError) as error:
            self.is_sandboxed = isinstance(error, Sandboxed)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def ask(self) -> tuple[bytes, bytes]:
        """Send the request until it is answered. No daemon, or a silent one, means `run`."""
        now = time.monotonic()
        # Even with `--timeout 0` the daemon gets a moment to say `run`.
        give_up = min(now + PATIENCE_S, max(self.deadline, now + 1))
        while (left := give_up - time.monotonic()) > 0.001:
            try:
                connection = connect(min(left, RESEND_AFTER_S))
                if connection is None:
                    break
                try:
                    connection.settimeout(
                        max(0.001, min(give_up - time.monotonic(), RESEND_AFTER_S))
                    )
                    verdict, detail = self.converse(connection)
                finally:
                    connection.close()
                if verdict != protocol.POLL:
                    return verdict, detail
            except (TimeoutError, BlockingIOError):
                from governor.shim import rescue

                any(map(rescue.call_guardian, locate.spools()))
            except (ConnectionError, ValueError):
                pass  # cut off
            self.sleep(POLL_PAUSE_S)
        else:
            self.check_deadline()
        return protocol.RUN, b"0"

    def prepare(self, spool: bytes) -> None:
        """Do what the daemon of a spool expects of a job before it asks."""
        if self.anchor is None and posix.access(spool + b"/" + locate.ANCHOR_COMMAND, posix.F_OK):
            from governor.shim import login

            self.anchor = login.anchor(spool)

    def converse(self, connection: _socket.socket) -> tuple[bytes, bytes]:
        address = connection.getpeername().encode(sys.getfilesystemencoding(), "surrogateescape")
        self.prepare(address.rpartition(b"/")[0])
        connection.send(self.request.encode())
        answer = connection.recv(protocol.MAX_MESSAGE)
        verdict, detail, flags, self.gpus, cgroup = protocol.decode_answer(answer)
        try:
            if cgroup:
                files.write(cgroup + b"/cgroup.procs", b"0")
        except OSError:  # the daemon notices that, and uses signals
            pass
        self.is_limited = protocol.LIMITED in flags
        if verdict == protocol.QUEUED:
            self.announce(detail)
        return verdict, detail

    def take_gpus(self) -> None:
        """Show the program its GPUs. Without them it must not start, whatever else has failed."""
        if self.request.gpus:
            if not self.gpus:
                self.give_up(NO_GPUS)
            posix.putenv(protocol.VISIBLE_GPUS, self.gpus)
            posix.putenv(b"CUDA_DEVICE_ORDER", b"PCI_BUS_ID")
        elif self.gpus == protocol.NO_GPU:
            posix.putenv(protocol.VISIBLE_GPUS, b"")

    def overflow(self, terms: bytes) -> bytes:
        """Run the job through Slurm, and end as it does. Returns only if it has not started."""
        try:
            from governor.shim import srun
        except ImportError as error:  # the package was removed or changed while we waited
            return b"%s %a" % (protocol.UNFIT, str(error))

        return srun.attempt(self.request.argv, terms, self.deadline, self.report, self.give_up)

    def report(self, news: bytes) -> bool:
        """Tell the daemon, if one is listening just now."""
        self.request.report = news
        try:
            connection = connect(REPORT_PATIENCE_S)
            if connection is None:
                return False
            try:
                connection.send(self.request.encode())
                return not connection.recv(protocol.MAX_MESSAGE).startswith(protocol.POLL)
            finally:
                connection.close()
        except OSError:
            return False

    def announce(self, notice: bytes) -> None:
        mode = posix.environ.get(b"LOAD")
        wanted = mode == b"verbose" or notice == protocol.NOTICE
        if wanted and mode != b"quiet" and not self.announced:
            say("queued")
        self.announced = True

    def sleep(self, seconds: float) -> None:
        _signal.sigtimedwait([protocol.WAKE], max(0.0, seconds))
        if protocol.REMOVED in _signal.sigpending():
            self.give_up(protocol.REMOVED_CAUSE.decode())

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline - 0.001:
            self.give_up(f"the job did not start within {self.timeout:g} s; see `governor queue`")

    def give_up(self, cause: str) -> "NoReturn":
        fail(cause)


def own_arguments(skip: int) -> list[bytes]:
    """Make Ctrl-C silent again, and return `sys.argv[skip:]` as we were given it."""
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    encoding = sys.getfilesystemencoding()
    return [argument.encode(encoding, "surrogateescape") for argument in sys.argv[skip:]]


def start(
    argv: list[bytes], governed: bool, options: dict[bytes, float], is_typed: bool = False
) -> "NoReturn":
    """Wait, and become the program. Only a typed command's stderr may get more than its own."""
    on_a_node = protocol.REMOTE_MARK in posix.environ  # it has had its wait, on another machine
    turn = Turn(argv, options)
    if governed and posix.environ.get(b"LOAD") != b"off" and not on_a_node:
        turn.wait()
    turn.take_gpus()
    mode = posix.environ.get(b"LOAD")
    if turn.is_sandboxed and mode != b"quiet" and (is_typed or mode == b"verbose" or on_terminal()):
        say("governor: this runs without waiting its turn, as the sandbox hides the daemon")
    if turn.request.max_memory and not turn.is_limited:
        say("governor: --max-memory is not enforced, since no daemon governs this command")
    program.restore_environment()
    problem = program.become(argv)
    fail(problem, problem.status)


def find(name: bytes, places: list[bytes], is_compiler: bool = False) -> bytes:
    try:
        return program.find(name, places, is_compiler)
    except program.CannotRun as problem:
        fail(problem, problem.status)


def answer_cache(compiler: bytes, arguments: list[bytes], header: bytes) -> list[bytes]:
    """If a compiler cache is the caller, keep its results right. Returns arguments to add."""
    parent = b"/proc/%d" % posix.getppid()
    try:
        if posix.readlink(parent + b"/exe").endswith((b"/ccache", b"/sccache")):
            from governor.shim import compiler_caches

            return compiler_caches.answer(parent, compiler, arguments, header)
    except OSError:
        pass
    return []


def shim(real: bytes, pinned: bool, header: bytes | None) -> "NoReturn":
    """Stand in for `real`, or unless `pinned` for what PATH now offers under its name.

    Only a compiler's shim has a `header`: see `compiler_caches.HEADER`.
    """
    arguments = own_arguments(1)
    name = real.rpartition(b"/")[2]
    is_compiler = header is not None
    elsewhere = program.on_path(name)
    path = find(name, [real, *elsewhere] if pinned else [*elsewhere, real], is_compiler)
    only_asked = program.is_only_asked(arguments, is_compiler)
    if header:
        arguments += answer_cache(path, arguments, header)
    start([path, *arguments], governed=not only_asked, options={})


def take_options(words: list[bytes]) -> dict[bytes, float]:
    """Read the options of `governor run`, and leave the command in `words`."""
    from governor.shim import units  # here, so that a shim does not pay for it

    readers = {
        b"--timeout": units.seconds,
        b"--memory": units.size,
        b"--max-memory": units.size,
        b"--cpus": units.cpus,
        b"--gpus": units.gpus,
        b"--gpu-memory": units.gpu_memory,
    }
    options: dict[bytes, float] = {}
    while words and words[0].startswith(b"-") and (option := words.pop(0)) != b"--":
        option, equals, value = option.partition(b"=")
        if option in (b"--help", b"-h"):
            print(USAGE)
            sys.exit(0)
        if option not in readers or not (equals or words):
            fail(f"cannot read the option {option.decode(errors='replace')!r}; {USAGE}")
        if option in options:
            fail(f"{option.decode()} is given more than once")
        given = (value if equals else words.pop(0)).decode(errors="replace")
        try:
            options[option] = readers[option](given)
        except ValueError as problem:
            fail(f"{option.decode()}: {problem}")
    try:
        units.check_memory(options.get(b"--memory"), options.get(b"--max-memory"))
    except ValueError as problem:
        fail(problem)
    return options


def run(skip: int) -> "NoReturn":
    """Be `governor run`, whose own arguments begin at `sys.argv[skip]`."""
    words = own_arguments(skip)
    options = take_options(words) if words and words[0].startswith(b"-") else {}
    if not words:
        fail(f"no command given; {USAGE}")
    name, *arguments = words
    start([find(name, program.places_of(name)), *arguments], True, options, is_typed=skip == 2)
