"""Describing a tensor that no recorded operator made, and choosing the part of it that a run keeps."""

from __future__ import annotations

import hashlib
import math
import re

from dbgext.runs.operators import Input
from dbgext.tensor.source import ArrayTensor, Tensor

KEPT_WHOLE_UP_TO = 1 << 18  # elements
_CORNER_SIZE = 1 << 14
KEPT_FILE = re.compile(r"kept_[0-9a-f]{32}\.npy")


def kept_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of what a run keeps: all of it, or a corner that no order of the axes changes."""
    if math.prod(shape) <= KEPT_WHOLE_UP_TO:
        return shape
    side = 0
    for bit in reversed(range(_CORNER_SIZE.bit_length())):
        if math.prod(min(size, side | 1 << bit) for size in shape) <= _CORNER_SIZE:
            side |= 1 << bit
    return tuple(min(size, side) for size in shape)


def kept_part(tensor: Tensor) -> Tensor:
    shape = kept_shape(tensor.shape)
    if shape == tensor.shape:
        return tensor
    return ArrayTensor(tensor.read(tuple(slice(0, size) for size in shape)), tensor.dtype)


def kept_file(described: Input) -> str:
    """Return the name of the file for a tensor. The same bytes may stand for another shape or type."""
    contents = f"{described.hash} {described.dtype} {described.shape}"
    return f"kept_{hashlib.sha256(contents.encode()).hexdigest()[:32]}.npy"


def hash_of(tensor: Tensor) -> str:
    """As in a record."""
    digest = hashlib.sha256()
    for box in tensor.tiles(in_order=True):
        digest.update(tensor.read(box).reshape(-1).view("u1").data)
    return digest.hexdigest()[:32]


def _rounding_of(tensor: Tensor) -> tuple[str | None, float | None]:
    """Look at a corner while the values are at hand, since a run of sketches does not keep them."""
    from dbgext.tensor.roundings import BLOCK, rounding_in

    if tensor.size <= 1 or tensor.dtype.kind != "float" or tensor.dtype.group > 1:
        return None, None
    found = rounding_in(tensor.read(tuple(slice(0, min(size, BLOCK)) for size in tensor.shape)), tensor.dtype)
    return (found[0], float(f"{found[1]:.4g}")) if found and found[0] != tensor.dtype.name else (None, None)


def measure_weight(tensor: Tensor) -> Input:
    """An Input with the tensor's shape, type, statistics and hash, and nothing else."""
    from dbgext.tensor.projections import Projections  # a program should start without waiting for NumPy
    from dbgext.tensor.stats import Statistics

    statistics, projections, digest = Statistics(), Projections(tensor.shape), hashlib.sha256()
    for box in tensor.tiles(in_order=True):
        values = tensor.read(box)
        statistics.add(box, values)
        projections.add(box, values)
        digest.update(values.reshape(-1).view("u1").data)
    rounded_to, rounding_error = _rounding_of(tensor)
    return Input(
        0,
        shape=tensor.shape,
        dtype=tensor.dtype.name,
        hash=digest.hexdigest()[:32],
        min=statistics.min,
        max=statistics.max,
        mean=statistics.mean,
        norm=projections.norm,
        projections=projections.values,
        rounded_to=rounded_to,
        rounding_error=rounding_error,
    )
