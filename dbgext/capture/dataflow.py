"""DataFlow: which record made each tensor that an operator reads."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable

from dbgext.capture.calls import Call, Operand, Origin
from dbgext.capture.history import Buffer, MemoryHistory, Region
from dbgext.capture.options import RecordOptions
from dbgext.capture.recording import Recording
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.weights import measure_weight
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.memory import BufferMemory, Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_MOST_IDENTITIES = 1 << 16
_MOST_SENT = 256 << 10  # bytes from a GPU, as in send.h
_DESCRIPTION = ("hash", "min", "max", "mean", "norm", "projections", "rounded_to", "rounding_error")


@functools.lru_cache(maxsize=1024)
def _measure_number(raw: bytes, dtype: DType) -> Input:
    return measure_weight(ViewTensor(TensorView(8, (), dtype), BufferMemory(raw, 8)))


def _region(found: Operand) -> Region | None:
    return Region(found.view) if found.view is not None and found.view.size else None


def _is_cheap_to_copy(region: Region | None) -> bool:
    return region is None or region.high - region.low <= _MOST_SENT


class DataFlow:
    """Edges come from the runtime's own identities where it has them, and otherwise from memory."""

    def __init__(self, options: RecordOptions, recording: Recording) -> None:
        self._recording = recording
        self._is_a_watch = options.limits.is_a_watch  # which describes no inputs but literals and numbers
        self._keep = None if options.limits.stats_only or options.inputs else recording.keep
        self._drops_records = options.limits.keep_steps is not None
        self.history = MemoryHistory()
        self._identities: OrderedDict[Hashable, tuple[int, Hashable]] = OrderedDict()  # seq and layout
        self.kept_from = 0  # records before this seq may be dropped from the run

    def _identified(self, found: Operand, seq: int | None) -> None:
        self._identities.pop(found.identity, None)
        if seq is not None:
            region = _region(found)
            self._identities[found.identity] = seq, region and region.place[2:]  # a copy lies elsewhere
            if len(self._identities) > _MOST_IDENTITIES:
                self._identities.popitem(last=False)

    def model_input(self, found: Operand, seq: int, memory: Memory) -> None:
        memory = found.memory or memory
        if found.identity is not None:
            self._identified(found, seq)
        elif region := _region(found):
            if self.history.buffer_of(region, memory).writes:
                self.history.aliased(region, found.handle, seq, is_setup=False, passes_on=True)
            else:
                self.history.wrote(region, found.handle, seq, False, memory)

    def output(self, call: Call, found: Operand, seq: int | None, memory: Memory) -> None:
        """`seq` is None if the output was not recorded; whoever reads it then has no known producer."""
        history, region, is_setup = self.history, _region(found), call.origin.phase == "setup"
        memory = found.memory or memory
        is_alias = call.is_view or call.kind is Kind.VIEW if found.is_alias is None else found.is_alias
        if found.identity is not None:
            self._identified(found, seq)
            if region and not is_alias:
                history.forget(region)
        elif region is None:
            return
        elif not is_alias:
            history.wrote(region, found.handle, seq, is_setup, memory).latest_line = call.origin.own_line
        elif seq is not None and not call.displays:
            if found.is_alias is None:  # it may be a copy after all, in memory that is not known yet
                history.buffer_of(region, memory)
            history.aliased(region, found.handle, seq, is_setup, call.passes_on)

    def unseen_write(self, call: Call, found: Operand, memory: Memory) -> Origin | None:
        """Return where an input was written, if that has happened since any operator last saw it."""
        if found.is_foreign or found.memory or (region := _region(found)) is None:
            return None
        buffer, line = self.history.buffer_of(region, memory), call.origin.own_line
        after, buffer.latest_line = buffer.latest_line, line
        lost, buffer.lost = buffer.lost, []
        if not self.history.had(region, found.handle, lost):
            return None
        return call.origin._replace(between=(after, line) if after and line else None)

    def edge(self, found: Operand, memory: Memory) -> Input:
        """Only what made it, with no description."""
        given = Input(found.slot)
        self._find_edges(given, found, _region(found), memory)
        return given

    def holder(self, found: Operand, memory: Memory) -> int | None:
        """Return the seq of the record that has exactly a tensor's present values, if one does."""
        given = self.edge(found, found.memory or memory)
        return None if given.is_part or given.also_from or given.is_weight else given.producer

    def first_holder(self, found: Operand, memory: Memory) -> int | None:
        """Return `holder` for the tensor as it was before any operator that only passed it on."""
        if found.identity is not None:
            return self.holder(found, memory)
        if (region := _region(found)) is None:
            return None
        makers = self.history.first_makers(region, self.history.buffer_of(region, found.memory or memory))
        if len(makers) != 1 or makers[0].is_setup:
            return None
        ours, theirs = (
            (each.place, each.view.conjugate, each.view.negate) for each in (region, makers[0].region)
        )
        return makers[0].seq if ours == theirs else None

    def _find_edges(
        self, given: Input, found: Operand, region: Region | None, memory: Memory
    ) -> tuple[Buffer | None, bool]:
        """Fill in the edges. Return its buffer, and whether a record of the setup made some of it."""
        if found.identity is not None and found.identity in self._identities:
            given.producer, place = self._identities[found.identity]
            given.is_part = bool(region and place and place != region.place[2:]) or None
            return None, False
        if region is None or found.is_foreign:
            return None, False
        buffer = self.history.buffer_of(region, memory)
        if makers := self.history.makers(region, found.handle, buffer):
            latest = makers[0]
            given.producer = latest.seq
            given.is_part = (latest.seq is not None and latest.region.place != region.place) or None
            given.also_from = tuple([each.seq for each in makers[1:] if each.seq is not None])
            given.is_weight = given.is_weight or latest.is_setup or None
        return buffer, any(each.is_setup for each in makers)

    def input_for(self, call: Call, found: Operand, memory: Memory) -> Input:
        view, region, memory = found.view, _region(found), found.memory or memory
        given = Input(found.slot, parameter=found.parameter, name=found.weight_name)
        given.is_weight, given.uninitialized = found.is_weight or None, found.uninitialized or None
        buffer, is_from_setup = self._find_edges(given, found, region, memory)
        if view is None:
            return given
        given.shape, given.dtype = view.shape, view.value_dtype.name
        given.strides = None if view.is_dense or view.blocking else view.strides
        if (self._is_a_watch and not found.is_foreign) or view.is_vast or found.is_gone:
            return given
        if call.origin.phase == "backward" and found.device is not None and not _is_cheap_to_copy(region):
            return given  # a forward operator saved it, and describing it would take seconds in each step
        is_setup, producer = call.origin.phase == "setup", given.producer
        is_in_use = (given.is_weight or is_from_setup) and not is_setup
        if found.uninitialized or not (is_in_use or producer is None or producer < self.kept_from):
            return given
        is_a_record = producer is not None and not (given.is_part or given.also_from or is_from_setup)
        is_a_record = is_a_record and not self._recording.is_unstored(producer)
        is_a_number = found.is_foreign and not view.shape  # its description is its value
        needs_a_file = not (is_setup or is_a_number or (is_a_record and not self._drops_records))
        with contextlib.suppress(DbgextError):
            description = self._description(found, region or Region(view), buffer, memory)
            for name in _DESCRIPTION:
                setattr(given, name, getattr(description, name))
            if self._keep and needs_a_file:
                given.file = description.file = self._keep(description, ViewTensor(view, memory))
        return given

    def _description(self, found: Operand, region: Region, buffer: Buffer | None, memory: Memory) -> Input:
        view = region.view
        if not view.shape and view.is_verbatim:
            return _measure_number(memory.read(region.low, region.high - region.low), view.dtype)
        if found.is_foreign or not view.size:
            return measure_weight(ViewTensor(view, memory))
        return (buffer or self.history.buffer_of(region, memory)).description(region, memory)
