"""Paddle's forward operators, under their current names and those of legacy programs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Union

import numpy as np

from dbgext.operators.kernels import products, rows, windows
from dbgext.operators.kernels.pointwise import ACTIVATIONS, FUNCTIONS
from dbgext.replay.case import Case, Computation, Reason, Skipped, Values, unknown
from dbgext.replay.sample import dtype_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_REQUIRED = object()
# Fusions that change the result, and that no kernel here applies.
_OTHER_FUSIONS = re.compile(
    r"fused_(reshape|transpose|unsqueeze2|squeeze2|reshape2)_\w+|padding_weights|fuse_relu_before_\w+"
)
_FUSED: dict[str, Callable[[Array, float, float], Array]] = {
    "leaky_relu": lambda x, alpha, _: ACTIVATIONS["leaky_relu"](x, alpha),
    "swish": lambda x, alpha, _: ACTIVATIONS["silu"](x, alpha or 1),
    "hard_sigmoid": ACTIVATIONS["hard_sigmoid"],
    "clip": np.clip,
}
_PLAIN: dict[str, Callable[..., Array]] = {
    **{
        name: ACTIVATIONS[name]
        for name in ("relu", "relu6", "silu", "sigmoid", "tanh", "mish", "hard_swish", "gelu_tanh")
    },
    **{
        name: FUNCTIONS[name]
        for name in ("abs", "exp", "expm1", "log", "sqrt", "square", "rsqrt", "sin", "cos", "erf")
    },
    "hardswish": ACTIVATIONS["hard_swish"], "swish": ACTIVATIONS["silu"], "gelu_erf": ACTIVATIONS["gelu"],
}  # fmt: skip
_BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "maximum": "max",
    "minimum": "min",
}


class _Operator:
    """Legacy programs capitalise the names of tensors, and the newer ones pass some attributes as tensors."""

    def __init__(self, case: Case, values: Values) -> None:
        self.name = plain_name(case.op)
        self.shapes = [each.shape or () for each in case.outputs]
        self.shape = self.shapes[0]
        self._tensors = {name.lower(): each for name, each in values.items()}
        self._arguments = {name.lower(): each for name, each in case.arguments.items()}

    def tensor(self, *names: str) -> Array | None:
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def __getitem__(self, names: str) -> Array:
        """The first tensor that it has of several names, which spaces separate."""
        if (found := self.tensor(*names.split())) is None:
            raise unknown()
        return found

    def listed(self, name: str) -> list[Array]:
        return [each for key, each in self._tensors.items() if key.partition("[")[0] == name]

    def attribute(self, names: str, default: Any = _REQUIRED) -> Any:
        for name in names.split():
            if name in self._tensors:
                return self._tensors[name].tolist()
            if name in self._arguments:
                value = self._arguments[name]
                return float(value) if value in ("inf", "-inf", "nan") else value
        if default is _REQUIRED:
            raise Skipped(Reason.NO_VALUES, f"its argument '{names.split()[0]}' was not recorded")
        return default

    def in_channels_first(self, x: Array, function: Callable[[Array, tuple[int, ...]], Array]) -> Array:
        """`function` is also given the output's spatial shape."""
        if not self.attribute("data_format data_layout", "NCHW").endswith("C"):
            return function(x, self.shape[2:])
        return windows.channels_last(function(windows.channels_first(x), self.shape[1:-1]))

    def window(self, size: Any, shape: tuple[int, ...]) -> windows.Window:
        rank, pads = len(size), self.attribute("paddings")
        algorithm, ones = self.attribute("padding_algorithm", "EXPLICIT"), [1] * len(size)
        pads = [0] * rank if algorithm == "VALID" else pads
        before, after = (pads, pads) if len(pads) == rank else (pads[::2], pads[1::2])
        dilations = ones if algorithm == "SAME" else self.attribute("dilations", ones)
        window = windows.Window(size, self.attribute("strides"), dilations, before, after)
        return window.same(shape) if algorithm == "SAME" else window

    def fused(self, result: Array) -> Array:
        """What oneDNN's passes have folded into it."""
        if (residual := self.tensor("residual_param", "residual_data", "residualdata")) is not None:
            result = result + residual
        name = "relu" if self.attribute("fuse_with_relu", False) else ""
        name = (
            self.attribute("fuse_activation", "") or self.attribute("activation_type activation", "") or name
        )
        if name in _FUSED:
            result = _FUSED[name](result, self.attribute("fuse_alpha", 0), self.attribute("fuse_beta", 0))
        elif name in _PLAIN:
            result = _PLAIN[name](result)
        elif name not in ("", "identity"):
            raise unknown(f"replay does not know the fused activation {name}")
        scale = self.attribute("fused_output_scale", 1)
        return result if scale == 1 else result * scale


