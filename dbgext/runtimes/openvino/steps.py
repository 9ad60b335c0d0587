"""Step: one of the operations that a recorded node fuses, in the words of the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dbgext.operators.functions import Operand, Shaped
from dbgext.operators.reading import (
    Meaning,
    Reader,
    Reading,
    by_name,
    clamp,
    for_each_axis,
    ignoring,
    is_float,
    last_axes,
    leaky_relu,
    padded,
    plain,
    pooling,
    renamed,
    require,
    same_padding,
    scaled,
    transposition,
    when_set,
    window,
)

_SAME_NAMES = "Abs Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Sign Floor Tanh Sigmoid Relu Mish"
_BINARY = {
    "Add": "add", "Subtract": "sub", "Multiply": "mul", "Divide": "div", "Power": "pow", "Maximum": "maximum",
    "Minimum": "minimum", "Equal": "equal", "NotEqual": "not_equal", "Less": "less",
    "LessEqual": "less_equal", "Greater": "greater", "GreaterEqual": "greater_equal",
    "LogicalAnd": "logical_and", "LogicalOr": "logical_or", "LogicalXor": "logical_xor",
    "FloorMod": "remainder",
}  # fmt: skip


@dataclass
class Step:
    op: str
    arguments: dict[str, Any]
    sources: list[int | str]  # see descriptions.py
    inputs: Sequence[Operand] = ()
    function: str | None = None
    normalized: dict[str, Any] = field(default_factory=dict)
    kind: str = ""

    def read(self, inputs: Sequence[Operand], outputs: Sequence[Shaped]) -> list[str]:
        """Fill in its function, and return its inputs' roles. Raises as a Reading's methods do."""
        self.inputs = inputs
        roles, reader = READERS[self.op]
        op = Reading(self, outputs, map(str, range(len(inputs))))
        op.roles = dict(zip(op.inputs, ["part"] * len(inputs) if roles == "part" else roles.split()))
        op.ignore("constants")
        op.expect(auto_broadcast="numpy")
        self.function, self.normalized = op.finish(reader(op))
        return [op.roles[name] for name in op.inputs]


def steps_of(op: str, arguments: dict[str, Any], slots: Sequence[int]) -> list[Step]:
    """Return a node's operations in order. `slots` are those of its inputs."""
    own = dict(arguments)
    numbers, listed = own.pop("constants", {}), list(own.pop("post_ops", ()))
    if op == "Subgraph":
        listed = own.pop("body")
        require(own.keys() == {"results"})
    else:
        taken = {source for each in listed for source in each["inputs"]}
        sources = [slot for slot in slots if slot not in taken]
        listed.insert(0, {**own, "op": op, "inputs": sources})
        if op == "MulAdd":
            listed[0].update(op="Multiply", inputs=sources[:2])
            listed.insert(1, {"op": "Add", "inputs": ["#0", *sources[2:]]})
    steps = []
    for each in map(dict, listed):
        name, inputs = each.pop("op"), each.pop("inputs")
        constants = {
            str(n): numbers[str(source)] for n, source in enumerate(inputs) if str(source) in numbers
        }
        steps.append(Step(name, {**each, "constants": constants}, inputs))
    return steps


def _numbers(op: Reading, position: int) -> list[int]:
    numbers: list[int] = op.arguments["constants"][str(position)]
    return numbers


def _scalar(op: Reading, position: int) -> float | None:
    given = op.inputs[str(position)]
    is_known = given.is_weight and given.shape is not None and math.prod(given.shape) == 1
    return given.min if is_known and is_float(given.dtype) else None


def _binary(op: Reading) -> Meaning:
    rounds_down, right = op.take("m_pythondiv", True), _scalar(op, 1)
    if op.op in ("Divide", "Power") and not is_float(op.inputs["0"].dtype):
        require(op.op == "Divide")
        return "div", {"rounding": "floor" if rounds_down else "trunc"}
    return op.binary(_BINARY[op.op], _scalar(op, 0) if right is None else None, right)


def _power(op: Reading) -> Meaning:
    """`(x * scale + shift) ** power`"""
    power, scale, shift = op.take("power"), op.take("scale"), op.take("shift")
    op.ignore("out-type")
    require(is_float(op.inputs["0"].dtype) and (power == 1 or (scale, shift) == (1, 0)))
    return scaled(scale, shift) if power == 1 else ("pow", {"constant": power})


