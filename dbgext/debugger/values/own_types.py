"""Adapters for the user's own types, from tensor-type or from a Python function."""

from __future__ import annotations

import numbers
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
from dbgext.debugger.values.computed import computed_pointer
from dbgext.debugger.values.formulas import as_pointer, item_of, number_in
from dbgext.debugger.values.member_formulas import list_formula, member_formula
from dbgext.debugger.values.objects import Array, Struct
from dbgext.debugger.values.resolve import OWN_ADAPTERS, Pointer, ViewFlags, apply_flags, locate, numbers_at
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError
from dbgext.support.this_python import PACKAGE_PARENT
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.scales import Numbers, dequantised
from dbgext.tensor.source import ArrayTensor
from dbgext.tensor.view import TensorView

_OWN_CODE = os.path.join(PACKAGE_PARENT, "dbgext", "")
_Found = Callable[[Debuggee, Value], TensorView]


class Description(NamedTuple):
    data: str
    shape: str | None
    strides: str | None
    byte_strides: str | None
    dtype: str | None
    layout: str | None
    scale: str | None = None
    zero_point: str | None = None
    axis: str | None = None
    group: str | None = None


def _dtype_rule(text: str) -> Callable[[Value], DType]:
    """A dtype, or MEMBER:VALUE=DTYPE,... where a value is a number or an enumerator."""
    member, colon, cases = text.partition(":")
    if not colon:
        fixed = dtype_named(text)
        return lambda this: fixed
    selector, pairs = member_formula(member), (case.partition("=") for case in cases.split(","))
    table = {key.strip().rpartition("::")[2]: dtype_named(name.strip()) for key, _, name in pairs}

    def choose(this: Value) -> DType:
        value = cxx.referent(selector(this))
        names = value.type.enumerators() if value.type.kind == "enum" else {}
        keys = [str(value.integer()), *(name for name, number in names.items() if number == value.integer())]
        if dtype := next((table[key] for key in keys if key in table), None):
            return dtype
        raise DbgextError(f"{member} is {keys[-1]}, which --dtype does not list", "add it there")

    return choose


def _located(process: Debuggee, data: Value) -> TensorView | Pointer:
    pointer = as_pointer(data)
    if pointer is None:
        address = number_in(data)
        return (
            Pointer(address, None, "address")
            if isinstance(address, int)
            else locate(process, data, ViewFlags())
        )
    element = pointer.type.target
    dtype = cxx.array_layout(element)[1]
    if pointer.length is not None:
        return cxx.sequence_view(cxx.Items(pointer.integer(), pointer.length, element), "array")
    if element.kind == "pointer":
        raise DbgextError("its data are separate rows", "read one row, with --shape")
    if element.kind == "struct" and dtype is None:
        return _located(process, item_of(pointer, 0))
    return Pointer(pointer.integer(), dtype, "pointer")


def _numbers(process: Debuggee, value: Value) -> Numbers:
    number = number_in(value)
    return numbers_at(process, _located(process, value), ViewFlags()) if number is None else number


def _described(description: Description) -> _Found:
    data = member_formula(description.data)
    lists = (
        description.shape,
        description.strides or description.byte_strides,
        description.axis,
        description.group,
    )
    shape, strides, axis, group = (list_formula(text) if text else lambda this: None for text in lists)
    scale, zero_point = (
        member_formula(text) if text else None for text in (description.scale, description.zero_point)
    )
    dtype_of = _dtype_rule(description.dtype) if description.dtype else lambda this: None

    def view(process: Debuggee, this: Value) -> TensorView:
        found = _located(process, data(this))
        sizes, steps, dtype = shape(this), strides(this), dtype_of(this) or found.dtype
        if sizes and min(sizes) < 0 and "-1" not in str(description.shape):  # a -1 would be worked out
            raise DbgextError(f"its shape {list(sizes)} is not plausible", "it may not be constructed yet")
        if description.byte_strides and steps and dtype:
            steps = element_strides(sizes or (), steps, dtype)
        view = apply_flags(found, ViewFlags(sizes, dtype, steps, description.layout))
        if scale is None and zero_point is None:
            return view
        factors = (
            _numbers(process, each(this)) if each else plain
            for each, plain in ((scale, 1.0), (zero_point, 0))
        )
        return dequantised(view, next(factors), next(factors), (axis(this) or [None])[0], group(this))

    return view


def _register(name: str, find: _Found) -> None:
    plain = template_name(re.sub(r"^\s*(struct |class )?\s*(::)?", "", name))
    if not re.fullmatch(r"[\w: ]+", plain):
        raise DbgextError(f"'{name}' is not the name of a class", "write it as `whatis` does, without * or &")
    if "<" in name:
        raise DbgextError("a description serves every instance of a template", f"name it as {plain}")

    def view(process: Debuggee, value: Value) -> TensorView:
        try:
            return replace(find(process, value), type_name=plain)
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


def _value_of(member: Struct | Array, this: Value) -> Value:
    return member() if isinstance(member, Struct) else computed_pointer(this, *member())


def _returned_numbers(process: Debuggee, given: Any, this: Value) -> Numbers:
    if isinstance(given, (Struct, Array)):
        return _numbers(process, _value_of(given, this))
    return float(given) if isinstance(given, numbers.Real) else ArrayTensor(given)


def add_function(name: str, function: Callable[[Any], Any]) -> None:
    def view(process: Debuggee, this: Value) -> TensorView:
        result = function(Struct(process, this))
        if isinstance(result, (Struct, Array)):
            return apply_flags(_located(process, _value_of(result, this)), ViewFlags())
        if not isinstance(result, TensorView):
            raise TypeError(f"it returned {type(result).__name__}, not a TensorView")
        result = replace(result, address=operator.index(result.address))
        scale, zero_point = (
            _returned_numbers(process, each, this)
            for each in (1.0 if result.scale is None else result.scale, result.zero_point)
        )
        if result.scale is None and zero_point == 0:
            return result
        group = (result.group,) if isinstance(result.group, int) else result.group
        return dequantised(result, scale, zero_point, result.axis, group)

    _register(name, view)
