"""A call stack with its lines of source."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from typing import TextIO

from dbgext.errors import printable
from dbgext.runs.dump import SourceLine
from dbgext.runs.record import Record

_LONGEST_CODE = 200


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def stack_of(record: Record) -> list[SourceLine]:
    """The line that a recording kept, with its text if the file is on this machine."""
    file, _, number = (record.source or "").rpartition(":")
    if not (file and number.isdecimal()):
        return []
    code = linecache.getline(os.path.abspath(file), int(number)) if os.path.isfile(file) else ""
    return [SourceLine(file, int(number), code.strip())]


def _highlighted(code: str, file: str) -> str:
    from pygments import highlight  # slow to import
    from pygments.formatters import TerminalFormatter
    from pygments.lexers import get_lexer_for_filename
    from pygments.util import ClassNotFound

    try:
        return str(highlight(code, get_lexer_for_filename(file), TerminalFormatter())).rstrip("\n")
    except ClassNotFound:
        return code


def stack_lines(stack: Sequence[SourceLine], is_coloured: bool) -> Iterator[str]:
    """Outermost call first, as in a Python traceback."""
    for line in stack:
        place, code = printable(line.place), printable(line.code.expandtabs(4)[:_LONGEST_CODE])
        if is_coloured:
            place, code = (
                f"\x1b[{1 if line.is_users else 2}m{place}\x1b[0m",
                code and _highlighted(code, line.file),
            )
        yield f"{'>' if line.is_users else ' '} {place}"
        if code:
            yield f"      {code}"
