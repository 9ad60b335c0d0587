"""The public reports. Each one's command and right answer were fixed before dbgext first saw it.

The command follows from what the reporter had. A NaN in the result gets `run --stop-on nan`. A variant that
is known to be right gets `diff`. Anything else gets `check`, and its good variant only proves the bug.
"""

from reports.case import Report

TORCH = "https://github.com/pytorch/pytorch"
SCRIPT = "https://github.com/microsoft/onnxscript"
RUNTIME = "https://github.com/microsoft/onnxruntime"
PADDLE = "https://github.com/PaddlePaddle/Paddle"
NCNN = "https://github.com/Tencent/ncnn"
GGML = "https://github.com/ggml-org"
OLD_SCRIPT, OLD_RUNTIME = ("onnxscript==0.6.2", "onnx-ir==1.2.0"), ("onnxruntime==1.22.0",)

# ruff: noqa: E501
# fmt: off
REPORTS = {each.name: each for each in [
    Report("eager", "fused_sgd", f"{TORCH}/issues/191763", "diff", "*_fused_sgd*"),
    Report("eager", "video_pool", f"{TORCH}/issues/140696", "check", "*adaptive_avg_pool3d*"),
    Report("eager", "attention_bias", f"{TORCH}/issues/118628", "nan", "*_transformer_encoder_layer_fwd*"),
    Report("eager", "masked_head", f"{TORCH}/issues/160064", "nan", "*_native_multi_head_attention*|*softmax*"),
    Report("eager", "forward_algorithm", f"{TORCH}/issues/49724", "nan", "*LogaddexpBackward*"),
    Report("eager", "half_times_scalar", f"{TORCH}/issues/98691", "nan", "*mul*"),
    Report("compiled", "pool_gradient", f"{TORCH}/issues/198119", "diff", "*avg_pool2d_backward*"),
    Report("compiled", "scatter_then_clear", f"{TORCH}/issues/198094", "diff", "*slice_scatter*|*zero*"),
    Report("compiled", "wide_arange", f"{TORCH}/issues/175966", "diff", "*arange*|*mul*"),
    Report("compiled", "stale_step_size", f"{TORCH}/issues/185382", "diff", "*addcdiv*"),
    Report("exported", "resize_to_one", f"{TORCH}/issues/183523", "diff", "*upsample*", OLD_SCRIPT),
    Report("exported", "antialias_border", f"{TORCH}/issues/183546", "diff", "*upsample*", OLD_SCRIPT),
    Report("exported", "cubic_coefficient", f"{TORCH}/issues/177138", "diff", "*upsample*", OLD_SCRIPT),
    Report("exported", "folded_norm", f"{SCRIPT}/pull/3027", "diff", "*addmm*|*batch_norm*", OLD_SCRIPT),
    Report("exported", "pool_overhang", f"{RUNTIME}/pull/29629", "diff", "*avg_pool2d*", OLD_SCRIPT + OLD_RUNTIME),
    Report("onnx_runtime", "identity_transpose", f"{RUNTIME}/issues/32228", "diff", "*product*|biased*", OLD_RUNTIME),
    Report("onnx_runtime", "pad_into_pool", f"{RUNTIME}/issues/26708", "diff", "pool*", OLD_RUNTIME),
    Report("onnx_runtime", "pool_end_padding", f"{RUNTIME}/issues/24681", "check", "pool*", OLD_RUNTIME),
    Report("onnx_runtime", "layer_norm_offset", f"{RUNTIME}/issues/28463", "nan", "norm*|*LayerNorm*", OLD_RUNTIME),
    Report("onnx_runtime", "empty_log_sum", f"{RUNTIME}/issues/28461", "nan", "total*", OLD_RUNTIME),
    Report("onnx_runtime", "update_in_place", f"{RUNTIME}/issues/13548", "diff", "x|*input*", OLD_RUNTIME),
    Report("paddle_layers", "log_softmax_floor", f"{PADDLE}/issues/69859", "check", "*log_softmax*"),
    Report("paddle_layers", "log_add_exp", f"{PADDLE}/issues/79462", "nan", "*subtract*"),
    Report("paddle_layers", "log_sigmoid_mask", f"{PADDLE}/issues/79350", "nan", "*logsigmoid*|*log_sigmoid*"),
    Report("paddle_layers", "flat_instance_norm", f"{PADDLE}/issues/30502", "check", "*instance_norm*"),
    Report("paddle_layers", "cast_of_view", f"{PADDLE}/issues/72654", "diff", "*/cast"),
    Report("ncnn_layers", "strided_picture", f"{NCNN}/issues/3082", "diff", "x|data|*input*"),
    Report("ncnn_layers", "negative_base", f"{NCNN}/issues/3008", "diff", "square"),
    Report("ncnn_layers", "zero_base", f"{NCNN}/issues/4215", "check", "square"),
    Report("ncnn_layers", "spelt_out_softmax", f"{NCNN}/issues/1588", "nan", "exp"),
    Report("ggml_graphs", "permuted_sum", f"{GGML}/llama.cpp/issues/25568", "check", "SUM"),
    Report("ggml_graphs", "batched_deconvolution", f"{GGML}/ggml/issues/1448", "check", "CONV_TRANSPOSE_2D"),
    Report("ggml_graphs", "batched_conv1d", f"{GGML}/llama.cpp/pull/28738", "diff", "MUL_MAT"),
    Report("ggml_graphs", "norm_gradient", f"{GGML}/llama.cpp/pull/24305", "check", "RMS_NORM_BACK"),
]}
# fmt: on
