"""Reading the precision checker's log."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from dbgext.runs.formats._text import read_text
from dbgext.runs.record import Record

MD5 = "md5:"  # marks these hashes, which dbgext's own are not comparable with
LINE_START = re.compile(r"\[GAS-\d+\]\s+\[L-\d+\]", re.IGNORECASE)

_NUMBER = r"-?\d+\.?\d*(?:e[-+]?\d+)?"
_LINE = re.compile(
    r"\[GAS-(?P<gas>\d+)\]\s+\[L-(?P<layer>\d+)\]\s+(?:(?P<scope>.*?)\s+)??"
    r"(?P<key>\S+_(?:forward|backward))(?:\s+(?P<role>input|output))?\s+tensor\[(?P<slot>\d+)\]:\s+"
    r"dtype=(?P<dtype>\w+)\s+shape=\((?P<shape>[\d, ]*)\)\s+"
    rf"(?:md5=(?P<md5>[0-9a-f]{{32}})|min=(?P<min>{_NUMBER})\s+max=(?P<max>{_NUMBER})\s+mean=(?P<mean>{_NUMBER})"
    r"\s+\[[^\]]*\]\s+\[NaN:(?P<nan>\d+)\s+Inf:(?P<inf>\d+)\](?:\s+<- ERROR)?)",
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
    record.shape = tuple(map(int, re.findall(r"\d+", line["shape"])))
    record.dtype = None if line["dtype"].lower() == "unknown" else line["dtype"].lower()
    record.extra = {"accumulation_step": int(line["gas"]), "layer": int(line["layer"])}
    if line["md5"]:
        record.hash = MD5 + line["md5"].lower()
    elif record.dtype == "float32":  # the checker reads every other type's bytes as float32
        record.nan, record.inf = int(line["nan"]), int(line["inf"])
        low, high, mean = (float(line[key]) for key in ("min", "max", "mean"))
        if low <= high and 0 not in record.shape:  # otherwise no value was finite
            record.min, record.max, record.mean = low, high, mean


def read_log(path: Path) -> tuple[list[Record], list[str]]:
    """The records and the gaps. A step begins where a key comes again, as the counters were reset."""
    lines, damaged = [], []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        start = text.upper().find("[GA")
        if start >= 0:
            line = _LINE.fullmatch(text[start:].rstrip())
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
    more = f", and so are {len(damaged) - 1} more" if len(damaged) > 1 else ""
    return records, [f"line {damaged[0]} of {path} is cut short or damaged{more}"] if damaged else []
