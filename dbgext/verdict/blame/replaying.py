"""Replay: the reference's half of a stretch, computed again in float64 on the actual run's inputs.

For our operators f' on our inputs x', and the reference's f on x, the error f'(x') - f(x) has two parts.
f(x') - f(x) is inherited, and f'(x') - f(x') is what our operators added.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics
from dbgext.numerics.tolerance import Allowance, Tolerance, rounding_of
from dbgext.operators.functions import UNREAD_ROLES
from dbgext.operators.kernels import evaluate
from dbgext.runs.operators import Input, Operator
from dbgext.runs.precision import summing_error
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import ArrayTensor
from dbgext.verdict.blame.stretches import Half, Stretch, is_saved
from dbgext.verdict.measuring import MARGIN, is_narrow
from dbgext.verdict.pairing.arrangement import AS_IT_IS, size_compared
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.side import Side, dtype_of, size_of

_MOST_ELEMENTS = 1 << 22
_WIDE_STEP, _NARROW_STEP = 16, 0.25  # in epsilons; a narrow type adds in float32 and rounds once
_DRAW_MARGIN = 4  # over the movement that one draw of rounding errors gives; twice that for a largest error


class _NotReplayable(DbgextError):
    pass


@dataclass(frozen=True)
class Edit:
    """A change to a half, by which a reason is tested."""

    operators: Mapping[int, Operator] = field(default_factory=dict)  # by the seq of their result
    inputs: Mapping[tuple[int, int], Array | None] = field(default_factory=dict)  # by that seq and the slot
    skips: Mapping[int, Record] = field(default_factory=dict)  # tensors that take an earlier one's values


NO_EDIT = Edit()


def without_input(side: Side, record: Record, given: Input) -> Edit:
    operator = side.operator(record)
    assert operator
    others = [each for each in operator.inputs if each is not given]
    return Edit({record.seq: replace(operator, inputs=others)})


def _wide(values: Array) -> Array:
    return values.astype(np.float64) if values.dtype.kind == "f" else values


def load(side: Side, record: Record) -> Array:
    if not 0 <= size_of(record) <= _MOST_ELEMENTS:
        raise _NotReplayable("it is too large")
    return _wide(side.run.load(record))


def kept_whole(side: Side, given: Input) -> Array | None:
    """Return the values of a weight or a constant, if the run has all of them."""
    if size_of(given) == 1 and given.min is not None:
        dtype = dtype_of(given)
        return np.full(given.shape or (), given.min, np.float64 if dtype.eps else dtype.stored)
    values = side.run.kept(given)
    return _wide(values) if values is not None and values.shape == given.shape else None


class Evaluation:
    """One pass over a half. What no changed tensor leads to keeps its recorded values."""

    def __init__(
        self,
        half: Half,
        changed: Mapping[int, Array],
        edit: Edit = NO_EDIT,
        steps: tuple[float, float] = (0, 0),
    ) -> None:
        """`steps` are the relative errors that are put on each tensor, and on each weight, at random."""
        self._half, self._edit, self._steps = half, edit, steps
        self._values = dict(changed)
        self._random = np.random.default_rng(0)

    def _moved(self, values: Array, step: float) -> Array:
        if not step or values.dtype.kind != "f":
            return values
        draws = self._random.standard_normal(values.shape, np.float32).astype(float)
        return np.asarray(values * (1 + step * draws))

    def _of(self, record: Record) -> Array:
        return self._values[record.seq] if record.seq in self._values else load(self._half.side, record)

    def input(self, record: Record, given: Input) -> Array | None:
        side, source = self._half.side, self._half.side.source_of(given)
        if (record.seq, given.slot) in self._edit.inputs:
            return self._edit.inputs[record.seq, given.slot]
        if given.role in UNREAD_ROLES:
            return None
        if source and not given.also_from and size_of(source) == size_of(given):
            if not (given.is_part and given.strides):
                return self._moved(self._of(source).reshape(given.shape or ()), self._steps[0])
        elif (values := kept_whole(side, given)) is not None:
            return self._moved(values, self._steps[1])
        raise _NotReplayable("the run does not hold an input")

    def _is_touched(self, record: Record) -> bool:
        edit, half = self._edit, self._half
        is_edited = record.seq in edit.operators or any(seq == record.seq for seq, _ in edit.inputs)
        has_weights = self._steps[1] and any(
            one is record and (each.is_weight or is_saved(one, each)) for one, each in half.weights
        )
        reads_a_change = any(each.seq in self._values for each in half.side.parents(record))
        return bool(is_edited or has_weights or reads_a_change)

    def result(self) -> Array:
        side, end, skips = self._half.side, self._half.records[0], self._edit.skips
        swapped = (each for each in self._half.anchors if each.seq in skips)
        self._values.update({one.seq: self._of(skips[one.seq]).reshape(one.shape or ()) for one in swapped})
        for record in sorted(self._half.records, key=lambda each: each.seq):
            operator = self._edit.operators.get(record.seq) or side.operator(record)
            if record.seq in skips:
                self._values[record.seq] = self._of(skips[record.seq]).reshape(record.shape or ())
            elif record.op == "input" and self._is_touched(record) and len(side.parents(record)) == 1:
                self._values[record.seq] = self._of(side.parents(record)[0]).reshape(record.shape or ())
            elif record is end or self._is_touched(record):
                if operator is None or operator.function is None or size_of(record) > _MOST_ELEMENTS:
                    raise _NotReplayable("the operator is unknown")
                shapes = [side.shape_of(seq) for seq in operator.outputs]
                results = evaluate(operator, [self.input(record, each) for each in operator.inputs], shapes)
                values = results[operator.outputs.index(record.seq)]
                if values is None or values.shape != record.shape:
                    raise _NotReplayable("the kernel leaves this output out")
                self._values[record.seq] = values
        return self._values[end.seq]


def _places(link: Link) -> tuple[Array | slice, Array | slice]:
    """Return the flat indices of the elements that a link compares, in each of its tensors."""
    arrangement, shapes = link.arrangement, (link.ours.shape or (), link.theirs.shape or ())
    if arrangement is None or arrangement.is_sorted:
        raise _NotReplayable("its elements do not line up")
    if arrangement == AS_IT_IS:
        return slice(None), slice(None)
    return arrangement.indices(np.arange(size_compared(arrangement, shapes[0])), *shapes)


def _difference(actual: Array, wanted: Array) -> Metrics:
    return measure(ArrayTensor(actual), ArrayTensor(wanted))


def _level(metrics: Metrics) -> float:
    return math.inf if metrics.nonfinite_mismatches else metrics.relative_l2


class Replay:
    """Its constructor raises DbgextError if the stretch cannot be replayed."""

    def __init__(
        self,
        link: Link,
        stretch: Stretch,
        anchors: Sequence[Link],
        dtype: DType,
        weight_error: float,
        summing: float,
    ) -> None:
        """`anchors` pair the reference's inputs. The last three say how the actual run rounds."""
        self._stretch, self._dtype, self._weight_error = stretch, dtype, weight_error
        self._summing = summing
        ours, theirs = stretch.ours.side, stretch.theirs.side
        if any(each.rounds_to == "int8" for each in (*stretch.ours.records, *stretch.theirs.records)):
            raise _NotReplayable("a block's codes err by a share of its largest value, and not of their own")
        self._inputs: dict[int, Array] = {}
        for anchor in anchors:
            if anchor.theirs.seq not in self._inputs:
                self._inputs[anchor.theirs.seq] = load(theirs, anchor.theirs).copy()
            our_places, their_places = _places(anchor)
            values = load(ours, anchor.ours).reshape(-1)[our_places]
            self._inputs[anchor.theirs.seq].reshape(-1)[their_places] = values
        self._our_places, self._their_places = _places(link)
        self._actual = load(ours, link.ours).reshape(-1)[self._our_places]
        self._reference = load(theirs, link.theirs).reshape(-1)[self._their_places]
        self._expected = self._run(self._inputs)
        self.own = _difference(self._actual, self._expected)  # what the actual run's operators added

    def _run(
        self, inputs: Mapping[int, Array], edit: Edit = NO_EDIT, steps: tuple[float, float] = (0, 0)
    ) -> Array:
        with np.errstate(all="ignore"):
            values = Evaluation(self._stretch.theirs, inputs, edit, steps).result()
            return values.reshape(-1)[self._their_places]

    @property
    def own_error(self) -> float:
        return _level(self.own)

    @property
    def inherited_error(self) -> float:
        return _level(_difference(self._expected, self._reference))

    @functools.cached_property
    def _fresh(self) -> Allowance:
        eps = self._dtype.eps
        level, peak = (eps, 4 * eps) if is_narrow(self._dtype) else rounding_of(self._dtype).fresh
        return Allowance(level + self._summing, peak + 4 * self._summing)

    @functools.cached_property
    def rounding(self) -> Allowance:
        """What rounding may do to this stretch, measured by moving each of its operands a little."""
        step = self._dtype.eps * (_NARROW_STEP if is_narrow(self._dtype) else _WIDE_STEP)
        moved = self._run(self._inputs, steps=(step, max(step, self._weight_error)))
        movement = _difference(moved, self._expected) if moved.shape == self._expected.shape else self.own
        peak = 2 * _DRAW_MARGIN * movement.abs_error / (movement.loud_scale or math.inf)
        level = math.hypot(self._fresh.level, _DRAW_MARGIN * movement.relative_l2)
        return Allowance(level, self._fresh.peak + peak)

    def _agree(self, actual: Array, wanted: Array, metrics: Metrics) -> bool:
        def within(allowance: Allowance) -> bool:
            tolerance = Tolerance.default(allowance, self._dtype, metrics)
            outside = tolerance.count_outside(ArrayTensor(actual), ArrayTensor(wanted), metrics)
            return tolerance.accepts(metrics, outside)

        if wanted.dtype.kind not in "fc" or metrics.identical:
            return metrics.identical
        return within(self._fresh) or within(self.rounding)

    @functools.cached_property
    def is_rounding(self) -> bool:
        """Whether the actual run has what the reference's operators make of its inputs, but for rounding."""
        return self._agree(self._actual, self._expected, self.own)

    @functools.cached_property
    def is_faithful(self) -> bool:
        """Whether the replay gives the reference's own result for the reference's own inputs."""
        theirs = self._stretch.theirs
        again = self._run({each.seq: load(theirs.side, each) for each in theirs.anchors})
        return self._agree(self._reference, again, _difference(self._reference, again))

    def effect_of(self, edit: Edit) -> float | None:
        """Return the relative L2 error that an edit makes, free of all rounding. None if it cannot be run."""
        try:
            return _level(_difference(self._run(self._inputs, edit), self._expected))
        except (DbgextError, ValueError):
            return None

    def _is_removed(self, actual: Array, wanted: Array) -> bool:
        left = _difference(actual, wanted)
        return _level(left) * MARGIN <= self.own_error and self._agree(actual, wanted, left)

    def is_explained_by(self, edit: Edit) -> bool:
        """Return whether the reference's operators, so edited, give the actual run's result."""
        with contextlib.suppress(DbgextError, ValueError):
            return self._is_removed(self._actual, self._run(self._inputs, edit))
        return False

    def is_mended_by(self, edit: Edit) -> bool:
        """Return whether the actual run's operators, so edited, give what the reference's do."""
        with contextlib.suppress(DbgextError, ValueError), np.errstate(all="ignore"):
            edited = Evaluation(self._stretch.ours, {}, edit).result().reshape(-1)[self._our_places]
            return self._is_removed(edited, self._expected)
        return False


def own_kernel_error(side: Side, record: Record, dtype: DType) -> float | None:
    """Return how far a tensor is from its operator's exact result, if that is more than rounding."""
    half = Half(side, [], [record], [(record, each) for each in side.outside(record)])
    try:
        summing = summing_error(side.operator(record), record)
        replay = Replay(Link(record, record), Stretch(half, half, False), (), dtype, 0.0, summing)
        # Kernels differ in what they make of NaN, and float64 overflows later.
        is_defined = not (record.inf or any(each.nan for each in side.parents(record)))
        is_read_whole = not any(each.is_part for each in side.given(record))
        return replay.own_error if is_defined and is_read_whole and not replay.is_rounding else None
    except DbgextError:
        return None
