"""Any run as the lines of InfiniTrain's precision check log."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError, printable
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import statistics_of
from dbgext.vendors.infinitrain.checksum import keys_of, md5_of

_NAMED_TYPES = ("bool", "float32", "float16", "bfloat16", "int32", "int64")
_SHOWN = 6
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _number(value: float) -> str:
    """As C++ streams a float."""
    if math.isnan(value):
        return "-nan" if math.copysign(1, value) < 0 else "nan"
    return f"{float(np.float32(value)) if abs(value) <= _FLOAT32_MAX else value:g}"


def _summary(tensor: Tensor) -> str:
    found = statistics_of(tensor)
    if found.min is None or found.max is None:  # the checker leaves its starting values
        low, high = (_FLOAT32_MAX, -_FLOAT32_MAX) if tensor.size else (0.0, 0.0)
    else:
        low, high = found.min, found.max
    first: list[float] = []
    for box in tensor.tiles(in_order=True):
        first += tensor.read(box).real.reshape(-1)[: _SHOWN - len(first)].tolist()
        if len(first) == _SHOWN:
            break
    shown = ", ".join(map(_number, first)) + (", ..." if tensor.size > _SHOWN else "")
    return (
        f"min={_number(low)} max={_number(high)} mean={_number(found.mean or 0.0)} [{shown}] "
        f"[NaN:{found.nan} Inf:{found.inf}]{' <- ERROR' if found.nan or found.inf else ''}"
    )


def _line(record: Record, key: str, tensor: Tensor, md5_tolerance: float | None) -> str:
    context = f"[GAS-{record.extra.get('accumulation_step', 0)}] [L-{record.extra.get('layer', 0)}]"
    context += f" {record.scope}" if record.scope and "layer" in record.extra else ""
    dtype = tensor.dtype.name if tensor.dtype.name in _NAMED_TYPES else "unknown"
    tail = _summary(tensor) if md5_tolerance is None else f"md5={md5_of(tensor, md5_tolerance)}"
    shape = ",".join(map(str, tensor.shape))
    return printable(f"{context} {key} tensor[{record.slot}]: dtype={dtype} shape=({shape}) {tail}")


def log_lines(run: Run, md5_tolerance: float | None) -> Iterator[str]:
    """The simple form if there is no tolerance. A tensor without values becomes a gap of the run."""
    keys, errors = keys_of(run), []
    for record in run:
        try:
            yield _line(record, keys[record.seq], run.tensor(record), md5_tolerance)
        except DbgextError as error:
            errors.append(error)
    if errors and len(errors) == len(run):
        raise errors[0]
    if errors:
        run.gaps.append(
            Gap(
                f"{len(errors):,} of {len(run):,} tensors were left out: {errors[0].cause}",
                GapCode.UNREADABLE,
            )
        )
