"""What a shim says of each tensor in an event, and how the NaN scan gets by with that."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import struct

from dbgext.capture.calls import Operand
from dbgext.capture.held import Input
from dbgext.capture.sources.shim.process import RanOn
from dbgext.capture.sources.shim.wire import Reported
from dbgext.tensor.measurement import Measurement
from dbgext.tensor.memory import BufferMemory, Memory
from dbgext.tensor.sketch import stored_type
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.stats import Statistics
from dbgext.tensor.view import SKETCH_SIZE, TensorView

_EXTREME = {"float": struct.Struct("<d"), "int": struct.Struct("<q")}
_UNSIGNED = struct.Struct("<Q")


def sketch_bytes(view: TensorView) -> int:
    return min(view.size, SKETCH_SIZE) * int(stored_type(view.dtype)[2:])


def measurement_in(reported: Reported, view: TensorView) -> Measurement | None:
    if reported.nan < 0:
        return None
    finite = view.size - reported.nan - reported.inf
    found = Statistics(
        None, None, finite, reported.nan, reported.inf, reported.negative_inf, None, None, reported.mean
    )
    if finite:
        layout = _EXTREME.get(view.dtype.kind, _UNSIGNED)
        (found.min,), (found.max,) = layout.unpack(reported.low), layout.unpack(reported.high)
    if reported.nan:
        index, rest = [], reported.first_nan
        for size in reversed(view.shape):
            rest, within = divmod(rest, size)
            index.append(within)
        found.first_nan = tuple(reversed(index))
    sketch = base64.b64encode(reported.sketch[: sketch_bytes(view)]).decode()
    outliers = f"{reported.outliers:x}" if reported.outliers else None
    return Measurement(found, f"{reported.checksum:016x}", reported.norm, reported.zeros, outliers, sketch)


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
    return held
