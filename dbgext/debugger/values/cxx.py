"""Plain C++: numbers, arrays, and the containers and smart pointers of libstdc++ and libc++."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from dbgext.debugger.host.values import Value, find_member, nested_members
from dbgext.debugger.values import rust
from dbgext.native.process import Process
from dbgext.native.stl import read_string
from dbgext.support.debug_types import Field, Type, find_field
from dbgext.support.demangle import template_name, template_numbers
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import TensorView, dense_strides

_SMART_POINTERS = (
    *("std::shared_ptr", "std::unique_ptr", "c10::intrusive_ptr", "boost::shared_ptr"),
    *("__gnu_cxx::__normal_iterator", "std::__wrap_iter"),
)
_POINTER_MEMBERS = ("_M_ptr", "_M_head_impl", "__ptr_", "__value_", "target_", "px", "_M_current", "__i_")
RESIZABLE = ("std::vector", "std::valarray", rust.VECTOR)
_PAIR_CLASSES = ("std::pair", "std::__pair_base")
_SPANS = ("std::span", "c10::ArrayRef")
UNSIZED = (1 << 64) - 1  # std::dynamic_extent

# Wrapper structs and typedefs, by their name in lower case and without namespace or underscores.
_NAMED_NUMBERS = {
    **dict.fromkeys(("half", "float16", "fp16", "f16", "ggmlfp16", "ggmlhalf"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16", "ggmlbf16", "nvbfloat16"), "bfloat16"),
    **{name.replace("_", ""): name for name in DTYPES if name.startswith("float8")},
    **dict.fromkeys(("float8e4m3", "nvfp8e4m3"), "float8_e4m3fn"),
    "nvfp8e5m2": "float8_e5m2",
}


class Items(NamedTuple):
    address: int
    length: int
    element: Type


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


def _built_in_array(holder: Type) -> Type | None:
    if template_name(holder.names[-1]) == "std::array":
        member = find_field(holder, "_M_elems") or find_field(holder, "__elems_")
        holder = member.type if member and member.type.size == holder.size else holder
    return holder if holder.kind == "array" and holder.target.size else None


def array_layout(element: Type) -> tuple[tuple[int, ...], DType | None, Type]:
    """The shape of nested C arrays and std::arrays, and what they hold in the end."""
    shape = []
    while array := _built_in_array(element):
        shape.append(array.size // array.target.size)
        element = array.target
    return tuple(shape), number_type(element), element


def nested_member(value: Value, *names: str) -> Value | None:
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


def class_name(holder: Type) -> str:
    """Return a type's name without template arguments. A struct that has none goes by its typedef."""
    names = map(template_name, reversed(holder.names))
    return next((name for name in names if name and not re.search(r"[{(]", name)), "an unnamed struct")


def referent(value: Value) -> Value:
    return value.dereference() if value.type.kind == "reference" else value


def without_wrapper(value: Value) -> Value:
    """What a reference or Rust's Rc refers to, or the pointer in a smart pointer."""
    value = referent(value)
    if rust.is_shared(value.type):
        return rust.shared_content(value) or value
    return (pointer_inside(value) if is_smart_pointer(value.type) else None) or value


def all_fields(holder: Type) -> list[Field]:
    """With those of its bases, and without the vtable pointer."""
    groups = ([field] if field.name else all_fields(field.type) for field in holder.fields())
    named = {field.name: field for group in groups for field in group}  # a derived class may hide a name
    return [field for name, field in named.items() if not name.startswith("_vptr")]


def dtype_of(element: Type, type_name: str) -> DType:
    dtype = number_type(element)
    if dtype is None:
        raise DbgextError(
            f"{type_name} holds {element.names[-1]}, which is not a number",
            "pick one element, or give a pointer with --shape and --dtype",
        )
    return dtype


def integers_in(process: Process, array: Value, count: int) -> tuple[int, ...]:
    """The numbers in an object that holds nothing else, however it wraps them."""
    address, size = address_of(array), array.type.size // count
    return tuple(process.memory.integer(address + size * n, size, signed=size == 8) for n in range(count))


