"""One tensor as text."""

from __future__ import annotations

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import Statistics, statistics_of
from dbgext.tensor.view import shape_text

_FEW = 64  # a tensor this small is shown whole
_SUMMARY_VALUES = 6


def number_text(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"


def statistics_text(found: Statistics, is_complex: bool = False) -> str:
    text = f"min {number_text(found.min)}  max {number_text(found.max)}  mean {number_text(found.mean)}"
    text += " (of magnitudes)" if is_complex else ""
    for label, count, first in (("NaN", found.nan, found.first_nan), ("Inf", found.inf, found.first_inf)):
        text += f"  {label} {count}" + ("" if first is None else f" (first at {shape_text(first)})")
    return text


def _edges(tensor: Tensor, edge: int, box: tuple[slice, ...] = ()) -> Array:
    """The tensor with the middle of each long axis cut down to one element, which is never shown."""
    if len(box) == len(tensor.shape):
        return tensor.read(box)
    size = tensor.shape[len(box)]
    parts = [slice(0, size)] if size <= 2 * edge else [slice(0, edge + 1), slice(size - edge, size)]
    return np.concatenate([_edges(tensor, edge, (*box, part)) for part in parts], len(box))


def values_text(tensor: Tensor) -> str:
    long_axes = sum(size > 1 for size in tensor.shape)
    if tensor.size <= _FEW:
        return np.array2string(tensor.read(), precision=5, max_line_width=110)
    if long_axes > 4:
        return first_values_text(tensor)
    edge = {1: 5, 2: 3, 3: 2, 4: 1}[long_axes]
    return np.array2string(_edges(tensor, edge), precision=5, max_line_width=110, threshold=0, edgeitems=edge)


def first_values_text(tensor: Tensor) -> str:
    """Reads only the values that it shows."""
    indices = [np.unravel_index(number, tensor.shape) for number in range(min(tensor.size, _SUMMARY_VALUES))]
    values = [tensor.read(tuple(slice(int(n), int(n) + 1) for n in index)).item() for index in indices]
    more = ", ..." if tensor.size > _SUMMARY_VALUES else ""
    return "{" + ", ".join(map(number_text, values)) + more + "}"


def tensor_text(heading: str, tensor: Tensor) -> str:
    if tensor.size == 0:
        return f"{heading}\n(no elements)"
    statistics = statistics_text(statistics_of(tensor), tensor.dtype.kind == "complex")
    return f"{heading}\n{statistics}\n{values_text(tensor)}"
