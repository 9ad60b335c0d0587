"""Operator schemas, such as `add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)`."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from dbgext.native.elf import ElfFile
from dbgext.support.errors import DbgextError
from dbgext.support.files import cached_json

_SCHEMA = re.compile(rb"(aten::)?([A-Za-z_]\w*)(?:\.(\w+))?\([ -~]*\) -> [ -~]+")


class Argument(NamedTuple):
    name: str
    type: str  # without its alias annotation, as in "Tensor?[]"
    is_written: bool = False
    is_aliased: bool = False


class OperatorSchema(NamedTuple):
    op: str  # without "aten::"
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]

    @property
    def may_return_a_view(self) -> bool:
        return any(each.is_aliased for each in self.returns) and not any(
            each.is_written for each in self.returns
        )


def _arguments(text: str) -> tuple[Argument, ...]:
    found = []
    for item in re.findall(r"""(?:\([^)]*\)|\[[^\]]*\]|"[^"]*"|'[^']*'|[^,(\["'])+""", text):
        if declared := item.partition("=")[0].strip(" *"):
            kind, _, name = re.sub(r"\(.*\)", "", declared).partition(" ")
            found.append(Argument(name, kind, "!" in declared, "(" in declared))
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def parse_schema(text: str) -> OperatorSchema:
    head, _, tail = text.removeprefix("aten::").rpartition(") -> ")
    op, _, declared = head.partition("(")
    return OperatorSchema(op, _arguments(declared), _arguments(tail[1:-1] if tail.startswith("(") else tail))


def _scan(file: ElfFile) -> dict[str, str]:
    """The library registers each operator from a string, so the schemas need no headers."""
    data, schemas, position = file.data, {}, 0
    while (position := data.find(b") -> ", position)) >= 0:
        start, position = data.rfind(b"\0", 0, position) + 1, data.find(b"\0", position)
        if found := _SCHEMA.fullmatch(data[start:position]):
            key = b"_".join(filter(None, found.group(2, 3))).decode()
            text = found[0].decode().removeprefix("aten::")
            if "c10d.ProcessGroup" in text:
                schemas[f"c10d::{key}"] = f"c10d::{text}"
            elif key not in schemas or (not found[1] and "Tensor" in text):
                schemas[key] = text
    return schemas


def load_schemas(file: ElfFile) -> dict[str, str]:
    """By the name of the operator's struct in at::_ops."""
    return dict(cached_json(f"facts/torch-operators-{file.identity}", lambda: _scan(file)))


def schema_named(key: str, schemas: dict[str, str]) -> OperatorSchema:
    if key in schemas:
        return parse_schema(schemas[key])
    # The linker stores a string that ends another one only once.
    longer = next((name for name in schemas if name.endswith(key)), None)
    if longer is None:
        raise DbgextError(f"torch has no schema for {key}")
    return parse_schema(schemas[longer][len(longer) - len(key) :])
