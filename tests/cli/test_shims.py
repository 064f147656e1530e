import os
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from governor.cli.setup import shims
from governor.core.programs import COMPILER
from tests.conftest import need_programs
from tests.machine import lines, until


@pytest.mark.parametrize(
    "name",
    [
        "cc",
        "c++",
        "g++-12",
        "clang++-17",
        "x86_64-linux-gnu-gcc-12",
        "arm-none-eabi-g++",
        "gfortran",
        "rustc",
        "x86_64-w64-mingw32-gcc-posix",
        "flang-new-18",
    ],
)
def test_compilers_are_known_by_their_triplet_and_versioned_names(name):
    assert COMPILER.fullmatch(name)


@pytest.mark.parametrize(
    "name",
    ["gcc-ar", "c++filt", "clang-format-17", "clangd", "ccache", "distcc", "rustdoc", "yacc"],
)
def test_other_tools_are_not_compilers(name):
    assert not COMPILER.fullmatch(name)


def test_wrap_and_unwrap_touch_nothing_but_shims(plain):
    real = plain.script("bin/tool", "echo real")
    plain.env["PATH"] += f":{real.parent}"
    assert "not a shim" in plain.refusal("wrap", "tool", "--dir", real.parent)
    assert "no shim" in plain.refusal("unwrap", "tool", "--dir", real.parent)
    assert "not on PATH" in plain.refusal("wrap", "nonesuch", status=127)
    assert "without a directory" in plain.refusal("wrap", real, status=2)
    assert (
        f"export PATH={plain.shims}" in plain.governor("wrap", "tool", "--dir", plain.shims).stdout
    )
    plain.governor("unwrap", "tool", "--dir", plain.shims)
    assert list(plain.shims.iterdir()) == []
    assert os.listdir(real.parent) == ["tool"]
    assert plain.run("tool").stdout == "real\n"


def test_a_shim_works_without_the_package(plain):
    copy = plain.directory / "copy"
    shutil.copytree(next(plain.prefix.glob("lib/*/site-packages/governor")), copy / "governor")
    plain.run("python", "-m", "governor", "wrap", "echo", "--dir", plain.shims, cwd=copy)
    shutil.rmtree(copy)
    assert str(plain.prefix) not in (plain.shims / "echo").read_text()
    assert plain.run(plain.shims / "echo", "fine").stdout == "fine\n"


def brewed(machine, version):
    """Install a Python as Homebrew does, and return its stable path."""
    cellar = machine.directory / "Cellar"
    shutil.rmtree(cellar, ignore_errors=True)
    (cellar / version / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), cellar / version / "bin/python3")
    (cellar / version / "lib").symlink_to(Path(sys.base_prefix, "lib"))
    (machine.directory / "opt").unlink(missing_ok=True)
    (machine.directory / "opt").symlink_to(cellar / version)
    return machine.directory / "opt/bin/python3"


def wrap_with(machine, python, name, system="/nonexistent"):
    """Wrap with one Python, on a machine whose own is `system`."""
    packages = {"PYTHONPATH": str(next(machine.prefix.glob("lib/*/site-packages")))}
    code = (
        "from governor import __main__; from governor.cli.setup import shims; "
        f"shims.SYSTEM_PYTHON = shims.Path('{system}'); __main__.main()"
    )
    machine.run(python, "-c", code, "wrap", name, "--dir", machine.shims, env=packages)


def test_a_shim_survives_the_removal_of_the_python_that_made_it(plain):
    wrap_with(plain, brewed(plain, "3.99.1"), "echo", system=shims.SYSTEM_PYTHON)
    shutil.rmtree(plain.directory / "Cellar")
    plain.start_daemon(limit=0)
    echo = plain.start(plain.shims / "echo")
    [job] = until(plain.jobs).values()
    plain.ask("thaw", job["id"])
    assert plain.finish(echo) == [0]


def test_a_shim_does_not_name_a_system_python_that_is_too_old(plain):
    old = plain.script(
        "old/python3",
        f'exec {sys.executable} "$1" "import sys; sys.version_info = (3, 10, 12)\n$2"',
    )
    wrap_with(plain, "python", "echo", system=old)
    assert str(old) not in (plain.shims / "echo").read_text()
    assert plain.run(plain.shims / "echo", "hello").stdout == "hello\n"


def test_a_shim_survives_a_patch_upgrade_of_its_python(plain):
    wrap_with(plain, brewed(plain, "3.99.1"), "echo")
    brewed(plain, "3.99.2")
    assert plain.run(plain.shims / "echo", "hello").stdout == "hello\n"


def test_doctor_fixes_a_shim_whose_python_has_gone(plain):
    wrap_with(plain, brewed(plain, "3.99.1"), "echo")
    shutil.rmtree(plain.directory / "Cellar")
    plain.env["PATH"] = f"{plain.shims}:{plain.env['PATH']}"
    assert "had gone" in plain.governor("doctor").stdout
    assert plain.run(plain.shims / "echo", "hello").stdout == "hello\n"


