"""Export one operator's inputs, output and expected output as a small folder for a unit test.

By default it is the first wrong one. ACTUAL must have been recorded with --inputs.

Examples:
  dbgext export bad good -o case
  dbgext export bad good --op 'layer1.*conv2d' -o case
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import shutil
import tempfile
from pathlib import Path

from dbgext.compare.api import compare
from dbgext.compare.result import Comparison, Pair
from dbgext.errors import DbgextError, printable
from dbgext.files import write_text
from dbgext.runs.opening import open_run
from dbgext.tensor.npy import save_npy


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("actual", metavar="ACTUAL")
    parser.add_argument("reference", metavar="REFERENCE")
    parser.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="a folder that does not exist yet"
    )
    parser.add_argument("--op", metavar="PATTERN", help="the first operator or tensor name that matches")


def _chosen(comparison: Comparison, pattern: str | None) -> Pair:
    pairs = [pair for pair in comparison.pairs if pair.actual_record.role == "output"]
    if pattern is not None:
        pairs = [
            each for each in pairs if any(fnmatch.fnmatchcase(n, pattern) for n in (each.actual, each.op))
        ]
    elif comparison.first is None or comparison.first.op == "input":
        raise DbgextError("no operator is to blame", "name one with --op")
    if not pairs:
        raise DbgextError(f"no paired output matches '{pattern}'", "list them with `dbgext show`")
    return comparison.first if pattern is None and comparison.first else pairs[0]


def execute(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output)
    if os.path.lexists(folder):
        raise DbgextError(f"{folder} already exists", "choose another folder")
    actual = open_run(arguments.actual)
    comparison = compare(actual, arguments.reference)
    chosen = _chosen(comparison, arguments.op)
    run, call = actual.ranks[chosen.rank] if chosen.rank is not None else actual, chosen.actual_record.call
    inputs = [each for each in run if call is not None and each.call == call and each.role == "input"]
    if not inputs:
        raise DbgextError(f"{arguments.actual} has no inputs for {chosen.actual}", "record it with --inputs")
    tensors = {f"input_{each.slot}": (each, run.tensor(each)) for each in inputs if not each.uninitialized}
    for pair in comparison.pairs:
        record = pair.actual_record
        if (pair.rank, record.call, record.role) == (chosen.rank, call, "output"):
            ours, theirs = pair.open()
            tensors[f"output_{record.slot}"] = record, ours
            tensors[f"expected_{record.slot}"] = pair.reference_record, theirs
    scratch = Path(tempfile.mkdtemp(prefix=".dbgext-", dir=folder.absolute().parent))
    try:
        (scratch / "case").mkdir()
        for stem, (_, tensor) in tensors.items():
            save_npy(scratch / "case" / f"{stem}.npy", tensor)
        files = {
            f"{stem}.npy": {**record.to_json(), "file": f"{stem}.npy"}
            for stem, (record, _) in tensors.items()
        }
        about = {
            "op": chosen.op,
            "source": chosen.source,
            "cause": chosen.cause,
            "tensors": list(files.values()),
        }
        write_text(scratch / "case" / "operator.json", json.dumps(about, indent=1) + "\n")
        (scratch / "case").rename(folder)
    finally:
        shutil.rmtree(scratch)
    print(printable(f"wrote {chosen.actual} to {folder}: {', '.join(files)}, operator.json"))
    return 0
