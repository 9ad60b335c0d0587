"""The numbers of a call that is followed on paper, which remember the pointer that they come from.

A pointer carries a tag far above its 64 bits. Adding an offset keeps the tag, subtracting two pointers into
one buffer cancels it, and all other arithmetic drops it. None stands for a number that is not known.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from dbgext.support.errors import DbgextError

Number = Optional[int]

WORD = (1 << 64) - 1
MASKS = {size: (1 << 8 * size) - 1 for size in range(1, 9)}
_TAG_SHIFT = 128
_ADDRESSES = range(1 << 22, 1 << 47)


class CannotFollow(DbgextError):
    """What a call reads and writes cannot be worked out. The cause begins with "it"."""


@dataclass(eq=False)
class Root:
    """A pointer that the call is given, loads or allocates."""

    address: int
    holder: int | None = None  # where it was loaded from
    parent: Root | None = None  # the pointer that led there
    register: int | None = None  # or where it was on entry
    is_allocated: bool = False  # then `address` is made up


def signed(number: int, size: int) -> int:
    half = 1 << 8 * size - 1
    return (number + half & MASKS[size]) - half


def could_be_address(number: int) -> bool:
    return number in _ADDRESSES


def tag_of(number: int) -> int:
    return number + (1 << _TAG_SHIFT - 1) >> _TAG_SHIFT


class Roots:
    """The roots of one call, by their tags."""

    def __init__(self) -> None:
        self.by_tag: dict[int, Root] = {}
        self._tags: dict[tuple[int, int | None, int | None], int] = {}

    def tagged(self, root: Root) -> int:
        """Return the root's address with its tag. The same pointer from the same place has the same tag."""
        key = root.address, root.holder, root.register
        if key not in self._tags:
            # Scattered, so that a sum of some tags is not another one.
            self._tags[key] = pow(48271, len(self._tags) + 7, (1 << 61) - 1)
            self.by_tag[self._tags[key]] = root
        return root.address + (self._tags[key] << _TAG_SHIFT)

    def of(self, number: int) -> Root | None:
        return self.by_tag.get(tag_of(number))

    def retagged(self, address: int, like: int) -> int:
        return (address & WORD) + (tag_of(like) << _TAG_SHIFT)

    def nearest_below(self, address: int) -> Root | None:
        below = (each for each in self.by_tag.values() if each.address <= address)
        return max(below, key=lambda each: each.address, default=None)
