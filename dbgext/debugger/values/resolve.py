"""From a debugger's value and the user's view flags to a TensorView."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import optimised_out
from dbgext.debugger.host.spaces import place_text
from dbgext.debugger.host.values import FortranArray, Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter, element_strides
from dbgext.debugger.values.devices import CopiedView
from dbgext.debugger.values.libraries import adapters
from dbgext.debugger.values.registers import held_view
from dbgext.debugger.values.unknown import UnknownType
from dbgext.support.debug_types import Type
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.layouts import describe_layout, with_layout
from dbgext.tensor.scales import Numbers, Uncounted, dequantised
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView, shape_text

OWN_ADAPTERS: dict[str, Adapter] = {}  # the user's, by type name
_MAX_REPEATED, _MAX_REPEATS = 1 << 26, 16  # a broadcast beyond both is too long to read, if it is not garbage
_ADDRESS_KINDS = ("pointer", "int", "uint")


@dataclass(frozen=True)
class ViewFlags:
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    strides: tuple[int, ...] | None = None
    layout: str | None = None
    runtime: str | None = None
    index: tuple[int | slice | None, ...] | None = None  # None stands for `...`
    scale: Numbers | None = None
    zero_point: Numbers | None = None
    axis: int | None = None
    group: tuple[int, ...] | None = None
    field: str | None = None

    @property
    def places_data(self) -> bool:
        return any(flag is not None for flag in (self.shape, self.dtype, self.strides, self.layout))


class Pointer(NamedTuple):
    """An address that says nothing of the shape."""

    address: int
    dtype: DType | None
    type_name: str


class NeedsShape(DbgextError):
    pass


def _adapter_named(type_name: str) -> Adapter | None:
    plain = template_name(type_name)
    known = (each for each in adapters().values() if plain in each.type_names or plain in each.holder_names)
    return OWN_ADAPTERS.get(plain) or next(known, None)


def is_always_tensor(type_name: str) -> bool:
    adapter = _adapter_named(type_name)
    return adapter is not None and template_name(type_name) in adapter.type_names


def base_of(type_name: str) -> str | None:
    adapter = _adapter_named(type_name)
    return adapter.bases.get(template_name(type_name)) if adapter else None


def adapter_for(holder: Type) -> tuple[Adapter, Type] | None:
    """Also the class that it is for, which may be a base."""
    if adapter := next(filter(None, map(_adapter_named, holder.names)), None):
        return adapter, holder
    return next(filter(None, map(adapter_for, holder.bases())), None)


def _known_part(process: Debuggee, value: Value, known: Type) -> Value:
    while value.type.names[-1] != known.names[-1]:
        bases = (member for name, member in value.members() if not name and adapter_for(member.type))
        value = next(bases, None) or process.host.value_at(
            cxx.address_of(value), known
        )  # LLDB hides empty ones
    return value


def _non_null(pointer: Value) -> int:
    address = pointer.integer() & (1 << 64) - 1
    if address == 0:
        raise DbgextError("the pointer is null", "stop after it has been assigned")
    return address


def _object_address(value: Value) -> int:
    """Where a framework's object is. Its adapter also takes the pointer inside a handle."""
    if value.type.kind in _ADDRESS_KINDS:
        return _non_null(value)
    if value.address is not None:
        return value.address
    if inner := cxx.pointer_inside(value):
        return _non_null(inner)
    raise optimised_out("the tensor")


def view_as(process: Debuggee, library: str, address: int) -> TensorView:
    view = adapters()[library].view
    assert view
    return view(process, address)


def library_at(process: Debuggee, address: int) -> str | None:
    """Whose tensor certainly lies at an address that has no type."""
    return next(
        (name for name, each in adapters().items() if each.recognises and each.recognises(process, address)),
        None,
    )


def _recognised(process: Debuggee, address: int) -> TensorView | None:
    library = library_at(process, address)
    return view_as(process, library, address) if library else None


def _adapted(process: Debuggee, value: Value, holder: Type) -> TensorView | None:
    """`value` is a `holder` or a pointer to one."""
    found = adapter_for(holder)
    if found is None:
        return None
    adapter, known = found
    if value.type.kind == "pointer" and (adapter.typed_view or known is not holder):
        value = process.host.value_at(_non_null(value), holder)
    if known is not holder:
        value = _known_part(process, value, known)
    if adapter.typed_view:
        return adapter.typed_view(process, value)
    assert adapter.view
    return adapter.view(process, _object_address(value))


