"""The page of `dbgext diff`."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dbgext.report.diff import error_text, headline, overview_rows, place_text, stage_text, suspect_rows
from dbgext.report.diff_data import pair_fields
from dbgext.report.pages.calls import Call, Excerpt, call_of, calls_of, excerpts_of, places_of
from dbgext.report.pages.charts import Chart, Sample, chart_of
from dbgext.report.pages.graph import Drawing, graph_around
from dbgext.report.pages.marks import Mark
from dbgext.report.pages.modules import is_in_a_module, module_tree
from dbgext.report.pages.paths import ShortPaths, paths_in
from dbgext.report.pages.pictures import Figure, pair_figures
from dbgext.report.pages.render import MOST_ROWS, render
from dbgext.report.pages.tokens import token_chart
from dbgext.report.pages.training import training_charts
from dbgext.report.pair import metric_rows, types_text, values_text
from dbgext.tensor.view import shape_text
from dbgext.verdict.result import ORIGIN, Comparison, Pair
from dbgext.verdict.side import Side

_MOST_SUSPECTS = 3
_MOST_ORIGINS = 100


class Suspect(NamedTuple):
    pair: Pair
    place: str
    facts: list[tuple[str, str]]
    measures: list[tuple[str, str]]
    graph: Drawing | None
    call: Call | None
    excerpts: list[Excerpt]
    figures: list[Figure]


def _mark(pair: Pair) -> Mark:
    if pair.basis == "absent":
        return Mark(pair.status, pair.reason.kind if pair.reason else "", pair.error)
    if pair.basis == "kernel":
        return Mark(pair.status, "" if pair.same else "differs")
    return Mark(pair.status, error_text(pair.error), pair.error)


def _why(pair: Pair) -> str:
    """The reason if there is one, else how the error looks, else how large it is."""
    if pair.reason and pair.reason.kind != "kernel":
        return pair.reason.text
    metrics = pair.result.metrics
    if pair.cause != "unknown" or pair.basis != "values" or not (metrics and metrics.max_abs):
        return next(iter(pair.evidence), "")
    if metrics.size == 1:
        return f"the value is {values_text(metrics.max_abs.actual, metrics.max_abs.reference)}"
    inputs = "its inputs agree, but " if pair.inputs_agreed and not pair.reason else ""
    tokens = f", from token {pair.token} on" if pair.token else ""
    return f"{inputs}the relative L2 error is {error_text(pair.error)}{tokens}"


def _is_missing(pair: Pair) -> bool:
    """Whether its one record is the reference's."""
    return pair.basis == "absent"


def _graph(pair: Pair, marks: Mapping[Pair, Mark], ours: Side, theirs: Side) -> Drawing | None:
    if _is_missing(pair):
        by_seq = {each.reference_record.seq: mark for each, mark in marks.items() if each.basis != "absent"}
    else:
        by_seq = {each.actual_record.seq: mark for each, mark in marks.items() if not _is_missing(each)}
    centre = pair.actual_record
    return graph_around(theirs if _is_missing(pair) else ours, centre, {**by_seq, centre.seq: _mark(pair)})


def _marks(result: Comparison, rank: int | None) -> dict[Pair, Mark]:
    """Of one rank's results. An operator's recorded inputs only repeat those."""
    evidence = {given for pair in result.pairs for given in pair.inputs if given.status != ORIGIN}
    return {pair: _mark(pair) for pair in result.pairs if pair.rank == rank and pair not in evidence}


def _suspect(pair: Pair, result: Comparison) -> Suspect:
    sides, graph, call = result.sides.get(pair.rank), None, None
    measures = metric_rows(pair.result) if pair.basis == "values" else []
    facts = [("tensor", types_text(pair.result))] if pair.same else suspect_rows(pair, result)
    facts = [
        row for row in facts if row not in measures and not (pair is result.first and row[0] == "reason")
    ]
    measures = [row for row in measures if result.is_lone_pair or row[0] != "would pass with"]
    if sides:
        graph = _graph(pair, _marks(result, pair.rank), *sides)
        is_alone = pair.basis == "absent" or result.training is not None
        call = call_of(sides[_is_missing(pair)], pair.actual_record) if is_alone else calls_of(pair, *sides)
    facts = [row for row in facts if not (call and row[0] == "arguments")]
    stack = [("Source", line.place) for line in pair.stack if line.is_users]
    places = [*stack, *places_of(pair.actual_record), *places_of(pair.reference_record, "Reference")]
    figures = pair_figures(*pair.open()) if pair.basis == "values" else []
    return Suspect(pair, place_text(pair), facts, measures, graph, call, excerpts_of(places), figures)


