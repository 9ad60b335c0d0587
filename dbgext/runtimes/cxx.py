"""Plain C++: numbers, arrays, and the containers and smart pointers of libstdc++ and libc++."""

from __future__ import annotations

import re

from dbgext.errors import DbgextError
from dbgext.host.base import optimised_out
from dbgext.host.values import Type, Value, find_field, nested_members
from dbgext.native.demangle import template_name
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import TensorView

_SMART_POINTERS = ("std::shared_ptr", "std::unique_ptr", "c10::intrusive_ptr", "boost::shared_ptr")
_POINTER_MEMBERS = ("_M_ptr", "_M_head_impl", "__ptr_", "__value_", "target_", "px")
_UNSIZED = (1 << 64) - 1  # std::dynamic_extent

# Wrapper structs and typedefs, by their name in lower case and without namespace or underscores.
_NAMED_NUMBERS = {
    **dict.fromkeys(("half", "float16", "fp16", "ggmlfp16", "ggmlhalf"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16", "ggmlbf16"), "bfloat16"),
    **{name.replace("_", ""): name for name in DTYPES if name.startswith("float8")},
    "float8e4m3": "float8_e4m3fn",
}


def number_type(element: Type) -> DType | None:
    for name in element.names:
        plain = template_name(name).rpartition("::")[2].lower().removesuffix("_t").replace("_", "")
        if plain in _NAMED_NUMBERS and DTYPES[_NAMED_NUMBERS[plain]].size == element.size:
            return DTYPES[_NAMED_NUMBERS[plain]]
        if plain == "complex" and re.search(r"<(float|double|.*(Half|[^b]float16))>$", name):
            return DTYPES.get(f"complex{8 * element.size}")
    kind = element.kind
    if kind == "enum":
        kind = "int" if element.size > 1 else "uint"
    if kind == "complex" and "int" in element.names[-1]:
        return None
    return DTYPES.get("bool" if kind == "bool" else f"{kind}{8 * element.size}")


def array_layout(element: Type) -> tuple[tuple[int, ...], DType | None, Type]:
    """The shape of nested C arrays and std::arrays, and what they hold in the end."""
    shape = []
    while True:
        if template_name(element.names[-1]) == "std::array":
            member = find_field(element, "_M_elems") or find_field(element, "__elems_")
            if member is None or member.type.size != element.size:
                break
            element = member.type
        if element.kind != "array" or element.target.size == 0:
            break
        shape.append(element.size // element.target.size)
        element = element.target
    return tuple(shape), number_type(element), element


def _member(value: Value, *names: str) -> Value | None:
    return next((member for name, member in nested_members(value) if name in names), None)


def pointer_inside(value: Value) -> Value | None:
    """The raw pointer of a smart pointer, or of a handle whose first member is one."""
    for name, member in nested_members(value):
        # A unique_ptr keeps its deleter, which may be a function pointer, under the same name.
        if name in _POINTER_MEMBERS and member.type.kind == "pointer" and member.type.target.kind != "other":
            return member
    return None


def is_smart_pointer(holder: Type) -> bool:
    return template_name(holder.names[-1]) in _SMART_POINTERS


def _sequence(address: int, count: int, element: Type, type_name: str) -> TensorView:
    shape, dtype, innermost = array_layout(element)
    if dtype is None:
        raise DbgextError(
            f"{type_name} holds {innermost.names[-1]}, which is not a number",
            "pick one element, or give a pointer with --shape and --dtype",
        )
    return TensorView(
        address, (count, *shape), dtype, allocation_size=count * element.size, type_name=type_name
    )


def repeated(first: Value, count: int) -> TensorView:
    """GDB's `first@count`."""
    if first.address is None:
        raise DbgextError("the left side of @ is not in memory", "write it as p[0]@N")
    return _sequence(first.address, count, first.type, "array")


def _vector(value: Value, name: str) -> TensorView | None:
    if re.match(r"[\w:]+<bool\b", value.type.names[-1]):
        raise DbgextError("std::vector<bool> packs bits and cannot be read", "use a vector of uint8_t")
    begin, end = _member(value, "_M_start", "__begin_"), _member(value, "_M_finish", "__end_")
    if begin is None or end is None or begin.type.target.size == 0:
        return None
    count, remainder = divmod(end.integer() - begin.integer(), begin.type.target.size)
    if count < 0 or remainder or (count and not begin.integer()):
        raise DbgextError("the vector's bounds are garbage", "it may be freed or not yet constructed")
    return _sequence(begin.integer(), count, begin.type.target, name)


def _span(value: Value, name: str) -> TensorView | None:
    data = _member(value, "_M_ptr", "__data_")
    size = _member(value, "_M_extent_value", "__size_")
    extent = re.search(r"(\d+)[uUlL]*\s*>$", value.type.names[-1])
    if data is not None and extent and int(extent[1]) != _UNSIZED:
        return _sequence(data.integer(), int(extent[1]), data.type.target, name)
    if data is not None and size is not None:
        return _sequence(data.integer(), size.integer(), data.type.target, name)
    return None


def container_view(value: Value) -> TensorView | None:
    """None when the value is not a number, an array or a standard container."""
    name = template_name(value.type.names[-1])
    if name == "std::vector":
        return _vector(value, name)
    if name == "std::span":
        return _span(value, name)
    shape, dtype, _ = array_layout(value.type)
    if not shape and dtype is None:
        return None
    address = value.address
    if address is None:
        raise optimised_out("its storage")
    view = _sequence(address, 1, value.type, "array" if value.type.kind == "array" else name)
    return view.sliced((0,))
