"""A call stack with its lines of source."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from dbgext.runs.dump import SourceLine
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError, printable
from dbgext.support.reading import read_text

_LONGEST_CODE = 200
_MAX_SOURCE_BYTES = 16 << 20
_SOURCE_NAME = re.compile(
    r".*\.(pyx?|[ch](c|h|pp|xx|\+\+)?|inl|[it]pp|tcc|cuh?|hip|cl|ispc|mm?|rs|go|zig|jl|f(90|95|03|08)?|s|asm)",
    re.IGNORECASE,
)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _shown(code: str) -> str:
    return printable(code[:_LONGEST_CODE].expandtabs(4))


def place_of(source: str | None) -> tuple[str, int] | None:
    found = re.fullmatch(r"(.+):([0-9]{1,9})", source or "")
    return (found[1], int(found[2])) if found else None


def quotable_lines(file: str, first: int, last: int) -> list[str]:
    """A manifest may come from anyone and reports go into bug reports, so nothing but code is quoted."""
    if first < 1 or not os.path.isfile(file) or not _SOURCE_NAME.fullmatch(os.path.realpath(file)):
        return []
    try:
        lines = read_text(file, _MAX_SOURCE_BYTES).split("\n", last)
    except (DbgextError, OSError):
        return []
    return list(map(_shown, lines[first - 1 : last]))


def stack_of(record: Record) -> list[SourceLine]:
    """The lines that a recording kept, with their text if the file is on this machine."""
    places = filter(None, map(place_of, (record.called_from, record.source, record.forward_source)))
    return [
        SourceLine(file, line, "".join(quotable_lines(file, line, line)).strip()) for file, line in places
    ]


def highlighted(code: str, file: str) -> str:
    """In the colours of the language that the file's name stands for."""
    try:
        from pygments import highlight  # slow to import
        from pygments.formatters import TerminalFormatter
        from pygments.lexers import get_lexer_for_filename
    except ImportError:  # traps need only the standard library
        return code
    try:
        return str(highlight(code, get_lexer_for_filename(file), TerminalFormatter())).rstrip("\n")
    except ValueError:  # no lexer has that name
        return code


def stack_lines(stack: Sequence[SourceLine], is_coloured: bool) -> Iterator[str]:
    """Outermost call first, as in a Python traceback."""
    for line in stack:
        place, code = printable(line.place), _shown(line.code)
        if is_coloured:
            place = f"\x1b[{1 if line.is_users else 2}m{place}\x1b[0m"
            code = code and highlighted(code, line.file)
        yield f"{'>' if line.is_users else ' '} {place}"
        if code:
            yield f"      {code}"
