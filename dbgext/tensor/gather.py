"""Reading one box of a strided or blocked view in few requests and bounded memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dbgext.tensor.decode import Array, apply_lazy_operations, decode
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import Box, TensorView, box_shape

_SCRATCH_BYTES = 4 << 20
_BYTES_PER_RUN = 40  # its address, and its entry in the request


class _Digit(NamedTuple):
    """A plain axis, or one level of a blocked one."""

    length: int
    stride: int


class _Plan(NamedTuple):
    """A box as equal runs of neighbouring elements."""

    first: int  # the lowest element offset
    digits: list[_Digit]
    outer: list[int]  # the digits that step from run to run, slowest first
    run_length: int
    covered: tuple[int, ...]  # the box, rounded out to whole blocks
    wanted: tuple[slice, ...]  # the box within that

    @property
    def runs(self) -> int:
        return math.prod(self.digits[number].length for number in self.outer)


def _plan(view: TensorView, box: Box, gap: int) -> _Plan:
    first, digits, covered, wanted = view.offset, [], [], []
    for axis, (part, stride) in enumerate(zip(box, view.strides)):
        size = part.stop - part.start
        if blocking := view.blocking_of(axis):
            blocks = blocking.blocks_holding(part.start, part.stop)
            first += blocks.start * stride
            digits += [_Digit(len(blocks), stride), *map(_Digit._make, reversed(blocking.levels))]
            start = blocking.start + part.start * blocking.step - blocks.start * blocking.length
            stop = start + size * blocking.step
            covered.append(len(blocks) * blocking.length)
            wanted.append(slice(start, stop if stop >= 0 else None, blocking.step))
        else:
            first += part.start * stride
            digits.append(_Digit(size, stride))
            covered.append(size)
            wanted.append(slice(None))
    digits = [digit for digit in digits if digit.length > 1]
    first += sum((length - 1) * stride for length, stride in digits if stride < 0)
    run_length = 1
    outer: list[int] = []
    for number in sorted(range(len(digits)), key=lambda number: abs(digits[number].stride)):
        length, stride = digits[number]
        if abs(stride) - run_length <= gap:
            run_length += (length - 1) * abs(stride)
        else:
            outer.insert(0, number)
    return _Plan(first, digits, outer, run_length, tuple(covered), tuple(wanted))


def _fetch(view: TensorView, memory: Memory, starts: Array, length: int) -> Array:
    """Decode the groups that hold `length` elements from each start. All starts are equally aligned."""
    dtype = view.dtype
    skip = int(starts[0]) % dtype.group
    raw = np.empty((len(starts), -(-(skip + length) // dtype.group) * dtype.size), np.uint8)
    addresses = (starts // dtype.group * dtype.size).view(np.uint64) + np.uint64(view.address)
    memory.gather(addresses, raw.shape[1], raw.data.cast("B"))
    return decode(raw, dtype)[:, skip : skip + length]


def _read_runs(view: TensorView, memory: Memory, plan: _Plan) -> Array:
    starts = np.array([plan.first], np.int64)
    for number in plan.outer:
        length, stride = plan.digits[number]
        starts = np.add.outer(starts, np.arange(length) * abs(stride)).ravel()
    if view.dtype.group == 1:
        return _fetch(view, memory, starts, plan.run_length)
    runs = np.empty((len(starts), plan.run_length), view.dtype.stored)
    alignments = starts % view.dtype.group
    for alignment in np.unique(alignments):
        chosen = alignments == alignment
        runs[chosen] = _fetch(view, memory, starts[chosen], plan.run_length)
    return runs


def _arrange(runs: Array, plan: _Plan) -> Array:
    strides = [abs(digit.stride) * runs.itemsize for digit in plan.digits]
    between_runs = runs.strides[0]
    for number in reversed(plan.outer):
        strides[number] = between_runs
        between_runs *= plan.digits[number].length
    values = as_strided(runs, [digit.length for digit in plan.digits], strides)
    if backward := tuple(number for number, digit in enumerate(plan.digits) if digit.stride < 0):
        values = np.flip(values, backward)
    values = values.reshape(plan.covered)
    return np.asarray(values[plan.wanted] if plan.wanted else values, order="C")


def _read_stored(view: TensorView, memory: Memory, box: Box) -> Array:
    dtype, shape = view.dtype, box_shape(box)
    if 0 in shape:
        return np.empty(shape, dtype.stored)
    plan = _plan(view, box, memory.cheap_gap * dtype.group // dtype.size)
    fetched = plan.runs * (plan.run_length * dtype.stored_size + _BYTES_PER_RUN)
    is_one_run = not plan.outer and plan.run_length == math.prod(shape)
    splittable = [axis for axis, size in enumerate(shape) if size > 1]
    if fetched <= _SCRATCH_BYTES or is_one_run or not splittable:
        return _arrange(_read_runs(view, memory, plan), plan)
    axis = max(splittable, key=lambda axis: abs(view.strides[axis]))
    start, stop = box[axis].start, box[axis].stop
    middle = (start + stop) // 2
    halves = [(*box[:axis], half, *box[axis + 1 :]) for half in (slice(start, middle), slice(middle, stop))]
    return np.concatenate([_read_stored(view, memory, half) for half in halves], axis)


def read_box(view: TensorView, memory: Memory, box: Box) -> Array:
    if view.is_verbatim and view.size and box_shape(box) == view.shape:  # most small tensors of a trace
        values = np.empty(view.shape, view.dtype.stored)
        memory.read_into(view.address + view.offset * view.dtype.size, values.reshape(-1).data.cast("B"))
        return values
    return apply_lazy_operations(_read_stored(view, memory, box), view, box)
