"""The part of a KV cache that SET_ROWS writes. The whole would cost hundreds of megabytes for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView


def _grid(indices: Sequence[int]) -> list[tuple[int, int]] | None:
    """The counts and steps of one or two axes that give these indices."""
    count = len(indices)
    inner = indices[1] - indices[0] if count > 1 else 1
    length = next((n for n in range(1, count) if indices[n] - indices[n - 1] != inner), count)
    outer = indices[length] - indices[0] if length < count else 1
    expected = [indices[0] + i * outer + j * inner for i in range(count // length) for j in range(length)]
    if expected != list(indices) or min(inner, outer) <= 0:
        return None
    return [(count // length, outer), (length, inner)]


def written_rows(memory: Memory, table: TensorView, indices: TensorView) -> TensorView:
    """The whole table if the rows lie in no regular pattern."""
    if len(table.shape) != 2 or len(indices.shape) != 1 or not indices.is_dense:
        return table
    code = {"int64": "q", "int32": "i"}.get(indices.dtype.name)
    rows = memory.unpack(f"{indices.size}{code}", indices.address) if code else ()
    if not (rows and (grid := _grid(rows)) and min(rows) >= 0 and max(rows) < table.shape[0]):
        return table
    axes = [(count, step * table.strides[0]) for count, step in grid] + [(table.shape[1], table.strides[1])]
    shape, strides = zip(*([axis for axis in axes if axis[0] > 1] or axes[-1:]))
    return replace(table, shape=shape, strides=strides, offset=table.offset + rows[0] * table.strides[0])