def items_view(process: Debuggee, items: cxx.Items, name: str, flags: ViewFlags) -> TensorView:
    """Return the view of a container's items. Small matrices that hold their own values keep their axes."""
    element = cxx.array_layout(items.element)[2]
    if flags.field or not (element.kind == "struct" and adapter_for(element)):
        return cxx.sequence_view(items, name, flags.field)
    is_whole = items.length and not cxx.has_pointers(element)
    first = _adapted(process, process.host.value_at(items.address, element), element) if is_whole else None
    if first is None or cxx.struct_layout(element) != ((first.size,), first.dtype):
        raise DbgextError(f"{name} holds separate tensors, of type {cxx.class_name(element)}", "pick one")
    return cxx.stacked(items, first, name)


def _is_rust(process: Debuggee) -> bool:
    return ".rs:" in (process.places(process.host.selected_pc())[0].source or "")


def _follow(process: Debuggee, pointer: Value, flags: ViewFlags) -> TensorView | Pointer:
    target = pointer.type.target if pointer.type.kind == "pointer" else None
    address = pointer.integer() if flags.shape and 0 in flags.shape else _non_null(pointer)
    if target is None or target.kind == "void":
        return (_recognised(process, address) if address else None) or Pointer(address, None, "address")
    if view := _adapted(process, pointer, target):
        return view
    inner_shape, dtype, _ = cxx.array_layout(target)
    # In C, a parameter `float a[2][3]` is a pointer to its first row. In Rust, it keeps its whole type.
    is_whole = inner_shape and flags.shape is None and (target.kind != "array" or _is_rust(process))
    if dtype is not None and not is_whole:
        return Pointer(address, dtype, f"{target.names[0]} *")
    try:
        is_table = target.kind == "pointer" and cxx.array_layout(target.target)[1] is not None
        found = None if is_table else locate(process, pointer.dereference(), flags)
    except UnknownType:
        if flags.shape is None or flags.dtype is None or cxx.has_pointers(target):
            raise
        return Pointer(address, None, "address")
    if not isinstance(found, TensorView):
        raise DbgextError(
            f"{pointer.type.names[-1]} points to separate rows", "read one, such as p[0], with --shape"
        )
    return found


def _fortran_view(array: FortranArray) -> TensorView | Pointer:
    dtype = cxx.dtype_of(array.element, "the array")
    if array.shape is None:
        return Pointer(array.address, dtype, "assumed-size array")
    strides = element_strides(array.shape, array.byte_strides, dtype)
    return TensorView(array.address, array.shape, dtype, strides, type_name="Fortran array")


def locate(process: Debuggee, value: Value, flags: ViewFlags) -> TensorView | Pointer:
    value = cxx.without_wrapper(value)
    holder = value.type
    is_lead = holder.kind == "pointer" and holder.target.kind == "struct"
    if flags.field and not (is_lead or cxx.items_of(value)):
        raise DbgextError("--field needs an array or a container of structs", "for a pointer, write p[0]@N")
    if flags.runtime is not None:
        return view_as(process, flags.runtime, _object_address(value))
    if holder.kind == "pointer" or (
        holder.kind in _ADDRESS_KINDS and (holder.size == 8 or not value.address)
    ):
        return _follow(process, value, flags)
    if holder.kind == "array" and (array := value.fortran_array()):
        return _fortran_view(array)
    if holder.kind == "array" and not holder.size and (flags.shape or process.host.is_in_kernel):
        return Pointer(cxx.address_of(value), cxx.array_layout(holder.target)[1], "unsized array")
    if holder.kind == "array" and value.address is None:
        return held_view(value)
    view = _adapted(process, value, holder)
    if view is None and (items := cxx.items_of(value)):
        return items_view(process, items, cxx.container_name(holder), flags)
    view = view or cxx.container_view(value)
    if view is None and holder.kind == "struct" and value.address:
        view = _recognised(process, value.address)
    if view is None:
        raise UnknownType(value, process.memory, OWN_ADAPTERS)
    return view


