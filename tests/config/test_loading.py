import pytest

from governor.config import loading
from governor.core.errors import Problem
from governor.core.settings import Rule, Settings
from governor.core.values import Amount


@pytest.fixture
def load(tmp_path):
    def load(content, **flags):
        path = tmp_path / "config.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return loading.load(path, True, flags)

    return load


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *(
            (f"max_time = {time}", {"max_time": 14400})
            for time in ('"4h"', '"4 H"', '" 4 hours "', '"240m"', "14400", "14_400.0")
        ),
        *(
            (f'memory_reserve = "{size}"', {"memory_reserve": Amount(2**31)})
            for size in ("2g", "2 GiB", "2GB", "2048M", "2Gi")
        ),
        ('memory_reserve = "10 %"', {"memory_reserve": Amount(fraction=0.1)}),
        ("memory_reserve = 0", {"memory_reserve": Amount()}),
        ('limit = "1.5"', {"limit": 1.5}),
        ('policy = "Classic "', {"policy": "classic"}),
        ('memory_limit = "80 %"', {"memory_limit": Amount(fraction=0.8)}),
        ('memory_limit = "2 GiB"', {"memory_limit": Amount(size=2**31)}),
        ('end_runaway_after = "2m"', {"end_runaway_after": 120}),
        ('end_runaway_after = "Never"', {"end_runaway_after": float("inf")}),
        ("end_runaway_after = false", {"end_runaway_after": float("inf")}),
        ('nice = "5"', {"nice": 5}),
        ('watch = "cc1plus, ffmpeg"', {"watch": ("cc1plus", "ffmpeg")}),
        ("\ufefflimit = 2\r\n\r\n# note\r\n", {"limit": 2}),
        (
            "[[rule]]\nuser = 0\nmemory = '1g'",
            {"rules": (Rule(user=(0,), terms={"memory": 2**30}),)},
        ),
    ],
)
def test_values_read_as_meant(load, line, expected):
    assert load(line) == Settings(**expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max-time = 5", "`max-time`: unknown key; did you mean `max_time`?"),
        ("Limit = 5", "did you mean `limit`?"),
        ("policy = 'adaptiv'", "`policy`: 'adaptiv' is not known; did you mean \"adaptive\"?"),
        ("max_time = 4h", 'write max_time = "4h"'),
        ("max_time = \u201c4h\u201d", "straight quotes"),
        ("limit = 1,5", "as 1.5"),
        ("limit = -1", "`limit`: -1 is not a load"),
        ("limit = true", "not a load"),
        ("limit = 1\nlimit = 2", "set twice"),
        ('memory_limit = "0%"', "leaves no memory for jobs"),
        ("nice = 20", "`nice`: it should be less than or equal to 19"),
        ("memory_reserve = 2", 'write "2M" or "2G"'),
        ("memory_reserve = '100%'", "leaves no memory"),
        ("admin_group = 'nonesuch'", "there is no group"),
        ("watch = ['/usr/bin/cc']", 'the name alone, "cc"'),
        ("[rule]\nnice = 1", "double brackets"),
        (
            "[[rule]]\n[[rule]]\nwieght = 2",
            "`rule` #2 `wieght`: unknown key; did you mean `weight`?",
        ),
        ("[[rule]]\nlimit = 2", "at the top of the file"),
        ("[[rule]]\nprogram = []", "it is empty"),
        ("[[rule]]\nexempt = 'maybe'", "`exempt`: it should be true or false"),
        ("[[rule]]\nat_once = 1.5", "a whole number"),
        ("[[rule]]\nweight = nan", "greater than or equal to 0.01"),
        ("[[rule]]\nweight = true", "true is not a number"),
        ("[[rule]]\nat_once_rule = 1", "did you mean `at_once`?"),
        ('[[budget]]\nmemory = "4G"', 'with per = "user" or "workspace"'),
        ('[[budget]]\nper = "workspace"', "it limits nothing"),
        ('[[budget]]\nper = "workspace"\nmax_memory = "4G"', "did you mean `memory`?"),
        ("[[slurm]]", "single brackets"),
        ("[slurm]\npartition = ['a', 'b']", "`slurm` `partition`: it should be one value"),
        ("[slurm]\nshared_paths = 'home'", "begin it with /"),
        ("[slurm]\noptions = 'time=1'", "not an option of srun"),
        ("weight = 2", "in a `rule` table"),
        ("limit = 2".encode("utf-16"), "save it as UTF-8"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_remedy(load, line, message):
    with pytest.raises(Problem) as problem:
        load(line)
    assert "config.toml" in str(problem.value)
    assert message in str(problem.value)


def test_drop_ins_apply_in_name_order_and_flags_win(load, tmp_path):
    (tmp_path / "config.d").mkdir()
    (tmp_path / "config.d/20.toml").write_text("limit = 3\n[[rule]]\nnice = 2")
    (tmp_path / "config.d/10.toml").write_text("limit = 2\ngrace = 2")
    (tmp_path / "config.d/30.toml~").write_text("limit = 9")
    settings = load("limit = 1\nnice = 1\n[[rule]]\nnice = 1\nweight = 5", grace=7.0, limit=None)
    assert (settings.limit, settings.nice, settings.grace) == (3, 1, 7)
    terms = settings.terms("cc", 0, [])
    assert (terms.nice, terms.weight) == (2, 5)


def test_a_rule_needs_every_matcher_that_it_has():
    rule = Rule(program=("g++*",), group=(20, 50))
    assert rule.matches("g++-12", 1000, {50})
    assert not rule.matches("g++-12", 1000, {60})
    assert not rule.matches("gcc", 1000, {50})
