"""Parts: what a tensor expands to in an IDE.

Both debuggers can only show values of the program's language. So a part travels as a made-up value that
holds its number, in an array type that no program is likely to have, and a formatter looks it up again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from dbgext.debugger.host.values import Value

TOKEN_RANK = 3  # a token is an unsigned 64-bit [1][1][1]
_MOST_KEPT = 100_000


class Part(NamedTuple):
    name: str
    text: Callable[[], str]
    parts: Callable[[], list[Part]] | None = None


class Formatter(NamedTuple):
    """None of these raises."""

    accepts: Callable[[str], bool]  # takes the name of a struct
    base_of: Callable[[str], str | None]  # the tensor class that such a struct derives from
    summarise: Callable[[Value], str]
    expand: Callable[[Value], list[Part]]


_parts: dict[int, Part] = {}
_numbers = itertools.count(0xDB6E << 48)


def number_for(part: Part) -> int:
    if len(_parts) == _MOST_KEPT:
        del _parts[next(iter(_parts))]
    number = next(_numbers)
    _parts[number] = part
    return number


def part_numbered(number: int) -> Part | None:
    return _parts.get(number)
