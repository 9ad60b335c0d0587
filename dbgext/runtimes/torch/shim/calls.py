"""Reading what describe.h says of an operator's arguments and results."""

from __future__ import annotations

import functools
import json
import struct
from typing import Any, NamedTuple

from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.torch.collectives import reduction_name
from dbgext.runtimes.torch.enums import device_name, enum_name
from dbgext.runtimes.torch.schemas import OperatorSchema, parse_schema
from dbgext.support.demangle import demangle_type
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import TensorView

_UNDEFINED, _SYMBOLIC = object(), object()


class Layout(NamedTuple):
    """A tensor without its address."""

    dtype: str
    device: int | None  # of a GPU
    offset: int
    storage_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    number: int | None = None  # the bits of the Python number that it carries

    def at(self, address: int) -> TensorView:
        dtype = DTYPES[self.dtype]
        return TensorView(address, self.shape, dtype, self.strides, self.offset, (), self.storage_bytes)


class _Tensor(NamedTuple):
    layout: Layout | None


class Slot(NamedTuple):
    number: int
    parameter: str | None
    layout: Layout | None  # None for a tensor that the writer must read for itself


class Entry(NamedTuple):
    schema: OperatorSchema
    arguments: dict[str, Any]
    inputs: list[Slot]
    node_class: str  # in the backward pass


class Exit(NamedTuple):
    results: list[Slot]
    slots: int  # those that the results take, defined or not
    changed: list[Slot]  # arguments that it may have written, and did not return


def _tagged(value: dict[str, Any]) -> Any:
    ((tag, parts),) = value.items()
    if tag == "t":
        if parts is None:
            return _Tensor(None)
        (kind, device, offset, size), shape, strides, *number = parts
        dtype, device = enum_name("ScalarType", kind), None if device < 0 else device
        return _Tensor(Layout(dtype, device, offset, size, tuple(shape), tuple(strides), *number))
    if tag in ("real", "complex"):
        reals = struct.unpack(f"<{len(parts)}d", struct.pack(f"<{len(parts)}q", *parts))
        return complex(*reals) if tag == "complex" else reals[0]
    if tag == "reduction":
        return reduction_name(*parts)
    return device_name(*parts) if tag == "device" else _UNDEFINED if tag == "undefined" else _SYMBOLIC


def _decoded(text: bytes) -> Any:
    return json.loads(text.decode("utf-8", "replace"), object_hook=_tagged)


def _tensors_in(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list):
        return [found for n, each in enumerate(value) for found in _tensors_in(f"{name}[{n}]", each)]
    return [(name, value)] if value is _UNDEFINED or isinstance(value, _Tensor) else []


def _slots(tensors: list[tuple[str, Any]]) -> list[Slot]:
    """One that is absent keeps its number."""
    numbered = enumerate(tensors)
    return [Slot(n, name or None, each.layout) for n, (name, each) in numbered if isinstance(each, _Tensor)]


@functools.lru_cache(maxsize=4096)
def parse_entry(text: bytes, kernel: str | None = None) -> Entry:
    """`kernel` is the schema of a generated kernel, which the shim does not know."""
    declaration, values, node = _decoded(text)
    schema, arguments, tensors = parse_schema(kernel or declaration), {}, []
    for declared, value in zip(schema.arguments, values):
        is_absent = value is None and declared.type == "Tensor?"
        tensors += (found := _tensors_in(declared.name, _UNDEFINED if is_absent else value))
        is_known = value is not _SYMBOLIC and not (isinstance(value, list) and _SYMBOLIC in value)
        if not (found or declared.type.startswith("Tensor")):
            arguments[declared.name] = enum_name(declared.type, value) if is_known else UNREADABLE
    return Entry(schema, arguments, _slots(tensors), demangle_type(node) or "" if node else "")


@functools.lru_cache(maxsize=4096)
def parse_exit(text: bytes) -> Exit:
    results, changed = ([("", each) for _, each in _tensors_in("", part)] for part in _decoded(text))
    return Exit(_slots(results), len(results), _slots(changed))
