import pytest

from governor.priority import cpu_groups


@pytest.mark.parametrize(
    ("normal", "low"),
    [
        ({"cpu.weight": "100", "cpu.idle": "0"}, {"cpu.weight": "100", "cpu.idle": "1"}),
        ({"cpu.weight": "100"}, {"cpu.weight": "1"}),
    ],
)
def test_a_tree_is_made_idle_or_on_an_old_kernel_gets_the_lowest_weight(tmp_path, normal, low):
    for name, value in normal.items():
        (tmp_path / name).write_text(value)
    group = cpu_groups.Group(tree=str(tmp_path))
    assert cpu_groups.is_normal(group) and cpu_groups.lower(group)
    # A real file is not cut short by a shorter value, as a cgroup's is.
    assert all((tmp_path / name).read_text().startswith(value) for name, value in low.items())
    for name, value in low.items():
        (tmp_path / name).write_text(value)
    cpu_groups.restore(group)
    assert {name: (tmp_path / name).read_text() for name in normal} == normal
