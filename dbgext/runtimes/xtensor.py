"""xtensor's arrays, tensors and fixed tensors, and its adaptors of other memory."""

from __future__ import annotations

import re

from dbgext.debugger.host.values import Value, find_member
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter, garbage
from dbgext.native.process import Process
from dbgext.support.demangle import template_arguments, template_name, template_numbers
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import MAX_RANK, TensorView, column_major_strides

_NAMES = tuple(
    f"xt::x{kind}_{form}" for kind in ("array", "tensor", "fixed") for form in ("container", "adaptor")
)
_COLUMN_MAJOR = re.compile(r"column_major|\b2$")  # a debugger may spell the enumerator as (xt::layout_type)2


def _items(owner: Value, name: str) -> cxx.Items:
    """Return the items of a member that is one of xtensor's own containers, or a standard one."""
    member = find_member(owner, name)
    if member is None:
        raise DbgextError(f"the debug info of this xtensor has no {name}", "build with -fstandalone-debug")
    member = cxx.referent(member)
    bases = [each for base, each in member.members() if not base]
    if items := next(filter(None, map(cxx.items_of, (member, *bases))), None):
        return items
    begin, end = find_member(member, "p_begin", "m_begin"), find_member(member, "p_end", "m_end")
    if begin and end:
        return cxx.items_between(begin, end)
    data, size = cxx.nested_member(member, "p_data", "m_wrappee"), find_member(member, "m_size")
    if data and size and (data := cxx.referent(data)).type.kind == "pointer":
        return cxx.Items(data.integer(), size.integer(), data.type.target)
    raise DbgextError(
        f"an xtensor over {template_name(member.type.names[-1])} is not supported",
        "give its data with --shape and --strides",
    )


def _integers(process: Process, owner: Value, name: str) -> tuple[int, ...]:
    address, count, element = _items(owner, name)
    if count > MAX_RANK:
        raise garbage("xtensor", owner.address or 0, f"rank {count}")
    return tuple(process.memory.integer(address + n * element.size, element.size) for n in range(count))


def xtensor_view(process: Process, value: Value) -> TensorView:
    name, arguments = template_name(value.type.names[-1]), template_arguments(value.type.names[-1])
    if "fixed" in name:
        shape = tuple(template_numbers(arguments[1]))
        strides = column_major_strides(shape) if _COLUMN_MAJOR.search(arguments[2]) else ()
    elif "xtensor" in name and template_numbers(value.type.names[-1])[:1] == [0]:
        shape, strides = (), ()
    else:
        shape, strides = _integers(process, value, "m_shape"), _integers(process, value, "m_strides")
    address, count, element = _items(value, "m_storage")
    dtype = cxx.dtype_of(element, name)
    return TensorView(
        address,
        shape,
        dtype,
        strides,
        allocation_size=count * dtype.size,
        type_name=name.removesuffix("_container"),
    )


ADAPTER = Adapter(_NAMES, typed_view=xtensor_view)
