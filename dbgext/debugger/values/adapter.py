"""What a runtime provides so that its tensors can be read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Value
from dbgext.native.process import Process
from dbgext.native.python_objects import class_names
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import TensorView, shape_text


class Adapter(NamedTuple):
    """An adapter reads no payload. It needs `view` or `typed_view`."""

    type_names: tuple[str, ...]  # as debug info spells them, without template arguments
    view: Callable[[Debuggee, int], TensorView] | None = None  # takes a tensor's address, or a handle's
    typed_view: Callable[[Debuggee, Value], TensorView] | None = None  # for what only debug info describes
    recognises: Callable[[Debuggee, int], bool] | None = None  # whether an address is certainly such a tensor
    holder_names: tuple[str, ...] = ()  # types that only sometimes hold a tensor, which `print` leaves alone
    bases: Mapping[str, str] = {}  # for those of `type_names` that derive from another
    python_types: Mapping[str, Callable[[Debuggee, int], TensorView]] = {}  # each takes a PyObject's address


class NotDense(DbgextError):
    """A sound tensor that has no array of values in this process."""

    code = "not_dense"


class NotAllocated(DbgextError):
    code = "not_allocated"

    def __init__(self) -> None:
        super().__init__("the tensor has no memory yet", "stop after it has been allocated and written")


def garbage(runtime: str, address: int, sign: str) -> DbgextError:
    return DbgextError(
        f"{address:#x} is not a live {runtime} tensor ({sign})",
        "it may be freed or not yet constructed, so check the expression and the frame",
    )


def on_device(device: str) -> NotDense:
    return NotDense(f"the tensor is in {device} memory, which cannot be read", "copy it to the CPU first")


def element_strides(shape: Sequence[int], byte_strides: Sequence[int], dtype: DType) -> tuple[int, ...]:
    if any(size > 1 and stride % dtype.size for size, stride in zip(shape, byte_strides)):
        raise DbgextError(
            f"strides of {shape_text(byte_strides)} bytes are not whole {dtype} elements",
            "read a contiguous copy",
        )
    return tuple(stride // dtype.size for stride in byte_strides)


def behind_handle(process: Process, address: int, accepts: Callable[[str], bool]) -> tuple[int, str] | None:
    """The address and class of an accepted object at `address`, or of one that its first word points to."""
    for _ in range(2):
        found = process.class_at(address)
        if found is not None:
            return (address, found) if accepts(found) else None
        try:
            address = process.memory.pointer(address)
        except UnreadableMemory:
            break
    return None


def object_at(process: Process, address: int) -> int:
    """A Python object itself, given it or a handle such as pybind11's."""
    for place in (address, process.memory.pointer(address)):
        if class_names(process.memory, place):
            return place
    raise garbage("Python", address, "it has no class")
