"""Tensors made from others without loading them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor
from dbgext.tensor.view import Box, TensorView, box_shape

LOADABLE_ELEMENTS = 1 << 21  # few enough to hold several copies of


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_around(
    shape: Sequence[int], index: Sequence[int], elements: int, whole_axis: int | None = None
) -> Box:
    """A box of at most `elements` that holds `index`, cut along its longest axes."""
    box = list(whole_box(shape))
    axes = [axis for axis in range(len(shape)) if axis != whole_axis]
    while axes and np.prod(extents := box_shape(tuple(box)), dtype=float) > elements:
        axis = max(axes, key=extents.__getitem__)
        if extents[axis] == 1:
            break
        start, stop = box[axis].start, box[axis].stop
        middle = (start + stop) // 2
        box[axis] = slice(start, middle) if index[axis] < middle else slice(middle, stop)
    return tuple(box)


def loaded(tensor: Tensor) -> Tensor:
    """The tensor in memory if it is small, which makes repeated passes cheap."""
    return ArrayTensor(tensor.read(), tensor.dtype) if tensor.size <= LOADABLE_ELEMENTS else tensor


def _with_view(tensor: ViewTensor, view: TensorView) -> Tensor:
    result = ViewTensor(view, tensor.memory)
    result.dtype = tensor.dtype  # a file's view does not know the type that its values were widened from
    return result


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """None for a large strided tensor, which would have to be copied."""
    if tuple(shape) == tensor.shape:
        return tensor
    if isinstance(tensor, ViewTensor) and tensor.view.is_dense and not tensor.view.has_factors:
        return _with_view(tensor, replace(tensor.view, shape=tuple(shape), strides=(), blocking=()))
    tensor = loaded(tensor)
    return (
        ArrayTensor(tensor.values.reshape(shape), tensor.dtype) if isinstance(tensor, ArrayTensor) else None
    )


def permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    if isinstance(tensor, ViewTensor) and not tensor.view.has_factors:
        view = tensor.view
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (view.shape, view.strides))
        blocking = tuple(view.blocking_of(axis) for axis in axes)
        return _with_view(tensor, replace(view, shape=shape, strides=strides, blocking=blocking))
    values = tensor.values if isinstance(tensor, ArrayTensor) else tensor.read()
    return ArrayTensor(values.transpose(axes), tensor.dtype)


class Mapped(Tensor):
    """`change(values, box)` applied to each box of another tensor."""

    def __init__(
        self, base: Tensor, change: Callable[[Array, Box], Array], dtype: DType | None = None
    ) -> None:
        self.shape, self.dtype = base.shape, dtype or base.dtype
        self._base, self._change = base, change

    def read(self, box: Box | None = None) -> Array:
        box = box or whole_box(self.shape)
        return np.asarray(self._change(self._base.read(box), box), self.dtype.stored, order="C")


class Reordered(Tensor):
    """Another tensor with the indices of one axis in a different order."""

    def __init__(self, base: Tensor, axis: int, order: Array) -> None:
        self.shape, self.dtype = base.shape, base.dtype
        self._base, self._axis, self._order = base, axis, order

    def read(self, box: Box | None = None) -> Array:
        box, axis = box or whole_box(self.shape), self._axis
        wanted = self._order[box[axis]]

        def along(start: int, stop: int) -> Array:
            return self._base.read((*box[:axis], slice(start, stop), *box[axis + 1 :]))

        low, high = int(wanted.min()), int(wanted.max()) + 1
        if high - low <= 4 * len(wanted):
            return np.take(along(low, high), wanted - low, axis)
        return np.concatenate([along(index, index + 1) for index in wanted.tolist()], axis)
