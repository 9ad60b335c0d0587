"""Reading tensors of any size in bounded memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box

MOST_SAMPLES = 1 << 19
_TILE_ELEMENTS = 1 << 16  # several float64 copies of a tile stay in the cache


def float_tiles(tensors: Sequence[Tensor], in_order: bool = False) -> Iterator[tuple[Box, Array]]:
    for tensor in tensors:
        for box in tensor.tiles(_TILE_ELEMENTS * tensor.dtype.stored_size, in_order):
            yield box, tensor.read(box).astype(np.float64)


@functools.lru_cache(maxsize=8)
def sample_positions(size: int, most: int = MOST_SAMPLES) -> Array:
    """Flat indices in order. Tensors of one size share them, and no stride of the data can hide from them."""
    return np.arange(size) if size <= most else np.sort(np.random.default_rng(0).integers(size, size=most))


def sample_of(tensor: Tensor, most: int = MOST_SAMPLES) -> Array:
    positions, parts, start = sample_positions(tensor.size, most), [], 0
    for box in tensor.tiles(in_order=True):
        values = tensor.read(box).reshape(-1)
        first, last = np.searchsorted(positions, (start, start + values.size))
        parts.append(values[positions[first:last] - start])
        start += values.size
    return np.concatenate(parts).astype(np.float64)
