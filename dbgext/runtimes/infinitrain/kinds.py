"""What InfiniTrain's autograd functions and simplest modules do."""

from __future__ import annotations

from dbgext.runs.kinds import Kind

_TYPES = {
    Kind.MATMUL: "ColumnParallelLinear Linear Matmul Outer RowParallelLinear",
    Kind.NORMALIZATION: "LayerNorm RMSNorm",
    Kind.SOFTMAX: "Softmax",
    Kind.ACTIVATION: "NewGELU Sigmoid SwiGLU Tanh",
    Kind.LOSS: "CrossEntropy CrossEntropyLoss VocabParallelCrossEntropy VocabParallelCrossEntropyLoss",
    Kind.REDUCTION: "Max Mean Min Sum",
    Kind.ELEMENTWISE: "Add AddScalar Cos Div Exp Log Mul MulScalar Neg Pow Reciprocal Rsqrt Sin Sub",
    Kind.DECISION: "And Equals EqualsScalar Ge GeScalar Gt GtScalar Le LeScalar Lt LtScalar Or",
    Kind.GATHER: "Embedding Mask VocabParallelEmbedding",
    Kind.REARRANGE: "Concat RepeatInterleave Slice Split Stack Transpose Tril Triu",
    Kind.VIEW: "NoOp",
    Kind.COLLECTIVE: """Broadcast CopyToTPRegion GatherFromSPRegion GatherFromTPRegion IRecv ISend
        ReduceAddCoalesced ReduceFromTPRegion ReduceScatterToSPRegion ScatterToTPRegion""",
}  # Gather and Scatter each name both an index operation and a collective, so they are left out.
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names.split()}


def kind_of(type_name: str, is_module: bool) -> Kind:
    return _KINDS.get(type_name.removesuffix("Function"), Kind.MODULE if is_module else Kind.OTHER)
