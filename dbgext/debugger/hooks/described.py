"""An operator as the user describes it with --at, and the Call that its expressions give at a stop."""

from __future__ import annotations

import contextlib
import functools
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand, operand
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import Host
from dbgext.debugger.host.values import Scope, Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.devices import OnCuda
from dbgext.debugger.values.expressions import Evaluate, TensorExpression, value_of
from dbgext.debugger.values.resolve import ViewFlags, apply_flags, library_at, locate
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_VARIABLE = re.compile(r"(?<![\w.])(?<!->)[A-Za-z_]\w*")


class CustomOperator(NamedTuple):
    location: str
    name: str | None
    inputs: list[TensorExpression]
    outputs: list[TensorExpression]


def _container(value: Value) -> Value | None:
    """The object that an expression leads to, if the function could still resize or reallocate it."""
    while True:
        if cxx.is_smart_pointer(value.type):
            value = cxx.pointer_inside(value) or value
        if value.type.kind not in ("reference", "pointer") or value.type.target.kind != "struct":
            return value if value.type.kind == "struct" and value.address else None
        value = value.dereference()


def _anywhere(find: Callable[[], TensorView], flags: ViewFlags) -> TensorView:
    """Return a view even if it lies on a GPU, from where DeviceCalls will have it copied."""
    try:
        return find()
    except OnCuda as found:
        return apply_flags(found.view(), flags)


def _now(process: Debuggee, evaluate: Evaluate, tensor: TensorExpression, flags: ViewFlags) -> TensorView:
    return _anywhere(lambda: apply_flags(tensor.find(process, evaluate, flags), flags), flags)


def _input(process: Debuggee, evaluate: Evaluate, tensor: TensorExpression) -> TensorView:
    return _now(process, evaluate, tensor, tensor.resolved_flags(process.host, evaluate))


def _later(
    process: Debuggee, evaluate: Evaluate, frame: range, tensor: TensorExpression
) -> Callable[[], TensorView]:
    """Resolve now what will be gone on return, and leave the rest until then."""
    flags = tensor.resolved_flags(process.host, evaluate)
    value = None if "@" in tensor.text else value_of(tensor.text, evaluate)
    if value is not None and value.type.kind in ("pointer", "int", "uint"):
        is_bare = value.type.size == 8 and (value.type.kind != "pointer" or value.type.target.kind == "void")
        if runtime := flags.runtime or (library_at(process, value.integer()) if is_bare else None):
            find = functools.partial(
                tensor.framework_view, process, value.integer(), replace(flags, runtime=runtime)
            )
            return lambda: _anywhere(find, flags)
    held = _container(value) if value is not None else None
    if held is not None and held.address not in frame:
        again = functools.partial(process.host.value_at, cxx.address_of(held), held.type)
        return lambda: _anywhere(lambda: apply_flags(locate(process, again(), flags), flags), flags)
    view = _now(process, evaluate, tensor, flags)
    return lambda: view


def _finder(
    process: Debuggee, evaluate: Evaluate, frame: range, slot: int, tensor: TensorExpression
) -> Callable[[], Operand]:
    try:
        find = _later(process, evaluate, frame, tensor)
    except DbgextError as error:
        return functools.partial(Operand, slot, None, error=error.cause, parameter=tensor.text)
    return lambda: operand(slot, find)._replace(parameter=tensor.text)


def _shortest(single: float) -> float:
    """1e-05 for the float32 that is nearest to it."""
    spellings = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    with contextlib.suppress(OverflowError):
        return next(
            (each for each in spellings if struct.pack("f", each) == struct.pack("f", single)), single
        )
    return single


def _scalar(process: Debuggee, value: Value) -> object:
    """None for anything else, and for an address, which differs from run to run."""
    kind = value.type.kind
    if kind == "float":
        return _shortest(value.real()) if value.type.size == 4 else value.real()
    if kind == "enum":
        return cxx.text_of(process, value)
    if kind == "bool":
        return bool(value.integer())
    if kind in ("int", "uint") and not any(name.endswith("intptr_t") for name in value.type.names):
        return value.integer()
    return None


def scalar_parameters(process: Debuggee, scope: Scope) -> dict[str, object]:
    found = {}
    for name, value in scope.parameters():
        with contextlib.suppress(DbgextError):  # it was optimised out
            if (scalar := _scalar(process, value)) is not None:
                found[name] = scalar
    return found


def scope_with_callers(host: Host, depth: int) -> Scope:
    """In an inlined function, an expression that names none of its parameters may be its caller's."""
    inner = host.scope(depth)

    def evaluate(expression: str) -> Value:
        try:
            return inner.evaluate(expression)
        except DbgextError:
            if {name for name, _ in inner.parameters()}.intersection(_VARIABLE.findall(expression)):
                raise
            return scope_with_callers(host, depth - 1).evaluate(expression)

    return inner._replace(evaluate=evaluate) if depth else inner


def describe(call: Call, operator: CustomOperator, process: Debuggee, scope: Scope, frame: range) -> None:
    """Give a call its name and tensors. `frame` is the stack that will be gone when it ends."""
    if operator.name:
        call.name = call.op = cxx.text_of(process, scope.evaluate(operator.name))
    inputs = [
        operand(slot, functools.partial(_input, process, scope.evaluate, tensor))._replace(
            parameter=tensor.text
        )
        for slot, tensor in enumerate(operator.inputs)
    ]
    finders = [_finder(process, scope.evaluate, frame, *each) for each in enumerate(operator.outputs)]
    call.inputs = lambda: inputs
    call.outputs = lambda: [find() for find in finders]
