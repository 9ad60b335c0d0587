"""Finding the actual run's counterpart of each result of the reference."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.gaps import GapCode
from dbgext.runs.graph import GRADIENT, OUTPUT, STATE, VALUE, Result
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.verdict.pairing.arrangement import UNKNOWN_ORDER, Arrangement
from dbgext.verdict.pairing.links import Link, Pairing, Placement
from dbgext.verdict.pairing.parts import main_inputs
from dbgext.verdict.pairing.probing import RELATED, UNLIKE, Likeness, Prober
from dbgext.verdict.pairing.shards import are_sharded, shard_offsets
from dbgext.verdict.pairing.windows import windows
from dbgext.verdict.results.steps import corresponding_steps, covers_the_input
from dbgext.verdict.side import Side, dtype_of, size_of


class Match(NamedTuple):
    result: Result  # the reference's
    link: Link | None  # None if the actual run lacks it


def _is_key(name: str | None) -> bool:
    """Return whether an output has a name of its own, and not just an index."""
    return bool(name and not name.startswith("["))


def _of_kind(results: Sequence[Result], kind: str, steps: Sequence[int] | None = None) -> list[Result]:
    return [each for each in results if each.kind == kind and (steps is None or each.step in steps)]


class Counterparts:
    """`matches` has them all, `doubts` why they are too few, and `remarks` what was left out with reason."""

    def __init__(self, ours: Side, theirs: Side, pairing: Pairing, is_partial: bool) -> None:
        self._ours, self._theirs, self._pairing, self._is_partial = ours, theirs, pairing, is_partial
        self._prober = Prober(ours.run, theirs.run)
        self._is_sharded = are_sharded(ours, theirs)
        self._is_one_framework = ours.run.info.get("runtimes") == theirs.run.info.get("runtimes")
        self._links: dict[int, list[Link]] = collections.defaultdict(list)  # by the reference's original
        for link in pairing.links:
            self._links[theirs.original(link.theirs).seq].append(link)
        self._inputs = main_inputs(ours), main_inputs(theirs)
        # Then its last tensors are only where it broke off.
        is_unfinished = any(gap.code == GapCode.UNFINISHED for gap in ours.run.gaps)
        self._has_stopped_short = self._is_one_framework and (
            is_unfinished or ours.run.info.get("exit_status")
        )
        self.doubts: list[str] = []
        self.remarks: list[str] = []
        found = list(self._of_graphs()) if ours.has_graph and theirs.has_graph else []
        is_all_seen = ours.run.complete and not ours.is_filtered
        found = [each for each in found if each.result.record not in pairing.left_out[1]]
        found = [
            each
            for each in found
            if (each.link.ours.seq not in pairing.left_out[0] if each.link else is_all_seen)
        ]
        outputs = {link.key for result, link in found if link and result.kind == OUTPUT}
        found = [
            one for one in found if not (one.result.kind == VALUE and one.link and one.link.key in outputs)
        ]
        self.matches = found or list(self._last_pairs())

    def _last_pairs(self) -> Iterator[Match]:
        """Yield a dump's results: the named ones and each step's last, or all if it has no order."""
        ours, theirs = self._ours, self._theirs
        outputs = _of_kind(theirs.results, OUTPUT)
        named = {theirs.original(theirs.record(each.record)).seq: each for each in outputs}
        last: dict[object, Link] = {}
        for link in sorted(self._pairing.links, key=lambda each: ours.computes(each.ours)):
            if result := named.get(theirs.original(link.theirs).seq):
                yield Match(result, link)
            else:
                last[link.key if ours.run.info.get("order") == "name" else link.ours.step] = link
        for link in last.values():
            yield Match(Result(VALUE, link.theirs.seq, link.theirs.step, link.theirs.name), link)

    def _last_position(self, ours: Record, theirs: Record) -> Likeness:
        """An engine that decodes keeps the result of the last token alone."""
        is_ours_whole = size_of(ours) > size_of(theirs)
        whole = ours if is_ours_whole else theirs
        tokens = self._inputs[0 if is_ours_whole else 1].get(whole.step)
        count = (tokens.shape or (0,))[-1] if tokens and not dtype_of(tokens).eps else 0

        def is_last(option: Arrangement) -> bool:
            spans = zip(option.our_cut or option.their_cut or (), whole.shape or ())
            cuts = [(span, size) for span, size in spans if span != (0, size)]
            return cuts == [((count - 1, count), count)]

        options = tuple(filter(is_last, windows(ours.shape or (), theirs.shape or (), (), True)))
        return self._prober.among(ours, theirs, options) if ours.has_values and theirs.has_values else UNLIKE

    def _likeness(self, ours: Record, theirs: Record, placement: Placement | None) -> Likeness:
        """Return how two results line up. Nothing later could show that another order is harmless."""
        own, other = ours.shape or (), theirs.shape or ()
        if size_of(ours) != size_of(theirs):
            may_be_a_part = placement or self._is_sharded or not self._is_one_framework
            if (
                may_be_a_part
                and ours.sketch
                and theirs.sketch
                and not (ours.has_values and theirs.has_values)
            ):
                return Likeness(2 * RELATED, UNKNOWN_ORDER)
            if offsets := placement.offsets if placement else shard_offsets(self._ours, self._theirs):
                return self._prober.part(ours, theirs, offsets, self._is_one_framework)
            return UNLIKE if self._is_one_framework else self._last_position(ours, theirs)
        given = self._inputs[0].get(ours.step), self._inputs[1].get(theirs.step)
        are_given_alike = given[0] and given[1] and given[0].shape == given[1].shape
        if self._is_one_framework and own != other and are_given_alike:
            return UNLIKE
        likeness = self._prober.whole(ours, theirs)
        order = likeness.arrangement
        if order.reorders and (squeezed(own) == squeezed(other) or order.is_within_an_axis):
            return Likeness(2 * RELATED)
        return likeness

    def _link(self, own: Result, wanted: Result, placement: Placement | None = None) -> Link:
        ours, theirs = self._ours.record(own.record), self._theirs.record(wanted.record)
        if ours.shape == theirs.shape:
            return Link(ours, theirs)
        likeness = self._likeness(ours, theirs, placement)
        return Link(ours, theirs, None if likeness is UNLIKE else likeness.arrangement)

    def _paired(self, wanted: Result, steps: Sequence[int]) -> Link | None:
        """Return the pairer's link for a result, or for the tensor that it is a view or a copy of."""
        links = self._links.get(self._theirs.original(self._theirs.record(wanted.record)).seq, [])
        links = [each for each in links if each.ours.step in steps and each.theirs.seq <= wanted.record]
        return max(links, key=lambda each: each.theirs.seq, default=None)

    def _by_place(
        self, wanted: list[Result], offers: list[Result], placement: Placement | None
    ) -> Iterator[Match]:
        """Yield for each result the one with its name, or else the one in its place that no name claims."""
        names = {each.name for each in wanted if _is_key(each.name)}
        by_name = {each.name: each for each in offers if each.name in names}
        by_place = {each.place: each for each in offers if each.name not in names}
        for result in wanted:
            own = by_name.get(result.name) or by_place.get(result.place)
            yield Match(result, own and self._link(own, result, placement))

    def _twin(self, result: Result, offers: Iterable[Result], placement: Placement | None) -> Result | None:
        record = self._theirs.record(result.record)
        records = {each: self._ours.record(each.record) for each in offers}
        found = {each: self._likeness(own, record, placement).distance for each, own in records.items()}
        return min((each for each in found if found[each] < RELATED), key=found.__getitem__, default=None)

    def _by_value(
        self,
        wanted: list[Result],
        offers: list[Result],
        steps: Sequence[int],
        placement: Placement | None,
        is_inside: bool = False,
    ) -> Iterator[Match]:
        """Yield for each result the one with its name or its values, or else one that is left over.

        With `is_inside`, our step does the work of several, as a compiled loop does, and may not return them.
        """
        ours, theirs, left = self._ours, self._theirs, []
        by_name = collections.defaultdict(list)  # a line may take many values
        for offer in (each for each in reversed(offers) if _is_key(each.name)):
            by_name[offer.name].append(offer)
        by_original = {ours.original(ours.record(each.record)).seq: each for each in offers}
        spare = dict.fromkeys(offers)
        # An output that an earlier step made is only handed on.
        for result in (
            one for one in wanted if one.kind != OUTPUT or theirs.record(one.record).step == one.step
        ):
            link = self._paired(result, steps)
            paired = by_original.get(ours.original(link.ours).seq) if link else None
            own = by_name[result.name].pop() if by_name[result.name] else paired
            if own := own or self._twin(result, spare, placement):
                spare.pop(own, None)
                yield Match(result, self._link(own, result, placement))
            else:
                left.append((result, link))
        has_a_match = len(left) < len(wanted) and wanted[0].kind == OUTPUT
        for result, link in left:
            readers = theirs.children(theirs.record(result.record)) if result.kind == OUTPUT else ()
            is_a_stage = any(each.step > result.step for each in readers)
            if link and (has_a_match or is_a_stage or is_inside or not spare):
                yield Match(result, link)
            elif not (has_a_match and readers):  # else it only lies on the way to the other outputs
                options = [self._link(each, result, placement) for each in reversed(spare)]
                if self._is_one_framework and not ours.run.complete:  # its own call may have been left out
                    options = [each for each in options if each.ours.op == each.theirs.op]
                fitting = [each for each in options if each.arrangement or len(options) == len(left)]
                best = max(fitting, key=lambda each: bool(each.arrangement), default=None)
                spare = {each: None for each in spare if not best or each.record != best.ours.seq}
                yield Match(result, best)

    def _outputs(self, step: int, steps: list[int], is_inside: bool) -> Iterator[Match]:
        wanted = _of_kind(self._theirs.results, OUTPUT, [step])
        placements = [each for each in self._pairing.placements if each.their_step == step]
        matches: list[Match] = []
        has_a_model = self._is_one_framework and any(each.scope for each in self._ours.subjects)
        if wanted and has_a_model and not (self._ours.is_filtered or self._ours.run.graph.step_outputs):
            self.doubts.append("the actual run's model returned no tensor that was recorded")
        for placement in placements or (None,):
            own_steps = [placement.our_step] if placement else steps
            own = self._ours.results
            offers = _of_kind(own, OUTPUT, own_steps)
            if not (offers or self._has_stopped_short):
                offers = _of_kind(own, VALUE, own_steps)
            has_places = all(each.place is not None for each in offers)
            if self._is_one_framework and has_places and (placement or not (is_inside or steps[1:])):
                matches += self._by_place(wanted, offers, placement)
            else:
                matches += self._by_value(wanted, offers, own_steps, placement, is_inside and not placement)
        is_cut = any(link and link.arrangement and link.arrangement.their_cut for _, link in matches)
        if placements and is_cut and not (self._is_partial or covers_the_input(placements)):
            self.doubts.append(
                "the actual run was given only a part of the reference's input, as a truncation would do; "
                "if that is meant, add --partial"
            )
        found = {each.result for each in matches if each.link}
        return (each for each in matches if each.link or each.result not in found)

    def _values(self, their_steps: Mapping[int, int]) -> Iterator[Match]:
        """Yield what the program takes out after the model, by its line or else by its order."""
        wanted, offers = (_of_kind(side.results, VALUE) for side in (self._theirs, self._ours))
        by_line: dict[object, collections.deque[Result]] = collections.defaultdict(collections.deque)
        for each in offers:
            by_line[each.name, their_steps.get(each.step)].append(each)
        lone = []
        for result in wanted:
            if queue := by_line[result.name, result.step]:
                yield Match(result, self._link(queue.popleft(), result))
            else:
                lone.append(result)
        spare = sorted((each for queue in by_line.values() for each in queue), key=lambda each: each.record)
        for place, result in enumerate(lone):
            link = self._link(spare[place], result) if len(spare) == len(lone) else None
            files = {(each.name or "").rpartition(":")[0] for each in (result, *spare[place : place + 1])}
            if link and link.arrangement and (len(files) == 1 or size_of(link.ours) > 1):
                yield Match(result, link)
            elif paired := self._paired(result, list(self._ours.steps)):
                yield Match(result, paired)
            else:
                self.remarks.append(f"only the reference takes a value out at {result.name or 'its end'}")

    def _values_by_shape(self) -> Iterator[Match]:
        """Yield the tensors that both programs compute from their models' outputs and take out."""

        def computed(side: Side) -> dict[Result, Record]:
            records = {each: side.record(each.record) for each in _of_kind(side.results, VALUE)}
            start = min((each.record for each in _of_kind(side.results, OUTPUT)), default=0)
            later = {key: each for key, each in records.items() if each.seq > start and size_of(each) > 1}
            return {key: each for key, each in later.items() if not side.original(each).scope}

        spare = computed(self._ours)
        for result, record in computed(self._theirs).items():
            fitting = [
                key for key, each in spare.items() if (each.shape, each.op) == (record.shape, record.op)
            ]
            if own := self._twin(result, fitting, None) or next(iter(fitting), None):
                yield Match(result, Link(spare.pop(own), record))
            else:
                self.remarks.append(f"only the reference takes a value out at {result.name}")

    @functools.cached_property
    def _our_names(self) -> set[str | None]:
        inputs = {each.name for each in self._ours.subjects if each.op == "input"}
        return inputs | {each.name for operator in self._ours.run.graph for each in operator.inputs}

    def _by_name(self, kind: str, step: int, steps: list[int]) -> Iterator[Match]:
        """Yield gradients or state. One without a name that both runs know counts if the pairer found it."""
        wanted = _of_kind(self._theirs.results, kind, [step])
        offers = {each.name: each for each in _of_kind(self._ours.results, kind, steps)}
        is_named = self._is_one_framework and not self._is_sharded and any(offers) >= (kind == GRADIENT)
        count = 0
        for result in {each.name or each.record: each for each in wanted}.values():
            if is_named and result.name and result.name in self._our_names:
                own = offers.get(result.name)
                yield Match(result, own and self._link(own, result))
            elif (link := self._paired(result, steps)) and link.arrangement:
                yield Match(result, link)
            else:
                continue
            count += 1
        if wanted and kind == GRADIENT and not (count or self._ours.is_filtered):
            gradients = counted(len(wanted), "gradient")
            self.doubts.append(f"the actual run has nothing like the {gradients} of step {step}")

    def _of_graphs(self) -> Iterator[Match]:
        ours, theirs = self._ours, self._theirs
        if not _of_kind(theirs.results, OUTPUT):
            yield from self._by_value(theirs.results, ours.results, list(ours.steps), None)
            return
        steps = corresponding_steps(ours, theirs, self._pairing)
        placed = {each.their_step for each in self._pairing.placements}
        uses = collections.Counter(each for own in steps.values() for each in own)
        first = min((step for step in steps if steps[step] or step in placed), default=-1)
        for step, own in steps.items():
            # A step before all that the actual run has may be a warm-up.
            if own or step in placed or (self._is_one_framework and step > first):
                yield from self._outputs(step, own, len(own) == 1 and uses[own[0]] > 1)
            elif _of_kind(theirs.results, OUTPUT, [step]) and not ours.is_filtered:
                self.doubts.append(
                    f"the actual run has nothing like step {step} of the reference; "
                    "record only the steps that they share, with --step"
                )
            for kind in () if placed or not own else (GRADIENT, STATE):
                yield from self._by_name(kind, step, own)
        answered = {*uses, *(each.our_step for each in self._pairing.placements)}
        if extra := sorted({each.step for each in _of_kind(ours.results, OUTPUT)} - answered):
            # A warm-up comes first, and a longer run goes on, but a step in between was run by mistake.
            between = [each for each in extra if min(answered, default=0) < each < max(answered, default=0)]
            count, example = counted(len(extra), "step"), (between or extra)[0]
            text = f"the reference has nothing like {count} of the actual run, such as step {example}"
            used, shared = (set(side.run.info.get("runtimes") or ()) for side in (ours, theirs))
            if shared and used > shared:  # the compared steps may only be the reference's code again
                other = min(used - shared)
                self.doubts.append(f"{text}; to compare what {other} ran, record with --trace {other}")
            else:
                (self.doubts if between and self._is_one_framework else self.remarks).append(text)
        if self._is_one_framework and not (placed or self._is_sharded):
            yield from self._values({own: step for step, some in steps.items() for own in some})
        elif not self._is_sharded and (not placed or covers_the_input(self._pairing.placements)):
            yield from self._values_by_shape()
