"""The one declaration of each command's arguments, from which parsing, help and completion follow.

Loading the extension imports this module, so it must import none of the commands.
A metavar also tells completion what to offer; see `completion.py`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import NamedTuple

from dbgext.debugger.commands import help
from dbgext.debugger.commands.trace_options import add_trace_flags
from dbgext.debugger.commands.view_flags import (
    DTYPE_NAMES,
    VIEW_PARSER,
    add_layout_flag,
    add_view_flags,
    number_or_text,
)
from dbgext.debugger.commands.words import Names, Parser, deferred

_TENSOR = """TENSOR is an expression, quoted if it has spaces, or the name of a tensor of the operator
that the program is stopped in. These flags may follow it, and take expressions too:"""


def _dbgext(parser: Parser) -> None:
    parser.add_argument("action", nargs="?", choices=("setup",))


def _tensor_print(parser: Parser) -> None:
    parser.add_argument("tensor", metavar="TENSOR", nargs="?")


def _tensor_dump(parser: Parser) -> None:
    add = parser.add_argument
    add("tensor", metavar="TENSOR", nargs="?")
    add("file", metavar="FILE", nargs="?")
    add("--name", metavar="NAME", help="its name in the run (default: the expression)")
    add("--all", action="store_true", help="all that `tensor-print` lists; with DIR, into a new run there")


def _tensor_type(parser: Parser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME")
    add("--data", metavar="EXPR", required=True, help="a pointer, a container or another tensor")
    add("--shape", metavar="EXPR", help="its sizes")
    add("--strides", metavar="EXPR", help="in elements")
    add("--byte-strides", metavar="EXPR", help="in bytes")
    text = "by default the pointer's; MEMBER:VALUE=TYPE,... follows a member"
    add("--dtype", metavar="TYPE", offers=DTYPE_NAMES, help=text)
    add_layout_flag(parser)
    add("--scale", metavar="EXPR", help="dequantise as (q - Z) * S; a number, a container or a pointer")
    add("--zero-point", metavar="EXPR", help="the Z of that formula, likewise")
    add("--axis", metavar="EXPR", help="there is an S and a Z for each index of this axis")
    add("--group", metavar="EXPR", help="or for each run, or block, of this many elements")


def _tensor_diff(parser: Parser) -> None:
    add = parser.add_argument
    add("sides", metavar="TENSOR|FILE", nargs="*")
    add("--atol", type=number_or_text, metavar="A", help="the absolute tolerance")
    add("--rtol", type=number_or_text, metavar="R", help="the relative tolerance")
    add("--check", action="store_true", help="a mismatch is an error, so a batch script exits non-zero")


def _tensor_plot(parser: Parser) -> None:
    parser.add_argument("tensor", metavar="TENSOR")
    parser.add_argument("file", metavar="FILE", nargs="?")


def _tensor_load(parser: Parser) -> None:
    add, patterns = parser.add_argument, Names(deferred("tensor.patterns", "pattern_names"))
    add("tensor", metavar="TENSOR")
    add("file", metavar="FILE", nargs="?")
    add("--pattern", choices=patterns, metavar="NAME", help="ascending is 1, 2, 3; index is 11, 12, 21, 22")
    add("--cast", action="store_true", help="allow another dtype, and rounding")


def _tensor_watch(parser: Parser) -> None:
    parser.add_argument("tensor", metavar="TENSOR", offers=("off",))
    parser.add_argument("--nonfinite", action="store_true", help="stop only when it becomes NaN or Inf")


def _tensor_trace(parser: Parser) -> None:
    choices = Names(deferred("native.runtimes", "traced_runtimes"), "off", "status", "skip")
    parser.add_argument("what", metavar="RUNTIME", nargs="?", type=str.lower, choices=choices)
    add_trace_flags(parser)


def _break_seq(parser: Parser) -> None:
    keywords = ("off", "status", "executor", "throw", "return", "then", "do")
    add = parser.add_argument
    add("steps", metavar="LOCATION", nargs="*", offers=keywords)
    add("--repeat", action="store_true", help="start over after each stop")
    add("--times", metavar="EXPR", help="repeat until it has stopped this many times")
    add(
        "--any-thread",
        action="store_true",
        help="later steps count in all threads, not only the first step's",
    )


def _fpe_trap(parser: Parser) -> None:
    add, kinds = parser.add_argument, Names(lambda: deferred("debugger.probes.fpu", "kind_names")(-1))
    add("action", nargs="?", default="status", choices=("on", "off", "status", "skip"))
    add(
        "kinds", metavar="KINDS", nargs="?", type=deferred("debugger.probes.fpu", "parse_kinds"), offers=kinds
    )
    text = "arm the traps only while this function runs"
    add("--during", metavar="LOCATION", offers=("executor",), help=text)
    text = "go on at traps in this function, library or address"
    add("--ignore", action="append", default=[], metavar="PATTERN", help=text)
    add("--log", action="store_true", help="never stop, and end with a table by site")


class Syntax(NamedTuple):
    prose: str
    declare: Callable[[Parser], None]
    has_view_flags: bool = False
    takes_line: bool = False  # as its one word


# Each is a module of this package with `execute(session, words)`, imported on first use.
COMMANDS = {
    "tensor-print": Syntax(help.TENSOR_PRINT, _tensor_print, True),
    "tensor-dump": Syntax(help.TENSOR_DUMP, _tensor_dump, True),
    "tensor-diff": Syntax(help.TENSOR_DIFF, _tensor_diff, True),
    "tensor-plot": Syntax(help.TENSOR_PLOT, _tensor_plot, True),
    "tensor-load": Syntax(help.TENSOR_LOAD, _tensor_load, True),
    "tensor-watch": Syntax(help.TENSOR_WATCH, _tensor_watch, True),
    "tensor-type": Syntax(help.TENSOR_TYPE, _tensor_type),
    "tensor-trace": Syntax(help.TENSOR_TRACE, _tensor_trace, True),
    "break-seq": Syntax(help.BREAK_SEQ, _break_seq, takes_line=True),
    "fpe-trap": Syntax(help.FPE_TRAP, _fpe_trap),
    "dbgext": Syntax(help.DBGEXT, _dbgext),
}


def parser_for(name: str, with_view_flags: bool = True) -> Parser:
    parser = Parser(name)
    COMMANDS[name].declare(parser)
    if with_view_flags and COMMANDS[name].has_view_flags:
        add_view_flags(parser)
    return parser


def _spelling(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else f" {action.metavar or '|'.join(action.choices or ())}"
    return ", ".join(flag + value for flag in action.option_strings)


def _flag_lines(parser: Parser) -> str:
    return "\n".join(f"  {_spelling(each):20}  {each.help}" for each in parser.actions if each.option_strings)


def help_text(name: str) -> str:
    syntax = COMMANDS[name]
    description, _, examples = syntax.prose.partition("\n\nExamples:")
    if name == "dbgext":
        others = {each: other.prose for each, other in COMMANDS.items() if each != name}
        summaries = (f"  {each:14}{prose.splitlines()[0]}" for each, prose in others.items())
        description = description.format(commands="\n".join(summaries))
    own = _flag_lines(parser_for(name, with_view_flags=False))
    shared = f"{_TENSOR}\n{_flag_lines(VIEW_PARSER)}" if syntax.has_view_flags else ""
    return "\n\n".join(filter(None, (description, own, shared, f"Examples:{examples}")))
