"""TENSOR operands: an expression and its view flags."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import fields

from dbgext.commands.words import Parser, split_words
from dbgext.errors import DbgextError
from dbgext.host.values import Value
from dbgext.native.process import Process
from dbgext.native.stack import innermost_frame
from dbgext.runtimes import cxx
from dbgext.runtimes.resolve import ADAPTERS, Pointer, ViewFlags, apply_flags, check_readable, locate
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

Evaluate = Callable[[str], Value]


def _numbers(text: str) -> tuple[int, ...]:
    inner = text.strip().strip("[](){}").strip().removesuffix(",")
    try:
        return tuple(int(part) for part in re.split(r"\s*[,xX*]\s*|\s+", inner)) if inner else ()
    except ValueError:
        raise DbgextError(f"'{text}' is not a list of whole numbers", "write it as 64,3,7,7") from None


def _index_item(text: str) -> int | slice | None:
    if text == "...":
        return None
    if ":" not in text:
        return int(text)
    item = slice(*(int(part) if part.strip() else None for part in text.split(":")))
    item.indices(1)  # refuses a step of 0
    return item


def _index(text: str) -> tuple[int | slice | None, ...]:
    try:
        index = tuple(_index_item(part.strip()) for part in text.strip("[]() ").removesuffix(",").split(","))
        if index.count(None) <= 1:
            return index
    except (ValueError, TypeError):
        pass
    raise DbgextError(f"'{text}' is not an index", "write it as in NumPy, such as 0,:,2:5")


def finite_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise DbgextError(f"'{text}' is not a finite number", "write it as 0.5 or 1e-3")


def add_view_flags(parser: Parser) -> None:
    parser.add_argument("--shape", type=_numbers)
    parser.add_argument("--dtype", type=dtype_named)
    parser.add_argument("--strides", type=_numbers)
    parser.add_argument("--layout")
    parser.add_argument("--as", dest="runtime", type=str.lower, choices=list(ADAPTERS))
    parser.add_argument("--slice", dest="index", type=_index)
    parser.add_argument("--scale", type=finite_number)
    parser.add_argument("--zero-point", type=finite_number)


def view_flags(arguments: argparse.Namespace) -> ViewFlags:
    return ViewFlags(**{item.name: getattr(arguments, item.name) for item in fields(ViewFlags)})


def operand_parser(command: str) -> Parser:
    parser = Parser(command)
    parser.add_argument("tensor", metavar="TENSOR")
    add_view_flags(parser)
    return parser


def parse_operand(command: str, text: str) -> tuple[str, ViewFlags]:
    """For a TENSOR given as one string, in which the expression needs no quotes."""
    expression, *flags = re.split(r"\s(?=--[a-z])", text, maxsplit=1)
    words = split_words(expression)
    arguments = operand_parser(command).parse(["_", *split_words("".join(flags))])
    return words[0] if len(words) == 1 else expression.strip(), view_flags(arguments)


def _check_frame(process: Process) -> None:
    """With a wrong frame address, every local variable would be read from the wrong place."""
    if (doubtful := process.host.doubtful_frame()) is None:
        return
    sp, cfa = doubtful
    frames = innermost_frame(process, process.host.current_thread()).outward()
    frame = next((each for each in frames if each.sp >= sp), None)
    caller = frame.caller() if frame and frame.sp == sp else None
    if caller and caller.sp != cfa:
        raise DbgextError(
            f"{process.host.name} has misplaced this frame's variables by {abs(caller.sp - cfa)} bytes",
            "give an address, or use GDB or LLDB 21",
        )


def find(process: Process, expression: str, flags: ViewFlags, evaluate: Evaluate) -> TensorView | Pointer:
    if not re.fullmatch(r"\$\w+|0x\w+|\d+", expression):
        _check_frame(process)
    first, at, count = expression.rpartition("@")
    if at and '"' not in count:  # LLDB has no @ operator, and GDB's fails above 64 KiB
        return cxx.repeated(evaluate(first), evaluate(count).integer())
    return locate(process, evaluate(expression), flags)


def readable(process: Process, view: TensorView) -> ViewTensor:
    check_readable(process, view)
    return ViewTensor(view, process.memory)


def live_tensor(process: Process, expression: str, flags: ViewFlags) -> ViewTensor:
    return readable(process, apply_flags(find(process, expression, flags, process.host.evaluate), flags))
