"""Measurement: all that a record says of a tensor's values, taken in one pass."""

from __future__ import annotations

from typing import NamedTuple

from dbgext.tensor.checksum import Checksum
from dbgext.tensor.sketch import Sketch
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import Statistics


class Measurement(NamedTuple):
    statistics: Statistics
    checksum: str
    norm: float  # this and the rest are those of sketch.py
    zeros: int
    outliers: str | None
    sketch: str


def measurement_of(tensor: Tensor) -> Measurement:
    statistics, checksum, sketch = Statistics(), Checksum(), Sketch()
    for box in tensor.tiles(in_order=True):
        values = tensor.read(box)
        statistics.add(box, values)
        checksum.add(values)
        sketch.add(values)
    encoded = sketch.encoded(tensor.dtype)
    return Measurement(statistics, str(checksum), sketch.norm, sketch.zeros, sketch.outliers, encoded)
