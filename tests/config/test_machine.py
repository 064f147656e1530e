"""Which machines share a name, and so a batch queue."""

import msgspec
import pytest

from governor.config import machine
from governor.config.machine import Machines

OTHER = {"id": "other", "host": "other", "boot": "other", "pid_namespace": "other"}


@pytest.fixture
def seen_from(tmp_path, monkeypatch):
    """Returns the view of a machine that differs from the first in the facts that are named."""

    def view(*differences, on_own_disk=False):
        monkeypatch.setattr(machine, "_is_on_own_disk", lambda _: on_own_disk)
        cards = ["other"] if "cards" in differences else ["first"]
        monkeypatch.setattr(machine, "_addresses", lambda: cards)
        machines = Machines(tmp_path)
        facts = {name: OTHER[name] if name in differences else "first" for name in OTHER}
        machines.this = msgspec.structs.replace(machines.this, **facts)
        return machines

    view().claim("first")
    return view


@pytest.mark.parametrize(
    ("differences", "name"),
    [
        pytest.param("host", "first", id="renamed"),
        pytest.param("host boot", "first", id="renamed at a reboot"),
        pytest.param("boot cards", "first", id="new network card"),
        pytest.param("boot id", "first", id="new machine id at each boot"),
        pytest.param("pid_namespace", "first", id="sandbox"),
        pytest.param("host boot cards", "other", id="clone"),
        pytest.param("id boot cards", "first~2", id="another machine of the same name"),
        pytest.param("host pid_namespace", "other", id="another container"),
    ],
)
def test_a_machine_keeps_its_name_and_no_other_gets_it(seen_from, differences, name):
    assert seen_from(*differences.split()).name() == name


def test_a_laptop_with_random_addresses_is_known_by_its_disk(seen_from):
    assert seen_from("host", "boot", "cards", on_own_disk=True).name() == "first"


def test_a_name_that_is_in_use_is_not_taken_even_by_a_perfect_clone(seen_from):
    seen_from().mark_in_use("first")
    assert seen_from("boot").name() == "first~2"
