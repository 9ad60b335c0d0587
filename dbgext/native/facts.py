"""Offsets and constants of a framework's types.

They come from the program's debug info; else from the framework's installed headers, compiled once;
else from a table of known releases. Callers do not know which.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dbgext.native.process import Module, Process
from dbgext.support.debug_types import Type, find_field
from dbgext.support.errors import DbgextError
from dbgext.support.files import cached_json

_MISSING = -(1 << 31)
_COMPILERS = ("g++", "clang++", *(f"clang++-{version}" for version in range(30, 13, -1)))
_KNOWN_RELEASES = Path(__file__).with_name("known_releases.json")


@dataclass(frozen=True, eq=False)
class Schema:
    """What to find out about a framework.

    A query is `Type.member.member` for an offset, `Enum.Name` for a value, or `Type.` for a size.
    """

    name: str
    library: str  # a pattern for the file name of a library that its headers belong to
    headers: tuple[str, ...]
    queries: tuple[str, ...]
    version: Callable[[Module], str | None]
    flags: Callable[[Path], list[str]] = lambda include: []
    enums: frozenset[str] = frozenset()
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # headers that a release fails to ship
    include_folder: Callable[[Module], Path | None] | None = None


class Facts:
    def __init__(self, schema: Schema, values: Mapping[str, int]) -> None:
        self._schema = schema
        self.values = values
        self._names: dict[str, dict[int, str]] = {}
        for query, value in values.items():
            owner, _, name = query.partition(".")
            self._names.setdefault(owner, {})[value] = name

    def __contains__(self, query: str) -> bool:
        return query in self.values

    def __getitem__(self, query: str) -> int:
        try:
            return self.values[query]
        except KeyError:
            raise DbgextError(
                f"this {self._schema.name} release is not supported: it has no {query}",
                "see docs/runtimes.md for the releases that are",
            ) from None

    def names(self, enum: str) -> dict[int, str]:
        return self._names.get(enum, {})


def _from_type(owner: Type, path: str) -> int | None:
    """Raises LookupError when the debug info leaves out a type on the way."""
    if owner.kind == "enum":
        return owner.enumerators().get(path)
    if not path:
        return owner.size
    offset = 0
    for name in path.split("."):
        if not owner.fields():
            raise LookupError(name)
        member = find_field(owner, name)
        if member is None:
            return None
        offset, owner = offset + member.offset, member.type
    return offset


def _from_debug_info(process: Process, schema: Schema) -> dict[str, int | None]:
    types: dict[str, Type | None] = {}
    answers = {}
    for query in schema.queries:
        name, _, path = query.partition(".")
        if name not in types:
            types[name] = process.find_type(name)
        if owner := types[name]:
            with contextlib.suppress(LookupError):
                answers[query] = _from_type(owner, path)
    return answers


def stub_source(schema: Schema) -> str:
    """C++ whose assembly listing holds each answer; a member that is absent does not stop the rest."""
    lines = ["#include <cstddef>", *(f"#include <{header}>" for header in schema.headers)]
    for number, query in enumerate(schema.queries):
        name, _, path = query.partition(".")
        probe = f"T::{path}" if name in schema.enums else f"((T*)0)->{path}" if path else "T"
        answer = probe if name in schema.enums else f"offsetof(T, {path})" if path else "sizeof(T)"
        lines += [
            f"template <class T, int = sizeof({probe})>",
            f"constexpr long q{number}(int) {{ return (long){answer}; }}",
            f"template <class T> constexpr long q{number}(long) {{ return {_MISSING}L; }}",
            f"constexpr long v{number} = q{number}<{name}>(0);",
            f'void f{number}() {{ asm("# fact {number} %0" :: "n"(v{number})); }}',
        ]
    return "\n".join(lines) + "\n"


def find_compiler() -> str | None:
    return next(filter(None, map(shutil.which, _COMPILERS)), None)


def compile_facts(schema: Schema, include: Path) -> dict[str, int]:
    compiler = find_compiler()
    if compiler is None:
        raise DbgextError("no C++ compiler is installed")
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in schema.stand_ins.items():
            Path(scratch, name).write_text(text)
        command = [compiler, "-xc++", "-", "-S", "-o-", "-w", "-fno-access-control", f"-I{scratch}"]
        command += [f"-I{include}", *schema.flags(include)]
        done = subprocess.run(command, input=stub_source(schema), capture_output=True, text=True)
    # GDB may reap the compiler itself, which hides the exit status.
    answers = re.findall(r"# fact (\d+) [$#]?(-?\d+)", done.stdout)
    if len(answers) != len(schema.queries):
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise DbgextError(f"its headers do not compile ({errors[0][-200:] if errors else 'no output'})")
    return {schema.queries[int(number)]: int(value) for number, value in answers if int(value) != _MISSING}


def headers_beside(module: Module, header: str) -> Path | None:
    folders = [parent / "include" for parent in Path(os.path.realpath(module.path)).parents][1:3]
    return next((folder for folder in folders if (folder / header).is_file()), None)


def _from_headers(schema: Schema, module: Module) -> dict[str, int]:
    def compile_them() -> dict[str, int]:
        find = schema.include_folder or (lambda module: headers_beside(module, schema.headers[0]))
        include = find(module)
        if include is None:
            raise DbgextError(f"its headers are not installed beside {module.name}")
        return compile_facts(schema, include)

    digest = hashlib.sha256(stub_source(schema).encode()).hexdigest()[:12]
    return dict(cached_json(f"facts/{schema.name}-{module.file.identity}-{digest}", compile_them))


def known_facts(schema: Schema, version: str | None) -> dict[str, int] | None:
    releases: dict[str, dict[str, int]] = json.loads(_KNOWN_RELEASES.read_text())
    return releases.get(f"{schema.name} {version}")


def _without_debug_info(process: Process, schema: Schema) -> dict[str, int]:
    module = process.module_named(schema.library)
    if module is None:
        raise DbgextError(f"the program has not loaded {schema.name}", "check --as")
    try:
        return _from_headers(schema, module)
    except DbgextError as error:
        version = schema.version(module)
        known = known_facts(schema, version) if process.architecture == "x86_64" else None
        if known is not None:
            return known
        raise DbgextError(
            f"cannot lay out the types of {schema.name} {version or '(unknown release)'}: "
            f"it has no debug info and {error.cause}",
            "install g++ and the framework's headers, or use a build with debug info",
        ) from None


def facts_for(process: Process, schema: Schema) -> Facts:
    if schema not in process.cache:
        answers = _from_debug_info(process, schema)
        if len(answers) < len(schema.queries):
            try:
                answers = {**_without_debug_info(process, schema), **answers}
            except DbgextError:
                if not answers:
                    raise
        process.cache[schema] = Facts(schema, {key: n for key, n in answers.items() if n is not None})
    facts: Facts = process.cache[schema]
    return facts
