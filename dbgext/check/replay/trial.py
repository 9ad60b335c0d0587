"""Trial: one operator's recorded outputs, held against the exact ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dbgext.check.replay.bound import Bound, typical_size
from dbgext.check.replay.case import Compute, Reason, Skipped, Values
from dbgext.check.replay.sample import Sample, widened
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.view import shape_text

_MOST_PROBES = 16
_TILE = 1 << 16
_INT8_STEPS = 127


@dataclass
class Excess:
    """The elements of one output that are further from the exact result than the bound allows."""

    record: Record
    actual: Array
    exact: Array
    bound: Bound
    places: Array  # flat indices
    errors: Array
    allowed: Array
    judged: int  # how many elements have an exact value to be held against


def _quantisation_steps(values: Array, block: int) -> Array:
    rows = values.reshape(-1, block if values.shape[-1] % block == 0 else values.shape[-1])
    steps = np.abs(rows).max(1, keepdims=True) / _INT8_STEPS
    return np.broadcast_to(steps, rows.shape).reshape(values.shape)


def _distance(actual: Array, exact: Array) -> Array:
    """0 where the two are equal, even if infinite, and infinite where only the first is NaN."""
    if exact.dtype.kind not in "fc":  # float64 cannot tell all integers apart
        apart = np.abs(actual.astype(np.float64) - exact)
        return np.where(actual == exact, 0, np.fmax(apart, 1))
    apart = np.abs(widened(actual) - exact)
    if not np.isfinite(apart).all():
        apart = np.where(actual == exact, 0, np.where(np.isnan(apart), np.inf, apart))
    return np.asarray(apart)


def evaluate(compute: Compute, inputs: Values) -> Sequence[Array | None]:
    """Return what a kernel computes. Raises Skipped for any error of its own."""
    try:
        return compute(inputs)
    except DbgextError:
        raise
    except Exception as error:  # the arguments come from a file, and frameworks raise what they like
        text = str(error).strip().partition("\n")[0][:160]
        raise Skipped(Reason.FAILED, f"replay failed ({type(error).__name__}: {text})") from error


class Trial:
    """Call its methods with NumPy's floating-point warnings off."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.case, self.computation = sample.case, sample.computation
        self.inputs = sample.inputs()
        self._random = np.random.default_rng(0)
        self._exact = evaluate(self.computation.compute, self.inputs)

    def exact(self, record: Record) -> Array | None:
        found = self._exact[record.slot] if 0 <= record.slot < len(self._exact) else None
        return None if found is None else np.asarray(found)

    def _moved(self, step: float) -> Values:
        """The inputs, with each float moved at random by about `step` of its size."""
        computation, moved = self.computation, dict(self.inputs)
        names = [n for n, each in moved.items() if each.dtype.kind in "fc" and n not in computation.fixed]
        if computation.is_linear_in_each and len(names) > 1:
            names.remove(max(names, key=lambda name: moved[name].size))
        for name in dict.fromkeys([*names, *computation.quantises]):
            values = self.inputs[name]
            noise = np.asarray(self._random.standard_normal(values.shape, np.float32), np.float64)
            if name in computation.quantises and values.size:
                noise *= _quantisation_steps(values, computation.quantises[name])
                moved[name] = values + noise
            elif name in computation.shifts:
                moved[name] = values + noise * step * (np.abs(values) + 1)
            else:
                noise *= step
                noise += 1
                moved[name] = np.asarray(values * noise)
        for name, (value, error) in computation.inexact.items():
            moved[name] = np.asarray(value * (1 + self._random.standard_normal() * error))
        return moved

    def movement(self, record: Record, step: float, places: Array | slice = slice(None)) -> Array:
        """How far elements of an output move in one probe. A probe that leaves the domain shows nothing."""
        probed = evaluate(self.computation.compute, self._moved(step))[record.slot]
        exact = self.exact(record)
        assert exact is not None
        size, exact = exact.size, exact.reshape(-1)[places]
        if probed is None or np.size(probed) != size:
            return np.full(exact.shape, np.inf)  # even how many results there are hangs on rounding
        moved = np.reshape(probed, -1)[places]
        if exact.dtype.kind not in "fc":
            return np.where(moved == exact, 0, np.inf)  # a decision that rounding can flip
        return np.where(np.isnan(moved), 0, _distance(moved, exact))

    def condition(self, excess: Excess) -> float:
        """By what factor the operator magnifies relative errors of its inputs."""
        step = excess.bound.step
        size = step * typical_size(excess.exact)
        return typical_size(self.movement(excess.record, step)) / size if size else 0.0

    def _first_pass(self, record: Record, actual: Array, exact: Array) -> Excess:
        """Against the part of the bound that needs no probe."""
        bound = Bound.of(self.case, self.computation, record, exact)
        ours, theirs = actual.reshape(-1), exact.reshape(-1)
        found, judged = [(np.empty(0, np.intp), np.empty(0), np.empty(0))], ours.size
        for start in range(0, ours.size, _TILE):
            got, wanted = ours[start : start + _TILE], widened(theirs[start : start + _TILE])
            errors = _distance(got, wanted)
            sizes = np.abs(wanted) if bound.relative else np.zeros(len(wanted))
            allowed = np.where(np.isfinite(sizes), sizes, 0) * bound.relative + bound.absolute
            is_outside = errors > allowed
            if np.isinf(errors).any():
                is_unknown = np.isnan(wanted)
                judged -= int(is_unknown.sum())
                is_outside &= ~is_unknown & ~self._is_fair_nonfinite(got, wanted, allowed, bound)
            places = np.flatnonzero(is_outside)
            found.append((places + start, errors[places], allowed[places]))
        places, errors, allowed = map(np.concatenate, zip(*found))
        return Excess(record, actual, exact, bound, places, errors, allowed, judged)

    def _is_fair_nonfinite(self, got: Array, wanted: Array, allowed: Array, bound: Bound) -> Array:
        overflows = np.abs(wanted) + allowed > bound.largest
        is_huge = np.isnan(got) | (np.abs(got) >= bound.largest) & (got.real * np.sign(wanted.real) >= 0)
        is_fair: Array = overflows & is_huge
        has_nan_input = any(each.record.nan for each in self.case.inputs.values())
        if has_nan_input and not self.computation.only_moves_values:
            is_fair |= np.isnan(got)  # kernels differ in how far a NaN spreads
        return is_fair

    def _probe(self, excess: Excess) -> None:
        """Widen the bound by each element's sensitivity. Few probes are needed unless there is a fault."""
        bound, base = excess.bound, excess.allowed
        squares = np.zeros(len(base))
        for count in range(1, _MOST_PROBES + 1):
            if not (len(excess.places) and bound.sensitive):
                return
            moved, factor = (
                self.movement(excess.record, bound.step, excess.places),
                bound.sensitive / bound.step,
            )
            squares += moved**2
            # A jump that only one probe meets would be lost in the average.
            allowed = base + np.fmax(np.sqrt(squares / count) * factor, moved * min(factor, 1))
            kept = excess.errors > allowed
            excess.places, excess.errors, excess.allowed = (
                excess.places[kept],
                excess.errors[kept],
                allowed[kept],
            )
            base, squares = base[kept], squares[kept]

    def judge(self, record: Record, actual: Array) -> Excess | None:
        """Holds values against the exact ones of an output. None if the replay leaves that output out."""
        exact = self.exact(record)
        if exact is None or (
            record.slot and not (actual.size and exact.size)
        ):  # a by-product may be left empty
            return None
        if np.squeeze(exact).shape != np.squeeze(actual).shape:
            shapes = shape_text(exact.shape), shape_text(actual.shape)
            raise Skipped(Reason.FAILED, "replay gives the shape {}, but the run has {}".format(*shapes))
        excess = self._first_pass(record, actual, exact.reshape(actual.shape))
        self._probe(excess)
        return excess

    def first_excess(self) -> Excess | None:
        """Of the first output that is wrong. Raises Skipped if nothing could be judged."""
        judged = size = outputs = 0
        for record in self.case.outputs:
            if excess := self.judge(record, self.sample.output(record)):
                if len(excess.places):
                    return excess
                judged, size, outputs = judged + excess.judged, size + excess.actual.size, outputs + 1
        if not outputs:
            raise Skipped(Reason.FAILED, "replay gives none of its outputs")
        if size and not judged:
            raise Skipped(Reason.NOT_FINITE, "its exact result is all NaN", "see `dbgext run --stop-on nan`")
        return None


def tried(sample: Sample) -> tuple[Trial, Excess | None]:
    """Where the run leaves two readings of an operator open, it is held to the one that it is nearer."""
    trial = Trial(sample)
    excess = trial.first_excess()
    if excess and (alternative := sample.computation.alternative):
        other, other_excess = tried(replace(sample, computation=alternative))
        if other_excess is None or len(other_excess.places) < len(excess.places):
            return other, other_excess
    return trial, excess