def _depth_chart(marks: Mapping[Pair, Mark]) -> Chart | None:
    return chart_of(
        [
            Sample(
                pair.actual_record.operator_number if pair.number is None else pair.number,
                pair.actual,
                mark,
                mark.error,
                pair.result.tolerance.relative_l2 if pair.result.tolerance else None,
            )
            for pair, mark in marks.items()
            if pair.basis != "kernel" and not _is_missing(pair)
        ]
    )


def _token_charts(result: Comparison, pairs: Sequence[Pair]) -> list[tuple[Pair, Chart]]:
    """In the first wrong tensor, and in the model's output."""
    sides = result.sides.get(pairs[0].rank) if pairs else None
    worst = result.outputs  # each look at it goes through all results
    outputs = [pair for pair in pairs if pair.measured_record.name == worst.name]
    chosen = result.first, next((pair for pair in outputs if pair.error == worst.error), None)
    return [
        (pair, chart)
        for pair in dict.fromkeys(chosen)
        if sides and pair in pairs and pair and (chart := token_chart(pair, pairs, *sides))
    ]


def _has_better_modules_in_reference(pairs: Iterable[Pair]) -> bool:
    """An optimiser gives fused nodes names such as Gelu_token_66, which say nothing of their place."""
    return (
        sum(is_in_a_module(each.reference_record) - is_in_a_module(each.actual_record) for each in pairs) > 0
    )


def _listed(result: Comparison) -> list[Pair]:
    """A run too long for a browser shows its origins and the stretch around the first."""
    middle = result.pairs.index(result.first) if result.first else 0
    start = max(0, min(middle - MOST_ROWS // 2, len(result.pairs) - MOST_ROWS))
    origins = set(result.origins[:_MOST_ORIGINS])
    return [pair for n, pair in enumerate(result.pairs) if start <= n < start + MOST_ROWS or pair in origins]


def _short_paths(result: Comparison) -> ShortPaths:
    records = [each for pair in result.pairs for each in (pair.actual_record, pair.reference_record)]
    others = paths_in(text for each in result.environment for text in (each.actual, each.reference))
    others += [line.file for pair in result.origins[:_MOST_ORIGINS] for line in pair.stack]
    return ShortPaths(
        (result.actual_path, result.reference_path),
        records + [each.record for each in result.unmatched],
        others,
    )


def comparison_html(result: Comparison) -> str:
    first = result.first
    rank = (first or result.pairs[0]).rank
    marks = _marks(result, rank)
    suspects = dict.fromkeys(filter(None, (first, result.largest_jump, *result.origins)))
    shown = result.pairs if result.is_lone_pair else list(suspects)[:_MOST_SUSPECTS]
    is_references_tree = _has_better_modules_in_reference(marks)
    record_of = operator.attrgetter("reference_record" if is_references_tree else "actual_record")
    return render(
        "diff.html",
        _short_paths(result),
        result=result,
        verdict=result.verdict if result.conclusive else "inconclusive",
        summary=headline(result).partition(": ")[2],
        why=first and _why(first),
        is_missing=bool(first and _is_missing(first)),
        has_values=result.pairs[0].basis != "kernel",
        rank=rank,
        counts=collections.Counter(pair.status for pair in result.pairs),
        overview=[] if result.is_lone_pair else [row for row in overview_rows(result) if row[0] != "pairs"],
        suspects=[_suspect(pair, result) for pair in shown],
        training=result.training and training_charts(result.training),
        stage=first and result.training and stage_text(result.training),
        depth=None if result.training else _depth_chart(marks),
        tokens=[] if result.training else _token_charts(result, list(marks)),
        tree=module_tree(
            ((record_of(pair), mark) for pair, mark in marks.items()), record_of(first) if first else None
        ),
        is_references_tree=is_references_tree,
        rows=[(pair, pair_fields(pair)) for pair in _listed(result)],
        unmatched=result.unmatched[:MOST_ROWS],
        shape_text=shape_text,
    )
