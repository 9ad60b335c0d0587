"""The parts of the reference's tensors that an engine may compute at a time, such as one token's row."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.view import dense_strides
from dbgext.verdict.measuring import MARGIN
from dbgext.verdict.pairing.arrangement import AS_IT_IS, Arrangement, Shape
from dbgext.verdict.pairing.parts import main_inputs
from dbgext.verdict.pairing.probing import TWIN, read_at, sample_positions
from dbgext.verdict.side import Side, dtype_of, size_of

_SAMPLES = 32
_FEWEST_DISTINCT = 8
_MOST_PARTS = 8192  # of one tensor
_MOST_FUSED = 4  # products whose results may share a row, as Q, K and V do
_ROUNDING, _LUCK = 1e-5, 1.5  # twins are equally near below the one, or within a factor of the other
_EXACT = 1e-4  # a few values say something only if they are this near


class Span(NamedTuple):
    """Some tokens of one step of the reference. For an input of floats, each row is a token."""

    step: int
    tokens: int  # a bit for each

    def overlaps(self, other: Span) -> bool:
        return self.step == other.step and bool(self.tokens & other.tokens)


class Part(NamedTuple):
    record: Record
    arrangement: Arrangement
    span: Span
    columns: tuple[float, float] = (0, 1)  # where it starts and stops, as shares of one token's values


def _bits(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)


def _box(shape: Shape, start: int, size: int) -> Arrangement:
    """Return the cut for some consecutive elements."""
    for axis, stride in enumerate(dense_strides(shape)):
        corner = [int(each) for each in np.unravel_index(start, shape)]
        if size % stride == start % stride == 0 and corner[axis] + size // stride <= shape[axis]:
            extents = (*[1] * axis, size // stride, *shape[axis + 1 :])
            return Arrangement(their_cut=tuple((at, at + extent) for at, extent in zip(corner, extents)))
    return Arrangement(their_cut=((start, start + size),), unmerged=(math.prod(shape),))


def _consecutive(record: Record, size: int, count: int) -> Iterator[Part]:
    shape, whole = record.shape or (1,), size_of(record)
    unit = next((each for each in dense_strides(shape) if size % each == 0), 1)
    if unit == 1 and len(shape) > 1 and not (shape[-1] % size == 0 and shape[-1] <= _MOST_FUSED * size):
        return
    unit = size if unit == 1 else unit
    for start in range(0, whole - size + 1, unit) if whole <= _MOST_PARTS * unit else ():
        tokens = _bits(start * count // whole, -(-(start + size) * count // whole))
        offset = start * count % whole
        columns = (offset / whole, (offset + size * count) / whole) if size * count < whole else (0, 1)
        yield Part(record, _box(shape, start, size), Span(record.step, tokens), columns)


def _across_heads(record: Record, size: int, count: int) -> Iterator[Part]:
    """Attention keeps its tensors as [batch, heads, tokens, channels]."""
    batch, heads, length, channels = record.shape or ()
    width, rest = divmod(size, heads * channels)
    for sample in range(batch) if not rest and batch * length == count and heads > 1 else ():
        for start in range(length - width + 1) if width < length else ():
            cut = (sample, sample + 1), (0, heads), (start, start + width), (0, channels)
            order = Arrangement((heads, width, channels), (1, 0, 2)) if width > 1 else AS_IT_IS
            first = sample * length + start
            yield Part(record, order._replace(their_cut=cut), Span(record.step, _bits(first, first + width)))


def _finite(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0))


class Parts:
    """Finds them by their size, and by their values."""

    def __init__(self, ours: Side, theirs: Side, records: Sequence[Record]) -> None:
        self._ours, self._theirs = ours, theirs
        self._counts = dict.fromkeys(theirs.steps, 1)
        self._repeated: dict[int, int] = collections.defaultdict(int)
        before: list[int] = []
        for step, given in main_inputs(theirs).items():
            row = (given.shape or (1,))[-1] if dtype_of(given).eps else 1
            self._counts[step] = max(size_of(given) // max(row, 1), 1)
            tokens = theirs.run.load(given).reshape(-1).tolist() if given.has_values and row == 1 else []
            # A model that generates without a cache is given all of the earlier tokens again.
            if len(before) < len(tokens) and tokens[: len(before)] == before:
                self._repeated[step] = len(before)
            before = tokens
        self._records = records
        self._parts: dict[tuple[int, int], list[Part]] = {}
        self._holding: dict[tuple[int, int], list[Record]] = {}
        self._twins: dict[int, list[Part]] = {}
        self._samples: dict[int, tuple[list[Part], Array]] = {}

    def new_tokens(self, step: int) -> Span:
        return Span(step, _bits(self._repeated[step], self._counts[step]))

    def tokens_in(self, record: Record) -> Span:
        """Return those that a tensor is about. If it has only one row, it is about the last."""
        count, rows = self._counts[record.step], math.prod((record.shape or ())[:-1])
        return Span(record.step, _bits(count - 1 if rows == 1 else 0, count))

    def following(self, span: Span | None) -> Span | None:
        """Return the token after some, or the very first."""
        if span and span.tokens.bit_length() < self._counts[span.step]:
            return Span(span.step, 1 << span.tokens.bit_length())
        step = min((each for each in self._counts if span is None or each > span.step), default=None)
        return None if step is None else Span(step, 1 << self._repeated[step])

    def of(self, record: Record, size: int) -> list[Part]:
        """Return a tensor's parts with some number of elements."""
        if (record.seq, size) not in self._parts:
            found, count, span = [], self._counts[record.step], self.tokens_in(record)
            if size == size_of(record):
                found = [Part(record, AS_IT_IS, span)]
            elif 1 < size < size_of(record) and record.has_values:
                found = list(_consecutive(record, size, count if span.tokens & 1 else 1))
                found += _across_heads(record, size, count) if len(record.shape or ()) == 4 else ()
                if not span.tokens & 1:
                    found = [each._replace(span=span) for each in found]
                found = [each for each in found if each.span.overlaps(self.new_tokens(record.step))]
            self._parts[record.seq, size] = found
        return self._parts[record.seq, size]

    def holding(self, size: int, step: int) -> list[Record]:
        """Return the tensors of a step that have parts of some size."""
        if (size, step) not in self._holding:
            self._holding[size, step] = [
                one for one in self._records if one.step == step and self.of(one, size)
            ]
        return self._holding[size, step]

    def within(self, record: Record, size: int, span: Span) -> list[Part]:
        """Return those of a tensor's parts that have any of some tokens."""
        if record.step != span.step:
            return []
        return [each for each in self.of(record, size) if each.span.tokens & span.tokens]

    def _sampled(self, size: int, positions: Array) -> tuple[list[Part], Array]:
        if size not in self._samples:
            parts, rows = [], [np.empty((0, len(positions)))]
            for record in (each for each in self._records if each.has_values and self.of(each, size)):
                own = self.of(record, size)
                places = [each.arrangement.indices(positions, (size,), record.shape or ())[1] for each in own]
                with contextlib.suppress(DbgextError):
                    rows.append(_finite(self._theirs.run.load(record).reshape(-1)[np.array(places)]))
                    parts += own
            self._samples[size] = parts, np.concatenate(rows)
        return self._samples[size]

    def differs_by(self, ours: Record, part: Part, bias: Input) -> bool:
        """Return whether a tensor is far nearer to a part once a bias is added to its channels."""
        shape, positions = part.record.shape or (1,), sample_positions(size_of(ours))
        axis = 1 if self._theirs.kind(part.record) is Kind.CONVOLUTION else len(shape) - 1
        with contextlib.suppress(DbgextError), np.errstate(all="ignore"):
            values = self._theirs.run.kept(bias)
            if values is not None and values.size == shape[axis] and not part.arrangement.is_sorted:
                own, other = part.arrangement.indices(positions, ours.shape or (), shape)
                error = read_at(self._theirs.run.tensor(part.record), other) - _finite(
                    read_at(self._ours.run.tensor(ours), own)
                )
                added = values.reshape(-1)[np.unravel_index(other, shape)[axis]]
                return bool(MARGIN * np.linalg.norm(error - added) < np.linalg.norm(error))
        return False

    def twins(self, ours: Record) -> list[Part]:
        """Return the parts that are nearest to a tensor, if they hold its values."""
        if ours.seq not in self._twins:
            found = self._near(ours)
            bar = max(_LUCK * min((distance for distance, _ in found), default=0), _ROUNDING)
            self._twins[ours.seq] = [part for distance, part in found if distance <= bar]
        return self._twins[ours.seq]

    def _near(self, ours: Record) -> list[tuple[float, Part]]:
        if not (ours.has_values and dtype_of(ours).eps and size_of(ours) > 0):
            return []
        positions = sample_positions(size_of(ours))
        positions = positions if size_of(ours) <= len(positions) else positions[:_SAMPLES]
        parts, samples = self._sampled(size_of(ours), positions)
        try:
            own = _finite(self._ours.run.load(ours).reshape(-1)[positions])
        except DbgextError:
            return []
        with np.errstate(all="ignore"):
            is_telling = len(set(own.tolist())) >= _FEWEST_DISTINCT
            scale, bar = (own.std(), TWIN) if is_telling else (np.abs(own).max(), _EXACT)
            near = np.flatnonzero(np.abs(samples[:, 0] - own[0]) <= bar * scale * math.sqrt(len(own)))
            distances = np.sqrt(np.square(samples[near] - own).mean(axis=1)) / scale
        return [(float(each), parts[at]) for each, at in zip(distances, near.tolist()) if each <= bar]
