"""From a step that the recorder has written, a plan for writing the same graph again. See plan.h.

There is a plan only if each input is sure to get the same edge again: it is made in the step, or nothing in
the step writes it, or it is a KV cache to which the step has just added rows.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.capture.history import Region
from dbgext.capture.records import ResultCopy
from dbgext.capture.regions import CHECKED_WHOLE_UP_TO, is_solid
from dbgext.capture.sources.shim.lines import RecordTemplate, with_holes
from dbgext.capture.sources.shim.writer import Writer
from dbgext.runs.graph import Result
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.shim.caches import Cache
from dbgext.tensor.view import TensorView

_ELEMENTS = ("", "float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64")
_UNCHANGING, _CACHE = range(2)
_MOST_SENT = 16 << 20  # of one tensor, so that it fits the queue


class _NoPlan(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoPlan


def _region_of(found: Operand) -> Region:
    _require(found.view and found.view.size and not found.error)
    assert found.view
    return Region(found.view)


def _overlaps(region: Region, low: int, high: int) -> bool:
    return region.low < high and low < region.high


class Task(NamedTuple):
    """One record, and for an output its operator."""

    record: RecordTemplate
    call: int = 0  # counted from the step's first, as the seqs of `edges` are
    line: str | None = None
    edges: tuple[int | Cache, ...] = ()
    cache: Cache | None = None  # that it adds rows to
    results: tuple[Result, ...] = ()  # that are complete with it, each with a task's number as its record


class Plan(NamedTuple):
    tasks: list[Task]
    caches: list[Cache]
    overwritten: list[TensorView]  # other memory whose history the recorder keeps
    for_shim: bytes


@dataclass
class _Seen:
    call: Call
    node: ggml.Node
    model_inputs: list[tuple[Operand, Record]]
    inputs: list[Operand]
    written: tuple[Operator, list[Record]] | None = None
    copies: list[ResultCopy] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


class Lesson:
    """Listens to the calls of one graph."""

    def __init__(self, writer: Writer) -> None:
        self._writer, options = writer, writer.options
        self._is_on = not (
            options.inputs or options.ops or options.max_ops or options.replace_from or options.stop_on
        )
        self._seen: list[_Seen] = []
        self.node = 0  # the one that the shim is at

    def entered(self, call: Call) -> None:
        if self._is_on and self._writer.options.has_step(call.step):
            node = ggml.read_node(self._writer.process, self.node)
            self._seen.append(_Seen(call, node, self._writer.recorder.latest_inputs, call.inputs()))

    def left(self, call: Call) -> None:
        if self._seen:
            seen, recorder = self._seen[-1], self._writer.recorder
            seen.written = recorder.latest
            seen.copies, seen.results = recorder.latest_copies, recorder.latest_results

    def plan(self) -> Plan | None:
        try:
            _require(self._seen and all(each.written for each in self._seen))
            return _Planner(self._writer, self._seen).plan()
        except _NoPlan:
            return None


@dataclass
class _Table:
    """What a SET_ROWS writes into."""

    seen: _Seen
    rows: Region
    indices: TensorView
    cache: Cache = field(default_factory=Cache)
    read: Region | None = None
    seq: int | None = None  # once the plan has come to the node

    @property
    def range(self) -> tuple[int, int]:
        node = self.seen.node
        return node.data, node.data + node.sizes[1] * node.byte_strides[1]


class _Planner:
    def __init__(self, writer: Writer, seen: list[_Seen]) -> None:
        self._writer, self._seen = writer, seen
        self._tasks: list[Task] = []
        self._measured: list[tuple[int, Region, _Table | None]] = []  # each before a node
        self._made: dict[int, tuple[int, Region]] = {}  # a task's number and its memory, by its seq
        self._guards: dict[tuple[int, int], int] = {}
        self._inputs = [found for each in seen for found, _ in each.model_inputs]
        self._tables = {each.call.number: self._table(each) for each in seen if each.call.op == "SET_ROWS"}
        written = [*self._inputs, *(found for each in seen for found in each.call.outputs())]
        self._written = {(region.low, region.high) for region in map(_region_of, written)}

    def _table(self, seen: _Seen) -> _Table:
        rows, (indices,) = (
            _region_of(seen.call.outputs()[0]),
            (x for x in seen.inputs if x.parameter == "src1"),
        )
        view, row_bytes = _region_of(indices).view, seen.node.byte_strides[1]
        _require(any(each.identity == indices.identity for each in self._inputs))
        _require(
            len(view.shape) == 1 and view.is_dense and seen.node.sizes[2:] == (1, 1) and len(seen.inputs) == 2
        )
        _require(is_solid(rows.view) and rows.high - rows.low == view.size * row_bytes <= CHECKED_WHOLE_UP_TO)
        return _Table(seen, rows, view)

    def _add(
        self, node: int, found: Operand, record: Record, table: _Table | None = None, **more: Any
    ) -> None:
        region, writer = _region_of(found), self._writer
        _require(region.view.dtype.name in _ELEMENTS and not record.error)
        _require(not writer.has_values or region.high - region.low <= _MOST_SENT)
        self._made[record.seq] = len(self._tasks), region
        self._tasks.append(Task(RecordTemplate(record, region.view), **more))
        self._measured.append((node, region, table))

    def _cache_edge(self, table: _Table, given: Input, region: Region) -> Cache:
        _require(table.seq is not None and given.producer == table.seq and given.hash is None)
        _require(region.low == table.range[0] and is_solid(region.view))
        _require(table.read is None or table.read.high == region.high)
        table.read, self._guards[region.low, region.high] = region, _CACHE
        return table.cache

    def _edge(self, found: Operand, given: Input) -> tuple[dict[str, Any], int | Cache | None]:
        """Its part of the operator's line, and what fills the hole in that."""
        fields, made = given.to_json(), self._made.get(-1 if given.producer is None else given.producer)
        if made and found.identity is not None:
            return {**fields, "from": "\0d"}, made[0]
        region = _region_of(found)
        for table in self._tables.values():
            if _overlaps(region, *table.range):
                fields.pop("also_from", None)
                _require(given.is_part)
                return {**fields, "from": "\0s"}, self._cache_edge(table, given, region)
        if made:
            _require(is_solid(made[1].view) and made[1].low <= region.low and region.high <= made[1].high)
            _require(not given.also_from and given.hash is None)
            return {**fields, "from": "\0d"}, made[0]
        if found.memory is None:
            _require(not any(_overlaps(region, *each) for each in self._written))
            self._guards[region.low, region.high] = _UNCHANGING
        return fields, None

    def _line(self, operator: Operator, given: list[Operand]) -> dict[str, Any]:
        """Return the fields of a task that write an operator's line."""
        inputs, edges = zip(*map(self._edge, given, operator.inputs)) if given else ((), ())
        unread = [each.to_json() for each in operator.inputs[len(given) :]]
        holes = {"call": "\0d", "step": "\0d", "inputs": [*inputs, *unread], "outputs": ["\0d"]}
        return {
            "call": operator.call - self._seen[0].call.number,
            "line": with_holes({**operator.to_json(), **holes}).replace('"from": %s, "is_part": true', "%s"),
            "edges": tuple(each for each in edges if each is not None),
        }

    def _add_call(self, seen: _Seen, following: int) -> None:
        assert seen.written
        (operator, (record,)), (output,) = seen.written, seen.call.outputs()
        for found, given in seen.model_inputs:
            _require(found.identity is not None)
            self._add(seen.node.address, found, given)
        line = self._line(operator, seen.inputs)
        if table := self._tables.get(seen.call.number):
            table.seq = record.seq
        else:
            _require(not any(_overlaps(_region_of(output), *each.range) for each in self._tables.values()))
        self._add(following, output, record, table, cache=table and table.cache, **line)
        for copy in seen.copies:
            self._add(following, copy.found, copy.record, **self._line(copy.operator, [copy.found]))
        _require(all(each.record in self._made for each in seen.results))
        results = tuple(each._replace(record=self._made[each.record][0]) for each in seen.results)
        self._tasks[-1] = self._tasks[-1]._replace(results=results)

    def _for_shim(self) -> bytes:
        tables, words = list(self._tables.values()), [len(self._tasks), len(self._tables), len(self._guards)]
        for node, region, table in self._measured:
            view, padding = region.view, [0] * (4 - len(region.view.shape))
            if table:
                words += node, table.range[0], tables.index(table), table.seen.node.byte_strides[1]
            else:
                words += node, region.low, -1, 0
            words += region.high - region.low, _ELEMENTS.index(view.dtype.name), len(view.shape)
            words += *view.shape, *padding, *view.strides, *padding
        for table in tables:
            assert table.read
            limit = (table.read.high - table.read.low) // table.seen.node.byte_strides[1]
            words += table.indices.byte_range()[0], table.indices.size, table.indices.dtype.size, limit
        for (low, high), kind in self._guards.items():
            words += low, high - low, kind
        return struct.pack(f"<{len(words)}q", *words)

    def plan(self) -> Plan:
        for seen, following in zip(self._seen, [*(each.node.address for each in self._seen[1:]), 0]):
            self._add_call(seen, following)
        for table in self._tables.values():
            _require(
                table.read and table.cache.begin(self._writer.recorder.flow.history, table.read, table.rows)
            )
        others = (each.call.outputs()[0] for each in self._seen if each.call.number not in self._tables)
        overwritten = [found.view for found in others if found.view and found.identity is None]
        return Plan(
            self._tasks, [each.cache for each in self._tables.values()], overwritten, self._for_shim()
        )
