"""An operator's family: what it does, as the run recorded it or else as its name suggests."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.runs.run import Run

# Each family's kind and spellings. The first that matches wins, so "fused_conv_relu" is a convolution.
_FAMILIES = {
    "input": (Kind.CONSTANT, "^(input|feed|data|parameter)$"),
    "attention": (Kind.ATTENTION, "attention|attn|sdpa|lstm|gru|rnn"),
    "conv": (Kind.CONVOLUTION, "(de)?conv(olution)?|depthwise"),
    "linear": (
        Kind.MATMUL,
        "linear|fc|dense|gemm|mat ?mul|mul mat|b?mm|addb?mm|baddbmm|inner ?product|einsum|dot|mv|proj",
    ),
    "choice": (
        Kind.DECISION,
        "arg ?(max|min|sort)|top ?k|sort|(?<!de )quant(ize)?|round|floor|ceil|trunc|sign|"
        "eq|ne|lt|le|gt|ge|(not )?equal|less|greater",
    ),
    "batchnorm": (Kind.NORMALIZATION, "batch ?norm(alization)?|bn"),
    "norm": (Kind.NORMALIZATION, "(layer|group|instance|rms)?norm(alization|alize)?|ln|lrn"),
    "softmax": (Kind.SOFTMAX, "(log)?soft ?max"),
    "pool": (Kind.POOLING, "(max|avg)?pool(ing)?"),
    "relu": (Kind.ACTIVATION, "(leaky|p)?relu|clamp|clip|hardtanh|threshold"),
    "activation": (Kind.ACTIVATION, "gelu|silu|swish|elu|mish|hardswish|softplus|eltwise|act"),
    "squash": (Kind.ACTIVATION, "(hard)?sigmoid|tanh|exp|sin|cos|erf|rope"),
    "add": (Kind.ELEMENTWISE, "add|r?sub(tract)?|bias|residual"),
    "mul": (Kind.ELEMENTWISE, "mul(tiply)?|div(ide)?|scale"),
    "reduce": (Kind.REDUCTION, "(cum)?sum|mean|var|std|reduce|loss"),
    "copy": (
        Kind.COPY,
        "^to$|cast|convert|reorder|copy|cpy|cont(iguous)?|clone|assign|identity|dropout|fetch|"
        "type as|transfer|memcpy|shadow",
    ),
    "view": (
        Kind.VIEW,
        "view|reshape|(un)?flatten|(un)?squeeze|^t$|transpose|permute|select|slice|narrow|expand|"
        "detach|alias|split|chunk|unbind|as strided|lift fresh|resolve|item|scalar",
    ),
}
_PATTERNS = {family: re.compile(rf"\b(?:{words})\b") for family, (_, words) in _FAMILIES.items()}
_KINDS: dict[str | None, Kind] = {family: kind for family, (kind, _) in _FAMILIES.items()}
_BY_KIND = {kind: family for family, kind in _KINDS.items()}  # of several, the last
_NAMESPACE = re.compile(r"^(?:\w+_op\.|aten(?:::|\.))")

MOVES = frozenset({"copy", "view"})  # they compute nothing, and frameworks insert them freely
_EPILOGUES = frozenset({"add", "mul", "batchnorm", "relu", "activation", "squash"})


@functools.lru_cache(maxsize=1 << 14)
def family_of(op: str) -> str | None:
    """Return the family of a name such as "pd_op.conv2d", "MUL_MAT", "add.Tensor" or "layer1.0.bn2"."""
    for part in reversed(re.split(r"[./:]", _NAMESPACE.sub("", op))):
        words = re.sub(r"[^a-z]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", part).lower()).strip()
        for family, pattern in _PATTERNS.items():
            if pattern.search(words):
                return family
    return None


def family_in(run: Run, record: Record) -> str | None:
    """Return a record's family by its operator's function and kind, and by its name where they are absent."""
    if (operator := run.graph.maker(record)) is None:
        return family_of(record.op)
    family = family_of(operator.function or record.op)
    return family if _KINDS.get(family) is operator.kind else _BY_KIND.get(operator.kind, family)


def kind_by_name(op: str) -> Kind:
    return _KINDS.get(family_of(op), Kind.OTHER)


def says_fused(op: str) -> bool:
    return "fus" in op.lower()


def epilogue(run: Run, record: Record, following: Iterable[Record]) -> Iterator[Record]:
    """Return the first few of the records after one, which a runtime may have fused onto it."""
    return itertools.takewhile(
        lambda later: later.shape == record.shape and family_in(run, later) in _EPILOGUES, following
    )
