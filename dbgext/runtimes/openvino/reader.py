"""OpenVINO's nodes. One has a function if that covers all the operations that were fused into it."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.operators.functions import Described, Shaped
from dbgext.operators.reading import Meaning, Reading, fused, is_float, require
from dbgext.runs.operators import Input
from dbgext.runtimes.openvino.steps import Step, steps_of

_CASTS = ("ConvertSaturation", "ConvertTruncation")  # at the ends of a Subgraph, which computes in float32
# For each function, the arithmetic behind it that it can take as further inputs, in order.
_TAILS = {
    "matmul": (("add", "bias"), ("add", "residual")),
    "convolution": (("add", "residual"),),
    "layer_norm": (("mul", "weight"), ("add", "bias")),
}
_ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "mish", "hard_swish", "clamp")


def is_a_node(operator: Described) -> bool:
    return bool(operator.inputs) and all(
        (each.parameter or "").startswith("port") for each in operator.inputs
    )


def _without_casts(steps: list[Step], operator: Described) -> list[Step]:
    """Return the one operation of a Subgraph that only converts floats besides."""
    casts = {f"#{n}": each.sources[0] for n, each in enumerate(steps) if each.op in _CASTS}
    (step,) = (each for each in steps if each.op not in _CASTS)
    require(len(operator.arguments["results"]) == 1)
    step.sources = [casts.get(str(each), each) for each in step.sources]
    return [step]


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    if not is_a_node(operator):
        return None
    op = Reading(operator, outputs, [str(each.slot) for each in operator.inputs])
    op.ignore(" ".join(operator.arguments))  # each step accounts for its own
    steps = steps_of(operator.op, operator.arguments, [each.slot for each in operator.inputs])
    if operator.op == "Subgraph":
        require(all(is_float(each.dtype) for each in (*operator.inputs, *outputs)))
        steps = _without_casts(steps, operator)
    main, *others = steps
    sources = list(map(str, main.sources))
    require(len(set(sources)) == len(sources))
    op.roles = dict(zip(sources, main.read([op.inputs[each] for each in sources], outputs)))
    function, arguments = main.function or "", main.normalized
    tail = list(_TAILS.get(function, ()))
    for step in others:
        require("activation" not in arguments and is_float(outputs[0].dtype))
        between = Input(-1, shape=outputs[0].shape, dtype=outputs[0].dtype)
        inputs = [op.inputs.get(str(each), between) for each in step.sources]
        roles = step.read(inputs, outputs)
        given = [str(each) for each in step.sources if isinstance(each, int)]
        if step.function in _ACTIVATIONS and not given:
            require(function in ("matmul", "convolution"))
            arguments = {**arguments, **fused((step.function, step.normalized))}
            continue
        (name,) = given
        require("constant" not in roles and not step.normalized)
        while tail[0][0] != step.function or op.has(tail[0][1]):
            del tail[0]
        if tail[0][1] == "bias" and function == "matmul" and not op.inputs[name].is_weight:
            del tail[0]
        op.roles[name] = tail.pop(0)[1]
    return op, (function, arguments)