@pytest.mark.parametrize("owner", [True, False])
def test_after_a_minor_upgrade_a_shim_caches_its_bytecode_again(plain, users, owner):
    plain.wrap("echo")
    shim = plain.shims / "echo"
    shim.write_text(shim.read_text().replace(sys.implementation.cache_tag, "cpython-39"))
    for cached in plain.shims.rglob("*.pyc"):
        cached.unlink()
    plain.run(shim, uid=None if owner else users[0], env={"HOME": str(plain.work)})
    assert list((plain.shims if owner else plain.work).rglob("wrapper.*.pyc"))


def test_a_shim_never_finds_a_shim(plain):
    plain.wrap("echo")
    second, links = plain.directory / "second shims", plain.directory / "links"
    plain.governor("wrap", "echo", "--dir", second)
    links.mkdir()
    (links / "echo").symlink_to(second / "echo")
    (plain.directory / "alias").symlink_to(plain.shims)
    plain.env["PATH"] = f"{links}:{second}:{plain.directory}/alias:{plain.env['PATH']}"
    plain.start_daemon()
    assert plain.run("echo", "once").stdout == "once\n"
    assert plain.governor("run", "echo", "once").stdout == "once\n"
    assert plain.governor("run", second / "echo", "once").stdout == "once\n"


def test_a_version_managers_shim_that_searches_path_does_not_loop(plain):
    manager = plain.script(
        "manager/tool",
        'PATH=$(echo "$PATH" | sed "s|${0%/*}:||"); PATH=$PATH:${0%/*} exec tool "$@"',
    )
    real = plain.script("bin/tool", "echo real")
    restless = plain.script("restless/tool", 'exec tool "$@"')
    path = plain.env["PATH"]
    plain.env["PATH"] = f"{restless.parent}:{manager.parent}:{real.parent}:{path}"
    plain.wrap("tool")
    assert plain.run("tool").stdout == "real\n"


class Toolchain:
    """A compiler that can be upgraded, and ccache."""

    def __init__(self, machine):
        need_programs("ccache", "gcc")
        self.machine = machine
        self.masquerade = machine.directory / "ccache"
        self.masquerade.mkdir()
        (self.masquerade / "gcc").symlink_to(shutil.which("ccache"))
        self.real = self.install("bin", 1).parent
        machine.env["PATH"] = f"{self.real}:{machine.env['PATH']}"
        machine.env["CCACHE_DIR"] = str(machine.directory / "cache")
        (machine.work / "a.c").write_text("int a;\n")
        os.utime(machine.work / "a.c", (1, 1))

    def install(self, directory, version):
        # Its version shows in the object alone, as a real compiler's does: not when preprocessing.
        path = self.machine.script(
            f"{directory}/gcc",
            f'/usr/bin/gcc "$@" || exit\ncase " $* " in *" -E "*) ;; '
            f"*) echo {version} >> log; printf {version} >> a.o; esac",
        )
        os.utime(path, (version, version))
        return path

    def compiled_by(self, *command):
        self.machine.run(
            *command, "-Wall", "-Wpedantic", "-Werror", "-std=c89", "-c", "a.c", "-o", "a.o"
        )
        return int((self.machine.work / "a.o").read_bytes()[-1:])

    def check_upgrade(self, *command):
        assert [self.compiled_by(*command), self.compiled_by(*command)] == [1, 1]
        assert lines(self.machine.log) == ["1"], "the second compile is a hit"
        self.install("bin", 2)
        assert [self.compiled_by(*command), self.compiled_by(*command)] == [2, 2]
        assert lines(self.machine.log) == ["1", "2"]


@pytest.mark.parametrize(
    "way", ["ccache's directory first", "our directory first", "ccache gcc", "a recorded path"]
)
def test_after_a_compiler_upgrade_ccache_misses(plain, way):
    tools = Toolchain(plain)
    if way == "our directory first":
        plain.env["PATH"] = f"{tools.masquerade}:{plain.env['PATH']}"
    plain.wrap("gcc")
    if way == "ccache's directory first":
        plain.env["PATH"] = f"{tools.masquerade}:{plain.env['PATH']}"
    plain.start_daemon()
    commands = {"ccache gcc": ["ccache", "gcc"], "a recorded path": ["ccache", plain.shims / "gcc"]}
    tools.check_upgrade(*commands.get(way, ["gcc"]))


def test_ccache_misses_by_a_shells_recorded_path_with_no_shell_or_daemon(plain):
    tools = Toolchain(plain)
    recorded = plain.governor(
        "shell", "--wrap", "gcc", "/bin/sh", "-c", "command -v gcc"
    ).stdout.strip()
    assert recorded != str(tools.real / "gcc")
    # ccache distrusts an include file that has only just been written, and would not go by it.
    plain.env["CCACHE_SLOPPINESS"] = "include_file_ctime,include_file_mtime"
    tools.check_upgrade("ccache", recorded)
    assert "direct_cache_hit\t2" in plain.run("ccache", "--print-stats").stdout


