"""List a run, with each operator's arguments and inputs, or print one file.

examples:
  dbgext show good
  dbgext show stopped --html nan.html
  dbgext show good/000012_conv2d_out0.npy
  dbgext show output.bin --dtype f16 --shape 1,3,224,224
  dbgext show good --format md5 --md5-tolerance 1e-3 > good.log
"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys

from dbgext.api.opening import open_with
from dbgext.cli.hints import add_hint_flags, hints_from
from dbgext.cli.report_paths import check_report_paths
from dbgext.report.kernels import primitive_lines
from dbgext.report.precision_log import log_lines
from dbgext.report.run import run_json, run_lines
from dbgext.report.tensor import tensor_text
from dbgext.runs.dump import tool_of
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError, printable
from dbgext.support.files import write_text
from dbgext.tensor.stats import statistics_of
from dbgext.tensor.view import shape_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a folder of tensors, or a file")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page on the first NaN or Inf")
    parser.add_argument("--no-graph", action="store_true", help="list only the tensors, one to a line")
    parser.add_argument("--format", choices=("simple", "md5"), help="print InfiniTrain's precision check log")
    parser.add_argument("--md5-tolerance", type=float, metavar="T", help="hash values rounded to steps of T")
    add_hint_flags(parser)


def _measure(run: Run) -> None:
    """Plain files come without statistics."""
    for record in run.records:
        if record.file is not None and record.nan is None and not record.error:
            try:
                tensor = run.tensor(record)
                record.describe(tensor, statistics_of(tensor))
            except DbgextError as error:
                record.error = error.cause
                run.gaps.append(Gap(error.cause, GapCode.UNREADABLE))
    for part in run.ranks.values():
        _measure(part)


def _print_log(run: Run, arguments: argparse.Namespace) -> None:
    tolerance = arguments.md5_tolerance
    if arguments.json:
        raise DbgextError("--json and --format both say what to print", "use one of them")
    if tolerance is not None and (arguments.format != "md5" or not 0 <= tolerance < math.inf):
        raise DbgextError("--md5-tolerance takes a number of 0 or more, and needs --format md5")
    if len(run.ranks) > 1:
        raise DbgextError(f"{run.path} has {len(run.ranks)} ranks, and a log holds one", "give one rank")
    run = next(iter(run.ranks.values()), run)
    for line in log_lines(run, (tolerance or 0.0) if arguments.format == "md5" else None):
        print(line)
    for gap in run.gaps:
        print(printable(f"dbgext: the log is incomplete: {gap}"), file=sys.stderr)


def execute(arguments: argparse.Namespace) -> int:
    check_report_paths([arguments.html], [arguments.path, arguments.prototxt])
    run = open_with(arguments.path, hints_from(arguments))
    if arguments.html:
        from dbgext.report.pages.nans import finding_html  # Jinja2 is slow to import

        _measure(run)
        write_text(arguments.html, finding_html(run))
    if arguments.format or arguments.md5_tolerance is not None:
        _print_log(run, arguments)
        return 0
    if not arguments.json and tool_of(run) == "onednn":
        print("\n".join(primitive_lines(run)))
        return 0
    if not arguments.json and os.path.isfile(arguments.path) and len(run) == 1 and run.records[0].file:
        tensor = run.tensor(run.records[0])
        print(tensor_text(printable(f"{arguments.path}: {tensor.dtype} {shape_text(tensor.shape)}"), tensor))
        for note in run.info.get("notes", ()):
            print(printable(f"note: {note}"))
        return 0
    _measure(run)
    if arguments.json:
        print(json.dumps(run_json(run), allow_nan=False))
    else:
        print("\n".join(run_lines(run, with_graph=not arguments.no_graph)))
    return 0
