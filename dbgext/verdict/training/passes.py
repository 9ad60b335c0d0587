"""Finding the operator at which the forward or the backward pass of an update goes wrong."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dbgext.check.training.spans import Call, Pass, Span, elements
from dbgext.runs.graph import GRADIENT, OUTPUT, VALUE, Graph, Result
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.verdict.kinks import KINKS, error_from_kinks
from dbgext.verdict.measuring import MARGIN
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.pair import pair_runs
from dbgext.verdict.result import Comparison, Pair, Reason
from dbgext.verdict.results.rule import Outcome
from dbgext.verdict.runs import compare_records
from dbgext.verdict.side import Side, dtype_of
from dbgext.verdict.training.cause import Cause, number_text
from dbgext.verdict.training.history import Gap
from dbgext.verdict.training_summary import BACKWARD, FORWARD

Spans = Mapping["int | None", Span]
_Made = list[tuple[Run, Record]]  # by one operator, in each micro-batch and rank
_Tensors = dict[tuple[object, ...], list[tuple[Span, Record, "int | None"]]]

_OF_A_FLIP = 5  # one element may carry so many times its share of a gradient
_FLIPS_PER_ERROR = 30
_PEAK = 16  # times a typical value


def _unweighted(span: Span, loss: Record) -> Record:
    """Return a loss as it was before any factor."""
    while (maker := span.run.graph.maker(loss)) and (
        maker.function in ("mul", "div") or not Call(maker, loss).computes
    ):
        given = span.record(maker.inputs[0].producer) if maker.inputs else None
        if given is None or elements(given) != 1:
            break
        loss = given
    return loss


def part_of(span: Span, calls: Sequence[Call], results: Iterable[Result]) -> Run:
    """Return a run of just these operators, whose steps count from 0. What came before is its setup."""
    numbers = {step: place for place, step in enumerate(sorted({each.operator.step for each in calls}))}
    seqs = {seq for each in calls for seq in each.operator.outputs}
    seqs |= {each.seq for each in span.run if each.op == "input" and each.step in numbers}
    read = {
        seq for each in calls for given in each.operator.inputs for seq in (*given.producers, given.record)
    }
    records = [
        replace(each, step=numbers[each.step]) if each.seq in seqs else replace(each, step=0, phase="setup")
        for each in span.run
        if each.seq in seqs or each.seq in read or (each.phase == "setup" and each.seq < min(seqs))
    ]
    operators = [
        each for each in span.run.graph if each.outputs and span.records[each.outputs[0]].phase == "setup"
    ]
    operators = [replace(each, step=0) for each in operators if each.outputs[-1] < min(seqs)]
    operators += [replace(each.operator, step=numbers[each.operator.step]) for each in calls]
    named = [
        each._replace(step=numbers[each.step])
        for each in results
        if each.record in seqs and each.step in numbers
    ]
    graph = Graph(operators, [each.record for each in named if each.kind == OUTPUT], named)
    info: dict[str, Any] = {
        key: span.run.info[key] for key in ("runtimes", "environment") if key in span.run.info
    }
    return Run(span.run.path, records, span.run.opener, info, graph=graph)


def _compared(ours: Run, theirs: Run) -> Comparison | None:
    try:
        return compare_records(ours, theirs, Options(is_partial=True))
    except DbgextError:
        return None


def _blamed(found: Comparison | None) -> Pair | None:
    first = None if found is None else found.first
    return first if first and first.basis != "absent" else None


def first_wrong(ours: Run, theirs: Run) -> Pair | None:
    """Return what a comparison operator by operator blames."""
    return _blamed(_compared(ours, theirs))


def _wrong_outputs(found: Comparison, ours: Run, theirs: Run) -> Iterator[Outcome]:
    """Yield the outputs that differ for equal samples. A loss does not count, as it may be weighted later."""
    own, other = (
        {each.step: each.checksum for each in reversed(run.records) if each.op == "input"}
        for run in (ours, theirs)
    )
    if own == other and any(own.values()):
        tensors = {each.name for each in ours if elements(each) > 1}
        yield from (
            one for one in found.results if one.kind == OUTPUT and one.tensor in tensors and not one.agree
        )


def _training_part(span: Span, with_backward: bool, outputs: Sequence[Result] = ()) -> Run:
    def kept(one: Pass) -> Iterator[Call]:
        yield from (each for each in one.forward if not span.trained_on.isdisjoint(each.operator.outputs))
        yield from one.backward if with_backward else ()

    losses = [_unweighted(span, each) for each in map(span.loss_of, span.passes) if each]
    results = [*outputs, *span.results(OUTPUT)]
    results += [Result(VALUE, each.seq, each.step, "loss") for each in losses]
    results += span.results(GRADIENT) if with_backward else []
    return part_of(span, [each for one in span.passes for each in kept(one)], results)


def _training_parts(spans: tuple[Span, Span], with_backward: bool) -> list[Run]:
    """A plain function of JAX returns no model's outputs, so it gets the partners of the other run's."""
    parts = [_training_part(each, with_backward) for each in spans]
    outputs = [
        {seq for seq in part.graph.step_outputs if elements(span.records[seq]) > 1}
        for span, part in zip(spans, parts)
    ]
    if any(outputs) and not all(outputs):
        bare = outputs.index(set())
        links = pair_runs(Side(parts[bare]), Side(parts[1 - bare]), Options()).links
        partners = (spans[bare].records[one.ours.seq] for one in links if one.theirs.seq in outputs[1 - bare])
        named = [Result(OUTPUT, each.seq, each.step) for each in partners]
        parts[bare] = _training_part(spans[bare], with_backward, named)
    return parts


def wrong_operator(ours: Spans, theirs: Spans, with_backward: bool) -> Cause | None:
    """Return the first wrong operator on the way to the losses, or to the gradients too."""
    for rank, span in ours.items():
        other = theirs.get(rank) or next(iter(theirs.values()))
        parts = _training_parts((span, other), with_backward) if span.passes and other.passes else []
        found = _compared(*parts) if parts else None
        if found is not None and (pair := _blamed(found)):
            record = span.records.get(pair.actual_record.seq, pair.actual_record)
            stage = BACKWARD if record.phase == "backward" else FORWARD
            outputs = tuple(each._replace(step=record.step) for each in _wrong_outputs(found, *parts))
            return Cause(stage, record, pair.reason, rank, pair, outputs)
    return None


def _gradients(one: Pass) -> Iterator[Call]:
    """Yield the operators that pass a gradient on, and so none that only computes a local derivative."""
    first = one.backward[0].operator
    reached = {*first.outputs, *(first.inputs[0].producers if first.inputs else ())}
    for call in one.backward:
        if call.operator is first or any(
            reached.intersection(each.producers) for each in call.operator.inputs
        ):
            reached.update(call.operator.outputs)
            yield from [call] * bool(call.record.forward)


def _tensors(spans: Spans, calls: Callable[[Pass], Iterable[Call]]) -> _Tensors:
    """Return the outputs of some operators of each pass, over all micro-batches and ranks."""
    found: _Tensors = collections.defaultdict(list)
    for rank, span in spans.items():
        for one in span.passes:
            chosen = [each for each in calls(one) if each.computes]
            totals = collections.Counter(
                (each.record.op, each.record.forward or each.record.scope) for each in chosen
            )
            counts: collections.Counter[object] = collections.Counter()
            for operator, record in chosen:
                key = record.op, record.forward or record.scope
                counts[key] += 1
                for output in map(span.records.__getitem__, operator.outputs):
                    if (output.has_values or output.sketch) and elements(output) > 1:
                        found[(*key, counts[key], totals[key], output.slot)].append((span, output, rank))
    return found


def _alike(ours: _Tensors, theirs: _Tensors) -> Iterator[tuple[Record, int | None, _Made, _Made]]:
    for key in (each for each in ours if each in theirs):
        own, other = ([(span.run, record) for span, record, _ in side[key]] for side in (ours, theirs))
        yield *ours[key][0][1:], own, other


def _have_values(*sides: _Made) -> bool:
    return all(record.has_values for side in sides for _, record in side)


def _sorted_gap(ours: _Made, theirs: _Made) -> Gap | None:
    """Compare tensors with a row for each sample, whatever the order of the samples.

    Without values, their norms and their extremes stand for them.
    """
    sizes = {sum(elements(record) for _, record in side) for side in (ours, theirs)}
    if len(sizes) > 1 or dtype_of(ours[0][1]).kind != "float":
        return None

    def sorted_values(side: _Made) -> Array:
        return np.sort(np.concatenate([run.load(record) for run, record in side], axis=None).astype("f8"))

    def figures(side: _Made) -> Array:
        records, root = [record for _, record in side], math.sqrt(max(sizes))
        ends = min(each.min or 0 for each in records), max(each.max or 0 for each in records)
        return np.array(
            [math.hypot(*(each.norm or 0 for each in records)) / root, *(each / _PEAK for each in ends)]
        )

    return Gap.of(*map(sorted_values if _have_values(ours, theirs) else figures, (ours, theirs)))


def _unmatched_before(span: Span, record: Record, known: set[str | None]) -> Record | None:
    """Return an operator that feeds this one from a node of the backward pass which the reference lacks."""
    maker = span.run.graph.maker(record)
    given = (span.records[seq] for each in (maker.inputs if maker else ()) for seq in each.producers)
    return next((each for each in given if each.phase == "backward" and each.scope not in known), None)


def wrong_gradient(ours: Spans, theirs: Spans, allowed: float) -> Cause | None:
    """Return the first operator of the backward pass whose values, over the whole batch, are off.

    It needs no pairing of micro-batches. A factor that holds from the first operator on is the loss's weight.
    """
    weight = None
    for record, rank, own, other in _alike(_tensors(ours, _gradients), _tensors(theirs, _gradients)):
        if (gap := _sorted_gap(own, other)) is None or not gap.theirs:
            continue
        is_first, weight = weight is None, weight or gap.factor or 1
        is_scaled = abs(gap.factor / weight - 1) > MARGIN * allowed
        if gap.residual > allowed or is_scaled:
            span = ours[rank]
            if is_first or "loss" in (record.forward or ""):
                text = "the loss has another gradient than the reference's"
                return Cause(FORWARD, span.passes[0].forward_of(record) or record, Reason("loss", text), rank)
            known = {each.record.scope for one in theirs.values() for each in one.calls}
            text = f"from here on the gradient is {number_text(gap.factor / weight)} times the reference's"
            reason = Reason("factor", text) if gap.residual <= allowed else None
            return Cause(BACKWARD, _unmatched_before(span, record, known) or record, reason, rank)
    return None


def _active(made: _Made, is_pooling: bool, by_values: bool) -> Array:
    """Return how many samples pass a kink at each place, or without values how many elements do."""
    if not by_values:
        return np.array(sum(elements(record) - (record.zeros or 0) for _, record in made))
    tensors = (run.load(record) for run, record in made)
    return np.asarray(sum((each != 0 if is_pooling else each > 0).sum(0) for each in tensors))


def tipped_kinks(ours: Spans, theirs: Spans, noise: float) -> float:
    """Return the error in the gradients that a few elements explain which rounding took over a ReLU's kink.

    The same holds for the element that a max pooling takes.
    """

    def kinks(one: Pass) -> Iterator[Call]:
        yield from (each for each in one.forward if each.name in KINKS)
        yield from (each for each in one.backward if "max_pool" in each.operator.op and each.record.forward)

    share = 0.0
    for record, _, *sides in _alike(_tensors(ours, kinks), _tensors(theirs, kinks)):
        if len({(each.shape or ())[1:] for side in sides for _, each in side}) == 1:
            own, other = (_active(side, record.phase == "backward", _have_values(*sides)) for side in sides)
            flips, active = int(np.abs(own - other).sum()), int(np.sum(other))
            if flips > MARGIN + _FLIPS_PER_ERROR * noise * active:
                return 0.0
            share += flips / max(active, 1)
    return _OF_A_FLIP * math.sqrt(share)


def expected_of_kinks(ours: Spans, theirs: Spans) -> float:
    """Return the error in the gradients that the forward pass's noise explains, or 0 if it has a fault."""
    spans = [next(iter(each.values())) for each in (ours, theirs)]
    if not all(each.passes for each in spans):
        return 0.0
    found = _compared(*(_training_part(each, False) for each in spans))
    if found is None or found.first:
        return 0.0
    return error_from_kinks((each.actual_record, each.error) for each in found.pairs)
