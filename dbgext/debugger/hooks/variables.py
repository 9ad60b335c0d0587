"""Variables: says by the debug info which of a function's variables lies at an address that the call uses."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.footprint import Footprint
from dbgext.debugger.footprints.numbers import Root
from dbgext.debugger.hooks.returned import RETURN, Returned
from dbgext.debugger.host.values import Scope, Value, nested_members
from dbgext.debugger.values import cxx, rust
from dbgext.debugger.values.computed import pointer_to
from dbgext.debugger.values.resolve import adapter_for
from dbgext.support.debug_types import Type
from dbgext.support.demangle import demangle, template_name
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType

_LIBRARY_MEMBER = re.compile(r"_M_|__|$")
_LAST = 1 << 10


class Holder(NamedTuple):
    """An object of a library, such as a matrix, that knows its own shape."""

    name: str
    address: int
    type: Type


class Variable(NamedTuple):
    """Items that lie side by side from an address on, or a single one."""

    name: str  # an expression that gives it
    address: int
    type: Type  # of one item
    rank: int  # the place of the parameter that leads to it
    is_single: bool = False  # `name` is then the item itself, and not a pointer or an array
    size: int | None = None  # in bytes, if it is known
    holder: Holder | None = None
    step: int | None = None  # in bytes, for a member that is taken from each of an array of structs

    @property
    def is_number(self) -> bool:
        """Whether it is one number, or a pointer, rather than many."""
        return self.is_single and self.type.kind not in ("array", "struct")

    @property
    def dtype(self) -> DType | None:
        layout = None if self.is_single or adapter_for(self.type) else cxx.struct_layout(self.type)
        return layout[1] if layout and self.name != "this" else cxx.array_layout(self.type)[1]

    def items_before(self, address: int) -> int:
        """Return what to add to its name to get to an address."""
        return (address - self.address) // (self.dtype.size if self.dtype else 1)


def _member_name(owner: Variable, index: int, member: str) -> str:
    """The members of a standard container or smart pointer are left out, since it stands for its pointer."""
    name = f"{owner.name}[{index}]" if index else owner.name
    if _LIBRARY_MEMBER.match(member):
        return name
    if name == "this":
        return member
    is_pointer = not (owner.is_single or index)
    return f"({name})->{member}" if name[0] == "*" else f"{name}{'->' if is_pointer else '.'}{member}"


def _knows_its_shape(item: Type, outer: Holder | None) -> bool:
    if outer and adapter_for(outer.type):
        return False
    is_vector = template_name(item.names[-1]) in cxx.RESIZABLE and (element := item.argument(0))
    return bool(adapter_for(item) or (is_vector and element and cxx.number_type(element)))


def part_at(variable: Variable, address: int) -> Variable | None:
    """Return the array of numbers, or the single number or pointer, that holds an address."""
    while variable.dtype is None and variable.type.size:
        item, (index, offset) = variable.type, divmod(address - variable.address, variable.type.size)
        start = address - offset
        if item.kind == "struct" and _knows_its_shape(item, variable.holder):
            variable = variable._replace(
                holder=Holder(f"{variable.name}[{index}]" if index else variable.name, start, item)
            )
        if template_name(item.names[-1]) == rust.VECTOR and (element := item.argument(0)):
            # Its pointer is declared as one to bytes. Its other members are never followed.
            name = f"{variable.name}[{index}]" if index else variable.name
            return variable._replace(name=name, address=address, type=pointer_to(element), is_single=True)
        if item.kind == "array":
            name = variable.name if variable.is_single else f"{variable.name}[{index}]"
            variable = variable._replace(
                name=name, address=start, type=item.target, is_single=False, size=item.size
            )
        elif item.kind == "struct":
            fields = (each for each in item.fields() if 0 <= offset - each.offset < each.type.size)
            if (field := max(fields, key=lambda each: (each.offset, each.type.size), default=None)) is None:
                return None
            is_named = not _LIBRARY_MEMBER.match(field.name)
            variable = variable._replace(
                name=_member_name(variable, index, field.name),
                address=start + field.offset,
                type=field.type,
                is_single=is_named or variable.is_single or bool(index) or field.type.kind != "struct",
                size=field.type.size,
            )
        else:
            name = (
                variable.name
                if variable.is_single
                else f"{variable.name}[{index}]"
                if index
                else f"*{variable.name}"
            )
            return variable._replace(name=name, address=start, is_single=True)
    return variable


def dtypes_behind(variable: Variable) -> set[DType | None]:
    """Return the types of the arrays that it is or that its members point to. None stands for any other."""
    if variable.dtype or variable.type.kind != "struct":
        return {variable.dtype}
    members = (each.type for each in cxx.all_fields(variable.type) if not cxx.number_type(each.type))
    return {cxx.number_type(each.target) if each.kind in ("pointer", "array") else None for each in members}


class Variables:
    def __init__(
        self, process: Debuggee, scope: Scope, footprint: Footprint, returned: Returned | None
    ) -> None:
        self._process, self._scope, self._footprint = process, scope, footprint
        self.given: list[Variable] = []  # what the parameters point to
        self.lost: list[Variable] = []  # pointers that were optimised out
        self.sizes: dict[str, int] = {}
        self.lacks_sizes = False
        self._slots: dict[int | None, Variable] = {}  # the parameters that lie in memory
        self._known: dict[Root, Variable | None] = {}
        for rank, (name, value) in enumerate(scope.parameters()):
            try:
                self._add_parameter(rank, name, value)
            except DbgextError:
                self.lacks_sizes |= value.type.kind != "pointer"
                if value.type.kind == "pointer":
                    self.lost.append(Variable(name, 0, value.type.target, rank))
        self._result = returned.type if returned else None
        if returned and returned.room and returned.type:
            self.given.append(Variable(RETURN, returned.room, returned.type, -1, is_single=True))

    def _add_parameter(self, rank: int, name: str, value: Value) -> None:
        kind = value.type.kind
        if kind == "pointer":
            self.given.append(Variable(name, value.integer(), value.type.target, rank))
            self._slots[value.address] = self.given[-1]
        elif kind in ("int", "uint"):
            self.sizes[name] = value.integer()
        elif kind in ("reference", "struct"):
            whole = cxx.referent(value)
            if whole.address:
                self.given.append(Variable(name, whole.address, whole.type, rank, is_single=True))
            members = nested_members(whole) if kind == "struct" else ()
            for member, inner in members:
                with contextlib.suppress(DbgextError):
                    self._add_member(Variable(name, 0, whole.type, rank, is_single=True), member, inner)

    def _add_member(self, owner: Variable, member: str, value: Value) -> None:
        """Of a struct that was passed in registers or on the stack, and so through no pointer."""
        name = _member_name(owner, 0, member)
        if value.type.kind == "pointer":
            self.given.append(Variable(name, value.integer(), value.type.target, owner.rank))
        elif value.type.kind in ("int", "uint") and name != owner.name:
            self.sizes[name] = value.integer()

    @property
    def parameter_names(self) -> set[str]:
        """Those of the pointers."""
        return {each.name for each in (*self.given, *self.lost) if not each.is_single}

    def unused(self, addresses: Collection[int]) -> list[Variable]:
        """Return the pointer parameters that are lost, or that point to none of these addresses."""
        wrong = (each for each in self.given if each.dtype and each.address and each.address not in addresses)
        return [*self.lost, *wrong]

    def parameter_at(self, address: int, is_written: bool) -> Variable | None:
        """Of several with one value, the first is taken for the output and the last for the input."""
        found = [each for each in self.given if each.address == address]
        return found[0 if is_written else -1] if found else None

    def _global_at(self, address: int) -> Variable | None:
        module = self._process.module_at(address)
        if symbol := module and module.symbol_at(address):
            name = demangle(symbol.name).rpartition(")::")[2].partition(".")[0]
            with contextlib.suppress(DbgextError):
                if (value := self._scope.evaluate(name)).address == symbol.address:
                    return Variable(name, symbol.address, value.type, _LAST, is_single=True)
        return None

    def _pointed_to(self, root: Root, slot: int, parent: Root | None) -> Variable | None:
        owner = self.of(parent) if parent else None
        pointer = part_at(owner, slot) if owner else None
        if pointer and pointer.type.kind in ("pointer", "reference"):
            is_single = pointer.type.kind == "reference"
            return pointer._replace(
                address=root.address, type=pointer.type.target, is_single=is_single, size=None
            )
        return None

    def kept_in(self, root: Root) -> list[Variable]:
        """Return a pointer as it can be named after the call, for each place where the call leaves it."""
        footprint, result = self._footprint, self._result
        found = []
        if result and result.kind == "pointer" and root in footprint.returned:
            found.append(Variable(RETURN, footprint.returned[root], result.target, -1))
        for slot in (slot for slot, held in footprint.pointers.items() if held is root):
            for parent, spans in footprint.spans.items():
                if parent is not root and any(
                    each.access.is_store and each.low <= slot < each.high for each in spans
                ):
                    found += filter(None, [self._pointed_to(root, slot, parent)])
        return sorted(found, key=lambda each: each.rank)

    def _find(self, root: Root) -> Variable | None:
        if root.is_allocated:
            return next(iter(self.kept_in(root)), None)
        if root.holder and root.holder in self._slots:
            return self._slots[root.holder]
        if root.holder and (found := self._pointed_to(root, root.holder, root.parent)):
            return found
        return self.parameter_at(root.address, is_written=False) or self._global_at(root.address)

    def of(self, root: Root) -> Variable | None:
        """Return what a pointer of the call points to."""
        if root not in self._known:
            self._known[root] = None  # pointers may form a ring
            self._known[root] = self._find(root)
        return self._known[root]

    def is_exact(self, root: Root) -> bool:
        """Return whether a pointer is known by where it came from, and not only by its value."""
        return (
            root.holder in self._slots
            if root.holder and not root.parent
            else root.parent is not None and bool(self.of(root.parent))
        )
