import pytest

from governor.core.gpu import AUTO, WHOLE, Ask, Gpu, Grant, Reading
from governor.core.job import State
from governor.memory.estimates import LONG_RUN_S, Estimates
from tests.policy.simulator import make_job

READING = Reading([Gpu(n, f"GPU-{name}", "", 1, 1) for n, name in enumerate(("aa", "ab", "b"))])


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0,", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("GPU-b,GPU-aa", [2, 0]),
        ("GPU-a", []),
    ],
)
def test_the_callers_variable_is_read_as_cuda_reads_it(visible, indices):
    assert [gpu.index for gpu in READING.allowed(Ask(visible=visible))] == indices


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr("governor.memory.estimates.LEAST_GPU_SHARE", 50)


def job(command="a", group=0, uid=1, **fields):
    fixed = {"pid": 1, "start": 1, "argv": ["a"], "build": 1, "seniority": (1, 1), "since": 0.0}
    return make_job(uid=uid, command=command, gpu_ask=Ask(1, AUTO, group=group), **fixed, **fields)


def ran(peaks, size, status=0, seconds=1.0, **fields):
    ended = job(peak_gpu_memory=size, exit_status=status, state=State.RUNNING, **fields)
    ended.gpus = Grant(("GPU-a",), (0,), peaks.gpu_share(ended), 0.0)
    peaks.learn_gpu_peak(ended, seconds)
    return peaks.gpu_share(ended)


def test_a_commands_own_peak_comes_before_its_groups_which_is_its_users_alone():
    peaks = Estimates()
    ran(peaks, 100, command="a", group=7)
    ran(peaks, 200, command="b", group=7)
    asking = job("a", 7), job("c", 7), job("c"), job("c", 7, uid=2)
    assert list(map(peaks.gpu_share, asking)) == [110, 220, WHOLE, WHOLE]


def test_a_run_that_may_have_stopped_early_only_raises_an_estimate():
    peaks = Estimates()
    assert ran(peaks, 10, status=1) == ran(peaks, 10, status=None) == ran(peaks, 0) == WHOLE
    assert ran(peaks, 100, status=None, seconds=LONG_RUN_S) == 110
    assert {ran(peaks, 10, status=-15, removed=True) for _ in range(20)} == {110}
    assert ran(peaks, 200, status=-15, removed=True) == 220
    assert [ran(peaks, 100) for _ in range(10)][-2:] == [220, 110]


def test_no_share_is_smaller_than_a_context():
    assert ran(Estimates(), 10) == 50


def test_after_a_failure_on_an_estimate_the_next_run_gets_a_whole_gpu():
    peaks = Estimates()
    assert (ran(peaks, 100), ran(peaks, 100, status=1)) == (110, WHOLE)
