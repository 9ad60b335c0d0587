"""The two layouts of torch.save: a zip archive, and before PyTorch 1.6 a row of pickles and storages."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from dbgext.runs.formats.torch_save.inert import InertUnpickler, Storage
from dbgext.runs.parsing.files import start_of_member
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.memory import Memory

OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # a number, as its first pickle spells it

_STORAGE_TYPES = {
    "Long": "int64", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32",
}  # fmt: skip
_SAVE_AGAIN = "load it with PyTorch, and save it again"


class Saved(NamedTuple):
    root: Any
    places: dict[str, range]  # the bytes of each storage, by its key
    memory: Memory


def storage_dtype(storage: Storage) -> DType:
    name = storage.arguments[0].name.rpartition(".")[2].removesuffix("Storage")
    return dtype_named(_STORAGE_TYPES.get(name, name))


def pickle_in(archive: zipfile.ZipFile) -> str | None:
    return next((name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"), None)


def read_archive(path: Path, stream: IO[bytes], memory: Memory) -> list[Saved]:
    """Return what was saved, and then TorchScript's constants, where a frozen module has its weights."""
    archive = zipfile.ZipFile(stream)
    folder = (pickle_in(archive) or "").partition("/")[0]
    members = {info.filename.removeprefix(f"{folder}/"): info for info in archive.infolist()}
    if "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big":
        raise DbgextError(f"{path} comes from a big-endian machine", _SAVE_AGAIN)
    found = []
    for part in (each for each in ("data", "constants") if f"{each}.pkl" in members):
        places = {}
        for name, info in members.items():
            if name.startswith(f"{part}/"):
                if info.compress_type != zipfile.ZIP_STORED:
                    raise DbgextError(f"{path} was compressed after PyTorch wrote it", _SAVE_AGAIN)
                start = start_of_member(memory, info)
                places[name.partition("/")[2]] = range(start, start + info.compress_size)
        found.append(Saved(InertUnpickler(archive.open(members[f"{part}.pkl"])).load(), places, memory))
    return found


def read_row(path: Path, stream: IO[bytes], memory: Memory) -> list[Saved]:
    for _ in ("magic number", "version", "machine"):
        InertUnpickler(stream).load()
    unpickler = InertUnpickler(stream)
    root, keys = unpickler.load(), InertUnpickler(stream).load()
    storages = {each.arguments[1]: each for each in unpickler.storages}
    places, start = {}, stream.tell()
    for key in keys:  # each has its count of elements before it
        places[key] = range(
            start + 8, start + 8 + storages[key].arguments[3] * storage_dtype(storages[key]).size
        )
        start = places[key].stop
    if start > stream.seek(0, 2):
        raise DbgextError(f"{path} ends before its tensors do", "it was cut short, so copy it again")
    return [Saved(root, places, memory)]
