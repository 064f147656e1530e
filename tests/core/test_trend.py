from hypothesis import given
from hypothesis import strategies as st

from governor.core.trend import MAX_POINTS, STEP, Trend

MIB = 2**20
READING_S = 0.1


def grown(*phases):
    """Each phase is its seconds, and the MiB that it takes in each of those."""
    trend, size, clock = Trend(), 0.0, 0.0
    for seconds, rate in phases:
        for _ in range(round(seconds / READING_S)):
            size, clock = size + rate * MIB * READING_S, clock + READING_S
            trend.note(int(size), clock)
    return trend


@given(st.floats(0.5, 2000), st.floats(2, 600))
def test_for_a_leak_of_any_speed_it_is_nearly_all_of_its_size(rate, seconds):
    size = rate * round(seconds, 1) * MIB
    assert grown((seconds, rate)).present_growth().size >= 0.9 * size - 3 * STEP


@given(st.integers(300, 8000), st.floats(1, 10), st.floats(0, 0.5), st.floats(30, 120))
def test_for_a_program_that_has_loaded_its_data_it_is_only_the_creep(data, loading, creep, since):
    growth = grown((loading, data / loading), (since, creep)).present_growth()
    assert growth.size <= creep * since * MIB + 0.1 * data * MIB


def test_a_leak_that_comes_in_steps_counts_between_them():
    steps = [(READING_S, 100), (2, 0)] * 80
    assert grown(*steps).present_growth().size > 700 * MIB


def test_what_was_given_back_does_not_count_and_growth_below_the_old_peak_does():
    assert grown((9, 100), (1, -890), (2, 100)).present_growth().size <= 211 * MIB
    assert grown((9, 100), (1, -890), (2, 100)).gain(2.05) >= 199 * MIB


@given(st.lists(st.tuples(st.integers(0, 4000), st.floats(0, 5)), max_size=600), st.floats(0, 99))
def test_whatever_the_readings_a_gain_is_within_the_size_and_the_record_stays_small(readings, span):
    trend, clock, size = Trend(), 0.0, 0
    for size, elapsed in readings:
        trend.note(size * MIB, clock := clock + elapsed)
    assert 0 <= trend.gain(span) <= trend.gain(2 * span) <= size * MIB
    assert 0 <= trend.present_growth().size <= size * MIB
    assert len(trend.times) <= MAX_POINTS
