"""Finding the tensors of a frame: in its variables and what they hold, or else in its registers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx, rust
from dbgext.debugger.values.adapter import object_at
from dbgext.debugger.values.expressions import check_frame
from dbgext.debugger.values.libraries import adapters
from dbgext.debugger.values.resolve import ViewFlags, adapter_for, apply_flags, library_at, locate, view_as
from dbgext.native.python import python_of
from dbgext.native.python_objects import class_names
from dbgext.native.stack import convention_of
from dbgext.support.debug_types import Type
from dbgext.support.demangle import template_arguments, template_name
from dbgext.support.errors import DbgextError, printable
from dbgext.tensor.view import TensorView

_MAX_DEPTH, _MAX_ITEMS, _MAX_VALUES = 12, 1000, 20_000
_MAX_NAMED = 8
_CAPTURED_THIS = ("this", "__this")

# Why a search passes something by. The first two are by design, and the rest are gaps.
_SHAPELESS = "these pointers need --shape"
_UNFOLLOWED = "these raw pointers were not followed"
_UNOPENED = "the debugger cannot open these containers"
_TOO_LONG = f"only the first {_MAX_ITEMS} items of these were searched"
_TOO_DEEP = f"these lie more than {_MAX_DEPTH} levels deep"
_TOO_MANY = f"the search ended after {_MAX_VALUES} values, at"


class Found(NamedTuple):
    name: str
    view: Callable[[], TensorView]  # raises for a tensor that cannot be read


def _raise(error: DbgextError) -> TensorView:
    raise error


def _holds_numbers(element: Type) -> bool:
    _, dtype, innermost = cxx.array_layout(element)
    return dtype is not None and innermost.names[-1] != "char" and innermost.kind != "enum"


def _is_point(element: Type) -> bool:
    """Return whether it is a struct of single floats, which holds no tensor of its own."""
    layout = cxx.struct_layout(element)
    return layout is not None and all(field.type.kind == "float" for field in element.fields())


def _is_closed(holder: Type) -> bool:
    """A standard class, whose members are its own business."""
    name = template_name(holder.names[-1])
    return name.startswith(("std::", "alloc::", "core::")) and name != "std::pair"


def _leads_to_tensors(holder: Type, hopeful: bool = False, depth: int = 0) -> bool:
    """By its type. `hopeful` counts every class of the program, since a derived one may hold some."""
    if holder.kind in ("pointer", "reference", "array"):
        return _leads_to_tensors(holder.target, hopeful, depth)
    if holder.kind != "struct" or depth > _MAX_DEPTH // 2:
        return False
    if adapter_for(holder) or (hopeful and not _is_closed(holder)):
        return True
    if not _is_closed(holder):
        parts = [field.type for field in holder.fields() if field.type.kind != "pointer"]
    else:
        parts = list(filter(None, map(holder.argument, range(2))))
        if template_name(holder.names[-1]) in (*cxx.RESIZABLE, "std::span") and any(
            map(_holds_numbers, parts)
        ):
            return True
    return any(_leads_to_tensors(part, hopeful, depth + 1) for part in parts)


class FrameSearch:
    def __init__(self, process: Debuggee) -> None:
        self._process = process
        self._seen: set[tuple[int, str]] = set()
        self._values = self._found = 0
        self._passed: dict[str, list[str]] = {}

    def _pass_by(self, reason: str, name: str) -> None:
        self._passed.setdefault(reason, []).append(name)

    def _lines(self, *reasons: str) -> list[str]:
        return [
            printable(f"{reason}: {', '.join(names[:_MAX_NAMED])}{', ...' * (len(names) > _MAX_NAMED)}")
            for reason in reasons
            if (names := self._passed.get(reason))
        ]

    def gaps(self) -> list[str]:
        """Where tensors may have been missed, once the search has run."""
        return self._lines(_UNOPENED, _TOO_LONG, _TOO_DEEP, _TOO_MANY)

    def remarks(self) -> list[str]:
        nothing = [] if self._found else ["no tensor was found in this frame"]
        return nothing + self._lines(_SHAPELESS, _UNFOLLOWED) + self.gaps()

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
                yield from self._walk(name, value, 0, follows=True)

    def _in_registers(self) -> Iterator[Found]:
        if self._process.host.is_in_kernel:
            return
        thread = self._process.host.current_thread()
        for register in convention_of(self._process).arguments:
            yield from self._at_address(f"${register}", thread.register(register), 0)

    def _goes_on(self, name: str, depth: int) -> bool:
        self._process.host.check_interrupt()
        self._values += 1
        if self._values == _MAX_VALUES or depth > _MAX_DEPTH:
            self._pass_by(_TOO_DEEP if depth > _MAX_DEPTH else _TOO_MANY, name)
        return depth <= _MAX_DEPTH and self._values < _MAX_VALUES

    def _is_new(self, address: int, type_name: str) -> bool:
        is_new = (address, type_name) not in self._seen
        self._seen.add((address, type_name))
        return is_new

    def _within_limit(self, name: str, count: int) -> int:
        if count > _MAX_ITEMS:
            self._pass_by(_TOO_LONG, name)
        return min(count, _MAX_ITEMS)

    def _at_address(self, name: str, address: int, depth: int) -> Iterator[Found]:
        process = self._process
        if library := library_at(process, address):
            yield Found(name, lambda: apply_flags(view_as(process, library, address), ViewFlags()))
        elif {"tuple", "list", "dict"} & set(class_names(process.memory, address)) and self._is_new(
            address, ""
        ):
            try:
                items = self._python_items(address)
            except DbgextError:
                self._pass_by(_UNOPENED, name)
                return
            for label, item in items[: self._within_limit(name, len(items))]:
                if self._goes_on(name, depth):
                    yield from self._at_address(f"{name}[{label}]", item, depth + 1)

    def _python_items(self, address: int) -> list[tuple[str, int]]:
        interpreter = python_of(self._process)
        if interpreter is None:
            raise DbgextError("its Python cannot be read")
        objects = interpreter.objects
        return [(str(number), item) for number, item in enumerate(objects.sequence(address))] + [
            (json.dumps(objects.text(key)) if objects.type_name(key) == "str" else f"#{number}", item)
            for number, (key, item) in enumerate(objects.dict_items(address))
        ]

    def _walk(self, name: str, value: Value, depth: int, follows: bool = False) -> Iterator[Found]:
        """Raw pointers in objects lead all over the program, so `follows` is only for variables and items."""
        if value.type.kind in ("struct", "pointer", "reference", "array") and self._goes_on(name, depth):
            try:
                yield from self._inside(name, value, depth, follows)
            except DbgextError as error:
                if _leads_to_tensors(value.type):
                    yield Found(name, functools.partial(_raise, error))

    def _view(self, name: str, value: Value) -> Found:
        return Found(name, lambda: apply_flags(locate(self._process, value, ViewFlags()), ViewFlags()))

    def _inside(self, name: str, value: Value, depth: int, follows: bool) -> Iterator[Found]:
        value = cxx.referent(value)
        if rust.is_shared(value.type):
            value = cxx.without_wrapper(value)
        if cxx.is_smart_pointer(value.type):
            is_array = template_arguments(value.type.names[-1])[0].endswith("[]")
            if is_array and _leads_to_tensors(value.type):
                self._pass_by(_UNOPENED, name)  # it does not know its length
                return
            value, follows = cxx.without_wrapper(value), True
        if value.type.kind == "pointer":
            yield from self._behind(name, value, depth, follows) if value.integer() else ()
        else:
            yield from self._in_object(name, value.most_derived(), depth)

    def _behind(self, name: str, pointer: Value, depth: int, follows: bool) -> Iterator[Found]:
        target, address = pointer.type.target, pointer.integer()
        if _holds_numbers(target):
            if depth == 0:
                self._pass_by(_SHAPELESS, name)
        elif target.kind == "void" or (target.kind == "struct" and not target.size):
            yield from (
                [self._view(name, pointer)] if adapter_for(target) else self._at_address(name, address, depth)
            )
        elif adapter_for(target):
            yield from self._in_object(name, pointer.dereference().most_derived(), depth, "->")
        elif (address, target.names[-1]) in self._seen:
            return
        elif follows or (_is_closed(target) and _leads_to_tensors(target)):
            self._seen.add((address, target.names[-1]))
            if target.kind == "struct" and not _is_closed(target):
                yield from self._in_object(name, pointer.dereference().most_derived(), depth, "->")
            else:
                yield from self._walk(f"(*{name})", pointer.dereference(), depth + 1)
        elif _leads_to_tensors(target):
            self._pass_by(_UNFOLLOWED, name)

    def _in_object(self, name: str, value: Value, depth: int, dot: str = ".") -> Iterator[Found]:
        holder, known = value.type, adapter_for(value.type)
        if known and known[0] is adapters()["python"]:
            with contextlib.suppress(DbgextError):  # an empty handle
                yield from self._at_address(name, object_at(self._process, cxx.address_of(value)), depth)
        elif known:
            yield self._view(name, value)
            if known[1].names != holder.names:  # what a derived class adds, such as a gradient
                yield from self._in_members(name, value, depth, dot)
        elif cxx.is_fortran_array(value):
            yield self._view(name, value)
        elif items := cxx.items_of(value):
            yield from self._in_items(name, value, items, depth)
        elif holder.kind != "struct":
            return
        elif not holder.size:
            yield from self._at_address(name, value.address or 0, depth)
        elif not _is_closed(holder):
            yield from self._in_members(name, value, depth, dot)
        elif holder.fields() and _leads_to_tensors(holder, hopeful=True):
            yield from self._in_container(name, value, depth)

    def _in_members(self, name: str, value: Value, depth: int, dot: str) -> Iterator[Found]:
        for member_name, member in value.members():
            if member_name:
                yield from self._walk(
                    f"{name}{dot}{member_name}", member, depth + 1, member_name in _CAPTURED_THIS
                )
            elif not (known := adapter_for(member.type)):
                yield from self._in_object(name, member, depth, dot)
            elif known[1].names != member.type.names:
                yield from self._in_members(name, member, depth, dot)

    def _in_items(self, name: str, value: Value, items: cxx.Items, depth: int) -> Iterator[Found]:
        address, length, element = items
        is_bytes = element.kind == "int" and rust.items_of(value)  # LLDB calls Rust's i8 a char
        if _holds_numbers(element) or _is_point(element) or is_bytes:
            # The fixed arrays of integers inside an object are its sizes and settings.
            is_fixed = template_name(value.type.names[-1]) not in cxx.RESIZABLE
            if not (depth and is_fixed and cxx.array_layout(element)[2].kind in ("int", "uint", "bool")):
                yield self._view(name, value)
        elif _leads_to_tensors(element, hopeful=True):
            for number in range(self._within_limit(name, length)):
                item = self._process.host.value_at(address + number * element.size, element)
                yield from self._walk(f"{name}[{number}]", item, depth + 1, follows=True)

    def _in_container(self, name: str, container: Value, depth: int) -> Iterator[Found]:
        kind = template_name(container.type.names[-1])
        # A formatter takes minutes over a map that is garbage, and LLDB's sees some of GCC's as empty.
        counter = cxx.nested_member(container, "_M_element_count", "_M_node_count")
        size = counter.integer() if counter and kind.endswith(("map", "set")) else 0
        entries = container.entries() if size <= _MAX_VALUES else None
        listed = list(itertools.islice(entries or (), _MAX_ITEMS + 1))
        if len(listed) < min(size, _MAX_ITEMS) or (entries is None and _leads_to_tensors(container.type)):
            self._pass_by(_UNOPENED, name)
        for number, (key, item) in enumerate(listed[: self._within_limit(name, len(listed))]):
            label = name if kind == "std::optional" else f"{name}[{self._label(key, number)}]"
            yield from self._walk(label, item, depth + 1, follows=True)

    def _label(self, key: Value | None, number: int) -> str:
        if key is None:
            return str(number)
        try:
            text = cxx.text_of(self._process, key)
        except DbgextError:
            return f"#{number}"
        return text if key.type.kind in ("int", "uint", "enum") else json.dumps(text)
