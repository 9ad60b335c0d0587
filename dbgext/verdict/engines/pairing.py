"""Pairing an engine's tensors with parts of the reference's: by value, and then by what each call is like."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dbgext.runs.graph import OUTPUT, WRITE, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.verdict.engines.parts import Part, Parts, Span
from dbgext.verdict.engines.units import Unit, Units, code_of, first_in_its_order, weight_key
from dbgext.verdict.families import kind_by_name
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS, interleavings
from dbgext.verdict.pairing.links import LEFT_OUT, Link
from dbgext.verdict.pairing.mapping import resolve
from dbgext.verdict.pairing.probing import TWIN, Likeness, Prober
from dbgext.verdict.pairing.twins import find_twins
from dbgext.verdict.side import Side, dtype_of, size_of

_EXACT, _LUCK = 1e-5, 1.5  # twins are equally near below the one, or within a factor of the other


class _Call(NamedTuple):
    operator: Operator
    inputs: list[Record]  # its floats, but for those that are the reference's weights
    weights: frozenset[Hashable]
    outputs: list[Record]


class _Evidence(NamedTuple):
    """Why a tensor with no twin would be some part. Each field outweighs those after it."""

    reads_it: bool = False  # the call's input is the twin of that operator's
    equal_weights: int = 0
    is_its_line: bool = False  # in another layer or token, that line gave a twin of that code's result
    is_akin: bool = False
    has_its_width: bool = False  # it would be more than a piece of a fused product

    @property
    def is_sure(self) -> bool:
        return bool(self.equal_weights or self.is_its_line)


def _line_of(record: Record) -> Hashable:
    return record.source, record.op, record.role, record.slot


def results_by_seq(theirs: Side) -> dict[int, Result]:
    """Return what the model returns, or else all results, by the first tensor that holds each."""
    results = [each for each in theirs.results if each.kind == OUTPUT] or theirs.results
    holders = ((first_in_its_order(theirs, theirs.record(each.record)), each) for each in results)
    return {holder.seq: each for holder, each in holders if holder.step == each.step}


class Lineup:
    """`links` has the pairs in the engine's order, and `spans` the tokens of each, by the engine's seq."""

    def __init__(self, ours: Side, theirs: Side, options: Options) -> None:
        self._ours, self._theirs = ours, theirs
        self._prober, self._units = Prober(ours.run, theirs.run), Units(theirs)
        self.parts = Parts(ours, theirs, self._units.activations)
        self._finals = results_by_seq(theirs).keys()
        self._twins = functools.cache(lambda seq: self.parts.twins(self._records[seq]))
        self._records: dict[int | None, Record] = {each.seq: each for each in ours.run}
        self._links: dict[int, Link] = {}
        self._found: dict[int, Part] = {}
        self._taken: dict[int, collections.Counter[tuple[float, float]]] = {}  # tokens, by seq and columns
        self._behind: dict[int, int] = collections.defaultdict(int)  # the tokens that have got past each seq
        self._codes: dict[Hashable, set[Hashable]] = collections.defaultdict(set)  # by the engine's line
        self._ends: dict[Hashable, set[Hashable]] = collections.defaultdict(set)  # by its function and slot
        self._habits: dict[Hashable, tuple[int, tuple[str, ...]]] = {}  # likewise: an input, and a unit's ops
        self._sized: dict[tuple[int, int], list[Record]] = {}
        self.left_out: tuple[dict[int, str], dict[int, str]] = {}, {}
        self.overwritten: list[Record] = []  # results that untraced code changed after the last call
        self._makers: dict[int, _Call] = {}  # by the seq of each output
        self._map(options)
        calls = list(self._calls())
        self._makers = {each.seq: call for call in calls for each in call.outputs}
        self._by_value(calls, options)
        self._by_likeness(calls)
        self.links = [self._links[seq] for seq in sorted(self._links)]
        self.spans = {seq: each.span for seq, each in self._found.items() if seq in self._links}

    def _map(self, options: Options) -> None:
        sides = self._ours.subjects, self._theirs.subjects
        forced, *ignored = resolve(options.rules, *sides)
        for side, places, left_out in zip(sides, ignored, self.left_out):
            left_out.update((side[at].seq, LEFT_OUT) for at in places)
        for ours, theirs in ((sides[0][row], sides[1][column]) for row, column in forced):
            part = self._nearest(ours, self.parts.of(theirs, size_of(ours)))
            self._add(ours, part or Part(theirs, AS_IT_IS, self.parts.tokens_in(theirs)))
            self._links[ours.seq] = Link(ours, theirs, part and part.arrangement, is_mapped=True)

    def _calls(self) -> Iterator[_Call]:
        theirs = self._theirs
        known = {weight_key(one) for each in theirs.subjects for one in self._units.weights_of(each)}
        for operator in self._ours.run.graph:
            given = (each.record for each in operator.inputs if weight_key(each) not in known)
            inputs, outputs = (
                [each for each in map(self._records.get, seqs) if each and self._is_comparable(each)]
                for seqs in (given, operator.outputs)
            )
            weights = frozenset(known.intersection(map(weight_key, operator.inputs)))
            yield _Call(operator, inputs, weights, outputs)

    def _is_comparable(self, record: Record) -> bool:
        is_read = dtype_of(record).eps and size_of(record) > 0 and not (record.error or record.uninitialized)
        return bool(is_read) and record.seq not in self.left_out[0]

    def _add(self, ours: Record, part: Part, is_firm: bool = True) -> None:
        self._found[ours.seq] = part
        if ours.role == "output" and self._lacks_the_bias(ours, part):
            return  # the engine may add that later
        self._links[ours.seq] = Link(ours, part.record, part.arrangement, is_firm)
        if ours.role == "output":
            self._taken.setdefault(part.record.seq, collections.Counter())[part.columns] |= part.span.tokens

    def _is_sure(self, ours: Record) -> bool:
        return ours.seq not in self._links or self._links[ours.seq].is_firm

    def _is_free(self, part: Part) -> bool:
        (start, stop), taken = part.columns, self._taken.get(part.record.seq) or collections.Counter()
        is_taken = any(
            low < stop and start < high and taken[low, high] & part.span.tokens for low, high in taken
        )
        return not is_taken and part.record.seq not in self.left_out[1]

    def _best_twins(self, ours: Record) -> list[Part]:
        found = self._twins(ours.seq)
        bar = max(_LUCK * min((distance for distance, _ in found), default=0), _EXACT)
        return [
            part for distance, part in found if distance <= bar and part.record.seq not in self.left_out[1]
        ]

    def _read_by(self, ours: Record, span: Span) -> set[int]:
        return {each.record.seq for each in self._best_twins(ours) if each.span.overlaps(span)}

    def _by_value(self, calls: Sequence[_Call], options: Options) -> None:
        span = Span(0, 0)
        for done, call in enumerate(calls):
            options.progress("pairing", done, len(calls))
            for ours in (each for each in call.outputs if each.seq not in self._links):
                twins = filter(self._is_free, self._best_twins(ours))
                part = max(twins, key=functools.partial(self._rank, call, span), default=None)
                if part and not self._repeats(call, ours, part):
                    self._add(ours, part)
                    self._learn(call, ours, part)
                    self._pass(part)
                    span = part.span
        self._behind.clear()
        lone = [self._records[seq] for seq in self._makers if not (seq in self._links or self._twins(seq))]
        wholes = (part for each in self._units.activations for part in self.parts.of(each, size_of(each)))
        free = {each.record.seq: each for each in wholes if self._is_free(each)}
        offers = [each.record for each in free.values()]
        for ours, theirs, likeness in find_twins(self._prober, lone, offers, False):  # in other layouts
            self._add(ours, part := self._arranged(ours, free[theirs.seq], likeness))
            self._learn(self._makers[ours.seq], ours, part)

    def _rank(self, call: _Call, latest: Span, part: Part) -> tuple[bool, ...]:
        """Tokens repeat, and a weight of ones changes nothing, so a tensor may have several twins."""
        is_ahead = bool(part.span.tokens & ~self._behind[part.record.seq])
        has_its_weights = any(
            weight_key(each) in call.weights for each in self._units.weights_of(part.record)
        )
        return is_ahead, part.span.overlaps(latest), part.record.seq in self._finals, has_its_weights

    def _repeats(self, call: _Call, ours: Record, part: Part) -> bool:
        """Return whether a call with weights only made again what an earlier one had."""
        others = (each for each in self._best_twins(ours) if each.span == part.span)
        return bool(call.weights) and not all(map(self._is_free, others))

    def _learn(self, call: _Call, ours: Record, part: Part) -> None:
        """Note what a line and a function stand for."""
        self._codes[_line_of(ours)].add(code_of(part.record))
        self._ends[ours.op, ours.slot].add(part.record.op)
        paired = [each for each in call.inputs if self._read_by(each, part.span)]
        for unit in self._units.ending_in(part.record) if len(paired) == 1 else ():
            if unit.operand and unit.operand.seq in self._read_by(paired[0], part.span):
                self._habits.setdefault((ours.op, ours.slot), (paired[0].slot, unit.ops))
                break

    def _lacks_the_bias(self, ours: Record, part: Part) -> bool:
        """Return whether a call gave all of an operator's result but for a bias that it never got."""
        given = self._makers[ours.seq].weights if ours.seq in self._makers else ()
        biases = (each for each in self._units.weights_of(part.record) if each.role == "bias")
        bias = next((each for each in biases if weight_key(each) not in given), None)
        return bias is not None and self.parts.differs_by(ours, part, bias)

    def _unit_for(self, ours: Record, theirs: Record) -> Unit | None:
        if habit := self._habits.get((ours.op, ours.slot)):
            return next((each for each in self._units.ending_in(theirs) if each.ops == habit[1]), None)
        return self._units.usual(theirs)

    def _arranged(self, ours: Record, part: Part, likeness: Likeness) -> Part:
        """Nothing later could show that a result's order is harmless, unless its shape announces it."""
        order = likeness.arrangement
        is_announced = len(ours.shape or ()) > 1 and ours.shape != part.record.shape
        is_harmless = part.record.seq not in self._finals or (is_announced and not order.is_within_an_axis)
        return part._replace(arrangement=order) if is_harmless or not order.reorders else part

    def _nearest(self, ours: Record, parts: Sequence[Part]) -> Part | None:
        if not parts:
            return None
        theirs, options = parts[0].record, tuple(each.arrangement for each in parts)
        if size_of(ours) == size_of(theirs):
            return self._arranged(ours, parts[0], self._prober.whole(ours, theirs))
        part = (
            parts[options.index(self._prober.among(ours, theirs, options).arrangement)]
            if parts[1:]
            else parts[0]
        )
        likeness = self._prober.among(ours, theirs, interleavings([part.arrangement], ours.shape or ()))
        return self._arranged(ours, part, likeness) if likeness.distance <= TWIN else part

    def _evidence(self, call: _Call, ours: Record, theirs: Record, read: set[int]) -> _Evidence:
        is_its_line = code_of(theirs) in self._codes[_line_of(ours)]
        if ours.role == "input" or not self._theirs.computes(theirs):
            return _Evidence(is_its_line=is_its_line)
        unit, ends = self._unit_for(ours, theirs), self._ends[ours.op, ours.slot]
        is_final, kind = theirs.seq in self._finals, kind_by_name(ours.op)
        is_named_so = kind is self._theirs.kind(theirs) or (kind is Kind.OTHER and is_final)
        is_akin = theirs.op in ends or (is_named_so and (is_final or not ends) and not self._twins(ours.seq))
        shared = call.weights.intersection(map(weight_key, self._units.weights_of(theirs)))
        if shared or (ours.op, ours.slot) in self._habits:
            shared = call.weights & unit.weights if unit else frozenset()
        is_read = bool(unit and unit.operand and unit.operand.seq in read)
        return _Evidence(
            is_read and bool(is_akin or is_its_line or shared), len(shared), is_its_line, is_akin
        )

    def _open_parts(self, size: int, span: Span) -> Iterator[list[Part]]:
        """Yield, for each tensor that the engine has yet to get to, its parts with some tokens."""
        if (span.step, size) not in self._sized:
            records = (each for each in self._units.activations if each.step == span.step)
            self._sized[span.step, size] = [each for each in records if self.parts.of(each, size)]
        for record in self._sized[span.step, size]:
            if span.tokens & ~self._behind[record.seq]:
                parts = (each for each in self.parts.of(record, size) if each.span.tokens & span.tokens)
                if found := list(filter(self._is_free, parts)):
                    yield found

    def _guess(self, call: _Call, ours: Record, span: Span) -> Part | None:
        read = {seq for each in call.inputs for seq in self._read_by(each, span)}
        best: tuple[_Evidence, list[Part]] = _Evidence(), []
        for parts in self._open_parts(size_of(ours), span):
            evidence = self._evidence(call, ours, parts[0].record, read)
            evidence = evidence._replace(has_its_width=any(evidence) and parts[0].columns == (0, 1))
            best = (evidence, parts) if evidence > best[0] else best
        if part := self._nearest(ours, best[1]):
            self._add(ours, part, best[0].is_sure)
        return part

    def _pass(self, part: Part) -> None:
        """Note that the engine has got past all that a part is computed from."""
        pending, tokens = list(self._theirs.parents(part.record)), part.span.tokens
        for record in pending:
            if record.step == part.span.step and tokens & ~self._behind[record.seq]:
                self._behind[record.seq] |= tokens
                pending += self._theirs.parents(record)

    def _by_likeness(self, calls: Sequence[_Call]) -> None:
        for call in calls:
            for ours in (each for each in call.outputs if each.seq in self._found):
                self._pair_inputs(call, ours, is_twin=True)
        span, may_begin = None, False
        first_line = next((_line_of(each.outputs[0]) for each in calls if each.outputs), None)
        for call, before in zip(calls, [None, *calls]):
            may_begin |= first_line in map(_line_of, call.outputs)
            for ours in call.outputs:
                if ours.seq not in self._found and ours.op == WRITE and before:
                    self._overwrite(ours, before.outputs)
                elif ours.seq not in self._found:
                    spans = [span, self.parts.following(span) if may_begin else None]
                    if self._guess_within(call, ours, spans):
                        self._pair_inputs(call, ours, is_twin=False)
                if ours.seq not in self._found and span:
                    self._pair_twins(call, span)
                if part := self._found.get(ours.seq):
                    span, may_begin = part.span, False
                    if self._is_sure(ours):
                        self._pass(part)

    def _guess_within(self, call: _Call, ours: Record, spans: Iterable[Span | None]) -> Part | None:
        """An engine may take all tokens through one layer before the next, and then only inputs tell."""
        known = [each for each in spans if each]
        told = [part.span for each in call.inputs for part in self._best_twins(each)]
        tried = known if any(one.overlaps(other) for one in known for other in told) else [*told, *known]
        return next(filter(None, (self._guess(call, ours, span) for span in tried)), None)

    def _overwrite(self, ours: Record, earlier: Sequence[Record]) -> None:
        """Pair what untraced code made of the last call's result, if the reference goes on from there too."""
        for last in (each for each in earlier if each.seq in self._found and each.shape == ours.shape):
            part = self._found[last.seq]
            self.overwritten += [last] * (part.record.seq in self._finals and last.seq in self._links)
            for final in map(self._theirs.record, sorted(self._finals)):
                operands = (each.operand for each in self._units.ending_in(final) if not each.weights)
                if any(each is part.record for each in (final, *operands)):
                    parts = self._parts_within(final, ours, part.span)
                    if found := self._nearest(ours, list(filter(self._is_free, parts))):
                        self._add(ours, found)

    def _parts_within(self, theirs: Record, ours: Record, span: Span) -> list[Part]:
        return [each for each in self.parts.of(theirs, size_of(ours)) if each.span.overlaps(span)]

    def _operand(self, call: _Call, output: Record) -> tuple[Record, Part] | None:
        """Return the input that should be what the reference's operator reads, if none is its twin."""
        end, habit = self._found[output.seq], self._habits.get((output.op, output.slot))
        unit = self._unit_for(output, end.record)
        operand = unit.operand if unit and (habit or unit.weights) else None
        if operand is None or any(operand.seq in self._read_by(each, end.span) for each in call.inputs):
            return None
        fitting = [each for each in call.inputs if self._parts_within(operand, each, end.span)]
        if habit:
            fitting = [each for each in fitting if each.slot == habit[0]]
        if len(fitting) != 1 or (not habit and self._read_by(fitting[0], end.span)):
            return None
        part = self._nearest(fitting[0], self._parts_within(operand, fitting[0], end.span))
        return part and (fitting[0], part)

    def _pair_twins(self, call: _Call, span: Span) -> None:
        """The inputs of a call with no counterpart still show how far all is right."""
        for ours in (each for each in call.inputs if each.seq not in self._found):
            twins = (each for each in self._best_twins(ours) if each.span.overlaps(span))
            if (part := next(twins, None)) and not self._ours.run.holder(call.operator.inputs[ours.slot]):
                self._add(ours, part)

    def _pair_inputs(self, call: _Call, output: Record, is_twin: bool) -> None:
        end, operand = self._found[output.seq], self._operand(call, output)
        for ours in (each for each in call.inputs if each.seq not in self._found):
            twins = [each for each in self._best_twins(ours) if each.span.overlaps(end.span)]
            twins = [each for each in twins if each.record.seq < end.record.seq]
            maker = self._ours.run.holder(call.operator.inputs[ours.slot])
            if operand and operand[0] is ours:
                is_firm = not is_twin and self._is_sure(output)
                if (
                    maker
                    and maker.seq in self._makers
                    and not (maker.seq in self._found or self._twins(maker.seq))
                ):
                    self._add(maker, operand[1], is_firm)  # so the call that made it is known too
                    self._pair_inputs(self._makers[maker.seq], maker, is_twin)
                else:
                    self._add(ours, operand[1], is_firm)
            elif twins:
                read = {each.operand.seq for each in self._units.ending_in(end.record) if each.operand}
                part = max(twins, key=lambda each: (each.record.seq in read, each.record.seq))
                self._codes[_line_of(ours)].add(code_of(part.record))
                if not maker or self._found.get(maker.seq) != part:  # else it has its edge
                    self._add(ours, part)
            elif not is_twin and self._codes[_line_of(ours)]:
                self._guess(call, ours, end.span)
