"""ggml's ggml_tensor."""

from __future__ import annotations

import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import errand_aside, function_in
from dbgext.debugger.values.adapter import Adapter, NotAllocated, NotDense, garbage
from dbgext.debugger.values.devices import CopiedView, OnDevice, on_cuda, run_copy
from dbgext.native.facts import Facts, Schema, facts_for, headers_beside, known_facts
from dbgext.native.process import Module, Process
from dbgext.native.runtimes import Runtime, version_in
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS
from dbgext.tensor.view import TensorView

BASE_LIBRARY = r"libggml-base\.so"
OTHER_BACK_ENDS = re.compile(r"libggml-(?!base|cpu|blas)(\w+)")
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
_USUAL_RELEASE = "0.12.0"
_ACCESSORS = {"ggml_get_data": "data", "ggml_get_name": "name"}
# mov eax, [rdi + n], or [rax + n] in a build that is not optimised
_LOADS_A_MEMBER = re.compile(rb"\x8b[\x47\x40]([\x08-\x7f])|\x8b[\x87\x80](.)\0\0\0", re.DOTALL)
_USAGE_WEIGHTS = 1


def version(module: Module) -> str | None:
    _, _, numbers = module.name.partition(".so.")
    return numbers or version_in(module, r"Version: (\S+)", "lib/pkgconfig/llama.pc")


def _include_folder(module: Module) -> Path | None:
    """An installation's, or that of the checkout in which llama.cpp or whisper.cpp was built."""
    folders = [parent / "ggml" / "include" for parent in Path(os.path.realpath(module.path)).parents][1:4]
    in_checkout = next((folder for folder in folders if (folder / "ggml.h").is_file()), None)
    return in_checkout or headers_beside(module, "ggml.h")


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
    include_folder=_include_folder,
)


def _symbol(process: Process, name: str) -> int | None:
    """In ggml's library, or in a program that is linked to it statically."""
    library = process.module_named(BASE_LIBRARY)
    modules = [library] if library else [each for each in process.modules if each.is_program]
    return modules[0].find(name) if modules else None


def _code_of(process: Process, function: str) -> bytes:
    address = _symbol(process, function) if process.architecture == "x86_64" else None
    return process.memory.read(address, 80) if address else b""


def facts_of(process: Process) -> Facts:
    """With no headers, the usual layout serves if the library's own accessors use its offsets.

    The numbers of types never change, since GGUF files hold them.
    """
    try:
        return facts_for(process, SCHEMA)
    except DbgextError:
        usual = known_facts(SCHEMA, _USUAL_RELEASE) or {}
        for function, member in _ACCESSORS.items():
            if struct.pack("<i", usual[f"ggml_tensor.{member}"]) not in _code_of(process, function)[:32]:
                raise
        facts = process.cache[SCHEMA] = Facts(SCHEMA, usual)
        return facts


def name_in(process: Process, table: str, number: int) -> str:
    """Operator numbers shift between releases, so the names are read from the process."""
    key = f"{table}[{number}]"
    if key not in process.cache:
        address = _symbol(process, table)
        if address is None:
            raise DbgextError(f"this ggml is stripped of {table}")
        process.cache[key] = process.memory.c_string(process.memory.pointer(address + 8 * number))
    return str(process.cache[key])


def type_name(process: Process, number: int) -> str | None:
    name = facts_of(process).names("ggml_type").get(number)
    return name and name.removeprefix(_TYPE_PREFIX)


class Node(NamedTuple):
    """A ggml_tensor's header. Sizes and strides are in ggml's order, innermost first."""

    address: int
    type: int
    buffer: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    op: int
    parameters: bytes
    flags: int
    sources: tuple[int, ...]  # 0 where one is absent
    viewed: int  # the tensor that owns its memory, or 0
    data: int
    name: str
    extra: int


def read_node(process: Process, address: int) -> Node:
    facts = facts_of(process)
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
        parameters=raw[facts["ggml_tensor.op_params"] : facts["ggml_tensor.flags"]],
        flags=member("flags", "i")[0],
        sources=member("src", f"{source_count}Q"),
        viewed=member("view_src", "Q")[0],
        data=member("data", "Q")[0],
        name=name.decode(errors="replace"),
        extra=member("extra", "Q")[0],
    )


