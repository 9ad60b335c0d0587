"""Values that are easy to check by hand."""

from __future__ import annotations

import numpy as np

from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box, box_shape, dense_strides


def pattern_names() -> tuple[str, ...]:
    return ("ascending", "index")


class Pattern(Tensor):
    """`ascending` is 1, 2, 3 in row-major order; `index` spells each position from 1, as 11, 12, 21, 22."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype = shape, DTYPES["int64"]
        self._weights, self._first = dense_strides(shape), 1
        if name == "index":
            self._weights = dense_strides([10 ** len(str(size)) for size in shape])
            self._first = sum(self._weights)
            if self._first >= 10**17:
                raise DbgextError("the index pattern has too many digits for this shape", "use --slice")

    def read(self, box: Box | None = None) -> Array:
        box = box or tuple(slice(0, size) for size in self.shape)
        values = np.array([self._first], np.int64)
        for part, weight in zip(box, self._weights):
            values = np.add.outer(values, np.arange(part.start, part.stop) * weight).ravel()
        return values.reshape(box_shape(box))
