"""Why two operators whose inputs agree give other results: arguments, weights, inputs or the kernel."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import dense_strides, shape_text
from dbgext.verdict.blame import arguments, weights
from dbgext.verdict.blame.rope import other_convention
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.regions import Region, Regions
from dbgext.verdict.pairing.shards import are_sharded
from dbgext.verdict.result import Reason
from dbgext.verdict.side import MOVING, Side, share_a_runtime, size_of

_VISIBLE = rounding_of(DTYPES["float32"]).fresh.level  # more noise than this can hide a wrong weight
_NO_EFFECT = DTYPES["float32"].eps
PLAIN = MOVING | {Kind.CONSTANT}


def is_reordered(judged: Judged, within_an_axis: bool) -> bool:
    order = judged.measured.link.arrangement or AS_IT_IS
    return not order.is_part and bool(order.head or order.is_sorted if within_an_axis else order.reorders)


class Reasons:
    def __init__(self, ours: Side, theirs: Side, regions: Regions, by_seq: Mapping[int, Judged]) -> None:
        self._ours, self._theirs = ours, theirs
        self._regions = regions
        self._by_seq = by_seq
        self._is_one_runtime = share_a_runtime(ours, theirs)
        self._is_sharded = are_sharded(ours, theirs)

    def is_one_operator(self, judged: Judged) -> bool:
        return self._is_one_runtime and judged.ours.op == judged.theirs.op

    def _arguments(self, judged: Judged, region: Region) -> list[arguments.Difference]:
        sides = self._ours, self._theirs
        if self.is_one_operator(judged):
            is_part = (judged.measured.link.arrangement or AS_IT_IS).is_part
            own = arguments.of_one_operator(*sides, judged.ours, judged.theirs)
            found = [each for each in own if each.is_smooth or not is_part]
        else:
            found = list(arguments.across_runtimes(*sides, region.ours, region.theirs))
        return [each for each in found if not each.is_rounding(judged.allowed.dtype.eps)]

    def _weights(self, judged: Judged, region: Region) -> list[weights.Difference]:
        is_one = self.is_one_operator(judged) and len(region.our_weights) == len(region.their_weights)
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
        if not (ours and theirs and self.is_one_operator(judged) and ours.arguments == theirs.arguments):
            return False
        return all(each.producer is not None or size_of(each) != 1 for each in ours.inputs)

    def under_the_noise(self, judged: Judged) -> Judged:
        """Refuse a pair that passed only because noise hides the effect of another argument or weight."""
        measured = judged.measured
        if not (judged.same and measured.level and measured.dtype.eps) or measured.override:
            return judged
        if self._ours.kind(judged.ours) in (*PLAIN, Kind.GATHER, Kind.RANDOM):
            return judged
        if measured.level <= _VISIBLE and self._has_the_same_arguments(judged):
            return judged
        region = self._regions.of(measured.link)
        if any(self._has_effect(each, region) for each in self._arguments(judged, region)):
            return judged.refused("its error is within the noise, but an argument differs")
        if (
            measured.level > _VISIBLE
            and not judged.allowed.is_measured
            and not is_reordered(judged, True)  # its weights have that order too, which its readers judge
            and any(
                each.reason.kind == "weights" and each.distance > _VISIBLE
                for each in self._weights(judged, region)
            )
        ):
            return judged.refused("its error is within the noise, but a weight differs")
        return judged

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
        is_as_it_is = not any(is_reordered(self._by_seq[each.seq], False) for each in region.anchors)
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

    def of(self, judged: Judged, region: Region) -> tuple[Reason | None, Record | None]:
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
        if self.is_one_operator(judged) and (reason := self._other_inputs(judged)):
            return reason, None
        if not self._is_one_runtime and (reason := self._across_runtimes(judged, region)):
            return reason, None
        return (
            (found[0].reason, found[0].record)
            if found and len(region.ours) == len(region.theirs)
            else (None, None)
        )

    def last_resort(self, judged: Judged) -> Reason | None:
        """For an operator whose inputs, weights and arguments showed nothing."""
        kind = self._ours.kind(judged.ours)
        if kind is Kind.CONSTANT:
            return Reason("input", "these values came from outside the runtime")
        if kind is Kind.RANDOM or not self.is_one_operator(judged):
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
