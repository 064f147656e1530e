"""Real daemons and jobs, and the real nvidia-ml-py, on the stand-in driver in `nvml.c`."""

import os
import subprocess
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from governor.core.gpu import Ask
from tests.batch.conftest import queue  # noqa: F401
from tests.conftest import need_programs
from tests.machine import lines, until

GIB = 2**30
SHOW = 'echo "$CUDA_VISIBLE_DEVICES" > gpus.$$.new; mv gpus.$$.new gpus.$$'
STAY = f"{SHOW}; until [ -e end.$$ ]; do sleep 0.05; done"


@dataclass
class Card:
    bus: int
    uuid: str = field(default_factory=lambda: f"GPU-{uuid.uuid4()}")
    total: int = 16 * GIB
    unlisted: int = GIB // 4
    mig: int = 0
    mode: int = 0
    error: int = 0
    busy: int = 0
    compute: dict = field(default_factory=dict)  # bytes by pid
    graphics: dict = field(default_factory=dict)

    def describe(self):
        used = self.unlisted + sum(size or 0 for size in (self.graphics | self.compute).values())
        state = f"{self.mig} {self.mode} {self.error} {self.busy}"
        yield f"gpu {self.bus} {self.uuid} {self.total} {used} {state}"
        for kind in ("compute", "graphics"):
            for pid, size in getattr(self, kind).items():
                yield f"{kind} {pid} {-1 if size is None else size}"


class Lab:
    """A machine with GPUs."""

    def __init__(self, machine, library):
        self.machine = machine
        self.file = machine.directory / "gpus"
        machine.env |= {"LD_LIBRARY_PATH": str(library), "TEST_GPUS": str(self.file)}
        self.install(1)

    def install(self, count):
        self.cards = [Card(bus) for bus in range(count)]
        self.write()

    def write(self, *faults):
        """The driver lists the cards in another order than the bus's."""
        content = [*faults, *(line for card in self.cards[::-1] for line in card.describe())]
        self.file.with_suffix(".new").write_text("".join(f"{line}\n" for line in content))
        os.replace(self.file.with_suffix(".new"), self.file)

    def change(self, index, **fields):
        vars(self.cards[index]).update(fields)
        self.write()

    def start(self, flags, script=STAY, **options):
        return self.machine.start("governor", "run", *flags.split(), "sh", "-c", script, **options)

    def given(self, job):
        """Wait for a job to start, and return its CUDA_VISIBLE_DEVICES."""
        path = self.machine.work / f"gpus.{getattr(job, 'pid', job)}"
        return until(lambda: lines(path), "the job to start")[0]

    def holder(self, flags="--gpus 1", **options):
        self.given(job := self.start(flags, **options))
        return job

    def waits(self, job, reason="needs"):
        until(lambda: reason in self.machine.jobs().get(job.pid, {}).get("reason", ""), reason)
        assert self.machine.state(job) == "queued" and not self.has_started(job)
        return job

    def has_started(self, job):
        return (self.machine.work / f"gpus.{job.pid}").exists()

    def end(self, job):
        (self.machine.work / f"end.{job.pid}").touch()
        assert self.machine.finish(job) == [0]

    def status(self):
        return until(lambda: self.machine.ask("status", gpus=Ask()).get("gpus"), "a reading")


@pytest.fixture(scope="session")
def library(prefix):
    need_programs("cc")
    (directory := prefix / "driver").mkdir()
    source, target = Path(__file__).with_name("nvml.c"), directory / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", target, source], check=True)
    return directory


@pytest.fixture
def lab(plain, library):
    return Lab(plain, library)
