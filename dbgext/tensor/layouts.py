"""Layout tags such as nhwc, nChw8c and aBcd16b, and the strides and blocks that they stand for."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Sequence
from dataclasses import replace

from dbgext.support.errors import DbgextError
from dbgext.tensor.view import Blocking, TensorView, shape_text

InnerBlocks = Sequence[tuple[int, int]]  # (axis, length), outermost first, as oneDNN lists them

# Each family's letters in logical order. A tag uses the first family that has all its letters.
_FAMILIES = ("ncdhw", "goidhw", "tnc", "ldigo", "x")
_SYNONYMS = {"ncl": "ncw", "nlc": "nwc"}
_TAG = re.compile(r"([A-Za-z]+)((?:[1-9][0-9]{0,12}[a-z]){0,12})")  # oneDNN too has at most 12 blocks


def blocking_for(rank: int, inner: InnerBlocks, starts: Sequence[int] = ()) -> tuple[Blocking | None, ...]:
    levels: list[list[tuple[int, int]]] = [[] for _ in range(rank)]
    stride = 1
    for axis, length in reversed(inner):
        levels[axis].append((length, stride))
        stride *= length
    return tuple(
        Blocking(tuple(found), starts[axis] if starts else 0) if found else None
        for axis, found in enumerate(levels)
    )


def _logical_letters(letters: str) -> str | None:
    generic = string.ascii_lowercase[: len(letters)]
    if sorted(letters) == list(generic):
        return generic
    for family in _FAMILIES:
        if len(set(letters)) == len(letters) and set(letters) <= set(family):
            return "".join(letter for letter in family if letter in letters)
    return None


def _parse_tag(tag: str) -> tuple[list[int], InnerBlocks]:
    """The axes from outermost to innermost, and the inner blocks."""
    spelled = tag if any(map(str.isdigit, tag)) else _SYNONYMS.get(tag.lower(), tag.lower())
    match = _TAG.fullmatch(spelled)
    if match and (logical := _logical_letters(match[1].lower())):
        blocks = re.findall(r"(\d+)([a-z])", match[2])
        if all(letter in logical for _, letter in blocks):
            order = [logical.index(letter) for letter in match[1].lower()]
            return order, [(logical.index(letter), int(length)) for length, letter in blocks]
    raise DbgextError(f"unknown layout '{tag}'", "use a tag such as nhwc, nChw8c, OIhw8i8o or aBcd16b")


def with_layout(view: TensorView, tag: str) -> TensorView:
    """The same logical shape over memory that is ordered as `tag` says."""
    order, inner = _parse_tag(tag)
    if len(order) != len(view.shape):
        raise DbgextError(
            f"layout {tag} has {len(order)} axes but the shape is {shape_text(view.shape)}",
            "give --shape in logical order, such as N,C,H,W",
        )
    blocking = blocking_for(len(order), inner)
    strides = [0] * len(order)
    stride = math.prod(length for _, length in inner)
    for axis in reversed(order):
        strides[axis] = stride
        block = blocking[axis]
        stride *= max(1, -(-view.shape[axis] // (block.length if block else 1)))
    return replace(view, strides=tuple(strides), blocking=blocking, layout_name=tag)


def blocked_tag(strides: Sequence[int], inner: InnerBlocks) -> str:
    """oneDNN's generic name for a blocked layout, such as aBcd8b."""
    blocked = {axis for axis, _ in inner}
    letters = string.ascii_lowercase
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    outer = "".join(letters[axis].upper() if axis in blocked else letters[axis] for axis in order)
    return outer + "".join(f"{length}{letters[axis]}" for axis, length in inner)


def describe_layout(view: TensorView) -> str:
    if any(view.blocking):
        return view.layout_name or "blocked"
    if view.is_dense or view.size == 0:
        return "contiguous"
    if len(view.shape) in (4, 5):
        channels_last = with_layout(view, "nhwc" if len(view.shape) == 4 else "ndhwc")
        pairs = zip(view.shape, view.strides, channels_last.strides)
        if all(size == 1 or stride == expected for size, stride, expected in pairs):
            return channels_last.layout_name
    return f"strides {shape_text(view.strides)}"
