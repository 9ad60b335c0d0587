"""`dbgext.compare`: runs, files or arrays in; one Comparison out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dbgext.api.opening import open_run
from dbgext.api.ranks import compare_ranks
from dbgext.numerics.pair import compare_under
from dbgext.numerics.tolerance import Override
from dbgext.runs.checkpoints import are_checkpoints
from dbgext.runs.dump import tool_of
from dbgext.runs.graph import VALUE
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import PathLike
from dbgext.support.wording import counted
from dbgext.tensor.source import ArrayTensor
from dbgext.vendors.common_terms import compare_dumps, fit_lone_tensors
from dbgext.vendors.llama_log.digits import compare_digits
from dbgext.vendors.onednn.kernels import compare_kernels
from dbgext.verdict.long_runs import compare_long_runs
from dbgext.verdict.options import Options, pattern_matches
from dbgext.verdict.pairing.mapping import NameMap, read_rules
from dbgext.verdict.result import ORIGIN, SAME, Comparison, Pair
from dbgext.verdict.results.rule import Outcome
from dbgext.verdict.sketches import NeedsValues
from dbgext.verdict.training.updates import compare_training


def _as_run(operand: Any, label: str) -> Run:
    if isinstance(operand, Run):
        return operand
    if isinstance(operand, (str, os.PathLike)):
        return open_run(operand)
    arrays = operand if isinstance(operand, Mapping) else {label: operand}
    tensors = [ArrayTensor(values) for values in arrays.values()]
    records = [
        Record(seq, str(name), str(name), shape=tensor.shape, dtype=tensor.dtype.name, file=str(name))
        for seq, (name, tensor) in enumerate(zip(arrays, tensors))
    ]
    return Run(Path(label), records, lambda record: tensors[record.seq], {"order": "file"})


def _is_lone_tensor(run: Run) -> bool:
    return len(run) == 1 and run.complete and "order" in run.info and not run.path.is_dir()


def _compare_lone_tensors(actual: Run, reference: Run, options: Options) -> Comparison:
    """Exactly what tensor-diff says: names do not matter, and shapes must be equal."""
    actual, reference, options = fit_lone_tensors(actual, reference, options)
    ours, theirs = actual.records[0], reference.records[0]
    tensors = actual.tensor(ours), reference.tensor(theirs)
    result = compare_under(*tensors, options.override_for(ours, theirs))
    pair = Pair(ours, theirs, result, lambda: tensors, status=SAME if result.same else ORIGIN)
    return Comparison(
        str(actual.path),
        str(reference.path),
        [pair],
        first=None if pair.same else pair,
        is_lone_pair=True,
        results=[Outcome(VALUE, theirs.name, 0, pair.same, pair.error, tensor=ours.name)],
    )


def _is_by_rank(actual: Run, reference: Run) -> bool:
    """Without a graph, a shard cannot be told from a fault."""
    have_graphs = all(part.graph for part in (*actual.ranks.values(), reference))
    return bool(actual.ranks and reference.ranks) or (len(actual.ranks) > 1 and have_graphs)


def _sole_rank(run: Run, is_reference: bool = False) -> Run:
    if len(run.ranks) > 1:
        raise DbgextError(
            f"{run.path} has {len(run.ranks)} ranks, and the other run has none",
            f"give one of them, such as {run.ranks[min(run.ranks)].path}"
            + (
                ", or name it first, as the actual run"
                if is_reference and run.ranks[min(run.ranks)].graph
                else ""
            ),
        )
    return run.ranks[min(run.ranks)] if run.ranks else run


def _check_patterns(options: Options, runs: tuple[Run, Run]) -> None:
    parts = [part for run in runs for part in (run, *run.ranks.values())]
    for pattern in (*options.by_pattern, *options.accepted):
        if not any(pattern_matches(pattern, record) for part in parts for record in part):
            what = "the tolerance for" if pattern in options.by_pattern else "--accept"
            raise DbgextError(
                f"{what} '{pattern}' matches no tensor or operator", "check it with `dbgext show`"
            )


def _remark_on_the_nearer_side(first: Pair, actual: Run, reference: Run) -> None:
    if first.rank is not None:
        actual, reference = actual.ranks[first.rank], reference.ranks.get(first.rank, reference)
    has_inputs = any(
        each.role == "input" and each.op != "input" for run in (actual, reference) for each in run
    )
    if not (has_inputs and first.basis == "values" and first.actual_record.role == "output"):
        return
    from dbgext.check.replay.nearer import (  # most comparisons need none of its many modules
        Output,
        nearer_side,
    )

    counterpart = None if first.seen_in else Output(reference, first.reference_record)
    is_same_layout = not (first.arrangement and first.arrangement.reorders)
    if remark := nearer_side(Output(actual, first.actual_record), counterpart, is_same_layout):
        first.remarks.append(remark)


def compare_runs(actual: Run, reference: Run, options: Options) -> Comparison:
    _check_patterns(options, (actual, reference))
    try:
        by_updates = None if options.concerns_operators else compare_training(actual, reference, options)
    except NeedsValues as error:
        result = _compare_operators(actual, reference, options)
        if not (result.same or (len(actual.ranks) == len(reference.ranks) and not result.is_across_runtimes)):
            result.give_up(error.cause)
        return result
    return _compare_operators(actual, reference, options) if by_updates is None else by_updates


def _compare_operators(actual: Run, reference: Run, options: Options) -> Comparison:
    if "onednn" in (tool_of(actual), tool_of(reference)):
        result = compare_kernels(actual, reference)
    elif "llama_log" in (tool_of(actual), tool_of(reference)):
        result = compare_digits(actual, reference, options)
    elif _is_by_rank(actual, reference):
        result = compare_ranks(actual, reference, options)
    elif _is_lone_tensor(actual) and _is_lone_tensor(reference):
        result = _compare_lone_tensors(actual, reference, options)
    elif are_checkpoints(actual, reference):
        from dbgext.verdict.checkpoints.comparing import compare_checkpoints  # slow to import

        result = compare_checkpoints(actual, reference, options)
    else:
        actual, reference = _sole_rank(actual), _sole_rank(reference, True)
        result = compare_dumps(actual, reference, options)
    if result.first:
        _remark_on_the_nearer_side(result.first, actual, reference)
    if result.pairs:
        return result
    if result.incomplete:
        advice = "pair tensors by hand with --map" if result.is_by_weight else "record it again"
        raise DbgextError(f"nothing was compared: {result.incomplete[0]}", advice)
    for run in (actual, reference):
        if not (run.records or run.ranks):
            raise DbgextError(
                f"nothing was compared: {run.path} holds no tensors", "check how it was recorded"
            )
    sizes = f"{counted(len(actual), 'tensor')} of {actual.path} and {len(reference)} of {reference.path}"
    raise DbgextError(f"nothing was compared: no pair among {sizes}", "pair them by hand with --map")


def _override(pattern: str, bars: Mapping[str, float]) -> Override:
    if unknown := bars.keys() - {"atol", "rtol", "cosine"}:
        raise DbgextError(
            f"'{min(unknown)}' in the tolerance for '{pattern}' is unknown", "use atol, rtol or cosine"
        )
    return Override(bars.get("atol"), bars.get("rtol"), bars.get("cosine"))


def options_from(
    atol: float | None,
    rtol: float | None,
    cosine: float | None,
    tolerances: Mapping[str, Mapping[str, float]] | None,
    mapping: PathLike | NameMap | None,
    rule: str | None = None,
    noise: Run | None = None,
) -> Options:
    by_pattern = {pattern: _override(pattern, bars) for pattern, bars in (tolerances or {}).items()}
    rules = () if mapping is None else read_rules(mapping)
    return Options(Override(atol, rtol, cosine, rule), by_pattern, rules, noise)


def compare(
    actual: Any,
    reference: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    cosine: float | None = None,
    tolerances: Mapping[str, Mapping[str, float]] | None = None,
    mapping: PathLike | NameMap | None = None,
    noise: Any = None,
    partial: bool = False,
    accept: Sequence[str] = (),
    by_operator: bool = False,
) -> Comparison:
    """What `dbgext diff` does. Each side is a path, a Run, an array, or a dict of arrays in execution order.

    `tolerances` gives bars for the tensors or operators that match a pattern, as in
    `{"softmax*": {"atol": 1e-3}}`. `mapping` is a mapping file, or a dict from actual to reference names.
    `noise` is a healthy run, whose error against the reference is taken as the noise. `partial` allows the
    actual run only a part of the reference's input, and `accept` has patterns for origins to set aside.
    `by_operator` compares training runs operator by operator, and not by their updates.
    """
    healthy = None if noise is None else _as_run(noise, "noise")
    options = options_from(atol, rtol, cosine, tolerances, mapping, noise=healthy)
    accepted = [accept] if isinstance(accept, str) else accept
    options = replace(
        options, is_partial=partial, accepted=accepted, is_by_operator=by_operator, measures_all=True
    )
    if isinstance(actual, (str, os.PathLike)) and isinstance(reference, (str, os.PathLike)):
        by_steps = compare_long_runs(Path(actual), Path(reference), options)
        if by_steps is not None:
            return by_steps
    return compare_runs(_as_run(actual, "actual"), _as_run(reference, "reference"), options)
