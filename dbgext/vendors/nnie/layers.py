"""Judging NNIE's quantised layers by cosine similarity, as its own tools do."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.tolerance import Override
from dbgext.runs.dump import Dump
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.links import LEFT_OUT
from dbgext.verdict.pairing.mapping import Rule, resolve
from dbgext.verdict.result import INHERITED, ORIGIN, Comparison, Pair
from dbgext.verdict.side import Side, size_of

Link = tuple[Record, Record]

_USUAL_BAR = Override(cosine=0.99, relative_l2=0.25)
_RELATED = 0.9  # a cosine that different layers seldom reach
_TIE = 1e-4
_SAMPLES = 4096
_SMALLEST_DROP = 0.005
_SHARP = 4  # times the worst earlier distance from 1


def is_quantised(run: Run) -> bool:
    return isinstance(run, Dump) and bool(run.quantised)


def _is_board(run: Run) -> bool:
    """A board writes only the outputs of its segments, and neither their names nor their shapes."""
    return isinstance(run, Dump) and all(record.seq in run.shapeless or record.error for record in run)


def layer_options(options: Options) -> Options:
    return options if options.override else replace(options, override=_USUAL_BAR)


def _directions(run: Run, records: Sequence[Record]) -> dict[int, Array]:
    found = {}
    for record in records:
        with contextlib.suppress(DbgextError), np.errstate(all="ignore"):
            values = run.tensor(record).read().real.reshape(-1)
            if values.size > _SAMPLES:
                values = values[np.random.default_rng(0).integers(values.size, size=_SAMPLES)]
            values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
            found[record.seq] = values / (np.linalg.norm(values) or 1)
    return found


def _name(record: Record) -> str:
    """As a file name spells it."""
    return record.name.replace("/", "_")


def _links(run: Run, seekers: list[Record], other: Run, offers: list[Record]) -> list[Link]:
    """A layer keeps its namesake, unless it is far more like one that no name claims, as after fusion."""
    ours, theirs = _directions(run, seekers), _directions(other, offers)
    counts = collections.Counter(_name(record) for record in offers)
    namesakes = {_name(record): record for record in offers if counts[_name(record)] == 1}
    claimed = {_name(record) for record in seekers}
    by_size: dict[int, list[Record]] = collections.defaultdict(list)
    for record in offers:
        by_size[size_of(record)] += [record] if record.seq in theirs else []
    options, is_board = [], _is_board(run)
    for record in (record for record in seekers if record.seq in ours):
        namesake = namesakes.get(_name(record))
        if namesake and namesake not in by_size[size_of(record)]:
            options.append((0.0, record, namesake))
            continue
        cosines = [(float(ours[record.seq] @ theirs[each.seq]), each) for each in by_size[size_of(record)]]
        to_beat = max((1 - (1 - cosine) / 2 for cosine, each in cosines if each is namesake), default=0.0)
        # A copy of a claimed layer must not settle for one that is merely like it.
        to_beat = max([to_beat, _RELATED, *(cosine - _TIE for cosine, _ in cosines)])
        for cosine, each in cosines:
            is_free = _name(each) not in claimed and (is_board or cosine > to_beat)
            if each is namesake or is_free:
                options.append((1 - cosine, record, each))
    partners: dict[int, Link] = {}
    taken = set()
    for _, record, each in sorted(options, key=lambda option: (option[0], -option[2].seq)):
        if record.seq not in partners and each.seq not in taken:
            partners[record.seq] = record, each
            taken.add(each.seq)
    return [partners[seq] for seq in sorted(partners)]


def _unmapped(runs: tuple[Run, Run], options: Options) -> tuple[list[Record], list[Record]]:
    ours, theirs = (Side(run).subjects for run in runs)
    forced, our_ignored, their_ignored = resolve(options.rules, ours, theirs)
    rows, columns = {*our_ignored, *(row for row, _ in forced)}, {*their_ignored, *(at for _, at in forced)}
    return (
        [record for place, record in enumerate(ours) if place not in rows and record.file],
        [record for place, record in enumerate(theirs) if place not in columns and record.file],
    )


def layer_links(actual: Run, reference: Run, options: Options) -> list[Link]:
    ours, theirs = _unmapped((actual, reference), options)
    if is_quantised(actual) and (_is_board(actual) or not _is_board(reference)):
        return _links(actual, ours, reference, theirs)
    return [(ours, theirs) for theirs, ours in _links(reference, theirs, actual, ours)]


def with_layer_rules(options: Options, links: Sequence[Link], runs: tuple[Run, Run]) -> Options:
    rules = [Rule(ours.file, theirs.file, "the layers") for ours, theirs in links]
    ours, theirs = _unmapped(runs, replace(options, rules=[*options.rules, *rules]))
    if _is_board(runs[0]) and not _is_board(runs[1]):
        rules += [Rule(None, record.file, "the layers") for record in theirs]
    elif _is_board(runs[1]) and not _is_board(runs[0]):
        rules += [Rule(record.file, None, "the layers") for record in ours]
    elif 2 * sum(_name(one) == _name(other) for one, other in links) > len(links):
        # Where names agree, a quantised layer with no namesake or likeness is one that the mapper inserted.
        our_names, their_names = ({_name(record) for record in run} for run in runs)
        if not is_quantised(runs[1]):
            rules += [Rule(each.file, None, "the layers") for each in ours if _name(each) not in their_names]
        elif not is_quantised(runs[0]):
            rules += [Rule(None, each.file, "the layers") for each in theirs if _name(each) not in our_names]
    return replace(options, rules=[*options.rules, *rules])


def layer_cosines(pairs: Sequence[Pair]) -> dict[Pair, float | None]:
    inputs = {given for pair in pairs for given in pair.inputs}
    return {
        pair: pair.result.metrics.cosine if pair.result.metrics and pair.basis == "values" else None
        for pair in pairs
        if pair not in inputs
    }


def first_sharp_drop(pairs: Sequence[Pair]) -> Pair | None:
    """Quantisation noise grows slowly from layer to layer."""
    worst = 0.0
    for pair, cosine in layer_cosines(pairs).items():
        if cosine is not None:
            if 1 - cosine > max(worst + _SMALLEST_DROP, min(_SHARP * worst, worst + 0.05)):
                return pair
            worst = max(worst, 1 - cosine)
    return None


def _has_swapped_colours(pair: Pair) -> bool:
    shape = pair.result.actual_shape
    if pair.basis != "values" or not pair.result.metrics or len(shape) not in (3, 4) or shape[-3] != 3:
        return False
    ours, theirs = (tensor.read().astype(float) for tensor in pair.open())
    return bool(np.linalg.norm(np.flip(ours, -3) - theirs) < np.linalg.norm(ours - theirs) / 4)


def _account_for_boards(result: Comparison, runs: tuple[Run, Run]) -> None:
    for label, run in zip(("actual", "reference"), runs):
        if not _is_board(run):
            continue
        for item in result.unmatched:
            if item.side == label and item.reason != LEFT_OUT and not item.record.error:
                result.incomplete.append(
                    f"no tensor fits the {size_of(item.record):,} values of '{item.name}'"
                )
        if result.first:
            result.first.remarks.append(
                "a board's file has no layer name, so it was paired by size and value"
            )


def judge_layers(result: Comparison, runs: tuple[Run, Run], has_own_bar: bool) -> None:
    result.is_by_layer = True
    # A photograph's colours are so alike that swapping them can pass the usual bar.
    image = next(iter(layer_cosines(result.pairs)))
    if not (has_own_bar and image.same) and _has_swapped_colours(image):
        if result.first and result.first is not image:
            result.first.status = INHERITED
        image.result.same, image.status, result.first = False, ORIGIN, image
        evidence = (
            "channels 0 and 2 are swapped: RGB against BGR",
            "check RGB_order in the mapper's settings",
        )
        image.result.diagnosis = Diagnosis("channel-order", evidence)
    if drop := first_sharp_drop(result.pairs):
        result.notes.append(f"the cosine first drops sharply at '{drop.actual}'")
    _account_for_boards(result, runs)
    for item in result.unmatched:
        item.reason = "no counterpart" if item.reason == LEFT_OUT else item.reason
