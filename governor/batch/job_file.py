"""Reading the files that `submit` is given, and the commands of `--file`."""

import io
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from governor.core.errors import Problem

MAX_LINES = 100_000
MAX_BYTES = 64 * 2**20
MAX_LINE = 128 * 1024 - 1  # bytes: the kernel's limit for one argument
UTF_16 = rb"\xff\xfe|\xfe\xff|\0?(?:[^\0]\0)*?[\r\n]\0"  # its mark, or a first line with no mark


# Just enough of the shell's grammar to find a line's program. It decides nothing about how it runs.
WORD = rb"""(?:[^\s;&|<>()'"`\\]++|\\.|'[^']*+'|"(?:[^"\\]|\\.)*+")++"""
PREPARING = rb"(?:cd|conda|echo|export|mkdir|module|set|source|ulimit|umask|unset|\.)"
BEFORE_PROGRAM = (
    rb"[\s;&]++|\((?!\()|\{\s",
    rb"\w++=(?:%s)?+(?=[\s;&])" % WORD,
    rb"(?:env|exec|nice|nohup|time)\s++(?!-)",
    rb"%s(?:[\s<>]++&?%s)*+\s*+(?:;|&&)(?=\s*+[^\s#])" % (PREPARING, WORD),
)
FIRST_COMMAND = rb"(?:%s)*+(%s)(?![(`])" % (b"|".join(BEFORE_PROGRAM), WORD)
NO_PROGRAM = rb"case|coproc|eval|for|function|if|select|until|while|[0-9.]*|.*[][!#$*=?{}\\].*"


def program(line: bytes) -> bytes:
    """Name the first program of a line, after any `cd` or the like. A loop, say, is `sh`."""
    found = re.match(FIRST_COMMAND, line)
    name = found[1].rpartition(b"/")[2].translate(None, b"'\"") if found else b""
    return b"sh" if re.fullmatch(NO_PROGRAM, name) else name


def bash() -> bytes | None:
    """Return the path of bash, which is what people write their command lines for."""
    import shutil

    found = shutil.which("/bin/bash") or shutil.which("bash")
    return os.fsencode(os.path.abspath(found)) if found else None


def content_of(file: BinaryIO, name: str) -> bytes:
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise Problem(f"{name} is larger than {MAX_BYTES >> 20} MiB; split it")
    if re.match(UTF_16, content[:4096]):
        raise Problem(f"{name} has NUL bytes, as UTF-16 does; save the file as UTF-8 text")
    return content


def lines(content: bytes, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not blank, each with its number."""
    if b"\n" not in content and b"\r" in content.rstrip(b"\r"):
        raise Problem(f"the lines of {name} end in CR alone; save it with Unix line endings")
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape", newline="\n")
    for number, line in enumerate(text, 1):
        if number > MAX_LINES:
            raise Problem(f"{name} has more than {MAX_LINES:,} lines; split it")
        if (line := line.lstrip("\ufeff")).strip():  # `cat` may have joined two files
            yield number, line.rstrip("\r\n").encode(errors="surrogateescape")


def commands(file: BinaryIO, name: str) -> list[list[bytes]]:
    """Return a command for each line that is not blank or a comment."""
    found = []
    for number, script in lines(content_of(file, name), name):
        if b"\0" in script:
            raise Problem(f"line {number} of {name} has a NUL byte; save the file as UTF-8 text")
        if len(script) > MAX_LINE:
            raise Problem(f"line {number} of {name} is 128 KiB or longer; put it in a script")
        if not script.lstrip().startswith(b"#"):
            found.append([b"/bin/sh", b"-c", script])
    if not found:
        raise Problem(f"{name} has no commands; write one on each line")
    return found
