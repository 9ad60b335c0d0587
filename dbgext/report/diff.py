"""The comparison of two runs, as a short text that leads with the answer."""

from __future__ import annotations

import math
from difflib import SequenceMatcher

from dbgext.report.checkpoints import checkpoint_headline, checkpoint_text
from dbgext.report.kernels import kernel_headline, kernel_rows
from dbgext.report.layers import layer_lines
from dbgext.report.more_values import lines_for_values
from dbgext.report.pair import diagnosis_rows, metric_rows, pair_text, rounded_up, rows_text, types_text
from dbgext.report.source import stack_lines, stack_of
from dbgext.support.errors import printable
from dbgext.support.wording import MOST_LISTED, counted, finite, first_few
from dbgext.vendors.infinitrain.log import MD5
from dbgext.verdict.environment import Difference
from dbgext.verdict.notes import LEADS_TO_A_PAIR
from dbgext.verdict.result import HARMLESS, INHERITED, Comparison, Pair
from dbgext.verdict.results.rule import label_of
from dbgext.verdict.training_summary import BACKWARD, BETWEEN, EVALUATION, FORWARD, OPTIMIZER, Training

_STAGES = {
    FORWARD: "{} goes wrong in the data, the forward pass or the loss",
    BACKWARD: "{} goes wrong in the backward pass",
    BETWEEN: "{} goes wrong between the backward pass and the step",
    OPTIMIZER: "{} goes wrong in the optimiser",
    EVALUATION: "the updates agree, but what is computed after {} does not",
}
_MOST_DIFFERENCES = 8
_MOST_IN_BRIEF = 2  # of other origins, and of remarks
_LEAST_SHARE = 0.005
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
    record, kind = pair.actual_record, pair.reason and pair.reason.name
    what = f"step {record.step}" if kind == "step" else f"the {kind} {record.title}"
    return ", ".join(filter(None, (f"only the reference has {what}", record.called_from or record.source)))


def reason_rows(pair: Pair) -> list[tuple[str, str]]:
    return [("reason", pair.reason.text)] if pair.reason else []


def _summary_in(pair: Pair) -> str | None:
    """Return what another tool kept in place of a tensor's values."""
    if pair.basis == "statistics" and not pair.actual_record.sketch:
        return "statistics"
    return "digits and sums" if pair.basis == "digits" else None


def _summaries_in(result: Comparison) -> str | None:
    kinds = set(map(_summary_in, result.pairs))
    return kinds.pop() if len(kinds) == 1 else None


def results_text(result: Comparison) -> str:
    """Return a sentence on the result that is furthest off, and on how many agree."""
    worst, count = result.worst_result, len(result.results) + result.unlisted.results
    assert worst
    name = label_of(worst.kind, worst.name)
    if worst.update is not None:
        name = f"the {worst.kind} of {worst.name} in update {worst.update}"
    elif worst.step:
        name += f" in step {worst.step}"
    if worst.error is not None and (shown := _summaries_in(result)):  # they give no error of the whole
        return f"the {shown} of {name} {'agree' if worst.agree else 'differ'}"
    allowed = f", where rounding allows {error_text(worst.allowed)}" if worst.allowed else ""
    if worst.agree:
        subject = f"all {count:,} agree" if count > 1 else f"{name} agrees"
        if not worst.error:
            is_exact = not any(each.error for each in result.results)
            return subject + " exactly" * (is_exact and all(each.is_whole for each in result.pairs))
        return f"{subject},{f' {name}' * (count > 1)} to a relative L2 error of {error_text(worst.error)}"
    wrong = f"{sum(not each.agree for each in result.results):,} of {count:,} differ; " if count > 1 else ""
    if worst.error is None:
        return f"{wrong}{name} is missing"
    if math.isinf(worst.error):
        return f"{wrong}{name} differs in its shape, its NaNs or its infinities"
    is_local = worst.allowed and worst.error <= worst.allowed
    return f"{wrong}{name} differs by a relative L2 error of {error_text(worst.error)}" + (
        ", which lies in a few elements" if is_local else allowed
    )


def stage_text(training: Training) -> str:
    return _STAGES[training.stage or ""].format(
        f"update {training.update}" if training.has_optimiser else "the gradient"
    )


