"""InfiniTrain's infini_train::Tensor."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from dbgext.debugger.values.adapter import Adapter, NotAllocated, garbage
from dbgext.debugger.values.devices import on_cuda
from dbgext.native.process import Process
from dbgext.native.runtimes import Runtime
from dbgext.native.stl import vector_items
from dbgext.support.debug_types import find_field
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.view import MAX_RANK, TensorView

MODULE_CALL = r"_ZN12infini_train2nn6ModuleclERKSt6vector.*"
# For builds without debug info. The library is static and installs no headers to compile against.
_USUAL_OFFSETS = {
    "Tensor": {"buffer_": 16, "offset_": 32, "dims_": 40, "num_elements_": 64, "dtype_": 72, "grad_fn_": 104,
               "output_idx_": 120},
    "TensorBuffer": {"device_": 0, "size_": 16, "data_": 24},
    "Device": {"type_": 8},
}  # fmt: skip
_DTYPES = (
    "bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64",
    "bfloat16", "float16", "float32", "float64",
)  # fmt: skip
_SIZE_TABLE = "_ZN12infini_train15kDataTypeToSizeE"  # an unordered_map with an entry for each type
_MAP_COUNT_OFFSET = 24
_DEVICE_CLASS = "infini_train::Device"


class _Layout(NamedTuple):
    offsets: dict[str, int]
    dtypes: dict[int, str]


def _dtypes(process: Process) -> dict[int, str]:
    """kBOOL came first in June 2026 and moved every other number, so the build has to say which it has."""
    if enum := process.find_type("infini_train::DataType"):
        return {code: name.rpartition("::")[2][1:] for name, code in enum.enumerators().items()}
    for module in process.modules:
        with contextlib.suppress(DbgextError):
            if table := module.find(_SIZE_TABLE):
                count = process.memory.integer(table + _MAP_COUNT_OFFSET)
                if count in (len(_DTYPES), len(_DTYPES) - 1):
                    return dict(enumerate(_DTYPES[-count:]))
    raise DbgextError("this build does not show how InfiniTrain numbers its types", "build it with -g")


def _layout(process: Process) -> _Layout:
    if _Layout not in process.cache:
        offsets = {}
        for name, members in _USUAL_OFFSETS.items():
            owner = process.find_type(f"infini_train::{name}")
            for member, usual in members.items():
                field = find_field(owner, member) if owner else None
                if owner and (field is None or (member == "device_" and field.type.kind != "struct")):
                    raise DbgextError(
                        f"this release's infini_train::{name} has another {member}",
                        "give the data pointer with --shape and --dtype",
                    )
                offsets[member] = field.offset if field else usual
        process.cache[_Layout] = _Layout(offsets, _dtypes(process))
    layout: _Layout = process.cache[_Layout]
    return layout


def tensor_view(process: Process, address: int) -> TensorView:
    memory, (offsets, dtypes) = process.memory, _layout(process)
    buffer = memory.pointer(address + offsets["buffer_"])
    if not buffer:
        raise NotAllocated()
    device = buffer + offsets["device_"]
    if process.class_at(device) != _DEVICE_CLASS:
        raise garbage("InfiniTrain", address, "its buffer has no device")
    sizes = vector_items(memory, address + offsets["dims_"], 8)
    code = memory.integer(address + offsets["dtype_"], 1)
    if len(sizes) > MAX_RANK or code not in dtypes:
        raise garbage("InfiniTrain", address, f"rank {len(sizes)} and type {code}")
    shape = tuple(map(memory.integer, sizes))
    if math.prod(shape) != memory.integer(address + offsets["num_elements_"]):
        raise garbage("InfiniTrain", address, "its sizes contradict its element count")
    start = memory.integer(address + offsets["offset_"])
    view = TensorView(
        memory.pointer(buffer + offsets["data_"]) + start,
        shape,
        dtype_named(dtypes[code]),
        allocation_size=memory.integer(buffer + offsets["size_"]) - start,
        type_name="infini_train::Tensor",
    )
    if memory.integer(device + offsets["type_"], 1):
        raise on_cuda(view)
    return view


def function_that_made(process: Process, address: int) -> int:
    """The autograd function of which the tensor is the first output, or 0."""
    offsets = _layout(process).offsets
    is_first = process.memory.integer(address + offsets["output_idx_"], 4) == 0
    return process.memory.pointer(address + offsets["grad_fn_"]) if is_first else 0


def _recognises(process: Process, address: int) -> bool:
    with contextlib.suppress(DbgextError):
        buffer = process.memory.pointer(address + _USUAL_OFFSETS["Tensor"]["buffer_"])
        return process.class_at(buffer) == _DEVICE_CLASS and bool(tensor_view(process, address))
    return False


ADAPTER = Adapter(
    ("infini_train::Tensor",),
    tensor_view,
    recognises=_recognises,
)
RUNTIME = Runtime(
    traced_in=r"libinfini_train\.so", is_linked_into=lambda program: bool(program.matching(MODULE_CALL))
)
