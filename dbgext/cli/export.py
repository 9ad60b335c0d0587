"""Export one operator as a small folder for a unit test or a bug report.

It holds the inputs, the output, the expected output, and a script that needs only the framework and NumPy.
By default the operator is the first wrong one. ACTUAL must have been recorded with --inputs.
With no REFERENCE, the expected output is the exact result, as `dbgext check` computes it.

examples:
  dbgext export bad -o case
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
from typing import NamedTuple

import numpy as np

from dbgext.api.comparing import compare
from dbgext.api.opening import open_run
from dbgext.check.replay.backends import computation_for
from dbgext.check.replay.case import Case, Skipped, unknown
from dbgext.check.replay.checking import check, computes
from dbgext.check.replay.sample import Sample
from dbgext.check.replay.scripts import reproduction
from dbgext.check.replay.trial import tried
from dbgext.runs.operators import argument_value
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError, printable
from dbgext.support.files import write_text
from dbgext.tensor.npy import save_npy
from dbgext.tensor.source import ArrayTensor, Tensor

_Tensors = dict[str, tuple[Record, Tensor]]  # by file name, into which only a run's numbers go


class _Chosen(NamedTuple):
    run: Run  # of its rank
    record: Record
    cause: str | None
    results: _Tensors


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("actual", metavar="ACTUAL")
    parser.add_argument("reference", metavar="REFERENCE", nargs="?")
    parser.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="a folder that does not exist yet"
    )
    parser.add_argument("--op", metavar="PATTERN", help="the first operator or tensor name that matches")


def _matches(record: Record, pattern: str) -> bool:
    return record.role == "output" and any(
        fnmatch.fnmatchcase(n, pattern) for n in (record.name, record.op, record.title_with_variable)
    )


def _case_of(run: Run, record: Record) -> Case:
    if (operator := run.graph.maker(record)) is None:
        raise unknown("the run does not hold its arguments")
    return Case.of(run, operator, {each.seq: each for each in run})


def _against_reference(actual: Run, reference: str, pattern: str | None) -> _Chosen:
    comparison = compare(actual, reference)
    if pattern is None:
        chosen = comparison.first
        if chosen is None or chosen.op == "input":
            raise DbgextError("no operator is to blame", "name one with --op")
    elif not (
        chosen := next((each for each in comparison.pairs if _matches(each.actual_record, pattern)), None)
    ):
        raise DbgextError(f"no paired output matches '{pattern}'", "list them with `dbgext show`")
    results: _Tensors = {}
    for pair in comparison.pairs:
        record = pair.actual_record
        if (pair.rank, record.call, record.role) == (chosen.rank, chosen.actual_record.call, "output"):
            ours, theirs = pair.open()
            results[f"output_{record.slot}.npy"] = record, ours
            results[f"expected_{record.slot}.npy"] = pair.reference_record, theirs
    run = actual if chosen.rank is None else actual.ranks[chosen.rank]
    return _Chosen(run, chosen.actual_record, chosen.cause, results)


def _first_match(actual: Run, pattern: str) -> tuple[Run, Record]:
    for run in actual.ranks.values() or [actual]:
        for record in run:
            if _matches(record, pattern) and (maker := run.graph.maker(record)) and computes(maker):
                return run, record
    raise DbgextError(f"no computing operator matches '{pattern}'", "list them with `dbgext show`")


def _against_exact(actual: Run, pattern: str | None) -> _Chosen:
    if pattern is not None:
        (run, record), cause = _first_match(actual, pattern), None
    elif fault := next(iter((found := check(actual)).faults + found.remarks), None):
        run, record, cause = (
            actual if fault.rank is None else actual.ranks[fault.rank],
            fault.record,
            fault.cause,
        )
    else:
        raise DbgextError("no operator is to blame", "name one with --op")
    try:
        case = _case_of(run, record)
        with np.errstate(all="ignore"):
            trial, _ = tried(Sample(case, computation_for(case)[1]))
    except Skipped as why:
        raise DbgextError(
            f"{record.name} has no exact result: {why.cause}", why.hint or "give a reference run"
        ) from None
    results: _Tensors = {}
    for each in case.outputs:
        results[f"output_{each.slot}.npy"] = each, run.tensor(each)
        if (exact := trial.exact(each)) is not None:
            expected = ArrayTensor(exact.reshape(each.shape or ()))
            about = Record(each.seq, each.name, each.op, slot=each.slot, step=each.step, shape=each.shape)
            about.dtype = expected.dtype.name
            results[f"expected_{each.slot}.npy"] = about, expected
    return _Chosen(run, record, cause, results)


def _write_case(folder: Path, chosen: _Chosen, tensors: _Tensors, files: dict[str, bytes]) -> None:
    """The folder appears whole or not at all."""
    operator = chosen.run.graph.maker(chosen.record)
    given = {each.record: each for each in operator.inputs} if operator else {}
    records = []
    for file, (record, _) in tensors.items():
        found = given.get(record.seq) if record.role == "input" else None
        more = {"parameter": found.parameter, "strides": found.strides} if found else {}
        records.append({**record.to_json(), "file": file, **more})
    about = {
        "op": chosen.record.op,
        "source": chosen.record.source,
        "cause": chosen.cause,
        "tensors": records,
    }
    with tempfile.TemporaryDirectory(prefix=".dbgext-", dir=folder.absolute().parent) as scratch:
        (case := Path(scratch, "case")).mkdir()
        for file, (_, tensor) in tensors.items():
            save_npy(case / file, tensor)
        for file, data in files.items():
            (case / file).write_bytes(data)
        arguments = argument_value(operator.arguments) if operator else None
        write_text(case / "operator.json", json.dumps({**about, "arguments": arguments}, indent=1) + "\n")
        case.rename(folder)


def execute(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output)
    if os.path.lexists(folder):
        raise DbgextError(f"{folder} already exists", "choose another folder")
    if not folder.parent.is_dir():
        raise DbgextError(f"cannot write {folder}: {folder.parent} does not exist", "choose another folder")
    actual = open_run(arguments.actual)
    if arguments.reference is None:
        chosen = _against_exact(actual, arguments.op)
    else:
        chosen = _against_reference(actual, arguments.reference, arguments.op)
    run, name, call = chosen.run, chosen.record.name, chosen.record.call
    inputs = [each for each in run if call is not None and each.call == call and each.role == "input"]
    if not inputs:
        raise DbgextError(f"{arguments.actual} has no inputs for {name}", "record it with --inputs")
    tensors = {
        f"input_{each.slot}.npy": (each, run.tensor(each)) for each in inputs if not each.uninitialized
    }
    tensors.update(chosen.results)
    try:
        files, remark = reproduction(_case_of(run, chosen.record)), ""
    except Skipped as why:
        files, remark = {}, f"there is no script, because {why}"
    _write_case(folder, chosen, tensors, files)
    print(printable(f"wrote {name} to {folder}: {', '.join([*tensors, *files])}, operator.json"))
    if remark:
        print(printable(remark))
    return 0
