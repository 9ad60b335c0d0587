"""Job: a training run with its ranks put together, as one track for each parameter."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dbgext.check.training.spans import Span, spans_of
from dbgext.runs.gaps import GapCode
from dbgext.runs.graph import RESULT_COPY
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.runs.updates import Parameter
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.sketch import Sketch
from dbgext.verdict.sketches import NeedsValues, as_vector
from dbgext.verdict.training.formulas import State, effective, step

_MOST_UNDOINGS = 3


class Piece(NamedTuple):
    """What one rank holds of a parameter at one update."""

    span: Span
    line: Parameter

    def record(self, which: str) -> Record | None:
        """`which` is "before", "gradient" or "after"."""
        return self.span.record(getattr(self.line, which))

    @property
    def may_be_written_unseen(self) -> bool:
        return not self.line.is_written and self.span.run.has_missed_operators


def _joined(pieces: list[Array], shape: tuple[int, ...]) -> Array:
    """Return a whole tensor from its shards, which may be padded or repeated at the end."""
    pieces = [each for each in pieces if each.size]
    if pieces and pieces[0].ndim == len(shape):
        axis = next((at for at, size in enumerate(shape) if pieces[0].shape[at] != size), 0)
        others = {(*each.shape[:axis], *each.shape[axis + 1 :]) for each in pieces}
        if axis and len(others) == 1:
            pieces = [
                np.concatenate(pieces, axis).take(
                    range(min(shape[axis], sum(one.shape[axis] for one in pieces))), axis
                )
            ]
    flat = np.concatenate([np.zeros(0), *(each.reshape(-1) for each in pieces)])
    if flat.size < math.prod(shape):
        raise DbgextError("the ranks' shards do not add up to a whole parameter", "record every rank")
    return flat[: math.prod(shape)].reshape(shape)


@dataclass(eq=False)
class Track:
    """One parameter over all updates."""

    name: str
    rank: int | None
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by the update's index; several for shards
    part: Sequence[int] | None = None  # of a flat parameter: the first index, and then the shape
    is_sketched: bool = False  # sketches stand for its tensors, since it or its counterpart lacks values

    def line(self, at: int) -> Parameter | None:
        pieces = self.pieces.get(at, ())
        return next(
            (each.line for each in pieces if each.line.before is not None), pieces[0].line if pieces else None
        )

    def record(self, at: int, which: str) -> Record | None:
        return next(filter(None, (each.record(which) for each in self.pieces.get(at, ()))), None)

    @functools.cached_property
    def trained_at(self) -> list[int]:
        """The updates at which an optimiser had its gradient."""
        return [at for at in self.pieces if self.record(at, "before")]

    @property
    def is_resized(self) -> bool:
        return len({record.shape for at in self.trained_at if (record := self.record(at, "before"))}) > 1

    @functools.cached_property
    def dtype(self) -> DType:
        record = self.record(self.trained_at[0], "before") if self.trained_at else None
        return DTYPES.get((record and record.dtype) or "", DTYPES["float32"])

    def _held(self, at: int) -> list[Piece]:
        return [each for each in self.pieces.get(at, ()) if each.line.before is not None]

    def whole_record(self, at: int, which: str) -> Record | None:
        """Return the one record that has all of a tensor, unless it is in shards or is part of a flat one."""
        pieces = self._held(at)
        return pieces[0].record(which) if pieces and not (pieces[0].line.shape or self.part) else None

    def first_weights(self) -> Array | None:
        """Return the weights before the first update, by undoing it. None unless their sketch bears that out.

        A default run does not store those of a large parameter.
        """
        at = self.trained_at[0]
        piece, before, later = (
            self._held(at)[0],
            self.whole_record(at, "before"),
            self.whole_record(at, "after"),
        )
        if not (before and later and later.has_values and before.sketch):
            return None
        after, gradient, settings = (
            self.load(at, "after"),
            self.load(at, "gradient"),
            effective(piece.line.settings),
        )
        if after is None or gradient is None:
            return None
        weights = after
        for _ in range(_MOST_UNDOINGS):  # the step depends a little on the weights themselves
            if (found := step(settings, State(), weights, gradient)) is None:
                return None
            weights = after - found[0]
            rounded, sketch = weights.astype(np.float32), Sketch()
            sketch.add(rounded)
            if np.linalg.norm(sketch.numbers - piece.span.run.sketch(before)) <= self.dtype.eps * sketch.norm:
                return rounded.astype(np.float64)
        return None

    def has_values(self) -> bool:
        """Return whether all tensors that `load` may be asked for can be had as values."""
        ends = [(at, which) for at in self.trained_at for which in ("before", "gradient")]
        ends += [(at, "after") for at in self.trained_at[-1:]]
        records = ((end, each.record(end[1])) for end in ends for each in self._held(end[0]))
        lacking = {end for end, record in records if record and not record.has_values}
        return not lacking or (lacking == {ends[0]} and self.first_weights() is not None)

    def load(self, at: int, which: str) -> Array | None:
        """Return the whole tensor in float64, or None if the update has none. A loss scale is taken out."""
        pieces = self._held(at)
        records = [each.record(which) for each in pieces]
        if not records or None in records:
            return None
        if which == "after" and any(each.may_be_written_unseen for each in pieces):
            return None
        line, first, only = pieces[0].line, pieces[0].record("before"), self.whole_record(at, which)
        scale = line.loss_scale if which == "gradient" else 1
        if only and self.is_sketched:
            return as_vector(pieces[0].span.run, only) / scale
        if only and not only.has_values and (at, which) == (self.trained_at[0], "before"):
            return self.first_weights()
        if self.is_sketched or not all(each and each.has_values for each in records):
            raise NeedsValues(f"{self.name} is in shards, whose sketches do not add up to its own")
        arrays = [piece.span.run.load(record) for piece, record in zip(pieces, records) if record]
        whole = (
            _joined(arrays, line.shape) if line.shape else arrays[0].reshape((first and first.shape) or ())
        )
        if self.part:
            whole = whole[self.part[0] : self.part[0] + math.prod(self.part[1:])].reshape(self.part[1:])
        if whole.dtype.kind == "c":
            whole = np.stack([whole.real, whole.imag], -1)
        return whole.astype(np.float64) / scale

    def found_by(self, at: int) -> tuple[int, str] | None:
        """Return which tensor has the weights that an update finds, also if it leaves them alone."""
        later = next((each for each in self.trained_at if each >= at), None)
        if later is not None:
            return later, "before"
        return (self.trained_at[-1], "after") if self.trained_at else None

    def writer_after(self, at: int) -> Record | None:
        """Return what has changed the weights between an update and the next, if any operator has."""
        left, found = self.record(at, "after"), self.found_by(at + 1)
        later = self.record(*found) if found else None
        return (
            later if left and later and later.checksum != left.checksum and later.op != RESULT_COPY else None
        )

    def weights(self, at: int) -> Array | None:
        found = self.found_by(at)
        return self.load(*found) if found else None


def _is_whole(span: Span) -> bool:
    """Return whether the run has the values or the sketches of an update's weights and gradients."""
    held = [each for each in span.update.parameters.values() if each.dtype] if span.update else []
    records = [span.record(seq) for each in held for seq in (each.before, each.gradient)]
    return bool(span.passes or span.of_optimiser) and all(
        each and (each.file or each.sketch is not None) for each in records
    )


