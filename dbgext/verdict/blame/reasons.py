"""Why an origin is wrong. A reason is a recorded fact, and where a replay can test it, it has passed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from dbgext.operators.functions import FUNCTIONS
from dbgext.operators.reading import Meaning
from dbgext.runs.graph import WRITE
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.support.wording import first_few
from dbgext.verdict.blame import arguments, operands, order, shards
from dbgext.verdict.blame.inquiry import Finding, Inquiry
from dbgext.verdict.blame.replaying import Edit, own_kernel_error
from dbgext.verdict.blame.stretches import Half
from dbgext.verdict.measuring import FAR_MORE, MARGIN, is_narrow
from dbgext.verdict.result import Reason
from dbgext.verdict.side import Side, dtype_of, size_of

_MOST_TRIALS = 32  # of one kind of reason
_NEVER_SPLIT = (Kind.MATMUL, Kind.CONVOLUTION, Kind.ACTIVATION)  # what runs before one is no part of it
_USUAL_ACTIVATIONS: tuple[Meaning, ...] = (
    *(("gelu", {"approximate": each}) for each in ("none", "tanh")),
    *((each, {}) for each in ("relu", "silu", "tanh", "sigmoid")),
)
_VERBS = {"add": "adds", "sub": "subtracts", "mul": "multiplies", "div": "divides", "sum": "sums"}


def _argument(inquiry: Inquiry) -> Iterator[Finding]:
    ours, theirs = inquiry.ours, inquiry.theirs
    found = arguments.of_stretch(inquiry.stretch, inquiry.judged.allowed.dtype.eps)
    if inquiry.budget.has_parts:  # a part of the input has other positions and other experts
        found = [each for each in found if dtype_of(each.ours).eps and ours.function(each.ours) != "slice"]
    together = [[each for each in found if each.ours is one.ours] for one in found]
    for some in [*([each] for each in found), *(each for each in together if len(each) > 1)]:
        first = some[0]
        is_one_operator = arguments.is_one_operator(ours, theirs, first.ours, first.theirs)
        are_known = ours.function(first.ours) and theirs.function(first.theirs)
        edit = arguments.edit_for(theirs, some) if are_known else None
        if inquiry.judged.objection and first.is_smooth and inquiry.stretch.is_alike:
            holds = len(some) == 1  # noise hides its effect, which the budget has measured
        elif edit and inquiry.replay and inquiry.replay.effect_of(edit) is not None:
            holds = inquiry.is_explained_by(edit)
        else:  # it is the only difference between operators that read the same
            is_same_code = (
                is_one_operator and inquiry.reads_the_same and (inquiry.stretch.is_alike or inquiry.is_direct)
            )
            is_plain = is_same_code and (inquiry.is_whole or ours.computes(first.ours))
            is_all = some == found and not arguments.uncompared(ours, theirs, first.ours, first.theirs)
            holds = is_all and (is_plain or (inquiry.is_direct and first.is_smooth))
        if holds:
            if is_one_operator and not first.is_smooth:  # users know axes by the runtime's own names
                some = list(arguments.own_differences(ours, theirs, first.ours, first.theirs)) or some
            text, first = "; ".join(each.text for each in some), some[0]
            yield Finding(Reason("argument", text, first.name, first.actual, first.reference), first.ours)


def _numbers(half: Half) -> Iterator[tuple[Record, str, float]]:
    for record in filter(half.side.function, half.computed):
        for name, value in arguments.normalized(half.side, record).items():
            if name in ("eps", "scale", "constant") and arguments.is_number(value):
                yield record, name, value


def _number_in_another_form(inquiry: Inquiry) -> Iterator[Finding]:
    """One run has a fused operator's argument where the other, which writes it out, has a constant."""
    trials = itertools.product(_numbers(inquiry.stretch.ours), _numbers(inquiry.stretch.theirs))
    for (one, name, value), (other, their_name, wanted) in itertools.islice(trials, _MOST_TRIALS):
        divides = inquiry.ours.function(one) == "div", inquiry.theirs.function(other) == "div"
        is_inverse = value and wanted and divides[0] != divides[1] and "scale" in (name, their_name)
        found = arguments.Difference(one, other, their_name, 1 / value if is_inverse else value, wanted)
        edit = arguments.edit_for(inquiry.theirs, [found])
        if not arguments.are_equal(found.actual, wanted) and inquiry.is_explained_by(edit):
            if is_inverse:  # both are told as the factor
                value, wanted = (1 / value, wanted) if divides[0] else (value, 1 / wanted)
                found = found._replace(actual=value, reference=wanted)
            found = found if name == "constant" else found._replace(name=name)
            yield Finding(Reason("argument", found.text, found.name, value, wanted), one)


