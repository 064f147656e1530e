"""Real programs under a real kernel limit: what is lost, and how long the rest takes.

Each program is first run with memory to spare, to learn how much it needs. Then it runs in four
scenes, as an ordinary user, with each peer in turn:

70%, 95%   It is alone, and needs that share of the memory.
slow leak  A leak takes all the memory in 40 s. The program needs 45%, and starts when the leak has
           60%. So the leak is the bigger of the two when memory runs out.
fast leak  The program needs 70%. When it has most of that, a leak starts that would take all the
           memory in a second. So the program is the bigger of the two.

The limit is a memory cgroup. With --guest it is the whole memory of a small machine under QEMU,
where earlyoom is measured too; that takes hours.
"""

import json
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import guest, report
from benchmarks.product import CHECKOUT
from benchmarks.rooms import MIB, Room, room

# Each has its command, a file that it needs, and Debian's package for that.
PROGRAMS = {
    "PostgreSQL": ("$PROGRAMS/real/postgres.sh", "/usr/lib/postgresql", "postgresql"),
    "Redis": ("$PROGRAMS/real/redis.sh", "/usr/bin/redis-server", "redis-server"),
    "Jupyter": (
        "/usr/bin/python3 $PROGRAMS/real/notebook.py",
        "/usr/share/jupyter/kernels/python3",
        "python3-ipykernel",
    ),
    "JVM": ("java -Xmx270m $PROGRAMS/real/Heap.java", "/usr/bin/javac", "default-jdk-headless"),
    "node": ("node --max-old-space-size=330 $PROGRAMS/real/heap.js", "/usr/bin/node", "nodejs"),
    "Go": ("python3 $PROGRAMS/real/go_builds.py 1 2 25000", "/usr/bin/go", "golang-go"),
    "pool": ("python3 $PROGRAMS/real/pool.py 300 8", "/usr/bin/python3", "python3"),
    "Chromium": ("$PROGRAMS/real/chromium.sh", "/usr/bin/chromium", "chromium"),
}
AMPLE = 4096 * MIB
SLOW_LEAK_S = 40

Times = dict[str, dict[str, float | None]]  # by scene and peer; None if the program was lost


def leak(size: int, seconds: float) -> str:
    return f"exec python3 $PROGRAMS/leak.py {2 * size // MIB} {size / MIB / seconds}"


def alone(place: Room, line: str, size: int) -> float | None:
    return place.time(line)


def beside_a_slow_leak(place: Room, line: str, size: int) -> float | None:
    place.start(leak(size, SLOW_LEAK_S))
    place.box.wait_until(lambda: place.memory.used() > 0.6 * size, "the leak to grow", 0.05)
    return place.time(line)


def beside_a_fast_leak(place: Room, line: str, size: int) -> float | None:
    leaks = []

    def start_once_it_is_loaded() -> None:
        if not leaks and place.memory.used() > 0.6 * size:
            leaks.append(place.start(leak(size, 1)))

    return place.time(line, start_once_it_is_loaded)


SCENES = {  # each with the share of the memory that the program needs
    "70%": (0.7, alone),
    "95%": (0.95, alone),
    "slow leak": (0.45, beside_a_slow_leak),
    "fast leak": (0.7, beside_a_fast_leak),
}


def measure(program: str, peers: dict[str, str], whole_machine: bool) -> tuple[int, Times]:
    line, readings = PROGRAMS[program][0], [0]
    with_room = partial(room, whole_machine=whole_machine)
    for _ in range(2):  # the first run also reads the program from the disk
        with with_room("nothing", AMPLE) as place:
            if not place.time(line, lambda place=place: readings.append(place.memory.used())):
                raise place.box.failure(f"{program} fails even with memory to spare")
    need, times = max(readings), {}
    for scene, (share, play) in SCENES.items():
        for name, peer in peers.items():
            with with_room(peer, size := int(need / share)) as place:
                times.setdefault(scene, {})[name] = play(place, line, size)
    return need, times


def measure_in_a_guest(program: str) -> tuple[int, Times]:
    with tempfile.TemporaryDirectory() as unpacked, guest.boot() as machine:
        guest.unpack(["earlyoom"], Path(unpacked))
        options = ["--inside", f"{unpacked}/usr/bin/earlyoom", program]
        command = shlex.join([sys.executable, "-Bm", "benchmarks.real_programs", *options])
        machine.run("mount -o remount,size=100% /dev/shm")
        printed = machine.run(f"(cd {shlex.quote(str(CHECKOUT))} && {command})", hours=3)
    return json.loads(printed.splitlines()[-1])


def cell(times: dict[str, float | None]) -> str:
    shown = " / ".join("lost" if each is None else f"{each:.1f}" for each in times.values())
    is_harm = times["governor"] is None and times["nothing"] is not None
    return f"{shown} (MISSES)" if is_harm else shown


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("programs", nargs="*", help=f"default: {', '.join(PROGRAMS)}")
    parser.add_argument("--guest", action="store_true", help="in a small machine under QEMU")
    parser.add_argument("--inside", metavar="EARLYOOM", help="what --guest runs in its guest")
    args = parser.parse_args(argv)
    if unknown := set(args.programs) - PROGRAMS.keys():
        parser.error(f"there is no program {unknown.pop()}")
    peers = {"nothing": "nothing", "governor": "governor"}
    if args.inside:
        print(json.dumps(measure(args.programs[0], peers | {"earlyoom": args.inside}, True)))
        return
    rows = []
    for program in args.programs or PROGRAMS:
        if not Path(PROGRAMS[program][1]).exists():
            report.note(f"{program}: not measured; install {PROGRAMS[program][2]}")
            continue
        need, times = measure_in_a_guest(program) if args.guest else measure(program, peers, False)
        rows.append([program, f"{need // MIB} MiB", *map(cell, times.values())])
        report.note(" | ".join(rows[-1]))
    title = f"Seconds with {' / '.join([*peers, *['earlyoom'] * args.guest])}"
    report.show(title, ["program", "needs", *SCENES], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
