"""msprobe's dumps: a dump.json for each step and rank, with each call's statistics and perhaps its files."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dbgext.runs.dump import Dump, Hints, SourceLine
from dbgext.runs.formats import torch_save
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.files import describe_files, visible
from dbgext.runs.parsing.text import head_text
from dbgext.runs.record import UNCOUNTED, Record, slot_suffix
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import check_shape, shape_text

DESCRIPTION = "an msprobe dump"

_DUMP, _STACKS, _PARENTS, _VALUES = "dump.json", "stack.json", "construct.json", "dump_tensor_data"
_INPUTS = ("input_args", "input", "input_kwargs", "parameters")
_FRAME = re.compile(r"File (.{1,4096}?), line ([0-9]{1,9}), in [^,]*,\s*(.*)", re.DOTALL)
_UNWRITTEN = re.compile(r"(new_)?empty(_like|_strided)?")


def _dumps_in_step(folder: Path) -> list[Path]:
    homes = [folder, *(each for each in visible(folder, r"^(rank|proc)[0-9]*$") if each.is_dir())]
    return [each / _DUMP for each in homes if (each / _DUMP).is_file()]


def _dumps(path: Path) -> list[Path]:
    steps = [each for each in visible(path, r"^step[0-9]{1,9}$") if each.is_dir()]
    return [file for folder in steps or [path] for file in _dumps_in_step(folder)]


def recognises(path: Path) -> bool:
    if path.is_dir():
        return bool(_dumps(path))
    head = head_text(path, 4096)
    marks = '"dump_data_dir"', '"input_args"'
    return path.name == _DUMP or (head.lstrip().startswith("{") and any(each in head for each in marks))


def _tensors_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "shape" in value and "dtype" in value:
        yield value
    elif isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)


def _describe(record: Record, entry: dict[str, Any]) -> None:
    """msprobe does not count NaNs and infinities, so one stands for any number of them."""
    record.shape = tuple(map(int, entry["shape"]))
    check_shape(record.shape)
    dtype = str(entry["dtype"]).rpartition(".")[2].lower()
    record.dtype = dtype if dtype in DTYPES else None
    found = {key: float(entry[key]) for key in ("Min", "Max", "Mean", "Norm") if entry.get(key) is not None}
    if "Min" in found and "Max" in found:
        extremes = found["Min"], found["Max"]
        record.nan, record.inf = int(any(map(math.isnan, extremes))), int(any(map(math.isinf, extremes)))
        record.extra[UNCOUNTED] = True
        finite = {key: value for key, value in found.items() if math.isfinite(value)}
        record.min, record.max, record.mean = finite.get("Min"), finite.get("Max"), finite.get("Mean")
        record.norm = finite.get("Norm")
    elif not math.prod(record.shape):
        record.nan = record.inf = 0
    elif "data_name" not in entry:
        record.error = "msprobe kept neither its values nor its statistics"


def _beside(file: Path, name: str) -> dict[str, Any]:
    """Return one of the files that only add to dump.json."""
    try:
        return dict(json.loads(read_text(file.with_name(name))))
    except (DbgextError, RecursionError, TypeError, ValueError):
        return {}


def _stacks(file: Path) -> dict[str, list[SourceLine]]:
    """Return the user's lines of each call, outermost first. Newer releases list a stack once."""
    found: dict[str, list[SourceLine]] = {}
    for key, value in _beside(file, _STACKS).items():
        calls, frames = value if value and isinstance(value[0], list) else ([key], value)
        parts = (match for frame in frames or () if (match := _FRAME.match(frame)))
        lines = [SourceLine(each[1], int(each[2]), each[3].strip()) for each in parts]
        users = [each for each in lines[::-1] if "-packages/" not in each.file]
        found.update((call, users) for call in calls)
    return found


def _add_calls(run: Dump, file: Path, step: int) -> None:
    stacks, parents = _stacks(file), _beside(file, _PARENTS).values()
    containers = {each[0] if isinstance(each, list) else each for each in parents}
    for name, call in json.loads(read_text(file))["data"].items():
        words, number = [word for word in name.split(".") if not word.isdigit()], len(run.records)
        op, phase = words[-2] if len(words) > 1 else name, words[-1]
        if _UNWRITTEN.fullmatch(op):
            continue
        stack = stacks.get(name, [])
        # These read more than they list, so that agreeing inputs would put the blame on them.
        reads_more = phase == "backward" or name in containers
        inputs = [call[key] for key in _INPUTS if key in call and not reads_more]
        outputs = [value for key, value in call.items() if key not in _INPUTS]
        for role, given in (("input", inputs), ("output", outputs)):
            for slot, entry in enumerate(_tensors_in(given)):
                record = Record(len(run.records), name + slot_suffix(role, slot), op, role, slot, step)
                record.call, record.phase = number, phase if phase in ("forward", "backward") else None
                record.source = stack[-1].place if stack else None
                _describe(record, entry)
                if "data_name" in entry:  # the folder that dump.json names may have been moved
                    record.file = str(file.with_name(_VALUES) / Path(entry["data_name"]).name)
                    record.min = record.max = record.mean = record.nan = record.inf = record.norm = None
                    record.extra.clear()
                run.stacks[record.seq] = stack
                run.records.append(record)


def _open(record: Record) -> Tensor:
    file = Path(record.file or "")
    if not file.is_file():
        raise DbgextError(f"{file} is missing", "copy the whole folder")
    if file.suffix == ".npy":
        tensor = open_npy(file, DTYPES.get(record.dtype or ""))
    else:
        saved = torch_save.read(file, Hints())
        tensor = saved.tensor(saved.find(file.stem))
    if tensor.shape != record.shape:
        raise DbgextError(
            f"{file} has shape {shape_text(tensor.shape)}, unlike its entry", "they come from different runs"
        )
    return tensor


def _read_rank(path: Path, files: list[Path]) -> Run:
    run = Dump(path, [], _open, tool="msprobe", for_values='dump it with the task "tensor"')
    steps: dict[int, Path] = {}
    for file in files:
        numbered = (re.fullmatch(r"step([0-9]{1,9})", each.name) for each in file.parents)
        step = next((int(match[1]) for match in numbered if match), 0) if len(files) > 1 else 0
        if steps.setdefault(step, file) != file:
            raise DbgextError(
                f"{path} holds the dumps of several processes", f"give one, such as {file.parent}"
            )
        try:
            _add_calls(run, file, step)
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
            raise DbgextError(f"{file} is cut short or damaged", "dump it again") from None
    if unread := next((each for each in run if each.error), None):
        run.gaps.append(Gap(f"'{unread.name}' cannot be read: {unread.error}", GapCode.UNREADABLE))
    run.gaps += describe_files(run.records, _open)
    return run


def read(path: Path, hints: Hints) -> Run:
    ranks: dict[int, list[Path]] = {}
    for file in _dumps(path) if path.is_dir() else [path]:
        rank = re.fullmatch(r"rank([0-9]{1,9})", file.parent.name)
        ranks.setdefault(int(rank[1]) if rank else 0, []).append(file)
    if len(ranks) == 1:
        return _read_rank(path, *ranks.values())
    return Run.of_ranks(path, {rank: _read_rank(files[0].parent, files) for rank, files in ranks.items()})
