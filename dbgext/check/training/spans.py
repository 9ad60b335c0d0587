"""Span: the operators of one process that lead up to an update, and those of the update itself."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dbgext.numerics.metrics import coarser
from dbgext.runs.aten_kinds import base_name
from dbgext.runs.graph import GRADIENT, OUTPUT, RESULT_COPY, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input, Operator
from dbgext.runs.precision import rounded_to
from dbgext.runs.record import Record
from dbgext.runs.results import results_of
from dbgext.runs.run import Run
from dbgext.runs.updates import Update
from dbgext.tensor.dtypes import DTYPES, DType

UNSCALES = ("amp_foreach_non_finite_check_and_unscale", "check_finite_and_unscale")
_WRITES_NO_VALUE = (Kind.VIEW, Kind.COPY, Kind.CAST, Kind.CONSTANT, Kind.ALLOCATION)


class Call(NamedTuple):
    operator: Operator
    record: Record  # its first output

    @property
    def name(self) -> str:
        """Without what makes a variant of it."""
        return base_name(self.operator.op)

    @property
    def is_backward(self) -> bool:
        return self.record.phase == "backward"

    @property
    def computes(self) -> bool:
        return self.operator.kind not in _WRITES_NO_VALUE


class Pass(NamedTuple):
    """One backward pass, with the forward operators since the pass before."""

    forward: list[Call]
    backward: list[Call]

    def forward_of(self, record: Record) -> Record | None:
        """Return the last forward operator with the name and line of the one that a record differentiates."""
        place = record.forward, record.forward_source
        records = (each.record for each in reversed(self.forward))
        return next((each for each in records if (each.name, each.source) == place), None)


def elements(tensor: Record | Input) -> int:
    return math.prod(tensor.shape or ())


def statistics_key(record: Record) -> tuple[object, ...]:
    """Return what is equal for equal tensors. The last digits of a mean depend on who summed it."""
    return record.shape, record.min, record.max, record.mean and f"{record.mean:.9g}"


def narrowest(records: Iterable[Record]) -> DType:
    """Return the coarsest floating type that some records have, or that their operators round to."""
    types = (rounded_to(each) or DTYPES.get(each.dtype or "") for each in records if elements(each) > 1)
    return functools.reduce(coarser, (each for each in types if each and each.eps), DTYPES["float64"])


class _Index:
    """What all spans of a run look up."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.records = {each.seq: each for each in run}
        self.unfinished = [each for each in run.graph if not each.outputs and each.kind is Kind.RANDOM]
        self.inputs = {each.step: each for each in reversed(run.records) if each.op == "input"}

    @functools.cached_property
    def results(self) -> dict[int, list[Result]]:
        """By their step."""
        found = collections.defaultdict(list)
        for result in results_of(self.run):
            found[result.step].append(result)
        return found


