"""HiSilicon NNIE's SVP_BLOB_S. The driver shares it with the hardware, so its layout is fixed."""

from __future__ import annotations

from dbgext.debugger.values.adapter import Adapter, NotAllocated, NotDense, garbage
from dbgext.native.process import Process
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import TensorView

_KINDS = ("S32", "U8", "YVU420SP", "YVU422SP", "VEC_S32", "SEQ_S32")
_HEAD = "IIQQI"  # type, bytes in a row, virtual and physical address, count
_SHAPE_OFFSET = 32
_ROW_ALIGNMENT = 16
_MOST_ITEMS = 1 << 16
_ONE = 4096  # 32-bit blobs are fixed point, with twelve bits of fraction


def _shape(process: Process, address: int, kind: str, count: int) -> tuple[int, ...]:
    if kind != "SEQ_S32":
        width, height, channels = process.memory.unpack("III", address + _SHAPE_OFFSET)
        return count, channels, height, width
    width, steps = process.memory.unpack("I4xQ", address + _SHAPE_OFFSET)
    return sum(process.memory.unpack(f"{count}I", steps)), width  # the sequences follow one another


def blob_view(process: Process, address: int) -> TensorView:
    code, row_bytes, data, _, count = process.memory.unpack(_HEAD, address)
    if code >= len(_KINDS) or not 0 < count <= _MOST_ITEMS:
        raise garbage("NNIE", address, f"type {code} with {count} items")
    kind = _KINDS[code]
    if kind.startswith("YVU"):
        raise NotDense(
            f"a {kind} blob has planes of two sizes", "read one with u64VirAddr, --shape and --strides"
        )
    if not data:
        raise NotAllocated()
    dtype, shape = DTYPES["uint8" if kind == "U8" else "int32"], _shape(process, address, kind, count)
    if row_bytes % _ROW_ALIGNMENT or row_bytes < shape[-1] * dtype.size:
        raise garbage("NNIE", address, f"rows of {row_bytes} bytes for a width of {shape[-1]}")
    strides = [row_bytes // dtype.size, 1]
    for size in shape[-2:0:-1]:
        strides.insert(0, strides[0] * size)
    scale, note = (None, "") if kind == "U8" else (1 / _ONE, f"fixed point, divided by {_ONE}")
    return TensorView(data, shape, dtype, tuple(strides), scale=scale, type_name="SVP_BLOB_S", note=note)


ADAPTER = Adapter(("hiSVP_BLOB_S",), blob_view)
