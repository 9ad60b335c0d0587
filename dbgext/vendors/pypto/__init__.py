"""PyPTO: the files of `pass_verify_save`, and the per-operator files of a verify folder."""

from __future__ import annotations

import math
import re
from pathlib import Path

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.parsing.files import describe_files, files_at, raw_tensor
from dbgext.runs.parsing.text import csv_rows, integers_in
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.npy import checked_shape
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text
from dbgext.vendors.pypto.report import dtype_called, read_outputs, report_in

DESCRIPTION = "a PyPTO dump"

_CODES = "INT4 INT8 INT16 INT32 INT64 FP8 FP16 FP32 BF16 HF4 HF8 UINT8 UINT16 UINT32 UINT64 BOOL DOUBLE"
_TYPE_NAMES = {**dict(enumerate(_CODES.split())), 19: "FP8E8M0", **dict.fromkeys(range(20, 24), "FP4")}
_AMBIGUOUS_CODES = ("5", "17", "18")  # an unnamed float8, and two that swapped their meanings after 0.2.0
_STAMPED = re.compile(r"(.+)_([0-9]{13,})")


def _sibling(file: Path, suffix: str) -> Path | None:
    return next(
        (each for case in (suffix, suffix.upper()) if (each := file.with_suffix(case)).is_file()), None
    )


def _saved(path: Path) -> list[Path]:
    """The .data files, if any has its .csv. The .csv stands for the pair too."""
    if path.is_file() and path.suffix.lower() == ".csv":
        return [data] if (data := _sibling(path, ".data")) else []
    files = files_at(path, r"\.data$")
    if not files and (path / "tensor").is_dir():
        return _saved(path / "tensor")
    return files if any(_sibling(file, ".csv") for file in files) else []


def _report_for(path: Path) -> Path | None:
    if report := report_in(path):
        return report
    files = [file for file in files_at(path, "~") if file.name.count("~") == 8]
    return report_in(files[0].resolve().parent.parent) if files else None


def recognises(path: Path) -> bool:
    return bool(_saved(path) or _report_for(path))


def _saved_dtype(table: Path, code: str, hints: Hints) -> DType:
    if code not in _AMBIGUOUS_CODES:
        return dtype_called(_TYPE_NAMES.get(integers_in(code)[0], code) if code.isdecimal() else code, table)
    if hints.dtype and hints.dtype.name.startswith("float8"):
        return hints.dtype
    raise DbgextError(
        f"dtype {code} in {table} is E4M3 or E5M2, depending on PyPTO's release",
        "add --dtype f8e4m3 or f8e5m2",
    )


def _open_saved(file: Path, hints: Hints) -> Tensor:
    if (table := _sibling(file, ".csv")) is None:
        raise DbgextError(f"{file} has no .csv beside it", "copy both files")
    rows = csv_rows(
        table, lambda cells: len(cells) > 1 and bool({"dtype", "shape", "element_count"} & {*cells})
    )
    fields = {}
    for row in rows:
        key, value, *_ = [*filter(None, row), ""]
        fields[key.lower()] = re.sub(r"[.,]0{1,2}$", "", value)
    shape_cell, count = fields.get("shape"), re.sub(r"[,.'\s](?=\d{3})", "", fields.get("element_count", ""))
    if "dtype" not in fields or shape_cell is None or not re.fullmatch(r"([0-9]+([xX][0-9]+)*)?", shape_cell):
        raise DbgextError(f"{table} has no readable dtype and shape", "it was cut short or altered")
    shape = checked_shape(table, integers_in(shape_cell))
    dtype = _saved_dtype(table, fields["dtype"], hints)
    if count.isdecimal() and (counted := integers_in(count)[0]) != math.prod(shape):
        raise DbgextError(
            f"{table} counts {counted:,} elements, which contradicts its shape {shape_text(shape)}",
            "a view is saved with its whole parent, whose shape is lost, so save a copy of it",
        )
    return raw_tensor(file, shape, dtype)


def _read_saved(path: Path, hints: Hints) -> Run:
    stamps = {file: _STAMPED.fullmatch(file.stem) for file in _saved(path)}
    times = {
        file: int(stamp[2]) if stamp else file.stat().st_mtime_ns // 1000 for file, stamp in stamps.items()
    }
    files = sorted(times, key=times.__getitem__)
    names = [stamp[1] if (stamp := stamps[file]) else file.stem for file in files]
    records = [Record(seq, name, name, file=file.name) for seq, (name, file) in enumerate(zip(names, files))]

    def opener(record: Record) -> Tensor:
        return _open_saved(files[record.seq], hints)

    info = {"order": "file" if all(stamps.values()) else "time"}
    return Dump(path, records, opener, info, describe_files(records, opener), tool="pypto")


def read(path: Path, hints: Hints) -> Run:
    if (report := _report_for(path)) is None:
        return _read_saved(path, hints)
    outputs, gaps = read_outputs(report)
    if not (is_whole := report_in(path) is not None):
        wanted = path.resolve()
        outputs, gaps = [each for each in outputs if wanted in (each.path, each.path.parent)], []
    if not outputs:
        raise DbgextError(f"{report} lists no tensor of {path}", "set pass_verify_save_tensor")
    stages = {stage: step for step, stage in enumerate(dict.fromkeys(each.stage for each in outputs))}
    records = []
    for seq, each in enumerate(outputs):
        name = "~".join(each.name)
        record = Record(seq, f"{each.stage}/{name}" if is_whole else name, each.name.opcode)
        record.step, record.scope, record.file = stages[each.stage], each.stage, each.path.name
        records.append(record)

    def opener(record: Record) -> Tensor:
        return outputs[record.seq].open()

    gaps += describe_files(records, opener)
    return Dump(path, records, opener, {"order": "file"}, gaps, tool="pypto")
