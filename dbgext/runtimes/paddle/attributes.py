"""The values of Paddle's attributes, by their C++ types."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Process
from dbgext.native.stl import STRING_SIZE, read_string, vector_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes import paddle
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import ViewTensor

INPUTS, OUTPUTS, ATTRIBUTES, INPUT_RANGES, OUTPUT_RANGES = (
    f"phi::KernelContext.{name}"
    for name in ("inputs_", "outputs_", "attrs_", "input_range_", "output_range_")
)
VARIADIC_FUNCTION = "phi::Kernel.variadic_fn_"
VARIANT_SIZE, _VARIANT_INDEX = "phi::Attribute.", "phi::Attribute.impl_.index_"
_SCALAR_SIZE, _SCALAR_TYPE, _SCALAR_VALUE = "phi::Scalar.", "phi::Scalar.dtype_", "phi::Scalar.data_"
KERNEL_SCHEMA = Schema(
    "paddle-kernels",
    paddle.LIBRARIES,
    ("paddle/phi/core/kernel_context.h", "paddle/phi/core/kernel_factory.h"),
    (
        *(INPUTS, OUTPUTS, ATTRIBUTES, INPUT_RANGES, OUTPUT_RANGES, VARIADIC_FUNCTION),
        *(VARIANT_SIZE, _VARIANT_INDEX, _SCALAR_SIZE, _SCALAR_TYPE, _SCALAR_VALUE),
    ),
    paddle.version,
    lambda include: ["-std=c++17"],
)

# The alternatives of phi::Attribute and of the legacy framework::Attribute. "T[]" is a vector.
KERNEL_VARIANT = (
    "bool", "int", "long", "float", "double", "string", "int[]", "bool[]", "long[]", "float[]", "double[]",
    "string[]", "Scalar", "Scalar[]", "long[]", "DataType", "DataLayout", "Place", "TensorRef", "TensorRef[]",
)  # fmt: skip
LEGACY_VARIANT = (
    "blank", "int", "float", "string", "int[]", "float[]", "string[]", "bool", "bool[]", "Block", "long",
    "Block[]", "long[]", "double[]", "Variable", "Variable[]", "double", "Scalar", "Scalar[]",
)  # fmt: skip
NUMBERS = {"bool": ("?", 1), "int": ("i", 4), "long": ("q", 8), "float": ("f", 4), "double": ("d", 8)}
_SCALARS = {
    "BOOL": "?", "INT8": "b", "UINT8": "B", "INT16": "h", "UINT16": "H", "INT32": "i", "UINT32": "I",
    "INT64": "q", "UINT64": "Q", "FLOAT16": "e", "FLOAT32": "f", "FLOAT64": "d",
}  # fmt: skip
_MOST_ITEMS = 1024  # a longer list is data, such as a constant's values, and the output has it


def type_of(cxx_type: str) -> str:
    """The short name of a kernel parameter's type."""
    if cxx_type.startswith("std::vector<"):
        return type_of(cxx_type.removeprefix("std::vector<")) + "[]"
    name = re.split("[<, ]", cxx_type)[0].rpartition("::")[2]
    return {"basic_string": "string", "ScalarBase": "Scalar", "IntArrayBase": "long[]"}.get(name, name)


def variant_type(process: Process, address: int, alternatives: tuple[str, ...]) -> str:
    index = process.memory.integer(address + facts_for(process, KERNEL_SCHEMA)[_VARIANT_INDEX], 1)
    return alternatives[index] if 0 <= index < len(alternatives) else "unknown"


def dtype_name(process: Process, code: int) -> str:
    return (
        facts_for(process, paddle.SCHEMA)
        .names("phi::DataType")
        .get(code, UNREADABLE if code else "UNDEFINED")
    )


def _tensor_values(process: Process, tensor: int) -> list[Any]:
    view = paddle.tensor_view(process, tensor)
    if view.size > _MOST_ITEMS:
        raise DbgextError("the attribute is too long")
    return list(ViewTensor(view, process.memory).read().ravel().tolist())


def note_value(arguments: dict[str, Any], name: str, kind: str, read: Callable[[], Any]) -> None:
    """Add an attribute to the arguments, even if it cannot be read. A place does not change a result."""
    if kind != "Place":
        try:
            arguments[name] = read()
        except DbgextError:
            arguments[name] = UNREADABLE


def read_value(process: Process, kind: str, address: int) -> Any:
    """Raises DbgextError for a type that has no value in JSON."""
    memory, facts = process.memory, facts_for(process, KERNEL_SCHEMA)
    if kind in NUMBERS:
        return memory.unpack(NUMBERS[kind][0], address)[0]
    if kind == "string":
        return read_string(memory, address)
    if kind == "DataType":
        return dtype_name(process, memory.integer(address, 4)).lower()
    if kind == "TensorRef":
        return _tensor_values(process, memory.pointer(address))
    if kind == "Scalar":
        if code := _SCALARS.get(dtype_name(process, memory.integer(address + facts[_SCALAR_TYPE], 4))):
            return memory.unpack(code, address + facts[_SCALAR_VALUE])[0]
    elif kind.endswith("[]") and kind != "bool[]":
        item = kind[:-2]
        sizes = {"string": STRING_SIZE, "Scalar": facts[_SCALAR_SIZE], "TensorRef": 8}
        size = NUMBERS[item][1] if item in NUMBERS else sizes.get(item)
        if size and len(items := vector_items(memory, address, size)) <= _MOST_ITEMS:
            values = [read_value(process, item, each) for each in items]
            return [each[0] if isinstance(each, list) and len(each) == 1 else each for each in values]
    raise DbgextError(f"an attribute of type {kind} cannot be read")
