from itertools import product
from types import SimpleNamespace

from governor.core import roles
from governor.core.roles import Freeze, classify

FACTS = [fact for fact, _ in roles.TABLE]


def every_command():
    for values in product([False, True], repeat=len(FACTS)):
        yield SimpleNamespace(**dict(zip(FACTS, values, strict=True)))


def test_what_is_left_out_or_in_use_is_never_touched_unless_it_came_as_a_job():
    for facts in every_command():
        came_as_job = facts.is_batch or facts.is_build_step or facts.is_named
        is_in_use = facts.is_at_terminal or facts.is_on_desktop
        if facts.is_left_out or (is_in_use and not came_as_job):
            role = classify(facts)
            assert role.freeze is Freeze.NEVER
            assert not (role.waits_for_cpu or role.waits_for_memory or role.gives_way)


def test_a_slow_fact_is_not_read_when_an_earlier_one_decides():
    class Editor:
        is_at_terminal = True

        @property
        def listens(self):
            raise AssertionError

    assert classify(Editor()).reason == "it reads the terminal"
