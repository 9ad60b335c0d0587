"""Comparing two long runs a few steps at a time, until the first that is not the same."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from dbgext.numerics.metrics import coarser
from dbgext.runs.by_steps import SteppedRun
from dbgext.runs.folder import is_run_folder, read_info
from dbgext.support.errors import DbgextError
from dbgext.support.log import logger
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DTYPES
from dbgext.verdict.options import Options, Settled
from dbgext.verdict.repeated_steps import Passed, RepeatedSteps
from dbgext.verdict.result import Comparison, Unlisted
from dbgext.verdict.results.rule import Outcome
from dbgext.verdict.runs import compare_records

LONG = 20_000  # records
_FEWEST_STEPS = 8
_MOST_REMARKS = 10_000
_FIRST_WINDOW = 3  # steps; the first one also builds the model, and reads the prompt
_LARGEST_WINDOW = 10_000  # records, unless two steps have more


def _numbered_like(start: Comparison, later: Comparison) -> Comparison:
    """Leave out of later operators' numbers what the model's loader did unrecorded, as at the start."""
    skipped = (
        one.actual_record.operator_number - one.number for one in start.pairs if one.number is not None
    )
    count = max(skipped, default=0)
    for pair in later.pairs:
        pair.number = None if pair.actual_record.call is None else pair.actual_record.call - count
    return later


class _Walk:
    def __init__(self, ours: SteppedRun, theirs: SteppedRun, options: Options) -> None:
        self._runs, self._options, self._steps = (ours, theirs), options, theirs.steps
        self._repeated = RepeatedSteps()
        self._settled = Settled(0, 0.0, DTYPES["float64"])
        self._unlisted = Unlisted()
        self._worst: Outcome | None = None  # among the unlisted results

    def _judge(self, first: int, last: int) -> Comparison:
        """Compare some steps, given by their places, in full. The step before shows how noisy they start."""
        start, end = self._steps[max(first - 1, 0)], self._steps[last]
        settled = self._settled._replace(until=self._steps[first])
        options = replace(self._options, settled=settled if first else None, progress=lambda *_: None)
        result = compare_records(self._runs[0].window(start, end), self._runs[1].window(start, end), options)
        if result.same:
            steps = self._steps[first : last + 1]
            self._repeated.learn(
                result, {each: (self._runs[0].raw(each), self._runs[1].raw(each)) for each in steps}
            )
            floats = [each for each in result.pairs if each.same and each.allowed and each.allowed.dtype.eps]
            types = (each.allowed.dtype for each in floats if each.allowed)
            level = max([settled.level, *(each.error for each in floats if not each.excuse)])
            self._settled = Settled(0, level, functools.reduce(coarser, types, settled.narrowest))
        return result

    def _count(self, passed: Passed) -> None:
        pairs, results, error = self._unlisted
        self._unlisted = Unlisted(
            pairs + passed.pairs, results + len(passed.results), max(error, passed.error)
        )
        known = [*passed.results, *filter(None, [self._worst])]
        self._worst = max(known, key=lambda each: each.error or 0, default=None)

    def _count_judged(self, result: Comparison, first: int, last: int) -> None:
        steps = range(self._steps[first], self._steps[last] + 1)
        errors = [each.error for each in result.pairs if each.actual_record.step in steps]
        self._count(
            Passed(
                len(errors), [each for each in result.results if each.step in steps], max(errors, default=0)
            )
        )

    def _ended_at(self, result: Comparison, first: int, last: int) -> Comparison:
        steps, rest = self._steps, len(self._steps) - 1 - last
        texts = [f"the {counted(first, 'step')} before step {steps[first]} agree"] * bool(first)
        texts += [f"the {counted(rest, 'step')} after step {steps[last]} were not compared"] * bool(rest)
        result.remarks.insert(0, ", and ".join(texts))
        return result

    def compare(self) -> Comparison:
        shown, count = self._judge(0, _FIRST_WINDOW - 1), len(self._steps)
        if not shown.same:
            return self._ended_at(shown, 0, _FIRST_WINDOW - 1)
        at, length = _FIRST_WINDOW, 2
        while at < count:
            self._options.progress(
                "comparing", self._runs[1].size_of(0, at - 1), self._runs[1].size_of(0, count - 1)
            )
            step = self._steps[at]
            if passed := self._repeated.judge(step, (self._runs[0].raw(step), self._runs[1].raw(step))):
                self._count(passed)
                at, length = at + 1, 2
                continue
            last = min(at + length, count) - 1
            if not (result := self._judge(at, last)).same:
                return self._ended_at(_numbered_like(shown, result), at, last)
            self._count_judged(result, at, last)
            shown.remarks = list(dict.fromkeys([*shown.remarks, *result.remarks]))[:_MOST_REMARKS]
            if 2 * self._runs[1].size_of(at, last) <= _LARGEST_WINDOW:
                length *= 2
            at = last + 1
        shown.results += filter(None, [self._worst])
        shown.unlisted = self._unlisted._replace(results=self._unlisted.results - bool(self._worst))
        return shown


def _is_long(folder: Path) -> bool:
    records = read_info(folder)[0].get("records") if folder.is_dir() and is_run_folder(folder) else None
    return isinstance(records, int) and records > LONG


def compare_long_runs(actual: Path, reference: Path, options: Options) -> Comparison | None:
    """Return None unless both are long, complete runs with a graph, the same steps and no gradients."""
    if options.concerns_operators or not (_is_long(actual) and _is_long(reference)):
        return None
    try:
        ours, theirs = runs = SteppedRun(actual), SteppedRun(reference)
        is_alike = ours.steps == theirs.steps and ours.info.get("exit_status") == theirs.info.get(
            "exit_status"
        )
        are_plain = all(each.info.get("operator_lines") and not each.has_gradients for each in runs)
        if is_alike and are_plain and len(ours.steps) >= _FEWEST_STEPS:
            return _Walk(ours, theirs, options).compare()
    except (DbgextError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        logger(__name__).exception("the runs cannot be read step by step")  # reading them whole says why
    return None