def _reinterpreted(view: TensorView, flags: ViewFlags) -> TensorView:
    """The bytes of a dense tensor under another shape or type."""
    dtype = flags.dtype or view.dtype
    same_places = flags.strides is None and flags.layout is None and flags.shape in (None, view.shape)
    if same_places and (dtype.size, dtype.group) == (view.dtype.size, view.dtype.group):
        return replace(view, dtype=dtype)
    low, high = view.byte_range()
    count = (high - low) // dtype.size * dtype.group
    if not view.is_dense or view.has_factors:
        order = "its own scales" if view.is_dense else describe_layout(view)
        raise DbgextError(
            f"the tensor is already {view.dtype} {shape_text(view.shape)} with {order}, "
            "and these flags would read its bytes anew, not convert its values",
            "drop them"
            + f", or read the bytes as `{low:#x} --shape {count} --dtype {dtype}`"
            * (not isinstance(view, CopiedView)),
        )
    shape = (count,) if flags.shape is None and dtype != view.dtype else flags.shape
    if shape is None and flags.layout:
        raise NeedsShape("--layout needs the logical shape", "add --shape")
    if shape is not None and shape.count(-1) == 1 and 0 not in shape and count % -math.prod(shape) == 0:
        shape = tuple(count // -math.prod(shape) if size == -1 else size for size in shape)
    return replace(
        view,
        address=low,
        shape=view.shape if shape is None else shape,
        dtype=dtype,
        strides=flags.strides or (),
        offset=0,
        blocking=(),
        allocation_size=high - low,
    )


def _spelled_out(index: tuple[int | slice | None, ...], rank: int) -> list[int | slice]:
    items: list[int | slice] = []
    for item in index:
        items += [slice(None)] * (rank - len(index) + 1) if item is None else [item]
    return items


def apply_flags(found: TensorView | Pointer, flags: ViewFlags) -> TensorView:
    if isinstance(found, Pointer):
        dtype = flags.dtype or found.dtype
        if flags.shape is None:
            extra = "" if dtype else " and --dtype, or --as for a framework's tensor"
            raise NeedsShape(f"a bare {found.type_name} has no shape", f"add --shape{extra}")
        if dtype is None:
            raise NeedsShape("a bare address has no element type", "add --dtype, such as --dtype f32")
        view = TensorView(found.address, flags.shape, dtype, flags.strides or (), type_name=found.type_name)
    else:
        found.check_extent()
        if found.dtype_choices and flags.dtype is None:
            raise DbgextError(
                f"this {found.type_name} does not say what its {8 * found.dtype.size}-bit elements are",
                "add " + " or ".join(f"--dtype {name}" for name in found.dtype_choices),
            )
        if flags.dtype not in (None, found.dtype) and not found.dtype_choices:
            found = replace(found, note=f"the bytes of {found.dtype} {shape_text(found.shape)}")
        found = replace(found, dtype_choices=())
        view = _reinterpreted(found, flags) if flags.places_data else found
    if flags.layout is not None:
        if flags.strides is not None:
            raise DbgextError("--layout and --strides both give the memory order", "use one of them")
        view = with_layout(view, flags.layout)
    if flags.scale is not None or flags.zero_point is not None:
        scale = 1.0 if flags.scale is None else flags.scale
        zero_point = 0 if flags.zero_point is None else flags.zero_point
        view = replace(dequantised(view, scale, zero_point, flags.axis, flags.group), note="")
    elif flags.axis is not None or flags.group is not None:
        raise DbgextError("--axis and --group say where scales belong", "add --scale")
    if flags.index is not None:
        view = view.sliced(_spelled_out(flags.index, len(view.shape)))
    view.check_extent()
    return view


def check_readable(process: Debuggee, view: TensorView) -> None:
    """Touch both ends, so that an absurd shape is refused before anything is allocated."""
    low, high = view.byte_range()
    if view.size > max(_MAX_REPEATED, _MAX_REPEATS * (high - low)):
        raise DbgextError(
            f"shape {shape_text(view.shape)} is made by repeating only {high - low} bytes",
            "check the shape and the strides, or take a part with --slice",
        )
    if high > low:
        process.memory.read(low, 1)
        try:
            process.memory.read(high - 1, 1)
        except DbgextError:
            raise DbgextError(
                f"{view.dtype} {shape_text(view.shape)} {place_text(low)} "
                "runs past the end of readable memory",
                "check the shape, the dtype and the strides",
            ) from None


def readable(process: Debuggee, view: TensorView) -> ViewTensor:
    if isinstance(view, CopiedView):
        return ViewTensor(view, view.memory)
    check_readable(process, view)
    return ViewTensor(view, process.memory)


def numbers_at(process: Debuggee, found: TensorView | Pointer, flags: ViewFlags) -> Numbers:
    if isinstance(found, Pointer) and flags.shape is None and (dtype := flags.dtype or found.dtype):
        return Uncounted(found.address, dtype, process.memory)
    return readable(process, apply_flags(found, flags))
