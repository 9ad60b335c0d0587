"""Tensor: values that can be read a box at a time, wherever they lie."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import Box, TensorView

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from dbgext.tensor.decode import Array

TILE_BYTES = 1 << 20
_MIN_RUN = 128  # elements of neighbouring memory that a tile takes at once


def _grow(extents: list[int], shape: Sequence[int], axes: Sequence[int], elements: int) -> None:
    for axis in axes:
        others = math.prod(extents) // extents[axis]
        # Whole multiples keep tiles aligned to the blocks of a blocked axis.
        extents[axis] = min(shape[axis], max(1, elements // others // extents[axis]) * extents[axis])
        if extents[axis] < shape[axis]:
            return


class Tensor(ABC):
    shape: tuple[int, ...]
    dtype: DType  # the original type; `read` gives `dtype.stored`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def read(self, box: Box | None = None) -> Array:
        """The values in a box, or all of them, C-contiguous. Callers must not write to the result."""

    def _smallest_tile(self) -> list[int]:
        return [1] * len(self.shape)

    def tiles(self, tile_bytes: int = TILE_BYTES, in_order: bool = False) -> Iterator[Box]:
        """Boxes that cover the tensor once, shaped to be cheap to read.

        With `in_order`, each continues the one before in row-major order, which can be slower.
        """
        elements = max(1, tile_bytes // self.dtype.stored_size)
        if self.size == 0:
            return
        if self.size <= elements:
            yield tuple(slice(0, size) for size in self.shape)
            return
        extents = [1] * len(self.shape) if in_order else self._smallest_tile()
        _grow(extents, self.shape, range(len(self.shape))[::-1], elements)
        starts = [range(0, size, extent) for size, extent in zip(self.shape, extents)]
        for corner in itertools.product(*starts):
            yield tuple(
                slice(start, min(start + extent, size))
                for start, extent, size in zip(corner, extents, self.shape)
            )


class ViewTensor(Tensor):
    """A view into a process, a core file or a plain file."""

    def __init__(self, view: TensorView, memory: Memory) -> None:
        self.view = view
        self.memory = memory
        self.shape = view.shape
        self.dtype = view.value_dtype

    def read(self, box: Box | None = None) -> Array:
        from dbgext.tensor.gather import read_box  # keeps NumPy out of verbatim dumps

        return read_box(self.view, self.memory, box or tuple(slice(0, size) for size in self.shape))

    def _smallest_tile(self) -> list[int]:
        view = self.view
        blocks = [view.blocking_of(axis) for axis in range(len(view.shape))]
        extents = [min(size, block.length) if block else 1 for size, block in zip(view.shape, blocks)]
        moving = [axis for axis, stride in enumerate(view.strides) if stride]
        _grow(extents, view.shape, sorted(moving, key=lambda axis: abs(view.strides[axis])), _MIN_RUN)
        return extents


class ArrayTensor(Tensor):
    """An array in this process. `dtype` names the original type of values that were widened."""

    def __init__(self, values: ArrayLike, dtype: DType | None = None) -> None:
        import numpy as np

        self.values = np.asarray(values)
        self.shape = self.values.shape
        self.dtype = dtype or dtype_named(self.values.dtype.name)

    def read(self, box: Box | None = None) -> Array:
        part = self.values[box] if box else self.values
        return part.astype(self.dtype.stored, order="C", copy=False)
