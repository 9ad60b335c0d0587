"""The functions of the vocabulary, with the roles of their inputs and their normalised arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

# These say how operands and results are laid out, and not what is computed.
LAYOUT_ARGUMENTS = frozenset(
    {
        "transposed", "rows_first", "weight_shape", "channels_last", "flattens", "trailing_axes", "heads",
        "heads_last", "blocked", "batched", "dtype", "weight_axes",
    }
)  # fmt: skip
# The values of these inputs are not needed: `normalized` and the recorded shapes say all that they do.
UNREAD_ROLES = ("shape", "constant")
# The value of an argument that a recorder cannot read, and of `others` if there are some that it cannot name.
UNREADABLE = "<unreadable>"


def is_placeholder(value: Any) -> bool:
    """Return whether a run has an argument's name but not its value, as with `<graph>` or an `object`."""
    return isinstance(value, str) and (value == "object" or value[:1] + value[-1:] == "<>")


class Shaped(Protocol):
    shape: tuple[int, ...] | None
    dtype: str | None


class Operand(Shaped, Protocol):
    """What the vocabulary needs of a run's Input."""

    slot: int
    parameter: str | None
    role: str | None
    is_weight: bool | None
    min: float | None
    max: float | None
    mean: float | None


class Described(Protocol):
    """What the vocabulary needs of a run's Operator."""

    op: str
    arguments: dict[str, Any]
    function: str | None
    normalized: dict[str, Any]

    @property
    def kind(self) -> str: ...

    @property
    def inputs(self) -> Sequence[Operand]: ...


class Function(NamedTuple):
    roles: tuple[str, ...]
    defaults: dict[str, Any]  # of the arguments that are always spelt out


def _takes(roles: str, **defaults: Any) -> Function:
    return Function(tuple(roles.split()), defaults)


UNARY = """neg abs sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh
    erf erfc sign floor ceil round trunc is_nan is_inf logical_not"""
COMMUTATIVE = "add mul maximum minimum equal not_equal logical_and logical_or logical_xor"
COMPARISONS = {
    "equal": "equal", "not_equal": "not_equal", "less": "greater", "less_equal": "greater_equal",
    "greater": "less", "greater_equal": "less_equal",
}  # fmt: skip  # each with the one that swaps its operands
BINARY = f"{COMMUTATIVE} less less_equal greater greater_equal sub div pow remainder atan2"
_ACTIVATIONS = {
    "tanh sigmoid relu mish": _takes("input"),
    "gelu": _takes("input bias", approximate="none"),
    "silu": _takes("input", slope=1),
    "leaky_relu": _takes("input weight"),
    "elu": _takes("input", alpha=1),
    "softplus": _takes("input", beta=1),
    "hard_sigmoid hard_swish": _takes("input", slope=1 / 6, offset=0.5),
    "clamp": _takes("input min max", min=None, max=None),
}
_OTHERS = {
    f"{UNARY} copy cast reshape expand tile nonzero": _takes("input"),
    f"{BINARY} glu": _takes("input other"),
    "where": _takes("condition input other"),
    "matmul": _takes("input weight bias residual indices offsets", scale=1),
    "convolution transposed_convolution": _takes("input weight bias residual", groups=1),
    "attention": _takes("query key value mask sinks", causal=False),
    "softmax log_softmax": _takes("input mask sinks", axis=-1, scale=1),
    "layer_norm rms_norm": _takes("input weight bias residual input_bias", axes=[-1]),
    "group_norm": _takes("input weight bias"),
    "batch_norm": _takes("input weight bias mean variance residual", training=False),
    "cross_entropy": _takes("input indices"),
    "sum mean prod max min variance norm logsumexp any all": _takes("input axes"),
    "cumsum argmax argmin": _takes("input", axis=-1),
    "topk sort argsort": _takes("input", axis=-1, descending=False),
    "pooling resize transpose split flip roll triangle repeat one_hot": _takes("input"),
    "rope": _takes("input positions table"),
    "gather gather_elements index": _takes("table indices"),
    "index_put scatter_elements": _takes("table indices input", accumulates=False),
    "slice": _takes("input starts stops axes steps"),
    "pad": _takes("input padding", mode="constant"),
    "concatenate stack einsum": _takes("part"),
    "full": _takes(""),
    "arange": _takes("start step"),
}
FUNCTIONS = {name: each for names, each in {**_ACTIVATIONS, **_OTHERS}.items() for name in names.split()}
