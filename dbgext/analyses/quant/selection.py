"""Which of a run's records have a scale to speak of."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable

from dbgext.analyses.quant.scheme import CODE_RANGES, is_wide
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import DTYPES
from dbgext.verdict.side import size_of

_CONVERSION = re.compile(r"(?<![a-z])(de|re)?quant(i[sz]e)?(?![a-z])|(De)?[qQ]uantizeLinear|FakeQuantize")


def is_float(record: Record) -> bool:
    return record.dtype in DTYPES and DTYPES[record.dtype].kind == "float"


def is_codes(record: Record) -> bool:
    return record.dtype in CODE_RANGES


def is_narrow_codes(record: Record) -> bool:
    """Wider integers may as well be indices."""
    return is_codes(record) and not is_wide(str(record.dtype))


def is_conversion(record: Record) -> bool:
    """A quantise or dequantise operator, which the float run has no counterpart of."""
    is_only_a_name = record.call is None and record.op == record.name  # such as a file "conv1_quant"
    return bool((_CONVERSION.match if is_only_a_name else _CONVERSION.search)(record.op))


def has_values(record: Record) -> bool:
    return record.has_values and not record.error and size_of(record) > 0


def without_setup(run: Run, records: Iterable[Record]) -> list[Record]:
    """What a trace holds before the first input only builds the model, but for oneDNN's weight reorders."""
    start = next((each.seq for each in run if each.op == "input"), 0) if run.info.get("debugger") else 0
    return [each for each in records if each.seq >= start or each.op == "reorder"]


def fingerprint(record: Record) -> Hashable:
    """Equal for an operator's output, views of it, and the inputs that it becomes."""
    if record.mean is None or record.min == record.max:
        return record.seq
    return record.step, record.dtype, size_of(record), record.min, record.max, f"{record.mean:.10g}"
