"""Bringing other tools' dumps to common terms before they are compared."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from dbgext.numerics.derived import reshaped
from dbgext.runs.dump import Dump, tool_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.vendors.infinitrain.naming import in_checker_terms
from dbgext.vendors.mindspore.layouts import pads_to
from dbgext.vendors.nnie.layers import (
    is_quantised,
    judge_layers,
    layer_links,
    layer_options,
    with_layer_rules,
)
from dbgext.verdict.options import Options
from dbgext.verdict.result import Comparison
from dbgext.verdict.runs import compare_records
from dbgext.verdict.side import size_of

Shape = tuple[int, ...]


def _with_shapes(run: Run, shapes: Mapping[int, Shape]) -> Run:
    """A flat tensor is folded into its new shape, and a padded one is cut down to it."""

    def opener(record: Record) -> Tensor:
        tensor, shape = run.opener(record), shapes.get(record.seq)
        if shape is None or math.prod(shape) == tensor.size or not isinstance(tensor, ViewTensor):
            return reshaped(tensor, tensor.shape if shape is None else shape) or tensor
        cut = ViewTensor(tensor.view.sliced([slice(0, size) for size in shape]), tensor.memory)
        cut.dtype = tensor.dtype
        return cut

    records = [
        replace(record, shape=shapes[record.seq]) if record.seq in shapes else record for record in run
    ]
    return replace(run, records=records, opener=opener) if shapes else run


def _unnumbered(name: str) -> str:
    return re.sub(r"-op\d+", "", name).replace("/", "_")


def _without_padding(run: Run, other: Run) -> Run:
    """A padded tensor takes the shape of its namesake, or else the only shape that pads to its own."""
    if not (isinstance(run, Dump) and run.padding):
        return run
    names: dict[Shape, set[str]] = {}
    for record in other:
        if record.shape is not None and not (isinstance(other, Dump) and record.seq in other.padding):
            names.setdefault(record.shape, set()).add(_unnumbered(record.name))
    shapes = {}
    for record in run:
        if (blocks := run.padding.get(record.seq)) and record.shape:
            fitting = [shape for shape in names if pads_to(shape, record.shape, blocks)]
            fitting = [shape for shape in fitting if _unnumbered(record.name) in names[shape]] or fitting
            shapes.update({record.seq: fitting[0]} if len(fitting) == 1 else {})
    return _with_shapes(run, shapes)


def _with_lent_shapes(run: Run, pairs: list[tuple[Record, Record]]) -> Run:
    shapeless = run.shapeless if isinstance(run, Dump) else set()
    shapes = {
        ours.seq: theirs.shape
        for ours, theirs in pairs
        if ours.seq in shapeless and theirs.shape is not None and size_of(ours) == size_of(theirs)
    }
    return _with_shapes(run, shapes)


def _fitted(actual: Run, reference: Run, pairs: list[tuple[Record, Record]]) -> tuple[Run, Run]:
    actual = _with_lent_shapes(_without_padding(actual, reference), pairs)
    fitted = {record.seq: record for record in actual}
    mirrored = [(theirs, fitted[ours.seq]) for ours, theirs in pairs]
    return actual, _with_lent_shapes(_without_padding(reference, actual), mirrored)


def fit_lone_tensors(actual: Run, reference: Run, options: Options) -> tuple[Run, Run, Options]:
    if is_quantised(actual) or is_quantised(reference):
        options = layer_options(options)
    return *_fitted(actual, reference, [(actual.records[0], reference.records[0])]), options


def compare_dumps(actual: Run, reference: Run, options: Options) -> Comparison:
    """Compare two runs of one rank each, whichever tools wrote them."""
    notes: list[str] = []
    if "infinitrain" in (tool_of(actual), tool_of(reference)):
        actual, reference, notes = in_checker_terms(actual, reference)
    is_by_layer, has_own_bar = is_quantised(actual) or is_quantised(reference), bool(options.override)
    links = layer_links(actual, reference, options) if is_by_layer else []
    actual, reference = _fitted(actual, reference, links)
    if is_by_layer:
        options = with_layer_rules(layer_options(options), links, (actual, reference))
    result = compare_records(actual, reference, options)
    result.notes += notes
    if is_by_layer and result.pairs:
        judge_layers(result, (actual, reference), has_own_bar)
    if isinstance(actual, Dump):
        for pair in result.pairs:
            pair.stack = actual.stacks.get(pair.actual_record.seq, [])
    return result
