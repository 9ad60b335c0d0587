"""Right values in the wrong places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis, Suspect
from dbgext.numerics.derived import LOADABLE_ELEMENTS, box_around, permuted, reshaped
from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import coarser, norm
from dbgext.numerics.tolerance import Allowance, Tolerance
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text

_MOST_MOVING_AXES = 5
_PROBE_ELEMENTS = 512
_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class _Move(NamedTuple):
    """`x.reshape(split).transpose(axes)`."""

    split: tuple[int, ...]
    axes: tuple[int, ...]
    block: int = 0  # channels in a block, when the split makes blocks of them


def axis_orders(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The transpositions that move elements. Axes of length 1 stay where they are."""
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    if len(moving) <= _MOST_MOVING_AXES:
        for order in itertools.islice(itertools.permutations(moving), 1, None):
            places = dict(zip(moving, order))
            yield tuple(places.get(axis, axis) for axis in range(len(shape)))


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _moves(shape: tuple[int, ...]) -> Iterator[_Move]:
    for axes in axis_orders(shape):
        yield _Move(shape, axes)
    if len(shape) >= 3:
        for block in (4, 8, 16, 32):
            if shape[1] > block and shape[1] % block == 0:
                split = (shape[0], shape[1] // block, block, *shape[2:])
                yield _Move(split, (0, 1, *range(3, len(split)), 2), block)


def probe_distance(first: Tensor, second: Tensor) -> float:
    """The relative error in a small box from the middle, to rule a rearrangement out cheaply."""
    box = box_around(first.shape, [size // 2 for size in first.shape], _PROBE_ELEMENTS)
    ours, theirs = (
        np.nan_to_num(side.read(box).astype(complex), posinf=0, neginf=0) for side in (first, second)
    )
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    return norm(ours - theirs) / (max(norm(ours), norm(theirs)) or 1.0)


def _moved(tensor: Tensor, move: _Move, other: Tensor) -> tuple[Tensor, Tensor] | None:
    split = reshaped(tensor, move.split)
    target = reshaped(other, [move.split[axis] for axis in move.axes])
    if split is None or target is None:
        return None
    moved = permuted(split, move.axes)
    return (moved, target) if probe_distance(moved, target) < 0.5 else None


def _inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(np.argsort(axes).tolist())


def _recipe(before: Sequence[int], axes: tuple[int, ...], suspect: Suspect) -> str:
    """The NumPy expression that turns the actual tensor into the reference."""
    steps = [] if tuple(before) == suspect.actual.shape else [f"reshape({shape_text(before)})"]
    steps.append(f"transpose{axes}")
    if tuple(before[axis] for axis in axes) != suspect.reference.shape:
        steps.append(f"reshape({shape_text(suspect.reference.shape)})")
    return f"actual.{'.'.join(steps)} matches the reference"


def _undone_by_transposing(suspect: Suspect) -> Diagnosis | None:
    for move in _moves(suspect.reference.shape):
        if (pair := _moved(suspect.reference, move, suspect.actual)) and suspect.is_explained_by(*pair):
            names = (
                [f"channels are still in blocks of {move.block} (nChw{move.block}c)"] if move.block else []
            )
            names += ["NHWC data is being read as NCHW"] if move.axes == _CHANNELS_LAST else []
            names += ["NCHW data is being read as NHWC"] if move.axes == _CHANNELS_FIRST else []
            return Diagnosis("layout", (_recipe(pair[1].shape, _inverse(move.axes), suspect), *names))
    for move in _moves(suspect.actual.shape):
        if (pair := _moved(suspect.actual, move, suspect.reference)) and suspect.is_explained_by(*pair[::-1]):
            return Diagnosis("layout", (_recipe(move.split, move.axes, suspect),))
    return None


def _has_same_norm(suspect: Suspect) -> bool:
    metrics = suspect.metrics
    noise = max(suspect.allowance.level, 1e-4) * metrics.reference_norm
    return abs(metrics.actual_norm - metrics.reference_norm) <= noise or suspect.tolerance.relative_l2 is None


def wrong_layout(suspect: Suspect) -> Diagnosis | None:
    return _undone_by_transposing(suspect) if _has_same_norm(suspect) else None


def shuffled(suspect: Suspect) -> Diagnosis | None:
    """The same values in an order that no transposition explains."""
    metrics = suspect.metrics
    if suspect.is_complex or not 8 <= metrics.size <= LOADABLE_ELEMENTS or not _has_same_norm(suspect):
        return None
    ours, theirs = (
        np.sort(side.read(), None).astype(np.float64) for side in (suspect.actual, suspect.reference)
    )
    left = norm(np.nan_to_num(ours - theirs, posinf=0, neginf=0))
    # Any two samples of one distribution look alike once sorted, and more so the larger they are.
    by_chance = metrics.error_norm / math.sqrt(metrics.size)
    if left > min(by_chance / 10, suspect.allowance.level * metrics.reference_norm):
        return None
    if np.count_nonzero(np.diff(theirs)) < 7:  # with so few distinct values, equal counts prove nothing
        return None
    evidence = "both hold the same values in different places, as when strides are ignored"
    return Diagnosis("layout", (evidence, *suspect.errors.where()))


def wrong_shape(actual: Tensor, reference: Tensor, allowance: Allowance) -> Diagnosis:
    """The cause for tensors whose shapes differ."""
    shapes = f"the shape is {shape_text(actual.shape)}, and should be {shape_text(reference.shape)}"
    flat = reshaped(actual, reference.shape) if actual.size == reference.size else None
    if flat is None:
        return Diagnosis("shape", (shapes,))
    metrics = measure(flat, reference)
    tolerance = Tolerance.default(allowance, coarser(actual.dtype, reference.dtype), metrics)
    if tolerance.accepts(metrics, tolerance.count_outside(flat, reference, metrics)):
        return Diagnosis("shape", (shapes, "the values match in row-major order: only the shape is wrong"))
    found = _undone_by_transposing(Suspect(actual, reference, metrics, allowance, tolerance))
    return Diagnosis("layout", (found.evidence[0], shapes)) if found else Diagnosis("shape", (shapes,))
