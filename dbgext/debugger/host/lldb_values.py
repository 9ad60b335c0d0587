"""LLDB's types and values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import lldb

from dbgext.debugger.host.base import cannot_evaluate, needs_a_call, optimised_out, refuse_assignment
from dbgext.debugger.host.values import FortranArray, Value, Variable, find_member
from dbgext.support.debug_types import Field, Type
from dbgext.support.errors import UnreadableMemory

_CLASS_KINDS = {
    lldb.eTypeClassPointer: "pointer",
    lldb.eTypeClassReference: "reference",
    lldb.eTypeClassArray: "array",
    lldb.eTypeClassStruct: "struct",
    lldb.eTypeClassClass: "struct",
    lldb.eTypeClassUnion: "struct",
    lldb.eTypeClassEnumeration: "enum",
    lldb.eTypeClassComplexFloat: "complex",
}
_BASIC_KINDS = {lldb.eBasicTypeVoid: "void", lldb.eBasicTypeBool: "bool", lldb.eBasicTypeHalf: "float"}
_MAX_ENTRIES = 1024  # a damaged container may have no end
_IN_A_FRAME = (lldb.eValueTypeVariableArgument, lldb.eValueTypeVariableLocal)
_VARIABLE_PATH = re.compile(r"[*&]?[A-Za-z_]\w*((\.|->)\w+|\[\d+\])*")
_NOT_AVAILABLE = re.compile(
    r"optimized out|not available|no location|unable to get size|couldn't get the value"
)


def _is_map(holder: Type) -> bool:
    return holder.names[-1].partition("<")[0].endswith("map")


class LldbType:
    def __init__(self, declared: Any) -> None:
        self._declared = declared
        self._real = declared.GetCanonicalType().GetUnqualifiedType()

    @property
    def names(self) -> list[str]:
        names, current = [], self._declared
        while current.IsTypedefType():
            names.append(current.GetUnqualifiedType().GetName())
            current = current.GetTypedefedType()
        return [*names, self._real.GetName() or ""]

    @property
    def kind(self) -> str:
        flags = self._real.GetTypeFlags()
        kind = _CLASS_KINDS.get(self._real.GetTypeClass()) or _BASIC_KINDS.get(self._real.GetBasicType())
        if kind:
            return kind
        if flags & lldb.eTypeIsVector:
            return "array"
        if flags & lldb.eTypeIsInteger:
            return "int" if flags & lldb.eTypeIsSigned else "uint"
        return "float" if flags & lldb.eTypeIsFloat or "16" in (self._real.GetName() or "") else "other"

    @property
    def size(self) -> int:
        # LLDB makes up an empty definition for a class that the debug info only declares.
        return int(self._real.GetByteSize()) if self.kind != "struct" or self._real.IsTypeComplete() else 0

    @property
    def target(self) -> Type:
        holder = self._declared
        while holder.IsTypedefType():  # the canonical type would lose the element's own typedef
            holder = holder.GetTypedefedType()
        if holder.IsArrayType():
            return LldbType(holder.GetArrayElementType())
        if holder.IsVectorType():
            return LldbType(holder.GetVectorElementType())
        return LldbType(holder.GetDereferencedType() if holder.IsReferenceType() else holder.GetPointeeType())

    def fields(self) -> list[Field]:
        bases = [("", base) for base in self._real.get_bases_array()]
        members = [(member.GetName() or "", member) for member in self._real.get_fields_array()]
        return [
            Field(name, at.GetOffsetInBytes(), LldbType(at.GetType()), at.IsBitfield())
            for name, at in bases + members
        ]

    def bases(self) -> list[Type]:
        return [LldbType(base.GetType()) for base in self._real.get_bases_array()]

    def enumerators(self) -> dict[str, int]:
        return {member.GetName(): member.GetValueAsSigned() for member in self._real.get_enum_members_array()}

    def argument(self, number: int) -> Type | None:
        is_type = self._real.GetTemplateArgumentKind(number) == lldb.eTemplateArgumentKindType
        return LldbType(self._real.GetTemplateArgumentType(number)) if is_type else None

    def holding(self, target: Any, data: bytes) -> Value:
        held = lldb.SBData()
        held.SetDataWithOwnership(lldb.SBError(), data, lldb.eByteOrderLittle, 8)
        return LldbValue(target.CreateValueFromData("value", held, self._declared), "the value")

    def at(self, target: Any, address: int) -> Value:
        place = lldb.SBAddress(address % (1 << 64), target)
        value = target.CreateValueFromAddress("tensor", place, self._declared)
        return LldbValue(value, "the tensor", address=address % (1 << 64))


class LldbValue:
    def __init__(self, value: Any, what: str, is_member: bool = False, address: int | None = None) -> None:
        # Formatters hide the real members, and a dynamic type may be one without debug info.
        self._value = value.GetStaticValue().GetNonSyntheticValue()
        self._what = what
        self._is_member = is_member
        self._address = address  # LLDB forgets that of a number which it cannot read

    @property
    def type(self) -> Type:
        return LldbType(self._value.GetType())

    @property
    def address(self) -> int | None:
        if self._address is not None:
            return self._address
        address = self._value.GetLoadAddress()
        # For a variable that is in a register or is computed, LLDB gives its value.
        could_be_held = self._value.GetValueType() in _IN_A_FRAME or self._value.GetType().IsVectorType()
        is_held = could_be_held and (self._value.GetLocation() or "0x")[:2] != "0x"
        return None if address == lldb.LLDB_INVALID_ADDRESS or is_held else int(address)

    def integer(self) -> int:
        error = lldb.SBError()
        signed = self.type.kind == "int"
        number = self._value.GetValueAsSigned(error) if signed else self._value.GetValueAsUnsigned(error)
        if error.Fail() or self._value.GetError().Fail():
            address = self.address
            raise optimised_out(f"'{self._what}'") if address is None else UnreadableMemory(address)
        if number == 0 and self._is_member and self.address is None:
            # Of an object that lives in registers, LLDB reads the parts that were optimised out as zeros.
            raise optimised_out(f"a member of '{self._what}'")
        return int(number)

    def real(self) -> float:
        error, data = lldb.SBError(), self._value.GetData()
        read = {4: data.GetFloat, 8: data.GetDouble}.get(self.type.size)
        number = read(error, 0) if read else None
        if number is None or error.Fail() or self._value.GetError().Fail():
            raise optimised_out(f"'{self._what}'")
        return float(number)

    def contents(self) -> bytes:
        data = self._value.GetData()
        is_held_vector = self._value.GetType().IsVectorType() and self.address is None
        if not (is_held_vector and self._value.GetError().Success() and data.size == self.type.size):
            raise optimised_out(f"'{self._what}'")
        return bytes(data.uint8s)

    def other_at(self, address: int, holder: Type) -> Value:
        assert isinstance(holder, LldbType)
        return holder.at(self._value.GetTarget(), address)

    def dereference(self) -> Value:
        target = self._value.Dereference()
        if not target.IsValid() or (self._value.GetError().Fail() and self.address is None):
            raise optimised_out(f"'{self._what}'")
        return LldbValue(target, self._what)

    def members(self) -> Iterator[tuple[str, Value]]:
        owner = self._value.GetType().GetCanonicalType()
        names = {member.GetName() for member in owner.get_fields_array()}
        for index in range(self._value.GetNumChildren()):
            child = self._value.GetChildAtIndex(index, lldb.eNoDynamicValues, False)
            yield (
                (child.GetName() or "") if child.GetName() in names else "",
                LldbValue(child, self._what, is_member=True),
            )

    def fortran_array(self) -> FortranArray | None:
        return None  # LLDB shows no variables of Fortran

    def most_derived(self) -> Value:
        if self.type.kind != "struct" or not self._value.GetType().IsPolymorphicClass() or not self.address:
            return self
        pointer = self._value.AddressOf().GetDynamicValue(lldb.eDynamicDontRunTarget)
        whole = LldbType(pointer.GetType().GetPointeeType())
        return (
            whole.at(pointer.GetTarget(), pointer.GetValueAsUnsigned())
            if whole.size and whole.fields()
            else self
        )

    def entries(self) -> Iterator[tuple[Value | None, Value]] | None:
        formatted = self._value.GetSyntheticValue()
        return self._entries(formatted) if formatted.IsValid() and formatted.IsSynthetic() else None

    def _entries(self, formatted: Any) -> Iterator[tuple[Value | None, Value]]:
        is_map = _is_map(self.type)
        for index in range(formatted.GetNumChildren(_MAX_ENTRIES)):
            child = LldbValue(formatted.GetChildAtIndex(index), self._what)
            item = find_member(child, "second") if is_map else None
            yield (find_member(child, "first"), item) if item else (None, child)


def frame_variables(frame: Any) -> list[Variable]:
    here, start = frame.GetLineEntry(), frame.GetFunction().GetStartAddress().GetLineEntry().GetLine()
    found = []
    for value in frame.GetVariables(True, True, True, True):  # arguments, locals, statics, only in scope
        kind, place = value.GetValueType(), value.GetDeclaration()
        is_own_static = place.GetFileSpec() == here.GetFileSpec() and place.GetLine() >= start
        if value.GetName() and (kind in _IN_A_FRAME or is_own_static):
            lines_ago = None if kind == _IN_A_FRAME[0] else here.GetLine() - place.GetLine()
            found.append(Variable(value.GetName(), LldbValue(value, value.GetName()), lines_ago))
    return found


def is_cold(address: Any) -> bool:
    """Whether an address is in the rarely used part that a compiler split off a function."""
    symbol = address.GetSymbol()
    return ".cold" in (symbol.GetMangledName() or symbol.GetName() or "")


def has_only_registers(frame: Any) -> bool:
    """Whether a function is at its first instruction, with no parameter in memory."""
    if frame.GetPCAddress() != frame.GetSymbol().GetStartAddress() or is_cold(frame.GetPCAddress()):
        return False
    while frame.IsInlined():
        frame = frame.get_parent_frame()
    parameters = frame.GetVariables(True, False, False, True)
    return not any((each.GetLocation() or "").startswith("0x") for each in parameters)


def _indexes_by_place(frame: Any, path: str) -> bool:
    """As a path, `t[7]` of a tensor or a map would be whatever an IDE shows in the seventh place under it."""
    for bracket in re.finditer(r"\[", path):
        owner = frame.GetValueForVariablePath(path[: bracket.start()].lstrip("*&"), lldb.eNoDynamicValues)
        provider = owner.GetTypeSynthetic()
        is_tensor = provider.IsValid() and (provider.GetData() or "").startswith("dbgext.")
        if (
            is_tensor or _is_map(LldbType(owner.GetType().GetDereferencedType()))
        ) and not owner.TypeIsPointerType():
            return True
    return False


def _reason(error: Any) -> str:
    text = str(error.GetCString() or "unknown error")
    found = re.search(r"error: (?:<[^>]*>:\d+:\d+: )?(.*)", text)
    return found[1] if found else text.strip().splitlines()[0]


def evaluate(frame: Any, target: Any, expression: str, may_call: bool = False) -> Value:
    """Plain paths and registers are looked up directly: the expression compiler is 100 times slower."""
    refuse_assignment(expression)
    value = lldb.SBValue()
    if re.fullmatch(r"\$\w+", expression):
        value = frame.FindRegister(expression[1:])
    elif _VARIABLE_PATH.fullmatch(expression) and not _indexes_by_place(frame, expression):
        value = frame.GetValueForVariablePath(expression, lldb.eNoDynamicValues)
        value = value if value.GetType().IsValid() else lldb.SBValue()
        if value.IsValid() and "[" in expression and value.GetError().Fail():
            reason = _reason(value.GetError())  # such an item has no address either
            raise (
                optimised_out(f"'{expression}'")
                if _NOT_AVAILABLE.search(reason)
                else cannot_evaluate(expression, reason)
            )
    if not value.IsValid() and re.fullmatch(r"\*\w+", expression):
        # LLDB will not follow a pointer to a class that is only declared. Adapters take the pointer too.
        pointer = frame.GetValueForVariablePath(expression[1:], lldb.eNoDynamicValues)
        if pointer.IsValid() and not LldbType(pointer.GetType().GetPointeeType()).size:
            value = pointer
    if not value.IsValid():
        options = lldb.SBExpressionOptions()
        options.SetSuppressPersistentResult(True)
        options.SetAutoApplyFixIts(False)
        options.SetAllowJIT(may_call)
        options.SetIgnoreBreakpoints(True)
        options.SetLanguage(lldb.eLanguageTypeC_plus_plus)
        value = (frame if frame.IsValid() else target).EvaluateExpression(expression, options)
        if value.GetError().Fail():
            reason = _reason(value.GetError())
            if "dematerialize a result" in reason and not may_call and not expression.startswith("&"):
                return evaluate(frame, target, f"&({expression})").dereference()  # a core file lacks it
            if _NOT_AVAILABLE.search(reason):
                raise optimised_out(f"'{expression}'")
            if re.search("without a running target|[Ii]nterpreter|needed to run", reason):
                raise needs_a_call(expression, "expression auto $x")
            raise cannot_evaluate(expression, reason)
    return LldbValue(value, expression)
