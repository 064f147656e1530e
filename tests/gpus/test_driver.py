"""What the helper makes of NVML's answers."""

import asyncio
from contextlib import closing

import pytest

from governor.core.gpu import Ask
from governor.gpus import gpu_driver
from tests.gpus.conftest import GIB


@pytest.fixture
def read(lab, monkeypatch):
    for name in ("LD_LIBRARY_PATH", "TEST_GPUS"):
        monkeypatch.setenv(name, lab.machine.env[name])
    monkeypatch.setattr("sys.executable", str(lab.machine.prefix / "bin/python"))

    async def read():
        with closing(gpu_driver.Driver()) as driver:
            return await driver.read()

    return lambda: asyncio.run(read())


def test_gpus_are_numbered_by_the_bus_without_those_that_we_may_not_open(lab, read):
    lab.install(3)
    lab.change(1, error=4)
    assert [(gpu.index, gpu.uuid) for gpu in read().gpus] == [
        (0, lab.cards[0].uuid),
        (1, lab.cards[2].uuid),
    ]


def test_a_desktop_does_not_compute_but_a_simulator_that_draws_does(lab, read):
    drawing = {1: 3 * GIB, 2: GIB // 4, 3: 2 * GIB}
    lab.change(0, graphics=drawing, compute={2: GIB // 4, 3: 2 * GIB, 4: 1, 5: None})
    [gpu] = read().gpus
    assert gpu.processes == [(3, 2 * GIB), (4, 1), (5, None)] and gpu.unlisted == GIB // 4


def test_a_name_that_is_not_text_does_no_harm(lab, read):
    lab.change(0, bus=99)
    assert not read().refusal(Ask())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mig": 1}, "GPU 0 is in MIG mode; MIG is not supported"),
        ({"mode": 2}, "`prohibited`"),
        ({"total": 0}, "no memory of its own"),
        ({"error": 15}, "GPU is lost"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_by_name(lab, read, change, cause):
    lab.change(0, **change)
    assert cause in read().refusal(Ask())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("init 9", "no NVIDIA driver"), ("init 18", "version mismatch"), ("crash", "has died")],
)
def test_a_driver_that_fails_is_a_problem(lab, read, fault, cause):
    lab.write(fault)
    assert cause in read().problem
