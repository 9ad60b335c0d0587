"""Judging one trial, by its exit status or against a reference run."""

from __future__ import annotations

from dbgext.analyses.bisect.culprits import BAD, GOOD, SKIP
from dbgext.analyses.bisect.variation import first_change
from dbgext.api.comparing import compare_runs
from dbgext.api.opening import open_run
from dbgext.cli.trials import SKIPPED, Execution
from dbgext.report.bisect import Outcome, change_text
from dbgext.report.diff_data import pair_fields
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.verdict.options import Options


def by_status(done: Execution) -> Outcome:
    if done.status == SKIPPED:
        return Outcome(SKIP, f"{done.ending} ({done.last_words})", str(done.log))
    return Outcome(GOOD if done.status == 0 else BAD, done.ending, str(done.log))


def by_comparison(done: Execution, reference: Run, options: Options) -> Outcome:
    """A wrong operator says the most, even if the program went on to fail."""
    if done.status in (SKIPPED, None):
        return by_status(done)
    log, run = str(done.log), str(done.run)
    try:
        result = compare_runs(open_run(done.run), reference, options)
    except DbgextError as error:
        return by_status(done) if done.status else Outcome(SKIP, error.cause, log)
    if result.first:
        return Outcome(
            BAD, f"first wrong at {change_text(result.first)}", log, run, pair_fields(result.first)
        )
    if done.status:
        return by_status(done)
    if result.incomplete:
        return Outcome(SKIP, result.incomplete[0], log, run)
    if change := first_change(result):
        return Outcome(GOOD, f"within tolerance, from {change_text(change)}", log, run, pair_fields(change))
    return Outcome(GOOD, "the results are equal" if result.remarks else "no difference at all", log, run)
