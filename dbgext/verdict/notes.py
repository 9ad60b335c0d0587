"""What a reader may want to know beside the verdict: remarks, unpaired tensors and notes."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DType
from dbgext.verdict.blame.budget import ACCEPTED, APPROXIMATED, Budget
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.pairing.links import Link, Pairing
from dbgext.verdict.result import Pair, Unmatched
from dbgext.verdict.side import Side, dtype_of

LEADS_TO_A_PAIR = "no counterpart, but what is computed from it was compared"
LEADS_NOWHERE = "no counterpart, and nothing that was compared is computed from it"
_STAND_INS = {
    "sketch": "sketches",
    "statistics": "min, max and mean, which can miss a fault",
    "hash": "hashes",
}


def unmatched(ours: Side, theirs: Side, links: Sequence[Link], pairing: Pairing) -> Iterator[Unmatched]:
    paired = [each.ours for each in links], [each.theirs for each in links]
    sides = zip(("actual", "reference"), (ours, theirs), paired, pairing.left_out)
    for label, side, records, left_out in sides:
        seqs = {each.seq for each in records}
        lone = [each for each in side.subjects if each.seq not in seqs]
        has_edges = lone and side.has_graph and not side.is_filtered
        leading = side.leading_to(records) if has_edges else set()
        otherwise = LEADS_NOWHERE if has_edges else "no counterpart"
        for record in lone:
            way = LEADS_TO_A_PAIR if record.seq in leading else otherwise
            yield Unmatched(label, record, left_out.get(record.seq) or record.error or way)


def remarks_on(budget: Budget, dropped: Mapping[Judged, str]) -> Iterator[str]:
    """Yield what differs without deciding the verdict. A pair that was only a guess says nothing."""
    own_types = {each.dtype for each in budget.ours.subjects if dtype_of(each).eps}
    for name in sorted(budget.weights.roundings - own_types):
        yield f"its weights are the reference's, rounded to {name}"
    names = collections.defaultdict(list)
    for judged, why in dropped.items():
        if judged.is_origin and judged.measured.link.is_firm and budget.ours.computes(judged.ours):
            names[why].append(judged.ours.name)
    for judged in (each for each in budget.judged if each.excuse in (ACCEPTED, APPROXIMATED)):
        names[str(judged.excuse)].append(judged.ours.name)
    for why, (first, *others) in names.items():
        yield f"'{first}'{f' and {len(others):,} more' if others else ''}: {why}"


def notes_on(ours: Side, pairing: Pairing, pairs: Sequence[Pair], widened: DType | None) -> Iterator[str]:
    if widened:
        yield f"one side's values are exact in {widened}, so the runs were judged at that precision"
    if pairing.placements:
        order = pairing.placements[0].link.arrangement
        part, whole = ("actual", "reference") if order and order.their_cut else ("reference", "actual")
        steps = f", in {counted(len(pairing.placements), 'step')}" if len(pairing.placements) > 1 else ""
        yield f"the {part} run's input is a part of the {whole} run's{steps}; only the shared part counts"
    for basis, kept in _STAND_INS.items():
        if count := sum(pair.basis == basis and not pair.has_values for pair in pairs):
            yield f"{count:,} of {counted(len(pairs), 'pair')} had no values, and were compared by {kept}"
    for pair in (each for each in pairs if each.basis == "statistics" and each.same):
        if len({pair.actual_record.hash, pair.reference_record.hash} - {None}) > 1:
            yield f"the hashes first differ at '{pair.actual}', which rounding alone can cause"
            break
    with_nans = (each for each in pairs if each.result.metrics and each.result.metrics.shared_nans)
    if shared := next(with_nans, None):
        yield f"both runs hold NaN in the same places, first in '{shared.actual}'"
    by = {"time": "their files' times", "name": "name"}.get(ours.run.info.get("order", ""))
    if by and len(pairs) > 1 and not all(pair.same for pair in pairs):
        yield f"the actual tensors are ordered by {by}, which may not be the order of execution"
