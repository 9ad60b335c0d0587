"""What each ggml operator does, and what its op_params hold. The names are those of ggml.h's parameters."""

from __future__ import annotations

import struct
from typing import Any

from dbgext.runs.kinds import Kind

VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")

_OPERATORS = {
    Kind.MATMUL: "MUL_MAT MUL_MAT_ID OUT_PROD SOLVE_TRI",
    Kind.CONVOLUTION: "CONV_2D CONV_3D CONV_2D_DW CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D SSM_CONV",
    Kind.ATTENTION: "FLASH_ATTN_EXT FLASH_ATTN_BACK",
    Kind.RECURRENT: "SSM_SCAN RWKV_WKV6 RWKV_WKV7 GATED_LINEAR_ATTN GATED_DELTA_NET",
    Kind.POOLING: "POOL_1D POOL_2D POOL_2D_BACK",
    Kind.NORMALIZATION: "NORM RMS_NORM RMS_NORM_BACK GROUP_NORM L2_NORM",
    Kind.SOFTMAX: "SOFT_MAX SOFT_MAX_BACK",
    Kind.ACTIVATION: """TANH ELU RELU LEAKY_RELU SIGMOID GELU GELU_QUICK GELU_ERF SILU SILU_BACK HARDSWISH
        HARDSIGMOID SOFTPLUS XIELU REGLU GEGLU SWIGLU SWIGLU_OAI GEGLU_ERF GEGLU_QUICK""",
    Kind.ROPE: "ROPE ROPE_BACK",
    Kind.RESAMPLING: "UPSCALE",
    Kind.LOSS: "CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK",
    Kind.REDUCTION: "SUM SUM_ROWS CUMSUM MEAN REPEAT_BACK GET_ROWS_BACK IM2COL_BACK COL2IM_1D",
    Kind.ELEMENTWISE: """ADD ADD_ID ADD1 ACC SUB MUL DIV SQR SQRT LOG SIN COS SCALE CLAMP ABS NEG EXP EXPM1
        ADD_REL_POS TIMESTEP_EMBEDDING OPT_STEP_ADAMW OPT_STEP_SGD""",
    Kind.DECISION: "ARGMAX ARGSORT TOP_K COUNT_EQUAL SGN STEP FLOOR CEIL ROUND TRUNC",
    Kind.GATHER: "GET_ROWS SET_ROWS GET_REL_POS DIAG_MASK_INF DIAG_MASK_ZERO TRI",
    Kind.REARRANGE: "CONCAT REPEAT SET DIAG PAD PAD_REFLECT_1D ROLL IM2COL IM2COL_3D WIN_PART WIN_UNPART",
    Kind.COPY: "DUP CPY CONT",
    Kind.VIEW: " ".join(VIEWS),
    Kind.CONSTANT: "ARANGE FILL",
}
KINDS = {op: kind for kind, names in _OPERATORS.items() for op in names.split()}