def headline(result: Comparison) -> str:
    if result.is_by_weight:
        return checkpoint_headline(result)
    if result.pairs[0].basis == "kernel":
        return kernel_headline(result)
    if result.first and result.first.basis == "absent":
        return f"different: {absence_text(result.first)}"
    if result.first and result.training:
        return f"different: {stage_text(result.training)}, at {place_text(result.first)}"
    if result.first:
        return f"different: first wrong at {place_text(result.first)}"
    if result.incomplete:
        return f"inconclusive: {result.incomplete[0]}"
    if result.training and not result.training.has_optimiser:
        return "same: the accumulated gradients agree"
    if result.training and (drifted := result.training.drifted_from) is not None:
        agreeing = counted(sum(each.update < drifted for each in result.training.updates), "update")
        return f"same: after {agreeing} with no fault, the runs merely drift apart"
    if result.training:
        return f"same: the gradients and steps of {counted(len(result.training.updates), 'update')} agree"
    pairs = counted(len(result.pairs) + result.unlisted.pairs, "pair")
    if result.pairs[0].basis == "digits":
        return f"same: as far as the log's digits and sums show, in {pairs}"
    if any(pair.basis == "statistics" and not pair.actual_record.sketch for pair in result.pairs):
        return f"same: as far as statistics show, in {pairs}"
    if any(pair.basis == "hash" and (pair.actual_record.hash or "").startswith(MD5) for pair in result.pairs):
        return f"same: as far as MD5 hashes show, in {pairs}"
    is_exact = not (result.unmatched or result.unlisted.error or any(pair.error for pair in result.pairs))
    return f"same: {pairs}, with no difference at all" if is_exact else f"same: {pairs} within tolerance"


def _error_text(pair: Pair) -> str:
    """Return how large the error is, and what is known of the inputs."""
    own = f"relative L2 {error_text(pair.error)}" if math.isfinite(pair.error) else ""
    if (shown := _summary_in(pair)) and own:
        own = f"{error_text(pair.error)} of the size of its {shown}"
    own += f", from token {pair.token} on" if pair.token else ""
    before = error_text(pair.error_before)
    if pair.actual_record.role == "input":
        is_placed = pair.reason and pair.reason.kind in ("race", "untraced")
        inputs = "" if is_placed else "it came in from outside: check preprocessing and weights"
    elif pair.inputs_agreed and shown:
        inputs = f"its inputs' {shown} agreed"
    elif pair.inputs_agreed:
        inputs = f"its inputs agreed, to {before}" if pair.error_before else "its inputs agreed"
    elif pair.error_before:
        inputs = f"{before} in the compared tensors before it"
    else:
        inputs = ""
    return "; ".join(filter(None, (own, inputs)))


def _brief_rows(pair: Pair, result: Comparison) -> list[tuple[str, str]]:
    """What a reader needs first about a pair that is wrong."""
    ours, theirs = pair.actual_record, pair.their_culprit or pair.reference_record
    is_told = pair.reason is not None and pair.reason.kind not in ("kernel", "strides")
    rows = reason_rows(pair) + ([("place", ours.unseen_write)] if ours.unseen_write else [])
    backward_of = [("backward of", ", ".join(filter(None, (ours.forward, ours.forward_source))))]
    if result.training and not pair.allowed:  # its error was measured in a gradient or an update
        return rows + backward_of * bool(ours.forward)
    if not is_told or pair.cause in ("nonfinite", "channel-order", "layout"):
        rows += diagnosis_rows(pair.result)
    rows += [("error", text)] if (text := _error_text(pair)) else []
    rows += backward_of * bool(ours.forward)
    rows += [("note", remark) for remark in pair.remarks if not is_told]
    if (ours.name, ours.source) != (theirs.name, theirs.source):
        rows.append(("paired with", ", ".join(filter(None, (theirs.name, theirs.source)))))
    if ours.implementation != theirs.implementation and not (is_told or result.is_across_runtimes):
        otherwise = "the CPU's" if bool(ours.device) != bool(theirs.device) else "unknown"
        kernels = (
            each.implementation or ("unknown" if each.device else otherwise) for each in (ours, theirs)
        )
        rows.append(("kernel", " against ".join(kernels)))
    rows += [
        ("repeated", f"in {counted(len(pair.repeats), 'other place')} that the same code runs in")
    ] * bool(pair.repeats)
    return rows


def suspect_rows(pair: Pair, result: Comparison, is_brief: bool = False) -> list[tuple[str, str]]:
    """All that is known about a pair that is wrong."""
    if pair.basis == "kernel":
        return kernel_rows(pair, result)
    if pair.basis == "absent":
        return reason_rows(pair) + [("tensor", types_text(pair.result))] * (not is_brief)
    rows = _brief_rows(pair, result)
    if is_brief:
        return rows
    ours, theirs = pair.measured_record if result.training else pair.actual_record, pair.reference_record
    rows += [("seen in", ours.name)] if result.training and pair.seen_in else []
    more = [*diagnosis_rows(pair.result), *(("note", remark) for remark in pair.remarks)]
    more += [("called from", each) for each in dict.fromkeys((ours.called_from, theirs.called_from)) if each]
    more += _arguments_rows(pair, result)
    more += [("kernel", ours.implementation)] if ours.implementation and "kernel" not in dict(rows) else []
    more.append(("tensor", types_text(pair.result)))
    if ours.file and theirs.file:
        more.append(("files", " against ".join(dict.fromkeys((ours.file, theirs.file)))))
    more += metric_rows(pair.result) if pair.basis == "values" else []
    return rows + [row for row in more if row not in rows]


