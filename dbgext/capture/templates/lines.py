"""The lines of records and operators with holes in them, and `Lines`, which fills and writes them."""

from __future__ import annotations

import binascii
import dataclasses
import functools
import hashlib
import mmap
import re
import struct
from collections.abc import Collection, Sequence
from typing import Any, Union

import numpy as np

from dbgext.capture.calls import Operand
from dbgext.capture.recorder import Recorder
from dbgext.capture.sources.shim.measurements import measurement_in, sketch_bytes
from dbgext.capture.sources.shim.wire import TENSOR, reported_at
from dbgext.capture.stored_values import Contents
from dbgext.runs.graph import Result
from dbgext.runs.lines import encode_line
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.writer import file_suffix
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.npy import npy_header
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

Edge = Union[int, str]  # what follows an input's key `from`: a seq, or JSON that goes on with further keys

PRODUCER = ("from",)
PARTS = ("from", "is_part", "also_from")
_OF_THE_CALL = {"slot", "parameter", "role", "shape", "dtype", "strides", "written_as", "producer"}
WHOLE_EDGE = {"from", *(each.name for each in dataclasses.fields(Input))} - _OF_THE_CALL

_NO_BYTES = memoryview(b"")
_EXTREMES = {"float": "d", "int": "q"}
_HOLE = re.compile(r'"\\u0000([^"]+)"')
_SKIPPED = "%.0s"
_AT_THE_END = ("hash", "checksum", "norm", "zeros", "sketch")


def _with_holes(fields: dict[str, Any]) -> str:
    """Return a line for the % operator. A string that starts with a null character is a conversion."""
    return _HOLE.sub(r"%\1", encode_line(fields).decode().replace("%", "%%"))


def edge_of(given: Input) -> str:
    """Return what fills the hole of an input whose whole edge is left open."""
    fields = {key: each for key, each in given.to_json().items() if key in WHOLE_EDGE}
    return encode_line(fields).decode()[len('{"from": ') : -len("}\n")]


def operator_template(operator: Operator, holes: Sequence[Collection[str]]) -> str:
    """Return a line with holes for its call, its step, its inputs' edges and its outputs, in that order.

    `holes` has for each input the keys that its hole stands for. One with no keys has no hole.
    """
    fields = operator.to_json()
    for place, keys in enumerate(holes):
        if keys:
            kept = {key: each for key, each in fields["inputs"][place].items() if key not in keys}
            fields["inputs"][place] = {**kept, "from": "\0s"}
    return _with_holes({**fields, "call": "\0d", "step": "\0d", "outputs": ["\0d"] * len(operator.outputs)})


@functools.cache
def _numbers(extreme: str, sketch: int) -> struct.Struct:
    names = "checksum", "mean", "nan", "inf", "norm", "zeros", "outliers"
    return TENSOR.only(*names, low=extreme, high=extreme, sketch=f"{sketch}s")


class RecordTemplate:
    __slots__ = ("header", "is_needed", "line", "numbers", "record", "span", "suffix", "view")

    def __init__(self, record: Record, view: TensorView, is_needed: bool, has_values: bool) -> None:
        """`view` is of a type that a shim measures. `is_needed` says whether a run stores its values."""
        self.is_needed = is_needed
        unset: dict[str, Any] = dict.fromkeys(("file", "values_in", "first_nan", "negative_inf", "outliers"))
        self.record = dataclasses.replace(record, nan=0, inf=0, **unset)
        self.view = dataclasses.replace(view, address=0, offset=0, allocation_size=None)
        self.span = self.view.byte_range()[1]
        self.numbers = _numbers(_EXTREMES.get(view.dtype.kind, "Q"), sketch_bytes(view))
        self.suffix = file_suffix(record)
        self.header = npy_header(ViewTensor(view, BufferMemory(b""))) if is_needed and has_values else b""
        holes = dict.fromkeys(("seq", "step"), "\0d") | dict.fromkeys(("min", "max", "mean"), "\0r")
        holes |= {"file": "\0s"} | ({} if record.call is None else {"call": "\0d"})
        fields = {key: each for key, each in self.record.to_json().items() if key not in _AT_THE_END}
        self.line = "".join(
            [
                _with_holes({**fields, **holes})[:-2],
                _SKIPPED * (record.call is None),
                ', "hash": "%s"' if record.hash else _SKIPPED,
                ', "checksum": "%s", "norm": %r, "zeros": %d%s, "sketch": "%s"}\n',
            ]
        )

    def stored(self, data: memoryview) -> memoryview:
        """The bytes of its range as a file holds them."""
        view = self.view
        if view.is_verbatim:
            return data
        size = view.dtype.size
        values = np.ndarray(view.shape, f"<u{size}", data, 0, [stride * size for stride in view.strides])
        dense = np.left_shift(values, 16, dtype="<u4", order="C") if view.dtype.widened else values.copy()
        return dense.reshape(-1).view("u1").data