# Each field is an int32 unless a struct code follows its name. "_" is one that holds 0, and "*" is left out.
_PARAMETERS = {
    "ACC SET": "nb1 nb2 nb3 offset inplace:?3x",
    "ADD_REL_POS": "inplace:?3x",
    "ARANGE": "start:f stop:f step:f",
    "ARGSORT": "order",
    "CLAMP": "min:f max:f",
    "COL2IM_1D": "s0 oc p0",
    "CONCAT": "dim",
    "CONV_2D CONV_2D_DW": "s0 s1 p0 p1 d0 d1",
    "CONV_3D": "s0 s1 s2 p0 p1 p2 d0 d1 d2 n_channels n_batch n_channels_out",
    "CONV_TRANSPOSE_1D": "s0 p0 d0",
    "CONV_TRANSPOSE_2D": "stride",
    "DIAG_MASK_INF DIAG_MASK_ZERO": "n_past",
    "DSV4_HC_COMB": "eps:f n_iter",
    "FILL": "c:f",
    "FLASH_ATTN_BACK": "masked:?3x",
    "FLASH_ATTN_EXT": "scale:f max_bias:f logit_softcap:f prec",
    "GATED_LINEAR_ATTN": "scale:f",
    "GROUP_NORM": "n_groups eps:f",
    "IM2COL IM2COL_BACK": "s0 s1 p0 p1 d0 d1 is_2D:?3x",
    "IM2COL_3D": "s0 s1 s2 p0 p1 p2 d0 d1 d2 IC",
    "LEAKY_RELU": "negative_slope:f",
    "MAP_CUSTOM1 MAP_CUSTOM2 MAP_CUSTOM3 CUSTOM": "*:Q n_tasks * *:Q",  # addresses differ from run to run
    "MUL_MAT": "prec hint",
    "NORM RMS_NORM RMS_NORM_BACK L2_NORM": "eps:f",
    "PAD": "lp0 rp0 lp1 rp1 lp2 rp2 lp3 rp3 circular:?3x",
    "PAD_REFLECT_1D": "p0 p1",
    "PERMUTE": "axes:4i",
    "POOL_1D": "op k0 s0 p0",
    "POOL_2D POOL_2D_BACK": "op k0 k1 s0 s1 p0 p1",
    "REGLU GEGLU SWIGLU GEGLU_ERF GEGLU_QUICK": "* swapped:?3x",
    "ROLL": "shift0 shift1 shift2 shift3",
    "ROPE ROPE_BACK": """_ n_dims mode _ n_ctx_orig freq_base:f freq_scale:f ext_factor:f attn_factor:f
        beta_fast:f beta_slow:f sections:4i n_offs""",
    "SCALE": "s:f b:f",
    "SOFT_MAX SOFT_MAX_BACK": "scale:f max_bias:f",
    "SSM_SCAN GATED_DELTA_NET": "K",
    "SWIGLU_OAI": "* swapped:?3x alpha:f limit:f",
    "TIMESTEP_EMBEDDING": "dim max_period",
    "TRI": "type",
    "UPSCALE": "mode",
    "VIEW": "offset:Q",
    "WIN_PART": "npx npy w",
    "WIN_UNPART": "w",
    "XIELU": "* alpha_n:f alpha_p:f beta:f eps:f",
}
_FIELDS = {
    op: [
        (name, struct.Struct(f"<{code or 'i'}"))
        for name, _, code in (each.partition(":") for each in fields.split())
    ]
    for names, fields in _PARAMETERS.items()
    for op in names.split()
}
FAMILIES = {"UNARY": "unary_op", "GLU": "glu_op"}  # their first parameter says which function they are

# The sources to whose type the CPU brings an operator's other operands.
ROUNDS_LIKE = {
    "FLASH_ATTN_EXT": (1, 2),
    **dict.fromkeys(
        ("MUL_MAT", "MUL_MAT_ID", "CONV_2D", "CONV_3D", "CONV_TRANSPOSE_1D", "CONV_TRANSPOSE_2D"), (0,)
    ),
}
FLOAT16_TABLES = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")  # looked up by the input's float16 bits


def arguments_of(op: str, family: str, parameters: bytes) -> dict[str, Any]:
    """`family` is the node's own operator, such as UNARY for SILU.

    If a later release sets a word that the table does not know, all the words are given as `op_params`.
    """
    found: dict[str, Any] = {FAMILIES[family]: op} if family in FAMILIES else {}
    known = b""  # the words that the named values stand for
    for name, layout in _FIELDS.get(op, ()):
        values = layout.unpack_from(parameters, len(known))
        known += bytes(layout.size) if name == "_" else layout.pack(*values)
        if name not in ("_", "*"):
            found[name] = values[0] if len(values) == 1 else list(values)
    if (known or parameters[: 4 * (family in FAMILIES)]).ljust(len(parameters), b"\0") != parameters:
        found["op_params"] = [word for (word,) in struct.iter_unpack("<i", parameters)]
    return found
