"""Which elements of a quantised tensor each of its scales or zero points belongs to."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Union

from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import Factors, TensorView, shape_text

_MOST_FACTORS = 1 << 28
Shape = tuple[int, ...]


class Uncounted(NamedTuple):
    """Numbers behind a pointer: as many as there turn out to be groups."""

    address: int
    dtype: DType
    memory: Memory


Numbers = Union[float, Tensor, Uncounted]


class _Groups(NamedTuple):
    whole: Shape
    group: Shape

    @property
    def counts(self) -> Shape:
        return tuple(-(-size // length) for size, length in zip(self.whole, self.group))


def _channels(shape: Shape, axis: int) -> _Groups:
    return _Groups(shape, tuple(1 if each == axis else size for each, size in enumerate(shape)))


def _named_groups(view: TensorView, axis: int | None, group: Shape | None) -> _Groups | None:
    """Return the groups that the user has asked for."""
    shape, rank = view.shape, len(view.shape)
    if axis is not None and not -rank <= axis < rank:
        raise DbgextError(f"shape {shape_text(shape)} has no axis {axis}", "count --axis from 0")
    if group is None:
        return None if axis is None else _channels(shape, axis % rank)
    if min(group, default=0) < 1 or len(group) not in ((1, rank) if axis is None else (1,)):
        raise DbgextError(
            f"groups of {shape_text(group)} do not fit shape {shape_text(shape)}",
            "give --group one positive length, or one for each axis and no --axis",
        )
    if axis is not None:
        return _Groups(shape, tuple(group[0] if each == axis % rank else 1 for each in range(rank)))
    if len(group) == rank:
        return _Groups(shape, group)
    if not view.is_dense:
        raise DbgextError(
            "the tensor is not contiguous, so it is unclear which elements make a group", "add --axis"
        )
    return _Groups((view.size,), group)


def _evident_groups(shape: Shape, given: Shape, what: str) -> _Groups:
    """Return the groups of an array of this shape, if it can be meant in only one way."""
    count, size = math.prod(given), math.prod(shape)
    if len(given) == len(shape) and all(ours in (1, theirs) for ours, theirs in zip(given, shape)):
        return _Groups(shape, tuple(theirs // ours for ours, theirs in zip(given, shape)))
    axes = [axis for axis, length in enumerate(shape) if given == (length,)]
    run = size // count if size % count == 0 else 0
    # Runs that are whole slices of the first axis are that axis's channels.
    is_run = bool(run and shape and shape[-1] % run == 0) and not any(
        math.prod(shape[:each]) == 1 for each in axes
    )
    if len(axes) == 1 and not is_run:
        return _channels(shape, axes[0])
    ways = [f"--axis {axis}" for axis in axes] + [f"--group {run}"] * is_run
    raise DbgextError(
        f"it is unclear which elements of {shape_text(shape)} the {count} {what}s belong to",
        f"add {' or '.join(ways) or '--axis or --group'}",
    )


def _factors(view: TensorView, numbers: Numbers, groups: _Groups | None, what: str) -> float | Factors:
    if isinstance(numbers, Uncounted):
        if groups is None:
            raise DbgextError(
                f"a pointer does not say how many {what}s it has",
                "add --axis or --group, or take one with [0]",
            )
        numbers = ViewTensor(TensorView(numbers.address, groups.counts, numbers.dtype), numbers.memory)
    if not isinstance(numbers, Tensor):
        return numbers
    if numbers.dtype.kind == "complex" or not 0 < numbers.size <= _MOST_FACTORS:
        raise DbgextError(
            f"{numbers.dtype} {shape_text(numbers.shape)} cannot be the {what}s", "check that expression"
        )
    if numbers.size == 1:
        return float(numbers.read().item())
    groups = groups or _evident_groups(view.shape, numbers.shape, what)
    counts = groups.counts
    if len(groups.whole) < len(view.shape) and view.shape[-1] % groups.group[0] == 0:
        counts = (*view.shape[:-1], view.shape[-1] // groups.group[0])
    given, needed = ([size for size in sizes if size != 1] for sizes in (numbers.shape, counts))
    if given not in (needed, [math.prod(counts)]):
        raise DbgextError(
            f"these groups need {shape_text(needed or [1])} {what}s, not {shape_text(numbers.shape)}",
            "check --axis and --group",
        )
    table = numbers.read().reshape(groups.counts)
    return Factors(table, *groups, TensorView(0, view.shape, DTYPES["uint8"]))


def dequantised(
    view: TensorView, scale: Numbers, zero_point: Numbers, axis: int | None, group: Shape | None
) -> TensorView:
    """Return the view that reads as `(q - zero_point) * scale`. Arrays of these are read now."""
    if view.dtype.kind == "complex":
        raise DbgextError("complex values cannot be dequantised", "drop --scale and --zero-point")
    groups = _named_groups(view, axis, group)
    if not view.size:
        return replace(view, scale=1.0, zero_point=0)
    if (
        groups
        and math.prod(groups.counts) > 1
        and not any(isinstance(each, (Tensor, Uncounted)) for each in (scale, zero_point))
    ):
        raise DbgextError(
            "--axis and --group divide several scales or zero points, but there is only one",
            "give the array or the pointer, not one of its items",
        )
    return replace(
        view,
        scale=_factors(view, scale, groups, "scale"),
        zero_point=_factors(view, zero_point, groups, "zero point"),
    )
