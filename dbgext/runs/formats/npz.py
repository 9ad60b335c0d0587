"""NumPy's .npz archives, in the order in which their arrays were saved."""

from __future__ import annotations

import math
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbgext.errors import DbgextError
from dbgext.runs.dump import Hints
from dbgext.runs.formats._shared import Entry, Header, run_of
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.memory import FileMemory
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView

DESCRIPTION = "a .npz file"

_LOCAL_HEADER_BYTES = 30


class _Member(NamedTuple):
    view: TensorView  # addressed from the start of the member
    is_verbatim: bool  # so it can be read where it lies


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


class _Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.zip = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise DbgextError(f"{path} is not a whole .npz file", "write it with numpy.savez") from None

    def _damaged(self, file: str) -> DbgextError:
        return DbgextError(f"'{file}' in {self.path} is damaged", "write it again")

    def _member(self, file: str) -> _Member:
        info, headers = self.zip.getinfo(file), np.lib.format
        try:
            with self.zip.open(info) as stream:
                major, _ = headers.read_magic(stream)
                read_header = headers.read_array_header_1_0 if major == 1 else headers.read_array_header_2_0
                shape, column_major, element = read_header(stream)
                start = stream.tell()
        except Exception:  # zipfile, its codecs and NumPy's parser each have errors of their own
            raise self._damaged(file) from None
        if element.kind not in "biufc" or element.char in "gG":
            raise DbgextError(
                f"'{file}' in {self.path} holds {element}, not plain numbers", "save it as float32 or similar"
            )
        is_stored = info.compress_type == zipfile.ZIP_STORED
        size = start + math.prod(shape) * element.itemsize
        if size != info.file_size or (is_stored and size != info.compress_size):
            raise self._damaged(file)
        view = TensorView(start, shape, dtype_named(element.name), type_name="file")
        return _Member(view, is_stored and element.isnative and not column_major)

    def header_of(self, file: str) -> Header:
        view = self._member(file).view
        return view.shape, view.dtype

    def tensor_of(self, file: str) -> Tensor:
        view, is_verbatim = self._member(file)
        if not is_verbatim:
            return self._unpacked(file)
        memory, header = FileMemory(self.path), self.zip.getinfo(file).header_offset
        name_and_extra = struct.unpack("<HH", memory.read(header + _LOCAL_HEADER_BYTES - 4, 4))
        address = header + _LOCAL_HEADER_BYTES + sum(name_and_extra) + view.address
        return ViewTensor(TensorView(address, view.shape, view.dtype, type_name="file"), memory)

    def _unpacked(self, file: str) -> Tensor:
        """Through a temporary file, which gives random access in bounded memory."""
        with tempfile.NamedTemporaryFile(prefix="dbgext-", suffix=".npy") as scratch:
            try:
                with self.zip.open(file) as stream:
                    shutil.copyfileobj(stream, scratch, 1 << 20)
                scratch.flush()
            except Exception as error:
                if isinstance(error, OSError) and error.strerror:
                    raise DbgextError(
                        f"cannot unpack {self.path}: {error.strerror}", "point TMPDIR at a larger disk"
                    ) from None
                raise self._damaged(file) from None
            return open_npy(scratch.name)


def read(path: Path, hints: Hints) -> Run:
    archive = _Archive(path)
    files = [file for file in archive.zip.namelist() if file.endswith(".npy")]
    entries = [Entry(file.removesuffix(".npy"), file) for file in files]
    return run_of(path, entries, archive.header_of, archive.tensor_of, "file")
