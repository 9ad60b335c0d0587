"""Comparing runs of several processes: rank by rank, or each rank with a run of one process."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from dbgext.runs.gaps import GapCode
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.run import Run
from dbgext.vendors.common_terms import compare_dumps
from dbgext.verdict.options import Options
from dbgext.verdict.result import INHERITED, ORIGIN, Comparison, Pair

_COLLECTIVES = ("allreduce", "all_reduce", "allgather", "all_gather", "reduce_scatter", "broadcast", "recv")


def _as_ranks(run: Run) -> dict[int, Run]:
    """The processes that ran a model. Without a launcher's numbers, they are ranks in the order of birth."""
    if numbered := {number: part for number, part in run.ranks.items() if "rank" in part.info}:
        return numbered
    parts = {number: part for number, part in run.ranks.items() if part.graph.step_outputs} or run.ranks
    return {
        number: replace(part, info={**part.info, "rank": rank, "world_size": len(parts)})
        for rank, (number, part) in enumerate(parts.items())
    }


def _beside(part: Run, others: Iterable[Run]) -> str | None:
    """Return the runtime of another part that the same process has recorded."""
    pid = part.info.get("pid")
    names = (name for each in others if pid and each.info.get("pid") == pid for name in each.info["runtimes"])
    return next((name for name in names if name not in part.info["runtimes"]), None)


class _Moment(NamedTuple):
    step: int
    collectives: int  # so far in the step; the ranks take part in the same ones, so they share this clock
    seq: int


def _moment(pair: Pair, collectives: list[Operator]) -> _Moment:
    step, last = pair.actual_record.step, pair.measured_record.seq
    count = sum(each.step == step and each.outputs[0] <= last for each in collectives)
    return _Moment(step, count, pair.actual_record.seq)


def _was_received(pair: Pair, earliest: Pair, moments: dict[Pair, _Moment]) -> bool:
    if pair.reason and pair.reason.kind in ("weights", "kernel"):
        return False
    is_same_sum = pair.reference_record is earliest.reference_record and pair.error == earliest.error
    is_named = not moments[pair].collectives and any(word in pair.op.lower() for word in _COLLECTIVES)
    return is_named or is_same_sum or moments[pair].collectives > moments[earliest].collectives


def _choose_the_first(parts: dict[int, Comparison], ranks: dict[int, Run]) -> Pair | None:
    """Collectives spread one rank's error to the others, so the earliest of each step counts."""
    moments: dict[Pair, _Moment] = {}
    for rank, part in parts.items():
        collectives = [each for each in ranks[rank].graph if each.kind is Kind.COLLECTIVE and each.outputs]
        origins = [each for each in part.pairs if each.status == ORIGIN]
        firsts = {pair.actual_record.step: pair for pair in reversed(origins)}
        moments.update({pair: _moment(pair, collectives) for pair in firsts.values()})
    earliest: dict[int, Pair] = {}
    for pair in sorted(moments, key=moments.__getitem__):
        source = earliest.setdefault(moments[pair].step, pair)
        if source is not pair and _was_received(pair, source, moments):
            pair.status = INHERITED
    return next(iter(earliest.values()), None)


def _add(merged: Comparison, rank: int, part: Comparison) -> None:
    for pair in part.pairs:
        pair.rank = rank
    for unmatched in part.unmatched:
        unmatched.rank = rank
    merged.pairs += part.pairs
    merged.needs_values |= part.needs_values
    merged.sides[rank] = part.sides[None]
    merged.unmatched += part.unmatched
    merged.incomplete += [f"rank {rank}: {reason}" for reason in part.incomplete]
    merged.incomplete += [] if part.pairs else [f"rank {rank}: no tensors could be paired"]
    merged.notes += [f"rank {rank}: {note}" for note in part.notes]
    merged.environment += [item for item in part.environment if item not in merged.environment]
    merged.remarks += [f"rank {rank}: {remark}" for remark in part.remarks]
    merged.results += [each._replace(rank=rank) for each in part.results]


def compare_ranks(actual: Run, reference: Run, options: Options) -> Comparison:
    merged = Comparison(str(actual.path), str(reference.path), [])
    ranks = actual.ranks if reference.ranks else _as_ranks(actual)
    sides = ranks, reference.ranks or dict.fromkeys(ranks, reference)
    for number, process in actual.ranks.items():
        if number not in ranks:
            matters = process.graph.step_outputs or not process.complete
            text = f"process {number} is no rank, so it was not compared"
            if beside := _beside(process, ranks.values()):
                name, matters = process.info["runtimes"][0], True
                text = (
                    f"what {name} computed outside any model was not compared; "
                    f"record with --trace {name} or --trace {beside} to compare one of the two"
                )
            (merged.incomplete if matters else merged.notes).append(text)
    for label, run, own, other in (("actual", actual, *sides), ("reference", reference, *sides[::-1])):
        merged.incomplete += [f"the {label} run has no rank {rank}" for rank in other if rank not in own]
        gaps = [gap for gap in run.gaps if run.ranks and gap.code != GapCode.OF_A_RANK]
        merged.incomplete += [f"the {label} run is incomplete: {gap}" for gap in gaps]
    parts = {}
    for rank in sorted(sides[0].keys() & sides[1].keys()):
        noise = options.noise.ranks.get(rank) if options.noise is not None else None
        parts[rank] = compare_dumps(sides[0][rank], sides[1][rank], replace(options, noise=noise))
        _add(merged, rank, parts[rank])
    merged.first = _choose_the_first(parts, sides[0])
    return merged
