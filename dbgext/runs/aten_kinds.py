"""The kind of each of PyTorch's operators. Recorders write it, and replay calls only those listed."""

from __future__ import annotations

import functools
import re

from dbgext.runs.kinds import Kind

# By the name that `base_name` gives. A view needs no entry if its schema says that it is one.
_TABLE = {
    Kind.MATMUL: """
        linear matmul mm bmm mv dot vdot inner outer ger addmm addmv addr addbmm baddbmm einsum tensordot
        bilinear trilinear chain_matmul multi_dot vecdot kron addmm_activation int_mm scaled_mm grouped_mm
        scaled_grouped_mm linear_dynamic linear_dynamic_fp16 linear_relu linear_relu_dynamic linear_pointwise
        mkl_linear weight_int8pack_mm weight_int4pack_mm weight_int4pack_mm_for_cpu dyn_quant_matmul_4bit""",
    Kind.CONVOLUTION: """
        convolution convolution_mode convolution_pointwise conv conv_transpose conv_tbc conv_depthwise
        conv_relu conv_dynamic slow_conv slow_conv_dilated slow_conv_transpose thnn_conv""",
    Kind.ATTENTION: """
        scaled_dot_product_attention scaled_dot_product_attention_math scaled_dot_product_flash_attention
        scaled_dot_product_flash_attention_for_cpu scaled_dot_product_efficient_attention
        scaled_dot_product_cudnn_attention flash_attention efficient_attention multi_head_attention""",
    Kind.MODULE: "transformer_encoder_layer_fwd",
    Kind.RECURRENT: """
        lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell rnn_layer rnn
        thnn_fused_lstm_cell thnn_fused_gru_cell""",
    Kind.POOLING: """
        avg_pool max_pool max_pool_with_indices adaptive_avg_pool adaptive_max_pool fractional_max_pool""",
    Kind.NORMALIZATION: """
        layer_norm group_norm batch_norm instance_norm rms_norm fused_rms_norm batch_norm_impl_index
        batch_norm_legit batch_norm_legit_no_training batch_norm_no_update batch_norm_with_update weight_norm
        weight_norm_interface renorm embedding_renorm""",
    Kind.SOFTMAX: "softmax log_softmax safe_softmax masked_softmax",
    Kind.ACTIVATION: """
        relu relu6 gelu silu sigmoid tanh elu selu celu leaky_relu prelu prelu_kernel rrelu rrelu_with_noise
        mish glu hardtanh hardsigmoid hardswish hardshrink softshrink softplus log_sigmoid threshold expit
        add_relu""",
    Kind.RESAMPLING: """
        upsample_nearest upsample_nearest_exact upsample_linear upsample_bilinear upsample_trilinear
        upsample_bicubic upsample_bilinear_aa upsample_bicubic_aa upsample_lanczos_aa grid_sampler
        affine_grid_generator""",
    Kind.LOSS: """
        cross_entropy_loss nll_loss nll_loss_nd mse_loss l1_loss smooth_l1_loss huber_loss kl_div ctc_loss
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
        margin_ranking_loss multi_margin_loss multilabel_margin_loss poisson_nll_loss soft_margin_loss
        triplet_margin_loss""",
    Kind.REDUCTION: """
        sum nansum mean nanmean prod var std var_mean std_mean norm vector_norm matrix_norm frobenius_norm
        norm_except_dim powsum amax amin aminmax max min median nanmedian quantile nanquantile logsumexp
        cumsum cumprod logcumsumexp trace dist cdist pdist pairwise_distance cosine_similarity sum_to_size
        index_add index_reduce scatter_add scatter_reduce segment_reduce embedding_bag col2im cov corrcoef
        trapezoid""",
    Kind.ELEMENTWISE: """
        add sub subtract rsub mul multiply div divide true_divide neg negative abs absolute reciprocal sqrt
        rsqrt square pow float_power exp exp2 expm1 log log2 log10 log1p logit logaddexp logaddexp2 xlogy
        xlog1py sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh arcsin arccos arctan arctan2
        arcsinh arccosh arctanh sinc erf erfc erfcx erfinv ndtr ndtri log_ndtr entr lgamma gammaln digamma
        polygamma mvlgamma igamma igammac i0 i0e i1 i1e hypot lerp addcmul addcdiv clamp clamp_min clamp_max
        clip maximum minimum fmax fmin ldexp deg2rad rad2deg angle polar complex conj_physical copysign
        nan_to_num nextafter diff cross masked_scale fused_adam fused_adamw fused_sgd fused_adagrad
        amp_foreach_non_finite_check_and_unscale""",
    Kind.DECISION: """
        eq ne lt le gt ge less less_equal greater greater_equal not_equal equal allclose isclose isnan isinf
        isfinite isneginf isposinf isreal isin all any is_all_true is_any_true is_nonzero argmax argmin
        argsort argwhere sort msort topk kthvalue mode cummax cummin nonzero nonzero_numpy nonzero_static
        count_nonzero unique unique2 unique_dim unique_consecutive searchsorted bucketize bincount histc
        histogram round floor ceil trunc fix frac frexp sign sgn signbit heaviside floor_divide remainder fmod
        gcd lcm logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
        bitwise_left_shift bitwise_right_shift and or xor iand ior ixor lshift rshift ilshift irshift nms""",
    Kind.QUANTIZE: """
        quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic fake_quantize_per_tensor_affine
        fake_quantize_per_channel_affine fused_moving_avg_obs_fake_quant""",
    Kind.DEQUANTIZE: "dequantize dequantize_per_tensor dequantize_per_channel",
    Kind.GATHER: """
        embedding index index_select gather take take_along_dim where masked_select masked_fill
        masked_scatter index_put index_put_impl index_copy index_fill scatter put one_hot unsafe_index
        unsafe_index_put unsafe_masked_index max_unpool value_selecting_reduction""",
    Kind.REARRANGE: """
        cat concat concatenate stack hstack vstack dstack column_stack row_stack chunk_cat block_diag pad
        constant_pad_nd reflection_pad replication_pad pad_sequence pack_padded_sequence pad_packed_sequence
        flip fliplr flipud roll rot90 repeat repeat_interleave tile tril triu diag diag_embed diagflat
        fill_diagonal pixel_shuffle pixel_unshuffle channel_shuffle im2col slice_scatter select_scatter
        diagonal_scatter as_strided_scatter slice select diagonal unfold narrow expand permute transpose t
        split split_with_sizes unbind as_strided fft_fftshift fft_ifftshift cartesian_prod
        flatten_dense_tensors""",
    Kind.COPY: """
        clone copy copy_from to to_copy type_as lazy_clone item local_scalar_dense int_repr to_dense to_mkldnn
        to_sparse view reshape squeeze unsqueeze alias detach lift_fresh autocast_to_full_precision
        autocast_to_reduced_precision pin_memory""",
    Kind.CONSTANT: """
        zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor arange range
        linspace logspace eye fill zero tril_indices triu_indices hann_window hamming_window blackman_window
        bartlett_window kaiser_window fft_fftfreq fft_rfftfreq shape_as_tensor efficientzerotensor from_file
        dim_arange""",
    Kind.ALLOCATION: """
        empty empty_like empty_strided empty_permuted empty_quantized empty_affine_quantized
        empty_per_channel_affine_quantized new_empty new_empty_strided""",
    Kind.RANDOM: """
        rand randn randint randperm rand_like randn_like randint_like random uniform normal bernoulli
        multinomial poisson binomial exponential geometric cauchy log_normal standard_gamma sample_dirichlet
        dropout alpha_dropout feature_dropout feature_alpha_dropout fused_dropout""",
}
_KINDS = {name: kind for kind, names in _TABLE.items() for name in names.split()}
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_OWN_NAMESPACES = ("", "quantized", "quantized_decomposed", "mkldnn", "mkl", "onednn", "prims", "torchvision")
DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
# These write no value, though their schemas do not say that they make views, or say that they write.
_ONLY_VIEWS = (
    "_unsafe_view", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", "broadcast_tensors",
    "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d", "data", "t_", "transpose_", "swapaxes_",
    "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "detach_", "requires_grad_", "rename_", "resize_",
    "resize_as_", "set_", "set_data", "retain_grad", "record_stream",
)  # fmt: skip
_DECORATIONS = re.compile(
    r"^(foreach|special|linalg|native|mkldnn|cudnn|quantized)_|_?[123]d(?=_|$)"
    r"|(_dense)?_(backward|forward)(_data|_input|_weights)?$|_functional$"
)


