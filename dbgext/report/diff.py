"""The comparison of two runs, as a short text that leads with the answer."""

from __future__ import annotations

import math
from difflib import SequenceMatcher

from dbgext.report.kernels import kernel_headline, kernel_rows
from dbgext.report.layers import layer_lines
from dbgext.report.pair import diagnosis_rows, metric_rows, pair_text, rounded_up, rows_text, types_text
from dbgext.report.source import stack_lines, stack_of
from dbgext.support.errors import printable
from dbgext.support.wording import MOST_LISTED, counted, finite, first_few
from dbgext.vendors.infinitrain.log import MD5
from dbgext.verdict.accounting import LEADS_TO_A_PAIR, NOTHING_NEW
from dbgext.verdict.environment import Difference
from dbgext.verdict.pairing.links import OUTSIDE_THE_MODEL
from dbgext.verdict.result import HARMLESS, INHERITED, Comparison, Outputs, Pair

_MOST_DIFFERENCES = 8
_LONGEST_ARGUMENTS = 240
_NEAR_MISS = 0.05  # beyond this relative L2 error, a tolerance that passes is no advice


def place_text(pair: Pair) -> str:
    """Such as "operator 41, fused_conv2d, model.py:88"."""
    record = pair.actual_record
    parts = [
        None if pair.rank is None else f"rank {pair.rank}",
        f"step {record.step}" if record.step else None,
        "the model's input"
        if record.op == "input"
        else f"operator {record.operator_number if pair.number is None else pair.number}",
        None if record.title == "input" else record.title,
        record.source,
    ]
    return ", ".join(filter(None, parts))


