"""ggml's ggml_tensor."""

from __future__ import annotations

import struct
from typing import NamedTuple

from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Module, Process
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS
from dbgext.tensor.view import TensorView
from dbgext.values.adapter import Adapter, NotAllocated, NotDense, garbage, on_device, version_in

BASE_LIBRARY = r"libggml-base\.so"
_MEMBERS = (
    "type",
    "buffer",
    "ne",
    "nb",
    "op",
    "op_params",
    "flags",
    "src",
    "view_src",
    "data",
    "name",
    "extra",
    "",
)
_DTYPES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{dtype.name.upper(): dtype.name for dtype in GGML_BLOCKS},
}  # fmt: skip
_TYPE_PREFIX = "GGML_TYPE_"


def version(module: Module) -> str | None:
    _, _, numbers = module.name.partition(".so.")
    return numbers or version_in(module, r"Version: (\S+)", "lib/pkgconfig/llama.pc")


SCHEMA = Schema(
    "ggml",
    BASE_LIBRARY,
    ("ggml.h",),
    (
        *(f"ggml_tensor.{member}" for member in _MEMBERS),
        *(f"ggml_type.{_TYPE_PREFIX}{name}" for name in _DTYPES),
    ),
    version,
    enums=frozenset(["ggml_type"]),
)


class Node(NamedTuple):
    """A ggml_tensor's header. Sizes and strides are in ggml's order, innermost first."""

    address: int
    type: int
    buffer: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    op: int
    first_parameter: int
    flags: int
    sources: tuple[int, ...]
    data: int
    name: str
    extra: int


def read_node(process: Process, address: int) -> Node:
    facts = facts_for(process, SCHEMA)
    raw = process.memory.read(address, facts["ggml_tensor."])

    def member(name: str, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", raw, facts[f"ggml_tensor.{name}"])

    source_count = (facts["ggml_tensor.view_src"] - facts["ggml_tensor.src"]) // 8
    name = raw[facts["ggml_tensor.name"] : facts["ggml_tensor.extra"]].partition(b"\0")[0]
    return Node(
        address,
        type=member("type", "i")[0],
        buffer=member("buffer", "Q")[0],
        sizes=member("ne", "4q"),
        byte_strides=member("nb", "4Q"),
        op=member("op", "i")[0],
        first_parameter=member("op_params", "i")[0],
        flags=member("flags", "i")[0],
        sources=tuple(filter(None, member("src", f"{source_count}Q"))),
        data=member("data", "Q")[0],
        name=name.decode(errors="replace"),
        extra=member("extra", "Q")[0],
    )


def _check_buffer(process: Process, node: Node) -> None:
    """A buffer starts with its back end's functions, and only the CPU's keep ggml's own layout."""
    if not node.buffer:
        return
    key = ("ggml buffer", process.memory.pointer(node.buffer + 8))  # get_base
    if key not in process.cache:
        module = process.module_at(key[1])
        name = module.name.partition(".")[0].removeprefix("libggml-") if module else "base"
        process.cache[key] = (
            name if name in ("cuda", "hip", "vulkan", "sycl", "opencl", "rpc", "cann") else None
        )
    if process.cache[key]:
        raise on_device(process.cache[key])
    if node.extra:
        raise NotDense("ggml has repacked these weights for the CPU", "load the model with --no-repack")


def node_view(process: Process, node: Node) -> TensorView:
    type_name = facts_for(process, SCHEMA).names("ggml_type").get(node.type)
    if min(node.sizes) < 0 or not 0 <= node.type < 256:
        raise garbage("ggml", node.address, "impossible type or sizes")
    if type_name is None:
        raise DbgextError(f"ggml type {node.type} is not supported", "read the result of a cast to F32")
    dtype = DTYPES[_DTYPES[type_name.removeprefix(_TYPE_PREFIX)]]
    misfit = any(stride % dtype.size for stride in node.byte_strides)
    if misfit or (dtype.group > 1 and (node.byte_strides[0] != dtype.size or node.sizes[0] % dtype.group)):
        raise garbage("ggml", node.address, f"its strides do not fit {dtype}")
    if not node.data and 0 not in node.sizes:
        raise NotAllocated
    _check_buffer(process, node)
    strides = [stride // dtype.size * dtype.group for stride in node.byte_strides]
    strides[0] //= dtype.group
    rank = max((axis + 1 for axis, size in enumerate(node.sizes) if size != 1), default=1)
    shape = node.sizes[:rank][::-1]
    return TensorView(node.data, shape, dtype, tuple(strides[:rank][::-1]), type_name="ggml_tensor")


ADAPTER = Adapter(
    ("ggml_tensor",),
    lambda process, address: node_view(process, read_node(process, address)),
    libraries=r"libggml|libllama\.",
    version=version,
    ignores_caps=True,
    traced_in=r"libggml(-cpu.*|-base|-blas)?\.so",
)
