"""Looking through the graph for the operator that made an error, and for the reason."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from dbgext.numerics.causes.layout import squeezed
from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import dense_strides, shape_text
from dbgext.verdict.blame import arguments, weights
from dbgext.verdict.blame.rope import expects_interleaving, other_convention
from dbgext.verdict.blame.shards import suspect_a_shard
from dbgext.verdict.blame.suspects import Retry, Suspect
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.regions import Region, Regions
from dbgext.verdict.pairing.shards import are_sharded
from dbgext.verdict.result import Reason
from dbgext.verdict.side import MOVING, Side, dtype_of, share_a_runtime, size_of

_UNRELATED = 0.5  # a relative L2 error
_VISIBLE = rounding_of(DTYPES["float32"]).fresh.level  # more noise than this can hide a wrong weight
_NO_EFFECT = DTYPES["float32"].eps
_MAIN_KINDS = frozenset({Kind.MATMUL, Kind.CONVOLUTION, Kind.ATTENTION, Kind.NORMALIZATION, Kind.POOLING})
_PLAIN = MOVING | {Kind.CONSTANT}


def _is_reordered(judged: Judged, within_an_axis: bool) -> bool:
    order = judged.measured.link.arrangement or AS_IT_IS
    return not order.is_part and bool(order.head or order.is_sorted if within_an_axis else order.reorders)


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

    def _is_one_operator(self, judged: Judged) -> bool:
        return self._is_one_runtime and judged.ours.op == judged.theirs.op

    def _have_agreed(self, region: Region) -> bool:
        return not region.is_open and all(self._by_seq[each.seq].same for each in region.anchors)

    def _arguments(self, judged: Judged, region: Region) -> list[arguments.Difference]:
        sides = self._ours, self._theirs
        if self._is_one_operator(judged):
            is_part = (judged.measured.link.arrangement or AS_IT_IS).is_part
            own = arguments.of_one_operator(*sides, judged.ours, judged.theirs)
            found = [each for each in own if each.is_smooth or not is_part]
        else:
            found = list(arguments.across_runtimes(*sides, region.ours, region.theirs))
        return [each for each in found if not each.is_rounding(judged.allowed.dtype.eps)]

    def _weights(self, judged: Judged, region: Region) -> list[weights.Difference]:
        is_one = self._is_one_operator(judged) and len(region.our_weights) == len(region.their_weights)
        is_one &= all(record.seq == judged.ours.seq for record, _ in region.our_weights)
        if self._is_sharded:  # a shard of a weight has other statistics than the whole
            is_one &= all(
                a.shape == b.shape for (_, a), (_, b) in zip(region.our_weights, region.their_weights)
            )
        narrowest = judged.allowed.dtype.eps
        return list(weights.differences(region.our_weights, region.their_weights, is_one, narrowest))

    def _has_effect(self, difference: arguments.Difference, region: Region) -> bool:
        """An epsilon matters only beside a variance that is not far larger."""
        if None in (difference.actual, difference.reference) or not difference.is_smooth:
            return False
        if not difference.name.startswith("eps") or not isinstance(difference.actual, float):
            return True
        sources = [self._by_seq[each.seq].metrics for each in region.anchors]
        variance = min((each.spread**2 for each in sources if each and each.spread), default=0.0)
        return bool(abs(difference.actual - difference.reference) > 2 * _NO_EFFECT * variance)

    def _has_the_same_arguments(self, judged: Judged) -> bool:
        """A quick answer for most pairs of a long run."""
        ours, theirs = self._ours.operator(judged.ours), self._theirs.operator(judged.theirs)
        if not (ours and theirs and self._is_one_operator(judged) and ours.arguments == theirs.arguments):
            return False
        return all(each.producer is not None or size_of(each) != 1 for each in ours.inputs)

    def under_the_noise(self, judged: Judged) -> Judged:
        """Refuse a pair that passed only because noise hides the effect of another argument or weight."""
        measured = judged.measured
        if not (judged.same and measured.level and measured.dtype.eps) or measured.override:
            return judged
        if self._ours.kind(judged.ours) in (*_PLAIN, Kind.GATHER, Kind.RANDOM):
            return judged
        if measured.level <= _VISIBLE and self._has_the_same_arguments(judged):
            return judged
        region = self._regions.of(measured.link)
        if any(self._has_effect(each, region) for each in self._arguments(judged, region)):
            return judged.refused("its error is within the noise, but an argument differs")
        if (
            measured.level > _VISIBLE
            and not judged.allowed.is_measured
            and not _is_reordered(judged, True)  # its weights have that order too, which its readers judge
            and any(
                each.reason.kind == "weights" and each.distance > _VISIBLE
                for each in self._weights(judged, region)
            )
        ):
            return judged.refused("its error is within the noise, but a weight differs")
        return judged

    def _source_of_order(self, judged: Judged) -> Judged:
        """A result keeps the channel order of its last input that has one, as attention keeps V's."""
        while True:
            parents = reversed(self._ours.parents(judged.ours))
            earlier = (self._by_seq[each.seq] for parent in parents for each in self._regions.nearest(parent))
            is_move = self._ours.moves(judged.ours)
            source = next((each for each in earlier if _is_reordered(each, not is_move)), None)
            if source is None:
                return judged
            judged = source

    def _maker_of_order(self, judged: Judged, region: Region) -> Record | None:
        """An operator that works element by element cannot reorder, so the order is its input's."""
        if self._ours.kind(judged.ours) not in (Kind.ELEMENTWISE, Kind.ACTIVATION) or region.ours[1:]:
            return None
        return next((each for each in region.anchors if _is_reordered(self._by_seq[each.seq], False)), None)

    def _overwritten_input(self, judged: Judged) -> Suspect | None:
        """Memory that was last written in one type and is read in another, unlike the reference's."""

        def writers(side: Side, record: Record) -> list[Record]:
            sources = ((each, side.source_of(each)) for each in side.given(record))
            return [source for each, source in sources if source and each.dtype not in (None, source.dtype)]

        found = writers(self._ours, judged.ours) if self._is_one_operator(judged) else []
        if not found or writers(self._theirs, judged.theirs):
            return None
        text = f"it wrote {found[0].dtype} over memory that '{judged.ours.name}' then reads as another type"
        return Suspect(judged, reason=Reason("kernel", text), culprit=found[0])

    def _misplaced_input(self, judged: Judged, region: Region) -> Suspect | None:
        """A twin in another order is harmless only as long as what reads it makes sense of that order."""
        if judged.measured.error < _UNRELATED or _is_reordered(judged, False):  # it is related in that order
            return None
        for anchor in (self._by_seq[each.seq] for each in region.anchors):
            head = (anchor.measured.link.arrangement or AS_IT_IS).head
            if not self._is_one_operator(judged) and expects_interleaving(judged, self._ours, head):
                continue
            source = self._source_of_order(anchor) if _is_reordered(anchor, False) else None
            if not source or squeezed(source.ours.shape or ()) != squeezed(source.theirs.shape or ()):
                continue
            found = self._retry(source.ours, source.theirs, source)
            if found and not found.same:
                text = f"it has the reference's values in another order, which '{judged.ours.name}' misreads"
                before = self._regions.of(source.measured.link)
                if maker := self._maker_of_order(source, before):
                    how = f"its result has another layout, and '{source.ours.name}' reads it as it lies"
                    return Suspect(found, (text,), Reason("strides", how), maker)
                reason = self._reason(found, before)[0]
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
        if not self._is_one_operator(judged):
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

    def _other_inputs(self, judged: Judged) -> Reason | None:
        """Of one operator whose inputs have the reference's values."""
        ours, theirs = self._ours.given(judged.ours), self._theirs.given(judged.theirs)
        names = [{each.parameter or each.slot for each in side} for side in (ours, theirs)]
        if lone := names[0] ^ names[1]:
            name = min(lone, key=str)
            which = "the reference" if name in names[0] else "the actual run"
            return Reason("input", f"its input {name} is absent in {which}")
        for one, other in zip(ours, theirs):
            label = f"its input {one.parameter or one.slot}".replace("input input", "input")
            source, wanted = self._ours.source_of(one), self._theirs.source_of(other)
            partner = source and self._by_seq.get(source.seq)
            if (
                partner
                and wanted
                and self._theirs.original(partner.theirs) is not self._theirs.original(wanted)
            ):
                return Reason(
                    "input",
                    f"{label} is the twin of '{partner.theirs.name}', "
                    f"where the reference reads '{wanted.name}'",
                )
            if one.shape == other.shape and one.strides != other.strides:
                strides = (
                    shape_text(each.strides or dense_strides(each.shape or ())) for each in (one, other)
                )
                return Reason(
                    "strides",
                    "{} has the same values but other strides: {} against {}".format(label, *strides),
                )
        return None

    def _other_source(self, region: Region) -> Reason | None:
        """Of two runtimes' operators of one kind, of which one reads another tensor."""
        theirs = self._theirs
        if region.computed > 1 or self._ours.kind(region.ours[0]) is not theirs.kind(region.theirs[0]):
            return None
        read, wanted = (
            {theirs.original(each).seq: each for each in records}
            for records in ([self._by_seq[each.seq].theirs for each in region.anchors], region.their_anchors)
        )
        ours_only, theirs_only = read.keys() - wanted.keys(), wanted.keys() - read.keys()
        if len(ours_only) != 1 or len(theirs_only) != 1:
            return None
        one, other = read[ours_only.pop()].name, wanted[theirs_only.pop()].name
        return Reason("input", f"it reads the twin of '{one}', where the reference reads '{other}'")

    def _across_runtimes(self, judged: Judged, region: Region) -> Reason | None:
        """Reasons that are too weak to refuse a pair, but explain one that is wrong."""
        is_as_it_is = not any(_is_reordered(self._by_seq[each.seq], False) for each in region.anchors)
        if region.computed == 1 and is_as_it_is:
            for found in arguments.of_like_operators(self._ours, self._theirs, judged.ours, judged.theirs):
                return found.reason
        if is_as_it_is and (reason := other_convention(judged, self._ours)):
            return reason
        return self._other_source(region) or weights.lacking(
            region.our_weights, region.their_weights, self._norms_of_weights
        )

    @functools.cached_property
    def _norms_of_weights(self) -> set[float]:
        return {each.norm for operator in self._ours.run.graph for each in operator.inputs if each.norm}

    def _reason(self, judged: Judged, region: Region) -> tuple[Reason | None, Record | None]:
        """With the operator that it concerns."""
        if (
            found := sorted(
                self._arguments(judged, region), key=lambda each: None in (each.actual, each.reference)
            )
        ) and None not in (found[0].actual, found[0].reference):
            return found[0].reason, found[0].record
        if differing := self._weights(judged, region):
            worst = max(differing, key=lambda each: each.distance)
            return worst.reason, worst.record
        if self._is_one_operator(judged) and (reason := self._other_inputs(judged)):
            return reason, None
        if not self._is_one_runtime and (reason := self._across_runtimes(judged, region)):
            return reason, None
        return (
            (found[0].reason, found[0].record)
            if found and len(region.ours) == len(region.theirs)
            else (None, None)
        )

    def _reason_left(self, judged: Judged) -> Reason | None:
        """For an operator whose inputs, weights and arguments showed nothing."""
        kind = self._ours.kind(judged.ours)
        if kind is Kind.CONSTANT:
            return Reason("input", "these values came from outside the runtime")
        if kind is Kind.RANDOM or not self._is_one_operator(judged):
            return None
        if (judged.measured.link.arrangement or AS_IT_IS).is_part:
            if self._is_sharded:
                return None
            return Reason("input", "the shared part of its inputs agrees, but it reads the rest too")
        if kind is Kind.COMPILED:
            return Reason(
                "kernel", "its inputs are the reference's, so its generated code differs or is wrong"
            )
        return Reason("kernel", "its inputs, weights and arguments are the reference's")

    def suspect(self, judged: Judged) -> Suspect:
        """For a pair whose error is new."""
        ours, region = self._ours, self._regions.of(judged.measured.link)
        if judged.ours.op == "input" and not region.anchors:
            return Suspect(judged, reason=Reason("input", "the model was given other values"))
        reason, culprit = self._reason(judged, region)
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
            (each for each in region.ours[1:] if ours.kind(each) not in _PLAIN), key=lambda each: each.seq
        )
        their_kinds = {self._theirs.kind(each) for each in region.theirs}
        if culprit is None and ours.kind(judged.ours) not in _MAIN_KINDS:
            # What follows a product in one runtime, such as its bias, is a part of it in another.
            main = [each for each in unpaired if ours.kind(each) in _MAIN_KINDS & their_kinds]
            culprit = main[0] if len(main) == 1 == len(unpaired) else None
        is_a_watch = any(side.run.info.get("is_a_watch") for side in (ours, self._theirs))
        has_unseen_inputs = is_a_watch and any(each.shape for each in ours.outside(judged.ours))
        is_alone = not (unpaired or has_unseen_inputs) and self._have_agreed(region)
        reason = reason or (self._reason_left(judged) if is_alone else None)
        culprit = None if culprit is judged.ours else culprit
        remarks = Suspect.remarks_on_unpaired(unpaired) if unpaired and not (culprit or reason) else ()
        if not reason and (constant := _folded_constant(region)):
            return Suspect(judged, (*remarks, constant), None, culprit)
        return Suspect(judged, remarks, reason, culprit, is_alone and bool(region.anchors))
