"""List a run, one line a tensor, or print one file.

Examples:
  dbgext show good
  dbgext show good/000012_conv2d_out0.npy
"""

from __future__ import annotations

import argparse
import json
import os

from dbgext.errors import DbgextError, printable
from dbgext.report.run import run_json, run_lines
from dbgext.report.tensor import tensor_text
from dbgext.runs.opening import open_run
from dbgext.runs.run import Run
from dbgext.tensor.stats import statistics_of
from dbgext.tensor.view import shape_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a folder of tensors, or a file")
    parser.add_argument("--json", action="store_true", help="print only JSON")


def _measure(run: Run) -> None:
    """Plain files come without statistics."""
    for record in run.records:
        if record.file is not None and record.nan is None:
            try:
                tensor = run.tensor(record)
                record.describe(tensor, statistics_of(tensor))
            except DbgextError as error:
                record.error = error.cause
                run.gaps.append(error.cause)
    for part in run.ranks.values():
        _measure(part)


def execute(arguments: argparse.Namespace) -> int:
    run = open_run(arguments.path)
    if not arguments.json and os.path.isfile(arguments.path) and len(run) == 1:
        tensor = run.tensor(run.records[0])
        print(tensor_text(printable(f"{arguments.path}: {tensor.dtype} {shape_text(tensor.shape)}"), tensor))
        return 0
    _measure(run)
    print(json.dumps(run_json(run), allow_nan=False) if arguments.json else "\n".join(run_lines(run)))
    return 0
