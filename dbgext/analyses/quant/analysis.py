"""A float run, and perhaps its quantised run, in; one Analysis out."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from dbgext.analyses.quant.pairing import Pairer
from dbgext.analyses.quant.ranking import Ranker
from dbgext.analyses.quant.result import GIVEN, Analysis, Entry
from dbgext.analyses.quant.selection import (
    fingerprint,
    has_values,
    is_codes,
    is_float,
    is_narrow_codes,
    without_setup,
)
from dbgext.analyses.quant.settings import Settings
from dbgext.analyses.quant.survey import survey_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.verdict.families import family_in
from dbgext.verdict.side import is_move


def _is_weight(record: Record) -> bool:
    return record.role == "input" and record.slot > 0 and record.op != "input"


def _across_steps(run: Run, settings: Settings) -> list[list[Record]]:
    """One scale has to serve a tensor at every step, so its records are surveyed together."""
    groups: dict[Hashable, list[Record]] = collections.defaultdict(list)
    uses: collections.Counter[Hashable] = collections.Counter()
    seen = set()
    for record in without_setup(run, run):
        if not (is_float(record) and has_values(record)):
            continue
        is_repeat = fingerprint(record) in seen and (record.role == "input" or is_move(record))
        seen.add(fingerprint(record))
        if not is_repeat or record.name in settings.scales:
            shape = record.shape or ()
            axis = settings.channel_axis(record, shape, _is_weight(record))
            uses[record.step, record.name] += 1
            channels = None if axis is None else (axis, len(shape), shape[axis])
            groups[record.name, uses[record.step, record.name], channels].append(record)
    return list(groups.values())


def _survey_run(run: Run, settings: Settings, analysis: Analysis) -> list[Entry]:
    entries = []
    for records in _across_steps(run, settings):
        first, shape = records[0], records[0].shape or ()
        axis = settings.channel_axis(first, shape, _is_weight(first))
        scheme = settings.scheme_for([first.name], shape, axis)
        try:
            survey = survey_of(list(map(run.tensor, records)), axis, settings.code_type, scheme)
        except DbgextError as error:
            analysis.notes.append(f"'{first.name}' was left out: {error.cause}")
            continue
        entries.append(Entry(first, survey, survey.findings, GIVEN if scheme else None))
    return entries


def _without_calibration(run: Run, analysis: Analysis) -> Run:
    """A program may calibrate in float first, and those steps would pair best with the float run."""
    computed = (each for each in run if is_narrow_codes(each) and family_in(run, each) in ("conv", "linear"))
    first = min((each.step for each in computed), default=0)
    records = [each for each in run if each.step >= first]
    if len(records) == len(run):
        return run
    analysis.notes.append(f"the quantised run computes with codes from step {first}, and is read from there")
    return replace(run, records=records)


def _rank_layers(floats: Run, quantised: Run, settings: Settings, analysis: Analysis) -> list[Entry]:
    quantised = _without_calibration(quantised, analysis)
    pairer = Pairer(floats, quantised)
    links, unmatched = pairer.pair(settings.rules)
    if any(map(is_narrow_codes, unmatched)) and not any(is_codes(link.record) for link in links):
        raise DbgextError(
            f"no quantised tensor of {quantised.path} pairs with one of {floats.path}",
            "record both on the same input, or pair them with --map",
        )
    analysis.unmatched += unmatched
    ranker = Ranker(floats, quantised, pairer, settings)
    for link in links:
        ranker.add(link)
    return ranker.entries


def _parts(run: Run) -> dict[int | None, Run]:
    parts: dict[int | None, Run] = dict(run.ranks.items())
    return parts or {None: run}


def _check_values(run: Run, label: str, analysis: Analysis) -> None:
    records = [record for part in _parts(run).values() for record in part if not record.uninitialized]
    if not any(map(has_values, records)):
        reason = next((record.error for record in records if record.error), None)
        raise DbgextError(f"{run.path} holds no values", reason or "record tensors, without --stats-only")
    if label == "float" and not any(is_float(record) and has_values(record) for record in records):
        raise DbgextError(f"{run.path} holds no float tensors", "give the float run first")
    analysis.notes += [f"the {label} run is incomplete: {gap}" for gap in run.gaps]
    if missing := sum(not record.has_values and record.phase != "setup" for record in records):
        analysis.notes.append(f"the {label} run has no values for {counted(missing, 'tensor')}")


def _has_codes(run: Run) -> bool:
    return any(is_narrow_codes(each) for part in _parts(run).values() for each in without_setup(part, part))


def _rank_all(floats: Run, quantised: Run, settings: Settings, analysis: Analysis) -> None:
    ours, theirs = _parts(quantised), _parts(floats)
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values()))
    if ours.keys() != theirs.keys():
        raise DbgextError("the two runs have different ranks", "give one rank_N folder of each")
    for rank in ours:
        for entry in _rank_layers(theirs[rank], ours[rank], settings, analysis):
            entry.rank = rank
            analysis.entries.append(entry)
    is_swapped = _has_codes(floats) and not _has_codes(quantised)
    if not analysis.entries:
        raise DbgextError(
            f"no tensor of {quantised.path} pairs with one of {floats.path}",
            "give the float run first" if is_swapped else "check their shapes, or pair them with --map",
        )
    if is_swapped:
        analysis.notes.append("only the first run has integer codes; the float run should come first")
    analysis.entries.sort(key=lambda entry: 1 if entry.own_error is None else -entry.own_error)
    if any(entry.is_rough for entry in analysis.entries):
        analysis.notes.append(
            "scales fitted at or after a faulty layer are rough, and are judged only for clipping; "
            "mend that layer, or give them with --scales"
        )


def analyse(floats: Run, quantised: Run | None, settings: Settings) -> Analysis:
    analysis = Analysis(str(floats.path), None if quantised is None else str(quantised.path))
    _check_values(floats, "float", analysis)
    with np.errstate(all="ignore"):
        if quantised is not None:
            _check_values(quantised, "quantised", analysis)
            _rank_all(floats, quantised, settings, analysis)
        else:
            for rank, run in _parts(floats).items():
                for entry in _survey_run(run, settings, analysis):
                    entry.rank = rank
                    analysis.entries.append(entry)
    if not analysis.entries:
        raise DbgextError(f"no float tensor of {floats.path} could be read", "check it with `dbgext show`")
    if unused := [key for key in settings.scales if key not in settings.used]:
        raise DbgextError(f"the scale for '{unused[0]}' matches no tensor", "list them with `dbgext show`")
    names = collections.Counter(
        (entry.rank, entry.record.step, entry.record.name) for entry in analysis.entries
    )
    for entry in analysis.entries:
        entry.has_namesake = names[entry.rank, entry.record.step, entry.record.name] > 1
    return analysis
