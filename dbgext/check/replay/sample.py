"""Sample: a case's values in memory. Of a huge operator it holds one band of the output at a time."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from dbgext.check.replay.case import Case, Computation, Reason, Skipped, Split, Values, unknown
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import Box

_MOST_READ, _MOST_MADE = 1 << 25, 1 << 23  # elements of one tensor, where the operator can be split
_BYTES_PER_ELEMENT = 20  # a float64, its moved copy, and the recorded value
_POINTWISE = (Kind.ELEMENTWISE, Kind.ACTIVATION, Kind.CAST, Kind.COPY)
_NORM_OF_ROWS = re.compile(r"layer_?norm|rms_?norm|^(l2_)?norm$", re.IGNORECASE)


def dtype_of(record: Record) -> DType:
    if record.dtype not in DTYPES:
        raise unknown(f"replay does not know the type {record.dtype}")
    return DTYPES[record.dtype]


def widened(values: Array) -> Array:
    wide = {"f": np.float64, "c": np.complex128}.get(values.dtype.kind)
    return values.astype(wide, copy=False) if wide else values


def _independent_axes(case: Case, kind: Kind) -> range:
    """Return the axes of the output along which each position is computed from its own inputs alone."""
    rank, arguments = len(case.outputs[0].shape or ()), case.arguments
    if kind in _POINTWISE and case.operator.function != "reshape":
        return range(rank)
    has_rows = kind is Kind.SOFTMAX or (kind is Kind.NORMALIZATION and _NORM_OF_ROWS.search(case.op))
    if not (rank and has_rows) or arguments.get("max_bias"):  # ALiBi's slope depends on the head's number
        return range(0)
    first = next((arguments[each] for each in ("dim", "axis", "begin_norm_axis") if each in arguments), -1)
    if isinstance(normalized := arguments.get("normalized_shape"), list):
        first = -len(normalized)
    return range(first % rank if isinstance(first, int) else 0)


def _split_by_position(case: Case, kind: Kind) -> Split | None:
    """Return a split along the longest axis that each input either has in full or is broadcast along."""
    shape, found = case.outputs[0].shape or (), []
    if any(len(each.shape or ()) != len(shape) for each in case.outputs):
        return None
    for axis in _independent_axes(case, kind):
        last = axis - len(shape)
        spanning = {n: each.shape for n, each in case.inputs.items() if each.shape[last:][:1] != (1,)}
        spanning = {name: each for name, each in spanning.items() if len(each) >= -last}
        if all(len(each) == len(shape) and each[axis] == shape[axis] for each in spanning.values()):
            found.append(Split(dict.fromkeys(spanning, axis), axis))
    return max(found, key=lambda each: shape[each.output], default=None)


def _length_of(case: Case, split: Split) -> int:
    """Return the length of the axis that is split, or 0 unless all of the tensors agree on it."""
    axes = [(each.shape or (), split.output) for each in case.outputs]
    axes += [(case.inputs[name].shape, axis) for name, axis in split.inputs.items()]
    lengths = {shape[axis] if -len(shape) <= axis < len(shape) else 0 for shape, axis in axes}
    return lengths.pop() if len(lengths) == 1 and split.inputs else 0


def _memory(case: Case, computation: Computation, split: Split | None, share: float) -> int:
    """Return about how many bytes it takes to judge a share of the output."""
    elements = share * sum(math.prod(each.shape or ()) for each in case.outputs)
    for name, given in case.inputs.items():
        elements += math.prod(given.shape) * (share if split and name in split.inputs else 1)
    return int(elements * _BYTES_PER_ELEMENT) // (4 if computation.only_moves_values else 1)


@dataclass(frozen=True)
class Sample:
    case: Case
    computation: Computation
    split: Split | None = None
    band: slice | None = None  # along the axis that is split
    share: float = 1.0  # of the output

    @staticmethod
    def covering(case: Case, computation: Computation, memory: int) -> list[Sample]:
        """Return samples that hold each element of the output once, and fit in `memory` where they can."""
        split = computation.split or _split_by_position(case, computation.kind)
        if split is None or not (length := _length_of(case, split)):
            return [Sample(case, computation)]
        read = max(math.prod(case.inputs[name].shape) for name in split.inputs)
        shared, whole = (_memory(case, computation, split, share) for share in (0, 1))
        count = max(
            read / _MOST_READ,
            math.prod(case.outputs[0].shape or ()) / _MOST_MADE,
            (whole - shared) / max(memory - shared, 1),
        )
        if count <= 1:
            return [Sample(case, computation)]
        width = max(int(length / count), 1)
        bands = [slice(start, min(start + width, length)) for start in range(0, length, width)]
        return [Sample(case, computation, split, each, (each.stop - each.start) / length) for each in bands]

    def memory(self, most: int) -> int:
        """Return about how many bytes judging it takes. Raises Skipped if that is above `most`."""
        need = _memory(self.case, self.computation, self.split, self.share)
        if need > most:
            raise Skipped(Reason.TOO_LARGE, "it needs more memory than is allowed", "raise --memory")
        return need

    def _box(self, record: Record, axis: int | None) -> Box:
        box = [slice(0, size) for size in record.shape or ()]
        if axis is not None and self.band:
            box[axis] = self.band
        return tuple(box)

    def box(self, output: Record) -> Box:
        """Return the part of an output that it holds."""
        return self._box(output, self.split.output if self.split else None)

    def _read(self, record: Record, box: Box) -> Array:
        if record.file is None:  # uninitialised, so whatever depends on it is not judged
            dtype = dtype_of(record)
            return np.full([each.stop - each.start for each in box], np.nan if dtype.eps else 0, dtype.stored)
        return self.case.run.tensor(record).read(box if self.split else None)

    def inputs(self) -> Values:
        """Floats are widened to float64, unless the operator only moves them."""
        cut, values = self.split.inputs if self.split else {}, {}
        for name, given in self.case.inputs.items():
            read = self._read(given.record, self._box(given.record, cut.get(name)))
            read = read.astype(np.float64) if name in self.computation.as_floats else read
            values[name] = read if self.computation.only_moves_values else widened(read)
        return values

    def output(self, record: Record) -> Array:
        return self._read(record, self.box(record))
