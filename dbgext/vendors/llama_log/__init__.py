"""The logs of llama.cpp's eval-callback: for each tensor, a few values from each end, and a sum."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.text import head_text
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.dtypes import DTYPES, dtype_named
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import check_shape

DESCRIPTION = "a log of llama.cpp's eval-callback"
HALF_A_DIGIT = 0.5e-4

_AT_EACH_END = 3
_AGAIN = "llama.cpp can exit before it has written all, so run it again or record it with `dbgext run`"
_RESULTS = ("result_output", "result_embd")
_MARK = r"(?:ggml_debug|common_debug_cb_eval): +"
_HEADER = re.compile(
    _MARK + r"(.{0,200}?) = \((\w+)\) +(\w+)\(.{0,500}\) = \{([0-9]{1,12}(?:, [0-9]{1,12}){3})\}"
)
_NUMBER = r"-?(?:[0-9]+\.[0-9]+|nan(?:\(ind\))?|inf)"
_ROW = re.compile(r"^ *\[( *" + _NUMBER + r".*)\],? *$", re.MULTILINE)
_SUM = re.compile(rf"^ *sum = ({_NUMBER})\s*\n", re.MULTILINE)


class Digits(NamedTuple):
    values: list[float]  # in row-major order
    total: float | None


@dataclass
class Log(Dump):
    digits: dict[int, Digits] = field(default_factory=dict, repr=False)  # by seq


def printed_indices(shape: tuple[int, ...]) -> list[list[int]]:
    """Return the indices that are printed along each of the four axes. The first is never cut."""
    ends = [*range(_AT_EACH_END), *range(-_AT_EACH_END, 0)]
    return [
        [each % size for each in ends] if axis and size > len(ends) else list(range(size))
        for axis, size in enumerate((1,) * (4 - len(shape)) + shape)
    ]


def recognises(path: Path) -> bool:
    return path.is_file() and _HEADER.search(head_text(path)) is not None


def _number(text: str) -> float:
    return float(text.removesuffix("(ind)"))


def _no_values(record: Record) -> Tensor:
    raise DbgextError(f"the log has no values for '{record.name}'")


def _drop_partial_sums(log: Log) -> None:
    """Older releases add up only the values that they print."""
    shortened = [
        (total, values)
        for seq, (values, total) in log.digits.items()
        if total and math.isfinite(total) and len(values) < math.prod(log.records[seq].shape or ())
    ]
    slack = [len(values) * (HALF_A_DIGIT + 1e-6 * max(map(abs, values))) for _, values in shortened]
    if 2 * sum(abs(total - sum(values)) <= most for (total, values), most in zip(shortened, slack)) > len(
        slack
    ):
        log.digits = {seq: each._replace(total=None) for seq, each in log.digits.items()}


def read(path: Path, hints: Hints) -> Run:
    text = read_text(path)
    log = Log(path, [], _no_values, tool="llama_log", for_values="record the program with `dbgext run`")
    headers, step, damaged = list(_HEADER.finditer(text)), 0, []
    for header, end in zip(headers, [*(each.start() for each in headers[1:]), len(text)]):
        name, dtype, op, sizes = header.groups()
        shape = tuple(map(int, sizes.split(", ")))[::-1]
        check_shape(shape)
        while len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        step += bool(log.records) and (name, op) == (log.records[0].name, log.records[0].op)
        record = Record(len(log), name, op, step=step, shape=shape)
        log.records.append(record)
        body = text[header.end() : end]
        values = [_number(each) for row in _ROW.findall(body) for each in re.findall(_NUMBER, row)]
        sums = _SUM.findall(body)
        if dtype not in ("f32", "f16", "bf16", "i8", "i16", "i32", "i64"):  # quantised values are not printed
            record.dtype = dtype.lower() if dtype.lower() in DTYPES else None
            continue
        record.dtype = dtype_named(dtype).name
        is_plausible = len(values) >= shape[0] or len(shape) < 4
        if math.prod(shape) and not (
            sums and is_plausible and len(values) == math.prod(map(len, printed_indices(shape)))
        ):
            record.error = "its lines are cut short or mixed with others"
            damaged.append(name)
        elif sums:
            log.digits[record.seq] = Digits(values, _number(sums[-1]))
    _drop_partial_sums(log)
    for seq, (_, total) in log.digits.items():
        if total is not None and math.isfinite(total) and (size := math.prod(log.records[seq].shape or ())):
            log.records[seq].mean = total / size
    if damaged or len(re.findall(_MARK, text)) > len(headers):
        where = f" at '{damaged[0]}'" if damaged else ""
        log.gaps.append(Gap(f"{path} is cut short or damaged{where}; {_AGAIN}", GapCode.DAMAGED))
    elif not any(each.step == step and each.name.startswith(_RESULTS) for each in log):
        log.gaps.append(Gap(f"{path} ends before the model's result; {_AGAIN}", GapCode.DAMAGED))
    return log
