"""Where two recordings of one program part: by rounding, or by more."""

from __future__ import annotations

import collections

from dbgext.runs.precision import ATOMIC
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.blame.chance import is_random
from dbgext.verdict.result import Comparison, Pair


def position(pair: Pair) -> tuple[int, int]:
    """Orders pairs from several comparisons with one reference."""
    return pair.reference_record.step, pair.reference_record.seq


def first_change(result: Comparison) -> Pair | None:
    """The first output whose values differ at all, within tolerance or not."""
    changed = (pair for pair in result.pairs if pair.error and pair.actual_record.role == "output")
    return min(changed, key=position, default=None)


def begins_with_atomics(actual: Run, reference: Run) -> Record | None:
    """Return the first output that is not the reference's bit for bit, if it may be summed by atomics."""
    for ours, theirs in zip(actual, reference):
        if (ours.op, ours.checksum) != (theirs.op, theirs.checksum):
            return ours if ours.op == theirs.op and ours.summation == ATOMIC else None
    return None


def draws_random_numbers(pair: Pair) -> bool:
    return is_random(pair.actual_record)


def is_from_outside(pair: Pair) -> bool:
    return pair.actual_record.role == "input"


def _operator_counts(run: Run) -> collections.Counter[str]:
    parts = (run, *run.ranks.values())
    return collections.Counter(record.op for part in parts for record in part if record.role == "output")


def path_difference(actual: Run, reference: Run) -> str | None:
    """How the operators that ran differ. Their order is left out, since executors with threads vary it."""
    ours, theirs = _operator_counts(actual), _operator_counts(reference)
    op = next((op for op in (*theirs, *ours) if ours[op] != theirs[op]), None)
    return op and f"other operators ran: the outputs of {op} number {ours[op]} against {theirs[op]}"
