"""The flags that say how to read a TENSOR. Loading the extension imports this, so it imports little."""

from __future__ import annotations

import math
import re

from dbgext.debugger.commands.words import Names, Parser, deferred
from dbgext.support.errors import DbgextError

_LAYOUTS = ("nchw", "nhwc", "ncdhw", "ndhwc", "oihw", "hwio", "nChw8c", "nChw16c", "OIhw8i8o", "OIhw16i16o")
DTYPE_NAMES = Names(deferred("tensor.dtypes", "dtype_names"))


def _sizes(text: str) -> tuple[int | str, ...]:
    """Numbers, or expressions for them."""
    inner = text.strip()
    inner = (inner[1:-1] if inner[:1] + inner[-1:] in ("[]", "()", "{}") else inner).strip().removesuffix(",")
    if re.fullmatch(r"-?\d+(\s*[ xX]\s*-?\d+)+", inner):
        return tuple(map(int, re.findall(r"-?\d+", inner)))
    items = [item.strip() for item in inner.split(",")] if inner else []
    if "" in items:
        raise DbgextError(f"'{text}' is not a list of sizes", "write it as 64,3,7,7")
    return tuple(int(item) if re.fullmatch(r"-?\d+", item) else item for item in items)


def _index_item(text: str) -> int | slice | None:
    if text == "...":
        return None
    if ":" not in text:
        return int(text)
    item = slice(*(int(part) if part.strip() else None for part in text.split(":")))
    item.indices(1)  # refuses a step of 0
    return item


def _index(text: str) -> tuple[int | slice | None, ...]:
    try:
        index = tuple(_index_item(part.strip()) for part in text.strip("[]() ").removesuffix(",").split(","))
        if index.count(None) <= 1:
            return index
    except (ValueError, TypeError):
        pass
    raise DbgextError(f"'{text}' is not an index", "write it as in NumPy, such as 0,:,2:5")


def finite_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise DbgextError(f"'{text}' is not a finite number", "write it as 0.5 or 1e-3")


def add_layout_flag(parser: Parser) -> None:
    text = "the memory order, such as nhwc or nChw8c; --shape stays logical"
    parser.add_argument("--layout", metavar="TAG", offers=_LAYOUTS, help=text)


def add_view_flags(parser: Parser) -> None:
    add, dtype = parser.add_argument, deferred("tensor.dtypes", "dtype_named")
    libraries = Names(deferred("debugger.values.libraries", "readable_by_address"))
    add("--shape", type=_sizes, metavar="SIZES", help="such as 64,3,7,7, for a bare pointer or address")
    add("--dtype", type=dtype, metavar="TYPE", offers=DTYPE_NAMES, help="such as f32, bf16 or i8")
    add("--strides", type=_sizes, metavar="SIZES", help="in elements")
    add_layout_flag(parser)
    text = "the expression is the address of a tensor of paddle, torch, ggml, ..."
    add("--as", dest="runtime", type=str.lower, choices=libraries, metavar="LIBRARY", help=text)
    add("--slice", dest="index", type=_index, metavar="INDEX", help="NumPy indexing, such as 0,:,2:5")
    add("--scale", type=finite_number, metavar="S", help="dequantise as (q - Z) * S")
    add("--zero-point", type=finite_number, metavar="Z", help="the Z of that formula")


add_view_flags(VIEW_PARSER := Parser("TENSOR"))
VIEW_FLAGS = VIEW_PARSER.flags()
