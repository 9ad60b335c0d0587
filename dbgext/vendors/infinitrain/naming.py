"""Comparing with InfiniTrain's log, whose names and hashes are its own."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import replace

from dbgext.runs.dump import tool_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.vendors.infinitrain.checksum import keys_of, md5_of
from dbgext.vendors.infinitrain.log import MD5
from dbgext.verdict.side import is_comparable

_USUAL_TOLERANCES = (0.0, *(float(f"1e-{digits}") for digits in range(1, 9)))
_MOST_PROBED = 8


def _renamed(run: Run, log: Run) -> Run:
    """A trace of the same program takes the log's keys. The log does not tell inputs from outputs."""
    keys = keys_of(run)
    if tool_of(run) == "infinitrain" or not {record.name for record in log} & set(keys.values()):
        return run
    return replace(
        run, records=[replace(each, name=keys[each.seq], role="output", call=None) for each in run]
    )


def _only_hashed(run: Run) -> list[Record]:
    return [record for record in run if record.file is None and (record.hash or "").startswith(MD5)]


def _md5(run: Run, record: Record, tolerance: float) -> str | None:
    with contextlib.suppress(DbgextError):
        return MD5 + md5_of(run.tensor(record), tolerance)
    return None


def _hashed_like(run: Run, log: Run, notes: list[str]) -> Run:
    """The log does not say its tolerance, so the one that reproduces most of its first hashes is taken."""
    wanted = _only_hashed(log)
    unhashed = [record for record in run if not (record.hash or "").startswith(MD5)]
    if not (wanted and unhashed):
        return run
    hashes, shapes = {record.hash for record in wanted}, {record.shape for record in wanted}
    probed = [record for record in unhashed if record.file and record.shape in shapes][:_MOST_PROBED]
    hits = collections.Counter(
        tolerance
        for tolerance in _USUAL_TOLERANCES
        for each in probed
        if _md5(run, each, tolerance) in hashes
    )
    if not hits:
        raise DbgextError(
            f"{log.path} has MD5 hashes, and no usual tolerance gives one of them from {run.path}",
            "print that run with `dbgext show --format md5 --md5-tolerance T`, and compare the two logs",
        )
    tolerance = hits.most_common(1)[0][0]
    notes.append(f"the values of {run.path} were hashed with an MD5 tolerance of {tolerance:g}")
    return replace(run, records=[replace(each, hash=_md5(run, each, tolerance) or each.hash) for each in run])


def in_checker_terms(actual: Run, reference: Run) -> tuple[Run, Run, list[str]]:
    """The runs, and notes on what was done to them."""
    notes: list[str] = []
    actual, reference = _renamed(actual, reference), _renamed(reference, actual)
    actual, reference = _hashed_like(actual, reference, notes), _hashed_like(reference, actual, notes)
    if _only_hashed(actual) or _only_hashed(reference):
        notes.append("an MD5 also changes when close values round to different steps, so it is only a hint")
    ours, theirs = ({record.hash for record in _only_hashed(run)} for run in (actual, reference))
    if ours and theirs and not ours & theirs:
        notes.append("no MD5 occurs in both logs, so check that they were made with one md5_tolerance")
    logs = [run for run in (actual, reference) if tool_of(run) == "infinitrain"]
    blind = {
        (each.step, each.name) for run in logs for each in run if not (is_comparable(each) or each.error)
    }
    if blind:
        notes.append(
            f"{counted(len(blind), 'tensor')} not compared: the log's statistics hold only for float32"
        )
        actual, reference = (
            replace(run, records=[each for each in run if (each.step, each.name) not in blind])
            for run in (actual, reference)
        )
    return actual, reference, notes
