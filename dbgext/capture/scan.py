"""Scanner: finds the first operator that makes a NaN or an Inf, and says where that came from."""

from __future__ import annotations

import fnmatch
import math
from collections import Counter
from collections.abc import Callable

from dbgext.capture.activity import Running
from dbgext.capture.aftermath import Aftermath
from dbgext.capture.births import Birth, Births, Cause, count, is_a_mask
from dbgext.capture.calls import Call, matches
from dbgext.capture.extremes import Extremes, peak_near_limit
from dbgext.capture.held import Input
from dbgext.capture.traps import TrapCount
from dbgext.runs.graph import COMPILED_RESULT
from dbgext.runs.kinds import Kind
from dbgext.runs.miscompiled import compilers_fault, is_beyond_rounding
from dbgext.runs.nonfinite import LABELS, Finding, describe_record
from dbgext.runs.record import Record
from dbgext.support.errors import UnreadableMemory
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import shape_text

_MAX_WARNINGS = 5
_ORIGINS = {Cause.CAME_IN: "weights", Cause.SPREAD: "placeholder", Cause.MADE: "made"}


def _names(pattern: str, record: Record) -> bool:
    """A glob on its operator, scope or name, or on the end of a FILE:LINE that it comes from."""
    places = filter(None, (record.source, record.called_from, record.forward_source))
    return (
        matches(pattern, record.op, record.scope)
        or fnmatch.fnmatchcase(record.name, pattern)
        or any(fnmatch.fnmatchcase(f"/{place}", f"*/{pattern.lstrip('/')}") for place in places)
    )


