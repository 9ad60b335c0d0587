"""From a step that the recorder has written, a template, and the plan by which plan.h measures a repeat."""

from __future__ import annotations

import struct
from typing import NamedTuple

from dbgext.capture.records import RecordedCall
from dbgext.capture.regions import CHECKED_WHOLE_UP_TO, is_solid
from dbgext.capture.sources.shim.writer import Writer
from dbgext.capture.templates.caches import Cache
from dbgext.capture.templates.steps import StepTemplate, region_of, require
from dbgext.runtimes.ggml import Node
from dbgext.tensor.view import TensorView

_ELEMENTS = ("", "float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64")
_UNCHANGING, _CACHE = range(2)
_MOST_SENT = 16 << 20  # of one tensor, so that it fits the queue


class _Table(NamedTuple):
    """What a SET_ROWS writes into."""

    cache: Cache
    row_bytes: int
    indices: TensorView


def _table(recorded: RecordedCall, node: Node, model_inputs: set[object]) -> _Table:
    rows, row_bytes = region_of(recorded.outputs[0][0]), node.byte_strides[1]
    (indices,) = (each for each in recorded.inputs if each.parameter == "src1")
    view = region_of(indices).view
    require(indices.identity in model_inputs and len(view.shape) == 1 and view.is_dense)
    require(node.sizes[2:] == (1, 1) and len(recorded.inputs) == 2)
    require(is_solid(rows.view) and rows.high - rows.low == view.size * row_bytes <= CHECKED_WHOLE_UP_TO)
    return _Table(Cache(node.data, node.data + node.sizes[1] * row_bytes, rows), row_bytes, view)


def _packed(template: StepTemplate, nodes: list[Node], tables: list[_Table], sends_values: bool) -> bytes:
    """Return three counts, and then the Tasks, the Rows and the Guards of plan.h."""
    words = [len(template.measured), len(tables), len(template.constants) + len(tables)]
    numbers = {each.cache: number for number, each in enumerate(tables)}
    for before, region, cache in template.measured:
        view, span, padding = region.view, region.high - region.low, [0] * (4 - len(region.view.shape))
        require(view.dtype.name in _ELEMENTS and not (sends_values and span > _MOST_SENT))
        words.append(nodes[before].address if before < len(nodes) else 0)
        words += (
            (cache.low, numbers[cache], tables[numbers[cache]].row_bytes) if cache else (region.low, -1, 0)
        )
        words += span, _ELEMENTS.index(view.dtype.name), len(view.shape)
        words += *view.shape, *padding, *view.strides, *padding
    for cache, row_bytes, indices in tables:
        words += indices.byte_range()[0], indices.size, indices.dtype.size, cache.bytes_read // row_bytes
    for low, high in template.constants:
        words += low, high - low, _UNCHANGING
    for cache, _, _ in tables:
        words += cache.low, cache.bytes_read, _CACHE
    return struct.pack(f"<{len(words)}q", *words)


def plan_for(writer: Writer, calls: list[RecordedCall], nodes: list[Node]) -> tuple[StepTemplate, bytes]:
    """`nodes` has the first node of each call that the graph made. Raises NotRepeatable."""
    require(calls and len(calls) == len(nodes))
    model_inputs: set[object] = {found.identity for each in calls for found, _ in each.model_inputs}
    tables = {
        each.call.number: _table(each, node, model_inputs)
        for each, node in zip(calls, nodes)
        if each.call.op == "SET_ROWS"
    }
    caches = {number: each.cache for number, each in tables.items()}
    template = StepTemplate(writer.recorder, writer.lines, calls, caches)
    return template, _packed(template, nodes, list(tables.values()), writer.has_values)
