"""Runs the docs' examples. A `console` block shows output or needs root, and is not run."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from governor.cli.app import app
from governor.config import loading
from governor.core.settings import Settings
from tests.conftest import need_programs
from tests.installation import CHECKOUT
from tests.machine import ROOMY

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
PROJECT = {
    "a.c": "int main(void) { return 0; }\n",
    "Makefile": "a: a.o\nclean:\n\trm -f a a.o\n",
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(a C)\nadd_executable(a a.c)\n",
    "Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"\n[[bin]]\nname = "a"\npath = "a.rs"\n',
    "a.rs": "fn main() {}\n",
}


def examples(language):
    for page in PAGES:
        if page.name not in ("benchmarks.md", "vm.md"):  # their commands take minutes
            blocks = re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
            blocks = [block for block in blocks if "snakemake" not in block]  # it has its own tests
            yield from (pytest.param(b, id=f"{page.stem}-{n}") for n, b in enumerate(blocks, 1))


@pytest.mark.parametrize("script", list(examples("sh")))
def test_a_shell_example_runs(plain, script):
    need_programs("cc", *re.findall(r"\b(make|cmake|ninja|cargo|ccache|jq)\b", script))
    settings = {Path(plain.env["HOME"], ".config/governor/config.toml"): f"limit = {ROOMY}"}
    for name, content in (PROJECT | settings).items():
        (plain.work / name).parent.mkdir(parents=True, exist_ok=True)
        (plain.work / name).write_text(content)
    assert "governor:" not in plain.run("bash", "-ec", script, patience=2).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_are_only_shown_exist(page):
    for line in re.findall(r"(?m)^\$ (?:sudo )?governor (.*)", page.read_text()):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context("governor", words).args == []


@pytest.mark.parametrize("content", list(examples("toml")))
def test_a_config_example_loads(tmp_path, content):
    (tmp_path / "config.toml").write_text(content)
    assert loading.load(tmp_path / "config.toml", True, {}) != Settings()


@pytest.mark.parametrize(
    "page", sorted({*CHECKOUT.glob("*.md"), *PAGES}), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_changelog_begins_with_this_version(plain):
    [first, *_] = re.findall(r"(?m)^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text())
    assert plain.governor("--version").stdout == f"governor {first}\n"
