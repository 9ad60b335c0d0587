"""Lines: writes a record that is like an earlier one, by filling new numbers into that one's line."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import struct
from typing import Any

import numpy as np

from dbgext.capture.calls import Operand
from dbgext.capture.sources.shim.measurements import REPORTED, Reported
from dbgext.capture.sources.shim.writer import Writer
from dbgext.runs.graph import Result
from dbgext.runs.lines import encode_line
from dbgext.runs.record import Record
from dbgext.runs.writer import file_suffix
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.npy import npy_header
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

# Of a Reported: the checksum, min, max and mean, and the counts of NaN and Inf.
_MEASURED = {kind: struct.Struct(f"<32xQ2{code}d2q") for kind, code in (("float", "d"), ("int", "q"))}
_UNSIGNED = struct.Struct("<32xQ2Qd2q")
_HOLE = re.compile(r'"\\u0000([^"]+)"')
_SKIPPED = "%.0s"


def with_holes(fields: dict[str, Any]) -> str:
    """A line for the % operator. A string that starts with a null character is a conversion."""
    return _HOLE.sub(r"%\1", encode_line(fields).decode().replace("%", "%%"))


class RecordTemplate:
    __slots__ = ("header", "line", "numbers", "record", "span", "suffix", "view")

    def __init__(self, record: Record, view: TensorView, has_file: bool) -> None:
        """`view` is of a type that the shim measures."""
        self.record = dataclasses.replace(record, file=None, first_nan=None, negative_inf=None, nan=0, inf=0)
        self.view = dataclasses.replace(view, address=0, offset=0, allocation_size=None)
        self.span = self.view.byte_range()[1]
        self.numbers = _MEASURED.get(view.dtype.kind, _UNSIGNED)
        self.suffix = file_suffix(record)
        self.header = npy_header(ViewTensor(view, BufferMemory(b""))) if has_file else b""
        holes = dict.fromkeys(("seq", "step"), "\0d") | dict.fromkeys(("min", "max", "mean"), "\0r")
        fields = {
            key: value for key, value in self.record.to_json().items() if key not in ("hash", "checksum")
        }
        line = with_holes(
            {**fields, **holes, "file": "\0s", **({} if record.call is None else {"call": "\0d"})}
        )
        line = line.replace(
            '"file": %s', f'"file": "%06d{self.suffix}"' if has_file else f'"file": null{_SKIPPED}'
        )
        self.line = "".join(
            [
                line[:-2],
                _SKIPPED * (record.call is None),
                ', "hash": "%s"' if record.hash else _SKIPPED,
                ', "checksum": "%016x"' if record.checksum else _SKIPPED,
                "}\n",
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
        self.has_files = not writer.options.limits.stats_only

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
        checksum, low, high, mean, nan, inf = template.numbers.unpack_from(self._queue, at)
        if nan or inf:
            return self._add_slowly(template, at, step, call, data)
        if self.has_files or self._hashes:
            stored = template.stored(data)
            digest = hashlib.sha256(stored).hexdigest()[:32] if self._hashes else ""
            if self.has_files and not self._recording.add_file(
                f"{seq:06d}{template.suffix}", template.header, stored
            ):
                return self._add_slowly(template, at, step, call, data)
        self._records.append(template.line % (seq, step, low, high, mean, seq, call, digest, checksum))
        self._seq += 1
        return seq

    def _add_slowly(self, template: RecordTemplate, at: int, step: int, call: int, data: memoryview) -> int:
        self.flush()
        record = dataclasses.replace(template.record, step=step)
        record.call = None if record.call is None else call
        measured = Reported._make(REPORTED.unpack_from(self._queue, at)).measured(template.view)
        self._recorder.add_record(
            record, Operand(record.slot, template.view, measured=measured), BufferMemory(data)
        )
        self._writer.is_done |= self._recorder.is_full
        return record.seq
