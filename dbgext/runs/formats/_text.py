"""Text and CSV files, as Windows, editors and spreadsheets may have saved them again."""

from __future__ import annotations

import codecs
import csv
import io
from collections.abc import Callable
from pathlib import Path

from dbgext.errors import DbgextError

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEAD_BYTES = 1 << 20


def _decoded(data: bytes) -> str:
    if data.startswith(_WIDE_MARKS):
        text = data.decode("utf-16", "replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip("\x1a")


def read_text(path: Path) -> str:
    try:
        return _decoded(path.read_bytes())
    except OSError as error:
        raise DbgextError(f"cannot read {path}: {error.strerror}", "check the path") from None


def head_text(path: Path) -> str:
    with open(path, "rb") as file:
        return _decoded(file.read(_HEAD_BYTES))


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
