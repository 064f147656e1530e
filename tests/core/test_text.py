from hypothesis import given
from hypothesis import strategies as st

from governor.core import text


@given(st.text())
def test_any_text_is_made_printable(anything):
    assert text.printable(anything).isprintable()