class Span:
    """`update` is None for what follows the last one."""

    def __init__(self, index: _Index, calls: list[Call], update: Update | None) -> None:
        self.run, self.records, self.update, self._index = index.run, index.records, update, index
        self.unfinished = index.unfinished  # the whole run's random operators that have no output
        start = update.start if update else math.inf
        self.calls = [each for each in calls if each.record.seq < start]
        self.of_optimiser = [each for each in calls[len(self.calls) :] if each.operator.op != RESULT_COPY]

    @functools.cached_property
    def passes(self) -> list[Pass]:
        """Those that count for the update, and so none from before a step that was skipped."""
        found, forward, skipped = [], list[Call](), max(self.skipped_steps, default=-1)
        counting = (each for each in self.calls if each.operator.step > skipped)
        for is_backward, calls in itertools.groupby(counting, lambda each: each.is_backward):
            if is_backward:
                found.append(Pass(forward, list(calls)))
            else:
                forward = list(calls)
        return found

    @functools.cached_property
    def after_backward(self) -> list[Call]:
        return list(itertools.takewhile(lambda each: not each.is_backward, reversed(self.calls)))[::-1]

    @functools.cached_property
    def dtype(self) -> DType:
        return narrowest(each.record for one in self.passes for each in (*one.forward, *one.backward))

    def record(self, seq: int | None) -> Record | None:
        return None if seq is None else self.records[seq]

    def number(self, given: Input) -> float | None:
        """Return the value of an input that has one element."""
        record = self.record(given.producer)
        holder = record if record and not given.is_part else given
        return holder.min if elements(given) == 1 else None

    @functools.cached_property
    def _unscalings(self) -> list[Call]:
        return [each for each in self.calls if each.name in UNSCALES]

    @functools.cached_property
    def loss_scale(self) -> float:
        """The factor that a loss scaler takes out of the gradients again."""
        for parameter in self.update.parameters.values() if self.update else ():
            if parameter.loss_scale != 1:
                return parameter.loss_scale
        for operator, _ in self._unscalings[-1:]:
            for given in operator.inputs:
                if given.parameter in ("inv_scale", "scale") and (value := self.number(given)):
                    return 1 / value if given.parameter == "inv_scale" else value
        return 1.0

    @functools.cached_property
    def skipped_steps(self) -> set[int]:
        """Those after which a loss scaler left the update out, because the gradients overflowed."""
        flags = ((each.operator.step, self.records[each.operator.outputs[-1]]) for each in self._unscalings)
        return {step for step, flag in flags if elements(flag) == 1 and flag.max}

    @functools.cached_property
    def raw_gradients(self) -> dict[str, Record]:
        """Each parameter's gradient as autograd left it."""
        return {each.name: self.records[each.record] for each in self.results(GRADIENT) if each.name}

    def results(self, kind: str) -> list[Result]:
        """Return those that its operators made before the update."""
        seqs = {seq for each in self.calls for seq in each.operator.outputs}
        steps = dict.fromkeys(each.operator.step for each in self.calls)
        found = (each for step in steps for each in self._index.results.get(step, ()))
        return [each for each in found if each.kind == kind and each.record in seqs]

    @functools.cached_property
    def trained_on(self) -> set[int]:
        """The seq of each record that a loss is computed from, other than through a weight or a buffer."""
        pending = [each.seq for each in map(self.loss_of, self.passes) if each]
        pending += [
            seq
            for one in self.passes
            for call in one.backward
            for given in call.operator.inputs
            for seq in (() if given.name else given.producers)
        ]
        found: set[int] = set()
        while pending:
            if (seq := pending.pop()) not in found and self.records[seq].step >= self.calls[0].record.step:
                found.add(seq)
                maker = self.run.graph.maker(seq)
                inputs = (each for each in (maker.inputs if maker else ()) if not each.name)
                pending += [seq for given in inputs for seq in given.producers]
        return found

    @functools.cached_property
    def evaluating_steps(self) -> list[int]:
        """The steps whose model calls lead to no gradient."""
        skipped = max(self.skipped_steps, default=-1)
        used = {
            each.record.step
            for each in self.calls
            if each.record.scope and each.record.seq in self.trained_on
        }
        return sorted({each.step for each in self.results(OUTPUT) if each.step > skipped} - used)

    def loss_of(self, one: Pass) -> Record | None:
        """Return the number that a backward pass starts from."""
        for operator, _ in one.forward[-1:]:
            if operator.op == "ones_like":  # PyTorch makes the first gradient so
                return self.record(operator.inputs[0].producer)
        last = next((each.record for each in reversed(one.forward) if each.computes), None)
        return last if last and elements(last) == 1 else None

    @property
    def loss(self) -> float | None:
        """The sum of the micro-batches' losses, without a loss scale."""
        values = [record and record.min for record in map(self.loss_of, self.passes)]
        known = [each for each in values if isinstance(each, float)]
        return sum(known) / self.loss_scale if known and len(known) == len(values) else None

    def first_inputs(self, steps: Iterable[int]) -> Iterator[Record]:
        """Yield the first tensor that the model was given in each of these steps."""
        return filter(None, map(self._index.inputs.get, steps))


def spans_of(run: Run) -> Sequence[Span]:
    """Return one span for each update, and a last one for whatever follows."""
    index = _Index(run)
    made = (
        Call(each, index.records[each.outputs[0]]) for each in run.graph if each.outputs and not each.displays
    )
    calls = sorted((each for each in made if each.record.phase != "setup"), key=lambda each: each.record.seq)
    seqs, spans, first = [each.record.seq for each in calls], [], 0
    for update in run.updates:
        last = max([update.start - 1, *(each.after or 0 for each in update.parameters.values())])
        end = max(first, bisect.bisect(seqs, last))
        spans.append(Span(index, calls[first:end], update))
        first = end
    return [*spans, Span(index, calls[first:], None)]
