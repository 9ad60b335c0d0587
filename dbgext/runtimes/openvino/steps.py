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
    is_float,
    last_axes,
    leaky_relu,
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
}  # fmt: skip


@dataclass
class Between:
    """A result of one step that another reads. It is never in memory."""

    shape: tuple[int, ...] | None
    dtype: str | None
    slot: int = -1
    parameter: str | None = None
    role: str | None = None
    is_weight: bool | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None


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
    op.ignore("m_pythondiv")  # it concerns integers
    require(op.op not in ("Divide", "Power") or is_float(op.inputs["0"].dtype))
    right = _scalar(op, 1)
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
    return "convolution", {**_window(op, shape[2 - rank :]), "groups": shape[0] if grouped else 1, **grouped}


def _pooling(op: Reading) -> Meaning:
    op.ignore("index_element_type axis")  # of the indices, which are a by-product
    size, is_max = op.take("kernel"), op.op == "MaxPool"
    counts, rounds_up = not (is_max or op.take("exclude-pad")), op.take("rounding_type") != "floor"
    require(not (counts and rounds_up))
    return pooling("max" if is_max else "mean", size, counts, rounds_up, _window(op, size))


def _mvn(op: Reading) -> Meaning:
    op.expect(normalize_variance=True, eps_mode="inside_sqrt")
    axes = op.axes(_numbers(op, 1))
    require(axes == last_axes(len(axes)))
    return "layer_norm", {"eps": op.take("eps"), "axes": axes}


def _rms(op: Reading) -> Meaning:
    op.ignore("output_type")
    op.expect(elementwise_affine=op.has("weight"))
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
    require(is_float(op.inputs["0"].dtype))
    return op.op.removeprefix("Reduce").lower(), {"axes": op.axes(_numbers(op, 1))}


def _gather(op: Reading) -> Meaning:
    op.expect(batch_dims=0)
    (axis,) = _numbers(op, 2)
    return "gather", {"axis": op.axis(axis, "table")}


def _cast(op: Reading) -> Meaning:
    """The plugin may have chosen another type than the model's, and saturates an integer."""
    op.ignore("destination_type")
    require(is_float(op.outputs[0].dtype) or op.outputs[0].dtype == op.inputs["0"].dtype)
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
        "MaxPool AvgPool": ("input", _pooling),
        "MVN": ("input constant", _mvn),
        "RMS": ("input weight", _rms),
        "Softmax": ("input", lambda op: ("softmax", {"axis": op.axis(op.take("axis"))})),
        "LogSoftmax": ("input", lambda op: ("log_softmax", {"axis": op.axis(op.take("axis"))})),
        "ScaledDotProductAttention": ("query key value mask constant", _attention),
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd": ("input constant", _reduction),
        "Gather": ("table indices constant", _gather),
        "Broadcast": ("input shape constant", _broadcast),
        "Transpose": ("input constant", lambda op: transposition(_numbers(op, 1))),
        "Concat": ("part", lambda op: ("concatenate", {"axis": op.output_axis(op.take("axis"))})),
        "Split VariadicSplit": ("input constant shape", _split),
        "Reshape Squeeze Unsqueeze": ("input shape", _reshape),
        "Convert Reorder ReadValue ConvertSaturation ConvertTruncation": ("input", _cast),
    }
)
