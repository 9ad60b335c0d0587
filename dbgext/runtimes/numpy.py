"""NumPy's ndarray. These members are the same in NumPy 1 and 2."""

from __future__ import annotations

from dbgext.debugger.values.adapter import Adapter, element_strides, garbage
from dbgext.native.process import Process
from dbgext.native.python_objects import PYTHON_HEADER, class_names
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import MAX_RANK, TensorView

_ARRAY = "Qi4xQQ8xQ"  # data, rank, sizes, strides, descriptor
_DESCRIPTOR = "Q2xc"  # the scalar's class, byte order
_CLASS_NAME = 24
_C_NAMES = {"bool_": "bool", "longlong": "int64", "ulonglong": "uint64"}


def _dtype(process: Process, descriptor: int) -> DType:
    scalar, byte_order = process.memory.unpack(_DESCRIPTOR, descriptor + PYTHON_HEADER)
    name = process.memory.c_string(process.memory.pointer(scalar + _CLASS_NAME)).rpartition(".")[2]
    dtype = DTYPES.get(_C_NAMES.get(name, name))
    if dtype is None or dtype.group > 1 or byte_order == b">":  # ml_dtypes does not pack its int4
        kind = f"big-endian {name}" if byte_order == b">" else name
        raise DbgextError(
            f"NumPy arrays of {kind[:80]} are not supported", "read its .astype() of a plain type"
        )
    return dtype


def array_view(process: Process, address: int) -> TensorView:
    memory = process.memory
    data, rank, sizes, strides, descriptor = memory.unpack(_ARRAY, address + PYTHON_HEADER)
    if not 0 <= rank <= MAX_RANK or "numpy.dtype" not in class_names(memory, descriptor):
        raise garbage("NumPy", address, f"rank {rank}, or no dtype")
    shape, dtype = memory.unpack(f"{rank}q", sizes), _dtype(process, descriptor)
    steps = element_strides(shape, memory.unpack(f"{rank}q", strides), dtype)
    note = "without its mask" if "MaskedArray" in class_names(memory, address) else ""
    return TensorView(data, shape, dtype, steps, type_name="numpy.ndarray", note=note)


ADAPTER = Adapter((), python_types={"numpy.ndarray": array_view})
