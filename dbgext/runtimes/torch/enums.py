"""The names that Python gives to the members of PyTorch's enumerations. Their numbers never change."""

from __future__ import annotations

from typing import Any

_MEMBERS = {
    "ScalarType": """
        uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8
        quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2
        float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64 uint1 uint2 uint3 uint4 uint5
        uint6 uint7 int1 int2 int3 int4 int5 int6 int7 float8_e8m0fnu float4_e2m1fn_x2""",
    "Layout": "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc jagged",
    "MemoryFormat": "contiguous_format preserve_format channels_last channels_last_3d",
    "DeviceType": """
        cpu cuda mkldnn opengl opencl ideep hip fpga maia xla vulkan metal xpu mps meta hpu ve lazy ipu
        mtia privateuseone""",
}
_NAMES = {kind: members.split() for kind, members in _MEMBERS.items()}


def enum_name(kind: str, value: Any) -> Any:
    """`kind` is a type of a schema. A value of any other type comes back as it is."""
    names = _NAMES.get(kind.rstrip("?"), ())
    return names[value] if type(value) is int and 0 <= value < len(names) else value


def device_name(kind: int, index: int) -> str:
    return f"{enum_name('DeviceType', kind)}{f':{index}' if index >= 0 else ''}"
