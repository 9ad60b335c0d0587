"""Pairing an engine's tensors with parts of the reference's: by value, and then by what each call is like."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.graph import WRITE
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.verdict.engines.finals import finals_of
from dbgext.verdict.engines.habits import Evidence, Habits, line_of
from dbgext.verdict.engines.ledger import Ledger
from dbgext.verdict.engines.parts import Part, Parts, Span
from dbgext.verdict.engines.units import Units, weight_key
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS, interleavings
from dbgext.verdict.pairing.links import LEFT_OUT, Link
from dbgext.verdict.pairing.mapping import resolve
from dbgext.verdict.pairing.probing import TWIN, Likeness, Prober
from dbgext.verdict.pairing.twins import find_twins
from dbgext.verdict.side import Side, dtype_of, size_of

_MOST_TRIED = 64  # tensors that a call may have made, once one of them fits


class _Call(NamedTuple):
    operator: Operator
    inputs: list[Record]  # its floats, but for those that are the reference's weights
    weights: frozenset[Hashable]
    outputs: list[Record]


class Lineup:
    """`links` has the pairs in the engine's order, and `spans` the tokens of each, by the engine's seq."""

    def __init__(self, ours: Side, theirs: Side, options: Options) -> None:
        self._ours, self._theirs = ours, theirs
        self._prober, self._units = Prober(ours.run, theirs.run), Units(theirs)
        forced, *ignored = resolve(options.rules, ours.subjects, theirs.subjects)
        own, other = (
            {side.subjects[at].seq: LEFT_OUT for at in some} for side, some in zip((ours, theirs), ignored)
        )
        self.left_out, self.finals = (own, other), finals_of(theirs)
        self.parts = Parts(ours, theirs, [each for each in self._units.activations if each.seq not in other])
        self.overwritten: list[Record] = []  # results that untraced code changed after the last call
        self._ledger, self._habits = (
            Ledger(theirs, self.parts, other),
            Habits(theirs, self._units, self.finals),
        )
        self._links: dict[int, Link] = {}
        self._found: dict[int, Part] = {}  # also for an output that lacks its bias, which gets no link
        calls = list(self._calls())
        self._makers = {each.seq: call for call in calls for each in call.outputs}
        for row, column in forced:
            self._map(ours.subjects[row], theirs.subjects[column])
        self._by_value(calls, options)
        self._in_other_layouts(calls)
        self._by_likeness(calls)
        self.links = [self._links[seq] for seq in sorted(self._links)]
        self.spans = {seq: self._found[seq].span for seq in self._links}

    def _calls(self) -> Iterator[_Call]:
        known = {weight_key(one) for each in self._theirs.subjects for one in self._units.weights_of(each)}
        floats = (each for each in self._ours.run if dtype_of(each).eps and size_of(each) > 0)
        read = (each for each in floats if not (each.error or each.uninitialized))
        records = {each.seq: each for each in read if each.seq not in self.left_out[0]}
        for operator in self._ours.run.graph:
            given = (each.record for each in operator.inputs if weight_key(each) not in known)
            inputs = [records[seq] for seq in given if seq is not None and seq in records]
            weights = frozenset(known.intersection(map(weight_key, operator.inputs)))
            yield _Call(
                operator, inputs, weights, [records[seq] for seq in operator.outputs if seq in records]
            )

    def _map(self, ours: Record, theirs: Record) -> None:
        part = self._nearest(ours, self.parts.of(theirs, size_of(ours)))
        self._add(ours, part or Part(theirs, AS_IT_IS, self.parts.tokens_in(theirs)))
        self._links[ours.seq] = Link(ours, theirs, part and part.arrangement, is_mapped=True)

    def _lacks_the_bias(self, ours: Record, part: Part) -> bool:
        """Return whether a call gave all of an operator's result but for a bias, which may be added later."""
        biases = (each for each in self._units.weights_of(part.record) if each.role == "bias")
        lacking = (each for each in biases if weight_key(each) not in self._makers[ours.seq].weights)
        return ours.seq in self._makers and any(self.parts.differs_by(ours, part, each) for each in lacking)

    def _add(self, ours: Record, part: Part, is_firm: bool = True) -> None:
        self._found[ours.seq] = part
        if not self._lacks_the_bias(ours, part):
            self._links[ours.seq] = Link(ours, part.record, part.arrangement, is_firm)
            if ours.role == "output":
                self._ledger.take(part)

    def _is_sure(self, ours: Record) -> bool:
        return ours.seq not in self._links or self._links[ours.seq].is_firm

    def _twins_within(self, ours: Record, span: Span) -> list[Part]:
        return [each for each in self.parts.twins(ours) if each.span.overlaps(span)]

    def _read_by(self, call: _Call, span: Span) -> dict[int, set[int]]:
        """Return the seqs of the twins of each input that has some, by its slot."""
        found = {one.slot: {each.record.seq for each in self._twins_within(one, span)} for one in call.inputs}
        return {slot: seqs for slot, seqs in found.items() if seqs}

    def _arranged(self, ours: Record, part: Part, likeness: Likeness, is_strict: bool = False) -> Part:
        """In a result or a wrong call's input, another order is a fault unless the shape announces it."""
        order, shapes = likeness.arrangement, [squeezed(each.shape or ()) for each in (ours, part.record)]
        is_announced = len(shapes[0]) > 1 and shapes[0] != shapes[1] and not order.is_within_an_axis
        is_strict |= part.record.seq in self.finals
        return part if order.reorders and is_strict and not is_announced else part._replace(arrangement=order)

    def _nearest(self, ours: Record, parts: Sequence[Part], is_strict: bool = False) -> Part | None:
        """Return the best of some parts of one tensor, in the order that fits best."""
        if not parts:
            return None
        part, theirs, options = parts[0], parts[0].record, tuple(each.arrangement for each in parts)
        if size_of(ours) == size_of(theirs):
            return self._arranged(ours, part, self._prober.whole(ours, theirs), is_strict)
        nearest = self._prober.among(ours, theirs, options).arrangement if parts[1:] else None
        part = next((each for each in parts if each.arrangement == nearest), part)
        likeness = self._prober.among(ours, theirs, interleavings([part.arrangement], ours.shape or ()))
        return self._arranged(ours, part, likeness, is_strict) if likeness.distance <= TWIN else part

    def _add_twin(self, call: _Call, ours: Record, part: Part) -> None:
        self._add(ours, part)
        self._habits.learn(ours, part.record, self._read_by(call, part.span))

    def _rank(self, call: _Call, latest: Span, part: Part) -> tuple[bool, ...]:
        """Tokens repeat, and a weight of ones changes nothing, so a tensor may have several twins."""
        weights = map(weight_key, self._units.weights_of(part.record))
        is_ahead, is_final = self._ledger.is_ahead(part.record, part.span), part.record.seq in self.finals
        return is_ahead, part.span.overlaps(latest), is_final, not call.weights.isdisjoint(weights)

    def _by_value(self, calls: Sequence[_Call], options: Options) -> None:
        span, is_free = Span(0, 0), self._ledger.is_free
        for done, call in enumerate(calls):
            options.progress("pairing", done, len(calls))
            for ours in (each for each in call.outputs if each.seq not in self._found):
                twins = self.parts.twins(ours)
                part = max(
                    filter(is_free, twins), key=functools.partial(self._rank, call, span), default=None
                )
                # A call with weights should not make again what an earlier one has made.
                if part and not (
                    call.weights and any(one.span == part.span and not is_free(one) for one in twins)
                ):
                    self._add_twin(call, ours, part)
                    self._ledger.get_to(part)
                    span = part.span
        self._ledger.rewind()

    def _in_other_layouts(self, calls: Sequence[_Call]) -> None:
        made = (each for call in calls for each in call.outputs if each.seq not in self._found)
        lone = [each for each in made if not self.parts.twins(each)]
        wholes = (part for each in self._units.activations for part in self.parts.of(each, size_of(each)))
        free = {each.record.seq: each for each in wholes if self._ledger.is_free(each)}
        offers = [each.record for each in free.values()]
        for ours, theirs, likeness in find_twins(self._prober, lone, offers, False):
            self._add_twin(self._makers[ours.seq], ours, self._arranged(ours, free[theirs.seq], likeness))

    def _by_likeness(self, calls: Sequence[_Call]) -> None:
        for call in calls:
            for ours in (each for each in call.outputs if each.seq in self._found):
                self._pair_inputs(call, ours, is_twin=True)
        span, may_begin = None, False
        first_line = next((line_of(each.outputs[0]) for each in calls if each.outputs), None)
        for call, before in zip(calls, [None, *calls]):
            may_begin |= first_line in map(line_of, call.outputs)
            for ours in call.outputs:
                if ours.seq not in self._found and ours.op == WRITE and before:
                    self._overwrite(ours, before.outputs)
                elif ours.seq not in self._found:
                    self._pair_lone(call, ours, [span, self.parts.following(span) if may_begin else None])
                if part := self._found.get(ours.seq):
                    span, may_begin = part.span, False
                    if self._is_sure(ours):
                        self._ledger.get_to(part, is_past_it=ours.seq not in self._links)

    def _guess(self, call: _Call, ours: Record, span: Span) -> Part | None:
        read, is_new = {*itertools.chain(*self._read_by(call, span).values())}, not self.parts.twins(ours)
        best: tuple[Evidence, list[Part]] = Evidence(), []
        for count, parts in enumerate(self._ledger.open_parts(size_of(ours), span)):
            if count > _MOST_TRIED and any(best[0]):
                break
            evidence = self._habits.evidence(ours, parts[0].record, call.weights, read, is_new)
            evidence = evidence._replace(has_its_width=any(evidence) and parts[0].columns == (0, 1))
            best = (evidence, parts) if evidence > best[0] else best
        if part := self._nearest(ours, best[1]):
            self._add(ours, part, best[0].is_sure)
            if ours.seq not in self._links:  # it is that operator's twin, but for the bias
                self._habits.learn(ours, part.record, self._read_by(call, part.span))
        return part

    def _pair_lone(self, call: _Call, ours: Record, spans: Iterable[Span | None]) -> None:
        """Pair an output that has no twin, and its call's inputs. `spans` has the tokens it may be about."""
        known = list(filter(None, spans))
        # An engine may take all tokens through one layer before the next, and then only inputs tell.
        told = [part.span for each in call.inputs for part in self.parts.twins(each)]
        tried = known if any(one.overlaps(other) for one in known for other in told) else [*told, *known]
        if any(self._guess(call, ours, span) for span in tried):
            self._pair_inputs(call, ours, is_twin=False)
        elif known:
            for given in (each for each in call.inputs if not self._maker_of(call, each)):
                for part in self._twins_within(given, known[0])[:1]:
                    self._add(given, part)

    def _overwrite(self, ours: Record, earlier: Sequence[Record]) -> None:
        """Pair what untraced code made of the last call's result, if the reference goes on from there too."""
        for last in (each for each in earlier if each.seq in self._found and each.shape == ours.shape):
            part = self._found[last.seq]
            self.overwritten += [last] * (part.record.seq in self.finals and last.seq in self._links)
            for final in map(self._theirs.record, self.finals):
                operands = (each.operand for each in self._units.ending_in(final) if not each.weights)
                if any(each is part.record for each in (final, *operands)):
                    parts = self.parts.within(final, size_of(ours), part.span)
                    if found := self._nearest(ours, list(filter(self._ledger.is_free, parts))):
                        self._add(ours, found)

    def _maker_of(self, call: _Call, given: Record) -> Record | None:
        """Return the traced output that an input is, unchanged and in any shape."""
        maker = self._ours.source_of(call.operator.inputs[given.slot])
        return maker if maker and maker.seq in self._makers and maker.checksum == given.checksum else None

    def _operand(self, call: _Call, output: Record) -> tuple[Record, Part] | None:
        """Return the input that should be what the reference's operator reads, if none is its twin."""
        end, slot = self._found[output.seq], self._habits.slot_read_for(output)
        unit, read = self._habits.unit_for(output, end.record), self._read_by(call, end.span)
        operand = unit.operand if unit and (slot is not None or unit.weights) else None
        if operand is None or any(operand.seq in seqs for seqs in read.values()):
            return None
        fitting = [each for each in call.inputs if self.parts.within(operand, size_of(each), end.span)]
        fitting = [each for each in fitting if slot in (None, each.slot)]
        if len(fitting) != 1 or (slot is None and fitting[0].slot in read):
            return None
        part = self._nearest(fitting[0], self.parts.within(operand, size_of(fitting[0]), end.span), True)
        return part and (fitting[0], part)

    def _pair_inputs(self, call: _Call, output: Record, is_twin: bool) -> None:
        end, operand = self._found[output.seq], self._operand(call, output)
        for ours in (each for each in call.inputs if each.seq not in self._found):
            twins = [each for each in self._twins_within(ours, end.span) if each.record.seq < end.record.seq]
            maker = self._maker_of(call, ours)
            if operand and operand[0] is ours:
                is_firm = not is_twin and self._is_sure(output)
                if maker and not (maker.seq in self._found or self.parts.twins(maker)):
                    self._add(maker, operand[1], is_firm)  # so the call that made it is known too
                    self._pair_inputs(self._makers[maker.seq], maker, is_twin)
                else:
                    self._add(ours, operand[1], is_firm)
            elif twins:
                read = {each.operand.seq for each in self._units.ending_in(end.record) if each.operand}
                part = max(twins, key=lambda each: (each.record.seq in read, each.record.seq))
                self._habits.learn(ours, part.record, {})
                if not maker or self._found.get(maker.seq) != part:  # else it has its edge
                    self._add(ours, part)
            elif not is_twin and self._habits.knows(ours):
                self._guess(call, ours, end.span)
