"""Parsing text that holds numbers, with no Python code for each value."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array

_CHUNK = 1 << 16  # NumPy's buffers for it stay in the CPU's cache
_SPACE = re.compile(r"\s")
_HEX_DIGITS = np.full(256, 255, np.uint8)
_HEX_DIGITS[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        gap = _SPACE.search(text, start + _CHUNK)
        end = gap.end() if gap else len(text)
        yield text[start:end]
        start = end


def _first_bad(path: Path, text: str, word: str, what: str) -> DbgextError:
    good = re.compile(word, re.IGNORECASE | re.ASCII)
    for match in re.finditer(r"\S+", text):
        if not good.fullmatch(match[0]):
            line = text.count("\n", 0, match.start()) + 1
            is_heading = not text[: match.start()].strip()
            hint = "remove any heading" if is_heading else "the file is damaged, or holds more than numbers"
            return DbgextError(f"line {line} of {path} has {match[0][:30]!r}, which is not {what}", hint)
    return DbgextError(f"{path} holds a value that is out of range", "check --dtype")


def decimals(path: Path, text: str, element: str = "f8") -> Array:
    """The numbers between white space."""
    try:
        parts = [
            np.loadtxt([chunk.replace("\n", " ")], element, comments=None, ndmin=1)
            for chunk in _chunks(text)
            if not chunk.isspace()
        ]
    except (ValueError, OverflowError):
        if element != "f8":
            raise _first_bad(path, text, r"[-+]?\d+", "a whole number") from None
        number = r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)"
        raise _first_bad(path, text, number, "a number") from None
    return np.concatenate(parts) if parts else np.empty(0, element)


def hex_words(path: Path, text: str) -> Array:
    """Words of exactly eight digits, as int32. A shorter one is a line that was cut off."""
    data = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
    is_digit = data > ord(" ")
    edges = np.flatnonzero(np.diff(is_digit, prepend=False, append=False))
    digits = _HEX_DIGITS[data[is_digit]]
    if (edges[1::2] - edges[::2] != 8).any() or digits.max(initial=0) > 15:
        raise _first_bad(path, text, r"[0-9a-f]{8}", "eight hex digits")
    return np.asarray((digits[::2] << 4 | digits[1::2]).view(">i4").astype("i4"))
