import pytest

from governor.core import programs


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python3.12 -u -X dev -m pytest -n2", "pytest -n2"),
        ("/venv/bin/python /venv/bin/pytest -q", "/venv/bin/pytest -q"),
        ("node --max-old-space-size=4096 -r hook .bin/tsc -b", ".bin/tsc -b"),
        ("java -Xmx1g -jar tool.jar", "tool.jar"),
        ("bash -e -m ./build.sh", "./build.sh"),
        ("java -cp lib org.example.Main", None),
        ("python -uc pass", None),
        ("bash -lc make", None),
        ("node -e 1", None),
        ("python -m", None),
        ("python", None),
        ("gcc a.c", None),
    ],
)
def test_an_interpreters_script_is_found_among_its_options(command, script):
    assert programs.script_argv(command.encode().split()) == (script and script.encode().split())


@pytest.mark.parametrize(
    "name",
    [
        "ld",
        "ld.lld",
        "ld.lld-17",
        "x86_64-linux-gnu-ld.gold",
        "mold",
        "javac",
        "/usr/lib/go/pkg/tool/linux_amd64/compile",
        "/go/pkg/tool/linux_arm64/link",
    ],
)
def test_linkers_and_the_compilers_of_go_and_java_are_build_steps(name):
    assert programs.is_build_step(name)


@pytest.mark.parametrize(
    "name",
    [
        "ldd",
        "ldconfig",
        "lldb",
        "build",
        "fold",
        "ld.so",
        "ld-linux.so.2",
        "/usr/bin/link",
        "./compile",
    ],
)
def test_other_programs_are_not(name):
    assert not programs.is_build_step(name)
