"""LLDB's summaries and synthetic children."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lldb

from dbgext.debugger.host.lldb_values import LldbType, LldbValue
from dbgext.debugger.host.parts import TOKEN_RANK, Formatter, Part, number_for, part_numbered

_TOKEN_TYPE = "unsigned long long" + "[1]" * TOKEN_RANK


def _token(owner: Any, part: Part) -> Any:
    holder = owner.GetTarget().GetBasicType(lldb.eBasicTypeUnsignedLongLong)
    for _ in range(TOKEN_RANK):
        holder = holder.GetArrayType(1)
    data = lldb.SBData.CreateDataFromUInt64Array(lldb.eByteOrderLittle, 8, [number_for(part)])
    return owner.CreateValueFromData(part.name, data, holder)


def _part_in(value: Any) -> Part | None:
    return part_numbered(value.GetNonSyntheticValue().GetData().GetUnsignedInt64(lldb.SBError(), 0))


def _provider(expand: Callable[[Any], list[Part]], has_members: Callable[[Any], bool]) -> type:
    class Children:
        def __init__(self, value: Any, session: object) -> None:
            self._value = value.GetNonSyntheticValue()
            self._parts: list[Part] | None = None

        def update(self) -> bool:
            self._parts = None
            return False

        def _own(self) -> list[Part]:
            if self._parts is None:
                self._parts = expand(self._value)
            return self._parts

        def has_children(self) -> bool:
            return has_members(self._value) or bool(self._own())

        def num_children(self) -> int:
            return len(self._own()) + (self._value.GetNumChildren() if has_members(self._value) else 0)

        def get_child_at_index(self, index: int) -> Any:
            own = self._own()
            return (
                _token(self._value, own[index])
                if index < len(own)
                else self._value.GetChildAtIndex(index - len(own))
            )

        def get_child_index(self, name: str) -> int | None:
            names = [each.name for each in self._own()]
            if has_members(self._value):
                names += [each.GetName() for each in self._value]
            return names.index(name) if name in names else None

    return Children


def _parts_of_token(value: Any) -> list[Part]:
    part = _part_in(value)
    return part.parts() if part and part.parts else []


def _text_of_token(value: Any, _session: object) -> str:
    part = _part_in(value)
    return part.text() if part else str(value.GetNonSyntheticValue().GetData().uint64s)


def add_formatters(
    category: Any,
    formatter: Formatter,
    export: Callable[[str, object], str],
    is_defined: Callable[[str], bool],
) -> None:
    """Adding them also empties LLDB's cache of earlier answers."""

    def matches(declared: Any, _session: object) -> bool:
        holder = LldbType(declared)
        return holder.kind == "struct" and any(map(formatter.accepts, holder.names))

    def may_expand(declared: Any, session: object) -> bool:
        """Children make LLDB complete the class, and then it prints no base that is only declared."""
        if not matches(declared, session):
            return False
        base = formatter.base_of(LldbType(declared).names[-1])
        return base is None or is_defined(base)

    def matching(name: str, test: object) -> Any:
        return lldb.SBTypeNameSpecifier(export(name, test), lldb.eFormatterMatchCallback)

    def add(name: str, types: Any, expanded: Any, summarise: object, provider: type) -> None:
        summary = lldb.SBTypeSummary.CreateWithFunctionName(export(f"{name}_summary", summarise))
        summary.SetOptions(lldb.eTypeOptionCascade | lldb.eTypeOptionHideChildren)
        category.AddTypeSummary(types, summary)
        children = lldb.SBTypeSynthetic.CreateWithClassName(export(f"{name}_children", provider))
        children.SetOptions(lldb.eTypeOptionCascade)
        category.AddTypeSynthetic(expanded, children)

    add(
        "tensor",
        matching("is_tensor", matches),
        matching("may_expand", may_expand),
        lambda value, _session: formatter.summarise(LldbValue(value, "the tensor")),
        _provider(lambda value: formatter.expand(LldbValue(value, "the tensor")), lambda value: True),
    )
    tokens = _provider(_parts_of_token, lambda value: _part_in(value) is None)
    token_type = lldb.SBTypeNameSpecifier(_TOKEN_TYPE)
    add("part", token_type, token_type, _text_of_token, tokens)
