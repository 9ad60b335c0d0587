"""tensor-print."""

from __future__ import annotations

import json

from dbgext.debugger.commands.operands import (
    has_view_flags,
    live_tensor,
    names_to_show,
    tensor_expression,
    tensors_here,
)
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.spaces import place_text
from dbgext.debugger.probes.stops import Moment, OperatorStop
from dbgext.debugger.values.devices import CopiedView
from dbgext.debugger.values.resolve import readable
from dbgext.debugger.values.search import Found
from dbgext.runs.operators import argument_value
from dbgext.support.errors import DbgextError, printable
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.view import Factors, TensorView, shape_text


def _factors_text(factors: float | Factors, what: str) -> str:
    if isinstance(factors, Factors):
        return f"{factors.table.size} {what} for groups of {shape_text(factors.group)}"
    return f"{factors:g}"


def heading_of(view: TensorView) -> str:
    lazy = [name for name, is_set in (("conjugated", view.conjugate), ("negated", view.negate)) if is_set]
    scaled = []
    if view.scale is not None:
        zero_point, scale = _factors_text(view.zero_point, "zero points"), _factors_text(view.scale, "scales")
        scaled = [f"dequantised by (q - {zero_point}) * {scale}"]
    details = [describe_layout(view), *lazy, *scaled, *filter(None, [view.note])]
    return f"{view.type_name} {view.dtype} {shape_text(view.shape)}, {', '.join(details)}"


def _line(process: Debuggee, found: Found) -> str:
    from dbgext.report.tensor import statistics_text
    from dbgext.tensor.stats import statistics_of

    try:
        tensor = readable(process, found.view())
        statistics = statistics_text(statistics_of(tensor), tensor.dtype.kind == "complex")
    except DbgextError as error:
        return f"{found.name}: <{error.cause}>"
    return f"{found.name}: {heading_of(tensor.view)}" + (f"  {statistics}" if tensor.size else "")


def _list_operator(process: Debuggee, stop: OperatorStop, tensors: list[Found]) -> None:
    call, position = stop.call, stop.position
    place = [
        f" of {call.origin.scope}" if call.origin.scope else "",
        f", step {position.step}" if position else "",
    ]
    lines = [f"operator {call.op}{''.join(place)}: {stop.moment.value}"]
    for role in ("input", "output"):
        listed = [(named, found) for named, found in zip(stop.tensors, tensors) if named.role == role]
        if listed:
            lines.append(f"{role}s:")
        for named, found in listed:
            first, *others = names_to_show(process, named)
            label = f"{first} ({', '.join(others)})" if others else first
            if role == "output" and stop.moment is Moment.ENTRY and named.operand.view:
                lines.append(f"  {label}: {heading_of(named.operand.view)}  not written yet")
            else:
                lines.append(f"  {_line(process, found._replace(name=label))}")
        if role == "output" and not listed and stop.moment is not Moment.RETURN:
            lines.append("outputs: known after `break-seq return` and `continue`")
    lines += ["arguments:"] if call.arguments else []
    lines += [f"  {name} = {json.dumps(argument_value(value))}" for name, value in call.arguments.items()]
    process.host.write("\n".join(map(printable, lines)))


def _list_all(session: Session, process: Debuggee) -> None:
    stop = session.follower.current(process)
    tensors, search = tensors_here(process, stop)
    if stop:
        _list_operator(process, stop, tensors)
    if search:
        for found in search.tensors():
            process.host.write(printable(_line(process, found)))
        for remark in search.gaps() if stop else search.remarks():
            process.host.write(remark)


def execute(session: Session, words: list[str]) -> None:
    arguments = parser_for("tensor-print").parse(words)
    if arguments.tensor is None:
        if has_view_flags(arguments):
            raise DbgextError(
                "view flags need a TENSOR", "name one, or drop them to list the frame's tensors"
            )
        _list_all(session, Debuggee(session.host))
        return
    tensor = live_tensor(session, Debuggee(session.host), tensor_expression(arguments.tensor, arguments))
    from dbgext.report.tensor import tensor_text

    place = "" if isinstance(tensor.view, CopiedView) else f", {place_text(tensor.view.byte_range()[0])}"
    heading = f"{arguments.tensor}: {heading_of(tensor.view)}{place}"
    session.host.write(tensor_text(heading, tensor))
