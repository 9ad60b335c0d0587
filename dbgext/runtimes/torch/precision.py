"""How precisely PyTorch's operators compute on a CUDA device, from the bits of shim/precision.h."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Mapping
from typing import Any

from dbgext.capture.calls import Call, Operand
from dbgext.runs.aten_kinds import listed_kind, plain_name
from dbgext.runs.kinds import Kind
from dbgext.runs.precision import ATOMIC, CUDNN, NARROW, SPLIT, TF32


class Setting(enum.IntFlag):
    MATMUL_TF32 = 1
    CONVOLUTION_TF32 = enum.auto()
    RNN_TF32 = enum.auto()
    TF32_SUSPENDED = enum.auto()  # for cuBLAS, by one of PyTorch's own formulas
    FLOAT16_REDUCTION = enum.auto()
    BFLOAT16_REDUCTION = enum.auto()
    FLOAT16_ACCUMULATION = enum.auto()
    NARROW_MATH_ATTENTION = enum.auto()
    DETERMINISTIC = enum.auto()
    DETERMINISTIC_WARNS_ONLY = enum.auto()
    CUDNN = enum.auto()
    CUDNN_BENCHMARK = enum.auto()
    CUDNN_DETERMINISTIC = enum.auto()
    FLASH_ATTENTION = enum.auto()
    EFFICIENT_ATTENTION = enum.auto()
    CUDNN_ATTENTION = enum.auto()
    MATH_ATTENTION = enum.auto()


class Kernel(enum.IntFlag):
    PRODUCT = 1 << 32
    CUDNN_CONVOLUTION = enum.auto()
    DEPTHWISE_CONVOLUTION = enum.auto()
    CUDNN_RNN = enum.auto()
    FLASH_ATTENTION = enum.auto()
    EFFICIENT_ATTENTION = enum.auto()
    CUDNN_ATTENTION = enum.auto()
    MATH_ATTENTION = enum.auto()
    ATOMICS = enum.auto()


FIRST_WITH_TF32 = 80
_ALL_TF32 = int(Setting.MATMUL_TF32 | Setting.CONVOLUTION_TF32 | Setting.RNN_TF32)
_LIBRARIES = {
    Kernel.CUDNN_CONVOLUTION: (CUDNN, Setting.CONVOLUTION_TF32),
    Kernel.CUDNN_RNN: (CUDNN, Setting.RNN_TF32),
    Kernel.PRODUCT: ("cuBLAS", Setting.MATMUL_TF32),
}
_ATTENTION = {
    Kernel.FLASH_ATTENTION: "flash attention",
    Kernel.EFFICIENT_ATTENTION: "efficient attention",
    Kernel.CUDNN_ATTENTION: "cuDNN attention",
    Kernel.MATH_ATTENTION: "math attention",
}
_REDUCTIONS = {"float16": Setting.FLOAT16_REDUCTION, "bfloat16": Setting.BFLOAT16_REDUCTION}
# What an operator's own name says. The atomics follow the list of `torch.use_deterministic_algorithms`.
_BY_NAME = {
    Kernel.PRODUCT: r"(add|b|badd|addb)?mm|addmm_activation|slow_conv.*",
    Kernel.CUDNN_CONVOLUTION: r"cudnn_convolution.*",
    Kernel.DEPTHWISE_CONVOLUTION: r"conv_depthwise.*",
    Kernel.CUDNN_RNN: r"cudnn_rnn(_backward)?",
    Kernel.FLASH_ATTENTION: r".*flash_attention(_forward|_backward)?",
    Kernel.EFFICIENT_ATTENTION: r".*efficient_attention(_forward|_backward)?",
    Kernel.CUDNN_ATTENTION: r".*cudnn_attention(_forward|_backward)?",
    Kernel.MATH_ATTENTION: r"scaled_dot_product_attention_math",
    Kernel.ATOMICS: r"""index_(add|reduce) | scatter_(add|reduce) | put | bincount | cumsum
        | nll_loss2d_forward
        | (.*attention | embedding.* | gather | index_select | adaptive_.*pool.d | avg_pool3d | max_pool3d.*
           | fractional_max_pool.d | upsample_(?!nearest_?\dd).*\dd(_aa)? | (reflection|replication)_pad.d
           | .*grid_sampler.* | ctc_loss)_backward""",
}


def _with_override(bits: int, variables: Mapping[str, str]) -> int:
    """NVIDIA's variable overrules the program. PyTorch's own only sets a default, which is in the bits."""
    override = variables.get("NVIDIA_TF32_OVERRIDE")
    return bits & ~_ALL_TF32 if override == "0" else bits | _ALL_TF32 if override == "1" else bits


def settings_in(bits: int, variables: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that are in force, for run.json. `variables` are the program's environment."""
    bits = _with_override(bits, variables)
    lasting = (each for each in Setting if each is not Setting.TF32_SUSPENDED)
    return {str(each.name).lower(): bool(bits & each) for each in lasting}


