"""Putting a job's values into its command, so that they stay text."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from governor.batch.job_file import MAX_BYTES, MAX_LINE
from governor.batch.run import variables
from governor.batch.store.job import Values
from governor.core.errors import Problem

SHELLS = (b"sh", b"bash", b"rbash", b"dash", b"zsh", b"ksh", b"fish")
TAKES_ARGUMENT = rb"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file"  # as in -o pipefail
PLAIN = re.compile(rb"[\w@%+=:,./\x80-\xff-]+")  # no shell makes anything of these
# The parts of a script after which we know which quote is open, if any. They leave out comments,
# here-documents, arithmetic, backquotes and whatever nests inside double quotes.
EXPANSION = rb"\$[\w?#@*]|\$\{\w+\}"
IN_DOUBLE = rb"""(?:[^"`\\$]|\\.|%s)*+""" % EXPANSION
OUTSIDE = rb"""[^'"`\\$#<(]|\\.|<(?!<)|\$?\((?!\()|%s|'[^']*+'|"%s\"""" % (EXPANSION, IN_DOUBLE)
UNDERSTOOD = rb"""(?s)(?:%s)*+(?:(')[^']*+|(")%s)?""" % (OUTSIDE, IN_DOUBLE)


def _base(path: bytes) -> bytes:
    return os.path.basename(path.rstrip(b"/"))


PARTS: dict[bytes, Callable[[bytes], bytes]] = {
    b"": lambda value: value,
    b".": lambda value: os.path.splitext(value)[0],
    b"/": _base,
    b"/.": lambda value: os.path.splitext(_base(value))[0],
    b"//": lambda value: os.path.dirname(value.rstrip(b"/") or value) or b".",
}


class Slot(NamedTuple):
    name: bytes
    part: bytes
    is_in_script: bool
    open_quote: bytes | None  # in a script: what is open here, or None if we cannot tell

    def fill(self, values: Values) -> bytes:
        value = PARTS[self.part](values[self.name])
        if not self.is_in_script or PLAIN.fullmatch(value):
            return value
        if self.open_quote is None:
            braces = (b"{%s%s}" % (self.name, self.part)).decode()
            cause = (
                f"{os.fsdecode(value)!r} cannot be quoted there so that no shell runs it as code"
            )
            remedy = f"give {braces} after the script, as in sh -c 'echo \"$1\"' sh {braces}"
            raise Problem(f"--array: {cause}; {remedy}", status=2)
        return self.open_quote + os.fsencode(shlex.quote(os.fsdecode(value))) + self.open_quote


def _scripts(argv: list[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the index of the script of each `sh -c`, and the shell's name."""
    shell, has_script = b"", False
    for index, (before, word) in enumerate(pairwise([b"", *argv])):
        if shell and (word.startswith((b"-", b"+")) or re.fullmatch(TAKES_ARGUMENT, before)):
            has_script |= bool(re.fullmatch(rb"-[a-zA-Z]*c[a-zA-Z]*|--command", word))
            continue
        if has_script:
            yield index, shell
        shell, has_script = name if (name := _base(word)) in SHELLS else b"", False


def _open_quote(before: bytes, shell: bytes) -> bytes | None:
    found = re.fullmatch(UNDERSTOOD, before) if shell != b"fish" else None  # it quotes otherwise
    if not (found and found.lastindex):
        return found and b""
    # Several words in one pair of quotes may be a script in turn, as for `trap`.
    return (
        None
        if re.search(rb"[\s;&|<>]", before[found.end(found.lastindex) :])
        else found[found.lastindex]
    )


class Template:
    """A command with braces that name arrays. Any other brace stays as it is."""

    def __init__(self, argv: list[bytes], names: Collection[bytes]) -> None:
        named = b"|".join(rb"%s(?<!\$\{%s)" % (name, name) if name else b"" for name in names)
        braces = re.compile(rb"\{(%s)(\.|/|/\.|//|)\}" % named)  # but `${lr}` is a shell's own
        scripts = dict(_scripts(argv))
        self.words: list[list[bytes | Slot]] = []
        self.used = {name for name in names if any(variables.index(name) in w for w in argv)}
        for index, word in enumerate(argv):
            pieces, at, shell = list[bytes | Slot](), 0, scripts.get(index)
            for found in braces.finditer(word):
                quote = _open_quote(word[: found.start()], shell) if shell else None
                pieces += word[at : found.start()], Slot(found[1], found[2], bool(shell), quote)
                at = found.end()
                self.used.add(found[1])
            self.words.append([*pieces, word[at:]])
        self.unused = [name for name in names if name and name not in self.used]
        if self.unused and b"" not in names and any(b"{}" in word for word in argv):
            name = self.unused[0].decode()
            raise Problem(f"--array: this array has a name, so write {{{name}}} for {{}}", status=2)

    def commands(self, jobs: list[Values]) -> list[list[bytes]]:
        commands, size = [], 0
        for values in jobs:
            argv = [
                b"".join([each.fill(values) if isinstance(each, Slot) else each for each in word])
                for word in self.words
            ]
            size += sum(map(len, argv)) + sum(map(len, values.values()))
            if size > MAX_BYTES or max(map(len, argv)) > MAX_LINE:
                limits = f"{MAX_BYTES >> 20} MiB, or 128 KiB in one argument"
                raise Problem(f"--array: the commands come to more than {limits}", status=2)
            commands.append(argv)
        return commands
