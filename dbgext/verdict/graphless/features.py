"""What is known about each tensor before pairing, and how alike two of them look."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.verdict.families import MOVES, family_of
from dbgext.verdict.side import size_of
from dbgext.verdict.summaries import with_statistics

_SAMPLES = 64
_READ_WHOLE = 1 << 20
_SLOT_SUFFIX = re.compile(r":(in)?\d+$")
_FRACTIONS = (np.arange(_SAMPLES) * (math.sqrt(5) - 1) / 2 + 0.3) % 1  # never in step with an axis

_PINNED = 1000.0
ALIKE = 0.6  # a likeness from here up means the same values, give or take rounding or a small fault


@functools.lru_cache(maxsize=256)
def _positions(size: int) -> Array:
    return np.arange(_SAMPLES) % size if size <= _SAMPLES else (_FRACTIONS * size).astype(np.int64)


def _sample(tensor: Tensor) -> Array:
    positions = _positions(tensor.size)
    if tensor.size <= _READ_WHOLE:
        values = tensor.read().reshape(-1)[positions]
    else:
        indices = zip(*(index.tolist() for index in np.unravel_index(positions, tensor.shape)))
        values = np.array([tensor.read(tuple(slice(i, i + 1) for i in index)).item() for index in indices])
    return np.asarray(values.real + values.imag if values.dtype.kind == "c" else values)


class Features:
    """One side's tensors, as arrays that can be scored against the other's a block at a time."""

    def __init__(
        self, run: Run, records: Sequence[Record], numbers: dict[Hashable, int], advance: Callable[[], None]
    ) -> None:
        def numbered(keys: Sequence[Hashable]) -> Array:
            """Equal keys get equal numbers on both sides, and None equals nothing."""
            return np.array([numbers.setdefault(key, len(numbers)) if key else np.nan for key in keys], "f4")

        self.records = records
        self.families = [family_of(record.op) for record in records]
        counts = collections.Counter((record.step, record.name) for record in records)
        # A name that only repeats the operator's says nothing more, unless it is the only one.
        self.names = [
            record.name
            if _SLOT_SUFFIX.sub("", record.name) != record.op
            or (record.call is None and counts[record.step, record.name] == 1)
            else None
            for record in records
        ]
        self.is_unique = [counts[record.step, record.name] == 1 for record in records]  # within its step
        self.name, self.family = numbered(self.names), numbered(self.families)
        self.op = numbered([(record.op, record.role, record.slot) for record in records])
        self.scope = numbered([record.scope for record in records])
        self.shape = numbered([("shape", record.shape) for record in records])
        self.size = numbered([("size", size_of(record)) for record in records])
        self.is_move = np.array([family in MOVES for family in self.families], bool)
        self.pin = np.zeros(len(records), int)  # the same number on both sides forces a pair; -1 forbids any
        self._read_values(run, advance)

    def _read_values(self, run: Run, advance: Callable[[], None]) -> None:
        samples = np.zeros((len(self.records), _SAMPLES))
        self.statistics = np.full((3, len(self.records)), np.nan)
        with np.errstate(all="ignore"):
            for place, record in enumerate(self.records):
                advance()
                if record.file and size_of(record):
                    try:
                        tensor = run.tensor(record)
                        samples[place], record = _sample(tensor), with_statistics(record, tensor)
                    except DbgextError:
                        pass  # it is reported when its pair is compared
                self.statistics[:, place] = record.min, record.max, record.mean
            samples[~np.isfinite(samples)] = 0
            peaks = np.abs(samples).max(1, keepdims=True, initial=1e-300)
            samples /= peaks
            lengths = np.maximum(np.linalg.norm(samples, axis=1, keepdims=True), 1e-8)
            samples /= lengths
            self.direction, self.log_length = samples, np.log(peaks * lengths)[:, 0].astype("f4")
            self.is_varied = np.ptp(samples, axis=1) > 0

    def statistics_keys(self) -> list[Hashable]:
        """Mostly equal for tensors that agree, and rarely for others."""
        return [
            f"{low:.4g} {high:.4g} {(mean - low) / (high - low):.3f}" if low < high and not is_move else None
            for (low, high, mean), is_move in zip(self.statistics.T.tolist(), self.is_move.tolist())
        ]

    def sample_keys(self) -> list[Hashable]:
        """Where the largest samples lie, which a small error or a wrong scale seldom changes."""
        largest = np.argsort(-np.abs(self.direction), axis=1)[:, :5].astype(np.uint8)
        return [
            row.tobytes() if is_usable else None
            for row, is_usable in zip(largest, self.is_varied & ~self.is_move)
        ]


def _digits(distance: Array) -> Array:
    """How many leading digits agree; 0 where the distance is unknown."""
    return np.asarray(np.fmax(-np.log10(distance.astype(np.float32) + np.float32(1e-7)), 0))


def _likeness(ours: Features, theirs: Features, rows: Array, columns: Array, cosines: Array) -> Array:
    """From 0 for unrelated values, through 1 for two digits in common, to 1.25 for equal ones."""
    # Length counts for little, so that a tensor with the wrong scale still finds its partner.
    lengths = np.minimum(np.abs(ours.log_length[rows] - theirs.log_length[columns]), 1)
    sampled = _digits(np.sqrt(np.abs(2 - 2 * cosines)) + 0.03 * lengths)
    sampled *= ours.is_varied[rows] & theirs.is_varied[columns]
    # Statistics survive a change of layout, and are all that some runs have.
    (low, high, mean), (their_low, their_high, their_mean) = (
        ours.statistics[:, rows],
        theirs.statistics[:, columns],
    )
    gap = np.abs(low - their_low) + np.abs(high - their_high) + 4 * np.abs(mean - their_mean)
    extent = np.where(their_high > their_low, their_high - their_low, np.abs(their_high) + 1e-300)
    digits = np.maximum(sampled, 0.6 * _digits(gap / extent))
    return np.asarray(np.minimum(digits, 2) / 2 + np.maximum(digits - 2, 0) / 20)


def likeness(ours: Features, theirs: Features, rows: Sequence[int], columns: Sequence[int]) -> Array:
    """For each row with the column beside it."""
    first, second = np.asarray(rows, int), np.asarray(columns, int)
    with np.errstate(all="ignore"):
        cosines = np.einsum("ij,ij->i", ours.direction[first], theirs.direction[second])
        return np.asarray(
            _likeness(ours, theirs, first, second, cosines) * (ours.size[first] == theirs.size[second])
        )


def scores(ours: Features, theirs: Features, rows: slice, columns: slice) -> Array:
    """How much each row wants each column. Values outweigh names, since fusion moves names."""

    def equal(feature: str) -> Array:
        return np.asarray(getattr(ours, feature)[rows, None] == getattr(theirs, feature)[columns])

    same_name, same_op, same_size = equal("name"), equal("op"), equal("size")
    is_move = ours.is_move[rows, None]
    first, second = np.nonzero(same_size)
    kinship = np.maximum(2.0 * same_name, (equal("family") | same_op) + 0.3 * same_op + 0.7 * equal("scope"))
    result = np.where(same_name | (same_op & ~is_move), 0.4 * kinship, -1.0)
    with np.errstate(all="ignore"):
        cosines = (ours.direction[rows] @ theirs.direction[columns].T)[first, second]
        alike = _likeness(ours, theirs, first + rows.start, second + columns.start, cosines)
    fit = kinship + 0.3 * equal("shape") - 0.5 * (is_move != theirs.is_move[columns])
    # Unrelated tensors reach a likeness of about 0.25 by chance, which must not outweigh a name.
    result[first, second] = 0.3 + fit[first, second] + 2 * alike + 8 * np.maximum(alike - 0.25, 0)
    our_pins, their_pins = ours.pin[rows, None], theirs.pin[columns]
    if our_pins.any() or their_pins.any():
        result[(our_pins != 0) | (their_pins != 0)] = -1
        result[(our_pins == their_pins) & (our_pins > 0)] = _PINNED
    return result
