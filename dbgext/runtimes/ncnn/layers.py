"""What each type of ncnn layer does, and the parameters and weights that the common ones hold."""

from __future__ import annotations

import contextlib
import struct
from typing import Any, NamedTuple

from dbgext.debugger.values.adapter import NotAllocated
from dbgext.native.process import Process
from dbgext.operators.functions import UNREADABLE
from dbgext.runs.kinds import Kind
from dbgext.runtimes import ncnn
from dbgext.runtimes.ncnn.net import Layout
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_TYPES = {
    Kind.MATMUL: "Einsum Gemm InnerProduct MatMul",
    Kind.CONVOLUTION: """Convolution Convolution1D Convolution3D ConvolutionDepthWise ConvolutionDepthWise1D
        ConvolutionDepthWise3D Deconvolution Deconvolution1D Deconvolution3D DeconvolutionDepthWise
        DeconvolutionDepthWise1D DeconvolutionDepthWise3D DeformableConv2D""",
    Kind.ATTENTION: "MultiHeadAttention SDPA",
    Kind.RECURRENT: "GRU LSTM RNN",
    Kind.POOLING: "Pooling Pooling1D Pooling3D PSROIPooling ROIPooling SPP StatisticsPooling",
    Kind.NORMALIZATION: "BatchNorm GroupNorm InstanceNorm LayerNorm LRN MVN Normalize RMSNorm",
    Kind.SOFTMAX: "Softmax",
    Kind.ACTIVATION: """BNLL CELU ELU GELU GLU HardSigmoid HardSwish Mish PReLU ReLU SELU Shrink Sigmoid
        Softplus Swish TanH""",
    Kind.ROPE: "RotaryEmbed",
    Kind.RESAMPLING: "GridSample Interp ROIAlign",
    Kind.REDUCTION: "CumulativeSum Reduction",
    Kind.ELEMENTWISE: "AbsVal Bias BinaryOp Clip Dropout Eltwise Erf Exp Log Power Scale UnaryOp",
    Kind.DECISION: "ArgMax DetectionOutput Proposal Threshold YoloDetectionOutput Yolov3DetectionOutput",
    Kind.QUANTIZE: "Quantize Requantize",
    Kind.DEQUANTIZE: "Dequantize",
    Kind.CAST: "Cast",
    Kind.GATHER: "Embed",
    Kind.REARRANGE: """Concat CopyTo Crop Diag Flip Padding Permute PixelShuffle Reorg ShuffleChannel Slice
        Tile Unfold""",
    Kind.COPY: "DeepCopy ExpandDims Flatten Packing Reshape Squeeze",
    Kind.VIEW: "Noop Split",
    Kind.CONSTANT: "MemoryData PriorBox",
}
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names.split()}
_ROUNDINGS = (2, 3, 18, 19)  # UnaryOp's floor, ceil, round and trunc

# Each class's first members, which have kept their order since 2023. They are ints, apart from the floats
# below and the Mats, whose names end in "_data" or "_params".
_WINDOW = """num_output kernel_w kernel_h dilation_w dilation_h stride_w stride_h pad_left pad_right pad_top
    pad_bottom pad_value bias_term weight_data_size"""
