"""InfiniTrain's precision checker: a log for each rank, and the .npy files of the last iteration."""

from __future__ import annotations

import re
from pathlib import Path

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.files import describe_files, files_at, visible
from dbgext.runs.parsing.text import head_text
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.tensor.view import shape_text
from dbgext.vendors.infinitrain.log import LINE_START, Keys, read_log

DESCRIPTION = "an InfiniTrain precision check"

_LOG = re.compile(r"precision_check_rank_([0-9]+)\.log", re.IGNORECASE)
_FILE = re.compile(r".+_(forward|backward)\.npy", re.IGNORECASE)
_NUMBERED = re.compile(r"[0-9]+[-_ ][^0-9].*_\w+ward\.npy", re.IGNORECASE)
_RANK = re.compile(r"rank_([0-9]+)", re.IGNORECASE)


def _numbered(folder: Path, pattern: re.Pattern[str]) -> dict[int, Path]:
    return {
        int(match[1]): child for child in visible(folder, "rank_") if (match := pattern.fullmatch(child.name))
    }


def _tensor_files(folder: Path | None) -> list[Path]:
    """Empty unless all of the folder's .npy files are named as the checker names them."""
    files = (
        files_at(folder, r"\.npy$") if folder and folder.is_dir() and visible(folder, r"ward\.npy$") else []
    )
    is_numbered = all(_NUMBERED.fullmatch(file.name) for file in files)  # so it has an order of its own
    return files if all(_FILE.fullmatch(file.name) for file in files) and not is_numbered else []


def _is_check(folder: Path) -> bool:
    return bool(_numbered(folder, _LOG)) or any(map(_tensor_files, _numbered(folder, _RANK).values()))


def _timestamped_checks(folder: Path) -> list[Path]:
    stamped = visible(folder, r"^[0-9]{8}_[0-9]{6}$")
    return [child for child in stamped if child.is_dir() and _is_check(child)]


def recognises(path: Path) -> bool:
    if path.is_dir():
        return _is_check(path) or bool(_timestamped_checks(path) or _tensor_files(path))
    return bool(_LOG.fullmatch(path.name) or LINE_START.search(head_text(path)))


def _read_rank(path: Path, log: Path | None, folder: Path | None) -> Run:
    files = _tensor_files(folder)
    records, gaps = read_log(log) if log else ([], [])
    keys = Keys([file.stem for file in files])
    # Each iteration overwrites the files, so they belong to a key's last line.
    latest = {record.name: record for record in records}
    unlogged = []
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        record = keys.record(len(records), file.stem)
        if record.name not in latest:
            record.step = records[-1].step if records else 0
            records.append(record)
            unlogged.append(file.name)
        latest.get(record.name, record).file = file.name
    if log and unlogged:
        gaps.append(Gap(f"{log} has no line for {unlogged[0]}, so it was cut short", GapCode.DAMAGED))
    if files and (missing := [name for name, record in latest.items() if record.file is None]):
        gaps.append(Gap(f"{folder} has no file for {missing[0]}", GapCode.DAMAGED))

    def opener(record: Record) -> Tensor:
        file = (folder or path) / (record.file or "")
        dtype = DTYPES.get(record.dtype or "")
        tensor = open_npy(file, dtype)
        if record.shape not in (None, tensor.shape):
            logged = shape_text(record.shape or ())
            raise DbgextError(
                f"{file} has shape {shape_text(tensor.shape)}, but the log says {logged}",
                "they come from different runs",
            )
        # Every type is saved as float32.
        return tensor if dtype in (None, tensor.dtype) else ArrayTensor(tensor.read(), dtype)

    gaps += describe_files(records, opener)
    for record in records:
        if record.file:  # the values are more exact than the log's six digits
            record.min = record.max = record.mean = record.nan = record.inf = None
    return Dump(path, records, opener, {} if log else {"order": "time"}, gaps, tool="infinitrain")


def read(path: Path, hints: Hints) -> Run:
    if path.is_file():
        rank = _LOG.fullmatch(path.name)
        return _read_rank(path, path, _numbered(path.parent, _RANK).get(int(rank[1])) if rank else None)
    if not _is_check(path):
        checks = _timestamped_checks(path)
        if len(checks) > 1:
            raise DbgextError(
                f"{path} holds {len(checks)} precision checks", f"give one, such as {checks[-1]}"
            )
        if checks:
            return read(checks[0], hints)
        rank = _RANK.fullmatch(path.resolve().name)
        return _read_rank(
            path, _numbered(path.resolve().parent, _LOG).get(int(rank[1])) if rank else None, path
        )
    logs, folders = _numbered(path, _LOG), _numbered(path, _RANK)
    ranks = {
        rank: _read_rank(folders.get(rank) or logs[rank], logs.get(rank), folders.get(rank))
        for rank in sorted({*logs, *folders})
    }
    if ranks.keys() == {0}:
        ranks[0].path = path
        return ranks[0]
    return Run.of_ranks(path, ranks)
