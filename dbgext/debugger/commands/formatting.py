"""A tensor as `print` and an IDE show it: a summary that expands to its shape, statistics and rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.tensor_print import heading_of
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.parts import Part
from dbgext.debugger.host.values import Value
from dbgext.debugger.values.resolve import ViewFlags, apply_flags, locate, readable
from dbgext.support.errors import DbgextError, one_line
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView, shape_text

_MOST_LISTED = 100  # a longer axis is divided into ranges


def _failure(error: Exception) -> str:
    return f"<{one_line(DbgextError(error.cause) if isinstance(error, DbgextError) else error)}>"


def _or_failure(text: Callable[[], str]) -> str:
    try:
        return text()
    except Exception as error:
        return _failure(error)


def _part(name: str, text: Callable[[], str], parts: Callable[[], list[Part]] | None = None) -> Part:
    return Part(name, functools.cache(functools.partial(_or_failure, text)), parts)


def _view(process: Debuggee, value: Value) -> TensorView:
    return apply_flags(locate(process, value, ViewFlags()), ViewFlags())


def summarise(session: Session, value: Value) -> str:
    def text() -> str:
        process = Debuggee(session.host)
        view = _view(process, value)
        try:
            from dbgext.report.tensor import first_values_text
        except ModuleNotFoundError:
            return heading_of(view)
        return f"{heading_of(view)} = {first_values_text(readable(process, view))}"

    return _or_failure(text)


def _statistics(tensor: ViewTensor) -> str:
    from dbgext.report.tensor import statistics_text
    from dbgext.tensor.stats import statistics_of

    return statistics_text(statistics_of(tensor), tensor.dtype.kind == "complex")


def _values(tensor: ViewTensor, index: tuple[int | slice, ...]) -> str:
    from dbgext.report.tensor import first_values_text

    part = ViewTensor(tensor.view.sliced(list(index)), tensor.memory)
    return first_values_text(part) if part.shape else str(part.read()[()])


def _rows(tensor: ViewTensor, outer: tuple[int, ...], rows: range) -> list[Part]:
    """Nothing is read until a part is shown."""
    length, parts = 1, []
    while len(rows) > length * _MOST_LISTED:
        length *= _MOST_LISTED
    for start in rows[::length]:
        end, inner = min(start + length, rows.stop), None
        if length > 1:
            inner = functools.partial(_rows, tensor, outer, range(start, end))
        elif len(outer) + 1 < len(tensor.shape):
            inner = functools.partial(_rows, tensor, (*outer, start), range(tensor.shape[len(outer) + 1]))
        name = f"[{start}:{end}]" if length > 1 else f"[{start}]"
        index = (*outer, slice(start, end) if length > 1 else start)
        parts.append(_part(name, functools.partial(_values, tensor, index), inner))
    return parts


def expand(session: Session, value: Value) -> list[Part]:
    try:
        process = Debuggee(session.host)
        tensor = readable(process, _view(process, value))
    except Exception:  # the summary says why, and the raw members are still there
        return []
    parts = [
        _part("[shape]", lambda: shape_text(tensor.shape)),
        _part("[dtype]", lambda: str(tensor.view.dtype)),
        _part("[layout]", lambda: describe_layout(tensor.view)),
    ]
    if tensor.size:
        parts.append(_part("[statistics]", functools.partial(_statistics, tensor)))
        parts += _rows(tensor, (), range(tensor.shape[0])) if tensor.shape else []
    return parts
