"""What a shim says of each tensor in an event, and how the NaN scan gets by with that."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import struct
from typing import NamedTuple

from dbgext.capture.calls import Operand
from dbgext.capture.held import Input
from dbgext.capture.sources.shim.process import RanOn
from dbgext.tensor.measurement import Measurement
from dbgext.tensor.memory import BufferMemory, Memory
from dbgext.tensor.sketch import stored_type
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.stats import Statistics
from dbgext.tensor.view import SKETCH_SIZE, TensorView

REPORTED = struct.Struct("<5Q8s8sd4qdqQ256s")
_EXTREME = {"float": struct.Struct("<d"), "int": struct.Struct("<q")}
_UNSIGNED = struct.Struct("<Q")


def sketch_bytes(view: TensorView) -> int:
    return min(view.size, SKETCH_SIZE) * int(stored_type(view.dtype)[2:])


class Reported(NamedTuple):
    address: int  # of its storage
    handle: int
    epoch: int  # see shared/storages.h
    copy: int  # where its bytes are kept as they were on entry, or 0
    checksum: int
    low: bytes
    high: bytes
    mean: float
    nan: int  # -1 if it was not measured
    inf: int
    negative_inf: int
    first_nan: int
    norm: float
    zeros: int
    outliers: int
    sketch: bytes

    def measured(self, view: TensorView) -> Measurement | None:
        if self.nan < 0:
            return None
        finite = view.size - self.nan - self.inf
        found = Statistics(None, None, finite, self.nan, self.inf, self.negative_inf, None, None, self.mean)
        if finite:
            layout = _EXTREME.get(view.dtype.kind, _UNSIGNED)
            (found.min,), (found.max,) = layout.unpack(self.low), layout.unpack(self.high)
        if self.nan:
            index, rest = [], self.first_nan
            for size in reversed(view.shape):
                rest, within = divmod(rest, size)
                index.append(within)
            found.first_nan = tuple(reversed(index))
        sketch = base64.b64encode(self.sketch[: sketch_bytes(view)]).decode()
        outliers = f"{self.outliers:x}" if self.outliers else None
        return Measurement(found, f"{self.checksum:016x}", self.norm, self.zeros, outliers, sketch)


class _Lost(Input):
    """It has been overwritten, and was too large to copy."""

    def still_there(self) -> Tensor | None:
        return None


def hold_lazily(
    operands: list[Operand], saved: set[int], memory: Memory, overwritten: dict[int, int]
) -> list[Input]:
    """The shim keeps the inputs alive, and waits if an output is not finite, so they are read only then.

    `overwritten` has the address of a copy, or 0, for the slot of each input that the operator may write.
    """
    held = []
    for found in operands:
        if (view := found.view) is None:
            continue
        low, high = view.byte_range()
        tensor, copy = ViewTensor(view, memory), overwritten.get(found.slot)
        if found.is_foreign and not view.shape:
            with contextlib.suppress(RanOn):  # a number comes with the event; a literal is kept alive
                tensor.memory = BufferMemory(memory.read(low, high - low), low)
        elif copy:
            tensor.view = dataclasses.replace(view, address=view.address + copy - low)
        held.append((_Lost if copy == 0 else Input)(found, tensor, True, found.slot in saved))
        if found.measured:
            held[-1].statistics = found.measured.statistics
    return held
