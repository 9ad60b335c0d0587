"""NumPy's .npz archives, in the order in which their arrays were saved."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from dbgext.runs.dump import Hints
from dbgext.runs.parsing.files import Entry, run_of, start_of_member
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.memory import FileMemory
from dbgext.tensor.npy import NpyHeader, open_npy, read_npy_header
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView

DESCRIPTION = "a .npz file"

_LARGER_DISK = "point TMPDIR at a larger disk"
# NumPy writes only these. zipfile unpacks the others without any bound, even to read a header.
_MOST_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


class _Archive:
    def __init__(self, path: Path, bits_of: DType | None) -> None:
        self.path = path
        self._bits_of = bits_of
        try:
            self.zip = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise DbgextError(f"{path} is not a whole .npz file", "write it with numpy.savez") from None
        # Members that overlap would let a small archive stand for any amount of work.
        if sum(info.compress_size for info in self.zip.infolist()) > path.stat().st_size:
            raise DbgextError(f"{path} is damaged: it is smaller than its members", "write it again")

    def _damaged(self, file: str) -> DbgextError:
        return DbgextError(f"'{file}' in {self.path} is damaged", "write it again")

    def _header(self, file: str) -> NpyHeader:
        info, label = self.zip.getinfo(file), f"'{file}' in {self.path}"
        if info.compress_type not in _MOST_EXPANSION:
            raise DbgextError(f"{label} is not compressed as NumPy does it", "unzip it, and give the folder")
        if info.file_size > info.compress_size * _MOST_EXPANSION[info.compress_type]:
            raise self._damaged(file)
        try:
            with self.zip.open(info) as stream:
                return read_npy_header(stream, info.file_size, label, self._bits_of)
        except DbgextError:
            raise
        except Exception:  # zipfile and zlib each have errors of their own
            raise self._damaged(file) from None

    def view_of(self, file: str) -> TensorView:
        return self._header(file).view

    def tensor_of(self, file: str) -> Tensor:
        (view, is_native), info = self._header(file), self.zip.getinfo(file)
        if info.compress_type != zipfile.ZIP_STORED or not is_native:
            return self._unpacked(file)
        memory = FileMemory(self.path)
        return ViewTensor(replace(view, address=start_of_member(memory, info) + view.address), memory)

    def _unpacked(self, file: str) -> Tensor:
        """Through a temporary file, which gives random access in bounded memory."""
        if (size := self.zip.getinfo(file).file_size) > shutil.disk_usage(tempfile.gettempdir()).free:
            raise DbgextError(f"'{file}' in {self.path} unpacks to {size:,} bytes", _LARGER_DISK)
        with tempfile.NamedTemporaryFile(prefix="dbgext-", suffix=".npy") as scratch:
            try:
                with self.zip.open(file) as stream:
                    shutil.copyfileobj(stream, scratch, 1 << 20)
                scratch.flush()
            except Exception as error:
                if isinstance(error, OSError) and error.strerror:
                    raise DbgextError(f"cannot unpack {self.path}: {error.strerror}", _LARGER_DISK) from None
                raise self._damaged(file) from None
            return open_npy(scratch.name, bits_of=self._bits_of)


def read(path: Path, hints: Hints) -> Run:
    archive = _Archive(path, hints.dtype)
    files = [file for file in dict.fromkeys(archive.zip.namelist()) if file.endswith(".npy")]
    entries = [Entry(file.removesuffix(".npy"), file) for file in files]
    return run_of(path, entries, "file", archive.tensor_of, archive.view_of)
