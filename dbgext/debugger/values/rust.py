"""Rust's vectors, slices and shared pointers."""

from __future__ import annotations

import re

from dbgext.debugger.host.values import Value, find_member, nested_members
from dbgext.support.debug_types import Type, find_field
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError

VECTOR = "alloc::vec::Vec"
_SHARED = ("alloc::rc::Rc", "alloc::sync::Arc")
_SLICE = re.compile(r"(&(mut )?|\*(const|mut) |alloc::boxed::Box<)\[")
_SHARED_SLICE = re.compile(r"\*(const|mut) alloc::\w+::\w+<\[")
_LARGEST = 1 << 47  # bytes


def _raw_pointer(value: Value) -> Value | None:
    """Return the pointer inside the wrappers, which differ between releases. A slice's is a struct."""
    is_raw = (each for _, each in nested_members(value) if each.type.kind == "pointer" or _is_wide(each.type))
    return next(is_raw, None)


def _is_wide(holder: Type) -> bool:
    return holder.kind == "struct" and find_field(holder, "data_ptr") is not None


def is_shared(holder: Type) -> bool:
    """Return whether it is an Rc or an Arc of anything but a slice."""
    return template_name(holder.names[-1]) in _SHARED and holder.size == 8


def shared_content(value: Value) -> Value | None:
    pointer = _raw_pointer(value)
    return find_member(pointer.dereference(), "value", "data") if pointer else None


def _checked(
    data: Value | None, length: Value | None, element: Type | None, offset: int = 0
) -> tuple[int, int, Type] | None:
    if not (data and length and element and element.size):
        return None
    if not data.integer() or length.integer() * element.size > _LARGEST:
        raise DbgextError("its pointer or its length is garbage", "it may be dropped or not yet made")
    return data.integer() + offset, length.integer(), element


def items_of(value: Value) -> tuple[int, int, Type] | None:
    """Return the address, count and type of the items of a Vec or a slice, however that is owned."""
    holder, name = value.type, template_name(value.type.names[-1])
    if holder.kind != "struct":
        return None
    if name == VECTOR:  # its pointer is one to bytes
        return _checked(_raw_pointer(value), find_member(value, "len"), holder.argument(0))
    if _SLICE.match(holder.names[-1]) and (data := find_member(value, "data_ptr")):
        return _checked(data, find_member(value, "length"), data.type.target)
    wide = _raw_pointer(value) if name in _SHARED else None
    if wide and _SHARED_SLICE.match(wide.type.names[-1]) and (data := find_member(wide, "data_ptr")):
        first = find_field(data.type.target, "value") or find_field(data.type.target, "data")
        return _checked(data, find_member(wide, "length"), first.type, first.offset) if first else None
    return None