def _function(inquiry: Inquiry) -> Iterator[Finding]:
    ours, theirs = inquiry.ours, inquiry.theirs
    first, second = inquiry.stretch[:2]
    trials = itertools.product(first.beyond(second), second.beyond(first))
    for one, other in itertools.islice(trials, _MOST_TRIALS):
        own, wanted = ours.operator(one), theirs.operator(other)
        if own and wanted and own.function and wanted.function:
            edit = Edit({other.seq: replace(wanted, function=own.function, normalized=own.normalized)})
            is_plain = inquiry.is_direct or inquiry.stretch.rewritten == [(one, other)]
            if inquiry.is_explained_by(edit) if inquiry.replay else is_plain:
                verbs = (_VERBS.get(each, f"computes {each}") for each in (own.function, wanted.function))
                text = "it {} where the reference {}".format(*verbs)
                yield Finding(Reason("function", text, None, own.function, wanted.function), one)


def _activations(half: Half) -> Iterator[tuple[Record, Meaning]]:
    """Yield each activation's function and arguments, whether or not it is fused into another operator."""
    for record in filter(half.side.function, half.computed):
        given = arguments.normalized(half.side, record)
        if half.side.fuses_an_activation(record):
            names = given.keys() & {*FUNCTIONS[given["activation"]].defaults, "slope"}
            yield record, (given["activation"], {name: given[name] for name in sorted(names)})
        elif half.side.kind(record) is Kind.ACTIVATION:
            yield record, (half.function(record), given)


def _as_another(inquiry: Inquiry, other: Record, own: Meaning, wanted: Meaning) -> Iterator[Reason]:
    """Yield the reason if the reference's function, with `own` in the place of `wanted`, gives our result."""
    (function, given), operator = own, inquiry.theirs.operator(other)
    assert operator
    edited = replace(operator, function=function, normalized=given)
    if inquiry.theirs.fuses_an_activation(other):
        rest = {name: each for name, each in operator.normalized.items() if name not in wanted[1]}
        edited = replace(operator, normalized={**rest, **given, "activation": function})
    if not inquiry.is_explained_by(Edit({other.seq: edited})):
        return
    if function != wanted[0]:
        text = f"it computes {function} where the reference computes {wanted[0]}"
        yield Reason("function", text, None, function, wanted[0])
    for name in (each for each in given if not arguments.are_equal(given[each], wanted[1].get(each))):
        found = arguments.Difference(other, other, name, given[name], wanted[1].get(name))
        yield Reason("argument", f"in its {function}, {found.text}", *found[2:])


def _fused_activation(inquiry: Inquiry) -> Iterator[Finding]:
    """One run fuses an activation into a product, and the other has a different one as an operator."""
    trials = itertools.product(*map(_activations, inquiry.stretch[:2]))
    for (one, own), (other, wanted) in itertools.islice(trials, _MOST_TRIALS):
        if inquiry.ours.fuses_an_activation(one) != inquiry.theirs.fuses_an_activation(other):
            yield from (Finding(each, one) for each in _as_another(inquiry, other, own, wanted))


def _written_out(inquiry: Inquiry) -> Iterator[Finding]:
    """The actual run spells out an activation or a softmax, and not the one that the reference calls."""
    ours, theirs = inquiry.stretch[:2]
    trials = [(other, own, wanted) for other, wanted in _activations(theirs) for own in _USUAL_ACTIVATIONS]
    for other in (each for each in theirs.computed if inquiry.theirs.function(each) == "softmax"):
        given, axes = arguments.normalized(inquiry.theirs, other), range(-len(other.shape or ()), 0)
        trials += [(other, ("softmax", {**given, "axis": each}), ("softmax", given)) for each in axes]
    for other, own, wanted in trials[:_MOST_TRIALS] if ours.beyond(theirs) else ():
        yield from (Finding(each, their_culprit=other) for each in _as_another(inquiry, other, own, wanted))


