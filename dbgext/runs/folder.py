"""Reading dbgext's own run folders."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from dbgext.runs.checked_json import parse_object
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.record import FORMAT_VERSION, MANIFEST, RUN_INFO, Record
from dbgext.runs.run import Run, damaged_lines
from dbgext.support.errors import DbgextError
from dbgext.support.reading import open_input, read_settings
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text

_MAX_LINE_BYTES = 1 << 20
_MOST_DAMAGED = 1000  # after so many lines it is no manifest


def is_run_folder(path: Path) -> bool:
    return (path / RUN_INFO).is_file() or (path / MANIFEST).is_file()


def within(folder: Path, name: str) -> Path:
    """Runs come from other people, so neither a name nor a link may lead out of the folder."""
    if "/" in name or not name.isprintable() or name in ("", ".", ".."):
        raise DbgextError(f"the file '{name}' would lie outside {folder}", "the manifest was altered")
    path = folder / name
    if os.path.islink(path) and os.path.dirname(os.path.realpath(path)) != os.path.realpath(folder):
        raise DbgextError(f"{path} is a link that leads outside {folder}", "if you trust it, use `cp -rL`")
    return path


def _read_info(folder: Path) -> tuple[dict[str, Any], list[Gap]]:
    path, damaged = within(folder, RUN_INFO), [Gap(f"{RUN_INFO} is missing or damaged", GapCode.DAMAGED)]
    try:
        info = parse_object(read_settings(path))
    except (DbgextError, ValueError):
        return {}, damaged
    version, gaps = info.get("format_version"), info.get("gaps", [])
    if version not in (None, FORMAT_VERSION):
        raise DbgextError(
            f"{folder} has run format {version!r}, and this release reads {FORMAT_VERSION}", "upgrade dbgext"
        )
    if version is None or not isinstance(gaps, list):
        return {}, damaged
    codes = info.get("gap_codes")
    if not isinstance(codes, list) or len(codes) != len(gaps):
        codes = [None] * len(gaps)
    gaps = [Gap(str(text), GapCode(str(code))) for text, code in zip(gaps, codes)]
    if info.get("finished") is not True:
        text = "the recording has not finished: it is still going, was killed, or ran out of disk"
        gaps.append(Gap(text, GapCode.UNFINISHED))
    return info, gaps


def _read_manifest(folder: Path) -> tuple[list[Record], list[Gap]]:
    path = within(folder, MANIFEST)
    records: list[Record] = []
    reasons: dict[int, str] = {}  # by line number
    try:
        manifest = open_input(path)
    except DbgextError as error:
        return [], [Gap(error.cause, GapCode.DAMAGED)]
    with manifest:
        for number, line in enumerate(iter(lambda: manifest.readline(_MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > _MAX_LINE_BYTES:
                reasons[number] = f"it is above {_MAX_LINE_BYTES >> 20} MiB, so the rest was not read"
                break
            try:
                if text := line.decode("utf-8-sig").strip():
                    records.append(Record.from_json(parse_object(text)))
            except ValueError as error:
                reasons[number] = str(error)
            if len(reasons) == _MOST_DAMAGED:
                break
    return records, damaged_lines(MANIFEST, list(reasons), next(iter(reasons.values()), ""))


def _open_tensor(folder: Path, record: Record) -> Tensor:
    path = within(folder, record.file or "")
    if not os.path.isfile(path):
        raise DbgextError(f"{path} is missing", "copy the whole run folder")
    tensor = open_npy(path, DTYPES.get(record.dtype or ""))
    dtype = record.dtype if record.dtype in DTYPES else tensor.dtype.name  # a later release may know more
    shape = tensor.shape if record.shape is None else record.shape
    if (tensor.dtype.name, tensor.shape) != (dtype, shape):
        raise DbgextError(
            f"{path} holds {tensor.dtype} {shape_text(tensor.shape)}, "
            f"but its record says {dtype} {shape_text(shape)}",
            "the run was altered, so record it again",
        )
    return tensor


def read_run_folder(folder: Path) -> Run:
    info, gaps = _read_info(folder)
    records, damage = _read_manifest(folder)
    expected = info.get("records")
    if info.get("finished") and not damage and isinstance(expected, int) and expected != len(records):
        damage = [Gap(f"{MANIFEST} has {len(records)} of {expected} records", GapCode.DAMAGED)]
    return Run(folder, records, functools.partial(_open_tensor, folder), info, gaps + damage)
