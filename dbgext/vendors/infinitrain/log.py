"""Reading the precision checker's log."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.text import MAX_LINE, integers_in
from dbgext.runs.record import Record
from dbgext.runs.run import damaged_lines
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.view import check_shape

MD5 = "md5:"  # marks these hashes, which dbgext's own are not comparable with
LINE_START = re.compile(r"\[GAS-\d+\]\s+\[L-\d+\]", re.IGNORECASE)

_COUNT = r"\d{1,18}"
_NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_START = re.compile(r"\[GA", re.IGNORECASE)  # enough to know a line that was cut short
_LINE = re.compile(
    rf"\[GAS-(?P<gas>{_COUNT})\] \[L-(?P<layer>{_COUNT})\] (?:(?P<scope>.*?) )??"
    rf"(?P<key>\S+_(?:forward|backward))(?: (?P<role>input|output))? tensor\[(?P<slot>{_COUNT})\]: "
    r"dtype=(?P<dtype>\w+) shape=\((?P<shape>[\d, ]*)\) "
    rf"(?:md5=(?P<md5>[0-9a-f]{{32}})|min=(?P<min>{_NUMBER}) max=(?P<max>{_NUMBER}) mean=(?P<mean>{_NUMBER})"
    rf" \[[^\]]*\] \[NaN:(?P<nan>{_COUNT}) Inf:(?P<inf>{_COUNT})\](?: <- ERROR)?)",
    re.IGNORECASE,
)
_KEY = re.compile(r"(.+?)(?:_([0-9]+))?_(forward|backward)", re.IGNORECASE)


class Keys:
    """Spells keys as today's checker does. Early ones wrote index 0 too."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._has_zeros = all((match := _KEY.fullmatch(key)) and match[2] for key in keys)

    def record(self, seq: int, key: str) -> Record:
        match = _KEY.fullmatch(key)
        assert match
        op, index, phase = match[1], match[2], match[3].lower()
        shown = "" if index is None or (index == "0" and self._has_zeros) else f"_{index}"
        return Record(seq, f"{op}{shown}_{phase}", op, phase=phase)


def _describe(record: Record, line: re.Match[str]) -> None:
    record.slot, record.scope = int(line["slot"]), line["scope"]
    record.shape = integers_in(line["shape"])
    record.dtype = None if line["dtype"].lower() == "unknown" else line["dtype"].lower()
    record.extra = {"accumulation_step": int(line["gas"]), "layer": int(line["layer"])}
    if line["md5"]:
        record.hash = MD5 + line["md5"].lower()
    elif record.dtype == "float32":  # the checker reads every other type's bytes as float32
        record.nan, record.inf = int(line["nan"]), int(line["inf"])
        low, high, mean = (float(line[key]) for key in ("min", "max", "mean"))
        if low <= high and 0 not in record.shape:  # otherwise no value was finite
            record.min, record.max, record.mean = low, high, mean


def _whole_line(text: str) -> re.Match[str] | None:
    line = _LINE.fullmatch(" ".join(text.split())) if len(text) <= MAX_LINE else None
    if line is None or not all(math.isfinite(float(line[key] or 0)) for key in ("min", "max", "mean")):
        return None
    try:
        check_shape(integers_in(line["shape"]))
    except DbgextError:
        return None
    return line


def read_log(path: Path) -> tuple[list[Record], list[Gap]]:
    """The records and the gaps. A step begins where a key comes again, as the counters were reset."""
    lines, damaged = [], []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if start := _START.search(text):
            line = _whole_line(text[start.start() :])
            lines += [line] if line else []
            damaged += [] if line else [number]
    keys, records, step = Keys([line["key"] for line in lines]), [], 0
    seen: set[tuple[str, str, str]] = set()
    for seq, line in enumerate(lines):
        record = keys.record(seq, line["key"])
        identity = record.name, line["slot"], line["role"]
        if identity in seen:
            step, seen = step + 1, set()
        seen.add(identity)
        record.step = step
        _describe(record, line)
        records.append(record)
    return records, damaged_lines(path, damaged) if lines or damaged else [
        Gap(f"{path} logs no tensor", GapCode.DAMAGED)
    ]