def _skips(half: Half) -> Iterator[tuple[Record, Edit]]:
    """Yield each way to leave out some of a half's operators, with the first that is left out."""
    records = sorted(half.records, key=lambda each: each.seq)
    for last in (each for each in records if half.side.kind(each) is not Kind.VIEW or size_of(each) > 1):
        before = (each for each in (*half.anchors, *records) if each.seq < last.seq)
        earlier = [each for each in before if size_of(each) == size_of(last)]
        for source in sorted(earlier, key=lambda each: -each.seq):
            readers = (each for each in records if source in half.side.parents(each) and each.seq <= last.seq)
            first = last if source in half.side.parents(last) else next(readers, None)
            is_idle = (
                first and half.side.moves(first) and first.checksum and first.checksum == source.checksum
            )
            if first and dtype_of(source).eps and not is_idle:
                yield first, Edit(skips={last.seq: source})


def _lone(half: Half, other: Half) -> list[Record]:
    """Return a half's operators before its end, if the other half has none."""
    before = [each for each in half.computed if each is not half.records[0]]
    return [] if any(each is not other.records[0] for each in other.computed) else before


def _missing_or_extra(inquiry: Inquiry) -> Iterator[Finding]:
    ours, theirs = inquiry.stretch[:2]
    if inquiry.replay:
        skips = [itertools.islice(_skips(half), _MOST_TRIALS) for half in (ours, theirs)]
        extra = (first for first, edit in skips[0] if inquiry.is_mended_by(edit))
        missing = (first for first, edit in skips[1] if inquiry.is_explained_by(edit))
    else:
        kind = inquiry.ours.kind(ours.records[0])
        is_alike = kind is inquiry.theirs.kind(theirs.records[0]) and kind in _NEVER_SPLIT
        is_whole = ours.anchors and inquiry.reads_the_same and (inquiry.is_one_operator or is_alike)
        extra = (each for each in _lone(ours, theirs)[:1] if is_whole)
        missing = (each for each in _lone(theirs, ours)[:1] if is_whole)
    is_opaque = Kind.COMPILED in map(inquiry.ours.kind, (*ours.records, *ours.anchors))
    for record in () if is_opaque else missing:
        if record in theirs.beyond(ours) or not inquiry.theirs.computes(record):
            where = "here" if record is theirs.records[0] else "before it"
            text = f"the reference runs '{record.name}' {where}, and the actual run does not"
            yield Finding(Reason("missing", text, record.name), their_culprit=record)
    for record in extra:
        if record in ours.beyond(theirs) or not inquiry.ours.computes(record):
            yield Finding(Reason("extra", operands.EXTRA, record.name), record)


def _stray_type(inquiry: Inquiry) -> Iterator[Finding]:
    """An error that rounding to a type explains, where only the actual run uses that type."""
    error, eps = inquiry.judged.measured.error, inquiry.judged.allowed.dtype.eps
    for record in sorted(inquiry.stretch.ours.records, key=lambda each: each.seq):
        narrow = dtype_of(record)
        if is_narrow(narrow) and narrow.eps > eps and (error < MARGIN * narrow.eps or record.inf):
            text = f"it rounds to {narrow}, and the reference stays in {dtype_of(inquiry.judged.theirs)}"
            yield Finding(Reason("precision", text), record)


def _of_a_kernel(side: Side, record: Record, text: str) -> Reason:
    """Return the reason for an operator that went wrong on good inputs, which a race would explain too."""
    for writer in (side.source_of(each) for each in side.given(record) if not each.is_weight):
        while writer and side.kind(writer) is Kind.VIEW:
            writer = next(iter(side.parents(writer)), None)
        if writer and writer.device == record.device and writer.stream not in (record.stream, None):
            wrote = f"on which {operands.place_of(writer)} wrote one of them"
            return Reason("kernel", f"{text}; it may not have waited for stream {writer.stream}, {wrote}")
    return Reason("kernel", text)


def _inexact_kernel(inquiry: Inquiry) -> Iterator[Finding]:
    judged, ours = inquiry.judged, inquiry.ours
    for record in inquiry.stretch.ours.computed[:_MOST_TRIALS] if ours.has_graph else ():
        error = own_kernel_error(ours, record, judged.allowed.dtype)
        if error and MARGIN * error > min(judged.own_error, 1):
            how = f"is off by {error:.2g} from" if error < math.inf else "has other NaNs than"
            text = f"its result {how} the exact {ours.function(record)} of its own inputs"
            yield Finding(_of_a_kernel(ours, record, text), record)


