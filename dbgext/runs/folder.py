"""Reading dbgext's own run folders."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dbgext.operators.readers import normalize
from dbgext.runs.checked_json import parse_object
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import Graph, Result
from dbgext.runs.lines import MAX_LINE_BYTES
from dbgext.runs.operators import OPERATORS, STEPS, Input, Operator
from dbgext.runs.record import FORMAT_VERSION, MANIFEST, RUN_INFO, Record
from dbgext.runs.run import Run, damaged_lines
from dbgext.runs.steps import parse_results
from dbgext.runs.updates import TENSORS, UPDATES, Parameter, Update, updates_of
from dbgext.support.errors import DbgextError
from dbgext.support.reading import open_input, read_settings
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import shape_text

UNSETTLED = re.compile(r"child_[0-9]+_[0-9]+")  # a child process's folder, until the recording ends
_MOST_DAMAGED = 1000  # after so many lines it is no manifest
_Item = TypeVar("_Item")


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


def read_info(folder: Path) -> tuple[dict[str, Any], list[Gap]]:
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


def _read_lines(
    folder: Path, name: str, parse: Callable[[dict[str, Any]], _Item]
) -> tuple[list[_Item], list[Gap]]:
    """What `parse` makes of each line of a JSON Lines file, and a gap for those that it refuses."""
    path = within(folder, name)
    items: list[_Item] = []
    reasons: dict[int, str] = {}  # by line number
    try:
        lines = open_input(path)
    except DbgextError as error:
        return [], [Gap(error.cause, GapCode.DAMAGED)]
    with lines:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                reasons[number] = f"it is above {MAX_LINE_BYTES >> 20} MiB, so the rest was not read"
                break
            try:
                if text := line.decode("utf-8-sig").strip():
                    items.append(parse(parse_object(text)))
            except ValueError as error:
                reasons[number] = str(error)
            if len(reasons) == _MOST_DAMAGED:
                break
    return items, damaged_lines(name, list(reasons), next(iter(reasons.values()), ""))


def _miscount(name: str, found: int, expected: object, unit: str) -> list[Gap]:
    is_wrong = isinstance(expected, int) and expected != found
    return [Gap(f"{name} has {found} of {expected} {unit}", GapCode.DAMAGED)] * is_wrong


class GraphChecker:
    """Refuses lines that do not fit the manifest. Inputs are older than outputs, so no cycle passes."""

    def __init__(self, records: list[Record], oldest: int) -> None:
        """A record before the seq `oldest` may be absent, as --keep-last drops those."""
        self._seqs = {record.seq: record for record in records}
        self._oldest = oldest
        self._made: set[int] = set()
        self.operators: list[Operator] = []
        self.step_outputs: list[int] = []
        self.results: list[Result] = []

    def _check(self, seqs: Iterable[int]) -> None:
        for seq in seqs:
            if seq not in self._seqs:
                raise ValueError(f"the manifest has no record {seq}")

    def _is_dropped(self, seq: int | None) -> bool:
        return seq is not None and 0 <= seq < self._oldest and seq not in self._seqs

    def _forget_dropped(self, given: Input) -> None:
        given.also_from = tuple(seq for seq in given.also_from if not self._is_dropped(seq))
        if self._is_dropped(given.producer):
            given.dropped_producer, given.producer, given.is_part = given.producer, None, None
        if self._is_dropped(given.record):
            given.record = None

    def operator(self, data: dict[str, Any]) -> None:
        line = Operator.from_json(data)
        self._check(line.outputs)
        for given in line.inputs:
            if self._oldest:
                self._forget_dropped(given)
            self._check(given.producers if given.record is None else (*given.producers, given.record))
        whole = line
        if is_continued := data.get("continued") is True:
            if not self.operators or (first := self.operators[-1]).call != line.call:
                raise ValueError("it continues no operator")
            whole = replace(first, inputs=first.inputs + line.inputs, outputs=first.outputs + line.outputs)
        latest = max((seq for given in whole.inputs for seq in given.producers), default=-1)
        if whole.outputs and latest >= min(whole.outputs):
            raise ValueError(f"'{line.op}' reads record {latest}, which was made later")
        if not self._made.isdisjoint(line.outputs):
            raise ValueError("two operators wrote the same record")
        self._made.update(line.outputs)
        self.operators[len(self.operators) - is_continued :] = [whole]

    def step(self, data: dict[str, Any]) -> None:
        outputs, results = parse_results(data)
        outputs = [seq for seq in outputs if not self._is_dropped(seq)]
        results = [each for each in results if not self._is_dropped(each.record)]
        self._check([*outputs, *(each.record for each in results)])
        self.step_outputs += outputs
        self.results += results

    def graph(self) -> Graph:
        records = self._seqs
        for operator in self.operators:
            for given in (each for each in operator.inputs if each.shape is None and not each.is_part):
                if given.producer in records:  # RunWriter names only the record
                    given.shape, given.dtype = records[given.producer].shape, records[given.producer].dtype
            if operator.function is None:  # an older release wrote it, or knew less
                normalize(operator, [records[seq] for seq in operator.outputs])
        return Graph(self.operators, self.step_outputs, self.results)


def _read_graph(folder: Path, records: list[Record], info: dict[str, Any]) -> tuple[Graph, list[Gap]]:
    expected = info.get("operator_lines") if info.get("finished") else None
    if not (expected or any(os.path.lexists(folder / name) for name in (OPERATORS, STEPS))):
        return Graph(), []
    may_have_dropped = info.get("dropped_steps") or not info.get("finished")
    checker = GraphChecker(records, min((each.seq for each in records if may_have_dropped), default=0))
    operators, gaps = checker.operators, list[Gap]()
    if expected or os.path.lexists(folder / OPERATORS):
        gaps = _read_lines(folder, OPERATORS, checker.operator)[1]
    gaps = gaps or _miscount(OPERATORS, len(operators), expected, "operators")
    expected = info.get("step_lines") if info.get("finished") else None
    if expected or os.path.lexists(folder / STEPS):
        lines, damage = _read_lines(folder, STEPS, checker.step)
        gaps += damage or _miscount(STEPS, len(lines), expected, "lines")
    return checker.graph(), gaps


def _read_updates(
    folder: Path, records: list[Record], info: dict[str, Any]
) -> tuple[list[Update], list[Gap]]:
    expected = info.get("update_lines") if info.get("finished") else None
    if not (expected or os.path.lexists(folder / UPDATES)):
        return [], []
    lines, gaps = _read_lines(folder, UPDATES, Parameter.from_json)
    gaps = gaps or _miscount(UPDATES, len(lines), expected, "lines")
    seqs = {each.seq for each in records}
    for line in lines:  # --keep-last may have dropped their records
        for name in (each for each in TENSORS if getattr(line, each) not in seqs):
            setattr(line, name, None)
    return updates_of(lines), gaps


def open_tensor(folder: Path, record: Record) -> Tensor:
    path = within(folder, record.file or record.values_in or "")
    if not os.path.isfile(path):
        raise DbgextError(f"{path} is missing", "copy the whole run folder")
    tensor = open_npy(path, DTYPES.get(record.dtype or ""))
    dtype = record.dtype if record.dtype in DTYPES else tensor.dtype.name  # a later release may know more
    shape = tensor.shape if record.shape is None else record.shape
    may_be_reshaped = not record.file and tensor.size == math.prod(shape)
    if may_be_reshaped and isinstance(tensor, ViewTensor) and tensor.view.is_dense:
        tensor.view, tensor.shape = replace(tensor.view, shape=shape, strides=()), shape
    if (tensor.dtype.name, tensor.shape) != (dtype, shape):
        raise DbgextError(
            f"{path} holds {tensor.dtype} {shape_text(tensor.shape)}, "
            f"but its record says {dtype} {shape_text(shape)}",
            "the run was altered, so record it again",
        )
    return tensor


def _lost_files(folder: Path, records: list[Record]) -> list[Gap]:
    """Mark the records whose files are gone, since a comparison does not open them all."""
    names = set(os.listdir(folder))
    lost = [each for each in records if (file := each.file or each.values_in) and file not in names]
    for record in lost:
        try:
            open_tensor(folder, record)
        except DbgextError as error:
            record.error = error.cause
    return [Gap(f"the files of {counted(len(lost), 'tensor')} are missing", GapCode.DAMAGED)] * bool(lost)


def read_run_folder(folder: Path) -> Run:
    info, gaps = read_info(folder)
    if children := sorted(filter(UNSETTLED.fullmatch, os.listdir(folder))):
        text = f"child processes have recorded apart, in folders such as {children[0]}"
        gaps.append(Gap(text, GapCode.UNFOLLOWED))
    records, damage = _read_lines(folder, MANIFEST, Record.from_json)
    expected = info.get("records") if info.get("finished") else None
    damage = damage or _miscount(MANIFEST, len(records), expected, "records")
    graph, graph_damage = _read_graph(folder, records, info)
    updates, update_damage = _read_updates(folder, records, info)
    gaps += damage or graph_damage or update_damage or _lost_files(folder, records)
    return Run(folder, records, functools.partial(open_tensor, folder), info, gaps, {}, graph, updates)
