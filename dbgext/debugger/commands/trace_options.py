"""The flags that tensor-trace and `dbgext run` share."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from dbgext.debugger.commands.view_flags import VIEW_FLAGS
from dbgext.debugger.commands.words import Parser
from dbgext.debugger.host.base import is_source_line
from dbgext.support.errors import DbgextError


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise DbgextError(f"'{text}' is not a count", "give a whole number")
    return int(text)


def _positive(text: str) -> int:
    if _count(text) == 0:
        raise DbgextError("a count of 0 would record nothing", "give 1 or more")
    return int(text)


def byte_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.lower())
    if found is None:
        raise DbgextError(f"'{text}' is not a size", "write it as 500M or 2G")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _budget(text: str) -> float:
    return float("inf") if text.lower() == "none" else byte_size(text)


def _steps(text: str) -> tuple[int, int | None]:
    first, colon, end = text.partition(":")
    start = _count(first or "0") if colon else _count(first)
    stop = (_count(end) if end else None) if colon else start + 1
    if stop is not None and stop <= start:
        raise DbgextError(f"--step {text} holds no step", "write it as 2, 2:5 or 2:")
    return start, stop


class _DescribesOperator(argparse.Action):
    """Each --at takes the flags after it, and the first also those before it. The result is plain JSON."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        operators = namespace.at = namespace.at or []
        if not operators or (flag == "--at" and operators[-1]["location"] is not None):
            operators.append({"location": None, "name": None, "in": [], "out": []})
        if flag in ("--in", "--out"):
            operators[-1][flag[2:]].append(value)
        else:
            operators[-1]["location" if flag == "--at" else "name"] = value


def _share_flags(operators: list[dict[str, Any]]) -> None:
    """An --at with no flags has those of the next, unless it ends its line in a file."""
    if operators[0]["location"] is None:
        raise DbgextError("--name, --in and --out describe a function", "name it with --at")
    following: dict[str, Any] = {}
    for operator in reversed(operators):
        location = operator["location"]
        if not (operator["name"] or operator["in"] or operator["out"] or operator.get("ends_line")):
            operator.update(following, location=location)
        if is_source_line(location) and not (operator["in"] or operator["out"]):
            raise DbgextError(f"--at {location} has no tensor to record", "add --out after it")
        if is_source_line(location) and any(re.match(r"\W*return\b", each) for each in operator["out"]):
            raise DbgextError(f"--at {location} is a line, which returns nothing", "name its function")
        following = operator


def _add_operator_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step-at", metavar="LOCATION", help="a step begins each time the program gets here")
    for flag, metavar, text in (
        ("--at", "LOCATION", "trace this function or line instead of a known runtime; may be repeated"),
        ("--name", "EXPR", "after --at: the operator's name"),
        ("--in", "TENSOR", "after --at: an input (default: what the function reads)"),
        ("--out", "TENSOR", "after --at: an output, or `return` (default: what the function writes)"),
    ):
        add(flag, dest="at", action=_DescribesOperator, metavar=metavar, help=text)


class _ReadsOperators(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        from dbgext.debugger.commands.at_files import lines_of  # too slow for every start

        _add_operator_flags(line_parser := Parser("tensor-trace"))
        operators = []
        for number, words in lines_of(value):
            try:
                line = line_parser.parse(attach_view_flags(words))
                if line.at:
                    _share_flags(line.at)
            except DbgextError as error:
                advice = "write a line as --at NAME --in TENSOR --out TENSOR, with quotes around any spaces"
                raise DbgextError(f"{value}, line {number}: {error.cause}", advice) from None
            operators += [{**each, "ends_line": True} for each in line.at or ()]
            namespace.step_at = namespace.step_at or line.step_at
        if not operators:
            raise DbgextError(f"{value} names no function", "write one --at on each line")
        if namespace.at:
            namespace.at[-1]["ends_line"] = True
        namespace.at = [*(namespace.at or ()), *operators]


def add_trace_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="the run's folder (default: dbgext-run-N)")
    add("--overwrite", action="store_true", help="replace a run that is already there")
    add("--inputs", action="store_true", help="record each operator's inputs too")
    add("--op", action="append", default=[], metavar="PATTERN", help="only these operators or scopes")
    add("--step", type=_steps, metavar="N|A:B", help="only these steps, counted from 0")
    add("--depth", type=_count, metavar="N", help="also operators nested this deep")
    add("--max-ops", type=_positive, metavar="N", help="end the recording after N operators")
    add("--stats-only", action="store_true", help="keep statistics and sketches, but no values")
    add("--hash", action="store_true", help="add a hash of each tensor's values")
    add("--keep-last", type=_positive, metavar="N", help="keep only the last N steps")
    add(
        "--budget",
        type=_budget,
        metavar="SIZE",
        help="keep only sketches beyond this size; none keeps all values",
    )
    add("--stop-on", type=str.lower, choices=("nan", "inf", "nonfinite"), help="stop where one is first made")
    text = "go on at a NaN or Inf from these operators, scopes or FILE:LINE"
    add("--pass-over", action="append", default=[], metavar="PATTERN", help=text)
    add("--replace-from", metavar="RUN", help="after recording each output, overwrite it with this run's")
    _add_operator_flags(parser)
    add("--at-file", action=_ReadsOperators, metavar="FILE", help="read --at lines from this file")


def attach_view_flags(words: Sequence[str]) -> list[str]:
    """Join the view flags that follow --in or --out to that tensor, so that they need no quotes."""
    joined: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            return [*joined, word, *rest]
        if word in ("--in", "--out"):
            joined.append(f"{word}={next(rest, '')}")
        elif word.partition("=")[0] in VIEW_FLAGS and joined and joined[-1].startswith(("--in=", "--out=")):
            joined[-1] += f" {word}" if "=" in word else f" {word} '{next(rest, '')}'"
        else:
            joined.append(word)
    return joined


def check_trace_flags(arguments: argparse.Namespace, runtime: str | None) -> None:
    if arguments.at is not None:
        _share_flags(arguments.at)
    if arguments.at is not None and runtime is not None:
        raise DbgextError(f"--at and {runtime} both say what to trace", "use one of them")
    if arguments.pass_over and not (arguments.stop_on or getattr(arguments, "fpe", False)):
        raise DbgextError("--pass-over has no scan to apply to", "add --stop-on nan")
    if arguments.output:
        arguments.output = os.path.expanduser(arguments.output)
    if arguments.replace_from and os.path.realpath(arguments.output or "") == os.path.realpath(
        arguments.replace_from
    ):
        raise DbgextError("-o and --replace-from name the same run", "choose another folder")
