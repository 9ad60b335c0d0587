"""DataFlow: which record made each tensor that an operator reads."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from dbgext.record.calls import Operand
from dbgext.runs.operators import Input
from dbgext.runs.weights import measure_weight
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_MOST_REMEMBERED = 1 << 14
_SAMPLE_BYTES = 256


class _Made(NamedTuple):
    seq: int
    sample: bytes


def _place(view: TensorView) -> Hashable:
    return view.byte_range(), view.shape, view.strides, view.dtype.name


def _sample(view: TensorView, memory: Memory) -> bytes:
    """Enough of the memory to notice that something unseen has written it."""
    low, high = view.byte_range()
    length = min(high - low, _SAMPLE_BYTES)
    return b"".join(memory.read(at, length) for at in sorted({low, high - length})) if length else b""


class DataFlow:
    def __init__(self) -> None:
        self._made: dict[Hashable, _Made] = {}
        self._weights: dict[Hashable, tuple[bytes, Input]] = {}

    def wrote(self, found: Operand, seq: int, memory: Memory) -> None:
        if found.identity is not None:
            key, sample = found.identity, b""
        elif found.view is not None:
            key, sample = _place(found.view), _sample(found.view, memory)
        else:
            return
        self._made.pop(key, None)
        self._made[key] = _Made(seq, sample)
        if len(self._made) > _MOST_REMEMBERED:
            del self._made[next(iter(self._made))]

    def input_for(self, found: Operand, memory: Memory) -> Input:
        view = found.view
        try:
            given = self._source_of(found, memory)
        except DbgextError:
            given = Input(0)
        given = replace(given, slot=found.slot, parameter=found.parameter)
        if view is not None:
            given.shape, given.dtype = view.shape, view.value_dtype.name
            given.strides = None if view.is_dense or view.blocking else view.strides
        return given

    def _source_of(self, found: Operand, memory: Memory) -> Input:
        view = found.view
        if found.identity is not None and found.identity in self._made:
            return Input(0, self._made[found.identity].seq)
        if view is None or found.uninitialized:
            return Input(0, is_weight=found.is_weight or None, name=found.weight_name)
        place, sample = _place(view), _sample(view, memory)
        made = self._made.get(place)
        if made and made.sample == sample and not found.is_weight:
            return Input(0, made.seq)
        if place not in self._weights or self._weights[place][0] != sample:
            self._weights[place] = sample, measure_weight(ViewTensor(view, memory))
        return replace(self._weights[place][1], is_weight=found.is_weight or None, name=found.weight_name)
