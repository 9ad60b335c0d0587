"""tensor-trace."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from dbgext.commands.operands import parse_tensor
from dbgext.commands.session import Session
from dbgext.commands.trace_options import add_trace_flags, attach_view_flags, check_trace_flags
from dbgext.commands.words import Parser
from dbgext.errors import DbgextError, printable
from dbgext.probes.trace import TraceOptions, Tracer
from dbgext.runs.recording import Limits
from dbgext.runtimes.custom import CustomOperator
from dbgext.runtimes.libraries import traced_runtimes


def make_tracer(
    session: Session, arguments: argparse.Namespace, runtime: str | None, say: Callable[[str], None]
) -> Tracer:
    custom = None
    if arguments.at is not None:
        taken, made = ([parse_tensor(text) for text in texts] for texts in (arguments.taken, arguments.made))
        custom = CustomOperator(arguments.at, arguments.name, taken, made)
    first_step, end_step = arguments.step or (0, None)
    options = TraceOptions(
        runtime,
        custom,
        arguments.output,
        arguments.overwrite,
        arguments.inputs,
        [pattern for patterns in arguments.op for pattern in patterns.split(",")],
        first_step,
        end_step,
        arguments.depth,
        arguments.step_at,
        arguments.max_ops,
        Limits(arguments.stats_only, arguments.hash, arguments.keep_last, arguments.budget),
        {None: (), "nonfinite": ("nan", "inf")}.get(arguments.stop_on, (arguments.stop_on,)),
        arguments.replace_from,
    )
    return Tracer(session.monitor, session.activity, options, say)


def execute(session: Session, words: list[str]) -> None:
    def say(text: str) -> None:
        session.host.write("\n".join(f"tensor-trace: {printable(line)}" for line in text.splitlines()))

    parser = Parser("tensor-trace")
    parser.add_argument("what", nargs="?", type=str.lower, choices=(*traced_runtimes(), "off", "status"))
    add_trace_flags(parser)
    arguments = parser.parse(attach_view_flags(words))
    tracer = session.trace if session.trace and session.trace.is_on else None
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
        say(f"on; {tracer.status(tracer.recording) if tracer.recording else 'waiting for a process'}")
