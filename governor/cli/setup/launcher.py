"""Making the `governor` scripts ignore PYTHON* variables, which are meant for the jobs.

A wrong PYTHONHOME stops the interpreter before any of our code runs, so only an option in the `#!`
line helps. pip drops such options when it installs a script, so we add it ourselves.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from governor.core.programs import OWN


def harden() -> None:
    if sys.flags.ignore_environment or os.path.basename(sys.argv[0]) not in OWN:
        return
    for script in map(Path(sys.argv[0]).resolve().with_name, OWN):
        with suppress(OSError):
            first, _, rest = script.read_bytes().partition(b"\n")
            if re.fullmatch(rb"#!\S*python[\d.]*", first) and script.stat().st_uid == os.geteuid():
                from governor.jobs.spool import replace

                replace(script, first + b" -E\n" + rest, script.stat().st_mode & 0o777)