class Lines:
    """They are written in batches, so `flush` must come before any other use of the recorder."""

    def __init__(self, recorder: Recorder, buffer: mmap.mmap) -> None:
        """`buffer` is where the measurements and values of the repeats will be."""
        self._recorder, self._recording = recorder, recorder.recording
        self.buffer = memoryview(buffer)
        self._records: list[str] = []
        self._seq = 0  # of the next record, while some are waiting
        self.operators: list[str] = []
        self.results: list[list[Result]] = []  # for a line each

    def flush(self) -> None:
        if self._records or self.operators:
            self._recorder.add_repeats(self._records, self.operators)
            for results in self.results:
                self._recorder.add_results(results)
            self.results.clear()
            self._records.clear()
            self.operators.clear()

    def record_template(self, record: Record, view: TensorView) -> RecordTemplate:
        recording = self._recording
        return RecordTemplate(record, view, not recording.is_unstored(record.seq), recording.keeps_values)

    def add_record(self, template: RecordTemplate, step: int, call: int, at: int, values_at: int) -> int:
        """Return its seq. Its TENSOR is at `at` in the buffer, and its bytes at `values_at`, if not 0."""
        data = self.buffer[values_at : values_at + template.span] if values_at else _NO_BYTES
        if not self._records:
            self._seq = self._recorder.seq_in(step)
        seq, digest = self._seq, ""
        checksum, low, high, mean, nan, inf, norm, zeros, outliers, raw = template.numbers.unpack_from(
            self.buffer, at
        )
        if nan or inf:
            return self._add_slowly(template, at, step, call, data)
        checksum, sketch = f"{checksum:016x}", binascii.b2a_base64(raw, newline=False).decode()
        file: str | None = "null"
        if template.record.hash:
            digest = hashlib.sha256(template.stored(data)).hexdigest()[:32]
        if self._recording.keeps_values:
            contents = Contents(checksum, sketch, template.record.dtype, template.view.shape)
            if (file := self._store(template, contents, data)) is None:
                return self._add_slowly(template, at, step, call, data)
        more = f', "outliers": "{outliers:x}"' if outliers else ""
        numbers = seq, step, low, high, mean, file, call, digest, checksum, norm, zeros, more, sketch
        self._records.append(template.line % numbers)
        self._seq += 1
        return seq

    def _store(self, template: RecordTemplate, contents: Contents, data: memoryview) -> str | None:
        """Return what follows the key `file` in its line, or None if it cannot be stored at once."""
        recording = self._recording
        if not template.is_needed:
            recording.left_unstored(self._seq)
            return "null"
        file, reshaped = recording.shared_file(contents)
        if file or reshaped:
            return f'"{file}"' if file else f'null, "values_in": "{reshaped}"'
        file, role = f"{self._seq:06d}{template.suffix}", template.record.role
        is_stored = recording.add_file(file, template.header, template.stored(data), contents, role)
        return f'"{file}"' if is_stored else None

    def _add_slowly(self, template: RecordTemplate, at: int, step: int, call: int, data: memoryview) -> int:
        self.flush()
        record = dataclasses.replace(template.record, step=step)
        record.call = None if record.call is None else call
        measured = measurement_in(reported_at(self.buffer, at), template.view)
        found = Operand(record.slot, template.view, measured=measured)
        self._recorder.add_record(record, found, BufferMemory(data), template.is_needed)
        return record.seq
