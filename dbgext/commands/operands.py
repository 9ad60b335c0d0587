"""TENSOR operands: an expression and its view flags."""

from __future__ import annotations

import argparse
import re
from dataclasses import fields, replace

from dbgext.commands.syntax import parser_for
from dbgext.commands.words import split_words
from dbgext.native.process import Process
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView
from dbgext.values.expressions import TensorExpression
from dbgext.values.resolve import ViewFlags, check_readable


def tensor_expression(text: str, arguments: argparse.Namespace) -> TensorExpression:
    flags = ViewFlags(**{item.name: getattr(arguments, item.name) for item in fields(ViewFlags)})
    return TensorExpression(
        text, replace(flags, shape=None, strides=None), arguments.shape, arguments.strides
    )


def has_view_flags(arguments: argparse.Namespace) -> bool:
    return tensor_expression("", arguments) != TensorExpression("")


def parse_tensor(text: str) -> TensorExpression:
    """For a TENSOR given as one string, in which the expression needs no quotes."""
    expression, *flags = re.split(r"\s(?=--[a-z])", text, maxsplit=1)
    words = split_words(expression)
    arguments = parser_for("tensor-print").parse(["_", *split_words("".join(flags))])
    return tensor_expression(words[0] if len(words) == 1 else expression.strip(), arguments)


def readable(process: Process, view: TensorView) -> ViewTensor:
    check_readable(process, view)
    return ViewTensor(view, process.memory)


def live_tensor(process: Process, tensor: TensorExpression) -> ViewTensor:
    return readable(process, tensor.view(process, process.host.evaluate))