def _leaky_relu(op: Reading) -> Meaning:
    op.ignore("out-type")
    return leaky_relu(op.take("negative_slope"))


def _prelu(op: Reading) -> Meaning:
    is_by_channel = op.shape("weight") == op.shape()[1:2] != ()
    return "leaky_relu", when_set(axis=is_by_channel and op.axis(1))


def _swish(op: Reading) -> Meaning:
    slope = _scalar(op, 1) if len(op.inputs) > 1 else 1
    require(slope is not None)
    return "silu", {"slope": slope}


def _fully_connected(op: Reading) -> Meaning:
    op.ignore("out-type output_type out-rank")
    require(math.prod(op.shape("weight")[:-2]) == 1)
    require(all(is_float(each.dtype) for each in op.inputs.values()))
    return "matmul", {"transposed": ["weight"]}


def _matmul(op: Reading) -> Meaning:
    require(all(is_float(each.dtype) for each in op.inputs.values()))
    roles = [role for role, name in (("input", "transpose_a"), ("weight", "transpose_b")) if op.take(name)]
    return "matmul", when_set(transposed=roles)


def _window(op: Reading, size: Sequence[int]) -> dict[str, Any]:
    stride, dilation, mode = op.take("strides"), op.take("dilations", None) or 1, op.take("auto_pad")
    ends = [op.take("pads_begin"), op.take("pads_end")]
    if mode == "valid":
        ends = [0, 0]
    elif mode != "explicit":
        ends = same_padding(op.shape()[2:], size, stride, dilation)[
            :: {"same_upper": 1, "same_lower": -1}[mode]
        ]
    return window(len(size), stride, dilation, *ends)


def _convolution(op: Reading) -> Meaning:
    require(all(is_float(each.dtype) for each in op.inputs.values()))
    shape, rank = op.shape("weight"), len(op.shape())
    grouped = when_set(weight_shape=len(shape) > rank and [-1, *shape[2:]])
    arguments = {**_window(op, shape[2 - rank :]), "groups": shape[0] if grouped else 1, **grouped}
    if not op.op.endswith("BackpropData"):
        return "convolution", arguments
    op.ignore("output_padding")
    op.allow("auto_pad", "explicit", "valid")
    return "transposed_convolution", arguments


def _pooling(op: Reading) -> Meaning:
    op.ignore("index_element_type axis")  # of the indices, which are a by-product
    size, is_max = op.take("kernel"), op.op == "MaxPool"
    counts, rounds_up = not (is_max or op.take("exclude-pad")), op.take("rounding_type") != "floor"
    require(not (counts and rounds_up))
    return pooling("max" if is_max else "mean", size, counts, rounds_up, _window(op, size))


def _adaptive_pooling(op: Reading) -> Meaning:
    op.ignore("index_element_type")
    return "pooling", {"mode": "max" if "Max" in op.op else "mean", "axes": last_axes(len(op.shape()) - 2)}


def _resize(op: Reading) -> Meaning:
    before, after = op.shape(), op.outputs[0].shape or ()
    require(before[:2] == after[:2] and not any(op.take("pads_begin") + op.take("pads_end")))
    op.expect(antialias=False)
    mode = op.allow("mode", "nearest", "linear", "linear_onnx", "cubic").removesuffix("_onnx")
    places, rounding, a = map(op.take, ("coordinate_transformation_mode", "nearest_mode", "cube_coeff"))
    scales = None
    if op.take("shape_calculation_mode") == "scales":  # of which a run has only the statistics
        given, listed = op.inputs["2"], _numbers(op, 3) if "3" in op.inputs else range(len(before))
        if given.min is not None and given.min == given.max:
            scales = [given.min if axis in op.axes(listed) else 1 for axis in last_axes(len(before) - 2)]
        else:
            ratios = [after[axis] / before[axis] for axis in listed]
            require(math.isclose(given.mean or 0, sum(ratios) / len(ratios), rel_tol=1e-9))
    return op.resized_as_in_onnx(mode, places, rounding, a, scales)


