"""tensor-trace."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from dbgext.capture.options import RecordOptions
from dbgext.debugger.commands.counts import with_counts
from dbgext.debugger.commands.operands import parse_tensor
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.commands.trace_options import attach_view_flags, check_trace_flags
from dbgext.debugger.hooks.described import CustomOperator
from dbgext.debugger.probes.recorder import DebuggerRecorder
from dbgext.support.errors import DbgextError, printable


def make_tracer(
    session: Session, arguments: argparse.Namespace, runtime: str | None, say: Callable[[str], None]
) -> DebuggerRecorder:
    custom = [
        CustomOperator(
            at["location"], at["name"], [*map(parse_tensor, at["in"])], [*map(parse_tensor, at["out"])]
        )
        for at in arguments.at or ()
    ]
    options = RecordOptions.from_flags(arguments)
    return DebuggerRecorder(
        session.lifecycle, session.activity, options, say, runtime, custom, arguments.step_at
    )


def execute(session: Session, words: list[str]) -> None:
    def say(text: str) -> None:
        session.host.write("\n".join(f"tensor-trace: {printable(line)}" for line in text.splitlines()))

    parser = parser_for("tensor-trace", with_view_flags=False)
    arguments = parser.parse(with_counts(session.host, parser.joined(attach_view_flags(words))))
    tracer = session.trace if session.trace and session.trace.is_on else None
    if arguments.what == "skip":
        if not (tracer and tracer.recorder and tracer.recorder.hunt.scanner.finding):
            raise DbgextError(
                "there is no finding to pass over", "look for one with `tensor-trace --stop-on nan`"
            )
        tracer.recorder.hunt.pass_over_finding()
        tracer.has_finding = False
        return
    if arguments.what == "off" and tracer:
        tracer.stop()
        tracer = None
    elif arguments.what not in ("off", "status"):
        if tracer:
            raise DbgextError("a trace is already on", "end it with `tensor-trace off`")
        check_trace_flags(arguments, arguments.what)
        tracer = make_tracer(session, arguments, arguments.what, say)
        tracer.start()
        session.trace = tracer
    if tracer is None:
        say("off")
    else:
        say(f"on; {tracer.recorder.status() if tracer.recorder else 'waiting for a process'}")
