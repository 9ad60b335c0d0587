"""The variables of inlined functions in GDB, which hides such a frame at its first instruction."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Hashable

import gdb

from dbgext.debugger.host.base import cannot_evaluate, optimised_out
from dbgext.debugger.host.gdb_values import GdbType, GdbValue, evaluate, without_calls
from dbgext.debugger.host.values import Scope, Value
from dbgext.support.debug_types import Type
from dbgext.support.places import Place

_STRING_OR_NAME = re.compile(r""""(?:\\.|[^"])*"|(?<![\w.$])(?<!->)(?<!::)[A-Za-z_]\w*\b(?!::)""")


def _functions_at(pc: int) -> list[tuple[gdb.Block, gdb.Block]]:
    """From the real function inwards: each one's own block, and its innermost block at the address."""
    found = []
    with contextlib.suppress(RuntimeError):
        block = innermost = gdb.block_for_pc(pc)
        while block is not None and innermost is not None and not block.is_static:
            if block.function:
                found.append((block, innermost))
                innermost = block.superblock
                # A parallel region's function is nested in its owner's block, but lies outside its code.
                if innermost and not innermost.start <= pc < innermost.end:
                    break
            block = block.superblock
    return found[::-1]


def places(pc: int) -> list[Place]:
    def source(symtab: gdb.Symtab | None, line: int) -> str | None:
        return f"{symtab.fullname()}:{line}" if symtab and line else None

    line = gdb.find_pc_line(pc)
    position, found = source(line.symtab, line.line), []
    for function in filter(None, (block.function for block, _ in _functions_at(pc)[::-1])):
        found.append(Place(function.print_name, position))
        position = source(function.symtab, function.line)  # an inlined function's call site
    return found


def inlined_at(pc: int) -> list[Hashable]:
    return [(each.start, each.end, each.function and each.function.line) for each, _ in _functions_at(pc)[1:]]


def _variable(block: gdb.Block, name: str) -> gdb.Value | None:
    symbol, is_member = gdb.lookup_symbol(name, block)
    if is_member and (this := _variable(block, "this")) is not None:
        return this.dereference()[name]
    is_variable = symbol is not None and (symbol.is_argument or symbol.is_variable or symbol.is_constant)
    return symbol.value(gdb.newest_frame()) if symbol is not None and is_variable else None


def _evaluate_in(block: gdb.Block, expression: str) -> Value:
    """GDB parses only in a frame's scope, so each variable is replaced by a convenience variable."""

    def replaced(name: re.Match[str]) -> str:
        value = None if name[0].startswith('"') else _variable(block, name[0])
        if value is None:
            return name[0]
        if value.is_optimized_out:
            raise optimised_out(f"'{name[0]}'")
        is_object = value.type.strip_typedefs().code in (gdb.TYPE_CODE_ARRAY, gdb.TYPE_CODE_STRUCT)
        address = value.address if is_object else None
        gdb.set_convenience_variable(f"_dbgext_{name[0]}", value if address is None else address)
        return f"$_dbgext_{name[0]}" if address is None else f"(*$_dbgext_{name[0]})"

    try:
        value = _variable(block, expression) if expression.isidentifier() else None
        if value is None:
            value = without_calls(_STRING_OR_NAME.sub(replaced, expression), expression)
    except gdb.error as error:
        raise cannot_evaluate(expression, str(error)) from None
    return GdbValue(value, expression)


def _in_declared_order(function: gdb.Block) -> list[gdb.Symbol]:
    """GCC lists the parameters of an inlined call backwards, and those of a clone in any order."""
    symbols, own = [each for each in function if each.is_argument], function.function
    if own and (whole := gdb.lookup_global_symbol(own.name)) and whole.is_function:
        with contextlib.suppress(gdb.error, RuntimeError, ValueError, IndexError):
            names = [
                each.name for each in _functions_at(int(whole.value().address or 0))[0][0] if each.is_argument
            ]
            return sorted(symbols, key=lambda each: names.index(each.name))
    is_inlined = function.superblock and not function.superblock.is_static
    is_backwards = own and is_inlined and (own.symtab.producer or "").startswith("GNU")
    return symbols[::-1] if is_backwards else symbols


def _parameters(function: gdb.Block) -> list[tuple[str, Value]]:
    found: list[tuple[str, Value]] = []
    for symbol in _in_declared_order(function):
        with contextlib.suppress(gdb.error):
            found.append((symbol.name, GdbValue(symbol.value(gdb.newest_frame()), symbol.name)))
    return found


def _result_type(function: gdb.Block) -> Type | None:
    symbol = function.function
    return GdbType(symbol.type.target()) if symbol and symbol.type else None


def scope(depth: int) -> Scope:
    frame = gdb.newest_frame()
    functions = _functions_at(frame.pc())
    if depth >= len(functions):
        return Scope(evaluate, list, lambda: None)
    function, innermost = functions[depth]
    is_plain = len(functions) == 1
    return Scope(
        evaluate if is_plain else functools.partial(_evaluate_in, innermost),
        functools.partial(_parameters, function),
        functools.partial(_result_type, functions[0][0]),
    )
