"""The error for a type that no adapter knows, with a guess at the line that would describe it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from dbgext.debugger.values import cxx
from dbgext.support.debug_types import Field, Type
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError

_MAX_LISTED = 12
# From the outermost axis. Short names suggest a network's planes, and long ones an image's pixels.
_SIZES = ("n|batch|num", "c", "d|depth", "h|height|n?rows?", "w|width|n?col(umn)?s?", "channels?")
_PITCH = r"pitch|step|ld|(row_?)?stride"


def _plain(field: Field) -> str:
    return re.sub(r"^(m_|_+)|_+$", "", field.name).lower()


def _named(fields: list[Field], pattern: str) -> list[Field]:
    return [field for field in fields if re.fullmatch(pattern, _plain(field))]


def _element(holder: Type) -> Type | None:
    if holder.kind in ("pointer", "array"):
        return holder.target
    is_container = template_name(holder.names[-1]) in ("std::vector", "std::array", "std::span")
    element = holder.argument(0) if is_container or cxx.is_smart_pointer(holder) else None
    return element.target if element and element.kind == "array" else element


def _list_of(field: Field, numbers: list[Field]) -> str:
    ranks = _named(numbers, r"rank|n_?dims?|num_?dims|nd|dims")
    is_sized = template_name(field.type.names[-1]) == "std::vector"
    return f"{field.name}[0]@{ranks[0].name}" if ranks and not is_sized else field.name


def _proposal(name: str, fields: list[Field]) -> str:
    numbers = [field for field in fields if field.type.kind in ("int", "uint")]
    elements = {field.name: element for field in fields if (element := _element(field.type))}
    lists = [field for field in fields if field.name in elements]
    shapes, strides = _named(lists, r"shape|dims?|sizes?|extents?|ne"), _named(lists, r"strides?")
    buffers = _named(lists, r".*(data|ptr|buf|values|storage).*") or [
        field for field in lists if elements[field.name].kind in ("float", "void")
    ]
    buffers = buffers or [field for field in lists if field not in shapes + strides]
    sizes = [field for pattern in _SIZES for field in _named(numbers, pattern)] or _named(
        numbers, r"size|count|length|len"
    )
    shape = _list_of(shapes[0], numbers) if shapes else ",".join(field.name for field in sizes)
    line = f"tensor-type {name} --data {buffers[0].name if buffers else 'MEMBER'} --shape {shape or 'SIZES'}"
    line += f" --strides {_list_of(strides[0], numbers)}" if strides else ""
    if (pitches := _named(numbers, _PITCH)) and not strides:
        line += (
            f" --strides {pitches[0].name},1"
            if len(sizes) == 2
            else f" --strides STRIDES_WITH_{pitches[0].name}"
        )
    return line + (" --dtype TYPE" if buffers and elements[buffers[0].name].kind == "void" else "")


def _order_warning(fields: list[Field]) -> str:
    """No member says whether rows or columns lie side by side."""
    rows, columns = _named(fields, r"(n|num)?_?rows?"), _named(fields, r"(n|num)?_?col(umn)?s?")
    if not (rows and columns):
        return ""
    pitch = (_named(fields, _PITCH) or rows)[0].name
    return f"it is taken as row-major, so use `--strides 1,{pitch}` if it is column-major; "


class UnknownType(DbgextError):
    def __init__(self, holder: Type, described: Iterable[str]) -> None:
        name, fields = template_name(holder.names[-1])[:120], cxx.all_fields(holder)
        listed = (
            f" (its members are {', '.join(field.name for field in fields[:_MAX_LISTED])})" if fields else ""
        )
        hint = "give its data pointer with --shape and --dtype"
        if near := next((each for each in described if name.endswith(f"::{each}")), None):
            hint = f"describe it by its whole name, not as {near}"
        elif fields and not name.startswith(("std::", "Eigen::", "arma::")):
            hint = f"{_order_warning(fields)}check this guess and run it: {_proposal(name, fields)}"
        super().__init__(f"{name} is not a known tensor type{listed}", hint)
