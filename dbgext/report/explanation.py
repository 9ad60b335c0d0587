"""Why one tensor passed or failed."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from dbgext.report.diff import error_text, place_text, reason_rows
from dbgext.report.pair import diagnosis_rows, metric_rows, rows_text, types_text
from dbgext.support.errors import DbgextError, printable
from dbgext.verdict.options import pattern_matches
from dbgext.verdict.result import HARMLESS, INHERITED, ORIGIN, SAME, Comparison, Pair

_MOST_EXPLAINED = 10
_OUTCOMES = {
    SAME: "passed",
    ORIGIN: "failed, and the error was made here",
    INHERITED: "failed, with an error that was made earlier",
    HARMLESS: "differs, but its operator's result does not",
}


def _pair_lines(pair: Pair) -> Iterator[str]:
    yield printable(f"{place_text(pair)}: {_OUTCOMES[pair.status]}")
    rows = reason_rows(pair)
    if pair.basis != "absent":
        rows += [("paired with", pair.reference), ("tensor", types_text(pair.result))]
        rows.append(("its error", f"{error_text(pair.error)}, by {pair.basis}"))
    if allowed := pair.allowed:
        rows.append(("error before it", error_text(allowed.error_before)))
        rows.append(("allowed", f"{error_text(allowed.allowance.level)}, because {allowed.why}"))
    rows += [("passed since", pair.excuse)] if pair.excuse else []
    rows += [("note", remark) for remark in pair.remarks]
    if pair.basis == "values":
        rows += diagnosis_rows(pair.result) + metric_rows(pair.result)
    yield from rows_text(rows)


def explanation_text(result: Comparison, pattern: str) -> str:
    """For each tensor of either run whose name or operator matches."""
    blocks = [
        list(_pair_lines(pair))
        for pair in result.pairs
        if pattern_matches(pattern, pair.actual_record) or pattern_matches(pattern, pair.reference_record)
    ]
    blocks += [
        [
            printable(
                f"{item.name}, step {item.record.step} of the {item.side} run: not compared: {item.reason}"
            )
        ]
        for item in result.unmatched
        if pattern_matches(pattern, item.record)
    ]
    if not blocks:
        close = difflib.get_close_matches(pattern[:200], [pair.actual for pair in result.pairs[:5000]], 1)
        hint = f"did you mean '{close[0]}'?" if close else "list the names with `dbgext show`"
        raise DbgextError(f"--explain '{pattern}' matches no tensor that is judged", hint)
    more = [[f"and {len(blocks) - _MOST_EXPLAINED:,} more"]] if len(blocks) > _MOST_EXPLAINED else []
    return "\n\n".join("\n".join(block) for block in blocks[:_MOST_EXPLAINED] + more)
