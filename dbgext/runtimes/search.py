"""Finding the tensors of a frame: in its variables and what they hold, or else in its registers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dbgext.errors import DbgextError, printable
from dbgext.host.values import Type, Value
from dbgext.native.demangle import template_name
from dbgext.native.process import Process
from dbgext.native.python import python_of
from dbgext.native.python_objects import class_names
from dbgext.native.stack import convention_of
from dbgext.runtimes import cxx
from dbgext.runtimes.expressions import check_frame
from dbgext.runtimes.libraries import python
from dbgext.runtimes.resolve import ViewFlags, adapter_for, apply_flags, library_at, locate, view_as
from dbgext.tensor.view import TensorView

MAX_DEPTH, MAX_VALUES = 6, 20_000
_MAX_NAMED = 8
_OPEN_TEMPLATES = ("std::pair",)  # the other standard classes have only private members


class Found(NamedTuple):
    name: str
    view: Callable[[], TensorView]  # raises for a tensor that cannot be read


def _raise(error: DbgextError) -> TensorView:
    raise error


def _holds_numbers(element: Type) -> bool:
    _, dtype, innermost = cxx.array_layout(element)
    return dtype is not None and innermost.names[-1] != "char" and innermost.kind != "enum"


def _naming(what: str, names: list[str]) -> list[str]:
    more = ", ..." if len(names) > _MAX_NAMED else ""
    return [printable(f"{what}: {', '.join(names[:_MAX_NAMED])}{more}")] if names else []


class FrameSearch:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._seen: set[tuple[int, str]] = set()
        self._values = self._found = 0
        self._shapeless: list[str] = []
        self._unopened: list[str] = []

    @property
    def _was_cut_short(self) -> bool:
        return self._values > MAX_VALUES

    def gaps(self) -> list[str]:
        """Where tensors may have been missed, once the search has run."""
        unopened = _naming(f"{self._process.host.name} cannot open these containers", self._unopened)
        return unopened + ([f"the search ended after {MAX_VALUES} values"] if self._was_cut_short else [])

    def remarks(self) -> list[str]:
        nothing = [] if self._found else ["no tensor was found in this frame"]
        return nothing + _naming("these pointers need --shape", self._shapeless) + self.gaps()

    def tensors(self) -> Iterator[Found]:
        for source in (self._in_variables, self._in_registers):
            for found in [] if self._found else source():
                self._found += 1
                yield found

    def _in_variables(self) -> Iterator[Found]:
        check_frame(self._process)
        # A local whose line has not run yet holds garbage, or the remains of the loop's last round.
        variables = self._process.host.variables()
        live = {each.name: each.value for each in variables if each.lines_ago is None or each.lines_ago > 0}
        for name, value in live.items():
            if not name.startswith("__"):  # the compiler's own
                yield from self._walk(name, value, 0)

    def _in_registers(self) -> Iterator[Found]:
        thread = self._process.host.current_thread()
        for register in convention_of(self._process).arguments:
            yield from self._at_address(f"${register}", thread.register(register), 0)

    def _goes_on(self, depth: int) -> bool:
        self._process.host.check_interrupt()
        self._values += 1
        return depth <= MAX_DEPTH and not self._was_cut_short

    def _at_address(self, name: str, address: int, depth: int) -> Iterator[Found]:
        process = self._process
        if not self._goes_on(depth):
            return
        if library := library_at(process, address):
            yield Found(name, lambda: apply_flags(view_as(process, library, address), ViewFlags()))
        elif names := class_names(process.memory, address):
            with contextlib.suppress(DbgextError):
                for label, item in self._python_items(address, names[0]):
                    yield from self._at_address(f"{name}[{label}]", item, depth + 1)

    def _python_items(self, address: int, class_name: str) -> list[tuple[str, int]]:
        interpreter = python_of(self._process) if class_name in ("tuple", "list", "dict") else None
        if interpreter is None:
            return []
        objects = interpreter.objects
        return [(str(number), item) for number, item in enumerate(objects.sequence(address))] + [
            (json.dumps(objects.text(key)) if objects.type_name(key) == "str" else f"#{number}", item)
            for number, (key, item) in enumerate(objects.dict_items(address))
        ]

    def _walk(self, name: str, value: Value, depth: int, dot: str = ".") -> Iterator[Found]:
        if not self._goes_on(depth):
            return
        try:
            yield from self._inside(name, value, depth, dot)
        except DbgextError as error:
            if self._may_hold_tensors(value.type):
                yield Found(name, functools.partial(_raise, error))

    def _may_hold_tensors(self, holder: Type, depth: int = 0) -> bool:
        if holder.kind in ("pointer", "reference", "array"):
            return self._may_hold_tensors(holder.target, depth)
        name = template_name(holder.names[-1])
        if holder.kind != "struct" or depth > MAX_DEPTH or name == "std::basic_string":
            return False
        arguments = list(filter(None, map(holder.argument, range(2))))
        if adapter_for(holder) or (name == "std::vector" and any(map(_holds_numbers, arguments))):
            return True
        is_closed = name.startswith("std::") and name not in _OPEN_TEMPLATES
        parts = (
            arguments
            if is_closed
            else [field.type for field in holder.fields() if field.type.kind != "pointer"]
        )
        return any(self._may_hold_tensors(part, depth + 1) for part in parts)

    def _view(self, name: str, value: Value) -> Found:
        return Found(name, lambda: apply_flags(locate(self._process, value, ViewFlags()), ViewFlags()))

    def _inside(self, name: str, value: Value, depth: int, dot: str) -> Iterator[Found]:
        process, is_owner = self._process, cxx.is_smart_pointer(value.type)
        value = cxx.without_wrapper(value)
        holder = value.type.target if value.type.kind == "pointer" else value.type
        if value.type.kind == "pointer" and not value.integer():
            return
        if known := adapter_for(holder):
            address = value.integer() if value.type.kind == "pointer" else value.address
            if known[0] is not python.ADAPTER:
                yield self._view(name, value)
            elif address:
                with contextlib.suppress(DbgextError):
                    yield from self._at_address(name, python.object_at(process, address), depth)
        elif value.type.kind == "pointer":
            yield from self._behind(name, value, depth, is_owner)
        elif items := cxx.items_of(value):
            if _holds_numbers(items.element):
                # The small arrays inside an object are its sizes and settings.
                is_part = depth and template_name(holder.names[-1]) != "std::vector"
                yield from (
                    []
                    if is_part and cxx.array_layout(items.element)[2].kind != "float"
                    else [self._view(name, value)]
                )
            elif items.element.kind in ("struct", "pointer", "array"):
                for number in range(min(items.length, MAX_VALUES + 1)):
                    item = process.host.value_at(items.address + number * items.element.size, items.element)
                    yield from self._walk(f"{name}[{number}]", item, depth + 1)
        elif holder.kind == "struct":
            yield from self._in_object(name, value, depth, dot)

    def _behind(self, name: str, pointer: Value, depth: int, is_owner: bool) -> Iterator[Found]:
        """Raw pointers inside objects lead all over the program, so only a variable's own is followed."""
        target, address = pointer.type.target, pointer.integer()
        if _holds_numbers(target):
            self._shapeless += [] if depth else [name]
        elif target.kind == "void" or (target.kind == "struct" and not target.size):
            yield from self._at_address(name, address, depth)
        elif (is_owner or not depth or cxx.items_of(pointer.dereference())) and (
            address,
            target.names[-1],
        ) not in self._seen:
            self._seen.add((address, target.names[-1]))
            is_indexed = template_name(target.names[-1]).startswith("std::") or target.kind != "struct"
            yield from self._inside(
                f"(*{name})" if is_indexed else name,
                pointer.dereference(),
                depth,
                "." if is_indexed else "->",
            )

    def _in_object(self, name: str, value: Value, depth: int, dot: str) -> Iterator[Found]:
        kind = template_name(value.type.names[-1])
        if not value.type.size and value.address:
            yield from self._at_address(name, value.address, depth)
        elif not kind.startswith("std::") or kind in _OPEN_TEMPLATES:
            for member_name, member in value.members():
                if member_name:
                    yield from self._walk(f"{name}{dot}{member_name}", member, depth + 1)
                else:
                    yield from self._walk(name, member, depth, dot)
        elif self._may_hold_tensors(value.type):
            yield from self._in_container(name, value, depth)

    def _in_container(self, name: str, container: Value, depth: int) -> Iterator[Found]:
        entries, count = container.entries(), 0
        for key, item in itertools.islice(entries or (), MAX_VALUES + 1):
            is_optional = template_name(container.type.names[-1]) == "std::optional"
            yield from self._walk(
                name if is_optional else f"{name}[{self._label(key, count)}]", item, depth + 1
            )
            count += 1
        # LLDB shows some of GCC's hash tables as empty.
        size = cxx.nested_member(container, "_M_element_count", "_M_node_count")
        if entries is None or (size and count < size.integer() and not self._was_cut_short):
            self._unopened.append(name)

    def _label(self, key: Value | None, number: int) -> str:
        if key is None:
            return str(number)
        try:
            text = cxx.text_of(self._process, key)
        except DbgextError:
            return f"#{number}"
        return text if key.type.kind in ("int", "uint", "enum") else json.dumps(text)
