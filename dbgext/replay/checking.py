"""Checking every operator of a run."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from dbgext.replay.backends import computation_for
from dbgext.replay.case import Case, Reason, Skipped
from dbgext.replay.causes import cause_of, relative_error
from dbgext.replay.losses import by_line, loss_in
from dbgext.replay.result import Check, Fault, Loss, Skip
from dbgext.replay.sample import Sample
from dbgext.replay.trial import Excess, Trial, tried
from dbgext.runs.graph import RESULT_COPY
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError

DEFAULT_MEMORY = 1800 << 20


class _Task(NamedTuple):
    run: Run
    rank: int | None
    operator: Operator
    records: Mapping[int, Record]


class _Outcome(NamedTuple):
    record: Record
    share: float
    fault: Fault | None
    loss: Loss | None


class _Memory:
    """Lets operators be judged side by side only while they fit."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taken(self, need: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: need <= self._free)
            self._free -= need
        try:
            yield
        finally:
            with self._changed:
                self._free += need
                self._changed.notify_all()


def computes(operator: Operator) -> bool:
    """Views, allocations and data that comes from outside have nothing to recompute."""
    is_idle = operator.kind in (Kind.VIEW, Kind.ALLOCATION) or operator.op in ("lift_fresh", RESULT_COPY)
    return bool(operator.outputs) and not is_idle and not operator.displays


def _fault(trial: Trial, excess: Excess, rank: int | None) -> Fault:
    worst = int(np.argmax(excess.errors / np.fmax(excess.allowed, np.finfo(float).tiny)))
    index = tuple(map(int, np.unravel_index(excess.places[worst], excess.actual.shape)))
    diagnosis = cause_of(trial, excess)
    return Fault(
        excess.record,
        rank,
        trial.sample.index_in_whole(index),
        excess.actual[index].item(),
        excess.exact[index].item(),
        float(excess.errors[worst]),
        float(excess.allowed[worst]),
        len(excess.places),
        excess.judged,
        relative_error(excess.actual, excess.exact),
        diagnosis.cause,
        diagnosis.evidence,
    )


def _judge(task: _Task, memory: _Memory) -> _Outcome | Skipped:
    try:
        case = Case.of(task.run, task.operator, task.records)
        sample = Sample.of(case, computation_for(case)[1])
        with memory.taken(sample.memory(memory.size)), np.errstate(all="ignore"):
            trial, excess = tried(sample)
            if excess:
                return _Outcome(excess.record, sample.share, _fault(trial, excess, task.rank), None)
            return _Outcome(case.outputs[0], sample.share, None, loss_in(trial))
    except DbgextError as error:  # a new one, since a traceback would keep the tensors alive
        return Skipped(
            error.reason if isinstance(error, Skipped) else Reason.NO_VALUES, error.cause, error.hint
        )


def _tasks(run: Run) -> list[_Task]:
    parts: list[tuple[int | None, Run]] = [*run.ranks.items()] or [(None, run)]
    tasks = []
    for rank, part in parts:
        records = {record.seq: record for record in part}
        tasks += [
            _Task(part, rank, each, records)
            for each in part.graph
            if computes(each) and records[each.outputs[0]].phase != "setup"
        ]
    return tasks


def _gaps(run: Run) -> list[str]:
    parts = run.ranks.values() or [run]
    is_filtered = any(part.info.get("filters") or part.info.get("dropped_steps") for part in parts)
    return [*run.gaps, *["it was recorded with a filter, so it holds a part of the program"] * is_filtered]


def check(
    run: Run, *, memory: int = DEFAULT_MEMORY, progress: Callable[[int, int], None] | None = None
) -> Check:
    """Judge each operator of a run alone. Raises DbgextError if not one could be checked.

    `memory` is the most bytes to use, and `progress` is told how many operators are done, out of how many.
    """
    tasks, shared = _tasks(run), _Memory(memory)
    result = Check(run.path, {rank: part.part_kind for rank, part in run.ranks.items()}, gaps=_gaps(run))
    if not tasks:
        raise DbgextError(
            f"{run.path} holds no operator to check", "record it with `dbgext run --inputs -- PROGRAM`"
        )
    skips: dict[tuple[Reason, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a framework's, about operators that the user has already run
        try:
            for done, (task, found) in enumerate(zip(tasks, pool.map(lambda t: _judge(t, shared), tasks)), 1):
                if isinstance(found, Skipped):
                    skips[found.reason, str(found)][task.operator.op] += 1
                else:
                    result.checked += 1
                    result.faults += filter(None, [found.fault])
                    result.losses += filter(None, [found.loss])
                    result.sampled += [(found.record, found.share)] * (found.share < 1)
                if progress:
                    progress(done, len(tasks))
        finally:
            pool.shutdown(cancel_futures=True)
    result.faults.sort(key=lambda each: (each.record.step, each.record.seq))
    result.losses = by_line(result.losses)
    result.skips = sorted(
        (Skip(*key, dict(ops.most_common())) for key, ops in skips.items()), key=lambda each: -each.count
    )
    if not result.checked:
        advised = next((each for each in result.skips if each.reason is Reason.NO_FRAMEWORK), result.skips[0])
        hint = "compare it with a good run by `dbgext diff`" if advised.reason is Reason.UNKNOWN else ""
        raise DbgextError(f"no operator of {run.path} could be checked: {advised.why}", hint)
    return result
