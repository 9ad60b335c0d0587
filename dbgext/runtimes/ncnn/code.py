"""Finding ncnn's executor in a build that has neither symbols nor exports."""

from __future__ import annotations

import bisect
import collections
import re
import struct
from typing import NamedTuple

from dbgext.native.elf import PT_GNU_EH_FRAME, PT_LOAD, ElfFile, segments_of
from dbgext.native.process import Module
from dbgext.support.files import cached_json

_SYMBOL = r"_ZNK4ncnn10NetPrivate16do_forward_layerEPKNS_5LayerERSt6vectorINS_{}E.*"
_VIRTUAL_CALL = re.compile(rb"\xff[\x50-\x53\x55-\x57]([\x30-\x78])")  # call *offset(%register)
# Where Layer's vtable has its four kinds of forward for a Mat, and for a VkMat in later and earlier releases.
_CPU_SLOTS = [{0x30, 0x38, 0x40, 0x48}]
_GPU_SLOTS = [{0x58, 0x60, 0x68, 0x70}, {0x58, 0x60, 0x78}]
_CALL_OR_JUMP = re.compile(rb"[\xe8\xe9](?=(....))", re.DOTALL)
_SAME_SOURCE_FILE = 1 << 18  # bytes of code


class Executor(NamedTuple):
    """Candidates for NetPrivate::do_forward_layer. Their arguments tell which is the real one."""

    on_cpu: list[int]
    on_gpu: list[int]


class _Code:
    def __init__(self, file: ElfFile) -> None:
        segments = segments_of(file.data)
        text = max(
            (each for each in segments if each.type == PT_LOAD and each.flags & 1), key=lambda s: s.size
        )
        self.start, self.data = text.address, file.data[text.offset : text.offset + text.file_size]
        self.functions: list[int] = []
        for table in (each for each in segments if each.type == PT_GNU_EH_FRAME):
            (count,) = struct.unpack_from("<I", file.data, table.offset + 8)
            rows = file.data[table.offset + 12 : table.offset + 12 + 8 * count]
            self.functions = [table.address + start for start, _ in struct.iter_unpack("<ii", rows)]

    def function_at(self, position: int) -> range:
        row = bisect.bisect_right(self.functions, self.start + position)
        return range(*self.functions[row - 1 : row + 1]) if 0 < row < len(self.functions) else range(0)


def _candidates(file: ElfFile) -> list[list[int]]:
    named = [
        sorted({each.address for each in file.matching(_SYMBOL.format(kind)) if "cold" not in each.name})
        for kind in ("3Mat", "5VkMat")
    ]
    if named[0]:
        return named
    code, slots = _Code(file), collections.defaultdict(set)
    for found in _VIRTUAL_CALL.finditer(code.data):
        slots[code.function_at(found.start()).start].add(found[1][0])
    return [
        [start for start, used in slots.items() if start and any(used >= each for each in wanted)]
        for wanted in (_CPU_SLOTS, _GPU_SLOTS)
    ]


def find_executor(module: Module) -> Executor:
    found = cached_json(f"ncnn/{module.file.identity}", lambda: _candidates(module.file))
    return Executor(*([address + module.bias for address in each] for each in found))


def callers_of(module: Module, function: int) -> list[range]:
    """The code of NetPrivate::forward_layer, which calls itself for each layer that has yet to run."""
    code = _Code(module.file)
    target = function - module.bias - code.start
    nearby = _CALL_OR_JUMP.finditer(code.data, max(target - _SAME_SOURCE_FILE, 0), target + _SAME_SOURCE_FILE)
    found = {
        code.function_at(each.start())
        for each in nearby
        if each.end() + 4 + int.from_bytes(each[1], "little", signed=True) == target
    }
    return [range(each.start + module.bias, each.stop + module.bias) for each in found]
