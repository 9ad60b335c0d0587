"""Lines: writes a record that is like an earlier one, by filling new numbers into that one's line."""

from __future__ import annotations

import binascii
import dataclasses
import hashlib
import re
import struct
from typing import Any

import numpy as np

from dbgext.capture.calls import Operand
from dbgext.capture.sources.shim.measurements import REPORTED, Reported, sketch_bytes
from dbgext.capture.sources.shim.writer import Writer
from dbgext.capture.stored_values import Contents
from dbgext.runs.graph import Result
from dbgext.runs.lines import encode_line
from dbgext.runs.record import Record
from dbgext.runs.writer import file_suffix
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.npy import npy_header
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

# Of a Reported: the checksum, min, max and mean, the counts of NaN and Inf, and all of the sketch.
_MEASURED = "<32xQ2{}d2q16xdqQ{}s"
_EXTREMES = {"float": "d", "int": "q"}
_HOLE = re.compile(r'"\\u0000([^"]+)"')
_SKIPPED = "%.0s"
_AT_THE_END = ("hash", "checksum", "norm", "zeros", "sketch")


def with_holes(fields: dict[str, Any]) -> str:
    """A line for the % operator. A string that starts with a null character is a conversion."""
    return _HOLE.sub(r"%\1", encode_line(fields).decode().replace("%", "%%"))


class RecordTemplate:
    __slots__ = ("has_file", "header", "line", "numbers", "record", "span", "suffix", "view")

    def __init__(self, record: Record, view: TensorView) -> None:
        """`view` is of a type that the shim measures."""
        self.has_file = bool(record.file or record.values_in)
        unset: dict[str, Any] = dict.fromkeys(("file", "values_in", "first_nan", "negative_inf", "outliers"))
        self.record = dataclasses.replace(record, nan=0, inf=0, **unset)
        self.view = dataclasses.replace(view, address=0, offset=0, allocation_size=None)
        self.span = self.view.byte_range()[1]
        self.numbers = struct.Struct(
            _MEASURED.format(_EXTREMES.get(view.dtype.kind, "Q"), sketch_bytes(view))
        )
        self.suffix = file_suffix(record)
        self.header = npy_header(ViewTensor(view, BufferMemory(b""))) if self.has_file else b""
        holes = dict.fromkeys(("seq", "step"), "\0d") | dict.fromkeys(("min", "max", "mean"), "\0r")
        holes |= {"file": "\0s"} | ({} if record.call is None else {"call": "\0d"})
        fields = {key: each for key, each in self.record.to_json().items() if key not in _AT_THE_END}
        self.line = "".join(
            [
                with_holes({**fields, **holes})[:-2],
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

    def __init__(self, writer: Writer) -> None:
        self._writer, self._recorder = writer, writer.recorder
        self._recording = writer.recorder.recording
        self._queue = writer.channel.queue
        self._hashes = writer.options.limits.hashes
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
            self._writer.is_done |= self._recorder.is_full

    def add(self, template: RecordTemplate, at: int, step: int, call: int, data: memoryview) -> int:
        """Its Reported lies at `at` in the queue. `data` has its range of bytes, if they are needed."""
        if not self._records:
            self._seq = self._recorder.seq_in(step)
        seq, digest = self._seq, ""
        checksum, low, high, mean, nan, inf, norm, zeros, outliers, raw = template.numbers.unpack_from(
            self._queue, at
        )
        if nan or inf:
            return self._add_slowly(template, at, step, call, data)
        checksum, sketch = f"{checksum:016x}", binascii.b2a_base64(raw, newline=False).decode()
        file: str | None = "null"
        if self._hashes:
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
        if not template.has_file:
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
        measured = Reported._make(REPORTED.unpack_from(self._queue, at)).measured(template.view)
        found = Operand(record.slot, template.view, measured=measured)
        self._recorder.add_record(record, found, BufferMemory(data), template.has_file)
        self._writer.is_done |= self._recorder.is_full
        return record.seq
