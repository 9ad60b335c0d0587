"""Export one operator's inputs, output and expected output as a small folder for a unit test.

By default it is the first wrong one. ACTUAL must have been recorded with --inputs.

examples:
  dbgext export bad good -o case
  dbgext export bad good --op 'layer1.*conv2d' -o case
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import tempfile
from pathlib import Path

from dbgext.api.comparing import compare
from dbgext.api.opening import open_run
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError, printable
from dbgext.support.files import write_text
from dbgext.tensor.npy import save_npy
from dbgext.tensor.source import Tensor
from dbgext.verdict.result import Comparison, Pair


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


def _write_case(folder: Path, chosen: Pair, tensors: dict[str, tuple[Record, Tensor]]) -> None:
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=".dbgext-", dir=folder.absolute().parent) as scratch:
        (case := Path(scratch, "case")).mkdir()
        for file, (_, tensor) in tensors.items():
            save_npy(case / file, tensor)
        records = [{**record.to_json(), "file": file} for file, (record, _) in tensors.items()]
        about = {"op": chosen.op, "source": chosen.source, "cause": chosen.cause, "tensors": records}
        write_text(case / "operator.json", json.dumps(about, indent=1) + "\n")
        case.rename(folder)


def execute(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output)
    if os.path.lexists(folder):
        raise DbgextError(f"{folder} already exists", "choose another folder")
    if not folder.parent.is_dir():
        raise DbgextError(f"cannot write {folder}: {folder.parent} does not exist", "choose another folder")
    actual = open_run(arguments.actual)
    comparison = compare(actual, arguments.reference)
    chosen = _chosen(comparison, arguments.op)
    run, call = actual.ranks[chosen.rank] if chosen.rank is not None else actual, chosen.actual_record.call
    inputs = [each for each in run if call is not None and each.call == call and each.role == "input"]
    if not inputs:
        raise DbgextError(f"{arguments.actual} has no inputs for {chosen.actual}", "record it with --inputs")
    # Nothing of a run's but these numbers goes into a file name.
    tensors = {
        f"input_{each.slot}.npy": (each, run.tensor(each)) for each in inputs if not each.uninitialized
    }
    for pair in comparison.pairs:
        record = pair.actual_record
        if (pair.rank, record.call, record.role) == (chosen.rank, call, "output"):
            ours, theirs = pair.open()
            tensors[f"output_{record.slot}.npy"] = record, ours
            tensors[f"expected_{record.slot}.npy"] = pair.reference_record, theirs
    _write_case(folder, chosen, tensors)
    print(printable(f"wrote {chosen.actual} to {folder}: {', '.join(tensors)}, operator.json"))
    return 0
