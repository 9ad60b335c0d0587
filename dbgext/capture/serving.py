"""Whether one runtime only served another in its process, as PyTorch does in loading data for JAX."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.runs.results import results_of
from dbgext.runs.run import Run

_LOADING = (Kind.VIEW, Kind.COPY, Kind.CAST, Kind.REARRANGE, Kind.CONSTANT, Kind.ALLOCATION, Kind.RANDOM)


def _values_of(tensor: Record | Input) -> tuple[object, ...]:
    """Return what stays the same when a tensor is transposed, or converted to float32."""
    return math.prod(tensor.shape or ()), *(each and f"{each:.6g}" for each in (tensor.min, tensor.max))


def _computed_results(run: Run) -> Iterator[Record]:
    """Yield the results that are more than loaded or drawn. One boolean is only a loader's test."""
    records, computed = {each.seq: each for each in run}, set[int]()
    for operator in run.graph:
        is_derived = any(not computed.isdisjoint(each.producers) for each in operator.inputs)
        if is_derived or not (operator.kind in _LOADING or operator.displays):
            computed.update(seq for seq in operator.outputs if records[seq].phase != "setup")
    found = (records[each.record] for each in results_of(run) if each.record in computed)
    return (each for each in found if each.dtype != "bool" or math.prod(each.shape or ()) > 1)


def only_served(run: Run, others: Sequence[Run]) -> bool:
    """Return whether it called no model, and the other runs were given all that it computed."""
    given: list[Record | Input] = [each for other in others for each in other if each.op == "input"]
    given += [each for other in others for one in other.graph for each in one.inputs if each.min is not None]
    known = set(map(_values_of, given))
    return not run.graph.step_outputs and all(_values_of(each) in known for each in _computed_results(run))
