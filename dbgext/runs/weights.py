"""Describing a tensor that no recorded operator made, so that two runs can compare it without its values."""

from __future__ import annotations

import hashlib

from dbgext.runs.operators import Input
from dbgext.tensor.source import Tensor


def hash_of(tensor: Tensor) -> str:
    """As in a record."""
    digest = hashlib.sha256()
    for box in tensor.tiles(in_order=True):
        digest.update(tensor.read(box).reshape(-1).view("u1").data)
    return digest.hexdigest()[:32]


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
    )