def passing_tolerance(result: Comparison) -> tuple[float | None, float | None]:
    """The smallest --atol, and the smallest --rtol, with which every pair passes. None where none does."""
    if result.unlisted.error:
        return None, None
    atol = rtol = 0.0
    has_rtol = True
    evidence_only = {given for pair in result.pairs for given in pair.inputs}
    for pair in (pair for pair in result.pairs if pair not in evidence_only):
        metrics = pair.result.metrics
        if pair.error == math.inf and (metrics is None or metrics.nonfinite_mismatches or metrics.identical):
            return None, None
        if metrics:
            is_estimate = pair.basis in ("sketch", "digits") and pair.error
            if metrics.mask is not None or is_estimate:  # not all were measured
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


def _origin_text(pair: Pair) -> str:
    share = f"{pair.share:.0%} of the error" if (pair.share or 0) >= _LEAST_SHARE else None
    size = share or f"relative L2 {error_text(pair.error_before)} to {error_text(pair.error)}"
    size = f"by its {shown}" if (shown := _summary_in(pair)) else size
    return f"{place_text(pair)}: " + "; ".join(
        filter(None, (size, pair.reason.text if pair.reason else pair.cause))
    )


def _unmatched_texts(result: Comparison) -> list[str]:
    texts = []
    for side in ("actual", "reference"):
        items = [item for item in result.unmatched if item.side == side]
        if passed := sum(item.reason == LEADS_TO_A_PAIR for item in items):
            texts.append(f"{passed:,} in the {side} run, on the way to a compared tensor")
        if names := [item.name for item in items if item.reason != LEADS_TO_A_PAIR]:
            texts.append(f"{len(names):,} in the {side} run: {first_few(list(dict.fromkeys(names)))}")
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


def overview_rows(result: Comparison, is_brief: bool = False) -> list[tuple[str, str]]:
    """What concerns the runs as a whole."""
    most = _MOST_IN_BRIEF if is_brief else MOST_LISTED
    rows = [("results", results_text(result))] if result.results else []
    others = [each for each in result.origins[1:] if each.basis not in ("kernel", "absent")]
    rows += _listed("also wrong", list(map(_origin_text, others)), most)
    rows += _listed("incomplete", result.incomplete[is_brief and not result.first :], most)
    rows += _listed("remark", result.remarks, most)
    rows += [("" if place else "for values", line) for place, line in enumerate(lines_for_values(result))]
    if is_brief:
        return rows + ([] if result.first else _listed("note", result.notes, most))
    if result.first and result.first.basis not in ("kernel", "absent") and not result.training:
        inherited = sum(pair.status == INHERITED for pair in result.pairs)
        agreed = sum(pair.same for pair in result.pairs)
        made = len(result.pairs) - agreed - inherited
        rows.append(("pairs", f"{agreed:,} agree, {made:,} made an error, {inherited:,} inherited one"))
        atol, rtol = passing_tolerance(result)
        if atol is not None and _is_near_miss(result, result.first, atol):
            other = f", or --rtol {rtol:g}" if rtol and rtol < _NEAR_MISS else ""
            rows.append(("all would pass", f"with --atol {atol:g}{other}"))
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


def comparison_text(result: Comparison, is_coloured: bool = False, is_verbose: bool = False) -> str:
    if result.is_lone_pair:
        return pair_text(result.pairs[0].result, result.actual_path, result.reference_path)
    if result.is_by_weight:
        return checkpoint_text(result, is_verbose)
    is_brief, first = not is_verbose and result.pairs[0].basis != "kernel", result.first
    rows = (
        [row for row in suspect_rows(first, result, is_brief) if row[0] != "would pass with"] if first else []
    )
    rows += overview_rows(result, is_brief)
    # That two runtimes load different libraries is no news.
    shown = (
        each for each in result.environment if not is_brief and (all(each) or not result.is_across_runtimes)
    )
    rows += _listed("environment", [difference_text(each)[:200] for each in shown], _MOST_DIFFERENCES)
    lines = [printable(headline(result)), *rows_text(rows)]
    if first:
        stack = first.stack or stack_of(first.actual_record)
        if result.is_across_runtimes and len({pair.source for pair in result.pairs} - {None}) <= 1:
            stack = (
                stack_of(first.their_culprit or first.reference_record) or stack
            )  # `session.run` tells nothing
        lines += stack_lines(stack, is_coloured) if any(line.code for line in stack) else []
    if result.is_by_layer:
        lines += ["", *layer_lines(result)]
    return "\n".join(lines).rstrip()
