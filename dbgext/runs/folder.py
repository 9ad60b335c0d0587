"""Reading dbgext's own run folders."""

from __future__ import annotations

import functools
import json
import math
from pathlib import Path
from typing import Any

from dbgext.errors import DbgextError
from dbgext.runs.record import FORMAT_VERSION, MANIFEST, RUN_INFO, Record
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text


def _finite_or_none(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


_DECODER = json.JSONDecoder(parse_constant=_finite_or_none, parse_float=_finite_or_none)


def is_run_folder(path: Path) -> bool:
    return (path / RUN_INFO).is_file() or (path / MANIFEST).is_file()


def _decode(data: bytes) -> Any:
    return _DECODER.decode(data.decode("utf-8-sig"))


def _read_info(folder: Path) -> tuple[dict[str, Any], list[str]]:
    try:
        info = _decode((folder / RUN_INFO).read_bytes())
        version, gaps = info["format_version"], [str(gap) for gap in info.get("gaps", [])]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}, [f"{RUN_INFO} is missing or damaged"]
    if version != FORMAT_VERSION:
        raise DbgextError(
            f"{folder} has run format {version}, and this release reads {FORMAT_VERSION}", "upgrade dbgext"
        )
    if not info.get("finished"):
        gaps.append("the recording has not finished: it is still going, was killed, or ran out of disk")
    return info, gaps


def _read_manifest(folder: Path) -> tuple[list[Record], list[str]]:
    records, damage = [], []
    try:
        with open(folder / MANIFEST, "rb") as manifest:
            for number, line in enumerate(manifest, 1):
                try:
                    if line.strip():
                        records.append(Record.from_json(_decode(line)))
                except (ValueError, RecursionError) as error:
                    reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                    damage.append(f"line {number} of {MANIFEST} is damaged ({reason})")
    except OSError as error:
        damage.append(f"cannot read {MANIFEST}: {error.strerror}")
    if len(damage) > 1:
        damage = [f"{damage[0]}, and so are {len(damage) - 1} more"]
    return records, damage


def _open_tensor(folder: Path, record: Record) -> Tensor:
    name = record.file or ""
    path = folder / name
    # Runs come from other people, so a manifest must not reach outside its folder.
    if "/" in name or "\0" in name or (path.is_symlink() and path.resolve().parent != folder.resolve()):
        raise DbgextError(f"'{record.name}' names a file outside {folder}", "the manifest was altered")
    if not path.is_file():
        raise DbgextError(f"{path} is missing", "copy the whole run folder")
    tensor = open_npy(path, DTYPES.get(record.dtype or ""))
    if record.shape is not None and tensor.shape != record.shape:
        raise DbgextError(
            f"{path} has shape {shape_text(tensor.shape)}, but its record says {shape_text(record.shape)}",
            "the run was altered, so record it again",
        )
    return tensor


def read_run_folder(folder: Path) -> Run:
    info, gaps = _read_info(folder)
    records, damage = _read_manifest(folder)
    expected = info.get("records")
    if info.get("finished") and not damage and isinstance(expected, int) and expected != len(records):
        damage = [f"{MANIFEST} has {len(records)} of {expected} records"]
    return Run(folder, records, functools.partial(_open_tensor, folder), info, gaps + damage)