class Job:
    """`spans` has for each update the spans of all ranks, and then those of what follows the last."""

    def __init__(self, run: Run, parts: dict[int | None, Run]) -> None:
        self.run, self.parts = run, parts
        by_rank = {rank: spans_of(part) for rank, part in parts.items()}
        updates: list[dict[int | None, Span]] = [
            dict(zip(by_rank, spans)) for spans in zip(*(own[:-1] for own in by_rank.values()))
        ]
        if any(each.info.get("dropped_steps") for each in parts.values()):
            updates = list(itertools.dropwhile(lambda each: not all(map(_is_whole, each.values())), updates))
        if self.has_broken_off and not all(own[-1].passes for own in by_rank.values()):
            del updates[-1:]  # it may have been under way
        self.count, self.spans = len(updates), [*updates, {rank: own[-1] for rank, own in by_rank.items()}]
        self.tracks = list(self._tracks())

    def span(self, at: int) -> Span:
        """Return the first rank's."""
        return next(iter(self.spans[at].values()))

    def number(self, at: int) -> int:
        """Return the number that the recording gives an update. A watch has dropped the first ones."""
        update = self.span(at).update
        return update.number if update else self.number(at - 1) + 1

    def loss(self, at: int) -> float | None:
        """Return the mean of the ranks' losses."""
        known = [each.loss for each in self.spans[at].values() if each.loss is not None]
        return sum(known) / len(known) if known else None

    def skipped_steps(self, until: int) -> int:
        """Return how many steps a loss scaler has left out before an update."""
        return sum(len(self.span(at).skipped_steps) for at in range(until + 1))

    @property
    def has_broken_off(self) -> bool:
        """Whether the program failed or was killed."""
        codes = (gap.code for each in self.parts.values() for gap in each.gaps)
        return GapCode.UNFINISHED in codes or any(
            each.info.get("exit_status") for each in self.parts.values()
        )

    @functools.cached_property
    def has_steps_by_hand_too(self) -> bool:
        """Whether some updates only change by hand what an optimiser updates otherwise, as SAM's do."""
        lines = ([each[0].line for each in track.pieces.values()] for track in self.tracks)
        return any(len({bool(each.settings) for each in some if each.is_written}) > 1 for some in lines)

    @property
    def begins_midway(self) -> bool:
        infos = [each.info for each in self.parts.values()]
        return any(each.get("dropped_steps") or "first_step" in str(each.get("filters")) for each in infos)

    @property
    def is_filtered(self) -> bool:
        return any(each.is_filtered for each in self.parts.values())

    def _tracks(self) -> Iterator[Track]:
        """Shards make one track, and so do the copies of a parameter that are equal throughout."""
        tracks: dict[tuple[str, int | None], Track] = {}
        for at, spans in enumerate(self.spans[:-1]):
            for rank, span in spans.items():
                for name, line in span.update.parameters.items() if span.update else ():
                    key = name, None if line.shape else rank
                    track = tracks.setdefault(key, Track(name, rank))
                    track.pieces.setdefault(at, []).append(Piece(span, line))
        seen = set()
        for track in tracks.values():
            lines = [each[0].line for each in track.pieces.values()]
            history = track.name, lines[0].first_checksum, *(each.checksum for each in lines)
            if history not in seen and not any(each.has_master for each in lines):  # its master stands for it
                seen.add(history)
                for name, part in (lines[0].parts or {track.name: None}).items():
                    yield Track(name, track.rank, track.pieces, part)


def job_of(run: Run) -> Job | None:
    """Return None unless every process that ran a model has updates, with their values or sketches."""
    ranks: dict[int | None, Run] = {rank: part for rank, part in run.ranks.items() if part.graph.step_outputs}
    parts = ranks or {None: run}
    if not all(each.updates for each in parts.values()):
        return None
    if any(each.info.get("is_a_watch") for each in parts.values()):  # it has no record of some gradients
        return None
    job = Job(run, parts)
    is_whole = all(_is_whole(span) for spans in job.spans[:-1] for span in spans.values())
    return job if is_whole and any(each.trained_at for each in job.tracks) else None
