"""An element's rounding follows the size of its own row and column, which can be far above the tensor's."""

from __future__ import annotations

import numpy as np

from dbgext.numerics.metrics import Metrics, comparable_tiles
from dbgext.numerics.tolerance import Tolerance
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor

_FEWEST_PEERS = 16  # in a slice with fewer, one element would vouch for itself
_LONGEST_AXIS = 1 << 20


def _loudness(actual: Tensor, reference: Tensor, metrics: Metrics) -> dict[int, Array]:
    """For each axis, how many times louder than the whole tensor each of its slices is; at least 1."""
    shape = actual.shape
    axes = [n for n, size in enumerate(shape) if 1 < size <= min(metrics.size / _FEWEST_PEERS, _LONGEST_AXIS)]
    energies = {axis: np.zeros(shape[axis]) for axis in axes}
    for box, _, theirs in comparable_tiles(actual, reference, metrics):
        squares = np.square(np.abs(theirs) / metrics.scale)
        for axis, energy in energies.items():
            energy[box[axis]] += squares.sum(tuple(n for n in range(len(shape)) if n != axis))
    return {
        axis: np.sqrt(np.maximum(energy * len(energy) / metrics.size, 1)) for axis, energy in energies.items()
    }


def are_in_loud_places(actual: Tensor, reference: Tensor, metrics: Metrics, tolerance: Tolerance) -> bool:
    """Whether each element is within tolerance at its own place's scale, as in an embedding's gradient."""
    peak = max(metrics.highest, -metrics.lowest)
    if len(actual.shape) < 2 or metrics.abs_error > 2 * tolerance.rtol * peak:
        return False
    with np.errstate(all="ignore"):
        loudness = _loudness(actual, reference, metrics)
        for box, ours, theirs in comparable_tiles(actual, reference, metrics):
            if (wrong := tolerance.outside(ours, theirs)).any():
                places, scale = np.nonzero(wrong), np.float64(metrics.scale)
                for axis, factors in loudness.items():
                    scale = scale * factors[places[axis] + box[axis].start]
                ours, theirs = ours[wrong], theirs[wrong]
                if (
                    np.abs(ours - theirs) > tolerance.rtol * (np.minimum(scale, peak) + np.abs(theirs))
                ).any():
                    return False
    return True
