"""Adapters for the user's own types, from tensor-type or from a Python function."""

from __future__ import annotations

import operator
import os
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter, element_strides
from dbgext.debugger.values.formulas import formula, list_formula
from dbgext.debugger.values.objects import Array, Struct
from dbgext.debugger.values.resolve import OWN_ADAPTERS, Pointer, ViewFlags, apply_flags, locate
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError
from dbgext.support.this_python import PACKAGE_PARENT
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.view import TensorView

_OWN_CODE = os.path.join(PACKAGE_PARENT, "dbgext", "")
_Found = Callable[[Debuggee, Struct], TensorView]


class Description(NamedTuple):
    data: str
    shape: str | None
    strides: str | None
    byte_strides: str | None
    dtype: str | None
    layout: str | None


def _dtype_rule(text: str) -> Callable[[Struct], DType]:
    """A dtype, or MEMBER:VALUE=DTYPE,... where a value is a number or an enumerator."""
    member, colon, cases = text.partition(":")
    if not colon:
        fixed = dtype_named(text)
        return lambda this: fixed
    selector, pairs = formula(member), (case.partition("=") for case in cases.split(","))
    table = {key.strip().rpartition("::")[2]: dtype_named(name.strip()) for key, _, name in pairs}

    def choose(this: Struct) -> DType:
        value = selector(this)
        keys = [str(operator.index(value)), getattr(value, "name", None)]
        if dtype := next((table[key] for key in keys if key in table), None):
            return dtype
        raise DbgextError(f"{member} is {keys[1] or keys[0]}, which --dtype does not list", "add it there")

    return choose


def _located(process: Debuggee, data: object) -> TensorView | Pointer:
    if isinstance(data, Struct):
        return locate(process, data(), ViewFlags())
    if not isinstance(data, Array):
        return Pointer(operator.index(data), None, "address")  # type: ignore[arg-type]
    address, element, length = data()
    dtype = cxx.array_layout(element)[1]
    if length is not None:
        return cxx.sequence_view(cxx.Items(address, length, element), "array")
    if element.kind == "struct" and dtype is None:
        return _located(process, data[0])
    return Pointer(address, dtype, "pointer")


def _described(description: Description) -> _Found:
    data = formula(description.data)
    shape, strides = (
        list_formula(text) if text else lambda this: None
        for text in (description.shape, description.strides or description.byte_strides)
    )
    dtype_of = _dtype_rule(description.dtype) if description.dtype else lambda this: None

    def view(process: Debuggee, this: Struct) -> TensorView:
        found = _located(process, data(this))
        sizes, steps, dtype = shape(this), strides(this), dtype_of(this) or found.dtype
        if sizes and min(sizes) < 0 and "-1" not in str(description.shape):  # a -1 would be worked out
            raise DbgextError(f"its shape {list(sizes)} is not plausible", "it may not be constructed yet")
        if description.byte_strides and steps and dtype:
            steps = element_strides(sizes or (), steps, dtype)
        return apply_flags(found, ViewFlags(sizes, dtype, steps, description.layout))

    return view


def _register(name: str, find: _Found) -> None:
    plain = template_name(re.sub(r"^\s*(struct |class )?\s*(::)?", "", name))
    if not re.fullmatch(r"[\w: ]+", plain):
        raise DbgextError(f"'{name}' is not the name of a class", "write it as `whatis` does, without * or &")
    if "<" in name:
        raise DbgextError("a description serves every instance of a template", f"name it as {plain}")

    def view(process: Debuggee, value: Value) -> TensorView:
        try:
            return replace(find(process, Struct(process, value)), type_name=plain)
        except DbgextError:
            raise
        except RecursionError:
            raise DbgextError(f"{plain} describes itself", "name the member that holds its data") from None
        except Exception as error:
            own = [
                each
                for each in traceback.extract_tb(error.__traceback__)
                if not each.filename.startswith(_OWN_CODE)
            ]
            place = f" at {own[0].filename}:{own[0].lineno}" if own else ""
            raise DbgextError(
                f"the adapter for {plain} failed{place} ({type(error).__name__}: {error})", "correct it"
            ) from None

    OWN_ADAPTERS[plain] = Adapter((plain,), typed_view=view)


def add_description(name: str, description: Description) -> None:
    _register(name, _described(description))


def add_function(name: str, function: Callable[[Any], Any]) -> None:
    def view(process: Debuggee, this: Struct) -> TensorView:
        result = function(this)
        if isinstance(result, TensorView):
            return replace(result, address=operator.index(result.address))
        if isinstance(result, (Struct, Array)):
            return apply_flags(_located(process, result), ViewFlags())
        raise TypeError(f"it returned {type(result).__name__}, not a TensorView")

    _register(name, view)
