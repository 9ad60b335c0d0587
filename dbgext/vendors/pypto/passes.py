"""One PyPTO verify folder: which compiler pass, and which of its operators, first leaves the baseline."""

from __future__ import annotations

import collections
import functools
from dataclasses import replace
from pathlib import Path

from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import coarser
from dbgext.numerics.pair import compare_under, judge
from dbgext.numerics.tolerance import Tolerance, rounding_of
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.vendors.origins import label_origins
from dbgext.vendors.pypto.report import (
    BASELINE,
    FIRST_REPORT,
    Output,
    own_verdicts,
    read_outputs,
    report_in,
)
from dbgext.verdict.options import Options
from dbgext.verdict.result import Comparison, Pair, Unmatched

# Their result is a whole tensor of which they have written only a part so far.
_WRITES_A_PART = ("ASSEMBLE", "COPY_OUT", "OUTCAST")


def _key(output: Output) -> tuple[str, ...]:
    """Magic numbers are unique only within a function."""
    name = output.name
    return name.loop, name.function, name.raw_magic, name.opcode, output.dtype


def _region(tile: Output, whole: Output) -> list[slice] | None:
    """Where a pass's result lies in the baseline's. None unless the reports leave no doubt."""
    is_partial = any(word in tile.name.opcode for word in _WRITES_A_PART)
    if is_partial and (tile.name.op_magic, tile.target) != (whole.name.op_magic, whole.target):
        return None
    if not (len(tile.offset) == len(whole.offset) == len(tile.shape) == len(whole.shape)) or is_partial:
        is_same = (tile.name.tensor_magic, tile.shape) == (whole.name.tensor_magic, whole.shape)
        return [slice(0, size) for size in tile.shape] if is_same else None
    starts = [ours - theirs for ours, theirs in zip(tile.offset, whole.offset)]
    fits = all(0 <= start <= outer - size for start, size, outer in zip(starts, tile.shape, whole.shape))
    return [slice(start, start + size) for start, size in zip(starts, tile.shape)] if fits else None


def _counterpart(tile: Output, candidates: list[Output]) -> tuple[Output, list[slice]] | None:
    found = [(whole, region) for whole in candidates if (region := _region(tile, whole)) is not None]
    if len(found) > 1:
        found = [each for each in found if each[0].name == tile.name]
    return found[0] if len(found) == 1 else None


def _opened(tile: Output, whole: Output, region: list[slice]) -> tuple[Tensor, Tensor]:
    reference = whole.open()
    assert isinstance(reference, ViewTensor)
    return tile.open(), ViewTensor(reference.view.sliced(region), reference.memory)


def _record(seq: int, output: Output) -> Record:
    name = output.name
    place = f"{output.stage}/{name.opcode} {name.op_magic}" + (f" [{name.loop}]" if name.loop else "")
    return Record(seq, place, name.opcode, shape=output.shape, scope=output.stage, file=output.path.name)


def _pair(
    ours: Record, theirs: Record, opener: functools.partial[tuple[Tensor, Tensor]], options: Options
) -> Pair:
    actual, reference = opener()
    metrics, dtype = measure(actual, reference, see_past_masks=False), coarser(actual.dtype, reference.dtype)
    tolerance = Tolerance.default(rounding_of(dtype).fresh, dtype, metrics)
    result = judge(actual, reference, metrics, tolerance.overridden(options.override_for(ours, theirs)))
    return Pair(ours, theirs, result, opener)


def _account_for_passes(result: Comparison, stages: list[str], verdicts: dict[str, bool]) -> None:
    """Late passes leave few operators that can be traced back, but PyPTO checks their final results."""
    compared = {pair.actual_record.scope for pair in result.pairs}
    failing = result.first.actual_record.scope if result.first else None
    if verdicts.get(BASELINE) is False:
        result.incomplete.append(f"PyPTO's report says that {BASELINE} itself differs from the golden data")
    for stage in stages[: stages.index(failing) if failing else None]:
        if verdicts.get(stage) is False:
            result.incomplete.append(f"PyPTO's report fails {stage}, in an operator that has no counterpart")
        elif stage not in compared and stage not in verdicts:
            result.incomplete.append(f"no operator of {stage} has a counterpart in {BASELINE}")
    if failing:
        result.notes.insert(0, f"the first pass with a wrong operator is {failing}")
        if verdicts.get(failing):
            result.notes.append(
                "PyPTO accepted that pass's final results, so the difference may not reach them"
            )


def compare_passes(folder: Path, options: Options) -> Comparison:
    if (report := report_in(folder)) is None:
        raise DbgextError(
            f"REFERENCE is required, since {folder} is not a PyPTO verify folder", "give two paths"
        )
    if not options.override:
        rule = "pypto-0.1" if report.name.lower() == FIRST_REPORT else "pypto-0.2"
        options = replace(options, override=replace(options.override, rule=rule))
    outputs, gaps = read_outputs(report)
    result = Comparison(str(folder), str(folder / BASELINE), [], incomplete=list(gaps))
    baseline: dict[tuple[str, ...], list[Output]] = collections.defaultdict(list)
    for output in outputs:
        baseline[_key(output)] += [output] if output.stage == BASELINE else []
    seqs = {output.path: seq for seq, output in enumerate(outputs)}
    stages = {stage: place for place, stage in enumerate(dict.fromkeys(each.stage for each in outputs))}
    tiles = sorted((each for each in outputs if each.stage != BASELINE), key=lambda each: stages[each.stage])
    unread = []
    for done, tile in enumerate(tiles):
        options.progress("comparing", done, len(tiles))
        ours, found = _record(seqs[tile.path], tile), _counterpart(tile, baseline[_key(tile)])
        try:
            if found is None:
                result.unmatched.append(Unmatched("actual", ours))
            else:
                theirs = _record(seqs[found[0].path], found[0])
                result.pairs.append(_pair(ours, theirs, functools.partial(_opened, tile, *found), options))
        except DbgextError as error:
            result.unmatched.append(Unmatched("actual", ours, error.cause))
            unread.append(error.cause)
    if unread:
        result.incomplete.append(f"{counted(len(unread), 'pair')} could not be compared: {unread[0]}")
    if not result.pairs:
        reason = next(iter(unread + gaps), f"no operator in {report} has a counterpart in {BASELINE}")
        raise DbgextError(f"nothing was compared: {reason}", "save the tensors of the baseline and of a pass")
    label_origins(result.pairs)
    if first := next((pair for pair in result.pairs if not pair.same), None):
        first.result = compare_under(
            *first.open(), options.override_for(first.actual_record, first.reference_record)
        )
        result.first = first
    _account_for_passes(result, [stage for stage in stages if stage != BASELINE], own_verdicts(folder))
    return result
