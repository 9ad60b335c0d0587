"""Kind: what an operator does, in the same words for every runtime."""

from __future__ import annotations

import enum


class Kind(str, enum.Enum):
    """A fused operator has the kind of its main part, so a convolution with a relu is a convolution."""

    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    RECURRENT = "recurrent"
    POOLING = "pooling"
    NORMALIZATION = "normalization"
    SOFTMAX = "softmax"
    ACTIVATION = "activation"
    ROPE = "rope"
    RESAMPLING = "resampling"
    LOSS = "loss"
    REDUCTION = "reduction"  # sums, means, norms, extremes and scans
    ELEMENTWISE = "elementwise"  # smooth arithmetic
    DECISION = "decision"  # comparisons, argmax, top-k, sorting, rounding: a tiny change can flip the result
    QUANTIZE = "quantize"
    DEQUANTIZE = "dequantize"
    CAST = "cast"  # the same values, perhaps in another type
    GATHER = "gather"  # values chosen by an index or a mask: embeddings, where, scatter
    REARRANGE = "rearrange"  # values copied to other places: concatenate, pad, flip, roll, transpose
    COPY = "copy"  # the same values in the same order: clone, contiguous, a reorder of the layout
    VIEW = "view"  # no value is written: reshape, slice, or a transpose by strides
    CONSTANT = "constant"  # made from no tensor's values: full, arange, a shape, data from the host
    ALLOCATION = "allocation"
    RANDOM = "random"
    COLLECTIVE = "collective"
    COMPILED = "compiled"  # a generated kernel
    MODULE = "module"  # a group of operators, such as a layer that is traced as one
    OTHER = "other"

    @classmethod
    def _missing_(cls, value: object) -> Kind:
        return cls.OTHER
