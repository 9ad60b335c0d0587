"""Reasons that lie in what an operator is given: inputs, weights, masks and state."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator

import numpy as np

from dbgext.runs.kinds import Kind
from dbgext.runs.miscompiled import compilers_fault, is_miscompiled
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import dense_strides, shape_text
from dbgext.verdict.blame import arguments
from dbgext.verdict.blame.inquiry import Finding, Inquiry
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.replaying import Edit, load, without_input
from dbgext.verdict.blame.weights import label_of
from dbgext.verdict.measuring import FEW
from dbgext.verdict.result import Reason
from dbgext.verdict.side import Side, dtype_of, size_of, walk

EXTRA = "the reference has no such operator here"
_OPTIONAL_ROLES = ("mask", "bias", "weight", "residual", "sinks")


def place_of(record: Record) -> str:
    return f"'{record.name}'" + (f" at {os.path.basename(record.source)}" if record.source else "")


def values_text(name: str, judged: Judged) -> str:
    """Return a sentence such as "ids[2] is 58, and 59 in the reference"."""
    metrics, shape = judged.measured.metrics, judged.result.actual_shape
    if metrics is None:
        wanted = shape_text(judged.result.reference_shape)
        return f"{name} has the shape {shape_text(shape)}, and {wanted} in the reference"
    worst = judged.measured.basis == "values" and (metrics.first_nonfinite or metrics.max_abs)
    if not worst:
        return f"{name} has other values than the reference's"
    at, values = worst.at, (worst.actual, worst.reference)
    count = judged.result.outside + metrics.nonfinite_mismatches
    if not judged.measured.dtype.eps:  # of indices, the first tells more than the largest
        ours, theirs = (each.read() for each in judged.measured.open())
        at, count = tuple(np.argwhere(ours != theirs)[0]), int((ours != theirs).sum())
        values = ours[at].item(), theirs[at].item()
    index = ", ".join(str(place) for place, size in zip(at, shape) if size > 1)
    others = f"; {count:,} of its {metrics.size:,} elements differ" if count > 1 else ""
    actual, wanted = map(arguments.value_text, values)
    return f"{name}{f'[{index}]' if index else ''} is {actual}, and {wanted} in the reference{others}"


def miscompiled(inquiry: Inquiry) -> Iterator[Finding]:
    """A compiled function whose operators, run one by one, give something else than it does."""
    judged = inquiry.judged
    for side, record, whose in (
        (inquiry.ours, judged.ours, ""),
        (inquiry.theirs, judged.theirs, "in the reference, "),
    ):
        operator = side.operator(record)
        if operator and is_miscompiled(operator):
            yield Finding(Reason("kernel", whose + compilers_fault(operator.arguments)), judged.ours)


def returned_tensor(inquiry: Inquiry) -> Iterator[Finding]:
    """A result that is right in itself, but is not the one that the reference gives there."""
    judged, original = inquiry.judged, inquiry.theirs.original
    added = inquiry.stretch.ours.computed
    if added and any(each.same and each.theirs is judged.theirs for each in inquiry.anchors):
        yield Finding(Reason("extra", EXTRA, added[0].name), added[0])
    records = (judged.ours, inquiry.ours.original(judged.ours)) if judged.measured.link.is_extra else ()
    pairs = (each for record in records for each in inquiry.budget.by_ours.get(record.seq, ()))
    for twin in (each for each in pairs if each.same):
        if original(twin.theirs) is not original(judged.theirs):
            wanted = place_of(original(judged.theirs))
            text = f"the result is what the reference has in {place_of(twin.theirs)}, and should be {wanted}"
            is_cut_short = twin.theirs in inquiry.stretch.theirs.anchors
            yield Finding(Reason("missing" if is_cut_short else "result", text))


def _late_writer(side: Side, given: Record, wanted: Record) -> Record | None:
    """Return what has just made the reference's values on another stream of an input's GPU."""
    recent = (each for step in (given.step, given.step - 1) for each in side.steps.get(step, ()))
    others = (
        each for each in recent if given.device and each.device == given.device and each.seq < given.seq
    )
    return next(
        (one for one in others if one.stream != given.stream and one.checksum == wanted.checksum), None
    )


def model_input(inquiry: Inquiry) -> Iterator[Finding]:
    """Values that came from outside: the model's input, or a tensor that the program made of its own data."""
    ours, theirs = inquiry.judged.ours, inquiry.judged.theirs
    if ours.op in ("input", "lift_fresh") and not inquiry.anchors:
        is_nameless = ours.name.startswith(("leaf_", "input")) and theirs.op == "input"
        name = theirs.name if is_nameless else ours.name if ours.op == "input" else "the program's data"
        text = values_text(name, inquiry.judged)
        if writer := _late_writer(inquiry.ours, ours, theirs):
            late = f"{place_of(writer)} wrote the right values on stream {writer.stream}"
            yield Finding(
                Reason("race", f"{text}; {late}, for which stream {ours.stream} may not have waited", name)
            )
        yield Finding(Reason("input", text, name))


