"""Element types, and the names that users and frameworks give them."""

from __future__ import annotations

from dataclasses import dataclass

from dbgext.support.errors import DbgextError


@dataclass(frozen=True)
class DType:
    name: str
    kind: str  # bool, int, uint, float or complex
    size: int  # bytes in a group
    stored: str  # the NumPy type that holds every value without loss
    eps: float = 0.0  # the spacing of values just above 1; 0 for exact types
    group: int = 1  # elements packed together, as in int4 and ggml's blocks
    widened: bool = False  # memory and `stored` differ, so reading has to decode

    @property
    def stored_size(self) -> int:
        return int(self.stored[2:])

    def __str__(self) -> str:
        return self.name


def _float8(name: str, mantissa_bits: int) -> DType:
    return DType(f"float8_{name}", "float", 1, "<f4", 2.0**-mantissa_bits, widened=True)


def _ggml_block(name: str, group: int, size: int) -> DType:
    # The values are exact once dequantised, so they carry float32's precision.
    return DType(name, "float", size, "<f4", 2.0**-23, group, widened=True)


GGML_BLOCKS = tuple(
    _ggml_block(*block)
    for block in (
        ("q4_0", 32, 18), ("q4_1", 32, 20), ("q5_0", 32, 22), ("q5_1", 32, 24), ("q8_0", 32, 34),
        ("q2_k", 256, 84), ("q3_k", 256, 110), ("q4_k", 256, 144), ("q5_k", 256, 176), ("q6_k", 256, 210),
        ("iq2_xxs", 256, 66), ("iq2_xs", 256, 74), ("iq2_s", 256, 82), ("iq3_xxs", 256, 98),
        ("iq3_s", 256, 110), ("iq1_s", 256, 50), ("iq1_m", 256, 56), ("iq4_nl", 32, 18),
        ("iq4_xs", 256, 136), ("tq1_0", 256, 54), ("tq2_0", 256, 66), ("mxfp4", 32, 17),
        ("nvfp4", 64, 36), ("q1_0", 128, 18), ("q2_0", 64, 18), ("q8_1", 32, 36), ("q8_k", 256, 292),
    )
)  # fmt: skip

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1, "|b1"),
        DType("int2", "int", 1, "|i1", group=4, widened=True),
        DType("uint2", "uint", 1, "|u1", group=4, widened=True),
        DType("int4", "int", 1, "|i1", group=2, widened=True),
        DType("uint4", "uint", 1, "|u1", group=2, widened=True),
        DType("int8", "int", 1, "|i1"),
        DType("uint8", "uint", 1, "|u1"),
        *(DType(f"int{8 * size}", "int", size, f"<i{size}") for size in (2, 4, 8)),
        *(DType(f"uint{8 * size}", "uint", size, f"<u{size}") for size in (2, 4, 8)),
        DType("float16", "float", 2, "<f2", 2.0**-10),
        DType("bfloat16", "float", 2, "<f4", 2.0**-7, widened=True),
        DType("float32", "float", 4, "<f4", 2.0**-23),
        DType("float64", "float", 8, "<f8", 2.0**-52),
        DType("complex32", "complex", 4, "<c8", 2.0**-10, widened=True),
        DType("complex64", "complex", 8, "<c8", 2.0**-23),
        DType("complex128", "complex", 16, "<c16", 2.0**-52),
        _float8("e4m3fn", 3),
        _float8("e4m3fnuz", 3),
        _float8("e5m2", 2),
        _float8("e5m2fnuz", 2),
        _float8("e8m0fnu", 0),
        DType("float4_e2m1fn", "float", 1, "<f4", 0.5, group=2, widened=True),
        DType("float4_e3m0", "float", 1, "<f4", 1.0, group=2, widened=True),
        *GGML_BLOCKS,
    )
}

_ALIASES = {
    **{f"{short}{bits}": f"int{bits}" for short in "is" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)},
    **{f"{short}e4m3{tail}": "float8_e4m3fn" for short in ("f8", "f8_", "fp8_", "") for tail in ("", "fn")},
    **{f"{short}e5m2": "float8_e5m2" for short in ("f8", "f8_", "fp8_", "")},
    **{f"{short}e2m1": "float4_e2m1fn" for short in ("f4", "f4_", "fp4_", "")},
    **{f"{short}e3m0": "float4_e3m0" for short in ("f4", "f4_", "fp4_", "")},
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "int": "int32",
}


def dtype_names() -> list[str]:
    return [*DTYPES, *_ALIASES]


def dtype_named(name: str) -> DType:
    key = name.lower().removesuffix("_t")
    try:
        return DTYPES[_ALIASES.get(key, key)]
    except KeyError:
        raise DbgextError(
            f"unknown dtype '{name}'",
            "use bool, i4 to i64, u4 to u64, f16, bf16, f32, f64, c64, c128, f8e4m3 or f8e5m2",
        ) from None
