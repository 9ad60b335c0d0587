""".safetensors files. The library of that name cannot give bfloat16 or float8 without a framework."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dbgext.runs.checked_json import parse_object
from dbgext.runs.checkpoints import FORMAT
from dbgext.runs.dump import Hints
from dbgext.runs.parsing.files import Entry, natural_key, run_of
from dbgext.runs.parsing.refusals import refuse_known_contents
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, dtype_named
from dbgext.tensor.memory import FileMemory
from dbgext.tensor.npy import checked_shape
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

DESCRIPTION = "a .safetensors file"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    **{
        code: dtype_named(code) for code in ("BOOL", "F16", "BF16", "F32", "F64", "C64", "F8_E4M3", "F8_E5M2")
    },
    **{f"{sign}{bits}": dtype_named(f"{sign}{bits}") for sign in "IU" for bits in (8, 16, 32, 64)},
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
    "F4": DTYPES["float4_e2m1fn"],
}


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".safetensors"


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The entries, and where the data starts."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = parse_object(file.read(length).decode() if length <= _MAX_HEADER_BYTES else "")
        except ValueError:
            refuse_known_contents(path)
            raise DbgextError(
                f"{path} is not a .safetensors file", "it may be cut short, so copy it again"
            ) from None
    header.pop("__metadata__", None)
    return header, 8 + length


def read(path: Path, hints: Hints) -> Run:
    header, start = _read_header(path)
    memory, file_size = FileMemory(path), path.stat().st_size

    def view_of(name: str) -> TensorView:
        damaged = DbgextError(f"the entry for '{name}' in {path} is damaged", "write it again")
        try:
            entry = header[name]
            code, shape, (begin, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        except (KeyError, TypeError, ValueError):
            raise damaged from None
        if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
            raise damaged
        if code not in _DTYPES:
            raise DbgextError(f"'{name}' in {path} has the unknown type {code}", "save it in a wider type")
        checked_shape(f"'{name}' in {path}", shape)
        view = TensorView(start + begin, shape, _DTYPES[code], type_name="file")
        if (end - begin) * view.dtype.group != view.size * view.dtype.size:
            raise damaged
        if start + end > file_size:
            raise DbgextError(f"{path} ends before '{name}' does", "it was cut short, so copy it again")
        return view

    # Writers sort the entries by type and name, so the file keeps no execution order.
    entries = [Entry(name, name) for name in sorted(header, key=natural_key)]
    run = run_of(path, entries, "name", lambda name: ViewTensor(view_of(name), memory))
    run.info[FORMAT] = "safetensors"
    return run
