"""Writes a GPU's core dump, as cudacoredump.h lays it out, so that cuda-gdb has a kernel to look at.

The dump has one block with one warp. Its threads differ only in their local memory.
"""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

from harness import need_dependency

CODE, VARIABLES, CONSTANTS = 0x7F0010000000, 0x7F0020000000, 0x7F0030000000
SHARED_WINDOW, LOCAL_WINDOW = 0x7F0100000000, 0x7F0200000000
STACK = 0xFFFC00  # in local memory
_SECTION, _SYMBOL, _RELOCATION = (
    struct.Struct("<IIQQQQIIQQ"),
    struct.Struct("<IBBHQQ"),
    struct.Struct("<QIIq"),
)
_SYMBOL_TABLE, _STRINGS, _RELOCATIONS = 2, 3, 4
_ADDRESSES = (2, 4)  # R_CUDA_64 and R_CUDA_G64
_KINDS = {
    "global": 2, "local": 3, "shared": 4, "regs": 5, "elfimg": 6, "relfimg": 7, "devtbl": 9, "ctxtbl": 10,
    "smtbl": 11, "gridtbl": 12, "ctatbl": 13, "wptbl": 14, "lntbl": 15, "modtbl": 16, "pred": 17, "param": 18,
    "uregs": 19, "upred": 20, "cbankstbl": 21,
}  # fmt: skip
_GRID = _CONTEXT = _MODULE = 1
REGISTERS = 255


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def compiled(source: Path) -> bytes:
    """Return the cubin that NVRTC makes for an H100, with debug info."""
    folder = need_dependency("nvrtc") / "site-packages/nvidia/cu13/lib"
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    nvrtc, program, size = ctypes.CDLL(str(folder / "libnvrtc.so.13")), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), bytes(source), 0, None, None)
    assert not nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(b"-G", b"-arch=sm_90"))
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin.raw


def _loaded(cubin: bytes) -> bytes:
    """Return a cubin with its one kernel and its variables placed, as the driver would place them."""
    image = bytearray(cubin)
    (first,), (count, names) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<HH", image, 60)
    sections = [Section(*_SECTION.unpack_from(image, first + n * _SECTION.size)) for n in range(count)]
    bases, code = {}, CODE
    for number, section in enumerate(sections):
        name = cubin[sections[names].offset + section.name :].partition(b"\0")[0]
        if name.startswith(b".text."):
            code += 0x10000
            bases[number] = CODE if name == b".text.kernel" else code
        elif name == b".nv.global":
            bases[number] = VARIABLES
        elif name == b".nv.constant3":
            bases[number] = CONSTANTS
        _SECTION.pack_into(
            image, first + number * _SECTION.size, *section._replace(address=bases.get(number, 0))
        )
    table, addresses = next(each for each in sections if each.kind == _SYMBOL_TABLE), []
    for at in range(table.offset, table.offset + table.size, _SYMBOL.size):
        *start, home, value, size = _SYMBOL.unpack_from(image, at)
        addresses.append(value + bases.get(home, 0))
        _SYMBOL.pack_into(image, at, *start, home, addresses[-1], size)
    for section in (each for each in sections if each.kind == _RELOCATIONS):
        for at, kind, symbol, addend in _RELOCATION.iter_unpack(cubin[section.offset :][: section.size]):
            if kind in _ADDRESSES:
                struct.pack_into("<Q", image, sections[section.info].offset + at, addresses[symbol] + addend)
    return bytes(image)


class _Dump:
    def __init__(self) -> None:
        self._names, self._body, self._sections = b"\0", b"", [bytes(_SECTION.size)]

    def add(self, name: str, *entries: bytes, parent: int = 0, row: int = 0, address: int = 0) -> int:
        """Add a section that belongs to one row of its parent's table, and return its number."""
        kind = 0x80000000 + _KINDS[name] if name in _KINDS else _STRINGS
        start, self._names = (
            len(self._names),
            self._names + f"{'.cudbg' * (name in _KINDS)}.{name}\0".encode(),
        )
        data = b"".join(entries) or self._names
        place = (64 + len(self._body), len(data))
        self._sections.append(_SECTION.pack(start, kind, 0, address, *place, parent, row, 8, len(entries[0])))
        self._body += data + bytes(-len(data) % 8)
        return len(self._sections) - 1

    def finished(self) -> bytes:
        names = self.add("shstrtab", b"")
        fields = (4, 0xBE, 1, 0, 0, 64 + len(self._body), 0, 64, 0, 0, _SECTION.size, names + 1, names)
        header = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1\x33\7", *fields)
        return b"".join([header, self._body, *self._sections])


def core_dump(
    cubin: bytes,
    pc: int,
    parameters: bytes,
    registers: bytes,
    shared: bytes,
    stacks: list[bytes],
    allocations: dict[int, bytes],
) -> bytes:
    """`pc` counts from the kernel's start. There is a thread for each stack."""
    dump, threads, pack = _Dump(), len(stacks), struct.pack
    dump.add("strtab", b"\0H100\0sm_90\0")
    for address, contents in allocations.items():
        dump.add("global", contents, address=address)
    device = dump.add("devtbl", pack("<3Q14I", 1, 1, 6, 0, 0, 0, 1, 64, 32, REGISTERS, 8, 9, 0, 16, 0, 63, 8))
    context = dump.add("ctxtbl", pack("<4Q2I", _CONTEXT, SHARED_WINDOW, LOCAL_WINDOW, 0, 0, 1), parent=device)
    module = dump.add("modtbl", pack("<Q", _MODULE), parent=context)
    dump.add("elfimg", cubin, parent=module)
    dump.add("relfimg", _loaded(cubin), parent=module)
    launch = (_GRID, _CONTEXT, 1, CODE, _MODULE, 0, 0x210, 0, 0, 2, REGISTERS, 1, 1, 1, threads, 1, 1, 0, 1)
    grid = dump.add("gridtbl", pack("<7Q12I", *launch), parent=device)
    dump.add("param", parameters, parent=grid)
    processor = dump.add("smtbl", bytes(48), parent=device)
    block = dump.add("ctatbl", pack("<Q4I", _GRID, 0, 0, 0, 0), parent=processor)
    dump.add("shared", shared, parent=block)
    lanes = (1 << threads) - 1
    warp = dump.add("wptbl", pack("<Q8I", 0, 0, lanes, lanes, 1, 0, 0, REGISTERS, 0), parent=block)
    dump.add("uregs", bytes(4 * 63), parent=warp)
    dump.add("upred", bytes(4 * 8), parent=warp)
    rows = [pack("<2Q8I", CODE + pc, pc, n, n, 0, 0, 0, 0, 0, 0) for n in range(threads)]
    table = dump.add("lntbl", *rows, parent=warp)
    for number, stack in enumerate(stacks):
        dump.add("regs", registers, parent=table, row=number)
        dump.add("pred", bytes(4 * 8), parent=table, row=number)
        dump.add("local", stack, parent=table, row=number, address=STACK)
    return dump.finished()
