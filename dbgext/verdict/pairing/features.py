"""What is known about each tensor before it is paired in order, and how alike two of them look."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.verdict.families import MOVES, family_in
from dbgext.verdict.pairing.probing import SAMPLES, read_at, sample_positions
from dbgext.verdict.side import size_of
from dbgext.verdict.summaries import with_statistics

# A likeness is 0 for values with no digit in common, 1 for two digits, and 1.25 for equal values.
_CHANCE = 0.25  # what unrelated tensors reach
ALIKE = 0.4  # one quantity, though perhaps quantised
CERTAIN = 0.9  # what even three statistics do not reach by chance

_VARIED = ("add", "mul")  # formulas are full of these, so the family alone says nothing


def _sample(tensor: Tensor) -> Array:
    values = read_at(tensor, np.resize(sample_positions(tensor.size), SAMPLES))
    return np.asarray(values.real + values.imag if values.dtype.kind == "c" else values)


class Features:
    """One side's tensors, as arrays that can be scored against the other's a block at a time."""

    def __init__(
        self, run: Run, records: Sequence[Record], numbers: dict[Hashable, int], advance: Callable[[], None]
    ) -> None:
        def numbered(keys: Sequence[Hashable]) -> Array:
            """Number keys so that equal ones get equal numbers on both sides, and None equals nothing."""
            return np.array([numbers.setdefault(key, len(numbers)) if key else np.nan for key in keys], "f4")

        self.run, self.records = run, list(records)
        families = [family_in(run, record) for record in records]
        self.name = numbered([record.name for record in records])
        self.family = numbered([None if family in _VARIED else family for family in families])
        self.op = numbered([(record.op, record.role, record.slot) for record in records])
        self.size = np.array([size_of(record) for record in records])
        self.is_move = np.array([family in MOVES for family in families], bool)
        self.pin = np.zeros(len(records), int)  # the same number on both sides forces a pair
        samples = np.zeros((len(records), SAMPLES))
        with np.errstate(all="ignore"):
            for place, record in enumerate(records):
                advance()
                with contextlib.suppress(DbgextError):  # it is reported when its pair is measured
                    if record.has_values and size_of(record):
                        tensor = run.tensor(record)
                        samples[place], self.records[place] = _sample(tensor), with_statistics(record, tensor)
            samples[~np.isfinite(samples)] = 0
            samples /= np.abs(samples).max(1, keepdims=True, initial=1e-300)  # so that no square overflows
            self.direction = samples / np.maximum(np.linalg.norm(samples, axis=1, keepdims=True), 1e-8)
        self.is_varied = np.ptp(samples, axis=1) > 0
        self.statistics = np.array([(each.min, each.max, each.mean) for each in self.records], float).T

    def unique_names(self) -> list[Hashable]:
        """Return the names that occur once in their step, except of tensors that the user has paired."""
        keys = [(record.step, record.name) for record in self.records]
        counts = collections.Counter(keys)
        return [key[1] if counts[key] == 1 and not pin else None for key, pin in zip(keys, self.pin)]

    def statistics_keys(self) -> list[Hashable]:
        """Return keys that are mostly equal for tensors that agree, and rarely for others."""
        return [
            f"{low:.4g} {high:.4g} {(mean - low) / (high - low):.3f}" if low < high and not is_move else None
            for (low, high, mean), is_move in zip(self.statistics.T.tolist(), self.is_move.tolist())
        ]


def _likeness(distance: Array, weight: float = 1.0) -> Array:
    digits = weight * np.fmax(-np.log10(distance.astype(np.float32) + np.float32(1e-7)), 0)
    return np.asarray(np.minimum(digits, 2) / 2 + np.maximum(digits - 2, 0) / 20)


def likenesses(ours: Features, theirs: Features, rows: Array, columns: Array) -> tuple[Array, Array]:
    """Return the likeness by samples and by statistics: of two lists, or of a column against a row."""
    with np.errstate(all="ignore"):
        first, second = ours.direction[rows.ravel()], theirs.direction[columns]
        cosines = first @ second.T if rows.ndim > 1 else np.einsum("ij,ij->i", first, second)
        # Directions only, so that a tensor with the wrong scale still finds its partner.
        sampled = _likeness(np.sqrt(np.abs(2 - 2 * cosines)))
        are_sampled = ours.is_varied[rows] & theirs.is_varied[columns]
        # Statistics survive a change of layout, and are all that some runs have.
        own, (low, high, mean) = ours.statistics[:, rows], theirs.statistics[:, columns]
        gap = np.abs(own[0] - low) + np.abs(own[1] - high) + 4 * np.abs(own[2] - mean)
        summarised = _likeness(gap / np.where(high > low, high - low, np.abs(high) + 1e-300), 0.6)
    summarised *= (summarised >= CERTAIN) | ~are_sampled  # they agree by chance more often than samples do
    same_size = ours.size[rows] == theirs.size[columns]
    return sampled * (are_sampled & same_size), summarised * same_size


def scores(ours: Features, theirs: Features, row_range: slice, column_range: slice) -> Array:
    """Return how much each row wants each column. Values outweigh names, since fusion moves names."""
    rows, columns = np.r_[row_range][:, None], np.r_[column_range]
    same_name = ours.name[rows] == theirs.name[columns]
    is_akin = (ours.op[rows] == theirs.op[columns]) | (ours.family[rows] == theirs.family[columns])
    alike = np.maximum(*likenesses(ours, theirs, rows, columns))
    result = np.where(
        ours.size[rows] == theirs.size[columns],
        0.5 + np.maximum(2 * same_name, is_akin) + 10 * np.maximum(alike - _CHANCE, 0),
        np.where(same_name, 0.8, -1),
    )
    our_pins, their_pins = ours.pin[rows], theirs.pin[columns]
    return np.where(our_pins | their_pins, np.where(our_pins == their_pins, 1000, -1), result)
