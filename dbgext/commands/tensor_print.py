"""tensor-print, and the summary that plain `print` shows."""

from __future__ import annotations

from dbgext.commands.operands import has_view_flags, live_tensor, readable, tensor_expression
from dbgext.commands.session import Session
from dbgext.commands.syntax import parser_for
from dbgext.host.values import Value
from dbgext.native.process import Process
from dbgext.support.errors import DbgextError, printable
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.view import TensorView, shape_text
from dbgext.values.resolve import ViewFlags, apply_flags, locate
from dbgext.values.search import Found, FrameSearch


def _heading(view: TensorView) -> str:
    lazy = [name for name, is_set in (("conjugated", view.conjugate), ("negated", view.negate)) if is_set]
    scaled = [] if view.scale is None else [f"dequantised by (q - {view.zero_point:g}) * {view.scale:g}"]
    details = [describe_layout(view), *lazy, *scaled, *filter(None, [view.note])]
    return f"{view.type_name} {view.dtype} {shape_text(view.shape)}, {', '.join(details)}"


def summarise(session: Session, value: Value) -> str:
    process = Process(session.host)
    view = apply_flags(locate(process, value, ViewFlags()), ViewFlags())
    try:
        from dbgext.report.tensor import first_values_text
    except ModuleNotFoundError:
        return _heading(view)
    return f"{_heading(view)} = {first_values_text(readable(process, view))}"


def _line(process: Process, found: Found) -> str:
    from dbgext.report.tensor import statistics_text
    from dbgext.tensor.stats import statistics_of

    try:
        tensor = readable(process, found.view())
        statistics = statistics_text(statistics_of(tensor), tensor.dtype.kind == "complex")
    except DbgextError as error:
        return f"{found.name}: <{error.cause}>"
    return f"{found.name}: {_heading(tensor.view)}" + (f"  {statistics}" if tensor.size else "")


def _list_frame(process: Process) -> None:
    search = FrameSearch(process)
    for found in search.tensors():
        process.host.write(printable(_line(process, found)))
    for remark in search.remarks():
        process.host.write(remark)


def execute(session: Session, words: list[str]) -> None:
    arguments = parser_for("tensor-print").parse(words)
    if arguments.tensor is None:
        if has_view_flags(arguments):
            raise DbgextError(
                "view flags need a TENSOR", "name one, or drop them to list the frame's tensors"
            )
        _list_frame(Process(session.host))
        return
    tensor = live_tensor(Process(session.host), tensor_expression(arguments.tensor, arguments))
    from dbgext.report.tensor import tensor_text

    heading = f"{arguments.tensor}: {_heading(tensor.view)}, at {tensor.view.byte_range()[0]:#x}"
    session.host.write(tensor_text(heading, tensor))
