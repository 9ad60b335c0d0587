"""Describing a wrong operator, in terms of its whole output even where it was replayed in bands."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbgext.check.replay.causes import (
    cause_given,
    cause_of,
    error_and_size,
    exact_to_compare,
    pattern_of,
    relative_error,
)
from dbgext.check.replay.result import Fault
from dbgext.check.replay.sample import Sample, dtype_of
from dbgext.check.replay.trial import Excess, Trial, tried
from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.tensor.npy import open_npy, save_tiles
from dbgext.tensor.view import Box


class WrongBand(NamedTuple):
    """What is remembered of a wrong sample while the next ones are judged."""

    sample: Sample
    record: Record
    wrong: int  # elements
    worst: float  # the largest error, in multiples of its bound

    @staticmethod
    def of(trial: Trial, excess: Excess) -> WrongBand:
        return WrongBand(trial.sample, excess.record, len(excess.places), float(_overshoots(excess).max()))


def _overshoots(excess: Excess) -> Array:
    return np.asarray(excess.errors / np.fmax(excess.allowed, np.finfo(float).tiny))


def _fault(
    trial: Trial, excess: Excess, diagnosis: Diagnosis, counts: tuple[int, int], relative_l2: float
) -> Fault:
    worst = int(np.argmax(_overshoots(excess)))
    index = tuple(map(int, np.unravel_index(excess.places[worst], excess.actual.shape)))
    return Fault(
        excess.record,
        None,
        tuple(at + part.start for at, part in zip(index, trial.sample.box(excess.record))),
        excess.actual[index].item(),
        excess.exact[index].item(),
        float(excess.errors[worst]),
        float(excess.allowed[worst]),
        *counts,
        relative_l2,
        diagnosis.cause,
        diagnosis.evidence,
    )


def fault_of(trial: Trial, excess: Excess) -> Fault:
    """Describe an operator that was replayed whole."""
    counts = len(excess.places), excess.judged
    return _fault(trial, excess, cause_of(trial, excess), counts, relative_error(excess.actual, excess.exact))


def fault_of_bands(samples: Sequence[Sample], wrong: Sequence[WrongBand]) -> Fault:
    """Describe an operator that was replayed in bands. Its whole exact output goes through a file."""
    record, computation = wrong[0].record, wrong[0].sample.computation
    wrong = [each for each in wrong if each.record is record]
    output = samples[0].case.run.tensor(record)
    error = size = 0.0  # L2 norms
    judged = 0

    def exact_bands() -> Iterator[tuple[Box, Array]]:
        nonlocal error, size, judged
        for sample in samples:
            actual = sample.output(record)
            exact = np.reshape(
                np.asarray(Trial(replace(sample, computation=computation)).exact(record)), actual.shape
            )
            norms = error_and_size(actual, exact)
            error, size = math.hypot(error, norms[0]), math.hypot(size, norms[1])
            judged += exact.size - int(np.isnan(exact).sum())
            comparable = exact_to_compare(record, actual, exact)
            yield sample.box(record), np.ascontiguousarray(comparable, output.dtype.stored)

    with tempfile.TemporaryDirectory(prefix="dbgext-") as folder:
        save_tiles(file := Path(folder, "exact.npy"), output, exact_bands())
        pattern = pattern_of(output, open_npy(file, dtype_of(record)))
    trial, excess = tried(max(wrong, key=lambda each: each.worst).sample)
    assert excess is not None  # a trial's probes are seeded
    relative_l2 = error / size if size else math.inf if error else 0.0
    counts = sum(each.wrong for each in wrong), judged
    return _fault(trial, excess, cause_given(trial, excess, pattern), counts, relative_l2)
