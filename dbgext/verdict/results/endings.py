"""Whether both programs ended alike, and both recordings saw them to the end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dbgext.runs.gaps import GapCode
from dbgext.runs.graph import WRITE
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.side import Side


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
    missing = [record for record in rest if record.seq not in answered and not side.moves(record)]
    earlier = sum(not side.moves(record) for record in side.subjects[: places[-1] + 1])
    return [record for record in missing if not _repeats(record, last)], 2 * len(places) > earlier


def _early_endings(
    ours: Side, theirs: Side, answered: tuple[set[int], set[int]]
) -> tuple[list[str], list[str]]:
    """Dumps show only by their last tensors how far the programs got."""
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
            if (
                label == "reference"
                and ours.is_an_engine
                and not theirs.is_an_engine
                and not ours.is_cut_short
            ):
                is_expected, text = (
                    False,
                    f"no traced call gave the reference's last tensor, '{missing[-1].name}'",
                )
            (notes if is_expected else doubts).append(text)
        is_traced = side.run.info.get("runtimes") and side.runtimes == other_side.runtimes
        if is_traced and not other_side.is_filtered and not missing:
            in_models = {step: [one.seq for one in some if one.scope] for step, some in side.steps.items()}
            lone = [step for step, some in in_models.items() if seqs.isdisjoint(some)]
            if lone and len(side.steps) > len(other_side.steps):
                doubts.append(f"the {other} run has nothing like step {lone[0]} of the {label} run")
    return doubts, notes


def _sees_past_unread(side: Side, leading: set[int]) -> bool:
    """Return whether every unreadable tensor is a kernel's workspace, or leads to one that was compared."""
    for record in (each for each in side.subjects if each.error):
        operator = side.operator(record)
        if side.has_graph:
            is_seen = not leading.isdisjoint(operator.outputs if operator else ())
        else:
            is_seen = record is not side.subjects[-1] and (record.slot > 0 or record.call is None)
        if not is_seen:
            return False
    return True


def unseen_endings(
    ours: Side, theirs: Side, links: Sequence[Link], left_out: Sequence[Iterable[int]]
) -> tuple[list[str], list[str]]:
    """Return the reasons why agreeing results are not enough, and lesser notes."""
    doubts, notes = [], []
    unread = [[(each.name, each.error) for each in side.subjects if each.error] for side in (ours, theirs)]
    is_seen_past = bool(unread[0]) and unread[0] == unread[1]
    is_seen_past = is_seen_past and _sees_past_unread(ours, ours.leading_to(each.ours for each in links))
    for label, side in (("actual", ours), ("reference", theirs)):
        for gap in side.run.gaps:
            if gap.code == GapCode.UNREADABLE and is_seen_past:
                notes.append(f"in the {label} run, {gap}")
            else:
                doubts.append(f"the {label} run is incomplete: {gap}")
    statuses = [side.run.info.get("exit_status") for side in (ours, theirs)]
    if None not in statuses and statuses[0] != statuses[1]:
        doubts.insert(
            0, f"the actual program ended with status {statuses[0]}, and the reference with {statuses[1]}"
        )
    elif statuses[0]:
        notes.append(f"the program ended with status {statuses[0]} in both runs")
    if links and (ours.is_filtered or theirs.is_filtered) and all(each.ours.op == "input" for each in links):
        doubts.append("only the model's inputs could be compared; record the same operators in both runs")
    writes = [[each for each in side.subjects if each.op == WRITE] for side in (ours, theirs)]
    if ours.is_an_engine and theirs.is_an_engine and bool(writes[0]) != bool(writes[1]):
        label, (write, *_) = ("actual", writes[0]) if writes[0] else ("reference", writes[1])
        doubts.append(f"only in the {label} run does untraced code change a result, before {write.source}")
    if ours.has_graph and theirs.has_graph:
        return doubts, notes
    keys = [each.key for each in links]
    answered = {*left_out[0], *(one for one, _ in keys)}, {*left_out[1], *(other for _, other in keys)}
    early = _early_endings(ours, theirs, answered)
    return doubts + early[0], notes + early[1]
