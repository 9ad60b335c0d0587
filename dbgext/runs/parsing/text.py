"""The lines, numbers and tables in other tools' text files."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path

from dbgext.runs.parsing.files import head_bytes
from dbgext.support.errors import DbgextError
from dbgext.support.reading import decoded, read_text

MAX_LINE = 4096  # characters that a pattern which backtracks may be tried on

_HEAD_BYTES = 1 << 20
_MOST_DIGITS = 20


def head_text(path: Path, length: int = _HEAD_BYTES) -> str:
    return decoded(head_bytes(path, length))


def integers_in(text: str) -> tuple[int, ...]:
    """One that is too long for any size or count stays so, without the cost of converting it."""
    found = re.findall(r"-?\d+", text)
    return tuple(int(each) if len(each) <= _MOST_DIGITS else 10**_MOST_DIGITS for each in found)


def csv_rows(path: Path, is_landmark: Callable[[list[str]], bool]) -> list[list[str]]:
    """The rows from the first landmark on, such as a header. It gets cells in lower case.

    The separator is the one that makes a landmark appear.
    """
    text = read_text(path)
    for separator in ",;\t|":
        try:
            table = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            rows = [[cell.strip() for cell in row] for row in table if any(map(str.strip, row))]
        except csv.Error:
            continue
        for place, row in enumerate(rows):
            if is_landmark([cell.lower() for cell in row]):
                return rows[place:]
    raise DbgextError(f"{path} does not have the expected columns", "use the file as the tool wrote it")
