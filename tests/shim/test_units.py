import pytest

from governor.shim import units


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1.5", 1.5), ("4 H", 14400), ("1h30m", 5400), ("1d 2 h 3min 4s 500ms", 93784.5), ("0m", 0)],
)
def test_a_time_may_have_several_units(text, seconds):
    assert units.seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "h", "1h30", "30m1h", "1h1h", "1 2", "-1h", "1h-5m", "1e3"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(ValueError, match="not a time"):
        units.seconds(text)
