"""Error by token."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from dbgext.report.diff import error_text
from dbgext.report.pages.charts import Chart, Sample, chart_of
from dbgext.report.pages.marks import Mark
from dbgext.verdict.blame.tokens import are_wrong, errors_by_token
from dbgext.verdict.result import SAME, Pair
from dbgext.verdict.side import Side

_MOST_STEPS = 256


def _in_other_steps(pair: Pair, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """The same call of each other step."""
    steps = collections.defaultdict(list)
    for each in pairs:
        if (each.actual, each.op) == (pair.actual, pair.op):
            steps[each.actual_record.step].append(each)
    own = steps.pop(pair.actual_record.step)
    return (calls[own.index(pair)] for calls in list(steps.values())[:_MOST_STEPS] if len(calls) == len(own))


def token_chart(pair: Pair, pairs: Sequence[Pair], ours: Side, theirs: Side) -> Chart | None:
    """A decoder makes one token in each step, so other steps fill in the positions that this one lacks."""
    samples: dict[int, Sample] = {}
    for each in (pair, *_in_other_steps(pair, pairs)):
        found = errors_by_token(each, ours, theirs)
        if found is None or found[0] in samples:
            break
        start, errors = found
        for at, (error, is_wrong) in enumerate(zip(errors.tolist(), are_wrong(each, errors)), start):
            mark = Mark(each.status if is_wrong else SAME, error_text(error), error)
            samples.setdefault(at, Sample(at, f"position {at}", mark, error))
    return chart_of([samples[at] for at in sorted(samples)])
