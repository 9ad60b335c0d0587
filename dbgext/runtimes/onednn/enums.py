"""The numbers of oneDNN's public constants, many of which changed with version 3."""

from __future__ import annotations

from typing import NamedTuple


def _numbered(first: int, prefix: str, names: str, step: int = 1) -> dict[int, str]:
    return {first + step * number: prefix + name for number, name in enumerate(names.split())}


PROPAGATIONS = {
    64: "forward_training", 96: "forward_inference", 128: "backward", 160: "backward_data",
    192: "backward_weights", 193: "backward_bias",
}  # fmt: skip
MATH_MODES = _numbered(0, "", "strict bf16 f16 any tf32")
_ALGORITHMS = {
    **_numbered(0x1, "convolution_", "direct winograd auto"),
    **_numbered(0xA, "deconvolution_", "direct winograd"),
    **{
        number: f"{name}_use_dst_for_bwd"
        for number, name in _numbered(0x100, "eltwise_", "relu tanh elu sqrt logistic exp clip_v2").items()
    },
    **_numbered(0x1FF, "pooling_", "max avg_include_padding avg_exclude_padding", 0x100),
    **_numbered(0xAFF, "lrn_", "across_channels within_channel", 0x100),
    **_numbered(0x1FFF0, "binary_", "add mul max min div sub ge gt le lt eq ne select"),
    **_numbered(0x2FFF0, "resampling_", "nearest linear"),
    **_numbered(0x2FFF2, "reduction_", "max min sum mul mean"),
    **_numbered(0x2FFF7, "reduction_norm_lp_", "max sum power_p_max power_p_sum"),
    **_numbered(0x30000, "softmax_", "accurate log"),
}


class Version(NamedTuple):
    major: int
    primitives: dict[int, str]
    algorithms: dict[int, str]
    flags: dict[int, str]  # of the normalisations
    attributes: dict[int, str]  # bits of an argument's id
    post_op_base: int


VERSION_2 = Version(
    2,
    _numbered(
        1,
        "",
        """reorder shuffle concat sum convolution deconvolution eltwise softmax pooling lrn
        batch_normalization layer_normalization inner_product rnn gemm binary logsoftmax matmul resampling
        pooling_v2 reduction prelu softmax_v2""",
    ),
    {
        **_ALGORITHMS,
        **_numbered(0x1F, "eltwise_", "relu tanh elu square abs sqrt linear bounded_relu", 0x10),
        **_numbered(0x9F, "eltwise_", "soft_relu logistic exp gelu_tanh swish log clip", 0x10),
        **_numbered(0x10, "eltwise_", "clip_v2 pow gelu_erf round logsigmoid mish hardswish", 0x10),
    },
    {1: "use_global_stats", 2: "use_scaleshift", 4: "fuse_norm_relu", 8: "use_scale", 16: "use_shift"},
    {1 << 12: "zero_points", 1 << 13: "post_op_dw", 1 << 20: "scales"},
    1 << 14,
)
VERSION_3 = Version(
    3,
    _numbered(
        1,
        "",
        """reorder shuffle concat sum convolution deconvolution eltwise lrn batch_normalization inner_product
        rnn gemm binary matmul resampling pooling reduction prelu softmax layer_normalization
        group_normalization""",
    ),
    {
        **_ALGORITHMS,
        **_numbered(0x20, "eltwise_", "relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic"),
        **_numbered(0x2A, "eltwise_", "exp gelu_tanh swish log clip clip_v2 pow gelu_erf round mish"),
        0x34: "eltwise_hardswish",
    },
    {
        1: "use_global_stats", 2: "use_scale", 4: "use_shift", 8: "fuse_norm_relu", 16: "fuse_norm_add_relu",
        32: "rms_norm",
    },
    {1 << 12: "scales", 1 << 13: "zero_points", 1 << 14: "post_op_dw"},
    1 << 15,
)  # fmt: skip

MULTIPLE_SOURCES = range(1024, 2048)
_ARGUMENTS = {
    **_numbered(1, "src", "_0 _1 _2 _3"),
    **_numbered(17, "dst", "_0 _1 _2"),
    **_numbered(33, "weights", "_0 _1 _2 _3"),
    **_numbered(129, "diff_src", "_0 _1 _2 _3"),
    **_numbered(145, "diff_dst", "_0 _1 _2"),
    **_numbered(161, "diff_weights", "_0 _1 _2 _3"),
    **_numbered(49, "", "mean variance scale shift"),
    **_numbered(507, "", "dropout_offset rounding_seed dropout_mask dropout_probability dropout_seed"),
    41: "bias",
    169: "diff_bias",
    255: "diff_scale",
    256: "diff_shift",
    513: "output_scales",
}


def argument_name(version: Version, number: int) -> str | None:
    """As in DNNL_ARG_NAME, with any attribute in front: `src`, `scales.weights`, `post_op_0.src_1`."""
    for bit, name in sorted(version.attributes.items(), reverse=True):
        if number & bit:
            rest = argument_name(version, number & ~bit)
            return rest and f"{name}.{rest}"
    post_op, rest_number = divmod(number, version.post_op_base)
    if post_op:
        rest = argument_name(version, rest_number)
        return rest and f"post_op_{post_op - 1}.{rest}"
    if number in MULTIPLE_SOURCES:
        return f"multiple_src_{number - MULTIPLE_SOURCES.start}"
    return _ARGUMENTS[number].removesuffix("_0") if number in _ARGUMENTS else None
