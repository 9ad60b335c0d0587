"""Library: one build of OpenVINO in a process, with its strings, element types and objects."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.values.adapter import NotDense
from dbgext.native.process import Module
from dbgext.native.rtti import bases_of
from dbgext.native.stl import STRING_SIZE, vector_items
from dbgext.runtimes.openvino.files import CORE
from dbgext.runtimes.openvino.paper import Paper
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType

SHARED_POINTER = 16
FIRST_METHOD = 2  # the slot after a virtual destructor's two
# ov::element::Type_t from `boolean` on, with the bits of each. What comes before it differs among releases.
_ELEMENTS = (
    ("bool", 8), ("bfloat16", 16), ("float16", 16), ("float32", 32), ("float64", 64), ("int4", 4),
    ("int8", 8), ("int16", 16), ("int32", 32), ("int64", 64), ("u1", 1), ("uint2", 2), ("u3", 3),
    ("uint4", 4), ("u6", 6), ("uint8", 8), ("uint16", 16), ("uint32", 32), ("uint64", 64), ("nf4", 4),
    ("float8_e4m3fn", 8), ("float8_e5m2", 8), ("string", None), ("float4_e2m1fn", 4), ("float8_e8m0fnu", 8),
)  # fmt: skip
_LONGEST_STRING = 1 << 20
_OLD_STRING_LENGTH = -24  # from its text
_POINTERS = range(1 << 16, 1 << 47)


class Unrecognised(DbgextError):
    """A private layout that is not as expected. The cause names what was looked for."""


class Library:
    """Its methods raise DbgextError for memory that does not hold what they expect."""

    def __init__(self, process: Debuggee, core: Module) -> None:
        self.process, self.memory, self.core = process, process.memory, core
        self._has_old_strings = core.find("_ZNK2ov4Node17get_friendly_nameEv") is not None
        self.string_size = 8 if self._has_old_strings else STRING_SIZE
        self._bases: dict[int, dict[str, int]] = {}
        self._exports: dict[str, int] = {}

    @staticmethod
    def of(process: Debuggee) -> Library:
        key = ("openvino library",)
        if key not in process.cache:
            core = process.module_named(CORE)
            if core is None:
                raise DbgextError("the program has not loaded libopenvino.so", "check --as")
            process.cache[key] = Library(process, core)
        library: Library = process.cache[key]
        return library

    def export(self, pattern: str) -> int:
        """Return the address of a symbol whose mangled name matches."""
        if pattern not in self._exports:
            found = self.core.matching(pattern)
            if not found:
                raise Unrecognised(f"export {pattern}")
            self._exports[pattern] = found[0].address
        return self._exports[pattern]

    def call(self, pattern: str, *arguments: int) -> int:
        """Return what an exported function would return."""
        return Paper(self.process).result(self.export(pattern), *arguments)

    def method(self, instance: int, slot: int) -> int:
        return self.memory.pointer(self.memory.pointer(instance) + 8 * slot)

    def call_method(self, instance: int, slot: int) -> int:
        """Return what a virtual function would return."""
        return Paper(self.process).result(self.method(instance, slot), instance)

    def string(self, address: int) -> str:
        text, length = self.memory.unpack("QQ", address)
        if self._has_old_strings:
            length, room = self.memory.unpack("QQ", text + _OLD_STRING_LENGTH)
        else:
            room = 15 if text == address + 16 else self.memory.pointer(address + 16)
        if (
            not length <= room <= _LONGEST_STRING
            or (data := self.memory.read(text, length + 1)).find(0) != length
        ):
            raise Unrecognised("layout of a string")
        return data[:-1].decode(errors="replace")

    def numbers(self, vector: int) -> tuple[int, ...]:
        """Return the items of a std::vector of sizes or pointers."""
        items = vector_items(self.memory, vector, 8)
        return self.memory.unpack(f"{len(items)}Q", items.start) if items else ()

    def bases(self, instance: int) -> dict[str, int]:
        """Return where an object's class and each of its bases begin, or nothing if it is no object."""
        try:
            if instance not in _POINTERS or (table := self.memory.pointer(instance)) not in _POINTERS:
                return {}
            if table not in self._bases and self.process.module_at(table):
                self._bases[table] = {}
                to_top, type_info = self.memory.unpack("qQ", table - 16)
                found = bases_of(self.memory, type_info, instance + to_top)
                self._bases[table] = {name: address - instance for name, address in found}
            return self._bases.get(table, {})
        except DbgextError:
            return {}

    def class_of(self, instance: int) -> str:
        return next(iter(self.bases(instance)), "")

    def words(self, address: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield the offset and value of each word that could be a pointer."""
        for offset in range(0, size, 8):
            try:
                word = self.memory.pointer(address + offset)
            except DbgextError:
                return
            if word in _POINTERS and word % 8 == 0:
                yield offset, word

    def member(self, instance: int, size: int, base: str) -> tuple[int, int]:
        """Return the offset and value of an object's first pointer to a class, within `size` bytes."""
        for offset, word in self.words(instance, size):
            if base in self.bases(word):
                return offset, word
        raise Unrecognised(f"place for an {base} in {self.class_of(instance) or 'its owner'}")

    def objects(self, vector: int) -> tuple[int, ...]:
        """Return what a vector of shared or weak pointers points to."""
        vector_items(self.memory, vector, SHARED_POINTER)
        return self.numbers(vector)[::2]

    def lists(self, instance: int, size: int, base: str) -> Iterator[tuple[int, ...]]:
        """Yield each of an object's vectors of shared pointers to a class, but for the empty ones."""
        for offset, first in self.words(instance, size):
            try:
                _, end, limit = self.memory.unpack("QQQ", instance + offset)
                if first < end <= limit and base in self.bases(self.memory.pointer(first)):
                    found = self.objects(instance + offset)
                    if all(base in self.bases(each) for each in found):
                        yield found
            except DbgextError:
                continue

    @functools.cached_property
    def friendly_name(self) -> int:
        """Its offset in an ov::Node, which the getter tells for a made-up one whose strings are not empty."""
        paper = Paper(self.process)
        node = paper.made_up(*[paper.made_up(1, 1, 1) - _OLD_STRING_LENGTH] * 64)
        return paper.result(self.export(r"_ZNK2ov4Node17get_friendly_name(B5cxx11)?Ev"), node) - node

    def _bits(self, number: int) -> int:
        paper = Paper(self.process)
        return paper.result(self.export("_ZNK2ov7element4Type8bitwidthEv"), paper.made_up(number))

    @functools.cached_property
    def _elements(self) -> dict[int, str]:
        for first in (1, 2):
            if all(bits in (None, self._bits(first + n)) for n, (_, bits) in enumerate(_ELEMENTS[:20])):
                return {first + n: name for n, (name, _) in enumerate(_ELEMENTS)}
        raise Unrecognised("numbering of element types")

    def element_name(self, number: int) -> str:
        return self._elements.get(number, f"number {number}")

    def dtype(self, number: int) -> DType:
        name = self.element_name(number)
        if name == "string":
            raise NotDense("a tensor of strings has no numbers", "read the node that converts them")
        if name not in DTYPES:
            raise DbgextError(f"OpenVINO's element type {name} is not supported", "read its Convert's result")
        return DTYPES[name]
