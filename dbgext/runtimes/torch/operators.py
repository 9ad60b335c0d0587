"""What each of PyTorch's operators does, beyond what its schema says."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Container, Mapping
from typing import Any

from dbgext.runs.aten_kinds import DROPOUTS, listed_kind, plain_name
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.schemas import OperatorSchema

# The argument under which these update `running_mean` and `running_var`, which no schema says.
_UPDATES_STATISTICS_IF = {
    "batch_norm": "training", "native_batch_norm": "training", "_batch_norm_impl_index": "training",
    "cudnn_batch_norm": "training", "_native_batch_norm_legit": "training",
    "instance_norm": "use_input_stats",
}  # fmt: skip

_FUSED_ATTENTION = re.compile(
    r"_(scaled_dot_product_)?(flash|efficient|cudnn)_attention(_forward|_backward)?"
    r"|_scaled_dot_product_fused_attention_overrideable(_backward)?"
)
# What CUDA's forward kernels leave for their backward ones. Some of it is padding, or is never written.
_SCRATCH_PARAMETERS = (
    "logsumexp", "philox_seed", "philox_offset", "rng_state", "unused", "reserve", "reserveSpace",
    "dropout_state",
)  # fmt: skip
_SCRATCH_SLOTS = {
    "cudnn_batch_norm": range(3, 4), "_cudnn_rnn": range(3, 4), "embedding_bag": range(1, 4),
    "_embedding_bag": range(1, 4), "_embedding_bag_forward_only": range(1, 4),
}  # fmt: skip


@functools.lru_cache(maxsize=4096)
def scratch_of(op: str) -> tuple[Container[str | None], Container[int]]:
    """Return the parameters, and the slots of the outputs, whose contents are the kernel's own affair."""
    name = plain_name(op)
    is_attention = bool(_FUSED_ATTENTION.fullmatch(name))
    if name.endswith("_backward"):
        return _SCRATCH_PARAMETERS if is_attention or "cudnn" in name else (), ()
    return (), range(1, sys.maxsize) if is_attention else _SCRATCH_SLOTS.get(name, ())


def _drops_nothing(name: str, arguments: Mapping[str, Any]) -> bool:
    return name in DROPOUTS and (arguments.get("train") is False or arguments.get("p") == 0)


def kind_of(schema: OperatorSchema, arguments: Mapping[str, Any]) -> Kind:
    """As far as it is known before the call. A view or a copy may turn out to be the other, or a cast."""
    kind, name = listed_kind(schema.op)
    if schema.op == "lift_fresh":  # how data from Python or NumPy becomes a tensor
        return Kind.CONSTANT
    if schema.may_return_a_view:
        return Kind.VIEW
    if _drops_nothing(name, arguments):
        return Kind.COPY
    if kind is Kind.GATHER and (arguments.get("accumulate") or arguments.get("reduce")):
        return Kind.REDUCTION
    if kind is Kind.ELEMENTWISE and arguments.get("rounding_mode"):
        return Kind.DECISION
    return Kind.RANDOM if name.startswith("rrelu") and arguments.get("training") else kind


def writes_nothing(schema: OperatorSchema, arguments: Mapping[str, Any]) -> bool:
    """Whether it leaves its arguments' values alone, although its schema may say otherwise."""
    kind, name = listed_kind(schema.op)
    return kind is Kind.VIEW or _drops_nothing(name, arguments)


def written_parameters(schema: OperatorSchema, arguments: Mapping[str, Any]) -> list[str]:
    if writes_nothing(schema, arguments):
        return []
    if schema.op.startswith("c10d::"):  # their schemas do not say
        written = ("output",) if schema.op == "c10d::send" else ("output", "tensors")
        return [each.name for each in schema.arguments if each.name.startswith(written)]
    if condition := _UPDATES_STATISTICS_IF.get(plain_name(schema.op)):
        hidden = ["running_mean", "running_var"] if arguments.get(condition) else []
        return hidden + [
            each.name for each in schema.arguments if each.is_written and "running" not in each.name
        ]
    return [each.name for each in schema.arguments if each.is_written]