def plain_name(op: str) -> str:
    return op.rpartition(".")[2].rstrip("_")


def _convolution(op: _Operator) -> Array:
    filters, groups = op["filter"], op.attribute("groups")

    def convolved(x: Array, shape: tuple[int, ...]) -> Array:
        window = op.window(filters.shape[2:], x.shape[2:])
        if "transpose" in op.name:
            result = windows.transposed_convolution(x, filters, window, groups, shape)
        else:
            result = windows.convolution(x, filters, window, groups)
        return rows.affine(result, None, rows.per_channel(op.tensor("bias"), x.ndim))

    return op.in_channels_first(op["input x"], convolved)


def _pooling(op: _Operator) -> Array:
    is_max = op.attribute("pooling_type", "max") == "max"

    def pooled(x: Array, shape: tuple[int, ...]) -> Array:
        if op.attribute("global_pooling") or op.attribute("adaptive"):
            return windows.adaptive_pooling(x, shape, is_max)
        window = op.window(op.attribute("kernel_size ksize"), x.shape[2:])
        return windows.pooling(x, window, shape, is_max, not op.attribute("exclusive", True))

    return op.in_channels_first(op["x"], pooled)


def _matmul(op: _Operator) -> Array:
    def factor(name: str) -> Array:
        is_transposed = op.attribute(f"transpose_{name} trans_{name}", False) and op[name].ndim > 1
        return op[name].swapaxes(-1, -2) if is_transposed else op[name]

    return np.asarray(products.matmul(factor("x"), factor("y")) * op.attribute("matmul_alpha alpha", 1))


def _linear(op: _Operator) -> Array:
    weights = op["weight w y"]
    weights = weights.T if op.attribute("transpose_weight", False) else weights
    product = products.matmul(op["input x"].reshape(-1, len(weights)), weights)
    return rows.affine(product, None, op.tensor("bias")).reshape(op.shape)


def _normalization(op: _Operator) -> Array:
    eps, scale, shift = op.attribute("epsilon"), op.tensor("scale"), op.tensor("bias")
    if op.name == "layer_norm":
        return rows.layer_norm(op["x"], op.attribute("begin_norm_axis"), eps, scale, shift)
    if op.name == "rms_norm":
        return rows.layer_norm(
            op["x"], -len(op.attribute("normalized_shape")), eps, scale, None, centred=False
        )

    def normalized(x: Array, _: object) -> Array:
        if op.name != "batch_norm":
            return rows.group_norm(x, op.attribute("groups", x.shape[1]), eps, scale, shift)
        is_fixed = op.attribute("is_test") and not op.attribute("trainable_statistics", False)
        if is_fixed or op.attribute("use_global_stats"):
            return rows.batch_norm(x, op["mean"], op["variance"], eps, scale, shift)
        return rows.batch_norm(x, None, None, eps, scale, shift)

    return op.in_channels_first(op["x"], normalized)


def _binary(name: str) -> Callable[[_Operator], Array]:
    def kernel(op: _Operator) -> Array:
        x, y, axis = op["x"], op["y"], op.attribute("axis", -1)
        if axis >= 0:  # where the shorter shape begins within the longer
            x, y = (each.reshape(*each.shape, *[1] * (len(op.shape) - axis - each.ndim))
                    if each.ndim < len(op.shape) else each for each in (x, y))  # fmt: skip
        return FUNCTIONS[name](x, y)

    return kernel


def _scale(op: _Operator) -> Array:
    scale, bias = np.reshape(op.attribute("scaletensor scale"), ()), op.attribute("bias")
    return np.asarray(
        op["x"] * scale + bias if op.attribute("bias_after_scale") else (op["x"] + bias) * scale
    )


def _reduction(function: Callable[..., Any]) -> Callable[[_Operator], Array]:
    def kernel(op: _Operator) -> Array:
        axes = () if op.attribute("reduce_all", False) else tuple(np.reshape(op.attribute("axis dim"), -1))
        return np.asarray(function(op["x"], axes or None))

    return kernel


def _prelu(op: _Operator) -> Array:
    slopes, is_first = op["alpha"], not op.attribute("data_format").endswith("C")
    is_by_channel = op.attribute("mode") == "channel"
    slopes = slopes.reshape(-1, *[1] * (op["x"].ndim - 2) * is_first) if is_by_channel else slopes
    return ACTIVATIONS["leaky_relu"](op["x"], slopes)