class Scanner:
    """Methods that return a bool give True when they have made the finding."""

    def __init__(self, kinds: tuple[str, ...], patterns: tuple[str, ...], say: Callable[[str], None]) -> None:
        """With no kinds, only an operator that trapped can be a finding. `patterns` are passed over."""
        self._kinds = kinds
        self._patterns = patterns
        self._say = say
        self._births = Births()
        self._extremes = Extremes()
        self._warned: set[str] = set()
        self._skipped: set[tuple[str | None, str | None]] = set()  # names and sources
        self._passed: Counter[Cause] = Counter()
        self._loss_is_scaled = False
        self.finding: Finding | None = None
        self._found: list[Birth] = []  # of the finding's record
        self._aftermath: Aftermath | None = None

    @property
    def is_settled(self) -> bool:
        """Whether going on would add nothing to the finding."""
        return self.finding is not None and (self._aftermath is None or self._aftermath.is_settled)

    def pass_over_finding(self) -> None:
        """And over what comes of it, and later ones from the same place."""
        assert self.finding is not None
        self._skipped.add((self.finding.name, self.finding.source))
        self._passed[Cause.PASSED_OVER] += 1
        for birth in self._found:
            birth.cause = Cause.PASSED_OVER
        self._say(f"passing over {self.finding.name or 'the trap'}, now and from here on; `continue` goes on")
        self.finding, self._found, self._aftermath = None, [], None

    def finish(self) -> list[str]:
        """Says, and returns, how much was passed over."""
        if self._aftermath and not self._aftermath.is_settled:
            self._aftermath.conclude(backward_is_over=True)
            self._tell_fate()
        texts = {
            Cause.PASSED_OVER: "tensors with a new NaN or Inf were passed over on request",
            Cause.SCALED: "overflows in the backward pass were left to the loss scaler",
        }
        notes = [f"{texts[cause]}: {number}" for cause, number in self._passed.items()]
        for note in notes:
            self._say(note)
        return notes

    def _tell_fate(self) -> None:
        if self.finding and self.finding.fate:
            self._say(f"the {LABELS[self.finding.kind]} was {self.finding.fate}")

    def stray_trap(self, tally: TrapCount, has_operators: bool) -> bool:
        """No output shows a NaN that is folded into the weights, or made in a program with no operators."""
        trap = tally.first
        from_finite = any(all(map(math.isfinite, lane.operands)) for lane in trap.lanes)
        makes_nan = "invalid" in trap.kinds and from_finite and not trap.lanes[0].formula.startswith("int(")
        is_loading = tally.verdict == "loading"
        if self.finding or not (makes_nan if is_loading else not has_operators):
            return False
        kind = "nan" if "invalid" in trap.kinds else "inf"
        source = trap.user_line or trap.sites[trap.culprit].place.source
        if self._is_passed_over(Record(0, "", "", source=source)) or (None, source) in self._skipped:
            self._passed[Cause.PASSED_OVER] += 1
            return False
        self.finding = Finding(kind, "loading" if is_loading else "trap", source=source, details=[str(trap)])
        self.finding.reason = str(trap)
        return True

    def _is_passed_over(self, record: Record) -> bool:
        is_skipped = (record.name, record.source) in self._skipped
        return is_skipped or any(_names(each, record) for each in self._patterns)

    def _note(self, record: Record, kind: str, birth: Birth) -> None:
        if birth.is_a_fault and birth.record is record:
            overflows = birth.cause is Cause.MADE and kind == "inf" and record.phase == "backward"
            if self._is_passed_over(record):
                birth.cause = Cause.PASSED_OVER
            elif overflows and self._loss_is_scaled:
                birth.cause = Cause.SCALED
            self._passed.update([birth.cause] if birth.is_expected else [])
        self._births.note(record, kind, birth)

    def model_input(self, record: Record, tensor: Tensor, producers: tuple[int, ...]) -> bool:
        births = {}
        for kind in (kind for kind in LABELS if count(record, kind)):
            birth = self._births.among(producers, kind)
            if birth is None and is_a_mask(record, kind):
                birth = Birth(Cause.ASKED, None)
            elif birth is None or (
                birth.cause is Cause.ASKED and kind == "inf" and not is_a_mask(record, kind)
            ):
                birth = Birth(Cause.CAME_IN, record)
            self._note(record, kind, birth)
            births[kind] = birth
        found = next((kind for kind in self._kinds if kind in births and births[kind].is_a_fault), None)
        if self.finding or found is None:
            return False
        self.finding = Finding.at(record, found, "input")
        self.finding.details.append(_where(record, tensor, found))
        self._found, self._aftermath = list(births.values()), Aftermath(self.finding, record)
        return True

    def _warn_of_float16(self, record: Record) -> None:
        peak = record.dtype == "float16" and peak_near_limit(record)
        is_meant = self._loss_is_scaled and record.phase == "backward"
        if peak and not is_meant and record.name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(record.name)
            self._say(f"{describe_record(record)} reaches {peak:g}, close to float16's limit of 65504")

    def _judge(
        self, call: Call, inputs: list[Input], outputs: list[tuple[Record, ViewTensor]]
    ) -> list[tuple[Record, Tensor, str, Birth]]:
        """Each kind of value that each output has. Inputs are measured only if there is any."""
        judged: list[tuple[Record, Tensor, str, Birth]] = []
        for record, tensor in outputs:
            if call.kind is not Kind.VIEW:
                self._warn_of_float16(record)
            self._extremes.note(record, inputs)
            for kind in (kind for kind in LABELS if count(record, kind)):
                if birth := self._births.of_output(call, inputs, record, tensor, kind):
                    if kind == "inf" and birth.record is record and birth.cause is Cause.MADE:
                        birth.extreme = self._extremes.origin_of(inputs, record)
                    self._note(record, kind, birth)
                    judged.append((record, tensor, kind, birth))
        return judged

    def operator_left(
        self, running: Running, inputs: list[Input], outputs: list[tuple[Record, ViewTensor]]
    ) -> bool:
        """Also gives each of its traps a verdict."""
        call = running.call
        self._loss_is_scaled |= call.origin.scales_loss
        judged = [] if call.displays else self._judge(call, inputs, outputs)
        faults = [each for each in judged if each[3].is_a_fault]
        innocent = "ignored" if any(each[3].is_expected for each in judged) else "harmless"
        for tally in running.traps:
            tally.verdict = "guilty" if faults else innocent if outputs else "unjudged"
        if self._aftermath and not (self._aftermath.is_settled or call.displays):
            self._aftermath.operator_left(call, inputs, [record for record, _ in outputs])
            if self._aftermath.is_settled:
                self._tell_fate()
        kinds = self._kinds or (tuple(LABELS) if running.traps else ())
        wanted = [each for each in faults if each[2] in kinds]
        if self.finding is not None or not wanted:
            return False
        record, tensor, kind, birth = wanted[0]
        self.finding = self._explain(running, inputs, record, kind, birth)
        if self.finding.origin == "made":
            overflow = birth if kind == "inf" else self._births.behind_nan(call, inputs, tensor)
            _trace_back(self.finding, overflow)
        where = "; ".join(
            filter(None, [_where(record, tensor, kind), birth.new if birth.record is record else None])
        )
        self.finding.details.insert(0, f"{record.dtype} {list(tensor.shape)}: {where}")
        self._found, self._aftermath = [each[3] for each in faults], Aftermath(self.finding, record)
        return True

    def _describe_input(self, given: Input) -> str:
        if given.operand.uninitialized:
            return "was allocated but never written"
        found, texts = given.statistics, []
        for kind in (kind for kind in LABELS if count(found, kind)):
            birth, text = self._births.among(given.producers, kind), f"{count(found, kind)} {LABELS[kind]}"
            if birth and birth.record:
                asked = "a mask from" if kind == "inf" else "a placeholder from"
                verb = {Cause.ASKED: asked, Cause.CAME_IN: "first seen at"}.get(birth.cause, "made by")
                text += f", {verb} {describe_record(birth.record)}"
            texts.append(text)
        if texts:
            return f"{'already had' if found.nan else 'had'} {' and '.join(texts)}"
        return f"was finite, from {found.min:.6g} to {found.max:.6g}" if found.finite else "had no values"

    def _explain(
        self, running: Running, inputs: list[Input], record: Record, kind: str, birth: Birth
    ) -> Finding:
        is_known = birth.record is record and (inputs or not running.inputs or birth.cause is not Cause.MADE)
        origin = _ORIGINS[birth.cause] if is_known else "unknown"
        is_received = origin == "made" and running.call.kind is Kind.COLLECTIVE
        finding = Finding.at(record, kind, "received" if is_received else origin)
        described, suspects = [], []
        for each in inputs:
            name = f" ({each.operand.name})" if each.operand.name else ""
            described.append(f"input {each.operand.slot}{name} {self._describe_input(each)}")
            if each.operand.uninitialized or each.statistics.nan or each.statistics.inf:
                suspects.append(described[-1])
        finding.details += described
        finding.reason = "; ".join((suspects or described)[:2]) or None
        if origin == "made" and record.op == COMPILED_RESULT and is_beyond_rounding(running.call.arguments):
            finding.reason = compilers_fault(running.call.arguments)
            finding.details.append(finding.reason)
        traps = {each.first.pc: f"trap: {each.first}" for each in reversed(running.traps)}
        finding.details += list(traps.values())[::-1][:3]
        return finding


def _trace_back(finding: Finding, overflow: Birth | None) -> None:
    """The operator to mend is seldom the one that turns an Inf into a NaN."""
    if overflow is None or overflow.record is None:
        return
    if first := overflow.extreme:
        finding.began_at = describe_record(first)
        finding.began_with = f"reached {peak_near_limit(first):g}, close to the limit of {first.dtype}"
    elif overflow.record.seq != finding.seq:
        finding.began_at = describe_record(overflow.record)
        finding.began_with = f"made an Inf in {overflow.record.dtype}"


def _where(record: Record, tensor: Tensor, kind: str) -> str:
    from dbgext.tensor.nonfinite import where_they_lie

    try:
        return where_they_lie(tensor, kind)
    except UnreadableMemory:  # it was measured on a GPU
        first = f", first at {shape_text(record.first_nan)}" if kind == "nan" and record.first_nan else ""
        return f"{count(record, kind)} of {tensor.size} values{first}"
