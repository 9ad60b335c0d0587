"""Record a program several times, and name the first operator that varies.

It tells noise, such as sums in another order, from a fault. After a fault, three more runs
with one thread and a filled heap tell a race from uninitialised memory.

examples:
  dbgext repeat -- python infer.py
  dbgext repeat -n 20 --step 0:2 -- python train.py

exit status: 0 stable, 1 varies, 2 trouble. Variation within --atol, --rtol or --cosine is stable.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import NamedTuple

from dbgext.analyses.bisect.variation import (
    begins_with_atomics,
    draws_random_numbers,
    first_change,
    is_from_outside,
    path_difference,
    position,
)
from dbgext.api.comparing import compare_runs
from dbgext.api.opening import open_run
from dbgext.cli.trial_folder import new_folder
from dbgext.cli.trials import (
    SKIPPED,
    Execution,
    Runner,
    Settings,
    add_trial_flags,
    checked_program,
    say,
    thread_settings,
    tolerance_of,
)
from dbgext.debugger.commands.trace_options import attach_view_flags
from dbgext.report.bisect import change_text
from dbgext.report.repeat import FAULT, NOISE, STABLE, Repetition, repetition_json, repetition_text
from dbgext.report.source import wants_colour
from dbgext.runs.nonfinite import describe_record
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.verdict.result import Comparison, Pair

# glibc fills new blocks with the complement. As float32 these give 0.75 and 3.0, which no clamp hides.
_HEAP_FILL, _OTHER_HEAP_FILL = 0xC0, 0xBF

prepare = attach_view_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dbgext repeat [-n N] [options] -- PROGRAM ARGS..."
    parser.add_argument("-n", type=int, default=5, metavar="N", help="how many runs (default: 5)")
    add_trial_flags(parser, "repeat")


class _Variation(NamedTuple):
    pair: Pair
    comparison: Comparison
    done: Execution

    @property
    def precedence(self) -> tuple[bool, tuple[int, int]]:
        """A fault comes before any noise."""
        return self.pair is not self.comparison.first, position(self.pair)


def _calm_settings(fill: int) -> Settings:
    """One thread and a known heap. Blocks from glibc's thread cache would not be filled."""
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]))
    return {**thread_settings(1), "MALLOC_PERTURB_": str(fill), "GLIBC_TUNABLES": tunables}


