"""TENSOR operands: an expression or the name of an operator's tensor, and its view flags."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable
from typing import TypeVar

from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.commands.words import split_words
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.probes.stops import Moment, Named, OperatorStop, Use
from dbgext.debugger.values.cuda import CUDA_DRIVER, is_managed
from dbgext.debugger.values.devices import CopiedView, OnDevice, copy_from_cuda
from dbgext.debugger.values.expressions import TensorExpression, value_of
from dbgext.debugger.values.resolve import Pointer, ViewFlags, apply_flags, readable
from dbgext.debugger.values.search import Found, FrameSearch
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_PREFIX = "op:"
_UNSEEN = "while a command copied device memory, no thread was traced"
_Found = TypeVar("_Found")
_COULD_BE_NAME = re.compile(r"[A-Za-z_/]")


def tensor_expression(text: str, arguments: argparse.Namespace) -> TensorExpression:
    flags = ViewFlags(
        dtype=arguments.dtype, layout=arguments.layout, runtime=arguments.runtime, field=arguments.field
    )
    scale, zero_point = (
        parse_tensor(each) if isinstance(each, str) else each
        for each in (arguments.scale, arguments.zero_point)
    )
    lists = arguments.shape, arguments.strides, arguments.group
    return TensorExpression(text, flags, *lists, arguments.axis, arguments.part, scale, zero_point)


def has_view_flags(arguments: argparse.Namespace) -> bool:
    return tensor_expression("", arguments) != TensorExpression("")


def parse_tensor(text: str) -> TensorExpression:
    """For a TENSOR given as one string, in which the expression needs no quotes."""
    expression, *flags = re.split(r"\s(?=--[a-z])", text, maxsplit=1)
    words = split_words(expression)
    arguments = parser_for("tensor-print").parse(["_", *split_words("".join(flags))])
    return tensor_expression(words[0] if len(words) == 1 else expression.strip(), arguments)


def _copied(session: Session, copy: Callable[[], CopiedView]) -> CopiedView:
    view = copy()
    session.host.write(
        f"copied from the device by {view.copier}, in a call that let the program's other threads run"
    )
    if (
        session.trace
        and session.trace.recorder
        and _UNSEEN not in session.trace.recorder.recording.info.get("notes", ())
    ):
        session.trace.remark(_UNSEEN)
    return view


def found_anywhere(session: Session, find: Callable[[], _Found]) -> _Found | CopiedView:
    """For commands that may call into the process, to copy a tensor that is on a device."""
    try:
        return find()
    except OnDevice as found:
        return _copied(session, functools.partial(found.copy, Debuggee(session.host)))


def readable_anywhere(session: Session, process: Debuggee, view: TensorView) -> ViewTensor:
    """Likewise, for a bare pointer that only CUDA can read."""
    is_in_doubt = process.is_local and not isinstance(view, CopiedView) and not process.host.is_in_kernel
    try:
        if not (is_in_doubt and is_managed(process, view.address)):
            return readable(process, view)
    except UnreadableMemory:
        if not (is_in_doubt and process.module_named(CUDA_DRIVER)):
            raise
    return readable(process, _copied(session, lambda: copy_from_cuda(process, view)))


def names_to_show(process: Debuggee, named: Named) -> list[str]:
    """A name that a variable of the frame also has needs its prefix."""
    hidden = process.host.variable_names()
    return [f"{_PREFIX}{name}" if name in hidden else name for name in named.names]


def _is_expression(process: Debuggee, text: str) -> bool:
    try:
        value_of(text, process.host.evaluate)
    except DbgextError:
        return False
    return True


def _no_such_tensor(stop: OperatorStop, name: str) -> DbgextError:
    known = ", ".join(each.names[0] for each in stop.tensors) or "none"
    has_outputs = any(each.role == "output" for each in stop.tensors) or stop.moment is Moment.RETURN
    later = "" if has_outputs else ", and its outputs come after `break-seq return` and `continue`"
    return DbgextError(
        f"'{name}' is no variable here, and no tensor of {stop.call.op}", f"it has {known}{later}"
    )


def operand_named(session: Session, process: Debuggee, text: str) -> tuple[OperatorStop, Named] | None:
    """The operator's tensor that a TENSOR names. It hides a global, but no variable of the frame."""
    is_marked = text.startswith(_PREFIX) and not text.startswith(f"{_PREFIX}:")
    name = text[len(_PREFIX) :] if is_marked else text
    variables = [] if is_marked or not _COULD_BE_NAME.match(name) else process.host.variable_names()
    if not (is_marked or _COULD_BE_NAME.match(name)) or re.split(r"\W", name)[0] in variables:
        return None
    stop = session.follower.current(process)
    if stop is None and is_marked:
        raise DbgextError("the program is not stopped in an operator", "stop in one with `break-seq op:NAME`")
    if stop is None:
        return None
    named = stop.find(name)
    if not is_marked and named is None and not re.fullmatch(r"[\w./]+", name):
        return None  # it may have side effects, so it is evaluated only once
    if not is_marked and (named is None or "this" in variables) and _is_expression(process, text):
        return None
    if named is None:
        raise _no_such_tensor(stop, name)
    return stop, named


def find_tensor(
    session: Session, process: Debuggee, tensor: TensorExpression, flags: ViewFlags, use: Use = Use.READ
) -> TensorView | Pointer:
    if found := operand_named(session, process, tensor.text):
        return found[0].view(found[1], use)
    return tensor.find(process, process.host.evaluate, flags)


def view_of(session: Session, process: Debuggee, tensor: TensorExpression, use: Use = Use.READ) -> TensorView:
    flags = tensor.resolved_flags(process.host, process.host.evaluate)
    return apply_flags(find_tensor(session, process, tensor, flags, use), flags)


def live_tensor(
    session: Session, process: Debuggee, tensor: TensorExpression, use: Use = Use.READ
) -> ViewTensor:
    if use is Use.WRITE:
        process.host.refuse_in_kernel("a tensor can only be read")
        view = view_of(session, process, tensor, use)
        if isinstance(view, CopiedView):
            raise DbgextError(
                f"{tensor.text} is not in memory, so it can only be read", "name a tensor that is"
            )
        return readable(process, view)
    flags = tensor.resolved_flags(process.host, process.host.evaluate)
    found = found_anywhere(session, lambda: find_tensor(session, process, tensor, flags))
    return readable_anywhere(session, process, apply_flags(found, flags))


def tensors_here(process: Debuggee, stop: OperatorStop | None) -> tuple[list[Found], FrameSearch | None]:
    """The operator's tensors, and a search of the frame unless that is only the runtime's own dispatcher."""
    if stop is None:
        return [], FrameSearch(process)
    found = [
        Found(names_to_show(process, each)[0], functools.partial(stop.view, each)) for each in stop.tensors
    ]
    has_variables = stop.moment is Moment.INSIDE or process.host.variable_names()
    return found, FrameSearch(process) if has_variables else None
