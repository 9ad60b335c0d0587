"""oneDNN's forward primitives, with their scales, zero points and post-ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dbgext.operators.kernels import products, rows, windows
from dbgext.operators.kernels.pointwise import ACTIVATIONS, FUNCTIONS, clipped_to
from dbgext.replay.case import Case, Computation, Reason, Skipped, Values, unknown
from dbgext.replay.sample import dtype_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_PRODUCTS = ("convolution", "deconvolution", "inner_product", "matmul")
_MATH_MODES = {"bf16": "bfloat16", "any": "bfloat16", "f16": "float16", "tf32": "float16"}
# Each takes the values, alpha and beta. Version 2 has no alpha for soft_relu and hardswish.
_ELTWISE: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, alpha, _: ACTIVATIONS["leaky_relu"](x, alpha),
    "elu": lambda x, alpha, _: ACTIVATIONS["elu"](x, alpha),
    "swish": lambda x, alpha, _: ACTIVATIONS["silu"](x, alpha),
    "soft_relu": lambda x, alpha, _: ACTIVATIONS["softplus"](x, alpha or 1),
    "logsigmoid": lambda x, *_: ACTIVATIONS["softplus"](x, -1),
    "bounded_relu": lambda x, alpha, _: x.clip(0, alpha),
    "hardswish": lambda x, alpha, beta: ACTIVATIONS["hard_swish"](x, *((alpha, beta) if alpha else ())),
    "pow": lambda x, alpha, beta: alpha * x**beta,
    "hardsigmoid": ACTIVATIONS["hard_sigmoid"],
    "linear": ACTIVATIONS["linear"],
    "clip": np.clip,
    "clip_v2": np.clip,
}
_PLAIN_ELTWISE: dict[str, Callable[..., Array]] = {
    **{name: FUNCTIONS[name] for name in ("square", "abs", "sqrt", "exp", "log")},
    **{name: ACTIVATIONS[name] for name in ("tanh", "gelu_tanh", "mish")},
    "logistic": ACTIVATIONS["sigmoid"], "gelu_erf": ACTIVATIONS["gelu"], "round": np.rint,
}  # fmt: skip


def _eltwise(x: Array, arguments: Mapping[str, Any]) -> Array:
    name = arguments["alg_kind"].removeprefix("eltwise_").removesuffix("_use_dst_for_bwd")
    if name in _PLAIN_ELTWISE:
        return _PLAIN_ELTWISE[name](x)
    return _ELTWISE[name](x, float(arguments["alpha"]), float(arguments["beta"]))


def _binary(x: Array, y: Array, arguments: Mapping[str, Any]) -> Array:
    name = arguments["alg_kind"].removeprefix("binary_")
    if name not in FUNCTIONS:
        raise unknown(f"replay does not know binary_{name}")
    return FUNCTIONS[name](x, y)


class _Primitive:
    def __init__(self, case: Case, values: Values, saturates: bool, weight_factor: float) -> None:
        self._case, self._arguments, self._values = case, case.arguments, values
        self._shape = case.outputs[0].shape or ()
        self._saturates = saturates and values["weights"].dtype == np.int8
        self._weight_factor = weight_factor
        self._source = values["src"].astype(np.float64)

    def _along(self, name: str, default: float) -> Any:
        """Scales or zero points, which version 2 may have among the arguments, shaped for the output."""
        given = np.asarray(self._values.get(name, self._arguments.get(name, default)), np.float64)
        if given.size == 1:
            return given.item()
        shape, op = self._shape, self._case.op
        axes = [axis for axis, size in enumerate(shape) if size == given.size]
        if mask := self._arguments.get(f"{name}.mask"):
            return given.reshape([size if mask >> axis & 1 else 1 for axis, size in enumerate(shape)])
        if op in _PRODUCTS and name in ("scales.weights", "output_scales"):
            axes = [axis for axis in axes if axis == (len(shape) - 1 if op == "matmul" else 1)]
        elif op != "reorder":
            axes = []
        if len(axes) != 1:
            raise unknown(f"the run does not say along which axis {name} lies")
        return given.reshape(-1, *[1] * (len(shape) - 1 - axes[0]))

    def _window(self, size: tuple[int, ...]) -> windows.Window:
        arguments = self._arguments
        dilations = [each + 1 for each in arguments.get("dilations") or [0] * len(size)]
        return windows.Window(
            size, arguments["strides"], dilations, arguments["padding_l"], arguments["padding_r"]
        )

    def _product(self) -> Array:
        x, weights, op = self._values["src"], self._values["weights"], self._case.op
        zeros = int(self._along("zero_points.src", 0)), int(self._along("zero_points.weights", 0))
        if op in ("matmul", "inner_product"):
            if op == "inner_product":
                x, weights = x.reshape(len(x), -1), weights.reshape(len(weights), -1).T
            return products.offset_matmul(x, zeros[0], weights, zeros[1], self._saturates)
        grouped = weights if weights.ndim > x.ndim else weights[None]
        window, groups = self._window(grouped.shape[3:]), len(grouped)
        if op == "convolution":
            filters = grouped.reshape(-1, *grouped.shape[2:])
            return windows.convolution(x, filters, window, groups, zeros, self._saturates)
        filters = (
            grouped.swapaxes(1, 2).reshape(x.shape[1], grouped.shape[1], *window.size).astype(np.float64)
        )
        return windows.transposed_convolution(
            self._source - zeros[0], filters, window, groups, self._shape[2:]
        )

    def product(self) -> Array:
        scale = self._weight_factor * self._along("scales.src", 1) * self._along("scales.weights", 1)
        bias = self._values.get("bias")
        bias = bias if self._case.op == "matmul" else rows.per_channel(bias, len(self._shape))
        return rows.affine(self._product(), scale, bias)

    def reorder(self) -> Array:
        codes = self._source - self._along("zero_points.src", 0)
        return np.asarray(codes * self._along("scales.src", 1) * self._weight_factor)

    def eltwise(self) -> Array:
        return _eltwise(self._source, self._arguments)

    def prelu(self) -> Array:
        return ACTIVATIONS["leaky_relu"](self._source, self._values["weights"])

    def binary(self) -> Array:
        other = self._values["src_1"] * self._along("scales.src_1", 1)
        return _binary(self._source * self._along("scales.src", 1), other, self._arguments)

    def pooling(self) -> Array:
        window, algorithm = self._window(self._arguments["kernel"]), self._arguments["alg_kind"]
        return windows.pooling(
            self._source, window, self._shape[2:], "max" in algorithm, "include" in algorithm
        )

    def softmax(self) -> Array:
        function = rows.log_softmax if self._arguments["alg_kind"] == "softmax_log" else rows.softmax
        return np.asarray(function(self._source, self._arguments["axis"]) * self._along("scales.src", 1))

    def lrn(self) -> Array:
        size, *parameters = (self._arguments[name] for name in ("local_size", "alpha", "beta", "k"))
        if self._arguments["alg_kind"] != "lrn_across_channels" or size % 2 == 0:
            raise unknown("replay knows only an odd window across channels")
        return rows.local_response_norm(self._source, size, *parameters)

    def normalization(self) -> Array:
        values, arguments, x, op = self._values, self._arguments, self._source, self._case.op
        flags, eps = arguments["flags"], arguments["epsilon"]
        scale = values.get("scale") if "use_scale" in flags else None
        shift = values.get("shift") if "use_shift" in flags else None
        scale, shift = values["weights"] if "use_scaleshift" in flags else (scale, shift)
        if op == "batch_normalization":
            result = rows.batch_norm(x, values.get("mean"), values.get("variance"), eps, scale, shift)
            result = result + values["src_1"] if "fuse_norm_add_relu" in flags else result
            return np.maximum(result, 0) if any(each.endswith("relu") for each in flags) else result
        if "use_global_stats" in flags:
            raise unknown("replay does not know use_global_stats for this norm")
        if op == "group_normalization":
            result = rows.group_norm(x, arguments["groups"], eps, scale, shift)
        else:
            result = rows.layer_norm(x, -1, eps, scale, shift, "rms_norm" not in flags)
        return np.asarray(result * self._along("scales.src", 1))

    def finished(self, result: Array) -> Array:
        result = result * self._along("output_scales", 1)
        for number, post_op in enumerate(self._arguments.get("post_ops", ())):
            if post_op["kind"] == "sum":
                result = result + post_op["scale"] * (
                    self._values["dst"].astype(float) - post_op["zero_point"]
                )
            elif post_op["kind"] == "eltwise":
                result = _eltwise(result, post_op) * post_op["scale"]
            elif post_op["kind"] == "binary":
                result = _binary(result, self._values[f"post_op_{number}.src_1"], post_op)
            else:
                raise unknown(f"replay does not know the post-op {post_op['kind']}")
        result = result / self._along("scales.dst", 1) + self._along("zero_points.dst", 0)
        return clipped_to(result, self._case.outputs[0].dtype or "")


_KERNELS: dict[str, Callable[[_Primitive], Array]] = {
    **dict.fromkeys(_PRODUCTS, _Primitive.product),
    **{f"{each}_normalization": _Primitive.normalization for each in ("batch", "layer", "group")},
    **{
        name: getattr(_Primitive, name)
        for name in ("reorder", "eltwise", "prelu", "binary", "pooling", "softmax", "lrn")
    },
}


def computation(case: Case) -> Computation:
    if case.op not in _KERNELS or "src" not in case.inputs:
        raise unknown()
    if case.arguments.get("incomplete"):
        raise Skipped(Reason.NO_VALUES, "some of its arguments could not be read")
    if any(name.startswith(("diff_", "dropout", "rounding")) for name in case.inputs):
        raise unknown("replay knows only the forward primitives, without dropout")

    def compute(values: Values, saturates: bool = False, weight_factor: float = 1) -> list[Array]:
        primitive = _Primitive(case, values, saturates, weight_factor)
        return [primitive.finished(_KERNELS[case.op](primitive))]

    source, is_product = dtype_of(case.inputs["src"].record), case.op in _PRODUCTS
    is_integer_product = is_product and not source.eps
    found = Computation(
        compute,
        case.operator.kind,
        is_linear_in_each=is_product and not is_integer_product,
        rounds_to=_MATH_MODES.get(case.arguments.get("fpmath_mode", "")),
        saturating=functools.partial(compute, saturates=True) if is_integer_product else None,
    )
    # Without VNNI, weights for signed activations are halved by their reorder and doubled by their product.
    if case.op == "reorder" and case.outputs[0].dtype == "int8":
        halving = functools.partial(compute, weight_factor=0.5)
        return replace(found, alternative=replace(found, compute=halving, kind=Kind.QUANTIZE))
    if is_product and source.name == "int8":
        doubling = functools.partial(compute, weight_factor=2)
        return replace(found, alternative=replace(found, compute=doubling, saturating=None))
    return found
