"""The governor, driven through its commands as a user would."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.report import Unavailable
from benchmarks.sandbox import PATIENCE_S, Command, Sandbox

CHECKOUT = Path(__file__).resolve().parent.parent
BESIDE_PYTHON = Path(sys.executable).with_name("governor")
FREEZERS = ("cgroup", "signal")


@dataclass
class Governor:
    box: Sandbox
    command: Path = BESIDE_PYTHON

    def __post_init__(self) -> None:
        if not self.command.exists():
            raise Unavailable(f"there is no {self.command}; `make bench` installs it")

    def __call__(self, *arguments: Command) -> str:
        return self.box.run(self.command, *arguments)

    def queue(self) -> list[dict[str, Any]]:
        return json.loads(self("queue", "--json"))

    def status(self) -> dict[str, Any]:
        return json.loads(self("ctl", "status", "--json"))

    def wrap(self, name: str) -> Path:
        self("wrap", name, "--dir", self.box.path / "shims")
        return self.box.path / "shims" / name

    def start(self, *flags: str, config: str = "") -> subprocess.Popen[bytes]:
        """Starts a daemon that ignores the machine's config, and waits until it answers."""
        if self.box.freezer == "cgroup" and not self.box.cgroup:  # it would fall back to signals
            raise Unavailable("the cgroup freezer needs root, or a delegated cgroup v2")
        flags = "--freezer", self.box.freezer, *flags
        file = self.box.path / "config.toml"
        file.write_text(config)
        daemon = self.box.spawn(self.command, "daemon", "--config", file, *flags)

        def answers() -> bool:
            self.box.check(daemon)
            quiet = subprocess.DEVNULL
            asked = self.box.spawn(self.command, "ctl", "status", stdout=quiet, stderr=quiet)
            return asked.wait(PATIENCE_S) == 0

        self.box.wait_until(answers, "the daemon to answer")
        return daemon

    @contextmanager
    def daemon(self, *flags: str, config: str = "") -> Iterator[subprocess.Popen[bytes]]:
        daemon = self.start(*flags, config=config)
        yield daemon
        self("ctl", "stop")


def add_freezer_option(parser: argparse.ArgumentParser) -> None:
    choices = "auto", *FREEZERS
    parser.add_argument("--freezer", choices=choices, default="auto", help="for the daemon")


def need_root() -> None:
    if os.geteuid() != 0:
        raise Unavailable("only a root daemon hears of each exec; measure watch mode as root")


def install(box: Sandbox) -> Governor:
    """Builds a wheel and installs it, with bytecode, in a new venv. Needs no network."""
    venv, wheels = box.path / "venv", box.path / "wheels"
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps"]
    box.run(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", wheels, CHECKOUT)
    box.run(sys.executable, "-m", "venv", "--without-pip", venv)
    box.run(*pip, "--python", venv / "bin/python", "install", *offline, *wheels.iterdir())
    # The dependencies are borrowed from this interpreter, behind the new package on the path.
    site_packages = next(venv.glob("lib/python*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return Governor(box, venv / "bin/governor")
