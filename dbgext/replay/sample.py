"""Sample: a case's values in memory. Of a huge operator it holds a few bands of the output."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dbgext.replay.case import Case, Computation, Reason, Skipped, Split, Values, unknown
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType

_MOST_READ, _MOST_MADE = 1 << 25, 1 << 23  # elements of one tensor, where the operator can be split
_BANDS = 8  # spread evenly, with one at each end, where a kernel's remainder loops are
_BYTES_PER_ELEMENT = 20  # a float64, its moved copy, and the recorded value
_POINTWISE = (Kind.ELEMENTWISE, Kind.ACTIVATION, Kind.CAST, Kind.COPY)


def dtype_of(record: Record) -> DType:
    if record.dtype not in DTYPES:
        raise unknown(f"replay does not know the type {record.dtype}")
    return DTYPES[record.dtype]


def widened(values: Array) -> Array:
    wide = {"f": np.float64, "c": np.complex128}.get(values.dtype.kind)
    return values.astype(wide, copy=False) if wide else values


def _pointwise_split(case: Case) -> Split | None:
    shape = case.outputs[0].shape or ()
    if not shape:
        return None
    axis, cut = shape.index(max(shape)), {}
    for name, given in case.inputs.items():
        if given.shape == shape:
            cut[name] = axis
        elif math.prod(given.shape) > 1:
            return None
    return Split(cut, axis)


@dataclass(frozen=True)
class Sample:
    case: Case
    computation: Computation
    split: Split | None = None
    bands: tuple[slice, ...] = ()
    share: float = 1.0  # of the output

    @staticmethod
    def of(case: Case, computation: Computation) -> Sample:
        split = computation.split or (_pointwise_split(case) if computation.kind in _POINTWISE else None)
        shape = case.outputs[0].shape
        if split is None or not split.inputs or not shape or len(case.outputs) > 1:
            return Sample(case, computation)
        largest = max(math.prod(case.inputs[name].shape) for name in split.inputs)
        length = shape[split.output]
        kept = max(1, int(length / max(largest / _MOST_READ, math.prod(shape) / _MOST_MADE, 1)))
        if kept >= length or any(case.inputs[n].shape[axis] != length for n, axis in split.inputs.items()):
            return Sample(case, computation)
        count = min(_BANDS, kept)
        width = kept // count
        starts = np.linspace(0, length - width, count).astype(int).tolist()
        bands = tuple(slice(start, start + width) for start in starts)
        return Sample(case, computation, split, bands, count * width / length)

    def memory(self, most: int) -> int:
        """About how many bytes judging it takes. Raises Skipped if that is above `most`."""
        cut = self.split.inputs if self.split else ()
        elements = self.share * sum(math.prod(each.shape or ()) for each in self.case.outputs)
        for name, given in self.case.inputs.items():
            elements += math.prod(given.shape) * (self.share if name in cut else 1)
        need = int(elements * _BYTES_PER_ELEMENT) // (4 if self.computation.only_moves_values else 1)
        if need > most:
            raise Skipped(Reason.TOO_LARGE, "it needs more memory than is allowed", "raise --memory")
        return need

    def _read(self, record: Record, axis: int | None) -> Array:
        if record.file is None:  # uninitialised, so whatever depends on it is not judged
            dtype = dtype_of(record)
            shape = list(record.shape or ())
            if axis is not None:
                shape[axis] = sum(band.stop - band.start for band in self.bands)
            return np.full(shape, np.nan if dtype.eps else 0, dtype.stored)
        tensor = self.case.run.tensor(record)
        if axis is None:
            return tensor.read()
        whole = [slice(0, size) for size in tensor.shape]
        axis %= len(whole)
        parts = [tensor.read((*whole[:axis], band, *whole[axis + 1 :])) for band in self.bands]
        return np.concatenate(parts, axis)

    def inputs(self) -> Values:
        """Floats are widened to float64, unless the operator only moves them."""
        cut, values = self.split.inputs if self.split else {}, {}
        for name, given in self.case.inputs.items():
            read = self._read(given.record, cut.get(name))
            read = read.astype(np.float64) if name in self.computation.as_floats else read
            values[name] = read if self.computation.only_moves_values else widened(read)
        return values

    def output(self, record: Record) -> Array:
        return self._read(record, self.split.output if self.split else None)

    def index_in_whole(self, index: tuple[int, ...]) -> tuple[int, ...]:
        if self.split is None:
            return index
        whole = list(index)
        band, offset = divmod(whole[self.split.output], self.bands[0].stop - self.bands[0].start)
        whole[self.split.output] = self.bands[band].start + offset
        return tuple(whole)