def _activation(function: Callable[..., Array], *attributes: str) -> Callable[[_Operator], Array]:
    return lambda op: function(op["x"], *map(op.attribute, attributes))


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return np.where(x * beta > threshold, x, ACTIVATIONS["softplus"](x, beta))


def _split(op: _Operator) -> list[Array]:
    axis = np.reshape(op.attribute("axistensor axis"), ()).item()
    ends = np.cumsum([shape[axis] for shape in op.shapes])
    return list(np.split(op["x"], ends[:-1], axis))


def _embedding(op: _Operator) -> Array:
    chosen = op["x ids"]
    return np.where((chosen == op.attribute("padding_idx"))[..., None], 0, op["weight w"][chosen])


def _dropout_in_inference(op: _Operator) -> Array:
    is_scaled = op.attribute("mode dropout_implementation") != "upscale_in_train"
    return np.asarray(op["x"] * (1 - np.reshape(op.attribute("p dropout_prob"), ()) * is_scaled))


_Kernel = Callable[[_Operator], Union[Array, list[Array]]]
_NAMED: dict[str, _Kernel] = {
    """conv2d conv3d depthwise_conv2d depthwise_conv2d_bias fused_conv2d fused_conv3d conv2d_transpose
    conv3d_transpose conv2d_transpose_bias depthwise_conv2d_transpose""": _convolution,
    "pool2d pool3d max_pool2d_with_index max_pool3d_with_index": _pooling,
    "matmul matmul_v2 legacy_matmul fused_matmul bmm": _matmul,
    "fc linear_v2 mul matmul_with_flatten": _linear,
    "batch_norm layer_norm rms_norm group_norm instance_norm": _normalization,
    "addmm": lambda op: op.attribute("beta") * op["input"] + op.attribute("alpha") * (op["x"] @ op["y"]),
    "softmax": _activation(rows.softmax, "axis"),
    "log_softmax": _activation(rows.log_softmax, "axis"),
    "gelu": lambda op: ACTIVATIONS["gelu_tanh" if op.attribute("approximate") else "gelu"](op["x"]),
    "leaky_relu": _activation(ACTIVATIONS["leaky_relu"], "negative_slope alpha"),
    "elu": _activation(ACTIVATIONS["elu"], "alpha"),
    "hardsigmoid hard_sigmoid": _activation(ACTIVATIONS["hard_sigmoid"], "slope", "offset"),
    "hardtanh clip": _activation(np.clip, "t_min min", "t_max max"),
    "softplus": _activation(_softplus, "beta", "threshold"),
    "pow": _activation(np.power, "y factor"),
    "prelu": _prelu,
    "contiguous assign": _activation(ACTIVATIONS["identity"]),
    "reshape reshape2 flatten flatten_contiguous_range": lambda op: op["x"].reshape(op.shape),
    "concat": lambda op: np.concatenate(op.listed("x"), np.reshape(op.attribute("axistensor axis"), ())),
    "stack": lambda op: np.stack(op.listed("x"), op.attribute("axis")),
    "split split_with_num": _split,
    "embedding lookup_table_v2": _embedding,
    "dropout": _dropout_in_inference,
    "scale": _scale,
    "mean reduce_mean": _reduction(np.mean),
    "sum reduce_sum": _reduction(np.sum),
    "max reduce_max": _reduction(np.max),
    "transpose transpose2": _activation(np.transpose, "perm axis"),
    **{name: _activation(function) for name, function in _PLAIN.items()},
    **{
        f"{name} elementwise_{short} fused_elementwise_{short}": _binary(short)
        for name, short in _BINARY.items()
    },
}
_KERNELS = {name: kernel for names, kernel in _NAMED.items() for name in names.split()}


def computation(case: Case) -> Computation:
    kernel, kind = _KERNELS.get(plain_name(case.op)), case.operator.kind
    operands = ("weight", "w") if kernel is _embedding else ("x", "y", "input")
    tensors = [each.record for name, each in case.inputs.items() if name.lower() in operands]
    if kernel is None or not tensors or any(dtype_of(each).kind != "float" for each in tensors):
        raise unknown()
    if any(value and _OTHER_FUSIONS.fullmatch(name) for name, value in case.arguments.items()):
        raise unknown("replay does not know what is fused into it")
    if any(
        dtype_of(each).size == 1
        for each in (case.outputs[0], *(given.record for given in case.inputs.values()))
    ):
        raise unknown("replay does not know Paddle's quantised operators")

    def compute(values: Values) -> list[Array]:
        operator = _Operator(case, values)
        result = kernel(operator)
        return result if isinstance(result, list) else [operator.fused(result)]

    return Computation(compute, kind, is_linear_in_each=kind in (Kind.MATMUL, Kind.CONVOLUTION))