def test_ccache_tells_apart_two_compilers_behind_one_shim(plain):
    tools = Toolchain(plain)
    plain.wrap("gcc")
    plain.env["CCACHE_SLOPPINESS"] = "include_file_ctime,include_file_mtime"
    assert tools.compiled_by("ccache", "gcc") == 1
    other = tools.install("other", 2).parent
    plain.env["PATH"] = f"{plain.shims}:{other}:{plain.env['PATH']}"
    assert tools.compiled_by("ccache", "gcc") == 2


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("options", "config"),
    [
        ("-MD -c a.c", "depend_mode = true"),
        ("-Wp,-MMD,a.d -c a.c", "depend_mode = true"),
        ("-c a.i", ""),
        ("-x cpp-output -c a.c", ""),
        ("-c a.s", ""),
    ],
)
def test_ccache_serves_no_old_object_where_it_skips_the_preprocessor(
    plain, options, config, pinned
):
    tools = Toolchain(plain)
    for name, text in {"a.i": "int a;\n", "a.s": ".data\n", "ccache.conf": config}.items():
        (plain.work / name).write_text(text)
        os.utime(plain.work / name, (1, 1))
    plain.env["CCACHE_CONFIGPATH"] = str(plain.work / "ccache.conf")
    plain.env["CCACHE_SLOPPINESS"] = "include_file_ctime,include_file_mtime"
    if pinned:
        gcc = plain.governor("shell", "--wrap", "gcc", "sh", "-c", "command -v gcc").stdout.strip()
    else:
        plain.wrap(gcc := "gcc")
    for version in (1, 2):
        tools.install("bin", version)
        assert plain.run("ccache", gcc, *options.split(), "-o", "a.o").stderr == ""
        assert (plain.work / "a.o").read_bytes().endswith(b"%d" % version)
    assert lines(plain.log) == ["1", "2"], "each is compiled once"


@pytest.mark.parametrize("output", ["a.i", "./a.i"])
def test_a_source_that_is_named_as_the_output_is_not_deleted(plain, output):
    Toolchain(plain)
    (plain.work / "a.i").write_text("int a;\n")
    plain.wrap("gcc")
    plain.run("sh", "-c", f"! ccache gcc -c a.i -o {output}")
    assert (plain.work / "a.i").read_text().startswith("int a;")


def test_ccache_still_caches_a_build_that_writes_dependency_files(plain):
    tools = Toolchain(plain)
    plain.wrap("gcc")
    tools.check_upgrade("ccache", "gcc", "-MD")


@pytest.mark.parametrize("options", ["-MD", "-MD -MP -MF a.d", "-Wp,-MD,a.d"])
def test_the_dependency_file_is_as_without_a_shim(plain, options):
    Toolchain(plain)
    command = ["ccache", "gcc", *options.split(), "-c", "a.c", "-o", "a.o"]
    plain.run(*command, env={"CCACHE_NOCPP2": "1"})
    expected = (plain.work / "a.d").read_text().replace("\\\n", "").split()
    plain.wrap("gcc")
    plain.run(*command, env={"CCACHE_NOCPP2": "1", "CCACHE_RECACHE": "1"})
    assert (plain.work / "a.d").read_text().replace("\\\n", "").split() == expected


def test_after_a_compiler_upgrade_sccache_misses(plain):
    need_programs("sccache")
    tools = Toolchain(plain)
    with socket.create_server(("127.0.0.1", 0)) as free:
        plain.env["SCCACHE_SERVER_PORT"] = str(port := free.getsockname()[1])
    plain.env["SCCACHE_DIR"] = str(plain.directory / "cache")
    plain.start("sccache", env={"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1"})
    until(lambda: any(each.laddr.port == port for each in psutil.net_connections("tcp4")))
    preprocessed = plain.run("gcc", "-E", "a.c").stdout
    plain.wrap("gcc")
    tools.check_upgrade("sccache", "gcc", "-MD")
    assert "governor" not in (plain.work / "a.d").read_text()
    assert plain.run("sccache", "gcc", "-E", "a.c").stdout == preprocessed
    plain.run("sccache", "--stop-server")


def test_governor_run_works_as_ccaches_prefix(plain):
    Toolchain(plain)
    plain.start_daemon(limit=0)
    compile = plain.start("ccache", "gcc", "-c", "a.c", env={"CCACHE_PREFIX": "governor-run"})
    [job] = until(plain.jobs).values()
    assert "-c" in job["argv"]
    plain.ask("thaw", job["id"])
    assert plain.finish(compile) == [0]