def plain_name(op: str) -> str:
    return op.partition(".")[0]


def base_name(op: str) -> str:
    """Without what makes a variant of the same thing: `_foreach_add_.List` is `add`."""
    return _DECORATIONS.sub("", plain_name(op).rpartition("::")[2].strip("_"))


@functools.lru_cache(maxsize=4096)
def listed_kind(op: str) -> tuple[Kind, str]:
    """And its base name."""
    namespace, name, overload = op.rpartition("::")[0], base_name(op), op.partition(".")[2]
    if namespace not in _OWN_NAMESPACES:
        return Kind.COLLECTIVE if namespace in _COLLECTIVE_NAMESPACES else Kind.OTHER, ""
    if plain_name(op) in _ONLY_VIEWS:
        return Kind.VIEW, name
    if "_backward" in op and name in ("embedding", "gather", "index_select"):  # each sums what it scatters
        return Kind.REDUCTION, name
    if "_backward" in op and name in DROPOUTS:
        return Kind.ELEMENTWISE, ""
    if name in ("max", "min", "median", "nanmedian") and overload.startswith(("dim", "names_dim")):
        return Kind.DECISION, name
    if name in ("max", "min") and overload in ("other", "out"):
        return Kind.ELEMENTWISE, name
    return _KINDS.get(name) or _KINDS.get(name.removesuffix("_copy"), Kind.OTHER), name
