"""What each of OpenVINO's operations does, and each of the CPU plugin's own."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.runs.kinds import Kind

_OPERATIONS = {
    Kind.MATMUL: """MatMul FullyConnected FullyConnectedCompressed FullyConnectedQuantized
        FullyConnectedQuantizedLegacy QKVProjection Einsum DFT IDFT RDFT IRDFT STFT Inverse""",
    Kind.CONVOLUTION: """Convolution GroupConvolution ConvolutionBackpropData GroupConvolutionBackpropData
        DeformableConvolution BinaryConvolution""",
    Kind.ATTENTION: """ScaledDotProductAttention ScaledDotProductAttentionWithKVCache SDPAWithTransposeReshape
        PagedAttentionExtension""",
    Kind.RECURRENT: "LSTMCell LSTMSequence GRUCell GRUSequence RNNCell RNNSequence AUGRUCell AUGRUSequence",
    Kind.POOLING: "MaxPool AvgPool AdaptiveAvgPool AdaptiveMaxPool ROIPooling PSROIPooling",
    Kind.NORMALIZATION: "MVN RMS NormalizeL2 LRN GRN GroupNormalization",
    Kind.SOFTMAX: "Softmax LogSoftmax",
    Kind.ACTIVATION: """Relu LeakyRelu PRelu Elu Selu Gelu Sigmoid HardSigmoid HSigmoid HSwish Swish SwishCPU
        Mish SoftPlus SoftSign Tanh""",
    Kind.ROPE: "RoPE",
    Kind.RESAMPLING: "Interpolate GridSample ROIAlign",
    Kind.REDUCTION: "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 CumSum",
    Kind.ELEMENTWISE: """Add Subtract Multiply Divide MulAdd Power PowerStatic SquaredDifference Negative
        Abs Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Minimum Maximum Clamp""",
    Kind.DECISION: """Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalXor
        LogicalNot BitwiseAnd BitwiseOr BitwiseXor BitwiseNot IsNaN IsInf IsFinite TopK Sign Floor Ceiling
        Round Mod FloorMod NonZero NonMaxSuppression Unique Bucketize ReduceLogicalAnd ReduceLogicalOr""",
    Kind.QUANTIZE: "FakeQuantize",
    Kind.CAST: "Convert ConvertSaturation ConvertTruncation",
    Kind.GATHER: """Gather GatherCompressed GatherElements GatherND ScatterUpdate ScatterElementsUpdate
        ScatterNDUpdate Select OneHot""",
    Kind.REARRANGE: """Transpose Concat Split VariadicSplit Slice StridedSlice SliceScatter Pad Tile Broadcast
        Roll DepthToSpace SpaceToDepth BatchToSpace SpaceToBatch ShuffleChannels ReverseSequence""",
    Kind.COPY: "Reorder ReadValue Identity",
    Kind.VIEW: "Reshape Squeeze Unsqueeze",
    Kind.CONSTANT: "ShapeOf Range Eye",
    Kind.RANDOM: "RandomUniform Multinomial",
    Kind.MODULE: "If Loop TensorIterator LLMMLP LoraSubgraph",
}
_KINDS = {op: kind for kind, names in _OPERATIONS.items() for op in names.split()}
MOVES = (Kind.VIEW, Kind.COPY, Kind.CAST, Kind.GATHER, Kind.REARRANGE)
_BY_RANK = (
    Kind.OTHER, Kind.CONVOLUTION, Kind.MATMUL, Kind.NORMALIZATION, Kind.SOFTMAX, Kind.POOLING, Kind.REDUCTION,
    Kind.RESAMPLING, Kind.QUANTIZE, Kind.DECISION, Kind.ACTIVATION, Kind.ELEMENTWISE,
)  # fmt: skip


def kind_of(ops: Sequence[str]) -> Kind:
    """Return the kind of the main one of the operations that a node fuses."""
    kinds = [_KINDS.get(each, Kind.OTHER) for each in ops] or [Kind.OTHER]
    if kinds.count(Kind.MATMUL) == 2 and Kind.SOFTMAX in kinds:
        return Kind.ATTENTION
    return next((each for each in _BY_RANK if each in kinds), kinds[0])