def is_quantised(process: Process, node: Node) -> bool:
    name = type_name(process, node.type)
    return name is None or DTYPES[_DTYPES[name]].group > 1


def is_among_weights(process: Process, node: Node) -> bool:
    """Whether its buffer is marked as holding weights. No installed header says where that mark is."""
    key = "ggml buffer usage"
    if key not in process.cache:
        found = _LOADS_A_MEMBER.search(_code_of(process, "ggml_backend_buffer_get_usage"))
        process.cache[key] = found and (found[1] or found[2])[0]
    offset = process.cache[key]
    return bool(offset and node.buffer) and process.memory.integer(node.buffer + offset, 4) == _USAGE_WEIGHTS


def device_of(process: Process, node: Node) -> str | None:
    """A buffer starts with its back end's functions, and the process can read only the CPU's."""
    if not node.buffer:
        return None
    key = ("ggml buffer", process.memory.pointer(node.buffer + 8))  # get_base
    if key not in process.cache:
        module = process.module_at(key[1])
        found = OTHER_BACK_ENDS.match(module.name) if module else None
        process.cache[key] = found and found[1]
    device: str | None = process.cache[key]
    return device


def _copy_to_host(process: Debuggee, node: Node, view: TensorView) -> CopiedView:
    errand, (low, high) = errand_aside(process), view.byte_range()
    # The copy may outlast the header, if it times out.
    header = errand.data(process.memory.read(node.address, facts_of(process)["ggml_tensor."]))
    target = errand.reserve(high - low)
    errand.call(function_in(process, BASE_LIBRARY, "ggml_backend_tensor_get"), header, target, 0, high - low)
    return run_copy(process, errand, target, view, "ggml, which does not wait for work that is queued")


def node_view(process: Process, node: Node) -> TensorView:
    view = layout_of(process, node)
    if device := device_of(process, node):
        if device == "cuda" and not node.extra:  # one that is split among GPUs has no address
            raise on_cuda(view)
        raise OnDevice(device, lambda debuggee: _copy_to_host(debuggee, node, view))
    if node.buffer and node.extra:
        raise NotDense("ggml has repacked these weights for the CPU", "load the model with --no-repack")
    return view


def layout_of(process: Process, node: Node) -> TensorView:
    """In whatever memory holds it."""
    name = type_name(process, node.type)
    if min(node.sizes) < 0 or not 0 <= node.type < 256:
        raise garbage("ggml", node.address, "impossible type or sizes")
    if name is None:
        raise DbgextError(f"ggml type {node.type} is not supported", "read the result of a cast to F32")
    dtype = DTYPES[_DTYPES[name]]
    misfit = any(stride % dtype.size for stride in node.byte_strides)
    if misfit or (dtype.group > 1 and (node.byte_strides[0] != dtype.size or node.sizes[0] % dtype.group)):
        raise garbage("ggml", node.address, f"its strides do not fit {dtype}")
    if not node.data and 0 not in node.sizes:
        raise NotAllocated
    strides = [stride // dtype.size * dtype.group for stride in node.byte_strides]
    strides[0] //= dtype.group
    rank = max((axis + 1 for axis, size in enumerate(node.sizes) if size != 1), default=1)
    shape = node.sizes[:rank][::-1]
    return TensorView(node.data, shape, dtype, tuple(strides[:rank][::-1]), type_name="ggml_tensor")


ADAPTER = Adapter(
    ("ggml_tensor",),
    lambda process, address: node_view(process, read_node(process, address)),
)
RUNTIME = Runtime(
    libraries=r"libggml|libllama\.",
    version=version,
    ignores_caps=True,
    traced_in=r"libggml(-cpu.*|-base|-blas)?\.so",
    is_linked_into=lambda program: program.find("GGML_OP_NAME") is not None,
    python_packages="llama_cpp",
)
