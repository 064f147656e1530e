"""Work that fits, although the kernel's figures say that memory is used up, or nearly so.

Each case runs as an ordinary user with no governor, and then in a governed shell. It must finish,
in at most 1.3 times the time. The cases that need a whole machine run in a guest of 1 GiB.
"""

import shlex
from collections.abc import Callable
from functools import partial

from benchmarks import guest, report
from benchmarks.product import BESIDE_PYTHON, add_freezer_option
from benchmarks.report import against
from benchmarks.rooms import MIB, room

TARGET = 1.3
GROW, FITS, REAL = (f"python3 $PROGRAMS/{name}" for name in ("grow.py", "fits", "real"))
SWAP_ON = f"swapon {guest.SWAP}"


def in_a_guest(
    line: str, peer: str, freezer: str, before: str = ":", shrunk_to: int = 0
) -> float | None:
    with guest.boot() as machine:
        machine.add_user(BESIDE_PYTHON.parent)
        machine.run(f"mkdir -p .config/governor; {before}")
        machine.run(f"echo 'freezer = \"{freezer}\"' >.config/governor/config.toml")
        if shrunk_to:
            machine.shrink_to(shrunk_to)
        timed = shlex.quote(f"date +%s.%N >stamps; {line} && date +%s.%N >>stamps")
        if machine.attempt(f"user {'governor shell' * (peer == 'governor')} sh -c {timed}")[0]:
            return None
        began, ended = map(float, machine.run("cat stamps").split())
        return ended - began


def in_a_cgroup(
    line: str, mebibytes: int, peer: str, freezer: str, prefix: str = "", config: str = ""
) -> float | None:
    with room(peer, mebibytes * MIB, freezer=freezer, config=config) as place:
        return place.time(f"{prefix} {line}" if peer == "governor" else line)


def typed_under_signals(line: str, peer: str, freezer: str) -> float | None:
    """The line's job does not fit under `memory_limit` until a busy one has ended."""
    typed = shlex.quote(line.format(f"{GROW} 260 200 0 && touch next"))
    both = f"{GROW} 220 999 4 & sleep 1; {FITS}/typed.py {typed}"
    return in_a_cgroup(both, 4096, peer, "signal", config="memory_limit = '400M'")


CAPPED = "governor run --max-memory 1G"
CASES: dict[str, Callable[[str, str], float | None]] = {
    "600 MiB after freeing most of 500 MiB of huge pages": partial(
        in_a_guest, f"{FITS}/huge_pages.py 500 600"
    ),
    "550 MiB, with half the machine in a balloon": partial(
        in_a_guest, f"{GROW} 550 120 0", shrunk_to=520
    ),
    "812 MiB with swap, and `vm.swappiness=0`": partial(
        in_a_guest, f"{GROW} 812 150 0", before=f"{SWAP_ON}; sysctl -q vm.swappiness=0"
    ),
    "860 MiB with swap, under `mlockall`": partial(
        in_a_guest, f"{FITS}/locked.py 860 150", before=f"{SWAP_ON}; ulimit -l unlimited"
    ),
    "350 MiB after a million lookups, in 512 MiB": partial(
        in_a_cgroup, f"{FITS}/lookups.py 1000000 350", 512
    ),
    "a quick climb to 1,008 MiB, in 1 GiB": partial(in_a_cgroup, f"{GROW} 1004 500 2", 1024),
    "8 workers share 300 MiB, with `--max-memory 1G`": partial(
        in_a_cgroup, f"{REAL}/pool.py 300 8", 4096, prefix=CAPPED
    ),
    "1,500 MiB are freed lazily, with `--max-memory 1G`": partial(
        in_a_cgroup, f"{FITS}/lazy_free.py 150 10", 4096, prefix=CAPPED
    ),
    "under signals, a typed `job && next`": partial(typed_under_signals, "{}"),
    "the same, with `& disown; exit`": partial(typed_under_signals, "({}) & disown; exit"),
    'three `go build -p 4`, with `memory_limit = "1000M"`': partial(
        in_a_cgroup, f"{REAL}/go_builds.py 3 4 48000", 8192, config="memory_limit = '1000M'"
    ),
}


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("words", nargs="*", help="only the cases with one of these in their name")
    add_freezer_option(parser)
    args = parser.parse_args(argv)
    rows = []
    for name, case in CASES.items():
        if any(word in name for word in args.words or [""]):
            plain, governed = (case(peer, args.freezer) for peer in ("nothing", "governor"))
            times = ["lost" if each is None else f"{each:.1f} s" for each in (plain, governed)]
            rows.append(
                [name, *times, against(governed / plain, TARGET) if plain and governed else ""]
            )
    header = ["case", "nothing", "governor", "ratio"]
    report.show(f"Work that just fits (freezer: {args.freezer})", header, rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
