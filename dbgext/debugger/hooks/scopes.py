"""The names that an --at's expressions can use, with the parameters that debug info misplaces set right."""

from __future__ import annotations

import re

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.lasting import names_in
from dbgext.debugger.host.base import Host, Thread
from dbgext.debugger.host.values import Scope, Value
from dbgext.debugger.values.computed import Lost
from dbgext.debugger.values.expressions import check_frame
from dbgext.native.arguments import REGISTERS
from dbgext.native.stack import Frame
from dbgext.support.errors import DbgextError

_Parameters = list[tuple[str, Value]]
_WORDS = ("pointer", "reference", "int", "uint", "enum", "bool")
_STORE_IN_FRAME = re.compile(r"v?mov\w* %\w+,\s*\S*\(%r[bs]p\)")
_MAKES_FRAME = re.compile(r"endbr64|nop|push|\w+ \S+,\s*%r[bs]p$|" + _STORE_IN_FRAME.pattern)
_LONGEST_PROLOGUE = 512


def _with_callers(host: Host, depth: int) -> Scope:
    """In an inlined function, an expression that names none of its parameters may be its caller's."""
    inner = host.scope(depth)

    def evaluate(expression: str) -> Value:
        try:
            return inner.evaluate(expression)
        except DbgextError:
            if names_in(expression).intersection(name for name, _ in inner.parameters()):
                raise
            return _with_callers(host, depth - 1).evaluate(expression)

    return inner._replace(evaluate=evaluate) if depth else inner


def _prologue(process: Debuggee, pc: int) -> list[str] | None:
    """Return the instructions of an x86-64 function before an address, unless the optimiser has cloned it."""
    if ("prologue", pc) not in process.cache:
        module = process.module_at(pc)
        found: list[str] | None = None
        symbol = module.symbol_at(pc) if module and process.architecture == "x86_64" else None
        if symbol and "." not in symbol.name and pc - symbol.address < _LONGEST_PROLOGUE:
            address, found = symbol.address, []
            while address < pc:
                text, length = process.host.instruction(address)
                address, found = address + length, [*found, text]
        process.cache["prologue", pc] = found
    prologue: list[str] | None = process.cache["prologue", pc]
    return prologue


def _misplaced(
    process: Debuggee, parameters: _Parameters, top: int | None, prologue: list[str] | None
) -> set[str]:
    """Return the parameters that are not, or not yet, where they are said to be."""
    kinds = (*_WORDS, "float")
    places = {
        name: at for name, value in parameters if value.type.kind != "reference" and (at := value.address)
    }
    scalars = {name for name, value in parameters if value.type.kind in kinds}
    try:
        check_frame(process)
    except DbgextError:
        return set(places)
    if top is None or prologue is None:
        return set()
    passed = {name for name, at in places.items() if at >= top - 8}
    saved = scalars.intersection(places) - passed
    # Clang gives those that were passed on the stack the place that they have once the frame is made.
    is_shifted = top not in places.values()
    is_early = sum(bool(_STORE_IN_FRAME.match(each)) for each in prologue) < len(saved)
    return (scalars & passed if is_shifted else set()) | (saved if is_early else set())


def _as_passed(
    process: Debuggee, thread: Thread, scope: Scope, top: int, prologue: list[str]
) -> dict[str, Value]:
    """Return the integers and pointers among the parameters that are still where the caller has put them."""
    result, found = scope.result_type(), dict[str, Value]()
    if result is None or result.kind == "struct":  # which may take a register
        return found
    is_untouched = all(map(_MAKES_FRAME.match, prologue))
    words = [(name, value.type) for name, value in scope.parameters() if value.type.kind != "float"]
    for place, (name, holder) in enumerate(words):
        if holder.kind not in _WORDS:
            break
        if place >= len(REGISTERS):
            found[name] = process.host.value_at(top + 8 * (place - len(REGISTERS)), holder)
        elif is_untouched and holder.kind == "reference":
            found[name] = process.host.value_at(thread.register(REGISTERS[place]), holder.target)
        elif is_untouched:
            word = thread.register(REGISTERS[place]).to_bytes(8, "little")
            found[name] = process.host.value_from(word[: holder.size], holder)
    return found


def scope_of(process: Debuggee, thread: Thread, depth: int, caller: Frame | None) -> Scope:
    """Return the names of the call that is inlined that deep. Give `caller` at a function's entry."""
    scope = _with_callers(process.host, depth)
    parameters = scope.parameters()
    scope = scope._replace(parameters=lambda: parameters)
    prologue = _prologue(process, thread.register("pc")) if caller and parameters else None
    if not (misplaced := _misplaced(process, parameters, caller.sp if caller else None, prologue)):
        return scope
    passed = (
        _as_passed(process, thread, scope, caller.sp, prologue) if caller and prologue is not None else {}
    )
    mended = [
        (name, passed.get(name, Lost(value.type, 0)) if name in misplaced else value)
        for name, value in parameters
    ]

    def evaluate(expression: str) -> Value:
        """`value_of` works out all else from the names."""
        if not (names := misplaced.intersection(names_in(expression))):
            return scope.evaluate(expression)
        if expression not in passed:
            raise DbgextError(f"{process.host.name} has the wrong place for '{min(names)}' here")
        return passed[expression]

    return scope._replace(evaluate=evaluate, parameters=lambda: mended)
