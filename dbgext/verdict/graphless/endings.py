"""Whether one of two runs with no graph stops before the other does."""

from __future__ import annotations

from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.verdict.side import Side, is_move


def _repeats(record: Record, last: Record) -> bool:
    if record.call is not None and record.call == last.call:
        return True
    return record.max is not None and (record.min, record.max, record.mean) == (last.min, last.max, last.mean)


def _unanswered(side: Side, answered: set[int]) -> tuple[list[Record], bool]:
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


def early_endings(
    ours: Side, theirs: Side, answered: tuple[set[int], set[int]]
) -> tuple[list[str], list[str]]:
    """The reasons why the runs cannot be called the same, and lesser notes."""
    sides = (("actual", ours), ("reference", theirs))
    doubts: list[str] = []
    notes: list[str] = []
    for (label, side), (other, other_side), seqs in zip(sides, sides[::-1], answered):
        missing, is_dense = _unanswered(side, seqs)
        if missing:
            verb = "lacks tensors" if side.run.info.get("order") == "name" else "stops early"
            more = counted(len(missing), "more tensor")
            text = f"the {other} run {verb}: the {label} run has {more}, from '{missing[0].name}'"
            # A reference that holds a few checkpoints never claimed to reach the end, nor did a filtered run.
            is_expected = other_side.is_filtered or not (is_dense or label == "reference")
            (notes if is_expected else doubts).append(text)
        is_traced = side.run.info.get("runtimes") and side.runtimes == other_side.runtimes
        if is_traced and not other_side.is_filtered and not missing:
            lone = [
                step
                for step, records in side.steps.items()
                if seqs.isdisjoint(each.seq for each in records if each.scope)
            ]
            if lone and len(side.steps) > len(other_side.steps):
                doubts.append(f"the {other} run has nothing like step {lone[0]} of the {label} run")
    return doubts, notes