_FUSED = "int8_scale_term activation_type activation_params"
_MEMBERS = {
    "Convolution": f"{_WINDOW} {_FUSED} dynamic_weight weight_data bias_data",
    "ConvolutionDepthWise": f"{_WINDOW} group {_FUSED} dynamic_weight weight_data bias_data",
    "InnerProduct": f"num_output bias_term weight_data_size {_FUSED} weight_data bias_data",
    "Pooling": """pooling_type kernel_w kernel_h stride_w stride_h pad_left pad_right pad_top pad_bottom
        global_pooling pad_mode avgpool_count_include_pad adaptive_pooling out_w out_h""",
    "BatchNorm": "channels eps slope_data mean_data var_data bias_data",
    "LayerNorm": "affine_size eps affine gamma_data beta_data",
    "RMSNorm": "affine_size eps affine gamma_data",
    "GroupNorm": "group channels eps affine gamma_data beta_data",
    "InstanceNorm": "channels eps affine gamma_data beta_data",
    "Scale": "scale_data_size bias_term scale_data bias_data",
    "PReLU": "num_slope slope_data",
    "Gemm": "alpha beta transA transB",
    "MatMul": "transB",
    "Softmax": "axis",
    "Concat": "axis",
    "Permute": "order_type",
    "ReLU": "slope",
    "ELU": "alpha",
    "GELU": "fast_gelu",
    "Clip": "min max",
    "HardSigmoid": "alpha beta",
    "HardSwish": "alpha beta",
    "BinaryOp": "op_type with_scalar b",
    "UnaryOp": "op_type",
}
_PARTLY_READ = ("Gemm",)
# They have no parameters, or the shapes of their blobs tell them.
_PLAIN = """AbsVal BNLL DeepCopy Erf ExpandDims Flatten Input Mish Noop Packing Sigmoid Softplus Split
    Squeeze Swish TanH"""
_FLOATS = frozenset(("alpha", "b", "beta", "eps", "max", "min", "pad_value", "slope"))


class Members(NamedTuple):
    arguments: dict[str, Any]
    weights: dict[str, TensorView]  # without those that the layer has repacked and released
    rounds_to: str | None = None


def kind_of(layer_type: str, arguments: dict[str, Any]) -> Kind:
    rounds = layer_type == "UnaryOp" and arguments.get("op_type") in _ROUNDINGS
    return Kind.DECISION if rounds else _KINDS.get(layer_type, Kind.OTHER)


def _has_half_weights(process: Process, layout: Layout, end: int, arguments: dict[str, Any]) -> bool:
    """By default an InnerProduct packs its weights as float16, even where every blob is float32."""
    if "weight_data_size" not in arguments or "kernel_w" in arguments:
        return False
    for scales in (2, 0):  # Mats that only a build with int8 has; a pointer to a helper layer follows
        with contextlib.suppress(DbgextError):
            place = end + scales * layout.mat_size + struct.calcsize("P")
            packed = ncnn.mat_view(process, place, ncnn.offsets_for(layout.mat_size))
            if packed.size == arguments["weight_data_size"]:
                return packed.dtype.size == 2
    return False


def _read(process: Process, layout: Layout, place: int, names: list[str]) -> Members:
    memory, found = process.memory, Members({}, {})
    for name in names:
        if not name.endswith(("_data", "_params")):
            (found.arguments[name],) = memory.unpack("f" if name in _FLOATS else "i", place)
            place += struct.calcsize("i")
            continue
        place += -place % 8
        with contextlib.suppress(NotAllocated):
            view = ncnn.mat_view(process, place, ncnn.offsets_for(layout.mat_size))
            view.check_extent()
            if name.endswith("_params"):
                found.arguments[name] = list(memory.unpack(f"{view.size}f", view.address))
            elif not view.dtype_choices:
                found.weights[name] = view
        place += layout.mat_size
    if _has_half_weights(process, layout, place, found.arguments):
        return found._replace(rounds_to="float16")
    return found


def members(process: Process, layout: Layout, address: int, layer_type: str) -> Members:
    """They are unreadable in a class that is not ncnn's own, or whose Mats are not where they should be."""
    name = process.class_at(address) or ""
    is_own = name.partition("_")[0] == f"ncnn::{layer_type}" and not name.endswith("_vulkan")
    found = Members({}, {})
    with contextlib.suppress(DbgextError):
        if is_own and layer_type in _MEMBERS:
            found = _read(process, layout, address + layout.layer_size, _MEMBERS[layer_type].split())
    if layer_type in _PARTLY_READ or not (found.arguments or layer_type in _PLAIN.split()):
        found.arguments["others"] = UNREADABLE
    return found
