"""tensor-load."""

from __future__ import annotations

from dbgext.api.opening import open_run
from dbgext.debugger.commands.counterpart import only_one, records_named, split_member
from dbgext.debugger.commands.operands import live_tensor, tensor_expression
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.probes.stops import Moment, Use
from dbgext.support.errors import DbgextError
from dbgext.tensor.patterns import Pattern
from dbgext.tensor.scatter import write_tensor
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text


def _file(word: str) -> Tensor:
    path, name = split_member(word)
    run = open_run(path)
    return run.tensor(only_one(run, run.records if name is None else records_named(run, name)))


def execute(session: Session, words: list[str]) -> None:
    arguments = parser_for("tensor-load").parse(words)
    if (arguments.file is None) == (arguments.pattern is None):
        raise DbgextError("it takes either a file or --pattern", "see `help tensor-load`")
    host = session.host
    process = Debuggee(host)
    if not host.is_live:
        raise DbgextError("a core file cannot be written to", "start the program with `run`")
    target = live_tensor(session, process, tensor_expression(arguments.tensor, arguments), Use.WRITE)
    source = _file(arguments.file) if arguments.file else Pattern(arguments.pattern, target.shape)
    if arguments.file and source.dtype.stored != target.dtype.stored and not arguments.cast:
        raise DbgextError(
            f"{arguments.file} holds {source.dtype} but the tensor is {target.dtype}", "add --cast"
        )
    stop = session.follower.current(process)
    try:
        # Through the debugger, whose own cache of memory would otherwise go stale.
        write_tensor(target, source, host.write_memory, exact=not arguments.cast)
    except KeyboardInterrupt:
        raise DbgextError("interrupted, so the tensor may be partly written", "load it again") from None
    if stop and stop.moment is Moment.ENTRY:
        stop.note_inputs()
    host.write(f"wrote {target.dtype} {shape_text(target.shape)} into {arguments.tensor}")
