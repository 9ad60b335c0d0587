"""Whether the pairs cover enough of both runs for agreement to mean "same"."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.runs.gaps import GapCode
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.verdict.result import Pair
from dbgext.verdict.side import Side, is_move


def _repeats(record: Record, last: Record) -> bool:
    if record.call is not None and record.call == last.call:
        return True
    return record.max is not None and (record.min, record.max, record.mean) == (last.min, last.max, last.mean)


def unanswered(side: Side, answered: set[int]) -> tuple[list[Record], bool]:
    """The computed tensors after the last one with a counterpart, and whether most before it had one."""
    places = [place for place, record in enumerate(side.subjects) if record.seq in answered]
    if not places:
        return [], False
    has_order = side.run.info.get("order") != "name"
    rest = side.subjects[places[-1] :] if has_order else side.subjects
    last = side.subjects[places[-1]]
    missing = [record for record in rest if record.seq not in answered and not is_move(record)]
    earlier = sum(not is_move(record) for record in side.subjects[: places[-1] + 1])
    return [record for record in missing if not _repeats(record, last)], 2 * len(places) > earlier


def _are_blind_alike(ours: Side, theirs: Side) -> bool:
    """Whether the same outputs, such as opaque workspaces, are unreadable in both, and more follow."""
    unread = [[(item.name, item.error) for item in side.subjects if item.error] for side in (ours, theirs)]
    return unread[0] == unread[1] and not any(
        item.error for item in ours.subjects[-1:] + theirs.subjects[-1:]
    )


def coverage(ours: Side, theirs: Side, answered: tuple[set[int], set[int]]) -> tuple[list[str], list[str]]:
    """The reasons why the runs cannot be called the same, and lesser notes."""
    sides = (("actual", ours), ("reference", theirs))
    incomplete: list[str] = []
    notes: list[str] = []
    for label, side in sides:
        for gap in side.run.gaps:
            if gap.code == GapCode.UNREADABLE and _are_blind_alike(ours, theirs):
                notes.append(f"in the {label} run, {gap}")
            else:
                incomplete.append(f"the {label} run is incomplete: {gap}")
    for (label, side), (other, _), seqs in zip(sides, sides[::-1], answered):
        missing, is_dense = unanswered(side, seqs)
        if missing:
            verb = "lacks tensors" if side.run.info.get("order") == "name" else "stops early"
            more = counted(len(missing), "more tensor")
            text = f"the {other} run {verb}: the {label} run has {more}, from '{missing[0].name}'"
            # A reference that holds a few checkpoints never claimed to reach the end.
            (incomplete if is_dense or label == "reference" else notes).append(text)
    return incomplete, notes


def caveats(ours: Side, pairs: Sequence[Pair]) -> list[str]:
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
