"""Where in a tensor its NaNs or infinities lie."""

from __future__ import annotations

import math

import numpy as np

from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import first_index
from dbgext.tensor.view import shape_text

_MAX_AXIS = 1 << 24


def _pattern(
    shape: tuple[int, ...], count: int, first: tuple[int, ...], rows: int, hit: list[list[int]]
) -> str:
    size = math.prod(shape)
    if count == size:
        return "all of it"
    partial = [axis for axis, indices in enumerate(hit) if len(indices) < shape[axis]]
    if count > 1 and len(partial) == 1 and count == math.prod(map(len, hit)):
        (axis,), indices = partial, hit[partial[0]]
        if len(indices) == 1 and axis == 1 and len(shape) > 2:
            return f"exactly channel {indices[0]} (axis 1)"
        if axis == len(shape) - 1 and indices[0] == shape[axis] - len(indices):
            return f"a tail, from index {indices[0]} of the last axis on, as padding would be"
        if axis == len(shape) - 1 or len(indices) == 1:
            listed = ", ".join(map(str, indices[:6])) + (", ..." if len(indices) > 6 else "")
            return f"{'whole rows: ' if rows else ''}all of index {listed} of axis {axis}"
    if len(shape) > 1 and shape[-1] > 1 and rows * shape[-1] == count:
        return f"whole rows: {rows} of {size // shape[-1]}"
    if count > 1 and int(np.ravel_multi_index(first, shape)) == size - count:
        return f"a tail, the last {count} values, as padding would be"
    return ""


def where_they_lie(tensor: Tensor, kind: str) -> str:
    """`kind` is "nan" or "inf"."""
    shape, count, rows = tensor.shape, 0, 0
    first: tuple[int, ...] | None = None
    hit = [np.zeros(size, bool) for size in shape] if max(shape, default=0) <= _MAX_AXIS else []
    for box in tensor.tiles(in_order=True):
        bad = np.asarray((np.isnan if kind == "nan" else np.isinf)(tensor.read(box)))
        if bad.any():
            count += int(np.count_nonzero(bad))
            first = first_index(bad, box) if first is None else first
            rows += int(np.count_nonzero(bad.all(-1))) if shape and bad.shape[-1] == shape[-1] else 0
            for axis, indices in enumerate(hit):
                indices[box[axis]] |= bad.any(tuple(other for other in range(bad.ndim) if other != axis))
    if first is None:
        return "none"
    pattern = _pattern(shape, count, first, rows, [np.flatnonzero(indices).tolist() for indices in hit])
    return f"{count} of {tensor.size} values, first at {shape_text(first)}" + (
        f"; {pattern}" if pattern else ""
    )


def beside_inherited(output: Tensor, kind: str, sources: list[Tensor]) -> str | None:
    """Which NaNs or Infs of an elementwise result lie where none of `sources` had either.

    None if there are none, or if the sources do not broadcast to the result.
    """
    rank, count = len(output.shape), 0
    first: tuple[int, ...] | None = None
    for source in sources:
        pairs = zip(source.shape[::-1], output.shape[::-1])
        if len(source.shape) > rank or any(size not in (1, whole) for size, whole in pairs):
            return None
    for box in output.tiles(in_order=True):
        new = np.asarray((np.isnan if kind == "nan" else np.isinf)(output.read(box)))
        for source in sources:
            parts = zip(box[rank - len(source.shape) :], source.shape)
            values = source.read(tuple(part if size > 1 else slice(0, 1) for part, size in parts))
            new = np.asarray(new & np.isfinite(values))
        if new.any():
            count += int(np.count_nonzero(new))
            first = first_index(new, box) if first is None else first
    return None if first is None else f"{count} of them new, first at {shape_text(first)}"
