"""Where a program's own formula loses digits, although each operator in it is right."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dbgext.check.replay.result import Loss
from dbgext.check.replay.sample import dtype_of
from dbgext.check.replay.trial import Trial
from dbgext.runs.graph import Graph
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_DIFFERENCE = re.compile(r"(\w+_op\.)?(add|r?sub|subtract)_?(\.\w+)?", re.IGNORECASE)
_EXACT = (Kind.CONSTANT, Kind.RANDOM, Kind.DECISION, Kind.ALLOCATION)
_PASSES_ON = (Kind.VIEW, Kind.COPY, Kind.REARRANGE, Kind.GATHER)
_FEWEST_DIGITS = 2.0  # or half of what the type has
_SAMPLE = 4096
_EXACT_BELOW = 1 << 16  # whole numbers this small are counts and masks


def _was_rounded(graph: Graph, producer: int | None) -> bool:
    while producer is not None and (maker := graph.maker(producer)):
        if maker.kind not in _PASSES_ON:
            return maker.kind not in _EXACT
        producer = maker.inputs[0].producer if maker.inputs else None
    return False


def _is_whole(values: Array) -> bool:
    return bool(((values == np.rint(values)) & (np.abs(values) < _EXACT_BELOW)).all())


def loss_in(trial: Trial) -> Loss | None:
    """Subtracting exact values loses nothing, so an operand must have been rounded by an earlier operator."""
    case, record = trial.case, trial.case.outputs[0]
    dtype, exact = dtype_of(record), trial.exact(record)
    if not _DIFFERENCE.fullmatch(case.op) or dtype.kind != "float" or exact is None or not exact.size:
        return None
    producers = [given.producer for given in case.inputs.values()]
    if len(set(producers)) < len(producers):
        return None
    places = np.arange(0, exact.size, exact.size // _SAMPLE | 1)
    result, sizes = np.abs(exact.flat[places]), np.zeros(len(places))
    for name, given in case.inputs.items():
        values = trial.inputs[name]
        fits = values.ndim <= exact.ndim and all(
            a in (1, b) for a, b in zip(values.shape[::-1], exact.shape[::-1])
        )
        if fits and name != "out" and _was_rounded(case.run.graph, given.producer):
            operand = np.broadcast_to(values, exact.shape).flat[places]
            sizes = sizes if _is_whole(operand) else np.fmax(sizes, np.abs(operand))
    available = -math.log10(dtype.eps)
    lost = np.nan_to_num(np.log10(sizes / result), nan=0).clip(0, available)
    digits = float(np.median(lost))
    return Loss(record, digits, available) if digits >= min(_FEWEST_DIGITS, available / 2) else None


def by_line(losses: Iterable[Loss]) -> list[Loss]:
    """The worst of each line, worst first."""
    lines: dict[object, Loss] = {}
    for loss in sorted(losses, key=lambda each: -each.digits):
        key = loss.record.source or loss.record.name, loss.record.op
        lines[key] = replace(lines[key], calls=lines[key].calls + 1) if key in lines else loss
    return list(lines.values())
