"""Vector registers, and the vectors that a compiler keeps in them, as tensors."""

from __future__ import annotations

import re

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.spaces import REGISTER, address_in
from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.devices import CopiedView
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType, dtype_named
from dbgext.tensor.memory import BufferMemory

_NAMES = {
    "x86_64": r"\$[xyz]mm\d+(\.v\d+_(b?float\d*|half|double|int(8|16|32|64)))?",
    "aarch64": r"\$[vqz]\d+",
}
_X86_BYTES = {"x": 16, "y": 32, "z": 64}
# Moves, shuffles and logic also end in ps or pd, but compilers use them for lanes of any type.
_X86_ARITHMETIC = re.compile(
    r"v?(?:(?:h?add|h?sub|addsub|mul|div|min|max|sqrt|rsqrt\d*|rcp\d*|round|rndscale|scalef|dp|cmp\w*|u?comi"
    r"|fn?m\w+\d{3})[ps]([hsd])|cvtt?[ps]([hsd])2\w+) "
)
_ARM_ARITHMETIC = re.compile(r"f(?!mov)\w+ .*\b(?:v\d+\.\d+([hsd])|([hsd])\d+)\b")
_LANES = {"h": "float16", "s": "float32", "d": "float64"}
_ADDRESS = address_in(
    REGISTER, 0
)  # no process can read it, so a copy is never taken for the program's memory


def held(data: bytes, shape: tuple[int, ...], dtype: DType, name: str, note: str = "") -> CopiedView:
    memory = BufferMemory(data, _ADDRESS)
    return CopiedView(
        _ADDRESS, shape, dtype, allocation_size=len(data), type_name=name, note=note, memory=memory
    )


def is_vector_register(process: Debuggee, text: str) -> bool:
    return text.startswith("$") and re.fullmatch(_NAMES.get(process.architecture, ""), text) is not None


def register_view(process: Debuggee, text: str, dtype: DType | None) -> CopiedView:
    """Without a dtype, the lanes are those that the thread's next instruction computes with."""
    host, note = process.host, ""
    text, _, lanes = text.partition(".")  # GDB's spelling, as in $ymm0.v8_float
    dtype = dtype or (dtype_named(lanes.partition("_")[2]) if lanes else None)
    try:
        host.evaluate(text)
    except DbgextError:
        raise DbgextError(f"this processor has no register {text}", "check its name") from None
    thread = host.current_thread()
    data = thread.wide_register(text[1:])[: _X86_BYTES.get(text[1]) if "mm" in text else None]
    if dtype is None:
        instruction = host.instruction(thread.register("pc")).text
        found = (_X86_ARITHMETIC if "mm" in text else _ARM_ARITHMETIC).match(instruction)
        if found is None:
            raise DbgextError(
                f"{text} does not say what its lanes are", "add --dtype, such as f32, f64 or i8"
            )
        dtype, note = DTYPES[_LANES[found[1] or found[2]]], f"lanes as {instruction.split()[0]} reads them"
    if len(data) % dtype.size:
        raise DbgextError(
            f"the {len(data)} bytes of {text} are not whole {dtype} lanes", "give another --dtype"
        )
    return held(data, (len(data) // dtype.size * dtype.group,), dtype, "register", note)


def held_view(value: Value) -> CopiedView:
    """Return the view of an array that is not in memory."""
    shape, _, element = cxx.array_layout(value.type)
    return held(value.contents(), shape, cxx.dtype_of(element, "the array"), "array")
