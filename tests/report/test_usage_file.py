import random

import pytest

from governor.report import usage_file
from governor.report.usage_file import DAY_S, HOUR_S, OTHER, Amounts

START = 20_000 * DAY_S


def jobs(path, since, now):
    return sum(each["jobs"] for each in usage_file.report(path, since, None, now)["users"])


def test_a_year_is_kept_whole_in_bounded_space(tmp_path):
    chance, path, added, sizes, now = random.Random(0), tmp_path / "usage", [], [], START
    while now < START + 800 * DAY_S:
        now += chance.choice([600, 5 * HOUR_S, 2 * DAY_S, 11 * DAY_S])
        used = {(1, f"test{chance.random()}"): Amounts(1, 1.0) for _ in range(100)}
        usage_file.add(path, used | {(2, "train"): Amounts(1, gpu=HOUR_S)}, now)
        added.append(now)
        sizes.append(path.stat().st_size)
    for days in (0.1, 7, 30, 365):
        report = usage_file.report(path, now - days * DAY_S, 2, now)
        times = sum(each >= report["since"] for each in added)
        assert now - days * DAY_S - report["since"] < (HOUR_S if days <= 7 else DAY_S)
        assert [each["jobs"] for each in report["users"]] == [100 * times, times]
        assert [(each["program"], each["gpu_hours"]) for each in report["programs"]] == [
            ("train", times)
        ]
    assert jobs(path, 0, now) < 101 * len(added) / 1.5 and sizes[-1] < 1.5 * sizes[len(sizes) // 2]


def test_the_programs_that_use_most_keep_their_names(tmp_path):
    for _ in range(2):
        used = {(1, str(n)): Amounts(1, n) for n in range(1, 101)}
        usage_file.add(tmp_path / "usage", used, START)
    programs = usage_file.report(tmp_path / "usage", 0, 1, START)["programs"]
    assert [each["program"] for each in programs[:3]] == [OTHER, "100", "99"]
    assert sum(each["jobs"] for each in programs) == 200


def test_a_damaged_file_is_put_aside(tmp_path):
    (path := tmp_path / "usage").write_text("no database" * 100)
    with pytest.raises(OSError, match="not a database"):
        usage_file.add(path, {(1, "cc"): Amounts(1)}, START)
    usage_file.add(path, {(1, "cc"): Amounts(1)}, START)
    assert jobs(path, 0, START) == 1 and (tmp_path / "usage.damaged").exists()
