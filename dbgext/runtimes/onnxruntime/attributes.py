"""A node's attributes, from the protobuf messages in memory.

The fields lie at the same offsets under protobuf 3.21 to 33, but the repeated ones have two forms.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable
from typing import Any

from dbgext.native.process import Process
from dbgext.native.stl import unordered_map_items
from dbgext.runtimes.onnxruntime import ELEMENT_TYPES
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.memory import BufferMemory, Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_MESSAGE = 32  # in an item of the map, after the name
# An AttributeProto's name, s, t, i, f and type.
_ATTRIBUTE = "176xQQ16xQ24xqfi"
_FLOATS, _INTS, _STRINGS = 24, 40, 56
_TYPES = {
    1: "float", 2: "int", 3: "string", 4: "tensor", 5: "graph", 6: "floats", 7: "ints", 8: "strings",
    9: "tensors", 10: "graphs", 11: "sparse_tensor", 12: "sparse_tensors", 13: "type", 14: "types",
}  # fmt: skip
# A TensorProto's dims, its raw_data and data_type, and the field for each type that has no raw_data.
_DIMS, _TENSOR = 24, "224xQ16xi"
_TYPED_DATA = {
    "float32": (40, "f"), "int64": (104, "q"), "float64": (128, "d"),
    "uint32": (144, "Q"), "uint64": (144, "Q"),
}  # fmt: skip
_INT32_DATA = 56, "i"
_ON_THE_HEAP = 4
_MAX_BYTES = 1 << 30
_MAX_LISTED = 256  # a forest's nodes are attributes too


def _bytes(memory: Memory, string: int) -> bytes:
    data, length = memory.unpack("QQ", string & ~3)  # protobuf tags the pointer
    if length > _MAX_BYTES:
        raise DbgextError("string in an attribute")
    return memory.read(data, length)


def _text(memory: Memory, string: int) -> str:
    return _bytes(memory, string).decode("utf-8", "replace")


def _is_readable(memory: Memory, address: int) -> bool:
    try:
        return bool(memory.read(address, 1))
    except UnreadableMemory:
        return False


def _numbers(memory: Memory, field: int, code: str) -> list[Any]:
    """A RepeatedField is a count, a capacity and a pointer. Newer ones begin with a tagged pointer."""
    first, second = memory.unpack("QQ", field)
    capacity, count = divmod(first, 1 << 32)
    if count <= capacity and capacity and _is_readable(memory, second):
        items = second
    elif first & _ON_THE_HEAP:
        count, items = second & 0xFFFFFFFF, first & ~7
    else:
        count, items = first & 3, field + 8
    if count > _MAX_BYTES // 8:
        raise DbgextError("list in an attribute")
    return list(memory.unpack(f"{count}{code}", items)) if count else []


def _strings(memory: Memory, field: int) -> list[str]:
    """A RepeatedPtrField's table comes last. In newer ones it comes first, or a lone item does."""
    first, count, last = memory.unpack("QI4xQ", field)
    if not count:
        return []
    if count > _MAX_BYTES // 8:
        raise DbgextError("list in an attribute")
    is_lone = first and not first & 1
    items = [first] if is_lone else memory.unpack(f"{count}Q", (first & ~1 or last) + 8)
    return [_text(memory, each) for each in items]


def _listed(values: list[Any]) -> Any:
    if len(values) <= _MAX_LISTED:
        return values
    return {"count": len(values), "hash": hashlib.sha256(repr(values).encode()).hexdigest()[:32]}


def _tensor(memory: Memory, message: int) -> dict[str, Any]:
    raw_data, number = memory.unpack(_TENSOR, message)
    shape = _numbers(memory, message + _DIMS, "q")
    if number not in ELEMENT_TYPES:
        return {"data_type": number, "shape": shape}
    dtype, data = DTYPES[ELEMENT_TYPES[number]], _bytes(memory, raw_data)
    if not data:  # narrow types then keep their bits in wider numbers
        field, code = _TYPED_DATA.get(dtype.name, _INT32_DATA)
        items = _numbers(memory, message + field, code)
        data = b"".join(struct.pack(f"<{code}", each)[: dtype.size] for each in items)
    values = ViewTensor(TensorView(0, tuple(shape), dtype), BufferMemory(data)).read()
    return {"dtype": dtype.name, "shape": shape, "values": _listed(values.reshape(-1).tolist())}


def _attribute(process: Process, item: int) -> tuple[str, Any]:
    memory, message = process.memory, item + _MESSAGE
    name, text, tensor, integer, real, number = memory.unpack(_ATTRIBUTE, message)
    key = _text(memory, item)
    if number not in _TYPES or _text(memory, name) != key:
        raise DbgextError("layout of an attribute")
    readers: dict[str, Callable[[], Any]] = {
        "float": lambda: real,
        "int": lambda: integer,
        "string": lambda: _text(memory, text),
        "tensor": lambda: _tensor(memory, tensor),
        "floats": lambda: _listed(_numbers(memory, message + _FLOATS, "f")),
        "ints": lambda: _listed(_numbers(memory, message + _INTS, "q")),
        "strings": lambda: _listed(_strings(memory, message + _STRINGS)),
    }
    read = readers.get(_TYPES[number])
    return key, read() if read else f"<{_TYPES[number]}>"


def read_attributes(process: Process, table: int) -> dict[str, Any]:
    """Of a NodeAttributes. It includes the defaults, which ONNX Runtime fills in from the schema."""
    found = dict(_attribute(process, item) for item in unordered_map_items(process.memory, table))
    return dict(sorted(found.items()))
