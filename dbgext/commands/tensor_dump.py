"""tensor-dump."""

from __future__ import annotations

import os

from dbgext.commands.operands import live_tensor, operand_parser, tensor_expression
from dbgext.commands.session import Session
from dbgext.errors import DbgextError
from dbgext.native.process import Process
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.npy import save_npy
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import shape_text


def _add_to_run(session: Session, process: Process, name: str, tensor: ViewTensor) -> str:
    from dbgext.probes.environment import describe
    from dbgext.runs.record import Record
    from dbgext.runs.recording import Limits, Recording, unused_folder

    run, thread = session.trace.recording if session.trace else None, session.host.current_thread()
    if run is None:
        run = session.dumps = session.dumps or Recording(unused_folder(), Limits(), describe(process))
    source = process.places(thread.register("pc"))[0].source
    record = Record(0, name, "dump", source=source, thread=thread.id, layout=describe_layout(tensor.view))
    record.step = session.trace.tracker.step if session.trace and run is not session.dumps else 0
    try:
        return str(run.path / str(run.add_dump(record, tensor).file))
    finally:
        run.save_info(finished=run is session.dumps)  # a run of dumps is whole after each one


def execute(session: Session, words: list[str]) -> None:
    parser = operand_parser("tensor-dump")
    parser.add_argument("file", nargs="?")
    parser.add_argument("--name")
    arguments = parser.parse(words)
    if arguments.file and not arguments.file.lower().endswith(".npy"):
        raise DbgextError(
            f"'{arguments.file}' does not end in .npy",
            "name a .npy file, and quote an expression that has spaces",
        )
    process = Process(session.host)
    tensor = live_tensor(process, tensor_expression(arguments.tensor, arguments))
    if arguments.file:
        path = os.path.expanduser(arguments.file)
        save_npy(path, tensor)
    else:
        path = _add_to_run(session, process, arguments.name or arguments.tensor, tensor)
    details = [tensor.view.note] if tensor.view.note else []
    details += ["widened without loss"] if tensor.dtype.widened else []
    remark = f" ({'; '.join(details)})" if details else ""
    session.host.write(f"wrote {tensor.dtype} {shape_text(tensor.shape)} to {path}{remark}")