def _mvn(op: Reading) -> Meaning:
    op.expect(normalize_variance=True, eps_mode="inside_sqrt")
    axes = op.axes(_numbers(op, 1))
    require(axes == last_axes(len(axes)))
    return "layer_norm", {"eps": op.take("eps"), "axes": axes}


def _rms(op: Reading) -> Meaning:
    op.ignore("output_type")
    op.expect(elementwise_affine=op.has("weight"), axis=-1)
    return "rms_norm", {"eps": op.take("epsilon")}


def _attention(op: Reading) -> Meaning:
    scale = _scalar(op, 4) if len(op.inputs) > 4 else op.shape("query")[-1] ** -0.5
    is_causal = op.take("causal")
    require(scale is not None)
    if op.has("mask") and (is_causal or _scalar(op, 3) == 0):
        op.assign(constant="3")
    return "attention", {"scale": scale, "causal": is_causal}


def _reduction(op: Reading) -> Meaning:
    op.ignore("keep_dims")
    require(is_float(op.inputs["0"].dtype) or op.op not in ("ReduceMean", "ReduceL2"))
    return op.op.removeprefix("Reduce").lower(), {"axes": op.axes(_numbers(op, 1))}


def _norm(op: Reading) -> Meaning:
    return "norm", {**_reduction(op)[1], "order": int(op.op[-1])}


def _cumsum(op: Reading) -> Meaning:
    op.expect(exclusive=False, reverse=False)
    (axis,) = _numbers(op, 1)
    return "cumsum", {"axis": op.axis(axis)}


def _topk(op: Reading) -> Meaning:
    op.ignore("index_element_type stable")
    axis = op.axis(op.take("axis"))
    count = (op.outputs[0].shape or ())[axis]
    require(op.take("sort") == "value" or count == 1)
    return "topk", {"axis": axis, "k": count, "descending": op.take("mode") == "max"}


def _slice(op: Reading) -> Meaning:
    starts, stops, steps = (_numbers(op, position) for position in (1, 2, 3))
    axes = _numbers(op, 4) if "4" in op.inputs else range(len(starts))
    return op.sliced(dict(zip(axes, map(slice, starts, stops, steps))))


def _strided_slice(op: Reading) -> Meaning:
    require(not any(op.take("new_axis_mask") + op.take("ellipsis_mask")))
    no_start, no_stop, dropped = (
        {axis for axis, is_set in enumerate(op.take(f"{name}_mask")) if is_set}
        for name in ("begin", "end", "shrink_axis")
    )
    starts, stops = _numbers(op, 1), _numbers(op, 2)
    steps, ranges = _numbers(op, 3) if "3" in op.inputs else [1] * len(starts), {}
    for axis, (start, stop, step) in enumerate(zip(starts, stops, steps)):
        ranges[axis] = slice(None if axis in no_start else start, None if axis in no_stop else stop, step)
        if axis in dropped:
            require(axis not in no_start)
            ranges[axis] = slice(start, start + 1 or None)
    return op.sliced(ranges)


def _pad(op: Reading) -> Meaning:
    mode, value = op.allow("pad_mode", "constant", "edge", "reflect"), op.inputs.get("3")
    require(value is None or (value.is_weight and value.min is not None))
    return padded(zip(_numbers(op, 1), _numbers(op, 2)), mode, value and value.min)


def _roll(op: Reading) -> Meaning:
    axes = list(map(op.axis, _numbers(op, 2)))
    return "roll", {"axes": axes, "shifts": for_each_axis(_numbers(op, 1), len(axes))}


def _gather_elements(op: Reading) -> Meaning:
    return "gather_elements", {"axis": op.axis(op.take("axis"), "table")}


def _index(op: Reading) -> Meaning:
    op.expect(batch_dims=0)
    return "index", {}


def _gather(op: Reading) -> Meaning:
    op.expect(batch_dims=0)
    (axis,) = _numbers(op, 2)
    return "gather", {"axis": op.axis(axis, "table")}


def _cast(op: Reading) -> Meaning:
    """The plugin may have chosen another type than the model's, and saturates an integer."""
    before, after = op.inputs["0"].dtype, op.outputs[0].dtype
    require(is_float(op.take("destination_type", after)) == is_float(after))
    require(is_float(after) or before == after or "bool" in (before, after))
    return op.cast()


