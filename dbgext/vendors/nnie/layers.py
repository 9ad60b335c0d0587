"""Judging NNIE's quantised layers by cosine similarity, as its own tools do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.tolerance import Override
from dbgext.runs.dump import Dump
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.links import LEFT_OUT
from dbgext.verdict.pairing.mapping import Rule, resolve
from dbgext.verdict.pairing.pair import pair_runs
from dbgext.verdict.pairing.probing import RELATED, Prober
from dbgext.verdict.result import INHERITED, ORIGIN, Comparison, Pair
from dbgext.verdict.side import Side, size_of

Link = tuple[Record, Record]

_USUAL_BAR = Override(cosine=0.99, relative_l2=0.25)
_SMALLEST_DROP = 0.005
_SHARP = 4  # times the worst earlier distance from 1


def is_quantised(run: Run) -> bool:
    return isinstance(run, Dump) and bool(run.quantised)


def _is_board(run: Run) -> bool:
    """A board writes only the outputs of its segments, and neither their names nor their shapes."""
    return isinstance(run, Dump) and all(record.seq in run.shapeless or record.error for record in run)


def layer_options(options: Options) -> Options:
    return options if options.override else replace(options, override=_USUAL_BAR)


def _name(record: Record) -> str:
    """As a file name spells it."""
    return record.name.replace("/", "_")


def _unmapped(runs: tuple[Run, Run], options: Options) -> tuple[list[Record], list[Record]]:
    ours, theirs = (Side(run).subjects for run in runs)
    forced, our_ignored, their_ignored = resolve(options.rules, ours, theirs)
    rows, columns = {*our_ignored, *(row for row, _ in forced)}, {*their_ignored, *(at for _, at in forced)}
    return (
        [record for place, record in enumerate(ours) if place not in rows and record.file],
        [record for place, record in enumerate(theirs) if place not in columns and record.file],
    )


def layer_links(actual: Run, reference: Run, options: Options) -> list[Link]:
    """Return the pairs that a name or the values bear out, and all of a board's, which has no names."""
    runs = actual, reference
    ours, theirs = (
        Side(replace(run, records=[replace(each, name=_name(each), call=None) for each in records]))
        for run, records in zip(runs, _unmapped(runs, options))
    )
    prober, has_board = Prober(*runs), any(map(_is_board, runs))
    originals = [{record.seq: record for record in run} for run in runs]

    def is_borne_out(one: Record, other: Record) -> bool:
        if one.name == other.name or size_of(one) != size_of(other):
            return one.name == other.name
        return has_board or prober.among(one, other, (AS_IT_IS,)).distance < RELATED

    return [
        (originals[0][link.ours.seq], originals[1][link.theirs.seq])
        for link in pair_runs(ours, theirs, Options()).links
        if is_borne_out(link.ours, link.theirs) or link.is_firm
    ]


def with_layer_rules(options: Options, links: Sequence[Link], runs: tuple[Run, Run]) -> Options:
    rules = [Rule(ours.file, theirs.file, "the layers") for ours, theirs in links]
    ours, theirs = _unmapped(runs, replace(options, rules=[*options.rules, *rules]))
    our_names, their_names = ({_name(record) for record in run} for run in runs)
    if _is_board(runs[0]) and not _is_board(runs[1]):
        rules += [Rule(None, record.file, "the layers") for record in theirs]
    elif _is_board(runs[1]) and not _is_board(runs[0]):
        rules += [Rule(record.file, None, "the layers") for record in ours]
    elif 2 * len(our_names & their_names) > len(links):
        # Where names agree, a quantised layer with no namesake or likeness is one that the mapper inserted.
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
