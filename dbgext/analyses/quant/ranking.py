"""Separating the error that each quantised layer adds from the error that it inherits."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence

from dbgext.analyses.quant.errors import Errors, errors_of
from dbgext.analyses.quant.fitting import fit_scheme, grid_scheme
from dbgext.analyses.quant.pairing import Link, Pairer, correlation
from dbgext.analyses.quant.result import FITTED, GIVEN, GRID, KEPT, Entry
from dbgext.analyses.quant.saturation import saturated_pairs, stuck_sums
from dbgext.analyses.quant.scheme import Scheme
from dbgext.analyses.quant.selection import fingerprint, is_codes, is_conversion, is_float
from dbgext.analyses.quant.settings import Settings
from dbgext.analyses.quant.survey import FEWEST_JUDGED, Finding, percent, survey_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.stats import statistics_of
from dbgext.verdict.families import MOVES, family_in
from dbgext.verdict.side import Side, size_of

_GROWTH = 2.0  # how much a sound layer may magnify the error that it is given
_FAULT = 0.1  # an error of its own that no sound 8-bit layer has
_SATURATED = 0.02
_IDENTICAL = 1 - 1e-10  # a correlation that leaves room for only float32's rounding
_RECENT, _SHORTCUT_REACH = 3, 24
_KEEPS_SCALE = {"pool", "relu", *MOVES}
_JOIN = re.compile(r"(?<![a-z])(add|sub|sum|mul|cat|concat)(?![a-z])", re.IGNORECASE)


def _keeps_scale(run: Run, record: Record) -> bool:
    """A fused `add_relu` chooses its own."""
    return family_in(run, record) in _KEEPS_SCALE and not _JOIN.search(record.op)


def _is_alike(one: Scheme, other: Scheme) -> bool:
    ratio = one.typical_scale / other.typical_scale
    return abs(math.log(ratio)) < 0.1 and abs(one.zero_point - other.zero_point) <= 2


class Ranker:
    """Takes the links of one pair of runs in execution order."""

    def __init__(self, floats: Run, quantised: Run, pairer: Pairer, settings: Settings) -> None:
        self._float_side, self._side = Side(floats), Side(quantised)
        self._pairer, self._settings = pairer, settings
        # Files in no order, such as a checkpoint's weights, inherit nothing from each other.
        self._is_chain = quantised.info.get("order") != "name"
        self._step: list[Entry] = []
        self._makers: dict[Hashable, Entry] = {}
        self.entries: list[Entry] = []

    def add(self, link: Link) -> None:
        if self._step and self._step[-1].record.step != link.record.step:
            self._step = []
        self._add_weights(link)
        self._step.append(self._measure(link, self._sources(link.record)))

    def _add_weights(self, link: Link) -> None:
        """Recorded inputs that no operator made."""
        theirs = {each.slot: each for each in self._float_side.inputs_of(link.float_record) if is_float(each)}
        for ours in self._side.inputs_of(link.record):
            is_new = is_codes(ours) and ours.slot in theirs and fingerprint(ours) not in self._makers
            if is_new and ours.slot and (weight := self._pairer.link(ours, theirs[ours.slot])):
                self._measure(weight, [], is_weight=True)

    def _sources(self, record: Record) -> list[Entry]:
        """The layers that it may have read, the likeliest first."""
        if record.op == "input" or not self._is_chain:
            return []
        makers = [self._makers.get(fingerprint(each)) for each in self._side.inputs_of(record)]
        if makers and makers[0]:
            return list(filter(None, makers))
        # With no inputs recorded, a branch or a shortcut may come from further back.
        earlier = self._step[: -_SHORTCUT_REACH - 1 : -1]
        is_join = _JOIN.search(record.op) or family_in(self._side.run, record) in ("add", "mul", None)
        shortcuts = [each for each in earlier if is_join and size_of(each.record) == size_of(record)]
        return [*earlier[:_RECENT], *shortcuts, *filter(None, makers)]

    def _scheme(self, link: Link, axis: int | None, source: Entry | None) -> tuple[Scheme | None, str | None]:
        record = link.record
        stored_as = record.dtype if is_codes(record) else None
        names = record.name, link.float_record.name
        before = source.scheme if source and source.scheme and source.scheme.axis is None else None
        if source and is_codes(source.record) and not stored_as:
            return None, None  # dequantised, or computed from codes in float
        given = self._settings.scheme_for(names, link.floats.shape, axis, stored_as)
        if given and (stored_as or grid_scheme(link.quantised)):
            is_kept = before and _keeps_scale(self._side.run, record) and _is_alike(given, before)
            return given, KEPT if is_kept else GIVEN
        if not stored_as and (record.op == "input" or grid_scheme(link.floats)):
            return None, None  # such as pixels, which have even steps in both runs
        found = fit_scheme(link.floats, link.quantised) if stored_as else grid_scheme(link.quantised)
        may_keep = _keeps_scale(self._side.run, record) or not (stored_as or is_conversion(record))
        if source and before and may_keep and source.record.dtype == record.dtype:
            is_unclear = stored_as and (found is None or source.is_tainted or (source.error or 0) > _FAULT)
            if is_unclear or (found and _is_alike(found, before)):
                return before, KEPT
        return found, None if found is None else FITTED if stored_as else GRID

    def _repeats(self, link: Link, source: Entry) -> bool:
        """A float operator that only scales or shifts codes leaves even steps, but quantises nothing."""
        if source.record.shape != link.record.shape:
            return False
        return abs(correlation(link._replace(floats=self._side.run.tensor(source.record)))) > _IDENTICAL

    def _measure(self, link: Link, sources: Sequence[Entry], is_weight: bool = False) -> Entry:
        record = link.record
        axis = self._settings.channel_axis(record, link.floats.shape, is_weight)
        scheme, scale_from = self._scheme(link, axis, sources[0] if sources else None)
        if scale_from == GRID and any(self._repeats(link, each) for each in sources):
            scheme, scale_from = None, None
        code_type = record.dtype if is_codes(record) else self._settings.code_type
        survey = survey_of([link.floats], axis, code_type, scheme)
        entry = Entry(record, survey, [], scale_from, float_record=link.float_record)
        entry.is_tainted = any(each.is_tainted or (each.own_error or 0) > _FAULT for each in sources)
        if scheme is None and is_codes(record):
            self._judge_unfitted(entry, link)
        else:
            self._judge(entry, errors_of(link, scheme, survey.data.peak or 1.0), sources)
        self._makers[fingerprint(record)] = entry
        self.entries.append(entry)
        return entry

    def _judge_unfitted(self, entry: Entry, link: Link) -> None:
        data = entry.survey.data
        if data.low == data.high or data.finite < FEWEST_JUDGED:
            return
        entry.error = 1.0  # nothing of the signal is left
        if entry.is_tainted:
            return
        entry.own_error, codes = 1.0, statistics_of(link.quantised)
        if codes.min == codes.max:
            text = f"every code is {codes.min:.0f}, although the data spans {data.low:.4g} to {data.high:.4g}"
            entry.findings.append(Finding("coarse", text))
        else:
            text = "no scale relates the codes to the float values; check the pairing and the model's input"
            entry.findings.append(Finding("unexplained", text))

    def _judge(self, entry: Entry, errors: Errors, sources: Sequence[Entry]) -> None:
        outcome = entry.survey.in_use
        rounding = outcome.error if outcome else 0.0
        inherited = max((each.error or 0.0 for each in sources), default=0.0)
        if entry.is_tainted:  # a fitted scale in between may have hidden some of the fault
            inherited = max([inherited, *(each.error or 0.0 for each in self._step)])
        # Even a tiny inherited error moves some values to the next code.
        step_noise = math.sqrt(max(rounding**2 - outcome.clipping_error**2, 0)) if outcome else 0.0
        allowed = _GROWTH * math.hypot(inherited, rounding if entry.scale_from == KEPT else step_noise)
        excess = math.sqrt(max(errors.before_rounding**2 - allowed**2, 0))
        entry.error, entry.own_error = errors.total, excess
        if outcome and entry.scale_from != KEPT:
            entry.own_error = math.hypot(rounding, excess)
            entry.findings += entry.survey.findings
            if stuck := stuck_sums(outcome.scheme, errors, outcome.clipping_error):
                entry.findings.append(stuck)
            is_distorted = entry.is_tainted or excess > max(rounding, _FAULT)
            entry.is_rough = is_distorted and entry.scale_from == FITTED
            # Clipping shows in the codes themselves. All else rests on the fit.
            is_seen = outcome.clipped > 0 and errors.at_limits >= outcome.clipped / 2
            if entry.is_rough and not is_seen:
                entry.findings.clear()
        if errors.nonfinite:
            entry.error = entry.own_error = None
            if not entry.is_tainted:
                text = f"{errors.nonfinite:,} values are NaN or Inf only in the quantised run"
                entry.findings.append(Finding("nonfinite", text))
                entry.own_error = math.inf
        elif excess > max(_SATURATED, _GROWTH * inherited):
            self._explain_excess(entry, excess, sources)
        if entry.is_tainted and not entry.findings and (entry.own_error or 0) > _FAULT:
            entry.own_error = None  # it may be the earlier fault's echo, and must not outrank that

    def _explain_excess(self, entry: Entry, excess: float, sources: Sequence[Entry]) -> None:
        record = entry.record
        operands = self._side.inputs_of(record) or [each.record for each in sources[:1]]
        if finding := saturated_pairs(self._side.run, record, operands, excess):
            entry.findings.append(finding)
        elif excess > _FAULT:
            if record.op == "input":
                suspects = "give both runs the same input"
            elif "dynamic" in record.op.lower():
                suspects = (
                    "it rounds its own input and weights, so look for outliers there, or leave it in float"
                )
            elif entry.scale_from == GIVEN:
                suspects = "check that the program uses the given scale, then its weights and bias"
            elif is_conversion(record):
                suspects = (
                    "check its scale, and give the earlier ones with --scales: a fit hides a wrong gain"
                )
            else:
                suspects = "check its weights' scales and its bias"
            text = f"neither rounding nor earlier layers explain an error of {percent(excess)}; {suspects}"
            entry.findings.append(Finding("unexplained", text))