def _reshape(op: Reading) -> Meaning:
    op.ignore("special_zero allow_axis_skip")
    return "reshape", {}


def _broadcast(op: Reading) -> Meaning:
    op.allow("mode", "numpy", "bidirectional")
    return "expand", {}


def _split(op: Reading) -> Meaning:
    op.ignore("num_splits")
    (axis,) = _numbers(op, 1)
    require(sum((each.shape or ())[axis] for each in op.outputs) == op.shape()[axis])
    return "split", {"axis": op.axis(axis)}


# The roles of each operation's inputs, in order.
READERS: dict[str, tuple[str, Reader]] = by_name(
    {
        **{name: ("input", plain(name.lower())) for name in _SAME_NAMES.split()},
        " ".join(_BINARY): ("input other", _binary),
        "Negative": ("input", plain("neg")),
        "IsNaN": ("input", plain("is_nan")),
        "LogicalNot": ("input", plain("logical_not")),
        "Ceiling": ("input", plain("ceil")),
        "SoftPlus": ("input", plain("softplus")),
        "HSwish": ("input", plain("hard_swish")),
        "HSigmoid": ("input", plain("hard_sigmoid")),
        "Elu": ("input", renamed("elu", alpha="alpha")),
        "Clamp": ("input", lambda op: clamp(op.take("min"), op.take("max"))),
        "Gelu": (
            "input",
            lambda op: (
                "gelu",
                {"approximate": {"erf": "none", "tanh": "tanh"}[op.take("approximation_mode", "erf")]},
            ),
        ),
        "Swish": ("input constant", _swish),
        "SwishCPU": ("input", renamed("silu", slope="alpha")),
        "LeakyRelu": ("input", _leaky_relu),
        "PRelu": ("input weight", _prelu),
        "PowerStatic": ("input", _power),
        "Select": ("condition input other", plain("where")),
        "FullyConnected": ("input weight bias", _fully_connected),
        "MatMul": ("input weight bias", _matmul),
        "Convolution GroupConvolution": ("input weight bias", _convolution),
        "ConvolutionBackpropData GroupConvolutionBackpropData": ("input weight bias", _convolution),
        "MaxPool AvgPool": ("input", _pooling),
        "AdaptiveAvgPool AdaptiveMaxPool": ("input shape", _adaptive_pooling),
        "Interpolate": ("input shape constant constant", _resize),
        "MVN": ("input constant", _mvn),
        "RMS": ("input weight", _rms),
        "Softmax": ("input", lambda op: ("softmax", {"axis": op.axis(op.take("axis"))})),
        "LogSoftmax": ("input", lambda op: ("log_softmax", {"axis": op.axis(op.take("axis"))})),
        "ScaledDotProductAttention": ("query key value mask constant", _attention),
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd": ("input constant", _reduction),
        "ReduceL1 ReduceL2": ("input constant", _norm),
        "CumSum": ("input constant", _cumsum),
        "TopK": ("input shape", _topk),
        "Gather": ("table indices constant", _gather),
        "GatherElements": ("table indices", _gather_elements),
        "GatherND": ("table indices", _index),
        "ScatterNDUpdate": ("table indices input", plain("index_put")),
        "Slice": ("input constant constant constant constant", _slice),
        "StridedSlice": ("input constant constant constant", _strided_slice),
        "Pad": ("input constant constant constant", _pad),
        "Roll": ("input constant constant", _roll),
        "Tile": ("input shape", plain("tile")),
        "Range": ("start shape step", ignoring("output_type", plain("arange"))),
        "Broadcast": ("input shape constant", _broadcast),
        "Transpose": ("input constant", lambda op: transposition(_numbers(op, 1))),
        "Concat": ("part", lambda op: ("concatenate", {"axis": op.output_axis(op.take("axis"))})),
        "Split VariadicSplit": ("input constant shape", _split),
        "Reshape Squeeze Unsqueeze": ("input shape", _reshape),
        "Convert Reorder ReadValue ConvertSaturation ConvertTruncation": ("input", _cast),
    }
)
