"""Streaming .npy files in and out."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import itertools
import math
import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from dbgext.support.background import IN_FLIGHT, Submit, background_jobs
from dbgext.support.errors import DbgextError
from dbgext.support.files import DiskFull, replacing, write_at
from dbgext.support.reading import PathLike, open_input
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.memory import BufferMemory, FileMemory
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor
from dbgext.tensor.view import (
    Box,
    TensorView,
    box_shape,
    check_shape,
    column_major_strides,
    dense_strides,
    shape_text,
)

if TYPE_CHECKING:
    import numpy as np

    from dbgext.tensor.decode import Array

_COPY_BYTES = 2 << 20
_LARGE_BYTES = 8 << 20
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it applies only after reading them all


def npy_header(tensor: Tensor) -> bytes:
    text = f"{{'descr': '{tensor.dtype.stored}', 'fortran_order': False, 'shape': {tensor.shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def stored_bytes(tensor: Tensor) -> int:
    return tensor.size * tensor.dtype.stored_size


def _reserve(descriptor: int, path: PathLike, size: int) -> None:
    """Find a full disk before writing. Allocating at once is also faster than block by block."""
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks and size > disk.f_bfree * disk.f_frsize:
        raise DiskFull(path)
    # Not posix_fallocate, which writes to every block where the file system cannot do this.
    ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


@contextlib.contextmanager
def _writing(path: PathLike, tensor: Tensor) -> Iterator[tuple[int, int, Submit]]:
    """Yields the descriptor, where the data starts, and a way to run writes."""
    header = npy_header(tensor)
    with replacing(path) as descriptor:
        write_at(descriptor, header, 0)
        if stored_bytes(tensor) < _LARGE_BYTES:
            yield descriptor, len(header), lambda job: job()
            return
        _reserve(descriptor, path, len(header) + stored_bytes(tensor))
        with background_jobs() as submit:
            yield descriptor, len(header), submit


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
    with _writing(path, tensor) as (descriptor, start, submit):
        for box, values in tiles:
            submit(functools.partial(_write_tile, descriptor, start, tensor.shape, box, values))


def save_npy(path: PathLike, tensor: Tensor) -> None:
    if not (isinstance(tensor, ViewTensor) and tensor.view.is_verbatim):
        save_tiles(path, tensor, ((box, tensor.read(box)) for box in tensor.tiles()))
        return
    low, high = tensor.view.byte_range()
    buffers = itertools.cycle([memoryview(bytearray(min(_COPY_BYTES, high - low))) for _ in range(IN_FLIGHT)])
    with _writing(path, tensor) as (descriptor, start, submit):
        end = start + high - low
        # Chunks are aligned in the file, which lets the kernel use large pages for it.
        for position in range(0, end, _COPY_BYTES):
            first = max(position, start)
            chunk = next(buffers)[: min(position + _COPY_BYTES, end) - first]
            tensor.memory.read_into(low + first - start, chunk)
            submit(functools.partial(write_at, descriptor, chunk, first))


def checked_shape(label: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape that a file claims, refused in that file's name."""
    try:
        check_shape(shape)
    except DbgextError as error:
        raise DbgextError(f"{label}: {error.cause}", "it is damaged, so write it again") from None
    return shape


class NpyHeader(NamedTuple):
    view: TensorView  # addressed from the start of the file
    is_native: bool  # in its byte order


class HoldsText(DbgextError):
    """An array of strings or dates, which nobody would take for a tensor."""


def _element_type(element: np.dtype[Any], bits_of: DType | None, label: str) -> DType:
    """NumPy saves a bfloat16 or a float8 as bytes with no type, and people save them as integers."""
    is_bytes = element.kind == "V" and element.names is None and element.itemsize <= 2
    if bits_of and (bits_of.kind, bits_of.size, bits_of.group) == ("float", element.itemsize, 1):
        is_lacking = bits_of.widened and element.kind in "iu"
        if is_bytes or (element.isnative and (is_lacking or element.name == "uint16")):
            return bits_of
    if is_bytes:
        example = "bf16" if element.itemsize == 2 else "float8_e4m3fn"
        raise DbgextError(
            f"{label} does not say what its {8 * element.itemsize}-bit values are",
            f"add --dtype, such as --dtype {example}",
        )
    if element.kind not in "biufc" or element.char in "gG":
        error = HoldsText if element.kind in "SUMm" else DbgextError
        advice = (
            "save each array in it under its own name"
            if element.kind == "O"
            else "save it as float32 or similar"
        )
        raise error(f"{label} holds {element}, not plain numbers", advice)
    return dtype_named(element.name)


_HEADERS: dict[tuple[bytes, int, DType | None], NpyHeader] = {}
_MOST_HEADERS = 4096


def read_npy_header(stream: IO[bytes], size: int, label: str, bits_of: DType | None = None) -> NpyHeader:
    """Of a file or an archive's member that has `size` bytes. `bits_of` is the type of bare bits."""
    return _known_header(stream.read(_MAX_HEADER_BYTES), size, label, bits_of)


def _known_header(start: bytes, size: int, label: str, bits_of: DType | None) -> NpyHeader:
    """A run's files have few different headers, and parsing one costs more than reading a small tensor."""
    key = start[: start.find(b"\n", 10) + 1], size, bits_of
    if key not in _HEADERS:
        header = _parse_header(start, size, label, bits_of)
        if header.view.address != len(key[0]) or len(_HEADERS) >= _MOST_HEADERS:
            return header
        _HEADERS[key] = header
    return _HEADERS[key]


def _parse_header(first_bytes: bytes, size: int, label: str, bits_of: DType | None) -> NpyHeader:
    import numpy as np

    head = io.BytesIO(first_bytes.replace(b"'<f1'", b"'|V1'", 1))  # float8_e5m2
    try:
        major, _ = np.lib.format.read_magic(head)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd literals, and of files from Python 2
            shape, column_major, element = read(head)
    except Exception:  # NumPy lets its parser's many errors through
        raise DbgextError(f"{label} is not a .npy file", "write it with numpy.save or tensor-dump") from None
    dtype = _element_type(element, bits_of, label)
    start, shape = head.tell(), checked_shape(label, tuple(map(int, shape)))
    strides = column_major_strides(shape) if column_major else ()
    view = TensorView(start, shape, dtype, strides, type_name="file")
    if view.byte_range()[1] != size:
        raise DbgextError(
            f"{label} has {size - start} bytes of data, but {element.name} {shape_text(shape)} "
            f"needs {view.size * element.itemsize}",
            "it was cut short or altered, so write it again",
        )
    return NpyHeader(view, element.isnative)


def open_npy(path: PathLike, original: DType | None = None, bits_of: DType | None = None) -> Tensor:
    """Open a file without reading its values. `original` is the type that they were widened from."""
    import numpy as np

    with open_input(path) as file:
        start = os.read(file.fileno(), _MAX_HEADER_BYTES)
        size = os.fstat(file.fileno()).st_size
    view, is_native = _known_header(start, size, str(path), bits_of)
    tensor: Tensor = ViewTensor(view, BufferMemory(start) if len(start) == size else FileMemory(path))
    if view.size and not is_native:
        element = np.dtype(view.dtype.stored).newbyteorder()
        values = np.memmap(path, element, "r", view.address, view.shape, "C" if view.is_dense else "F")
        tensor = ArrayTensor(values)
    if original and original.stored == tensor.dtype.stored:
        tensor.dtype = original
    return tensor
