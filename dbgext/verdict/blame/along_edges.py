"""Looking through the graph for the operator that made an error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.view import shape_text
from dbgext.verdict.blame import weights
from dbgext.verdict.blame.reasons import PLAIN, Reasons, is_reordered
from dbgext.verdict.blame.rope import expects_interleaving
from dbgext.verdict.blame.shards import suspect_a_shard
from dbgext.verdict.blame.suspects import Retry, Suspect
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.regions import Region, Regions
from dbgext.verdict.pairing.shards import are_sharded
from dbgext.verdict.result import Reason
from dbgext.verdict.side import Side, dtype_of, share_a_runtime, size_of

_UNRELATED = 0.5  # a relative L2 error
_MAIN_KINDS = frozenset({Kind.MATMUL, Kind.CONVOLUTION, Kind.ATTENTION, Kind.NORMALIZATION, Kind.POOLING})


def _folded_constant(region: Region) -> str | None:
    """A remark, if it reads a constant such as a mask, which the reference computes."""
    ours, theirs = (
        [each for _, each in side if size_of(each) > 1 and dtype_of(each).eps]
        for side in (region.our_weights, region.their_weights)
    )
    if not ours or theirs or len(region.theirs) == 1:
        return None
    name = ours[0].name or shape_text(ours[0].shape or ())
    return f"it also reads the constant {name}, which has no counterpart and may be the fault"


class Inquiry:
    def __init__(self, ours: Side, theirs: Side, pairs: Sequence[Judged], retry: Retry) -> None:
        self._ours, self._theirs = ours, theirs
        self._pairs = pairs
        self._retry = retry
        self._regions = Regions(ours, theirs, [each.measured.link for each in pairs])
        self._by_seq: Mapping[int, Judged] = {each.ours.seq: each for each in pairs}
        self._is_one_runtime = share_a_runtime(ours, theirs)
        self._is_sharded = are_sharded(ours, theirs)
        self.reasons = Reasons(ours, theirs, self._regions, self._by_seq)

    def _have_agreed(self, region: Region) -> bool:
        return not region.is_open and all(self._by_seq[each.seq].same for each in region.anchors)

    def _source_of_order(self, judged: Judged) -> Judged:
        """A result keeps the channel order of its last input that has one, as attention keeps V's."""
        while True:
            parents = reversed(self._ours.parents(judged.ours))
            earlier = (self._by_seq[each.seq] for parent in parents for each in self._regions.nearest(parent))
            is_move = self._ours.moves(judged.ours)
            source = next((each for each in earlier if is_reordered(each, not is_move)), None)
            if source is None:
                return judged
            judged = source

    def _maker_of_order(self, judged: Judged, region: Region) -> Record | None:
        """An operator that works element by element cannot reorder, so the order is its input's."""
        if self._ours.kind(judged.ours) not in (Kind.ELEMENTWISE, Kind.ACTIVATION) or region.ours[1:]:
            return None
        return next((each for each in region.anchors if is_reordered(self._by_seq[each.seq], False)), None)

    def _overwritten_input(self, judged: Judged) -> Suspect | None:
        """Memory that was last written in one type and is read in another, unlike the reference's."""

        def writers(side: Side, record: Record) -> list[Record]:
            sources = ((each, side.source_of(each)) for each in side.given(record))
            return [source for each, source in sources if source and each.dtype not in (None, source.dtype)]

        found = writers(self._ours, judged.ours) if self.reasons.is_one_operator(judged) else []
        if not found or writers(self._theirs, judged.theirs):
            return None
        text = f"it wrote {found[0].dtype} over memory that '{judged.ours.name}' then reads as another type"
        return Suspect(judged, reason=Reason("kernel", text), culprit=found[0])

    def _misplaced_input(self, judged: Judged, region: Region) -> Suspect | None:
        """A twin in another order is harmless only as long as what reads it makes sense of that order."""
        if judged.measured.error < _UNRELATED or is_reordered(judged, False):  # it is related in that order
            return None
        for anchor in (self._by_seq[each.seq] for each in region.anchors):
            head = (anchor.measured.link.arrangement or AS_IT_IS).head
            if not self.reasons.is_one_operator(judged) and expects_interleaving(judged, self._ours, head):
                continue
            source = self._source_of_order(anchor) if is_reordered(anchor, False) else None
            if not source or squeezed(source.ours.shape or ()) != squeezed(source.theirs.shape or ()):
                continue
            found = self._retry(source.ours, source.theirs, source)
            if found and not found.same:
                text = f"it has the reference's values in another order, which '{judged.ours.name}' misreads"
                before = self._regions.of(source.measured.link)
                if maker := self._maker_of_order(source, before):
                    how = f"its result has another layout, and '{source.ours.name}' reads it as it lies"
                    return Suspect(found, (text,), Reason("strides", how), maker)
                reason = self.reasons.of(found, before)[0]
                if not reason and before.weights and self._ours.kind(source.ours) is Kind.MATMUL:
                    reason = Reason("weights", "its weight gives the reference's channels in another order")
                return Suspect(found, (text,), reason, inputs_agreed=True)
        return None

    def _fuses_nothing_before_it(self, judged: Judged, lone: int) -> bool:
        """Of two runtimes' operators of one kind. `lone` counts the operators before only one of them."""
        kind = self._ours.kind(judged.ours)
        if kind in (Kind.MATMUL, Kind.CONVOLUTION):
            return True
        counts = len(self._ours.given(judged.ours)), len(self._theirs.given(judged.theirs))
        is_plain = kind is Kind.VIEW or (kind is Kind.ACTIVATION and counts == (1, 1))
        return is_plain and lone == 1

    def _only_on_one_side(self, judged: Judged, region: Region) -> Suspect | None:
        """The pair's own operator is the same on both sides, but something else runs before one of them."""
        ours, theirs = self._ours, self._theirs
        if ours.kind(judged.ours) != theirs.kind(judged.theirs) or len(region.anchors) < 1:
            return None
        extra, missing = (
            [
                each
                for each in records[1:]
                if side.kind(each) not in (Kind.VIEW, Kind.COPY, Kind.CONSTANT) and side.parents(each)
            ]
            for side, records in ((ours, region.ours), (theirs, region.theirs))
        )
        if not self.reasons.is_one_operator(judged):
            if not self._fuses_nothing_before_it(judged, len(extra + missing)):
                return None
            extra, missing = (
                [each for each in records if side.kind(each) is not Kind.REARRANGE]
                for side, records in ((ours, extra), (theirs, missing))
            )
        if extra and not missing:
            return self._extra(judged, min(extra, key=lambda each: each.seq))
        if missing and not extra:
            return self._missing(judged, region, min(missing, key=lambda each: each.seq))
        return None

    def _extra(self, judged: Judged, record: Record) -> Suspect | None:
        sources = [
            self._by_seq.get(self._ours.original(each).seq) or self._by_seq.get(each.seq)
            for each in self._ours.parents(record)
        ]
        source = next((each for each in sources if each and size_of(each.ours) == size_of(record)), None)
        shown = source and self._retry(record, source.theirs, source)
        if shown and shown.same:
            return None
        reason = Reason("extra", f"the reference has no such operator before '{judged.theirs.name}'")
        return Suspect(shown, reason=reason) if shown else Suspect(judged, reason=reason, culprit=record)

    def _missing(self, judged: Judged, region: Region, record: Record) -> Suspect:
        reason = Reason(
            "missing", f"the reference runs '{record.name}' before it, and the actual run does not"
        )
        for anchor in (self._by_seq[each.seq] for each in region.anchors):
            fuses = any(
                each.ours.op == anchor.ours.op != each.theirs.op
                and self._theirs.kind(each.theirs) is Kind.ACTIVATION
                for each in self._pairs
            )
            if (
                fuses
                and self._theirs.kind(record) is Kind.ACTIVATION
                and size_of(record) == size_of(anchor.ours)
            ):
                shown = self._retry(anchor.ours, record, anchor)
                if shown and not shown.same:
                    text = f"it equals '{anchor.theirs.name}', as if '{record.name}' were skipped"
                    return Suspect(shown, reason=Reason("missing", text))
        return Suspect(judged, reason=reason)

    def suspect(self, judged: Judged) -> Suspect:
        """For a pair whose error is new."""
        ours, region = self._ours, self._regions.of(judged.measured.link)
        if judged.ours.op == "input" and not region.anchors:
            return Suspect(judged, reason=Reason("input", "the model was given other values"))
        reason, culprit = self.reasons.of(judged, region)
        is_settled = reason is not None and reason.kind in ("argument", "weights")
        if (
            self._is_sharded
            and not is_settled
            and (found := suspect_a_shard(judged, region, ours, self._theirs))
        ):
            return found
        if not is_settled and (
            found := self._overwritten_input(judged)
            or self._misplaced_input(judged, region)
            or self._only_on_one_side(judged, region)
        ):
            return found
        is_unrelated = judged.measured.error > _UNRELATED and Kind.MATMUL in region.kinds
        is_unexplained = is_unrelated and not (reason or self._is_one_runtime) and self._have_agreed(region)
        if is_unexplained and (square := weights.square_twin(region.our_weights, region.their_weights)):
            reason, culprit = square.reason, square.record
        unpaired = sorted(
            (each for each in region.ours[1:] if ours.kind(each) not in PLAIN), key=lambda each: each.seq
        )
        their_kinds = {self._theirs.kind(each) for each in region.theirs}
        if culprit is None and ours.kind(judged.ours) not in _MAIN_KINDS:
            # What follows a product in one runtime, such as its bias, is a part of it in another.
            main = [each for each in unpaired if ours.kind(each) in _MAIN_KINDS & their_kinds]
            culprit = main[0] if len(main) == 1 == len(unpaired) else None
        is_a_watch = any(side.run.info.get("is_a_watch") for side in (ours, self._theirs))
        has_unseen_inputs = is_a_watch and any(each.shape for each in ours.outside(judged.ours))
        is_alone = not (unpaired or has_unseen_inputs) and self._have_agreed(region)
        reason = reason or (self.reasons.last_resort(judged) if is_alone else None)
        culprit = None if culprit is judged.ours else culprit
        remarks = Suspect.remarks_on_unpaired(unpaired) if unpaired and not (culprit or reason) else ()
        if not reason and (constant := _folded_constant(region)):
            return Suspect(judged, (*remarks, constant), None, culprit)
        return Suspect(judged, remarks, reason, culprit, is_alone and bool(region.anchors))
