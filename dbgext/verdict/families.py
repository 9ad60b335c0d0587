"""What an operator does, as far as its name tells, for records that no graph describes."""

from __future__ import annotations

import functools
import re

from dbgext.runs.kinds import Kind

# The first family that matches wins, so "fused_conv_relu" is a convolution.
_SPELLINGS = {
    "input": "^(input|feed|data)$",
    "attention": "attention|attn|sdpa|lstm|gru|rnn",
    "conv": "(de)?conv(olution)?|depthwise",
    "linear": "linear|fc|dense|gemm|mat ?mul|mul mat|b?mm|addb?mm|baddbmm|inner ?product|einsum|dot|mv|proj",
    "choice": "arg ?(max|min|sort)|top ?k|sort|(?<!de )quant(ize)?|round|floor|ceil|trunc|sign|"
    "eq|ne|lt|le|gt|ge|(not )?equal|less|greater",
    "batchnorm": "batch ?norm(alization)?|bn",
    "norm": "(layer|group|instance|rms)?norm(alization|alize)?|ln|lrn",
    "softmax": "(log)?soft ?max",
    "pool": "(max|avg)?pool(ing)?",
    "relu": "(leaky|p)?relu|clamp|clip|hardtanh|threshold",
    "activation": "gelu|silu|swish|elu|mish|hardswish|softplus|eltwise|act",
    "squash": "(hard)?sigmoid|tanh|exp|sin|cos|erf|rope",
    "add": "add|r?sub(tract)?|bias|residual",
    "mul": "mul(tiply)?|div(ide)?|scale",
    "reduce": "(cum)?sum|mean|var|std|reduce|loss",
    "copy": "^to$|cast|convert|reorder|copy|cpy|cont(iguous)?|clone|assign|identity|dropout|fetch|"
    "type as|transfer|memcpy|shadow",
    "view": "view|reshape|(un)?flatten|(un)?squeeze|^t$|transpose|permute|select|slice|narrow|expand|"
    "detach|alias|split|chunk|unbind|as strided|lift fresh|resolve|item|scalar",
}
_PATTERNS = {family: re.compile(rf"\b(?:{words})\b") for family, words in _SPELLINGS.items()}
_NAMESPACE = re.compile(r"^(?:\w+_op\.|aten(?:::|\.))")

MOVES = frozenset({"copy", "view"})  # they compute nothing, and frameworks insert them freely
EPILOGUES = frozenset(
    {"add", "mul", "batchnorm", "relu", "activation", "squash"}
)  # fused onto the one before
ACTIVATIONS = frozenset({"relu", "activation", "squash"})


@functools.lru_cache(maxsize=1 << 14)
def family_of(op: str) -> str | None:
    """Reads "pd_op.conv2d", "MUL_MAT", "add.Tensor" and, in plain folders, "layer1.0.bn2"."""
    for part in reversed(re.split(r"[./:]", _NAMESPACE.sub("", op))):
        words = re.sub(r"[^a-z]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", part).lower()).strip()
        for family, pattern in _PATTERNS.items():
            if pattern.search(words):
                return family
    return None


_KINDS = {
    "input": Kind.CONSTANT, "attention": Kind.ATTENTION, "conv": Kind.CONVOLUTION, "linear": Kind.MATMUL,
    "choice": Kind.DECISION, "batchnorm": Kind.NORMALIZATION, "norm": Kind.NORMALIZATION,
    "softmax": Kind.SOFTMAX, "pool": Kind.POOLING, "relu": Kind.ACTIVATION, "activation": Kind.ACTIVATION,
    "squash": Kind.ACTIVATION, "add": Kind.ELEMENTWISE, "mul": Kind.ELEMENTWISE, "reduce": Kind.REDUCTION,
    "copy": Kind.COPY, "view": Kind.VIEW,
}  # fmt: skip


def kind_by_name(op: str) -> Kind:
    return _KINDS.get(family_of(op) or "", Kind.OTHER)


def says_fused(op: str) -> bool:
    return "fus" in op.lower()
