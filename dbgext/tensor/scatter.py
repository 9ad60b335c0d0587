"""Writing values through a view's layout. Only the elements' own bytes change, never padding or gaps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array, decode, factors_in
from dbgext.tensor.dtypes import GGML_BLOCKS, DType
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import Box, TensorView, shape_text

Write = Callable[[int, bytes], None]


def check_writable(view: TensorView) -> None:
    if view.dtype in GGML_BLOCKS or view.dtype.name == "float4_e3m0":
        raise DbgextError(f"{view.dtype} values cannot be written", "write to a float tensor")
    reach = 0
    levels = [level for block in filter(None, view.blocking) for level in block.levels]
    for stride, size in sorted(
        (abs(stride), size) for size, stride in zip(view.shape, view.strides) if size > 1
    ):
        if stride <= reach:
            raise DbgextError(
                "some of the tensor's elements share memory", "write to the tensor that it is a view of"
            )
        reach += 0 if levels else stride * (size - 1)


def _offsets(view: TensorView, box: Box) -> Array:
    offsets = np.array([view.offset], np.int64)
    for axis, (part, stride) in enumerate(zip(box, view.strides)):
        block, indices = view.blocking_of(axis), range(part.start, part.stop)
        steps = [block.offset(index, stride) for index in indices] if block else np.asarray(indices) * stride
        offsets = np.add.outer(offsets, steps).ravel()
    return offsets


def _narrowed(values: Array, dtype: DType) -> Array:
    """One item for each value, in the type that memory holds; int4 is still one to a byte."""
    if dtype.name == "complex32":
        return np.asarray(values.astype("<c8").view("<f4").astype("<f2").view("<u4"))
    if dtype.widened and dtype.kind == "float":
        import ml_dtypes

        return np.asarray(values.astype(getattr(ml_dtypes, dtype.name)))
    if dtype.kind in ("int", "uint") and (values.dtype.kind == "f" or dtype.group > 1):
        bits = 8 * dtype.size // dtype.group
        low = -(1 << bits - 1) if dtype.kind == "int" else 0
        values = np.clip(np.rint(values), low, low + (1 << bits) - 1)
    return np.asarray(values.astype(dtype.stored))


def _encoded(view: TensorView, values: Array, box: Box, exact: bool) -> Array:
    with np.errstate(all="ignore"):
        if view.scale is not None:
            values = values / factors_in(view.scale, box) + factors_in(view.zero_point, box)
        values = values.reshape(-1)
        values = np.conjugate(values) if view.conjugate else values
        values = -values if view.negate else values
        items = _narrowed(values, view.dtype)
    if exact and view.scale is None:
        back = items if view.dtype.group > 1 else decode(items.view(np.uint8)[None], view.dtype)[0]
        if not np.array_equal(back, values, equal_nan=values.dtype.kind in "fc"):
            raise DbgextError(f"{view.dtype} cannot hold these values exactly", "add --cast to round them")
    return items


def _write_items(target: ViewTensor, offsets: Array, items: Array, write: Write) -> None:
    view, order = target.view, np.argsort(offsets, kind="stable")
    offsets, items = offsets[order], items[order]
    if (group := view.dtype.group) > 1:  # a part of a byte each, so the rest is read back
        bits = 8 // group
        offsets, place, mask = np.unique(offsets // group), offsets, (1 << bits) - 1
        packed = np.empty(len(offsets), np.uint8)
        target.memory.gather(offsets.view(np.uint64) + np.uint64(view.address), 1, packed.data)
        for part in range(group):
            chosen, shift = place % group == part, bits * part
            at = np.searchsorted(offsets, place[chosen] // group)
            packed[at] = packed[at] & (0xFF ^ mask << shift) | (items[chosen].view(np.uint8) & mask) << shift
        items = packed
    data, size = items.tobytes(), view.dtype.size
    starts = [0, *(np.flatnonzero(np.diff(offsets) != 1) + 1).tolist(), len(offsets)]
    for start, stop in zip(starts, starts[1:]):
        write(view.address + int(offsets[start]) * size, data[start * size : stop * size])


def write_tensor(target: ViewTensor, source: Tensor, write: Write, exact: bool) -> None:
    """Everything is checked before the first byte is written."""
    view = target.view
    if source.shape != view.shape:
        raise DbgextError(
            f"the values are {shape_text(source.shape)} but the tensor is {shape_text(view.shape)}",
            "use --slice or --shape to make them agree",
        )
    if source.dtype.kind == "complex" and view.dtype.kind != "complex":
        raise DbgextError(f"{view.dtype} cannot hold complex values", "save the real part")
    check_writable(view)
    for box in target.tiles():
        _encoded(view, source.read(box), box, exact)
    for box in target.tiles():
        _write_items(target, _offsets(view, box), _encoded(view, source.read(box), box, exact=False), write)
