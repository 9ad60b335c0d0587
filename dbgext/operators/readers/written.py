"""What `RunWriter.add` was told: a function, its inputs in the order of their roles, and its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.operators.functions import BINARY, FUNCTIONS, UNARY, Described, Shaped
from dbgext.operators.reading import Meaning, Reading, by_name, require

# How many inputs each needs, and the arguments that nobody may be assumed to agree on.
_NEEDS = by_name(
    {
        f"{UNARY} tanh sigmoid relu silu mish clamp copy reshape": (1, ""),
        f"{BINARY} matmul": (2, ""),
        "gelu": (1, "approximate"),
        "softmax log_softmax cumsum argmax": (1, "axis"),
        "sum mean max min": (1, "axes"),
        "layer_norm rms_norm": (1, "eps"),
        "attention": (3, "scale causal"),
    }
)


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    if operator.op not in _NEEDS or any(each.parameter for each in operator.inputs):
        return None
    (count, needed), function = _NEEDS[operator.op], FUNCTIONS[operator.op]
    op = Reading(operator, outputs, function.roles)
    op.roles = {role: role for role in op.inputs}
    arguments = {name: op.take(name, value) for name, value in function.defaults.items()}
    arguments.update({name: op.take(name) for name in needed.split()})
    if "other" in function.roles and "other" not in op.inputs:
        arguments["constant"], count = op.take("constant other") + 0, 1
    require(len(op.inputs) >= count and max([arguments.get("axis", -1), *arguments.get("axes", ())]) < 0)
    return op, (operator.op, arguments)
