"""ggml's operators. Shapes are in NumPy's order, and leave out leading axes of one element."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.operators.functions import Described, Shaped
from dbgext.operators.reading import (
    Meaning,
    Reader,
    Reading,
    by_name,
    clamp,
    fused,
    ignoring,
    last_axes,
    leaky_relu,
    padded,
    plain,
    pooling,
    renamed,
    require,
    scaled,
    when_set,
    window,
)

_CONVENTIONS = {0: "interleaved", 2: "halves"}  # by ROPE's mode
_PRECISIONS = 0, 10  # the default, and float32
_POINTWISE: dict[str, Meaning] = {
    **{
        name.upper(): (name, {})
        for name in """abs neg exp expm1 log sqrt sin cos floor ceil trunc relu elu silu sigmoid tanh
            softplus""".split()  # noqa: SIM905
    },
    "GELU": ("gelu", {"approximate": "tanh"}),
    "GELU_ERF": ("gelu", {}),
    "GELU_QUICK": ("silu", {"slope": 1.702}),
    "HARDSWISH": ("hard_swish", {}),
    "HARDSIGMOID": ("hard_sigmoid", {}),
    "SQR": ("pow", {"constant": 2}),
    "SGN": ("sign", {}),
}
_GATES = {
    "REGLU": "RELU",
    "GEGLU": "GELU",
    "SWIGLU": "SILU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
}


def _glu(op: Reading) -> Meaning:
    is_swapped = op.take("swapped") and not op.has("other")
    return "glu", {**fused(_POINTWISE[_GATES[op.op]]), **when_set(reversed=is_swapped)}


def _product(op: Reading) -> Meaning:
    op.allow("prec", *_PRECISIONS)
    op.allow("hint", 0, 1)  # 1 says that the weight is a Hadamard matrix
    return "matmul", {"transposed": ["input" if op.op == "OUT_PROD" else "weight"]}


def _attention(op: Reading) -> Meaning:
    op.allow("prec", *_PRECISIONS)
    extras = when_set(softcap=op.take("logit_softcap"), max_bias=op.take("max_bias"))
    return "attention", {"scale": op.take("scale"), **extras, "heads_last": True}


def _softmax(op: Reading) -> Meaning:
    return "softmax", {"scale": op.take("scale"), **when_set(max_bias=op.take("max_bias"))}


def _rms_norm(op: Reading) -> Meaning:
    op.assign(weight="MUL.src0 MUL.src1")
    return "rms_norm", {"eps": op.take("eps")}


def _rope(op: Reading) -> Meaning:
    op.expect(n_offs=0)
    op.ignore("sections")  # only the modes for images read them
    yarn = [op.take(name) for name in ("ext_factor", "n_ctx_orig", "beta_fast", "beta_slow")]
    arguments = op.renamed(width="n_dims", base="freq_base", scale="freq_scale", amplitude="attn_factor")
    return "rope", {
        "convention": _CONVENTIONS[op.allow("mode", *_CONVENTIONS)],
        **arguments,
        **when_set(yarn=yarn[0] and yarn, reversed="BACK" in op.op),
    }


def _get_rows(op: Reading) -> Meaning:
    """With several tables, each has its own row of indices."""
    return "gather", {"axis": -2, **when_set(batched=len(op.shape("table")) > 2)}


def _copy(op: Reading) -> Meaning:
    """SET_ROWS is one too, since the run has only the rows that it wrote."""
    function, arguments = op.cast()
    return "reshape" if function == "copy" and op.shape() != op.outputs[0].shape else function, arguments


def _taps(op: Reading, rank: int) -> list[list[int]]:
    """Strides, dilations and padding, for the last axis last."""
    return [[op.take(f"{key}{n}", 1) for n in reversed(range(rank))] for key in "sdpp"]


def _convolution(op: Reading) -> Meaning:
    channels, taken = (((1,) * 3 + op.shape(role))[-3] for role in ("input", "weight"))
    return "convolution", {**window(2, *_taps(op, 2)), "groups": channels // taken}


def _transposed_convolution(op: Reading) -> Meaning:
    op.expect(p0=0, d0=1)
    return "transposed_convolution", window(2 if "2D" in op.op else 1, op.take("s0 stride"), 1, 0, 0)


def _pooling(op: Reading) -> Meaning:
    rank = 2 if "2D" in op.op else 1
    size = [op.take(f"k{n}") for n in reversed(range(rank))]
    return pooling(
        ("max", "mean")[op.allow("op", 0, 1)], size, rank == 2, False, window(rank, *_taps(op, rank))
    )


def _pad(op: Reading) -> Meaning:
    if op.op == "PAD_REFLECT_1D":
        return padded([(op.take("p0"), op.take("p1"))], "reflect", 0)
    widths = [(op.take(f"lp{n}"), op.take(f"rp{n}")) for n in (3, 2, 1, 0)]
    return padded(widths, "wrap" if op.take("circular") else "constant", 0)


def _roll(op: Reading) -> Meaning:
    axes, shifts = last_axes(len(op.shape())), [op.take(f"shift{n}") for n in (3, 2, 1, 0)]
    return "roll", {"axes": axes, "shifts": [shifts[axis] for axis in axes]}


# The roles of src0, src1 and so on, and the reader.
_READERS: dict[str, tuple[str, Reader]] = by_name(
    {
        **{
            name: ("input", plain(function, **arguments))
            for name, (function, arguments) in _POINTWISE.items()
        },
        **{name.upper(): ("input other", plain(name)) for name in ("add", "sub", "mul", "div")},
        " ".join(_GATES): ("input other", _glu),
        "ADD1": ("input other", plain("add")),
        "SCALE": ("input", lambda op: scaled(op.take("s"), op.take("b"))),
        "CLAMP": ("input", lambda op: clamp(op.take("min"), op.take("max"))),
        "LEAKY_RELU": ("input", lambda op: leaky_relu(op.take("negative_slope"))),
        "MUL_MAT OUT_PROD": ("weight input", _product),
        "MUL_MAT_ID": ("weight input indices", _product),
        "CONV_2D CONV_2D_DW": ("weight input", _convolution),
        "CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D": ("weight input", _transposed_convolution),
        "POOL_1D POOL_2D": ("input", _pooling),
        "FLASH_ATTN_EXT": ("query key value mask sinks", _attention),
        "SOFT_MAX": ("input mask sinks", _softmax),
        "ROPE ROPE_BACK": ("input positions table", _rope),
        "NORM": ("input", renamed("layer_norm", eps="eps")),
        "RMS_NORM RMS_NORM+MUL": ("input", _rms_norm),
        "SUM": ("input", lambda op: ("sum", {"axes": op.axes(None)})),
        "SUM_ROWS": ("input", plain("sum", axes=[-1])),
        "MEAN": ("input", plain("mean", axes=[-1])),
        "CUMSUM": ("input", plain("cumsum")),
        "ARGMAX": ("input", plain("argmax")),
        "ARGSORT": ("input", lambda op: ("argsort", {"descending": bool(op.allow("order", 0, 1))})),
        "GET_ROWS": ("table indices", _get_rows),
        "DUP CONT": ("input", _copy),
        "CPY SET_ROWS": ("input shape", _copy),
        "CONCAT": ("part part", lambda op: ("concatenate", {"axis": -1 - op.take("dim")})),
        "REPEAT": ("input", plain("tile")),
        "PAD PAD_REFLECT_1D": ("input", _pad),
        "ROLL": ("input", _roll),
        "FILL": ("shape", renamed("full", constant="c")),
        "ARANGE": ("", ignoring("stop", renamed("arange", start="start", step="step"))),
    }
)


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    if operator.op not in _READERS:
        return None
    roles, reader = _READERS[operator.op]
    op = Reading(operator, outputs, [each.parameter or "" for each in operator.inputs])
    by_source = {f"src{number}": role for number, role in enumerate(roles.split())}
    op.roles = {name: by_source.get(name, "-") for name in op.inputs}
    # The recorded inputs are what the views have made.
    op.ignore(" ".join(["unary_op glu_op", *(f"{name}_views" for name in (*op.inputs, "src1", "src2"))]))
    require(outputs[0].dtype in ("float32", "float16", "bfloat16", "int32"))  # and no quantised blocks
    return op, reader(op)
