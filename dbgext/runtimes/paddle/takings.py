"""The native methods through which a Paddle program takes a tensor's values out."""

from __future__ import annotations

import itertools
import re

from dbgext.native.process import Process

HANDING_OUT = re.compile(
    r"/paddle/(base/dygraph/(tensor_patch_methods|math_op_patch)\.py:|tensor/to_string\.py:"
    r"|tensor/manipulation\.py:tolist$|framework/io\.py:|utils/decorator_utils\.py:"
    r"|base/(framework\.py:__(impl|str|repr)__$|wrapped_decorator\.py:))"
)
_TABLE, _ENTRY_SIZE = "_ZN6paddle6pybind16variable_methodsE", 32  # of PyMethodDef
_METHODS = ("numpy", "_getitem_from_offset")  # the second is behind `item`


def taking_methods(process: Process) -> list[int]:
    """Return their addresses. They have no symbols, but their table has, and is filled once Python runs."""
    bindings = (each for each in process.modules if each.name == "libpaddle.so")
    table, memory = next(filter(None, (each.find(_TABLE) for each in bindings)), None), process.memory
    if table is None:
        return []
    entries = (memory.unpack("QQ", at) for at in itertools.count(table, _ENTRY_SIZE))
    listed = itertools.takewhile(lambda entry: entry[0], entries)
    return [function for name, function in listed if memory.c_string(name) in _METHODS]
