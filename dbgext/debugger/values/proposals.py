"""The tensor-type line for a class, where its members leave no doubt about it."""

from __future__ import annotations

import math
import re

from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.formulas import as_pointer
from dbgext.debugger.values.member_formulas import list_formula, member_formula
from dbgext.support.debug_types import Field, Type
from dbgext.support.demangle import template_arguments, template_name
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

_ROWS, _COLUMNS = r"(n|num)?_?rows?", r"(n|num)?_?col(umn)?s?"
_HEIGHT, _WIDTH = f"h|height|{_ROWS}", f"w|width|{_COLUMNS}"
_PLANES = ("n|batch|num", "c|channels?", "d|depth", _HEIGHT, _WIDTH)
# What a class may hold that cannot change its values or their order.
_BYSTANDERS = r"name|label|id|capacity|owns\w*|owner|owned|refs|ref_?count|requires_grad|grad"


class _Doubt(Exception):
    pass


class _Members:
    """The members that the line has not accounted for yet."""

    def __init__(self, holder: Type) -> None:
        self.left = cxx.all_fields(holder)

    def named(self, pattern: str) -> list[Field]:
        return [
            each
            for each in self.left
            if re.fullmatch(pattern, re.sub(r"^(m_|_+)|_+$", "", each.name).lower())
        ]

    def take(self, pattern: str, is_integer: bool = True) -> Field | None:
        found = [each for each in self.named(pattern) if (each.type.kind in ("int", "uint")) == is_integer]
        self.left = [each for each in self.left if each not in found[:1]]
        return found[0] if found else None


def _listed(field: Field, rank: Field | None) -> str:
    is_sized = template_name(field.type.names[-1]) in cxx.RESIZABLE
    return f"{field.name}[0]@{rank.name}" if rank and not is_sized else field.name


def _sizes(members: _Members) -> list[str]:
    """Of more than two sizes, only those that are declared in the order of N, C, H, W say their order."""
    declared = list(members.left)
    if not (members.named(_HEIGHT) and members.named(_WIDTH)):
        return [each.name for each in [members.take("n|size|count|length|len|numel")] if each]
    sizes = [each for each in map(members.take, _PLANES) if each]
    if len(sizes) > 2 and sizes != [each for each in declared if each in sizes]:
        raise _Doubt
    return [each.name for each in sizes]


def _flags(this: Value) -> dict[str, str]:
    members = _Members(this.type)
    members.left = [each for each in members.left if each not in members.named(_BYSTANDERS)]
    shape, strides = members.take("shape|dims?|sizes?|extents?", False), members.take("strides?", False)
    rank = members.take("rank|n_?dims?|num_?dims|nd|dims") if shape else None
    flags = {"shape": _listed(shape, rank) if shape else ",".join(_sizes(members))}
    if strides:
        flags["strides"] = _listed(strides, rank)
    elif flags["shape"].count(",") == 1 and (pitch := members.take("pitch|step|(row_?)?stride")):
        flags["strides"] = f"{pitch.name},1"
    offset, total = members.take("(storage_?|data_?)?offset"), members.take("size|count|numel")
    end = None if flags["shape"] else members.take("end|finish", False)
    if len(members.left) != 1:
        raise _Doubt
    data = members.left[0].name
    pointer = as_pointer(member_formula(data)(this))
    if pointer and pointer.type.target.kind == "struct" and cxx.number_type(pointer.type.target) is None:
        data += "->data()"
    flags["shape"] = f"{end.name}-{data}" if end else flags["shape"]
    if total and list_formula(total.name)(this) != (math.prod(list_formula(flags["shape"])(this)),):
        raise _Doubt
    return {"data": f"{data}+{offset.name}" if offset else data, **flags}


def _try_out(this: Value, flags: dict[str, str], memory: Memory) -> None:
    """Raise unless the line reads this very object, and nothing suggests that it counts in other units."""
    pointer, shape = as_pointer(member_formula(flags["data"])(this)), list_formula(flags["shape"])(this)
    dtype = cxx.number_type(pointer.type.target) if pointer else None
    if pointer is None or dtype is None:
        raise _Doubt
    strides = list_formula(flags["strides"])(this) if "strides" in flags else ()
    room = None if pointer.length is None else pointer.length * dtype.size
    view = TensorView(pointer.integer(), shape, dtype, strides, allocation_size=room)
    view.check_extent()
    is_filled = pointer.length == view.size
    may_be_raw_bytes = dtype.size == 1 and not is_filled and "int8" not in pointer.type.target.names[0]
    is_whole = not strides and "+" not in flags["data"]
    if not view.size or may_be_raw_bytes or (is_whole and room is not None and not is_filled):
        raise _Doubt
    if flags.get("strides", "").endswith(",1"):
        may_count_bytes = (
            dtype.size > 1 and strides[0] % dtype.size == 0 and strides[0] >= shape[1] * dtype.size
        )
        if strides[0] < shape[1] or may_count_bytes:
            raise _Doubt
    elif strides and dtype.size > 1 and not any(stride % dtype.size for stride in strides):
        raise _Doubt
    for address in (view.byte_range()[0], view.byte_range()[1] - 1):
        memory.read(address, 1)


def proposal(name: str, this: Value, memory: Memory) -> str | None:
    """Return the advice to run a tensor-type line, or None if no line is sure to be right."""
    holder = this.type
    # A template's other arguments may give its layout, and one line has to serve every instance.
    arguments = [holder.argument(number) for number in range(len(template_arguments(holder.names[-1])))]
    if not re.fullmatch(r"[\w:]+", name) or not all(each and cxx.number_type(each) for each in arguments):
        return None
    try:
        flags = _flags(this)
        _try_out(this, flags, memory)
    except (_Doubt, DbgextError):
        return None
    line = " ".join([f"tensor-type {name}", *(f"--{flag} {text}" for flag, text in flags.items())])
    rows = _Members(holder).named(_ROWS)
    if rows and "strides" not in flags:
        return f"add `--strides 1,{rows[0].name}` if it is column-major, and run it: {line}"
    return f"this line describes it, so run it: {line}"
