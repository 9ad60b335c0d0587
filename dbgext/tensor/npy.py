"""Streaming .npy files in and out."""

from __future__ import annotations

import itertools
import math
import os
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dbgext.errors import DbgextError
from dbgext.files import DiskFull, PathLike, replacing, write_at
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.memory import FileMemory
from dbgext.tensor.source import TILE_BYTES, ArrayTensor, Box, Tensor, ViewTensor, box_shape
from dbgext.tensor.view import TensorView, dense_strides, shape_text

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array

_COPY_BYTES = 256 << 10  # stays in the CPU's cache between the read and the write


def _header(tensor: Tensor) -> bytes:
    text = f"{{'descr': '{tensor.dtype.stored}', 'fortran_order': False, 'shape': {tensor.shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def stored_bytes(tensor: Tensor) -> int:
    return tensor.size * tensor.dtype.stored_size


def _begin(descriptor: int, path: PathLike, tensor: Tensor) -> int:
    header = _header(tensor)
    if stored_bytes(tensor) > TILE_BYTES:
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks and stored_bytes(tensor) > disk.f_bfree * disk.f_frsize:
            raise DiskFull(path)
    write_at(descriptor, header, 0)
    return len(header)


def _write_tile(descriptor: int, start: int, shape: tuple[int, ...], box: Box, values: Array) -> None:
    """Write a box as the rows in which it is contiguous in the file."""
    extents = box_shape(box)
    cut = max((axis for axis, size in enumerate(shape) if extents[axis] != size), default=0)
    strides = [stride * values.itemsize for stride in dense_strides(shape)]
    start += sum(part.start * stride for part, stride in zip(box, strides))
    row = math.prod(extents[cut:]) * values.itemsize
    data = values.reshape(-1).view("u1").data
    steps = [range(0, extent * stride, stride) for extent, stride in zip(extents[:cut], strides)]
    for number, offsets in enumerate(itertools.product(*steps)):
        write_at(descriptor, data[number * row : (number + 1) * row], start + sum(offsets))


def save_tiles(path: PathLike, tensor: Tensor, tiles: Iterable[tuple[Box, Array]]) -> None:
    """Write a tensor from tiles that the caller reads, so that it can look at them on the way."""
    with replacing(path) as descriptor:
        start = _begin(descriptor, path, tensor)
        for box, values in tiles:
            _write_tile(descriptor, start, tensor.shape, box, values)


def save_npy(path: PathLike, tensor: Tensor) -> None:
    if not (isinstance(tensor, ViewTensor) and tensor.view.is_verbatim):
        save_tiles(path, tensor, ((box, tensor.read(box)) for box in tensor.tiles()))
        return
    low, high = tensor.view.byte_range()
    buffer = memoryview(bytearray(min(_COPY_BYTES, high - low)))
    with replacing(path) as descriptor:
        start = _begin(descriptor, path, tensor)
        for address in range(low, high, _COPY_BYTES):
            chunk = buffer[: high - address]
            tensor.memory.read_into(address, chunk)
            write_at(descriptor, chunk, start + address - low)


def open_npy(path: PathLike, original: DType | None = None) -> Tensor:
    """Open a file without reading its values. `original` is the type that they were widened from."""
    import numpy as np

    try:
        with open(path, "rb") as file:
            major, _ = np.lib.format.read_magic(file)
            read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, column_major, element = read(file)
            start, size = file.tell(), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise DbgextError(f"cannot read {path}: {error.strerror}", "check the path") from None
    except Exception:  # NumPy lets its parser's many errors through
        raise DbgextError(f"{path} is not a .npy file", "write it with numpy.save or tensor-dump") from None
    if element.kind not in "biufc" or element.char in "gG":
        raise DbgextError(f"{path} holds {element}, not plain numbers", "save it as float32 or similar")
    strides = dense_strides(shape[::-1])[::-1] if column_major else ()
    view = TensorView(start, shape, dtype_named(element.name), strides, type_name="file")
    if view.byte_range()[1] != size:
        raise DbgextError(
            f"{path} has {size - start} bytes of data, but {element.name} {shape_text(shape)} "
            f"needs {view.size * element.itemsize}",
            "it was cut short or altered, so write it again",
        )
    tensor: Tensor = ViewTensor(view, FileMemory(path))
    if not element.isnative:
        tensor = ArrayTensor(np.load(path, mmap_mode="r"))
    if original and original.stored == tensor.dtype.stored:
        tensor.dtype = original
    return tensor
