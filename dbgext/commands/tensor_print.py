"""tensor-print, and the summary that plain `print` shows."""

from __future__ import annotations

from dbgext.commands.operands import live_tensor, operand_parser, readable, tensor_expression
from dbgext.commands.session import Session
from dbgext.host.values import Value
from dbgext.native.process import Process
from dbgext.runtimes.resolve import ViewFlags, apply_flags, locate
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.view import TensorView, shape_text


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


def execute(session: Session, words: list[str]) -> None:
    arguments = operand_parser("tensor-print").parse(words)
    tensor = live_tensor(Process(session.host), tensor_expression(arguments.tensor, arguments))
    from dbgext.report.tensor import tensor_text

    heading = f"{arguments.tensor}: {_heading(tensor.view)}, at {tensor.view.byte_range()[0]:#x}"
    session.host.write(tensor_text(heading, tensor))
