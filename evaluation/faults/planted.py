"""The faults. Each takes an operator's correct output and returns a wrong one."""

from dataclasses import dataclass
from typing import Callable

import ml_dtypes
import numpy as np

from faults import networks

KERNELS = ("conv", "linear")
WIDE = ("float32", "float64")


@dataclass
class Fault:
    name: str
    kind: str
    causes: tuple
    ops: tuple  # the operators that can have it
    damage: Callable  # (output, inputs and weights, rng) -> output
    rank: int = 0  # of the output, if it matters
    dtypes: tuple = ()  # if it is smaller than the rounding of the others
    scales: tuple = ()
    step: int = 0


def _rms(x):
    return np.sqrt(np.mean(np.square(x[np.isfinite(x)])))


def _with(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def _one_element(x, _, rng):
    index = tuple(rng.integers(size) for size in x.shape)
    return _with(x, index, x[index] + 3 * _rms(x))


def _flat_tail(x, values):
    return _with(x.reshape(-1), np.s_[-len(values) :], values).reshape(x.shape)


def _wrong_padding(x, given, _):
    values, weight = given
    return networks.conv(np.pad(values, ((0, 0), (0, 0), (1, 1), (1, 1)), "edge"), weight)[..., 1:-1, 1:-1]


def _blocked(x, *_):
    batch, channels, rows, columns = x.shape
    return x.reshape(batch, channels // 8, 8, rows, columns).transpose(0, 1, 3, 4, 2).reshape(x.shape)


def _tanh_gelu(_, given, __):
    (x,) = given
    return x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def _through(dtype, factor=1.0):
    return lambda x, *_: (x * factor).astype(dtype).astype("f8") / factor


def _half_norm(_, given, __):
    """The variance underflows in float16, and so does the epsilon."""
    centred = given[0] - given[0].mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True).astype("f2") + np.float16(1e-12))


def _negative_variance(_, given, __):
    values, mean, variance, shift = given
    return networks.batch_norm(values, mean, _with(variance, 5, -0.1), shift)


def _squeezed_codes(x, *_):
    step = 100 * np.abs(x).max() / 127
    return np.round(x / step) * step


def _wrapped_codes(x, *_):
    step = x.max() / 255
    return np.round(x / step).astype("u1").view("i1") * step


def _channel_means(x, *_):
    return x + _rms(x) * np.array([0.485, 0.456, 0.406])[:, None, None]


FAULTS = [
    Fault("BGR", "preprocessing", ("channel-order",), ("input",), lambda x, *_: x[:, ::-1], rank=4),
    Fault("channel means", "preprocessing", ("scale",), ("input",), _channel_means, rank=4),
    Fault("half the range", "preprocessing", ("scale",), ("input",), lambda x, *_: x / 2),
    Fault("NHWC", "layout", ("layout",), ("conv",), lambda x, *_: x.transpose(0, 2, 3, 1).reshape(x.shape)),
    Fault("blocked", "layout", ("layout",), ("conv",), _blocked),
    Fault(
        "strides ignored", "layout", ("layout",), KERNELS, lambda x, *_: x.swapaxes(-1, -2).reshape(x.shape)
    ),
    Fault("float16 overflow", "narrow types", ("nonfinite",), KERNELS, _through("f2", 8), scales=(1e4,)),
    Fault("float16 underflow", "narrow types", ("zeroed",), KERNELS, _through("f2", 1e-4), scales=(1e-6,)),
    Fault("lost epsilon", "narrow types", ("nonfinite",), ("layer_norm",), _half_norm, scales=(1e-6,)),
    Fault("stray float16", "narrow types", ("precision",), KERNELS, _through("f2"), dtypes=WIDE, scales=(1,)),
    Fault(
        "stray bfloat16", "narrow types", ("precision",), KERNELS, _through(ml_dtypes.bfloat16), dtypes=WIDE
    ),
    Fault("tanh GELU", "one kernel", ("precision",), ("gelu",), _tanh_gelu, dtypes=WIDE),
    Fault("one element", "one kernel", ("localized",), (*KERNELS, "add", "relu"), _one_element),
    Fault(
        "last column",
        "one kernel",
        ("localized",),
        KERNELS,
        lambda x, *_: _with(x, np.s_[..., -1], x[..., 0]),
    ),
    Fault("wrong padding", "one kernel", ("localized",), ("conv",), _wrong_padding),
    Fault("clipped sums", "one kernel", ("saturation",), KERNELS, lambda x, *_: x.clip(-_rms(x), _rms(x))),
    Fault("0.1% too large", "one kernel", ("scale",), KERNELS, lambda x, *_: x * 1.001, dtypes=WIDE),
    Fault(
        "NaN in the tail", "stale memory", ("nonfinite",), KERNELS, lambda x, *_: _flat_tail(x, [np.nan] * 3)
    ),
    Fault(
        "unwritten tail",
        "stale memory",
        ("zeroed",),
        KERNELS,
        lambda x, *_: _flat_tail(x, [0] * (x.size // 8)),
    ),
    Fault("stale tail", "stale memory", ("localized",), KERNELS, lambda x, *_: _flat_tail(x, 2 * x.flat[:7])),
    Fault("activation skipped", "fusion", ("saturation",), ("relu",), lambda _, given, __: given[0]),
    Fault("shift not folded", "fusion", ("scale",), ("batch_norm",), lambda x, given, _: x - given[3]),
    Fault(
        "masked row",
        "undefined maths",
        ("nonfinite",),
        ("softmax",),
        lambda x, *_: _with(x, (0, 1, 3), np.nan),
    ),
    Fault("negative variance", "undefined maths", ("nonfinite",), ("batch_norm",), _negative_variance),
    Fault("stale cache", "second call", ("localized",), KERNELS, lambda x, *_: _with(x, -1, x[0]), step=1),
    Fault("outlier scale", "int8 scales", ("precision", "zeroed"), ("relu",), _squeezed_codes),
    Fault("unsigned as signed", "int8 scales", ("localized",), ("relu",), _wrapped_codes),
]
