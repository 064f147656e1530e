"""The tests run the built wheel, installed outside the checkout where every user can read it."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parent.parent


def dependencies(name, found):
    for line in importlib.metadata.requires(name) or []:
        requirement = Requirement(line)
        wanted = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if wanted and requirement.name not in found:
            found.add(requirement.name)
            dependencies(requirement.name, found)
    return found


def _python(*arguments, cwd=CHECKOUT):
    subprocess.run([sys.executable, "-m", *arguments], cwd=cwd, check=True, umask=0o022)


def install_package(prefix, source=CHECKOUT):
    """Build a wheel of `source`, and install it in place of any other release."""
    with tempfile.TemporaryDirectory() as wheels:
        _python("hatchling", "build", "-t", "wheel", "-d", wheels, cwd=source)
        options = ["-q", "--no-deps", "--no-index", "--force-reinstall"]
        _python(
            "pip", "--python", prefix / "bin/python", "install", *options, *Path(wheels).glob("*")
        )


def install(prefix, source=CHECKOUT, also=()):
    """Needs no network: the dependencies are copied from the environment that runs the tests."""
    _python("venv", "--without-pip", prefix)
    install_package(prefix, source)
    names = set(also)
    for name in ("governor", *also):
        dependencies(name, names)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    for name in names:
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