class _Repeater:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._program = checked_program(arguments)
        self._options = tolerance_of(arguments)
        folder = new_folder(arguments.output, "repeat")
        self._runner = Runner(folder, arguments)
        self._result = Repetition(arguments.n, str(folder))
        self._earliest: _Variation | None = None
        self._faulty = self._changed = 0
        self._oddities: list[str] = []  # differences that are not in any tensor
        self._gaps: list[str] = []
        self._atomics: Record | None = None

    def _record(self, label: str, settings: Settings) -> tuple[Execution, Run]:
        done = self._runner.execute(self._program, settings, is_traced=True)
        if done.status is None:
            raise DbgextError(f"{label} ran out of time", f"see {done.log}, or raise --timeout")
        if done.status == SKIPPED:
            raise DbgextError(f"{label} could not be recorded ({done.last_words})", f"see {done.log}")
        say(f"{label}: {done.ending}")
        return done, open_run(done.run)

    def _keep_if_earliest(self, variation: _Variation) -> None:
        if self._earliest is None or variation.precedence < self._earliest.precedence:
            if self._earliest:
                self._earliest.done.discard_run()
            self._earliest = variation
        else:
            variation.done.discard_run()

    def _repeat_once(self, number: int, first: Execution, reference: Run) -> None:
        done, run = self._record(f"run {number} of {self._result.runs}", {})
        if done.status != first.status:
            oddity: str | None = f"{done.ending}, against {first.ending}"
        else:
            oddity = path_difference(run, reference) if run.complete and reference.complete else None
        self._oddities += [f"run {number}: {oddity}"] if oddity else []
        try:
            comparison = compare_runs(run, reference, self._options)
        except DbgextError:
            if not oddity:
                raise
            self._faulty += 1
            return
        self._gaps += comparison.incomplete
        self._atomics = self._atomics or begins_with_atomics(run, reference)
        pair = comparison.first or first_change(comparison)
        self._faulty += bool(comparison.first or oddity)
        self._changed += pair is not None
        if pair:
            self._keep_if_earliest(_Variation(pair, comparison, done))
        elif not oddity:
            done.discard_run()

    def _experiment(self, fault: Pair) -> str:
        """Take away the threads and the heap's history, then vary the heap alone."""
        made = []
        try:
            for fill in (_HEAP_FILL, _HEAP_FILL, _OTHER_HEAP_FILL):
                made.append(self._record(f"one thread, heap fill {fill:#x}", _calm_settings(fill)))
            alike, refilled = (compare_runs(run, made[0][1], self._options) for _, run in made[1:])
        except DbgextError as error:
            self._result.notes.append(f"the runs with one thread failed: {error.cause}")
            return "unknown"
        finally:
            for done, _ in made:
                done.discard_run()
        if not all(pair.same for pair in alike.pairs if position(pair) <= position(fault)):
            return "unknown"
        if refilled.first and refilled.first.actual == fault.actual:
            return "uninitialised"
        return "race" if alike.same and refilled.same else "unknown"

    def _explain_fault(self, fault: Pair, comparison: Comparison) -> None:
        result = self._result
        if is_from_outside(fault) or draws_random_numbers(fault):
            result.suspect = "input" if is_from_outside(fault) else "random"
            return
        result.suspect = self._experiment(fault)
        if result.suspect == "race" and self._faulty < result.runs - 1:
            result.notes.append("the fault is not in every run, so those three may have agreed by luck")
        if (noise := first_change(comparison)) and position(noise) < position(fault):
            result.notes.append(f"rounding varies earlier, from {change_text(noise)}, and may have grown")
        if result.suspect == "unknown" and fault.actual_record.device:
            result.notes.append("on a GPU, also suspect a missing wait between streams, or unwritten memory")
        if fault.cause == "precision":
            result.notes.append("the error is small, so a long or cancelling sum may have been reordered")

    def repeat(self) -> Repetition:
        result = self._result
        first, reference = self._record(f"run 1 of {result.runs}", {})
        if not (reference.records or reference.ranks):
            raise DbgextError(f"no operator was recorded ({first.ending})", f"see {first.log}")
        for number in range(2, result.runs + 1):
            self._repeat_once(number, first, reference)
        if self._gaps and not self._faulty:
            raise DbgextError(f"no fault was seen, but {self._gaps[0]}", "leave that part out with --step")
        result.notes += self._oddities or self._gaps[:1]
        if first.status and not self._oddities:
            result.notes.append(f"every run failed alike: {first.ending}")
        earliest = self._earliest
        if self._faulty:
            result.verdict, result.differing = FAULT, self._faulty
            if earliest and earliest.comparison.first:
                result.first, result.comparison = earliest.pair, earliest.comparison
                self._explain_fault(earliest.pair, earliest.comparison)
        elif earliest and self._options.override:
            result.notes.append(f"they vary within your tolerance, from {change_text(earliest.pair)}")
        elif earliest:
            result.verdict, result.differing = NOISE, self._changed
            result.first, result.comparison = earliest.pair, earliest.comparison
            result.suspect = "atomics" if self._atomics else "reordering"
            result.notes += (
                [f"the first bits change in {describe_record(self._atomics)}"] if self._atomics else []
            )
        return result


def execute(arguments: argparse.Namespace) -> int:
    if arguments.n < 2:
        raise DbgextError(f"-n {arguments.n} leaves nothing to compare", "give 2 or more")
    result = _Repeater(arguments).repeat()
    print(repetition_json(result) if arguments.json else repetition_text(result, wants_colour(sys.stdout)))
    return 0 if result.verdict == STABLE else 1
