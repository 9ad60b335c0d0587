"""What a runtime provides so that its tensors can be read."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dbgext.debugger.host.values import Value
from dbgext.native.process import Module, Process
from dbgext.native.python_objects import class_names
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import TensorView, shape_text


class Adapter(NamedTuple):
    """An adapter reads no payload. It needs `view` or `typed_view`."""

    type_names: tuple[str, ...]  # as debug info spells them, without template arguments
    view: Callable[[Process, int], TensorView] | None = None  # takes a tensor's address, or a handle's
    typed_view: Callable[[Process, Value], TensorView] | None = None  # for what only debug info describes
    recognises: Callable[[Process, int], bool] | None = None  # whether an address is certainly such a tensor
    holder_names: tuple[str, ...] = ()  # types that only sometimes hold a tensor, which `print` leaves alone
    bases: Mapping[str, str] = {}  # for those of `type_names` that derive from another
    python_types: Mapping[str, Callable[[Process, int], TensorView]] = {}  # each takes a PyObject's address
    libraries: str | None = None  # a pattern for the files whose versions a run records
    version: Callable[[Module], str | None] = lambda module: None
    ignores_caps: bool = False  # no variable of the sweeps reaches its kernels or its thread count
    traced_in: str | None = None  # a pattern for the files that its hooks are installed in
    # The function that runs each operator, if its hook needs no earlier one, and how many arguments it has.
    operator_entry: tuple[str, int] | None = None
    is_linked_into: Callable[[Module], bool] | None = (
        None  # asked of the program itself, for a static library
    )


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


def version_in(module: Module, pattern: str, *files: str) -> str | None:
    """Search files near a library, named relative to its folder's parent."""
    root = Path(os.path.realpath(module.path)).parent.parent
    for name in files:
        try:
            if found := re.search(pattern, (root / name).read_text(errors="replace")):
                return ".".join(found.groups())
        except OSError:
            continue
    return None
