"""Step 4: whether everything that the two runs compute was compared or accounted for."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from dbgext.runs.gaps import GapCode
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.verdict.accounting import Absence, Ledger
from dbgext.verdict.budget.forks import AFTER_A_FORK
from dbgext.verdict.graphless.endings import early_endings
from dbgext.verdict.pairing.links import Pairing
from dbgext.verdict.result import Outputs, Pair, Unmatched
from dbgext.verdict.side import Side


@dataclass(frozen=True)
class Coverage:
    absences: tuple[Absence, ...]  # steps and results that only one run has, which are differences
    doubts: tuple[str, ...]  # each reason why agreeing pairs are not enough
    unmatched: tuple[Unmatched, ...]
    outputs: Outputs
    notes: tuple[str, ...]


def _gaps(ours: Side, theirs: Side, ledgers: Sequence[Ledger]) -> tuple[list[str], list[str]]:
    doubts, notes = [], []
    is_seen_past = (
        all(each.sees_past_unread() for each in ledgers) and ledgers[0].unread() == ledgers[1].unread()
    )
    for label, side in (("actual", ours), ("reference", theirs)):
        for gap in side.run.gaps:
            if gap.code == GapCode.UNREADABLE and is_seen_past:
                notes.append(f"in the {label} run, {gap}")
            else:
                doubts.append(f"the {label} run is incomplete: {gap}")
    return doubts, notes


def _ends(side: Side) -> set[int]:
    """The model's outputs, and the tensors that are parts or copies of them, or they of those."""

    def is_cut_from_one(record: Record) -> bool:
        return side.moves(record) and len(side.parents(record)) == 1

    wholes, parts = list(side.outputs), list(side.outputs)
    for record in wholes:
        wholes += side.parents(record) if is_cut_from_one(record) else ()
    for record in parts:
        parts += filter(is_cut_from_one, side.children(record))
    return {side.original(each).seq for each in (*wholes, *parts)}


def _outputs(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> Outputs:
    """A result is often a view or a copy of the tensor that was paired."""
    if any(each.excuse == AFTER_A_FORK for each in pairs):
        return Outputs(None, None)
    if ours.outputs and theirs.outputs:  # one side's result may be only a stage of the other's
        our_ends, their_ends = _ends(ours), _ends(theirs)
        pairs = [each for each in pairs if ours.original(each.measured_record).seq in our_ends]
        pairs = [each for each in pairs if theirs.original(each.reference_record).seq in their_ends]
    for side in (ours, theirs):
        by_origin = collections.defaultdict(list)
        for pair in pairs if side.outputs else ():
            by_origin[
                side.original(pair.measured_record if side is ours else pair.reference_record).seq
            ].append(pair)
        found = [pair for each in side.outputs for pair in by_origin[side.original(each).seq][-1:]]
        if found:
            return Outputs.of(found, is_marked=True)
    if ours.outputs or theirs.outputs:
        return Outputs(None, None)
    return Outputs.of([pair for pair in pairs if pair.actual_record.role == "output"][-1:], is_marked=False)


def _parts_note(pairing: Pairing) -> list[str]:
    if not pairing.placements:
        return []
    link = pairing.placements[0].link
    is_ours = bool(link.arrangement and link.arrangement.their_cut)
    part, whole = ("actual", "reference") if is_ours else ("reference", "actual")
    steps = f", in {counted(len(pairing.placements), 'step')}" if len(pairing.placements) > 1 else ""
    return [
        f"the {part} run's input is a part of the {whole} run's{steps}, so only the shared part was compared"
    ]


def check_coverage(ours: Side, theirs: Side, pairing: Pairing, pairs: Sequence[Pair]) -> Coverage:
    is_strict = pairing.is_strict(ours, theirs)
    ledgers = [
        Ledger(label, side, other, pairs, left_out, is_strict)
        for label, side, other, left_out in zip(
            ("actual", "reference"), (ours, theirs), (theirs, ours), pairing.left_out
        )
    ]
    doubts, notes = _gaps(ours, theirs, ledgers)
    absences: list[Absence] = []
    if ours.has_graph and theirs.has_graph:
        for ledger in ledgers:
            absences += ledger.absences()
            doubts += ledger.doubts()
    else:
        early, lesser = early_endings(ours, theirs, (ledgers[0].answered, ledgers[1].answered))
        doubts, notes = doubts + early, notes + lesser
    return Coverage(
        tuple(absences),
        tuple(doubts),
        tuple(item for ledger in ledgers for item in ledger.unmatched()),
        _outputs(ours, theirs, pairs),
        (*_parts_note(pairing), *notes, *_caveats(ours, pairs)),
    )


def _caveats(ours: Side, pairs: Sequence[Pair]) -> list[str]:
    notes = []
    for basis, kept in (("statistics", "min, max and mean, which can miss a fault"), ("hash", "hashes")):
        if count := sum(pair.basis == basis for pair in pairs):
            notes.append(
                f"{count:,} of {counted(len(pairs), 'pair')} had no values, and were compared by {kept}"
            )
    for pair in pairs:
        first, second = pair.actual_record, pair.reference_record
        if (
            pair.basis == "statistics"
            and pair.same
            and first.hash
            and second.hash
            and first.hash != second.hash
        ):
            notes.append(f"the hashes first differ at '{pair.actual}', which rounding alone can cause")
            break
    for pair in pairs:
        if pair.result.metrics and pair.result.metrics.shared_nans:
            notes.append(f"both runs hold NaN in the same places, first in '{pair.actual}'")
            break
    if (
        ours.run.info.get("order") in ("time", "name")
        and not all(pair.same for pair in pairs)
        and len(pairs) > 1
    ):
        by = "their files' times" if ours.run.info["order"] == "time" else "name"
        notes.append(f"the actual tensors are ordered by {by}, which may not be the order of execution")
    return notes
