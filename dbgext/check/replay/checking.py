"""Checking every operator of a run."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbgext.check.replay.backends import computation_for
from dbgext.check.replay.case import Case, Reason, Skipped
from dbgext.check.replay.checksums import passes_checksums
from dbgext.check.replay.dropout import draws, given_its_mask, saved_masks
from dbgext.check.replay.faults import WrongBand, fault_of, fault_of_bands
from dbgext.check.replay.losses import by_line, loss_in
from dbgext.check.replay.nonfinite import nonfinite_results
from dbgext.check.replay.reach import leading_to, wanted_tensors
from dbgext.check.replay.result import Check, Fault, Loss, Skip
from dbgext.check.replay.sample import Sample
from dbgext.check.replay.trial import tried
from dbgext.check.training.findings import findings_in
from dbgext.runs.graph import COMPILED_RESULT, RESULT_COPY
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError

DEFAULT_MEMORY = 1800 << 20
_PASSED_ON = ("lift_fresh", RESULT_COPY, COMPILED_RESULT)  # the recorder has judged the last
_ADVICE = {
    Reason.RANDOM: "check the model in evaluation mode, or with a dropout rate of 0",
    Reason.UNKNOWN: "compare it with a good run by `dbgext diff`",
    Reason.FAILED: "compare it with a good run by `dbgext diff`",
}


class _Task(NamedTuple):
    run: Run
    rank: int | None
    operator: Operator
    records: Mapping[int, Record]
    reaches_result: bool
    saved_mask: Record | None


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
    is_idle = operator.kind in (Kind.VIEW, Kind.ALLOCATION) or operator.op in _PASSED_ON
    return bool(operator.outputs) and not is_idle and not operator.displays


def _judge_whole(sample: Sample) -> Fault | Loss | None:
    trial, excess = tried(sample)
    if excess and sample.computation.doubt:
        raise sample.computation.doubt
    return fault_of(trial, excess) if excess else loss_in(trial)


def _judge_band(sample: Sample) -> WrongBand | Loss | Skipped | None:
    try:
        if passes_checksums(sample):
            return None
        trial, excess = tried(sample)
    except Skipped as why:  # a later band may still prove a fault
        return Skipped(why.reason, why.cause, why.hint)
    return WrongBand.of(trial, excess) if excess else loss_in(trial)


def _judge_bands(samples: Sequence[Sample]) -> Fault | Loss | Skipped | None:
    found = list(map(_judge_band, samples))
    if wrong := [each for each in found if isinstance(each, WrongBand)]:
        return fault_of_bands(samples, wrong)
    skipped = next((each for each in found if isinstance(each, Skipped)), None)
    return skipped or next((each for each in found if isinstance(each, Loss)), None)


def _judge(task: _Task, memory: _Memory) -> Fault | Loss | Skipped | None:
    """Return what there is to say of one operator: None if it is right and loses no digits."""
    if draws(task.operator):
        return Skipped(Reason.RANDOM, "it draws random numbers, which are taken as given")
    try:
        case = Case.of(task.run, task.operator, task.records)
        case, computation = given_its_mask(case, task.saved_mask) or (case, computation_for(case)[1])
        samples = Sample.covering(case, computation, memory.size)
        with memory.taken(samples[0].memory(memory.size)), np.errstate(all="ignore"):
            return _judge_bands(samples) if samples[0].split else _judge_whole(samples[0])
    except DbgextError as error:  # a new one, since a traceback would keep the tensors alive
        return Skipped(
            error.reason if isinstance(error, Skipped) else Reason.NO_VALUES, error.cause, error.hint
        )


def _gaps(run: Run) -> Iterator[str]:
    """Yield each reason why the run may not be the whole of a program that finished."""
    yield from run.gaps
    parts = run.ranks.items() or [(0, run)]
    is_filtered = any(part.is_filtered for _, part in parts)
    if is_filtered:
        yield "it was recorded with a filter, so it holds a part of the program; record all of it"
    for rank, part in parts:
        status, name = (
            part.info.get("exit_status"),
            f"{part.part_kind} {rank}" if run.ranks else "the program",
        )
        if status:
            yield f"{name} ended with status {status}; mend that first"
        elif status is None and not (run.ranks or run.gaps or is_filtered):  # a pool kills its workers
            yield "the program was not seen to finish; record it with `dbgext check -- PROGRAM`"


def _skips(skipped: Sequence[tuple[_Task, Skipped]]) -> list[Skip]:
    """Group skipped operators by their reason, with those that hold back "sound" first."""
    groups: dict[tuple[Reason, str, bool], list[_Task]] = collections.defaultdict(list)
    for task, why in skipped:
        is_needed = task.reaches_result and not draws(task.operator)
        hint = why.hint or _ADVICE.get(why.reason, "")
        if is_needed:
            text = str(DbgextError(why.cause, hint))
        else:
            text = why.cause if draws(task.operator) else f"{why.cause}, and it reaches no result"
        groups[why.reason, text, is_needed].append(task)
    skips = []
    for (reason, text, is_needed), tasks in groups.items():
        ops = dict(collections.Counter(each.operator.op for each in tasks).most_common())
        skips.append(Skip(reason, text, ops, is_needed, tasks[0].records[tasks[0].operator.outputs[0]]))
    return sorted(skips, key=lambda each: (not each.is_needed, -each.count))


def _judged(
    tasks: Sequence[_Task], memory: int, progress: Callable[[int, int], None] | None
) -> list[Fault | Loss | Skipped | None]:
    shared, found = _Memory(memory), []
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a framework's, about operators that the user has already run
        try:
            for outcome in pool.map(lambda task: _judge(task, shared), tasks):
                found.append(outcome)
                if progress:
                    progress(len(found), len(tasks))
        finally:
            pool.shutdown(cancel_futures=True)
    return found


def check(
    run: Run, *, memory: int = DEFAULT_MEMORY, progress: Callable[[int, int], None] | None = None
) -> Check:
    """Judge each operator of a run, and its training. Raises DbgextError if nothing at all could be checked.

    `memory` is the most bytes to use, and `progress` is told how many operators are done, out of how many.
    """
    result = Check(run.path, {rank: part.part_kind for rank, part in run.ranks.items()}, gaps=[*_gaps(run)])
    parts: list[tuple[int | None, Run]] = [*run.ranks.items()] or [(None, run)]
    result.findings = findings_in(run)
    result.updates = max((each.number + 1 for _, part in parts for each in part.updates), default=0)
    tasks = []
    for rank, part in parts:
        records = {record.seq: record for record in part}
        wanted = wanted_tensors(part, records)
        needed, masks = leading_to(part, wanted), saved_masks(part.graph, records)
        result.nonfinite += nonfinite_results(part.graph, records, wanted, rank)
        for operator in filter(computes, part.graph):
            if (made := records[operator.outputs[0]]).phase != "setup":
                # The edges do not lead from an operator that is nested in another to that one's output.
                reaches_result = operator.call in needed or bool(made.depth)
                tasks.append(_Task(part, rank, operator, records, reaches_result, masks.get(operator.call)))
    if not tasks:
        raise DbgextError(
            f"{run.path} holds no operator to check", "record it with `dbgext run --inputs -- PROGRAM`"
        )
    outcomes = list(zip(tasks, _judged(tasks, memory, progress)))
    for task, found in outcomes:
        if isinstance(found, Fault):
            (result.faults if task.reaches_result else result.remarks).append(replace(found, rank=task.rank))
    for faults in (result.faults, result.remarks):
        faults.sort(key=lambda each: (each.record.step, each.record.seq))
    result.losses = by_line(found for _, found in outcomes if isinstance(found, Loss))
    result.skips = _skips([(task, found) for task, found in outcomes if isinstance(found, Skipped)])
    result.checked = len(tasks) - result.skipped
    if not (result.checked or result.findings or result.updates):
        advised = next((each for each in result.skips if each.reason is Reason.NO_FRAMEWORK), result.skips[0])
        raise DbgextError(f"no operator of {run.path} could be checked: {advised.why}")
    return result
