"""What each of ONNX's operators does, and each of ONNX Runtime's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dbgext.runs.kinds import Kind

_OPERATORS = {
    Kind.MATMUL: """MatMul Gemm Einsum MatMulInteger QLinearMatMul FusedMatMul FusedMatMulActivation FusedGemm
        TransposeMatMul MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul MatMulNBits MatMulBnb4
        MatMulFpQ4 QGemm GemmFastGelu GemmFloat8 SparseToDenseMatMul LinearRegressor DFT STFT Det Inverse""",
    Kind.CONVOLUTION: """Conv ConvTranspose ConvInteger QLinearConv DeformConv FusedConv NhwcConv
        NhwcFusedConv ConvTransposeWithDynamicPads CausalConvWithState""",
    Kind.ATTENTION: """Attention QAttention MultiHeadAttention GroupQueryAttention SparseAttention
        PagedAttention PackedAttention PackedMultiHeadAttention DecoderAttention DecoderMaskedSelfAttention
        DecoderMaskedMultiHeadAttention LongformerAttention""",
    Kind.RECURRENT: "RNN GRU LSTM DynamicQuantizeLSTM AttnLSTM LinearAttention",
    Kind.POOLING: """MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool MaxRoiPool
        NhwcMaxPool MaxpoolWithMask QLinearAveragePool QLinearGlobalAveragePool""",
    Kind.NORMALIZATION: """BatchNormalization InstanceNormalization LayerNormalization GroupNormalization
        RMSNormalization LpNormalization MeanVarianceNormalization LRN SimplifiedLayerNormalization
        SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization
        QEmbedLayerNormalization GroupNorm SkipGroupNorm Normalizer""",
    Kind.SOFTMAX: "Softmax LogSoftmax BiasSoftmax QLinearSoftmax",
    Kind.ACTIVATION: """Relu LeakyRelu PRelu ThresholdedRelu Elu Celu Selu Gelu Sigmoid HardSigmoid HardSwish
        Swish Mish Softplus Softsign Tanh Shrink FastGelu BiasGelu QuickGelu BiasSplitGelu ScaledTanh
        ParametricSoftplus QLinearSigmoid QLinearLeakyRelu""",
    Kind.ROPE: "RotaryEmbedding GemmaRotaryEmbedding",
    Kind.RESAMPLING: "Resize Upsample GridSample RoiAlign CropAndResize",
    Kind.LOSS: "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss",
    Kind.REDUCTION: """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceSumSquare CumSum CumProd Col2Im CDist ReduceSumInteger QLinearReduceMean""",
    Kind.ELEMENTWISE: """Add Sub Mul Div Pow Neg Abs Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan
        Sinh Cosh Asinh Acosh Atanh Min Max Sum Mean Clip Affine Scale Scaler ImageScaler BiasAdd AffineGrid
        ComplexMul ComplexMulConj MulInteger QLinearAdd QLinearMul""",
    Kind.DECISION: """Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not IsNaN IsInf ArgMax ArgMin
        TopK Hardmax Sign Floor Ceil Round Mod NonZero NonMaxSuppression Unique BitShift BitwiseAnd BitwiseOr
        BitwiseXor BitwiseNot Binarizer LinearClassifier SVMClassifier TreeEnsemble TreeEnsembleClassifier
        TreeEnsembleRegressor""",
    Kind.QUANTIZE: "QuantizeLinear DynamicQuantizeLinear",
    Kind.DEQUANTIZE: "DequantizeLinear",
    Kind.CAST: "Cast CastLike",
    Kind.GATHER: """Gather GatherElements GatherND GatherBlockQuantized Scatter ScatterElements ScatterND
        TensorScatter Where QLinearWhere Compress OneHot Trilu MaxUnpool ArrayFeatureExtractor""",
    Kind.REARRANGE: """Transpose Concat QLinearConcat Split Slice DynamicSlice Crop CenterCropPad Pad Tile
        Expand DepthToSpace SpaceToDepth ReverseSequence UnfoldTensor SequenceAt SequenceConstruct
        SequenceInsert SequenceErase SplitToSequence ConcatFromSequence""",
    Kind.COPY: "Identity MemcpyFromHost MemcpyToHost ReorderInput ReorderOutput Optional OptionalGetElement",
    Kind.VIEW: "Reshape Flatten Squeeze Unsqueeze ExpandDims",
    Kind.CONSTANT: """Constant ConstantOfShape Shape Size Range EyeLike SequenceEmpty SequenceLength
        HannWindow HammingWindow BlackmanWindow MelWeightMatrix OptionalHasElement""",
    Kind.RANDOM: """RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial
        Dropout BiasDropout BitmaskDropout Sampling""",
    Kind.COLLECTIVE: "AllReduce AllGather AllToAll",
    Kind.MODULE: "If Loop Scan SequenceMap MoE QMoE BeamSearch WhisperBeamSearch GreedySearch",
}
_KINDS = {op: kind for kind, names in _OPERATORS.items() for op in names.split()}
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
_QUANTISE_THEIR_INPUT = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_ACCURACY_LEVELS = {2: "float16", 3: "bfloat16", 4: "int8"}  # of MatMulNBits
_TRAINING_MODE = 2  # an input of Dropout


def kind_of(op: str, domain: str, slots: list[int], arguments: Mapping[str, Any]) -> Kind:
    """`slots` are those of the inputs that are present. A custom domain may use any name for anything."""
    kind = _KINDS.get(op, Kind.OTHER) if domain in _DOMAINS else Kind.OTHER
    if kind is Kind.RANDOM and op == "Dropout" and _TRAINING_MODE not in slots:
        return Kind.COPY
    return Kind.REARRANGE if kind is Kind.COPY and arguments.get("channels_last") else kind


def rounding_of(op: str, arguments: Mapping[str, Any]) -> str | None:
    """The narrower type that the operator brings its float input to."""
    if op == "MatMulNBits":
        return _ACCURACY_LEVELS.get(arguments.get("accuracy_level", 0))
    return "int8" if op in _QUANTISE_THEIR_INPUT else None
