"""TENSOR operands: an expression and its view flags."""

from __future__ import annotations

import argparse
import math
import re
from dataclasses import fields, replace

from dbgext.commands.words import Parser, split_words
from dbgext.native.process import Process
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView
from dbgext.values.expressions import TensorExpression
from dbgext.values.libraries import adapters
from dbgext.values.resolve import ViewFlags, check_readable


def _sizes(text: str) -> tuple[int | str, ...]:
    """Numbers, or expressions for them."""
    inner = text.strip()
    inner = (inner[1:-1] if inner[:1] + inner[-1:] in ("[]", "()", "{}") else inner).strip().removesuffix(",")
    if re.fullmatch(r"-?\d+(\s*[ xX]\s*-?\d+)+", inner):
        return tuple(map(int, re.findall(r"-?\d+", inner)))
    items = [item.strip() for item in inner.split(",")] if inner else []
    if "" in items:
        raise DbgextError(f"'{text}' is not a list of sizes", "write it as 64,3,7,7")
    return tuple(int(item) if re.fullmatch(r"-?\d+", item) else item for item in items)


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
    by_address = [name for name, adapter in adapters().items() if adapter.view]
    parser.add_argument("--shape", type=_sizes)
    parser.add_argument("--dtype", type=dtype_named)
    parser.add_argument("--strides", type=_sizes)
    parser.add_argument("--layout")
    parser.add_argument("--as", dest="runtime", type=str.lower, choices=by_address)
    parser.add_argument("--slice", dest="index", type=_index)
    parser.add_argument("--scale", type=finite_number)
    parser.add_argument("--zero-point", type=finite_number)


def tensor_expression(text: str, arguments: argparse.Namespace) -> TensorExpression:
    flags = ViewFlags(**{item.name: getattr(arguments, item.name) for item in fields(ViewFlags)})
    return TensorExpression(
        text, replace(flags, shape=None, strides=None), arguments.shape, arguments.strides
    )


def has_view_flags(arguments: argparse.Namespace) -> bool:
    return tensor_expression("", arguments) != TensorExpression("")


def operand_parser(command: str, is_optional: bool = False) -> Parser:
    parser = Parser(command)
    parser.add_argument("tensor", metavar="TENSOR", nargs="?" if is_optional else None)
    add_view_flags(parser)
    return parser


def parse_tensor(text: str) -> TensorExpression:
    """For a TENSOR given as one string, in which the expression needs no quotes."""
    expression, *flags = re.split(r"\s(?=--[a-z])", text, maxsplit=1)
    words = split_words(expression)
    arguments = operand_parser("tensor-print").parse(["_", *split_words("".join(flags))])
    return tensor_expression(words[0] if len(words) == 1 else expression.strip(), arguments)


def readable(process: Process, view: TensorView) -> ViewTensor:
    check_readable(process, view)
    return ViewTensor(view, process.memory)


def live_tensor(process: Process, tensor: TensorExpression) -> ViewTensor:
    return readable(process, tensor.view(process, process.host.evaluate))