def has_pointers(holder: Type) -> bool:
    if holder.kind == "array":
        return has_pointers(holder.target)
    is_struct = holder.kind == "struct"
    return holder.kind in ("pointer", "reference") or (
        is_struct and any(has_pointers(field.type) for field in holder.fields())
    )


def _members_end(holder: Type, start: int, dtypes: set[DType]) -> int | None:
    """Return where a type's numbers end, if they lie in order with no gap, and add their types to a set."""
    shape, dtype, innermost = array_layout(holder)
    if dtype is not None:
        dtypes.add(dtype)
        return start + holder.size
    name = template_name(innermost.names[-1])
    if innermost.kind != "struct" or (name.startswith("std::") and name not in _PAIR_CLASSES):
        return None
    end = start
    for field in innermost.fields():
        if field.type.size or field.type.kind != "struct":  # Rust's markers take no room
            is_next = start + field.offset <= end and not field.is_bit_field  # a union's members overlap
            if not is_next or (reach := _members_end(field.type, start + field.offset, dtypes)) is None:
                return None
            end = max(end, reach)
    if not shape:
        return end
    return start + holder.size if end - start == innermost.size else None


def struct_layout(holder: Type) -> tuple[tuple[int, ...], DType] | None:
    """Return the shape and dtype of a struct that holds only numbers of one type, side by side."""
    dtypes: set[DType] = set()
    end = _members_end(holder, 0, dtypes) if holder.kind == "struct" else None
    if not end or len(dtypes) != 1 or holder.size % (dtype := dtypes.pop()).size:
        return None
    only = [array_layout(field.type) for field in holder.fields()]
    if len(only) == 1 and only[0][1]:
        return only[0][0], dtype
    return (end // dtype.size,), dtype


def stacked(items: Items, first: TensorView, type_name: str) -> TensorView:
    """Return the view of all the items, given that of what lies inside the first of their innermost ones."""
    outer, _, innermost = array_layout(items.element)
    step, remainder = divmod(innermost.size, first.dtype.size)
    if remainder:
        raise DbgextError(
            f"items of {innermost.size} bytes are not a whole number of {first.dtype}s apart", "pick one item"
        )
    shape = (items.length, *outer)
    strides = tuple(step * stride for stride in dense_strides(shape))
    room = items.address + items.length * items.element.size - first.address
    return replace(
        first,
        shape=shape + first.shape,
        strides=strides + first.strides,
        allocation_size=room,
        type_name=type_name,
    )


def sequence_view(items: Items, type_name: str, field_name: str | None = None) -> TensorView:
    """Return the view of numbers or plain structs, or of one member of each struct."""
    element, offset = array_layout(items.element)[2], 0
    for name in field_name.split(".") if field_name else ():
        field = find_field(element, name) if element.kind == "struct" else None
        if field is None or field.is_bit_field:
            names = [each.name for each in all_fields(element) if not each.is_bit_field]
            raise DbgextError(
                f"{class_name(element)} has no whole member {name}",
                f"give --field one of {', '.join(names)}" if names else "drop --field",
            )
        element, offset = field.type, offset + field.offset
    shape, dtype, innermost = array_layout(element)
    if dtype is None and not shape and (layout := struct_layout(element)):
        shape, dtype = layout
    if (
        dtype is None
        and innermost.kind == "struct"
        and not class_name(innermost).startswith(("std::", "alloc::"))
    ):
        raise DbgextError(
            f"{type_name} holds {class_name(innermost)}, which is not a number, nor numbers of one type",
            "pick one item, or one member of every item with --field",
        )
    return stacked(
        items, TensorView(items.address + offset, shape, dtype or dtype_of(innermost, type_name)), type_name
    )


def _vector(value: Value) -> Items | None:
    if re.match(r"[\w:]+vector<bool\b", value.type.names[-1]):
        raise DbgextError("std::vector<bool> packs bits and cannot be read", "use a vector of uint8_t")
    begin, end = nested_member(value, "_M_start", "__begin_"), nested_member(value, "_M_finish", "__end_")
    if begin is None or end is None or begin.type.target.size == 0:
        return None
    return items_between(begin, end)


def items_between(begin: Value, end: Value) -> Items:
    count, remainder = divmod(end.integer() - begin.integer(), begin.type.target.size)
    if count < 0 or remainder or (count and not begin.integer()):
        raise DbgextError("the vector's bounds are garbage", "it may be freed or not yet constructed")
    return Items(begin.integer(), count, begin.type.target)


def _span(value: Value) -> Items | None:
    data = nested_member(value, "_M_ptr", "__data_", "Data")
    size = nested_member(value, "_M_extent_value", "__size_", "Length")
    extents = [each for each in template_numbers(value.type.names[-1]) if each != UNSIZED]
    if data is not None and extents:
        return Items(data.integer(), extents[0], data.type.target)
    return Items(data.integer(), size.integer(), data.type.target) if data and size else None


def address_of(value: Value) -> int:
    address = value.address
    if address is None:
        raise DbgextError("the value is optimised out here, or a temporary", "name one that lies in memory")
    return address


def is_fortran_array(value: Value) -> bool:
    try:
        return value.type.kind == "array" and value.fortran_array() is not None
    except DbgextError:
        return True  # one that is not allocated


def items_of(value: Value) -> Items | None:
    """None when the value is not an array or a container that keeps its items side by side."""
    name = template_name(value.type.names[-1])
    if name == "std::vector":
        return _vector(value)
    if name == "std::valarray":
        data, size = find_member(value, "_M_data"), find_member(value, "_M_size")
        return Items(data.integer(), size.integer(), data.type.target) if data and size else _vector(value)
    if name in _SPANS:
        return _span(value)
    if found := rust.items_of(value):
        return Items(*found)
    if is_fortran_array(value):
        raise DbgextError("a Fortran array is not a row-major one", "name the array itself")
    holder = _built_in_array(value.type)
    return Items(address_of(value), holder.size // holder.target.size, holder.target) if holder else None


def container_name(holder: Type) -> str:
    return "array" if holder.kind == "array" else template_name(holder.names[-1])


def container_view(value: Value) -> TensorView | None:
    """None when the value is not a number, an array or a standard container."""
    name = container_name(value.type)
    if items := items_of(value):
        return sequence_view(items, name)
    dtype = number_type(value.type)
    return sequence_view(Items(address_of(value), 1, value.type), name).sliced((0,)) if dtype else None


def text_of(process: Process, value: Value) -> str:
    """A C string, a std::string, a std::string_view or a number."""
    value = referent(value)
    kind, name, memory = value.type.kind, template_name(value.type.names[-1]), process.memory
    if kind == "pointer":
        return (
            memory.c_string(value.integer())
            if value.type.target.size <= 1
            else text_of(process, value.dereference())
        )
    if kind == "array" and value.address:
        return memory.c_string(value.address, value.type.size)
    if name == "std::basic_string" and value.address:
        if "__cxx11" in value.type.names[-1] or value.type.size != 24:
            return read_string(memory, value.address)
        is_long = memory.integer(value.address, 1) & 1  # libc++
        return memory.c_string(memory.pointer(value.address + 16) if is_long else value.address + 1)
    if name == "std::basic_string_view":
        members = {member.type.kind: member.integer() for _, member in nested_members(value)}
        return memory.read(members["pointer"], min(members["uint"], 4096)).decode("utf-8", "replace")
    if kind == "enum":
        names = {number: name for name, number in value.type.enumerators().items()}
        return names.get(value.integer(), str(value.integer()))
    if kind in ("int", "uint"):
        return str(value.integer())
    raise DbgextError(f"a {name} is not a string or a number")
