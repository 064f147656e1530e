"""Keeping our header out of the dependency file that ccache's preprocessor run may write."""

import os
import re
import sys
from contextlib import suppress


def dependency_file(arguments: list[bytes]) -> bytes | None:
    """ccache passes these options to its preprocessor only under CCACHE_NOCPP2."""
    for argument, following in zip(arguments, [*arguments[1:], b""], strict=True):
        if found := re.fullmatch(rb"-MF(.*)|-Wp,-MM?D,([^,]+)", argument):
            return found[1] or found[2] or following
    return None


def remove_afterwards(header: bytes, path: bytes) -> None:
    """Return in a child, which goes on to be the preprocessor. The parent then edits the file."""
    child = os.fork()
    if not child:
        return
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    name = re.escape(header.replace(b" ", b"\\ "))
    with suppress(OSError), open(path, "r+b") as file:
        content = re.sub(rb"(?m)^\n?%s:\n|(?: \\\n)? %s(?=\s)" % (name, name), b"", file.read())
        file.seek(0)
        file.write(content)
        file.truncate()
    sys.exit(status if status >= 0 else 128 - status)
