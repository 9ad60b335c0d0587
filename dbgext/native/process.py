"""Process: a program's memory, libraries and dynamic types."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dbgext.native.elf import MAGIC, PT_LOAD, ElfFile, Segment, Symbol, segments_of
from dbgext.support.debug_types import Type
from dbgext.support.demangle import demangle, demangle_type
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.places import Place
from dbgext.support.procfs import read_proc
from dbgext.tensor.memory import Memory

_FILE_START = re.compile(rb"^(\w+)-\w+ r..p 0{8} \S+ \d+ +(/.*)\n(?=.{0,36} ...p)", re.MULTILINE)
_HEADER_BYTES = 1024  # the program headers, and usually the build id


@dataclass(eq=False)
class Module:
    """An executable or a library in memory."""

    path: str
    start: int
    header: bytes = field(repr=False)
    local_path: str = ""

    def __post_init__(self) -> None:
        self.name = os.path.basename(self.path)
        self.segments: list[Segment] = segments_of(self.header)
        loaded = [segment for segment in self.segments if segment.type == PT_LOAD]
        self.bias = self.start - (loaded[0].address - loaded[0].offset)
        self.end = self.bias + max(segment.address + segment.size for segment in loaded)

    @property
    def is_program(self) -> bool:
        """The user's own executable, rather than a library or Python."""
        return not re.search(r"\.so\b|^python", self.name)

    @cached_property
    def file(self) -> ElfFile:
        file = ElfFile(self.local_path or self.path)
        headers = 64 + 56 * len(self.segments)
        build_id = bytes.fromhex(file.build_id or "")
        same_build = (build_id in self.header) == (build_id in file.data[:_HEADER_BYTES])
        if file.data[64:headers] != self.header[64:headers] or not same_build:
            raise DbgextError(f"{self.path} is not the file that the program loaded", "restart the program")
        return file

    def _moved(self, symbol: Symbol) -> Symbol:
        return symbol._replace(address=symbol.address + self.bias)

    def find(self, name: str) -> int | None:
        symbol = self.file.find(name)
        return symbol.address + self.bias if symbol else None

    def matching(self, pattern: str) -> list[Symbol]:
        return [self._moved(symbol) for symbol in self.file.matching(pattern)]

    def symbol_at(self, address: int) -> Symbol | None:
        try:
            symbol = self.file.symbol_at(address - self.bias)
        except DbgextError:
            return None
        return self._moved(symbol) if symbol else None


def _distinct(mapped: list[Module]) -> list[Module]:
    """A small library's later segments begin in its first page, so its header is in memory several times."""
    modules, repeats = [], set()
    for module in mapped:
        if (module.path, module.start) not in repeats:
            modules.append(module)
            loaded = (each for each in module.segments if each.type == PT_LOAD)
            repeats |= {(module.path, module.bias + each.address - each.offset) for each in loaded}
    return modules


def local_modules(pid: int) -> list[Module]:
    """Of a process on this machine that has no debugger. Empty if it cannot be read."""
    modules = []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, name in _FILE_START.findall(read_proc(pid, "maps")):
            path = os.fsdecode(name)
            with contextlib.suppress(OSError, struct.error, IndexError):
                if (header := os.pread(memory.fileno(), _HEADER_BYTES, int(start, 16))).startswith(MAGIC):
                    modules.append(Module(path, int(start, 16), header, f"/proc/{pid}/root{path}"))
    return _distinct(modules)


class Process(ABC):
    """Valid for one program image: until it exits or calls exec."""

    debugger: str | None = None  # the name of the one that shows it

    def __init__(self, pid: int, memory: Memory, is_local: bool = True) -> None:
        self.pid = pid
        self.memory = memory
        self.is_local = is_local
        self.cache: dict[object, Any] = {}  # for what other modules work out once for a process
        self._files: dict[tuple[int, str], Module | None] | None = None
        self._classes: dict[int, str | None] = {}

    @property
    def architecture(self) -> str:
        """Such as x86_64 or aarch64."""
        return os.uname().machine

    @abstractmethod
    def write(self, address: int, data: bytes) -> None:
        """Change the memory of a program that is about to resume."""

    @abstractmethod
    def places(self, pc: int) -> list[Place]:
        """Return the functions around an address, inlined ones first. There is always at least one."""

    def find_type(self, name: str) -> Type | None:
        """Return a type that the debug info defines in full, if there is a reader for that."""
        return None

    def _loaded_files(self) -> list[tuple[int, str]]:
        with open(f"/proc/{self.pid}/maps", "rb") as maps:
            starts = _FILE_START.findall(maps.read())
        return [(int(start, 16), os.fsdecode(path)) for start, path in starts]

    def _open_module(self, start: int, path: str) -> Module | None:
        try:
            header = self.memory.read(start, _HEADER_BYTES)
            if not header.startswith(MAGIC):
                return None
            # The path may be one inside the program's container.
            local_path = f"/proc/{self.pid}/root{path}" if self.is_local and not os.path.exists(path) else ""
            return Module(path.removesuffix(" (deleted)"), start, header, local_path)
        except (UnreadableMemory, struct.error, IndexError):
            return None

    def refresh_modules(self) -> None:
        known = self._files or {}
        self._files = {
            key: known[key] if key in known else self._open_module(*key) for key in self._loaded_files()
        }
        self._modules = _distinct([module for module in self._files.values() if module])

    def forget_code(self) -> None:
        """After a library is unloaded, its addresses may come to mean something else."""
        self._classes.clear()
        self.cache = {key: value for key, value in self.cache.items() if not isinstance(key, tuple)}

    @property
    def modules(self) -> list[Module]:
        if self._files is None:
            self.refresh_modules()
        return self._modules

    def module_named(self, pattern: str) -> Module | None:
        return next((module for module in self.modules if re.match(pattern, module.name)), None)

    def module_at(self, address: int) -> Module | None:
        return next((module for module in self.modules if module.start <= address < module.end), None)

    def function_at(self, pc: int) -> str | None:
        module = self.module_at(pc)
        symbol = module.symbol_at(pc) if module else None
        return demangle(symbol.name) if symbol else None

    def class_at(self, address: int) -> str | None:
        """The dynamic type of a polymorphic C++ object, from its RTTI; None if there is none there."""
        try:
            vtable = self.memory.pointer(address)
            if vtable not in self._classes:
                self._classes[vtable] = None
                offset_to_top, type_info = self.memory.unpack("qQ", vtable - 16)
                if offset_to_top == 0:
                    mangled = self.memory.c_string(self.memory.pointer(type_info + 8)).removeprefix("*")
                    self._classes[vtable] = demangle_type(mangled) if len(mangled) > 1 else None
            return self._classes[vtable]
        except UnreadableMemory:
            return None
