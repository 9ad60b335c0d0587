"""The comparison of two checkpoints, as a list of the weights that are wrong."""

from __future__ import annotations

from dbgext.report.pair import rows_text
from dbgext.support.errors import printable
from dbgext.support.wording import counted
from dbgext.verdict.result import Comparison, Pair

_MOST_IN_BRIEF = 8


def checkpoint_headline(result: Comparison) -> str:
    weights = len({each.reference for each in result.pairs})
    if result.first:
        wrong = len({each.reference for each in result.pairs if not each.same})
        verb = "is" if wrong == 1 else "are"
        return f"different: {wrong:,} of {counted(weights, 'weight')} {verb} wrong or missing"
    if result.incomplete:
        return f"inconclusive: {result.incomplete[0]}"
    largest = max(each.error for each in result.pairs)
    closeness = f"to a relative L2 error of {largest:.2g}" if largest else "with equal values"
    return f"same: {counted(weights, 'weight')}, {closeness}"


def _fault_text(pair: Pair) -> str:
    name = pair.actual + f" (for {pair.reference})" * (pair.actual != pair.reference)
    return f"{name}: {pair.reason.text}" if pair.reason and pair.reason.kind != "missing" else name


def checkpoint_text(result: Comparison, is_verbose: bool) -> str:
    wrong = [each for each in result.pairs if not each.same]
    shown = wrong if is_verbose else wrong[:_MOST_IN_BRIEF]
    rows = [("missing" if each.basis == "absent" else "wrong", _fault_text(each)) for each in shown]
    rows += [("", f"and {len(wrong) - len(shown):,} more, which --verbose lists")] * (len(shown) < len(wrong))
    rows += [("incomplete", each) for each in result.incomplete[not result.first :]]
    rows += [("remark", each) for each in result.remarks] + [("note", each) for each in result.notes]
    if is_verbose:
        rows += [(f"only in {each.side}", each.name) for each in result.unmatched]
    return "\n".join([printable(checkpoint_headline(result)), *rows_text(rows)])