def error_text(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "unbounded"


def absence_text(pair: Pair) -> str:
    record, reason = pair.actual_record, pair.reason
    which = "actual run" if reason and reason.kind == "extra" else "reference"
    what = f"step {record.step}" if reason and reason.name == "step" else record.title
    return ", ".join(filter(None, (f"only the {which} has {what}", record.called_from or record.source)))


def reason_rows(pair: Pair) -> list[tuple[str, str]]:
    return [("reason", pair.reason.text)] if pair.reason else []


def outputs_text(outputs: Outputs) -> str:
    if outputs.agree is None:
        return "the model's outputs were not compared"
    subject = "the model's outputs" if outputs.is_marked else "the last tensors"
    error = f"; relative L2 {error_text(outputs.error)} in {outputs.name}" if outputs.error else " exactly"
    return f"{subject} {'agree' if outputs.agree else 'differ'}{error}"


def headline(result: Comparison) -> str:
    if result.pairs[0].basis == "kernel":
        return kernel_headline(result)
    if result.first and result.first.basis == "absent":
        return f"different: {absence_text(result.first)}"
    if result.first:
        return f"different: first wrong at {place_text(result.first)}"
    if result.incomplete:
        return f"inconclusive: no compared tensor is wrong, but {result.incomplete[0]}"
    pairs = counted(len(result.pairs), "pair")
    if any(pair.basis == "statistics" for pair in result.pairs):
        return f"same: as far as statistics show, in {pairs}"
    if any(pair.basis == "hash" and (pair.actual_record.hash or "").startswith(MD5) for pair in result.pairs):
        return f"same: as far as MD5 hashes show, in {pairs}"
    worst = max(
        (pair for pair in result.pairs if pair.same), key=lambda pair: 0 if pair.excuse else pair.error
    )
    if worst.excuse or not worst.error:
        return (
            f"same: {pairs}, with no difference at all"
            if not any(pair.error for pair in result.pairs)
            else f"same: {pairs}"
        )
    largest = f"the largest relative L2 error is {error_text(worst.error)}, in {worst.actual}"
    return f"same: {pairs} within tolerance; {largest}"


def _inputs_text(pair: Pair, result: Comparison) -> str:
    record = pair.actual_record
    if record.role == "input":
        return "the error came in from outside: check preprocessing and weights"
    if pair.reason and pair.reason.kind in ("weights", "input", "extra", "missing"):
        return f"the relative L2 error of what reached it was {error_text(pair.error_before)}"
    if pair.edges_agreed:
        error = error_text(pair.error_before)
        return f"its inputs agreed, to a relative L2 error of {error}, so this operator made the error"
    if pair.inputs and all(given.same for given in pair.inputs):
        inputs = "inputs" if len(pair.inputs) > 1 else "input"
        if pair.has_all_inputs:
            return f"its {inputs} agreed, so this operator made the error"
        return f"its {inputs} agreed, apart from some that could not be compared"
    earlier = [other for other in result.pairs[: result.pairs.index(pair)] if other.rank == pair.rank]
    if not earlier:
        return "nothing was compared before it"
    agreed = sum(other.same for other in earlier)
    return (
        f"{counted(agreed, 'earlier pair')} agreed; the relative L2 error was {error_text(pair.error_before)}"
    )


def suspect_rows(pair: Pair, result: Comparison) -> list[tuple[str, str]]:
    """All that is known about a pair that is wrong."""
    if pair.basis == "kernel":
        return kernel_rows(pair, result)
    ours, theirs = pair.actual_record, pair.reference_record
    if pair.basis == "absent":
        return [*reason_rows(pair), ("tensor", types_text(pair.result))]
    rows = [*reason_rows(pair), *diagnosis_rows(pair.result), ("before it", _inputs_text(pair, result))]
    if ours.forward:
        rows.append(("backward of", ", ".join(filter(None, (ours.forward, ours.forward_source)))))
    rows += [("called from", ours.called_from)] if ours.called_from else []
    rows += [("note", remark) for remark in pair.remarks] + _arguments_rows(pair, result)
    rows += [("first wrong token", f"position {pair.token}")] if pair.token else []
    rows.append(("paired with", ", ".join(filter(None, (theirs.name, theirs.source)))))
    if result.is_across_runtimes and theirs.called_from:
        rows.append(("", f"called from {theirs.called_from}"))
    if (ours.implementation or theirs.implementation) and not result.is_across_runtimes:
        kernels = dict.fromkeys(record.implementation or "unknown" for record in (ours, theirs))
        rows.append(("kernel", " against ".join(kernels)))
    elif ours.implementation:
        rows.append(("kernel", ours.implementation))
    rows.append(("tensor", types_text(pair.result)))
    if ours.file and theirs.file:
        rows.append(("files", " against ".join(dict.fromkeys((ours.file, theirs.file)))))
    return rows + (metric_rows(pair.result) if pair.basis == "values" else [])


def passing_tolerance(result: Comparison) -> tuple[float | None, float | None]:
    """The smallest --atol, and the smallest --rtol, with which every pair passes. None where none does."""
    atol = rtol = 0.0
    has_rtol = True
    evidence_only = {given for pair in result.pairs for given in pair.inputs}
    for pair in (pair for pair in result.pairs if pair not in evidence_only):
        metrics = pair.result.metrics
        if pair.error == math.inf and (metrics is None or metrics.nonfinite_mismatches or metrics.identical):
            return None, None
        if metrics:
            if metrics.mask is not None:  # its elements were not measured
                return None, None
            atol, rtol = max(atol, metrics.abs_error), max(rtol, metrics.rel_error)
            has_rtol &= pair.basis == "values" and not metrics.differs_at_zero
    return finite(rounded_up(atol)), finite(rounded_up(rtol)) if has_rtol else None


def _unshared_words(text: str, other: str) -> str:
    """Two long command lines mostly differ in a few words, which cutting them short would lose."""
    words, parts = text.split(" "), []
    for change, start, stop, _, _ in SequenceMatcher(None, words[:500], other.split(" ")[:500]).get_opcodes():
        parts += ["..."] if change == "equal" else words[start:stop]
    return " ".join(parts)


def difference_text(difference: Difference) -> str:
    what, actual, reference = difference
    if what == "command" and actual and reference and len(actual + reference) > 80:
        actual, reference = _unshared_words(actual, reference), _unshared_words(reference, actual)
    return f"{what}: {actual or 'none'} against {reference or 'none'}"


def _listed(label: str, texts: list[str], most: int = MOST_LISTED) -> list[tuple[str, str]]:
    shown = texts[:most] + ([f"and {len(texts) - most:,} more"] if len(texts) > most else [])
    return [("" if place else label, text) for place, text in enumerate(shown)]


def _jump_text(pair: Pair) -> str:
    jump = f"relative L2 {error_text(pair.error_before)} to {error_text(pair.error)}"
    return f"{place_text(pair)}: {jump}" + (f" ({pair.cause})" if pair.cause else "")


def _unmatched_texts(result: Comparison) -> list[str]:
    texts = []
    for side in ("actual", "reference"):
        items = [item for item in result.unmatched if item.side == side]
        if passed := sum(item.reason in (LEADS_TO_A_PAIR, NOTHING_NEW) for item in items):
            texts.append(f"{passed:,} in the {side} run: on the way to a compared tensor, or nothing new")
        for label, is_outside in (("", False), (" lie outside the model, and are not judged", True)):
            rest = (item for item in items if item.reason not in (LEADS_TO_A_PAIR, NOTHING_NEW))
            if names := [item.name for item in rest if (item.reason == OUTSIDE_THE_MODEL) == is_outside]:
                texts.append(
                    f"{len(names):,} in the {side} run{label}: {first_few(list(dict.fromkeys(names)))}"
                )
    return texts


def _is_near_miss(result: Comparison, first: Pair, atol: float) -> bool:
    """Whether a looser tolerance is worth offering: it would still mean something, and no reason is known."""
    is_small = first.result.metrics is not None and atol < _NEAR_MISS * first.result.metrics.scale
    is_explained = first.reason is not None and first.reason.kind != "kernel"
    return is_small and not is_explained and max(pair.error for pair in result.pairs) < _NEAR_MISS


def _arguments_rows(pair: Pair, result: Comparison) -> list[tuple[str, str]]:
    """Where the other runtime names them differently, the reader can still check them."""
    if pair.reason or not result.is_across_runtimes:
        return []
    texts = (", ".join(f"{name}={value}" for name, value in each.items()) for each in pair.arguments)
    labels = "arguments", "the reference's"
    return [(label, text[:_LONGEST_ARGUMENTS]) for label, text in zip(labels, texts) if text]


def overview_rows(result: Comparison) -> list[tuple[str, str]]:
    """What concerns the runs as a whole."""
    rows = [] if result.pairs[0].basis == "kernel" else [("outputs", outputs_text(result.outputs))]
    if result.first and result.first.basis not in ("kernel", "absent") and (largest := result.largest_jump):
        inherited = sum(pair.status == INHERITED for pair in result.pairs)
        counts = f"{sum(pair.same for pair in result.pairs):,} agree, {len(result.origins):,} made an error"
        rows.append(("pairs", f"{counts}, {inherited:,} inherited one"))
        rows.append(
            (
                "largest jump",
                "at the first wrong operator" if largest is result.first else _jump_text(largest),
            )
        )
        rows += _listed(
            "other jumps",
            [_jump_text(pair) for pair in result.distinct_origins[1:] if pair is not largest],
            3,
        )
        atol, rtol = passing_tolerance(result)
        if atol is not None and _is_near_miss(result, result.first, atol):
            other = f", or --rtol {rtol:g}" if rtol and rtol < _NEAR_MISS else ""
            rows.append(("all would pass", f"with --atol {atol:g}{other}"))
    rows += _listed("incomplete", result.incomplete)
    rows += _listed("unmatched", _unmatched_texts(result))
    notes = list(result.notes)
    if harmless := [pair for pair in result.pairs if pair.status == HARMLESS]:
        notes.append(
            f"{counted(len(harmless), 'input')} differed with no effect, first '{harmless[0].actual}'"
        )
    if excused := [pair for pair in result.pairs if pair.excuse]:
        first = f"first '{excused[0].actual}': {excused[0].excuse}"
        notes.append(f"{counted(len(excused), 'pair')} passed out of tolerance, {first}")
    return rows + _listed("note", notes)


def comparison_text(result: Comparison, is_coloured: bool = False) -> str:
    if result.is_lone_pair:
        return pair_text(result.pairs[0].result, result.actual_path, result.reference_path)
    lines = [printable(headline(result))]
    if result.first:
        lines += [
            *rows_text([row for row in suspect_rows(result.first, result) if row[0] != "would pass with"]),
            "",
        ]
        stack = result.first.stack or stack_of(result.first.actual_record)
        if result.is_across_runtimes and len({pair.source for pair in result.pairs} - {None}) <= 1:
            stack = stack_of(result.first.reference_record) or stack  # `session.run` tells the user nothing
        if any(line.code for line in stack):
            lines += [*stack_lines(stack, is_coloured), ""]
    if result.is_by_layer:
        lines += [*layer_lines(result), ""]
    # That two runtimes load different libraries is no news.
    shown = (each for each in result.environment if all(each) or not result.is_across_runtimes)
    differences = [difference_text(difference)[:200] for difference in shown]
    lines += rows_text(overview_rows(result) + _listed("environment", differences, _MOST_DIFFERENCES))
    return "\n".join(lines).rstrip()
