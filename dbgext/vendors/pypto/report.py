"""The reports of a PyPTO verify folder, which alone say what its per-operator files hold."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.files import files_at, raw_tensor, visible
from dbgext.runs.parsing.text import csv_rows, integers_in
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import Tensor

BASELINE = "tensor_graph"
FIRST_REPORT = "verify_result.csv"

_REPORTS = (FIRST_REPORT, "verify_result_metadata.csv", "verify_graph_data_metainfo.csv")
_VERDICTS = (FIRST_REPORT, "verify_result_brief.csv", "verify_graph_result_brief.csv")
_OUTPUT_FILE = re.compile(r"(?:[^~/]*~){8}[^~/]*\.data", re.IGNORECASE)  # never a path
# Every release renamed the columns. The first title that a report has counts.
_TITLES = {
    "pass": ("passname", "phase_name", "b>phase_name", "verifytype"),
    "file": ("outputtensor", "filename"),
    "shape": ("outputvalidshape", ":validshape"),
    "dtype": ("outputdtype", ":datatype"),
    "offset": ("tensoroffset", ":offset"),
    "target": ("offset", "op_attr_sym_offset"),
    "verdict": ("verifyresult", "ab>result"),
}
_DTYPES = {
    **{name.upper(): dtype for name, dtype in DTYPES.items() if dtype.kind in ("int", "uint", "bool")},
    "FP16": DTYPES["float16"],
    "FP32": DTYPES["float32"],
    "BF16": DTYPES["bfloat16"],
    "DOUBLE": DTYPES["float64"],
    "FP8E4M3": DTYPES["float8_e4m3fn"],
    "FP8E5M2": DTYPES["float8_e5m2"],
    "FP8E8M0": DTYPES["float8_e8m0fnu"],
}


def dtype_called(name: str, path: Path) -> DType:
    try:
        return _DTYPES[name.upper().removeprefix("DT_").replace("_", "")]
    except KeyError:
        raise DbgextError(f"{path} has the type '{name}', which cannot be decoded") from None


class OperatorName(NamedTuple):
    root: str
    call: str
    loop: str
    function: str
    op_magic: str
    opcode: str
    raw_magic: str
    tensor_magic: str


class Output(NamedTuple):
    """One result of one operator in one pass."""

    stage: str  # the pass, or the baseline
    path: Path
    name: OperatorName
    shape: tuple[int, ...]
    dtype: str
    offset: tuple[int, ...]  # within the raw tensor; empty where the report does not say
    target: str  # where a copy reads or writes

    def open(self) -> Tensor:
        if not self.dtype:
            raise DbgextError(f"the report's row for {self.path} is cut short")
        return raw_tensor(self.path, self.shape, dtype_called(self.dtype, self.path))


def _first_of(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((file for file in files_at(folder, "^verify_") if file.name.lower() in names), None)


def report_in(folder: Path) -> Path | None:
    return _first_of(folder, _REPORTS) if folder.is_dir() else None


def _rows(report: Path, needed: tuple[str, ...]) -> list[dict[str, str]]:
    header, *rows = csv_rows(report, lambda cells: all(set(_TITLES[key]) & set(cells) for key in needed))
    titles = [title.lower() for title in header]
    columns = {
        key: next((titles.index(name) for name in names if name in titles), None)
        for key, names in _TITLES.items()
    }
    return [
        {key: "" if at is None or at >= len(row) else row[at] for key, at in columns.items()} for row in rows
    ]


def _stage(text: str) -> str:
    """0.1 puts the function's name before the pass's."""
    return BASELINE if text.lower() == BASELINE else re.sub(r"^function_.*\.(?=pass_)", "", text)


def read_outputs(report: Path) -> tuple[list[Output], list[Gap]]:
    """In the order of execution, and the gaps."""
    folders = [child for child in visible(report.parent) if child.is_dir()]
    places = {
        file.name.lower(): file for each in folders for file in files_at(each) if file.name.count("~") == 8
    }
    outputs, listed = [], set()
    for row in _rows(report, ("pass", "file", "shape", "dtype")):
        file, shape = row["file"], integers_in(row["shape"])
        if _OUTPUT_FILE.fullmatch(file) and file.lower() not in listed:
            listed.add(file.lower())
            # A missing file gets a place within the folder, whatever its row says.
            stage = re.sub(r"^\.+$|/", "_", row["pass"])
            path = places.get(file.lower()) or report.parent / stage / file
            name = OperatorName(*path.name.split("~")[:8])
            output = Output(
                _stage(row["pass"]),
                path,
                name,
                shape,
                row["dtype"],
                integers_in(row["offset"]),
                row["target"],
            )
            outputs += [output] if min(shape, default=1) > 0 else []  # an empty tile has no file
    unlisted = [str(path) for name, path in places.items() if name not in listed]
    cut = [f"{report} has no row for {name}, so it was cut short" for name in unlisted[:1]]
    return outputs, [Gap(text, GapCode.DAMAGED) for text in cut]


def own_verdicts(folder: Path) -> dict[str, bool]:
    """Whether PyPTO itself accepted the final results of each pass."""
    verdicts: dict[str, bool] = {}
    report = _first_of(folder, _VERDICTS)
    try:
        rows = _rows(report, ("pass", "verdict")) if report else []
    except DbgextError:
        return {}
    for row in rows:
        if row["verdict"].upper().startswith(("PASS", "FAIL")):
            stage = _stage(row["pass"])
            verdicts[stage] = verdicts.get(stage, True) and row["verdict"].upper().startswith("PASS")
    return verdicts