def unwritten_memory(inquiry: Inquiry) -> Iterator[Finding]:
    if not any(each.uninitialized for _, each in inquiry.stretch.theirs.weights):
        for reader, given in inquiry.stretch.ours.weights:
            if given.uninitialized and given.written_as is None and inquiry.ours.computes(reader):
                text = f"{label_of(given)} holds memory that was allocated and never written"
                yield Finding(Reason("weights" if given.is_weight else "input", text, given.name), reader)


def weights(inquiry: Inquiry) -> Iterator[Finding]:
    stretch = inquiry.stretch
    for each in inquiry.budget.weights.differences(stretch):
        maker = inquiry.ours.source_of(each.ours)
        text = each.text + (f"; {place_of(maker)} computed it" if maker else "")
        kind = "weights" if each.ours.is_weight or not inquiry.is_one_operator else "input"
        yield Finding(Reason(kind, text, each.ours.name), each.reader)
    if not inquiry.is_one_operator and (lacking := inquiry.budget.weights.lacking(stretch)):
        names = " and ".join(each.name or shape_text(each.shape or ()) for each in lacking)
        yield Finding(Reason("weights", f"it lacks the reference's {names}", lacking[0].name))


def _by_role(side: Side, record: Record) -> dict[str, Input]:
    """Return an operator's inputs by their roles, or by the runtime's names if it has none."""
    found: dict[str, Input] = {}
    for each in side.given(record):
        name = each.role or each.parameter or f"input {each.slot}"
        found[f"{name} {each.slot}" if name in found else name] = each
    return {name: each for name, each in found.items() if each.role != "constant"}


def _like_inputs(inquiry: Inquiry) -> Iterator[tuple[Record, Record, dict[str, Input], dict[str, Input]]]:
    ours, theirs = inquiry.ours, inquiry.theirs
    for one, other in arguments.counterparts(inquiry.stretch):
        are_known = ours.function(one) and theirs.function(other)
        if are_known or arguments.is_one_operator(ours, theirs, one, other):
            yield one, other, _by_role(ours, one), _by_role(theirs, other)


def roles(inquiry: Inquiry) -> Iterator[Finding]:
    """An input that only one of two like operators has, or that has another shape."""
    for one, other, own, wanted in _like_inputs(inquiry):
        is_the_pair = inquiry.is_one_operator and one is inquiry.judged.ours
        is_plain = is_the_pair and not inquiry.replay and inquiry.ours.has_graph and inquiry.theirs.has_graph
        for name in (each for each in wanted if each not in own and each in _OPTIONAL_ROLES):
            if is_plain or inquiry.is_explained_by(without_input(inquiry.theirs, other, wanted[name])):
                text = f"the reference has a {name} here, and the actual run has none"
                yield Finding(Reason("input", text, name), one)
        for name in (each for each in own if each not in wanted and each in _OPTIONAL_ROLES):
            if is_plain or inquiry.is_mended_by(without_input(inquiry.ours, one, own[name])):
                yield Finding(Reason("input", f"it has a {name}, and the reference has none", name), one)
        for name in (each for each in own if each in wanted and each not in ("mask", "bias")):
            if is_the_pair and inquiry.is_whole and size_of(own[name]) != size_of(wanted[name]):
                shapes = (shape_text(each[name].shape or ()) for each in (own, wanted))
                text = "its {} has the shape {}, and {} in the reference".format(name, *shapes)
                yield Finding(Reason("shape", text, name), one)