def _named_kernels(op: str) -> int:
    name = plain_name(op).strip("_")
    return sum(kernel for kernel, names in _BY_NAME.items() if re.fullmatch(names, name, re.VERBOSE))


@functools.lru_cache(maxsize=4096)
def _described(op: str, bits: int, dtype: str, has_tf32: bool) -> tuple[str | None, str | None, str | None]:
    """Return `implementation`, `rounds_to` and `summation`. `dtype` is what the operator computes in."""
    bits |= _named_kernels(op)
    is_convolution = listed_kind(op)[0] is Kind.CONVOLUTION
    if is_convolution and not bits & (
        Kernel.PRODUCT | Kernel.CUDNN_CONVOLUTION | Kernel.DEPTHWISE_CONVOLUTION
    ):
        # The backward pass calls its kernel past the dispatcher.
        bits |= Kernel.CUDNN_CONVOLUTION if bits & Setting.CUDNN else Kernel.PRODUCT
    if bits & Setting.TF32_SUSPENDED:
        bits &= ~int(Setting.MATMUL_TF32)
    library, allows_tf32 = next((each for kernel, each in _LIBRARIES.items() if bits & kernel), (None, 0))
    names = [library, *(name for kernel, name in _ATTENTION.items() if bits & kernel)]
    rounds = has_tf32 and bits & allows_tf32 and dtype in ("float32", "complex64")
    return ", ".join(filter(None, names)) or None, TF32 if rounds else None, _summation(op, bits, dtype)


def _summation(op: str, bits: int, dtype: str) -> str | None:
    is_strict = bits & Setting.DETERMINISTIC and not bits & Setting.DETERMINISTIC_WARNS_ONLY
    is_cudnns = bits & Kernel.CUDNN_CONVOLUTION and not bits & (
        Setting.DETERMINISTIC | Setting.CUDNN_DETERMINISTIC
    )
    if (bits & Kernel.ATOMICS and not is_strict) or (is_cudnns and re.search("backward|transpose", op)):
        return ATOMIC
    if dtype not in _REDUCTIONS or not bits & Kernel.PRODUCT:
        return None
    if bits & Kernel.MATH_ATTENTION:  # it works in float32 unless it is told not to
        return SPLIT if bits & Setting.NARROW_MATH_ATTENTION else None
    if dtype == "float16" and bits & Setting.FLOAT16_ACCUMULATION:
        return NARROW
    return SPLIT if bits & _REDUCTIONS[dtype] else None


def _computed_in(call: Call, inputs: list[Operand]) -> str:
    """Return the narrowest float type that it reads or writes. Under autocast only its result has that."""
    types = (each.view.dtype for each in (*inputs, *call.outputs()[:1]) if each.view and not each.is_foreign)
    narrowest = max(types, key=lambda each: each.eps, default=None)
    return narrowest.name if narrowest and narrowest.eps else ""


def describe(
    call: Call, inputs: list[Operand], bits: int, architecture: int, variables: Mapping[str, str]
) -> None:
    """Set a call's `implementation`, `rounds_to` and `summation`, once it has returned.

    `architecture` is the device's compute capability, such as 90, or 0 if that is unknown.
    What is already set stays, as for a Triton kernel.
    """
    if call.is_view or not (dtype := _computed_in(call, inputs)):
        return
    has_tf32 = not 0 < architecture < FIRST_WITH_TF32
    implementation, rounds_to, summation = _described(
        call.op, _with_override(bits, variables), dtype, has_tf32
    )
    call.implementation = call.implementation or implementation
    call.rounds_to = call.rounds_to or rounds_to
    call.summation = call.summation or (NARROW if call.arguments.get("use_fast_accum") else summation)
