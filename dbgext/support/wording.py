"""Small pieces of text that messages and reports share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from dbgext.support.errors import printable

MOST_LISTED = 5


def finite(value: float | None) -> float | None:
    """Strict JSON has no NaN or Inf."""
    return value if value is not None and math.isfinite(value) else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + (", ..." if len(names) > MOST_LISTED else "")


def aligned(rows: Sequence[Sequence[str]], widest: int) -> Iterator[str]:
    """In columns. A cell wider than `widest` shifts only its own row."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), widest) for column in zip(*cells)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def size_text(size: int) -> str:
    """Return a number of bytes as a text such as "1.5 GiB"."""
    power = min(max((size.bit_length() - 1) // 10, 1), 4)
    number = size / 1024**power
    return f"{number:.{int(number < 10)}f} {'KMGT'[power - 1]}iB"
