"""std::mdspan, of libc++ and libstdc++."""

from __future__ import annotations

from dbgext.debugger.host.values import Value, find_member
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter
from dbgext.native.process import Process
from dbgext.support.demangle import template_arguments, template_name, template_numbers
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView, column_major_strides, dense_strides

_ACCESSORS = ("std::default_accessor", "std::aligned_accessor")


def _unsupported(what: str) -> DbgextError:
    return DbgextError(f"an mdspan with {what} is not supported", "give its data with --shape and --strides")


def _numbers(process: Process, mapping: Value, count: int, *names: str) -> tuple[int, ...]:
    array = cxx.nested_member(mapping, *names) if count else None
    if count and array is None:
        raise _unsupported("this standard library's members")
    return cxx.integers_in(process, array, count) if array else ()


def mdspan_view(process: Process, span: Value) -> TensorView:
    data, mapping = find_member(span, "__ptr_", "_M_handle"), find_member(span, "__map_", "_M_mapping")
    if data is None or mapping is None:
        raise _unsupported("this standard library's members")
    for accessor in template_arguments(span.type.names[-1])[3:]:
        if template_name(accessor) not in _ACCESSORS:
            raise _unsupported(f"the accessor {accessor}")
    extents = template_numbers(template_arguments(span.type.names[-1])[1])
    dynamic = iter(_numbers(process, mapping, extents.count(cxx.UNSIZED), "__dyn_vals_", "_M_dyn_exts"))
    shape = tuple(next(dynamic) if extent == cxx.UNSIZED else extent for extent in extents)
    layout = template_name(mapping.type.names[-1]).removesuffix("::mapping")
    if layout == "std::layout_stride":
        strides = _numbers(process, mapping, len(shape), "__strides_", "_M_strides")
    elif layout in ("std::layout_right", "std::layout_left"):
        strides = dense_strides(shape) if layout.endswith("right") else column_major_strides(shape)
    else:
        raise _unsupported(f"the layout {layout}")
    dtype = cxx.dtype_of(data.type.target, "std::mdspan")
    return TensorView(data.integer(), shape, dtype, strides, type_name="std::mdspan")


ADAPTER = Adapter(("std::mdspan",), typed_view=mdspan_view)
