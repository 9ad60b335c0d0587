"""ATen's operator schemas, and where they put tensors in a C++ call."""

from __future__ import annotations

import re
from typing import NamedTuple

from dbgext.native.arguments import Passing, assign_words, parameter_types
from dbgext.native.elf import ElfFile
from dbgext.support.demangle import demangle
from dbgext.support.errors import DbgextError
from dbgext.support.files import cached_json

_SCHEMA = re.compile(rb"(aten::)?([A-Za-z_]\w*)(?:\.(\w+))?\([ -~]*\) -> [ -~]+")
_ONE_WORD = re.compile(
    r"bool|long|c10::(SymInt|ScalarType|Layout|Device|MemoryFormat|QScheme|Storage)|signed char|at::Dimname|"
    r"std::optional<(bool|c10::(ScalarType|Layout|Device|MemoryFormat|SymInt)|at::Generator)>"
)
_TWO_WORDS = re.compile(r"c10::ArrayRef<|std::basic_string_view<|std::optional<long>|c10::Stream")
_THREE_WORDS = re.compile(r"c10::OptionalArrayRef<|std::optional<(c10::ArrayRef|std::basic_string_view)<")


class Parameter(NamedTuple):
    cxx_type: str
    word: int | None  # see assign_words
    is_written: bool


class Result(NamedTuple):
    kind: str  # "tensor", "reference", "list" or "other"
    offset: int


class Signature(NamedTuple):
    op: str
    tensors: list[Parameter]
    results: list[Result]
    is_view: bool


def _scan(file: ElfFile) -> dict[str, str]:
    """The library registers each operator from a string, so the schemas need no headers."""
    data, schemas, position = file.data, {}, 0
    while (position := data.find(b") -> ", position)) >= 0:
        start, position = data.rfind(b"\0", 0, position) + 1, data.find(b"\0", position)
        if found := _SCHEMA.fullmatch(data[start:position]):
            key = b"_".join(filter(None, found.group(2, 3))).decode()
            text = found[0].decode().removeprefix("aten::")
            if key not in schemas or (not found[1] and "Tensor" in text):
                schemas[key] = text
    return schemas


def load_schemas(file: ElfFile) -> dict[str, str]:
    """By the name of the operator's struct in at::_ops."""
    return dict(cached_json(f"facts/torch-schemas-{file.identity}", lambda: _scan(file)))


def _split(text: str) -> list[str]:
    return [
        item.strip() for item in re.findall(r"(?:\([^)]*\)|\[[^\]]*\]|[^,(\[])+", text) if item.strip(" *")
    ]


def _passing(cxx_type: str) -> Passing | None:
    if cxx_type in ("double", "std::optional<double>"):
        return Passing(int(cxx_type != "double"), 1)
    if _THREE_WORDS.match(cxx_type):
        return Passing(3, in_memory=True)
    return Passing(2) if _TWO_WORDS.match(cxx_type) else Passing(1) if _ONE_WORD.fullmatch(cxx_type) else None


def _results(returned: list[str]) -> list[Result]:
    """libstdc++ stores the members of a tuple in reverse."""
    results, offset = [], 0
    for item in reversed(returned):
        written = "!" in item
        kind = "other" if not item.startswith("Tensor") else "list" if "[]" in item else "tensor"
        results.append(Result("reference" if written and len(returned) > 1 else kind, offset))
        offset += 24 if kind == "list" else 8
    return results[::-1]


def signature_of(symbol: str, schemas: dict[str, str]) -> Signature:
    cxx = demangle(symbol)
    key = cxx.removeprefix("at::_ops::").partition("::call(")[0]
    schema = schemas.get(key)
    if schema is None:  # the linker stores a string that ends another one only once
        longer = next((name for name in schemas if name.endswith(key)), None)
        if longer is None:
            raise DbgextError(f"torch has no schema for {key}")
        schema = schemas[longer][len(longer) - len(key) :]
    head, _, tail = schema.rpartition(") -> ")
    op, _, declared = head.partition("(")
    returned = _split(tail[1:-1] if tail.startswith("(") else tail)
    in_memory = len(returned) > 1 or any(
        "[]" in item
        or (item.startswith(("Tensor", "Scalar ", "Sym")) and "!" not in item)
        or item == "Scalar"
        for item in returned
    )
    types = parameter_types(cxx)
    words = assign_words(types, _passing, taken=int(in_memory))
    tensors = [
        Parameter(cxx_type, word, "!" in item)
        for cxx_type, word, item in zip(types, words, _split(declared))
        if "at::Tensor" in cxx_type
    ]
    return Signature(op, tensors, _results(returned), is_view="(a" in tail and "!" not in tail)