def other_source(inquiry: Inquiry) -> Iterator[Finding]:
    """It reads another tensor than the reference's operator does, or the same two the other way round."""
    original, half = inquiry.theirs.original, inquiry.stretch.theirs
    read = {original(each.theirs).seq: each.theirs for each in inquiry.anchors}
    wanted = {original(each).seq: each for each in half.anchors}
    unwanted = [each for seq, each in read.items() if seq not in wanted] or list(read.values())
    unread = [each for seq, each in wanted.items() if seq not in read]
    is_plain = len(unwanted) == len(unread) == len(half.computed) == 1 and inquiry.stretch.is_alike
    is_plain &= not any(each.op == "input" for each in inquiry.stretch.ours.records)  # it may read that
    for one, other in itertools.product(unwanted, unread):
        is_tested = inquiry.replay and size_of(one) == size_of(other)
        if inquiry.is_explained_by(Edit(skips={other.seq: one})) if is_tested else is_plain:
            another = "another " * (place_of(one) == place_of(other))
            text = (
                f"it reads the twin of {place_of(one)}, where the reference reads {another}{place_of(other)}"
            )
            yield Finding(Reason("input", text))
    # Zeros in another place wipe out a term, and so pass for any fault that lacks it.
    varied = [each for each in half.anchors if each.min or each.max]
    for one, other in itertools.islice(itertools.combinations(varied, 2), FEW):
        if inquiry.is_explained_by(Edit(skips={one.seq: other, other.seq: one})):
            yield Finding(Reason("input", f"it takes '{one.name}' and '{other.name}' the other way round"))


def _state_clause(inquiry: Inquiry, end: Record) -> str:
    """Return what reads a tensor from an earlier step's state, and what wrote that, if anything does."""
    ours, unpaired = inquiry.ours, {each.seq for each in inquiry.stretch.ours.records}
    _, before = walk(end, ours.parents, lambda each: each.seq not in unpaired or each.step < end.step, FEW)
    for reader in (end, *before):
        for writer in ours.parents(reader):
            if writer.step < reader.step and ours.kind(writer) is not Kind.CONSTANT:
                wrote = f"{place_of(writer)} wrote in step {writer.step}"
                return f"; {place_of(reader)} takes it from what {wrote}"
    return ""


def unpaired_values(inquiry: Inquiry) -> Iterator[Finding]:
    """Inputs of two like operators that were not paired, such as a mask or a cache, and have other values."""
    ours, theirs = inquiry.ours, inquiry.theirs
    for one, other, own, wanted in _like_inputs(inquiry):
        differing: dict[str, Judged] = {}
        shared = (each for each in own if each in wanted)
        for name in (each for each in shared if not (own[each].is_part or wanted[each].is_part)):
            source, twin = ours.source_of(own[name]), theirs.source_of(wanted[name])
            if source and twin and source not in inquiry.stretch.ours.anchors:
                found = inquiry.budget.retry(source, twin, inquiry.judged)
                is_fit = dtype_of(source).kind == dtype_of(twin).kind and found and found.measured.metrics
                differing.update({name: found} if found and is_fit and not found.same else {})
        with contextlib.suppress(DbgextError):
            values = {
                (other.seq, wanted[name].slot): load(ours, each.ours).reshape(each.theirs.shape or ())
                for name, each in differing.items()
                if inquiry.replay
            }
            if differing and (not inquiry.replay or inquiry.is_explained_by(Edit(inputs=values))):
                name, found = next(iter(differing.items()))
                given = ours.original(found.ours)
                is_right = any(each.same for each in inquiry.budget.by_ours.get(given.seq, ()))
                is_suspect = ours.computes(given) and given.step == one.step and not is_right
                if is_suspect and name not in ("mask", "indices"):
                    yield Finding(None, given)  # the error is older than this operator
                label = f"its input {given.name}" if given.op == "input" else f"its {name}"
                text = values_text(label, found) + _state_clause(inquiry, found.ours)
                yield Finding(Reason("input", text, name), one)


def strides(inquiry: Inquiry) -> Iterator[Finding]:
    if not (inquiry.is_one_operator and inquiry.inputs_agreed):
        return
    own, wanted = _by_role(inquiry.ours, inquiry.judged.ours), _by_role(inquiry.theirs, inquiry.judged.theirs)
    for name in (each for each in own if each in wanted and own[each].strides != wanted[each].strides):
        both = own[name], wanted[name]
        texts = (shape_text(each.strides or dense_strides(each.shape or ())) for each in both)
        text = "its {} has the same values but other strides: {} against {}".format(name, *texts)
        yield Finding(Reason("strides", text))


def overwritten_memory(inquiry: Inquiry) -> Iterator[Finding]:
    """Memory that was last written in one type and is read in another, unlike the reference's."""

    def writers(side: Side, record: Record) -> list[Record]:
        sources = ((each, side.source_of(each)) for each in side.given(record))
        return [source for each, source in sources if source and each.dtype not in (None, source.dtype)]

    judged = inquiry.judged
    if inquiry.is_one_operator and not writers(inquiry.theirs, judged.theirs):
        for writer in writers(inquiry.ours, judged.ours):
            text = f"it wrote {writer.dtype} over memory that '{judged.ours.name}' then reads as another type"
            yield Finding(Reason("kernel", text), writer)
