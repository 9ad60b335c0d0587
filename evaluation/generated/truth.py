"""Where a change first shows and what it does there, from traces of the healthy and the changed model."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .tracing import ATTENTION, Frame, Operator

Trace = list[Operator]
IsChanged = Callable[[Frame], bool]  # whether a frame is running the changed statement


class _Taint(enum.IntEnum):
    NONE = 0
    UNPAIRED = 1  # made from right values, by operators that the other trace lacks
    WRONG = 2


def _digests(trace: Trace) -> set[int]:
    return {value.digest for operator in trace for value in (*operator.inputs, *operator.outputs)}


def _differ(ours: list[Any], theirs: list[Any]) -> bool:
    return [value.digest for value in ours] != [value.digest for value in theirs]


def _partings(ours: Trace, theirs: Trace, is_changed: IsChanged) -> Iterator[tuple[Operator, bool]]:
    """Yield each of our operators whose result is not its counterpart's, and whether it is an origin.

    An origin reads only values that the other trace has too. A view or a cast outside the changed statement
    passes that on, so the origins include the first operator that computes with a changed weight.
    """
    counterparts, known = {operator.site: operator for operator in theirs}, _digests(theirs)
    taints: dict[int, _Taint] = {}
    for operator in ours:
        other = counterparts.get(operator.site)
        if other and not _differ(operator.outputs, other.outputs):
            continue
        unknown = (value for value in operator.inputs if value.digest not in known)
        taint = max((taints.get(value.storage, _Taint.NONE) for value in unknown), default=_Taint.NONE)
        is_origin = taint <= (_Taint.NONE if other else _Taint.UNPAIRED)
        yield operator, is_origin
        if not (is_origin and other and operator.is_move and not is_changed(operator.stack[-1])):
            taint = _Taint.UNPAIRED if is_origin and not other else _Taint.WRONG
            taints.update({v.storage: max(taint, taints.get(v.storage, taint)) for v in operator.outputs})


def _origins(ours: Trace, theirs: Trace, is_changed: IsChanged, modules: list[str]) -> Trace:
    """Return the origins. Once the error has spread, only those of the changed code or modules count."""
    found, has_spread = [], False
    for operator, is_origin in _partings(ours, theirs, is_changed):
        has_spread |= operator.is_product and not is_origin
        is_own = operator.scope in modules or is_changed(operator.stack[-1])
        if is_origin and (not has_spread or (is_own and not operator.is_move)):
            found.append(operator)
    return found


def _layers(origins: Trace, trace: Trace, is_changed: IsChanged) -> set[str]:
    """Return the modules in which the changed statement ran as it made, or last before, the origins."""
    found = {frame.scope for operator in origins for frame in operator.stack if is_changed(frame)}
    sites = {operator.site for operator in origins}
    first = next((at for at, operator in enumerate(trace) if operator.site in sites), 0)
    earlier = [frame.scope for operator in trace[:first] for frame in operator.stack if is_changed(frame)]
    return found or set(earlier[-1:])


def _fused_with(origins: Trace, trace: Trace, other: Trace) -> Iterator[Operator]:
    """Yield what a generated kernel may compute along with an origin: all up to the next product."""
    sites, known = {operator.site for operator in origins}, _digests(other)
    fused, beyond = set(), set()
    for operator in trace:
        read = {value.storage for value in operator.inputs if value.digest not in known}
        written = {value.storage for value in operator.outputs}
        if operator.site in sites:
            fused |= written
        elif read & beyond or (read & fused and operator.is_product):
            beyond |= written
        elif read & fused:
            fused |= written
            yield operator


def _attention_around(origins: Trace, healthy: Trace, reference: Trace) -> Iterator[Operator]:
    """Yield the reference's fused attention, where it contains an origin that is written out here."""
    theirs, ours = ({operator.site for operator in trace} for trace in (reference, healthy))
    scopes = {operator.scope for operator in origins if operator.site not in theirs}
    return (o for o in reference if o.name == ATTENTION and o.scope in scopes and o.site not in ours)


def _places(operators: Iterable[Operator]) -> list[tuple[str, str]]:
    return sorted({operator.place for operator in operators})


def _facts(ours: Trace, theirs: Trace, faulty: Trace, healthy: Trace, weights: set[int]) -> dict[str, Any]:
    """Return what differs at the origins, against which a reason is graded."""
    counterparts, sites = {operator.site: operator for operator in healthy}, {o.site for o in faulty}
    pairs = [(operator, counterparts[operator.site]) for operator in ours if operator.site in counterparts]
    # A call that is dropped or added renumbers the others of its line, so those are held against each other.
    pairs += [(one, other) for one in ours for other in theirs if one.site[:3] == other.site[:3]]
    arguments = [
        {
            "name": name,
            "actual": value,
            "reference": other.arguments.get(name),
            "rank": one.inputs[0].tensor.dim() if one.inputs else 0,
        }
        for one, other in pairs
        for name, value in one.arguments.items()
        if value != other.arguments.get(name)
    ]
    swapped = [(one, other) for one, other in pairs if _differ(one.inputs, other.inputs)]

    def unpaired(origins: Trace, trace: Trace, others: Any) -> list[str]:
        places = {operator.place for operator in origins}
        return sorted({o.name for o in trace if o.place in places and o.site not in others})

    def shapes(operator: Operator) -> list[Any]:
        return [value.tensor.shape for value in (*operator.inputs, *operator.outputs)]

    return {
        "arguments": [found for at, found in enumerate(arguments) if found not in arguments[:at]],
        "functions": sorted({operator.name for operator in (*ours, *theirs)}),
        "extra": unpaired(ours, faulty, counterparts),
        "missing": unpaired(theirs, healthy, sites),
        "reads_other_tensors": bool(swapped),
        "reads_weights": any(v.storage in weights for o in (*ours, *theirs) for v in o.inputs),
        "has_other_shapes": any(
            shapes(o) != shapes(counterparts[o.site]) for o in faulty if o.site in counterparts
        ),
    }


def truth_of(
    traces: tuple[Trace, Trace, Trace], is_changed: IsChanged, modules: list[str], weights: set[int], way: str
) -> dict[str, Any] | None:
    """Return the right places and the facts, or None if no operator's result differs.

    The traces are of the changed model, of its healthy twin and of the reference. `modules` are those whose
    attribute or weight is changed, and `weights` are the storages of the models' parameters.
    """
    faulty, healthy, reference = traces
    ours = _origins(faulty, healthy, is_changed, modules)
    theirs = _origins(healthy, faulty, is_changed, modules)
    origins = [*ours, *theirs]
    if not origins:
        return None
    layers = _layers(origins, faulty, is_changed)
    statement = [operator for trace in traces for operator in trace if is_changed(operator.stack[-1])]
    right = [*origins, *(operator for operator in statement if operator.stack[-1].scope in layers)]
    right += _attention_around(origins, healthy, reference)
    if way == "compile":
        right += [*_fused_with(ours, faulty, healthy), *_fused_with(theirs, healthy, faulty)]
    sources = {operator.place[1] for operator in origins}
    elsewhere = [*statement, *(o for o in healthy if o.scope in modules and o.place[1] in sources)]
    return {
        "first": " ".join((origins[0].name, *origins[0].place)),
        "places": _places(right),
        "in_other_layers": sorted({*_places(elsewhere)} - {*_places(right)}),
        **_facts(ours, theirs, faulty, healthy, weights),
    }
