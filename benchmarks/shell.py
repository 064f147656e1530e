"""What a governed shell costs, and how soon it catches a compiler.

delay      From just before a compiler is started until the kernel says that it is frozen, at -L 0.
configure  A real autoconf and libtool `./configure`, inside and outside a shell that is already
           open. The two take turns, and each figure is a median.
wake-ups   How often the daemon of an idle shell runs in 10 s. It polls for static programs. Any
           program that starts on the machine wakes it too, so this needs a quiet one.
"""

import statistics
import time

import psutil

from benchmarks import peers, report, watch, workload
from benchmarks.product import Governor, add_freezer_option
from benchmarks.sandbox import PATIENCE_S, Command, Sandbox, sandbox
from benchmarks.terminals import open_terminal, run_together

CATCHES = 30
ROUNDS = 5
SETTLE_S = 6  # after its last job the daemon polls for a moment, and saves its estimates
IDLE_S = 10
TARGET_DELAY_MS = 10
TARGET_CONFIGURE_RATIO = 1.03
CONFIGURE_AC = """\
AC_INIT([p], [1])
AC_CONFIG_AUX_DIR([aux])
AM_INIT_AUTOMAKE([foreign])
AC_PROG_CC
LT_INIT
AC_CHECK_HEADERS([fcntl.h limits.h netdb.h poll.h pthread.h sys/socket.h termios.h wchar.h])
AC_CHECK_FUNCS([fork getline memmove mmap nonesuch realpath select setenv socket strdup strtol])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
"""


def configure_s(box: Sandbox, *inside: Command) -> float:
    terminal = open_terminal(box, box.path, ["./configure"], inside=inside)
    took_s = run_together([terminal], PATIENCE_S)
    box.check(terminal)
    if took_s is None:
        raise box.failure(f"configure took over {PATIENCE_S} s")
    return took_s


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    add_freezer_option(parser)
    args = parser.parse_args(argv)
    with sandbox(args.freezer) as box:
        compiler = peers.as_compiler(workload.build_work(box))
        (box.path / "configure.ac").write_text(CONFIGURE_AC)
        (box.path / "Makefile.am").touch()
        box.run(workload.need("autoreconf", "autoconf automake libtool"), "--install")
        governor = Governor(box)
        shell = governor.command, "shell", "--"
        with governor.daemon() as daemon:
            rounds = [(configure_s(box), configure_s(box, *shell)) for _ in range(ROUNDS)]
            plain, governed = map(statistics.median, zip(*rounds, strict=True))

            idle = open_terminal(box, box.path, ["true"], inside=shell)
            governor("ctl", "set", "-L", "0")
            method, mark = governor.status()["watch"], {"GOVERNOR_SHELL": str(idle.pid)}
            delay = statistics.median(watch.delay_ms(box, compiler, **mark) for _ in range(CATCHES))

            time.sleep(SETTLE_S)
            before = psutil.Process(daemon.pid).num_ctx_switches().voluntary
            time.sleep(IDLE_S)
            wake_ups = psutil.Process(daemon.pid).num_ctx_switches().voluntary - before

    ratio = report.against(governed / plain, TARGET_CONFIGURE_RATIO)
    rows = [
        ["until a compiler is frozen, median", report.against(delay, TARGET_DELAY_MS, 1, " ms")],
        ["configure", f"{governed:.2f} s against {plain:.2f} s: {ratio}"],
        [f"wake-ups in {IDLE_S} idle seconds", str(wake_ups)],
    ]
    title = f"A governed shell ({report.conditions(args.freezer)}, by {method})"
    report.show(title, ["", "measured"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
