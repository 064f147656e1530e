"""The tests run the built wheel, installed outside the checkout where every user can read it."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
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


def install(prefix):
    """Needs no network: the dependencies are copied from the environment that runs the tests."""

    def python(*arguments):
        subprocess.run([sys.executable, "-m", *arguments], cwd=CHECKOUT, check=True, umask=0o022)

    python("venv", "--without-pip", prefix)
    python("hatchling", "build", "-t", "wheel", "-d", prefix / "dist")
    [wheel] = (prefix / "dist").iterdir()
    python(
        "pip", "--python", prefix / "bin/python", "install", "-q", "--no-deps", "--no-index", wheel
    )
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    for name in dependencies("governor", set()):
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
