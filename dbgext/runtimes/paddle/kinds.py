"""What each Paddle operator does, by its current or its legacy name."""

from __future__ import annotations

from dbgext.runs.kinds import Kind
from dbgext.runtimes.paddle.signatures import plain_name

_OPERATORS = {
    Kind.MATMUL: """addmm baddbmm batch_fc bilinear bmm dot einsum fc fused_fc_elementwise_layernorm
        fused_gemm_epilogue fused_linear_param_grad_add fused_matmul fusion_repeated_fc_relu gemm_epilogue
        legacy_matmul linear_v2 llm_int8_linear matmul matmul_v2 matmul_with_flatten mul multi_dot mv
        weight_only_linear""",
    Kind.CONVOLUTION: """conv2d conv2d_transpose conv2d_transpose_bias conv3d conv3d_transpose deformable_conv
        depthwise_conv2d depthwise_conv2d_bias depthwise_conv2d_transpose fused_conv2d fused_conv2d_add_act
        fused_conv3d row_conv sequence_conv""",
    Kind.ATTENTION: """flash_attn fused_attention fused_dot_product_attention memory_efficient_attention
        multihead_matmul self_dp_attention sparse_attention""",
    Kind.RECURRENT: "attention_lstm fusion_gru fusion_lstm gru gru_unit lstm multi_gru rnn",
    Kind.POOLING: """fractional_max_pool2d fractional_max_pool3d lp_pool2d max_pool2d_v2 max_pool2d_with_index
        max_pool3d_with_index pool2d pool3d psroi_pool roi_pool segment_pool sequence_pool""",
    Kind.NORMALIZATION: """batch_norm fused_batch_norm_act fused_bias_residual_layernorm group_norm
        instance_norm layer_norm lrn norm rms_norm skip_layernorm spectral_norm sync_batch_norm""",
    Kind.SOFTMAX: "fused_softmax_mask fused_softmax_mask_upper_triangle log_softmax sequence_softmax softmax",
    Kind.ACTIVATION: """brelu celu elu fused_bias_act fused_softplus gelu hard_shrink hard_sigmoid hard_swish
        hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid maxout mish prelu relu relu6 selu
        sigmoid silu soft_relu softplus softshrink softsign stanh swiglu swish tanh tanh_shrink
        thresholded_relu""",
    Kind.ROPE: "fused_partial_rope fused_rotary_position_embedding",
    Kind.RESAMPLING: """bicubic_interp bicubic_interp_v2 bilinear_interp bilinear_interp_v2 grid_sample
        grid_sampler interp_antialias linear_interp linear_interp_v2 nearest_interp nearest_interp_v2
        roi_align trilinear_interp trilinear_interp_v2""",
    Kind.LOSS: """bce_loss cross_entropy_with_softmax hinge_loss huber_loss kldiv_loss log_loss
        margin_cross_entropy nll_loss sigmoid_cross_entropy_with_logits softmax_with_cross_entropy warpctc""",
    Kind.REDUCTION: """amax amin cummax cummin cumprod cumsum dist frobenius_norm l1_norm logcumsumexp
        logsumexp max mean mean_all min nansum p_norm prod reduce_as reduce_max reduce_mean reduce_min
        reduce_prod reduce_sum squared_l2_norm std sum trace var variance""",
    Kind.ELEMENTWISE: """abs accumulate_grad acos acosh adadelta adagrad adam adamax adamw add add_n
        affine_channel asin asinh atan atan2 atanh clip conj copysign cos cosh digamma divide elementwise_add
        elementwise_div elementwise_max elementwise_min elementwise_mul elementwise_pow elementwise_sub erf
        erfinv exp expm1 fmax fmin fused_elementwise_add fused_elementwise_div fused_elementwise_mul
        fused_elementwise_sub increment label_smooth lamb lerp lgamma log log10 log1p log2 logit maximum
        merged_adam merged_momentum minimum momentum multiply pow reciprocal rmsprop rsqrt scale sgd sin sinh
        sqrt square subtract tan div_scale""",
    Kind.DECISION: """all allclose any arg_max arg_min argmax argmin argsort bitwise_and bitwise_not
        bitwise_or bitwise_xor ceil elementwise_floordiv elementwise_mod equal equal_all floor floor_divide
        greater_equal greater_than heaviside isclose isfinite isinf isnan kthvalue less_equal less_than
        logical_and logical_not logical_or logical_xor matrix_nms max_with_index median min_with_index mode
        multiclass_nms3 nms nonzero not_equal reduce_all reduce_any remainder rint round searchsorted sign
        top_k top_k_v2 topk trunc trunc_divide unique where_index""",
    Kind.QUANTIZE: """fake_channel_wise_quantize_abs_max fake_channel_wise_quantize_dequantize_abs_max
        fake_quantize_abs_max fake_quantize_dequantize_abs_max fake_quantize_dequantize_moving_average_abs_max
        fake_quantize_moving_average_abs_max fake_quantize_range_abs_max quantize quantize_linear requantize
        weight_quantize""",
    Kind.DEQUANTIZE: """dequantize dequantize_abs_max dequantize_linear fake_channel_wise_dequantize_max_abs
        fake_dequantize_max_abs weight_dequantize""",
    Kind.CAST: "cast",
    Kind.GATHER: """embedding gather gather_nd index_add index_elementwise_get index_elementwise_put
        index_elementwise_put_with_tensor index_put index_sample index_select lookup_table lookup_table_v2
        masked_fill masked_select multiplex one_hot one_hot_v2 put_along_axis scatter scatter_nd_add
        take_along_axis where""",
    Kind.REARRANGE: """as_strided channel_shuffle concat crop diag diag_embed diagonal expand expand_as
        expand_as_v2 expand_v2 flip fused_transpose index_select_strided meshgrid pad pad3d pixel_shuffle
        pixel_unshuffle repeat_interleave reverse roll set_value set_value_with_tensor shuffle_channel slice
        split split_with_num stack strided_slice tile transpose transpose2 tril tril_triu triu unbind unfold
        unstack view_slice""",
    Kind.COPY: """assign assign_out contiguous copy flatten flatten2 flatten_contiguous_range memcpy
        memcpy_d2h memcpy_h2d onednn_to_paddle_layout reshape reshape2 share_data squeeze squeeze2
        transfer_layout unsqueeze unsqueeze2 view_shape""",
    Kind.CONSTANT: """arange assign_value eye fill fill_any_like fill_constant fill_constant_batch_size_like
        full full_batch_size_like full_int_array full_like full_with_tensor linspace logspace numel prior_box
        range range_v2 shape shape64 size tril_indices triu_indices""",
    Kind.ALLOCATION: "empty empty_like",
    Kind.RANDOM: """bernoulli binomial dirichlet dropout exponential gaussian gaussian_inplace gaussian_random
        gumbel_softmax multinomial poisson randint random randperm rrelu standard_gamma top_p_sampling
        truncated_gaussian_random uniform uniform_inplace uniform_random""",
    Kind.COLLECTIVE: """all_gather all_reduce all_to_all barrier broadcast c_allgather c_allreduce_sum
        c_broadcast c_concat mp_allreduce_sum recv_v2 reduce reduce_scatter send_v2""",
}
_KINDS = {op: kind for kind, names in _OPERATORS.items() for op in names.split()}
# The gradients of these add values up or scale them, where the operators themselves do not.
_GRADIENTS = {
    "dropout": Kind.ELEMENTWISE,
    **dict.fromkeys(("expand", "expand_as", "expand_v2", "repeat_interleave", "tile"), Kind.REDUCTION),
}


def kind_of(op: str, arguments: dict[str, object], is_legacy: bool) -> Kind:
    """A gradient has the kind of its operator."""
    name = "add_n" if is_legacy and op == "sum" else plain_name(op)
    forward = name.removesuffix("_grad")
    if name == "dropout" and (arguments.get("is_test") or arguments.get("p") == 0):
        return Kind.ELEMENTWISE
    return _KINDS.get(name) or _GRADIENTS.get(forward) or _KINDS.get(forward, Kind.OTHER)