def _uncompared(inquiry: Inquiry) -> list[str]:
    return arguments.uncompared(inquiry.ours, inquiry.theirs, inquiry.judged.ours, inquiry.judged.theirs)


def _same_inputs(inquiry: Inquiry) -> Iterator[Finding]:
    judged, ours = inquiry.judged, inquiry.ours
    kind = ours.kind(judged.ours)
    is_its_own = inquiry.inputs_agreed and judged.measured.error > FAR_MORE * judged.allowed.error_before
    if inquiry.is_one_operator and is_its_own and kind not in (Kind.RANDOM, Kind.CONSTANT):
        wanted = arguments.own_arguments(inquiry.theirs, judged.theirs)
        if kind is Kind.COMPILED:
            if ours.given(judged.ours):  # those of a plain write may be unknown
                has_no_numbers = not arguments.own_arguments(ours, judged.ours)
                unseen = ", or it was given other numbers" if has_no_numbers else ""
                text = f"its inputs are the reference's, so its code differs or is wrong{unseen}"
                yield Finding(_of_a_kernel(ours, judged.ours, text))
        elif arguments.own_arguments(ours, judged.ours) == wanted and not (
            inquiry.replay or _uncompared(inquiry)
        ):
            text = "its inputs, weights and arguments are the reference's"
            yield Finding(_of_a_kernel(ours, judged.ours, text))


def magnified_rounding(inquiry: Inquiry) -> Reason | None:
    """Return the reason if an operator is right in itself, and magnifies its input's rounding."""
    judged = inquiry.judged
    if not (judged.sources and inquiry.replay and inquiry.replay.is_rounding):
        return None
    source = judged.main_source
    while inquiry.ours.moves(source.ours) and source.sources and source.main_source.measured.error:
        source = source.main_source
    if not 0 < MARGIN * source.measured.error < judged.measured.error:
        return None
    text = (
        f"it makes the {source.measured.dtype} rounding of {operands.place_of(source.ours)} "
        f"{judged.measured.error / source.measured.error:,.0f} times as large"
    )
    return Reason("precision", text)


# What the operator was given comes before what it does with it.
_QUESTIONS = (
    operands.miscompiled,
    operands.returned_tensor,
    operands.model_input,
    operands.unwritten_memory,
    _argument,
    operands.weights,
    shards.partial_product,
    operands.overwritten_memory,
    order.rope_convention,
    order.misplaced_input,
    operands.strides,
    _inexact_kernel,
    operands.roles,
    _function,
    _fused_activation,
    operands.other_source,
    _stray_type,
    order.lost_activation,
    _missing_or_extra,
    _number_in_another_form,
    _written_out,
    operands.unpaired_values,
    _same_inputs,
)


def find_reason(inquiry: Inquiry) -> Finding:
    """Return the first reason that holds, or else what is not known."""
    if found := next(itertools.chain.from_iterable(ask(inquiry) for ask in _QUESTIONS), None):
        return found
    for one, other in inquiry.stretch.rewritten[:1]:
        return Finding(None, one, (f"the reference runs {other.op} on this line",), their_culprit=other)
    ours, end = inquiry.ours, inquiry.judged.ours
    unpaired = [each for each in inquiry.stretch.ours.computed if each is not end]
    if write := next((each for each in unpaired if each.op == WRITE), None):
        return Finding(None, write)
    kinds = set(map(inquiry.theirs.kind, inquiry.stretch.theirs.records))
    kinds -= {Kind.ELEMENTWISE, Kind.ACTIVATION}
    if (
        len(unpaired) == 1
        and ours.kind(unpaired[0]) in kinds
        and ours.kind(end) not in {*kinds, Kind.COMPILED}
    ):
        return Finding(None, unpaired[0])  # what follows a product in one runtime is a part of it in another
    unknowns = {
        "the fault may lie just before it, in the unpaired": [
            f"'{each.name}'" for each in reversed(unpaired)
        ],
        "these arguments could not be compared:": _uncompared(inquiry),
    }
    remarks = (f"{text} {first_few(list(dict.fromkeys(names)))}" for text, names in unknowns.items() if names)
    return Finding(None, remarks=tuple(remarks))
