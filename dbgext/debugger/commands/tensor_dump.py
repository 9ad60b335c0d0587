"""tensor-dump."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dbgext.debugger.commands.operands import (
    found_anywhere,
    has_view_flags,
    live_tensor,
    tensor_expression,
    tensors_here,
)
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.values.resolve import readable
from dbgext.runs.gaps import Gap, GapCode
from dbgext.support.errors import DbgextError, printable
from dbgext.support.files import DiskFull
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.npy import save_npy
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import shape_text

if TYPE_CHECKING:
    from dbgext.capture.recording import Recording
    from dbgext.runs.record import Record


@contextlib.contextmanager
def _run(session: Session, process: Debuggee, folder: str | None = None) -> Iterator[Recording]:
    """A new run in the folder; else the trace being recorded; else the debugger's run of dumps."""
    from dbgext.capture.environment import describe
    from dbgext.capture.folders import unused_folder
    from dbgext.capture.options import Limits
    from dbgext.capture.recording import Recording

    if folder:
        fresh = Recording(os.path.expanduser(folder), Limits(), describe(process))
        with fresh:
            yield fresh
        return
    run = session.trace.recorder.recording if session.trace and session.trace.recorder else None
    if run is None:
        run = session.dumps = session.dumps or Recording(unused_folder(), Limits(), describe(process))
    try:
        yield run
    finally:
        run.save_info(finished=run is session.dumps)  # a run of dumps is whole after each one


def _record(session: Session, process: Debuggee, run: Recording, name: str) -> Record:
    from dbgext.runs.record import Record

    thread = session.host.current_thread()
    source = process.places(session.host.selected_pc())[0].source
    trace = session.trace
    step = trace.feed.step if trace and trace.recorder and run is trace.recorder.recording else 0
    return Record(0, name, "dump", step=step, source=source, thread=thread.id)


def _add(run: Recording, record: Record, tensor: ViewTensor) -> str:
    record.layout = describe_layout(tensor.view)
    return str(run.path / str(run.add_dump(record, tensor).file))


def _wrote(tensor: ViewTensor, path: str) -> str:
    details = [tensor.view.note] if tensor.view.note else []
    details += ["widened without loss"] if tensor.dtype.widened else []
    remark = f" ({'; '.join(details)})" if details else ""
    return f"wrote {tensor.dtype} {shape_text(tensor.shape)} to {path}{remark}"


def _dump_all(session: Session, process: Debuggee, folder: str | None) -> None:
    tensors, search = tensors_here(process, session.follower.current(process))
    tensors += search.tensors() if search else []
    remarks, gaps = (list(search.remarks()), list(search.gaps())) if search else ([], [])
    if not tensors:
        raise DbgextError("; ".join(remarks) or "the operator has no tensors here")
    with _run(session, process, folder) as run:
        for found in tensors:
            record = _record(session, process, run, found.name)
            try:
                tensor = readable(process, found_anywhere(session, found.view))
                outcome = _wrote(tensor, _add(run, record, tensor))
            except DiskFull:
                raise
            except DbgextError as error:
                record.error, outcome = error.cause, f"<{error.cause}>"
                run.add_without_values(record)
            session.host.write(printable(f"{found.name}: {outcome}"))
        for gap in gaps:
            run.add_gap(Gap(gap, GapCode.MISSED))
    for remark in remarks:
        session.host.write(remark)


def execute(session: Session, words: list[str]) -> None:
    arguments = parser_for("tensor-dump").parse(words)
    if arguments.tensor is None and not arguments.all:
        raise DbgextError("the following arguments are required: TENSOR", "see `help tensor-dump`")
    if arguments.all:
        if arguments.file or arguments.name or has_view_flags(arguments):
            raise DbgextError("--all takes only a folder", "see `help tensor-dump`")
        _dump_all(session, Debuggee(session.host), arguments.tensor)
        return
    if arguments.file and not arguments.file.lower().endswith(".npy"):
        raise DbgextError(
            f"'{arguments.file}' does not end in .npy",
            "name a .npy file, and quote an expression that has spaces",
        )
    process = Debuggee(session.host)
    tensor = live_tensor(session, process, tensor_expression(arguments.tensor, arguments))
    if arguments.file:
        path = os.path.expanduser(arguments.file)
        save_npy(path, tensor)
    else:
        with _run(session, process) as run:
            path = _add(run, _record(session, process, run, arguments.name or arguments.tensor), tensor)
    session.host.write(_wrote(tensor, path))
