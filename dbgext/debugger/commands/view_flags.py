"""The flags that say how to read a TENSOR. Loading the extension imports this, so it imports little."""

from __future__ import annotations

import math
import re

from dbgext.debugger.commands.words import Names, Parser, deferred
from dbgext.support.errors import DbgextError
from dbgext.support.lists import list_items, literal_or_text

_LAYOUTS = ("nchw", "nhwc", "ncdhw", "ndhwc", "oihw", "hwio", "nChw8c", "nChw16c", "OIhw8i8o", "OIhw16i16o")
DTYPE_NAMES = Names(deferred("tensor.dtypes", "dtype_names"))


def _sizes(text: str) -> tuple[int | str, ...]:
    """Numbers, or expressions for them."""
    items = [literal_or_text(item) for item in list_items(text)]
    if len(items) == 1 and isinstance(items[0], str) and re.fullmatch(r"-?\d+(\s*[ xX]\s*-?\d+)+", items[0]):
        return tuple(map(int, re.findall(r"-?\d+", items[0])))
    if "" in items:
        raise DbgextError(f"'{text}' is not a list of sizes", "write it as 64,3,7,7")
    return tuple(items)


def _index(text: str) -> tuple[str, ...]:
    items = list_items(text)
    if not items or "" in items or items.count("...") > 1:
        raise DbgextError(f"'{text}' is not an index", "write it as in NumPy, such as 0,:,2:5")
    return tuple(items)


def number_or_text(text: str) -> float | str:
    """Return a finite number, or else the text, which is an expression."""
    try:
        number = float(text)
    except ValueError:
        return text
    if not math.isfinite(number):
        raise DbgextError(f"'{text}' is not a finite number", "write it as 0.5 or 1e-3")
    return number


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
    add("--field", metavar="MEMBER", help="of a container of structs, this member of each")
    add("--slice", dest="part", type=_index, metavar="INDEX", help="NumPy indexing, such as 0,:,2:pos+1")
    add(
        "--scale",
        type=number_or_text,
        metavar="S",
        help="dequantise as (q - Z) * S; S may be an array or a pointer",
    )
    add("--zero-point", type=number_or_text, metavar="Z", help="the Z of that formula, likewise")
    add("--axis", type=literal_or_text, metavar="N", help="there is an S and a Z for each index of this axis")
    add("--group", type=_sizes, metavar="SIZES", help="or for each run, or block, of this many elements")


add_view_flags(VIEW_PARSER := Parser("TENSOR"))
VIEW_FLAGS = VIEW_PARSER.flags()
