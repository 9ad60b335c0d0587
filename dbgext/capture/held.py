"""An operator's inputs, held until it returns in case the NaN scan needs them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from dbgext.capture.calls import Call, Operand
from dbgext.runs.aten_kinds import plain_name
from dbgext.runs.kinds import Kind
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.npy import stored_bytes
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor

if TYPE_CHECKING:
    from dbgext.tensor.stats import Statistics

_COPY_BYTES = 32 << 20  # larger inputs are measured on entry instead


@dataclass
class Input:
    """As it was on entry."""

    operand: Operand
    tensor: Tensor  # without its repeats, if it is vast
    is_a_copy: bool
    is_saved: bool = False
    producers: tuple[int, ...] = ()  # the seq of each record that made some of it

    @cached_property
    def statistics(self) -> Statistics:
        return self.operand.measured.statistics if self.operand.measured else self._present_statistics()

    def _present_statistics(self) -> Statistics:
        from dbgext.tensor.stats import statistics_of

        found, view = statistics_of(self.tensor), self.operand.view
        return found.repeated(view.size // self.tensor.size) if view and view.is_vast else found

    def still_there(self) -> Tensor | None:
        try:
            unchanged = self.is_a_copy or self._present_statistics() == self.statistics
        except DbgextError:
            return None
        return self.tensor if unchanged else None


def hold_inputs(operands: list[Operand], saved: set[int], memory: Memory) -> list[Input]:
    """An operator may overwrite or free its inputs."""
    held = []
    for operand in operands:
        if view := operand.view and operand.view.affordable():
            tensor = ViewTensor(view, operand.memory or memory)
            is_small = stored_bytes(tensor) <= _COPY_BYTES
            values = ArrayTensor(tensor.read(), tensor.dtype) if is_small else tensor
            held.append(Input(operand, values, is_small, operand.slot in saved))
            if not is_small:
                _ = held[-1].statistics
    return held


def stays_as_it_is(call: Call, operand: Operand) -> bool:
    """Whether it is a weight that the operator only reads. Those are most of the bytes, and need no copy."""
    in_place = plain_name(call.op).endswith("_") or call.op.endswith(("_", "out"))
    if operand.view and operand.view.is_vast:
        return False
    return operand.is_weight and call.kind in (Kind.MATMUL, Kind.CONVOLUTION, Kind.GATHER) and not in_place
