"""oneDNN's forward primitives, with their scales, zero points and post-ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dbgext.check.replay.case import Case, Computation, Values, unknown
from dbgext.check.replay.sample import dtype_of
from dbgext.operators.kernels import apply, products, rows, windows
from dbgext.operators.kernels.pointwise import clipped_to
from dbgext.operators.readers import onednn as reader
from dbgext.operators.reading import Meaning, by_name
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_PRODUCTS = ("convolution", "deconvolution", "inner_product", "matmul")
_MATH_MODES = {"bf16": "bfloat16", "any": "bfloat16", "f16": "float16", "tf32": "float16"}


def _applied(meaning: Meaning, shape: tuple[int, ...], **operands: Any) -> Array:
    return np.asarray(apply(meaning[0], {**meaning[1], **operands}, [shape])[0])


def _post_op(result: Array, post_op: Mapping[str, Any], other: Array | None) -> Array:
    if post_op["kind"] == "binary":
        return _applied(reader.binary(post_op), result.shape, input=result, other=other)
    return np.asarray(_applied(reader.eltwise(post_op), result.shape, input=result) * post_op["scale"])


class _Primitive:
    def __init__(self, case: Case, values: Values, saturates: bool, weight_factor: float) -> None:
        self._case, self._arguments, self._values = case, case.arguments, values
        self._shape = case.outputs[0].shape or ()
        self._saturates = saturates and values["weights"].dtype == np.int8
        self._weight_factor = weight_factor
        self._reading = reader.reading_of(case.operator, case.outputs)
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

    def _product(self) -> Array:
        x, weights, op = self._values["src"], self._values["weights"], self._case.op
        zeros = int(self._along("zero_points.src", 0)), int(self._along("zero_points.weights", 0))
        if op in ("matmul", "inner_product"):
            if op == "inner_product":
                x, weights = x.reshape(len(x), -1), weights.reshape(len(weights), -1).T
            return products.offset_matmul(x, zeros[0], weights, zeros[1], self._saturates)
        grouped = weights if weights.ndim > x.ndim else weights[None]
        window, groups = (
            windows.window_of(grouped.shape[3:], **reader.window_arguments(self._reading)),
            len(grouped),
        )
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

    def by_function(self) -> Array:
        """The vocabulary knows the primitive, though perhaps not with these attributes."""
        meaning, scale = reader.PRIMITIVES[self._case.op](self._reading), self._along("scales.src", 1)
        roles = {name: role for name, role in self._reading.roles.items() if role not in ("-", "shape")}
        given = {role: self._values[name].astype(np.float64) for name, role in roles.items()}
        if "use_scaleshift" in self._arguments.get("flags", ()):
            given["weight"], given["bias"] = given["weight"]
        if self._case.op != "binary":
            return np.asarray(_applied(meaning, self._shape, **given) * scale)
        other = given["other"] * self._along("scales.src_1", 1)
        return _applied(meaning, self._shape, input=self._source * scale, other=other)

    def lrn(self) -> Array:
        size, *parameters = (self._arguments[name] for name in ("local_size", "alpha", "beta", "k"))
        if self._arguments["alg_kind"] != "lrn_across_channels" or size % 2 == 0:
            raise unknown("replay knows only an odd window across channels")
        return rows.local_response_norm(self._source, size, *parameters)

    def finished(self, result: Array) -> Array:
        result = result * self._along("output_scales", 1)
        for number, post_op in enumerate(self._arguments.get("post_ops", ())):
            if "data_type" in post_op:
                raise unknown("replay does not know a sum that takes its destination as another type")
            if post_op["kind"] == "sum":
                result = result + post_op["scale"] * (
                    self._values["dst"].astype(float) - post_op["zero_point"]
                )
            elif post_op["kind"] in ("eltwise", "binary"):
                result = _post_op(result, post_op, self._values.get(f"post_op_{number}.src_1"))
            else:
                raise unknown(f"replay does not know the post-op {post_op['kind']}")
        result = result / self._along("scales.dst", 1) + self._along("zero_points.dst", 0)
        return clipped_to(result, self._case.outputs[0].dtype or "")


_KERNELS: dict[str, Callable[[_Primitive], Array]] = {
    **dict.fromkeys(reader.PRIMITIVES, _Primitive.by_function),
    **dict.fromkeys(_PRODUCTS, _Primitive.product),
    "reorder": _Primitive.reorder,
    "lrn": _Primitive.lrn,
}
# The inputs and arguments that each kernel takes. `finished` takes the first for all of them.
_FINISHING = "src dst post_ops output_scales scales.dst zero_points.dst prop_kind alg_kind fpmath_mode"
_WINDOW = "strides dilations padding_l padding_r"
_PARTS = by_name(
    {
        " ".join(_PRODUCTS): f"""weights bias scales.src scales.weights zero_points.src zero_points.weights
            {_WINDOW}""",
        "reorder": "scales.src zero_points.src",
        "lrn": "local_size alpha beta k",
        "eltwise": "alpha beta scales.src",
        "binary": "src_1 scales.src scales.src_1",
        "prelu": "weights",
        "pooling": f"kernel {_WINDOW}",
        "softmax": "axis scales.src",
        "batch_normalization": "src_1 scale shift weights mean variance epsilon flags",
        "layer_normalization group_normalization": """scale shift weights mean variance epsilon flags groups
            scales.src""",
    }
)


def _known_parts(case: Case) -> list[str]:
    names = f"{_FINISHING} {_PARTS[case.op]}".split()
    operands = [f"post_op_{number}.src_1" for number in range(len(case.arguments.get("post_ops", ())))]
    return [*names, *(f"{name}.mask" for name in names), *operands]


def computation(case: Case) -> Computation:
    if case.op not in _KERNELS or "src" not in case.inputs:
        raise unknown()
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
        knows=_known_parts(case),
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
