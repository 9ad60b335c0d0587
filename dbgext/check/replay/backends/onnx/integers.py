"""The quantised operators. Their sums are exact, and their results are left unrounded."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from dbgext.check.replay.backends.onnx.node import Definition, Kernel, Node
from dbgext.operators.kernels import apply, products, windows
from dbgext.operators.kernels.pointwise import clipped_to, dequantized, sigmoid
from dbgext.operators.readers.onnx import read_pooling, saturation, window_arguments
from dbgext.tensor.decode import Array


def _real(node: Node, slot: int) -> Array:
    """Of an input that its scale and zero point follow."""
    return dequantized(node[slot], node[slot + 1], node.optional(slot + 2, 0))


def _codes(node: Node, values: Array, slot: int) -> Array:
    """`slot` has the output's scale, and the next its zero point."""
    return clipped_to(values / node[slot] + node.optional(slot + 1, 0), node.output_type)


def _along_axis(node: Node, parameter: Array | int) -> Array:
    """A scale or zero point for the tensor, for each position along an axis, or for each block."""
    x, parameter, axis = node[0], np.asarray(parameter), node.attribute("axis", 1)
    if parameter.size == 1:
        return parameter.reshape(())
    if block := node.attribute("block_size"):
        return np.asarray(np.take(parameter, np.arange(x.shape[axis]) // block, axis))
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _quantize(node: Node) -> Array:
    scale, zero = _along_axis(node, node[1]), _along_axis(node, node.optional(2, 0))
    codes, end = clipped_to(node[0] / scale + zero, node.output_type), saturation(node.reading())
    return codes.clip(-end, end) if end else codes


def _dequantize(node: Node) -> Array:
    return dequantized(node[0], _along_axis(node, node[1]), _along_axis(node, node.optional(2, 0)))


def _dynamic_codes(x: Array) -> tuple[Array, Array, Array]:
    """The codes and the zero point, both unrounded, and the scale."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 or 1.0)
    zero = np.asarray(-low / scale)
    return (x / scale + np.rint(zero)).clip(0, 255), scale, zero


def _row_zeros(zero: Array | int) -> Array | int:
    return zero[:, None] if isinstance(zero, np.ndarray) and zero.ndim == 1 and zero.size > 1 else zero


def _sums(node: Node, a: Array, a_zero: Array | int, b: Array, b_zero: Array | int) -> Array:
    saturates = node.saturates and b.dtype == np.int8
    return products.offset_matmul(a, _row_zeros(a_zero), b, b_zero, saturates)


def _matmul_integer(node: Node) -> Array:
    return _sums(node, node[0], node.optional(2, 0), node[1], node.optional(3, 0)).astype(np.int64)


def _linear_matmul(node: Node) -> Array:
    return _codes(node, _sums(node, node[0], node[2], node[3], node[5]) * node[1] * node[4], 6)


def _gemm(node: Node) -> Array:
    a, b = (
        node[0].T if node.attribute("transA") else node[0],
        node[3].T if node.attribute("transB") else node[3],
    )
    sums = _sums(node, a, node[2], b, node[5]) + node.optional(6, 0)
    real: Array = sums * node.attribute("alpha", 1) * node[1] * node[4]
    return real if node.optional(7) is None else _codes(node, real, 7)


def _matmul_to_float(node: Node) -> Array:
    sums = _sums(node, node[0], node.optional(4, 0), node[1], node.optional(5, 0))
    return np.asarray(sums * node[2] * node[3] + node.optional(6, 0))


def _dynamic_matmul(node: Node) -> Array:
    codes, scale, zero = _dynamic_codes(node[0])
    sums = _sums(node, np.rint(codes).astype(np.uint8), np.rint(zero), node[1], node.optional(3, 0))
    return np.asarray(sums * scale * node[2] + node.optional(4, 0))


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """`count` rows of codes, of which the first in a byte is the lowest."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(packed.reshape(count, -1, 1) >> shifts & (1 << bits) - 1).reshape(count, -1)


def _matmul_n_bits(node: Node) -> Array:
    bits, made, block = node.attribute("bits", 4), node.attribute("N"), node.attribute("block_size")
    scales, zeros = node[2].reshape(made, -1, 1), node.optional(3, 1 << bits - 1)
    if isinstance(zeros, np.ndarray):
        zeros = _unpacked(zeros, bits, made) if zeros.dtype == np.uint8 else zeros.reshape(made, -1)
        zeros = zeros[:, : scales.shape[1], None]
    weights = dequantized(_unpacked(node[1], bits, made).reshape(made, -1, block), scales, zeros)
    product = products.matmul(node[0], weights.reshape(made, -1)[:, : node.attribute("K")].T)
    return np.asarray(product + node.optional(5, 0))


def _convolved(node: Node, x: Array, x_zero: Array | int, filters: Array, filter_zero: Array | int) -> Array:
    size, groups = filters.shape[2:], node.attribute("group", 1)
    window = windows.window_of(size, **window_arguments(node.reading(), size, x.shape[2:]))
    zeros = int(np.reshape(x_zero, ())), filter_zero
    return windows.convolution(x, filters, window, groups, zeros, node.saturates and filters.dtype == np.int8)


def _conv_integer(node: Node) -> Array:
    return _convolved(node, node[0], node.optional(2, 0), node[1], node.optional(3, 0)).astype(np.int64)


def _linear_conv(node: Node) -> Array:
    is_last = node.attribute("channels_last")
    x = windows.channels_first(node[0]) if is_last else node[0]
    sums = windows.channels_last(_convolved(node, x, node[2], node[3], node[5])) + node.optional(8, 0)
    codes = _codes(node, sums * node[1] * node[4], 6)
    return codes if is_last else windows.channels_first(codes)


def _unary(function: Callable[[Node, Array], Array]) -> Kernel:
    return lambda node: _codes(node, function(node, _real(node, 0)), 3)


def _leaky_relu(node: Node, x: Array) -> Array:
    return np.where(x > 0, x, x * node.attribute("alpha", 0.01))


def _pooled(node: Node, x: Array) -> Array:
    function, arguments = read_pooling(node.reading())
    return np.asarray(apply(function, {**arguments, "input": x}, [node.output_shape])[0])


def _concatenated(node: Node) -> Array:
    parts = [_real(node, slot) for slot in range(2, len(node.values), 3)]
    return _codes(node, np.concatenate(parts, node.attribute("axis")), 0)


_WINDOW = "auto_pad pads strides dilations kernel_shape"
_SCALES = "axis block_size output_dtype"
# Those that multiply 8-bit integers in pairs.
PRODUCTS = {
    "MatMulInteger": Definition(_matmul_integer, range(4)),
    "QLinearMatMul": Definition(_linear_matmul, range(8)),
    "QGemm": Definition(_gemm, range(9), "transA transB alpha"),
    "MatMulIntegerToFloat": Definition(_matmul_to_float, range(7)),
    "DynamicQuantizeMatMul": Definition(_dynamic_matmul, range(5)),
    "ConvInteger": Definition(_conv_integer, range(4), f"{_WINDOW} group"),
    "QLinearConv": Definition(_linear_conv, range(9), f"{_WINDOW} group channels_last"),
}
DEFINITIONS = {
    **PRODUCTS,
    "QuantizeLinear": Definition(_quantize, range(3), f"{_SCALES} saturate precision=0"),
    "DequantizeLinear": Definition(_dequantize, range(3), _SCALES),
    "DynamicQuantizeLinear": Definition(lambda node: _dynamic_codes(node[0]), [0]),
    "MatMulNBits": Definition(
        _matmul_n_bits, [0, 1, 2, 3, 5], "K N bits block_size accuracy_level weight_prepacked=0"
    ),
    "QLinearAdd": Definition(lambda node: _codes(node, _real(node, 0) + _real(node, 3), 6), range(8)),
    "QLinearMul": Definition(lambda node: _codes(node, _real(node, 0) * _real(node, 3), 6), range(8)),
    "QLinearConcat": Definition(_concatenated, range(sys.maxsize), "axis"),
    "QLinearSigmoid": Definition(_unary(lambda _, x: sigmoid(x)), range(5)),
    "QLinearLeakyRelu": Definition(_unary(_leaky_relu), range(5), "alpha"),
    "QLinearAveragePool": Definition(
        _unary(_pooled), range(5), f"{_WINDOW} ceil_mode count_include_pad channels_last"
    ),
    "QLinearGlobalAveragePool": Definition(_unary(_pooled), range(5), "channels_last"),
}
