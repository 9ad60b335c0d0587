"""Convolution, pooling and resizing, on [batch, channels, ...] with any number of further axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dbgext.operators.kernels.limits import check_size
from dbgext.operators.kernels.products import offset_matmul
from dbgext.operators.kernels.rows import affine, per_channel
from dbgext.tensor.decode import Array


class Window(NamedTuple):
    """Each field has one number for each spatial axis."""

    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]  # 1 for none
    before: Sequence[int]  # padding
    after: Sequence[int]

    def reach(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations)]

    def output_shape(self, shape: Sequence[int], rounds_up: bool = False) -> list[int]:
        room = [n + a + b - r for n, a, b, r in zip(shape, self.before, self.after, self.reach())]
        return [(-(-each // s) if rounds_up else each // s) + 1 for each, s in zip(room, self.strides)]

    def taps(self, counts: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        """Where each position of the window, in row-major order, lies in a padded tensor, for all windows."""
        for tap in itertools.product(*map(range, self.size)):
            axes = zip(tap, self.dilations, self.strides, counts)
            yield (slice(None),) * 2 + tuple(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)

    def padded(self, x: Array, value: float) -> Array:
        check_size([*x.shape[:2], *(n + a + b for n, a, b in zip(x.shape[2:], self.before, self.after))])
        return np.pad(x, [(0, 0), (0, 0), *zip(self.before, self.after)], constant_values=value)


def channels_first(x: Array) -> Array:
    return np.moveaxis(x, -1, 1)


def channels_last(x: Array) -> Array:
    return np.moveaxis(x, 1, -1)


def convolution(
    x: Array,
    filters: Array,
    window: Window,
    groups: int = 1,
    zeros: tuple[int, Array | int] = (0, 0),
    saturates: bool = False,
) -> Array:
    """`filters` are [out, in / groups, ...]. `zeros` are the zero points of quantised `x` and `filters`."""
    shape, made = window.output_shape(x.shape[2:]), len(filters)
    padded = window.padded(x, zeros[0])
    check_size([len(x), made, *shape])
    filter_zero = np.broadcast_to(zeros[1], made).reshape(groups, 1, -1)
    total = np.zeros((groups, len(x) * math.prod(shape), made // groups))
    for tap, places in enumerate(window.taps(shape)):
        rows = channels_last(padded[places]).reshape(-1, groups, filters.shape[1]).swapaxes(0, 1)
        columns = (
            filters.reshape(*filters.shape[:2], -1)[:, :, tap]
            .reshape(groups, made // groups, -1)
            .swapaxes(1, 2)
        )
        total += offset_matmul(rows, zeros[0], columns, filter_zero, saturates)
    return channels_first(total.swapaxes(0, 1).reshape(len(x), *shape, made))


def transposed_convolution(
    x: Array, filters: Array, window: Window, groups: int, shape: Sequence[int]
) -> Array:
    """`filters` are [in, out / groups, ...], and `shape` is the output's spatial shape."""
    spread = [(n - 1) * s + r for n, s, r in zip(x.shape[2:], window.strides, window.reach())]
    room = [max(size, start + n) for size, start, n in zip(spread, window.before, shape)]
    check_size([len(x), groups, filters.shape[1], *room])
    total = np.zeros((len(x), groups * filters.shape[1], *room))
    rows = x.reshape(len(x), groups, x.shape[1] // groups, -1)
    for tap, places in enumerate(window.taps(x.shape[2:])):
        columns = (
            filters.reshape(*filters.shape[:2], -1)[:, :, tap]
            .reshape(groups, -1, filters.shape[1])
            .swapaxes(1, 2)
        )
        total[places] += (columns @ rows).reshape(len(x), -1, *x.shape[2:])
    return total[(slice(None),) * 2 + tuple(slice(at, at + n) for at, n in zip(window.before, shape))]


def pooling(
    x: Array, window: Window, shape: Sequence[int], is_max: bool, counts_padding: bool = False
) -> Array:
    """`shape` is the output's spatial shape. Its last windows may reach past the padding."""
    beyond = window._replace(before=[0] * len(shape), after=window.strides)

    def taps(values: Array, padding: float, outside: float) -> Iterator[Array]:
        padded = beyond.padded(window.padded(values.astype(np.float64), padding), outside)
        return (padded[places] for places in window.taps(shape))

    if is_max:
        largest = np.full((*x.shape[:2], *shape), -np.inf)
        for each in taps(x, -np.inf, -np.inf):
            np.maximum(largest, each, out=largest)
        return largest
    counts = sum(taps(np.ones((1, 1, *x.shape[2:])), counts_padding, 0))
    return np.asarray(sum(taps(x, 0, 0)) / counts)


def adaptive_pooling(x: Array, shape: Sequence[int], is_max: bool) -> Array:
    for axis, count in enumerate(shape, 2):
        size = x.shape[axis]
        parts = (x.take(range(n * size // count, -(-(n + 1) * size // count)), axis) for n in range(count))
        x = np.stack([part.max(axis) if is_max else part.mean(axis) for part in parts], axis)
    return x


def window_of(
    size: Sequence[int], stride: list[int], dilation: list[int], padding: list[list[int]]
) -> Window:
    if not len(size) == len(stride) == len(dilation) == len(padding) or min(*stride, *dilation) < 1:
        raise ValueError("its window is not well formed")
    return Window(size, stride, dilation, [each[0] for each in padding], [each[1] for each in padding])


def _in_rank(values: Array, rank: int) -> Array:
    """Some runtimes leave out leading axes of one element, such as the batch."""
    return values.reshape(
        ((1,) * rank + values.shape)[-rank:] if values.ndim <= rank else (-1, *values.shape[1 - rank :])
    )


def _convolution(is_transposed: bool) -> Callable[..., Array]:
    def kernel(
        input: Array,
        weight: Array,
        shape: tuple[int, ...],
        stride: list[int],
        dilation: list[int],
        padding: list[list[int]],
        groups: int,
        bias: Array | None = None,
        blocked: bool = False,
    ) -> Array:
        rank = len(stride) + 2
        x, filters, shape = _in_rank(input, rank), _in_rank(weight, rank), ((1,) * rank + shape)[-rank:]
        if blocked:  # the weights are padded to whole blocks of channels, and the recorded tensors are not
            filters, bias = (
                filters[: shape[1], : x.shape[1] // groups],
                None if bias is None else bias[: shape[1]],
            )
        window = window_of(filters.shape[2:], stride, dilation, padding)
        if is_transposed:
            result = transposed_convolution(x, filters, window, groups, shape[2:])
        else:
            result = convolution(x, filters, window, groups)
        return affine(result, None, per_channel(bias, rank))

    return kernel


def _pooling(
    input: Array,
    shape: tuple[int, ...],
    mode: str,
    axes: list[int] | None = None,
    size: Sequence[int] = (),
    stride: Any = None,
    dilation: Any = None,
    padding: Any = None,
    counts_padding: bool = False,
    ceil_mode: bool = False,
    flattens: bool = False,
) -> Array:
    """With `axes` in place of a window it is adaptive."""
    rank, is_max = len(axes or size), {"max": True, "mean": False}[mode]
    x, made = _in_rank(input, rank + 2), ((1,) * rank + shape)[-rank:]
    if axes:
        return adaptive_pooling(x, [1] * rank if flattens else made, is_max)
    window = window_of(size, stride, dilation, padding)
    most = window.output_shape(x.shape[2:], ceil_mode)
    if not all(0 <= limit - count <= ceil_mode for limit, count in zip(most, made)):
        raise ValueError("its window does not give the recorded shape")
    return pooling(x, window, made, is_max, counts_padding).reshape(*input.shape[:-rank], *made)


def cubic_weight(distance: Array) -> Array:
    a, d = -0.75, np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a)


def _resize(
    input: Array,
    shape: tuple[int, ...],
    mode: str,
    axes: list[int],
    align_corners: bool,
    half_pixel: bool,
    scales: list[float] | None = None,
) -> Array:
    for number, axis in enumerate(axes):
        check_size([input.size // input.shape[axis], shape[axis]])
        size, count, offset = input.shape[axis], shape[axis], 0.5 * half_pixel
        step = (
            (size - 1) / max(count - 1, 1)
            if align_corners
            else 1 / scales[number]
            if scales
            else size / count
        )
        if mode == "nearest":  # runtimes find the pixel in float32, which decides a tie
            places = (np.arange(count, dtype=np.float32) + offset) * np.float32(step)
            input = input.take(places.astype(np.intp), axis, mode="clip")
            continue
        places = (np.arange(count) + offset) * step - offset
        total: Any = 0
        for tap in {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
            source = np.floor(places) + tap
            weights = cubic_weight(source - places) if mode == "cubic" else 1 - np.abs(source - places)
            total += input.take(source.astype(np.intp), axis, mode="clip") * weights.reshape(
                -1, *[1] * (-1 - axis)
            )
        input = total
    return input


KERNELS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution(is_transposed=False),
    "transposed_convolution": _convolution(is_transposed=True),
    "pooling": _pooling,
    "resize": _resize,
}
