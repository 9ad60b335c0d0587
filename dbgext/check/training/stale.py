"""The finding that a forward pass reads a copy of a weight which an update has since changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dbgext.check.training.finding import Finding, line_of
from dbgext.check.training.spans import Span, elements
from dbgext.runs.graph import GRADIENT
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.runs.updates import Parameter

_DERIVING = (Kind.VIEW, Kind.COPY, Kind.CAST, Kind.ELEMENTWISE)
_LONGEST_WAY = 6  # operators between a weight and its copy


def _finding(name: str, record: Record, how: str = "") -> Finding:
    text = f"the forward pass reads a copy of {name} from before its last update{how}"
    return Finding("stale_weight", text, name, record.step, line_of(record), True, record)


def _old_cast(span: Span, changed: Mapping[str, Parameter]) -> Finding | None:
    """Autocast hides its copies inside operators, but their gradients come back through an old cast."""
    for result in (each for each in span.results(GRADIENT) if each.name in changed):
        maker, line = span.run.graph.maker(result.record), changed[result.name or ""]
        cast = span.record(maker.inputs[-1].producer) if maker and maker.inputs else None
        if (
            cast
            and cast.op.startswith("to")
            and cast.forward_age
            and cast.step - cast.forward_age <= line.step
        ):
            reader = next(filter(None, (one.forward_of(cast) for one in span.passes)), None)
            if reader is None:  # the program made the copy itself
                return _finding(line.name, cast)._replace(source=cast.forward_source, record=None)
            return _finding(line.name, reader, ", which autocast has cached; leave autocast before the step")
    return None


def _copied_weight(span: Span, given: Input) -> str | None:
    """Return the name of the weight that a tensor is a copy of, or is computed from element by element."""
    for _ in range(_LONGEST_WAY):
        maker = None if given.name or given.producer is None else span.run.graph.maker(given.producer)
        if maker is None or maker.kind not in _DERIVING:
            break
        alike = [each for each in maker.inputs if elements(each) == elements(given)]
        sources = alike[::-1] if maker.kind in (Kind.COPY, Kind.CAST) else alike
        given = sources[0] if sources else Input(0)
    return given.name


def _old_copy(span: Span, changed: Mapping[str, Parameter]) -> Finding | None:
    """Return a module that reads an old tensor, while none reads the weight. A watch knows only its size."""
    calls = [each for each in span.calls if each.record.scope and not each.is_backward]
    read = {given.name for operator, _ in calls for given in operator.inputs}
    for operator, record in calls:
        for given in (each for each in operator.inputs if not each.name and elements(each) > 1):
            made = given.dropped_producer if given.producer is None else given.producer
            name = f"{record.scope}.weight" if given.producer is None else _copied_weight(span, given)
            line = changed.get(name) if name and name not in read else None
            weight = span.record(line.after) if line else None
            if (
                line
                and weight
                and made is not None
                and made < line.start
                and elements(weight) == elements(given)
            ):
                return _finding(line.name, record)
    return None


def _behind_its_master(span: Span, lines: Iterable[Parameter]) -> Finding | None:
    """Return a reader of a weight that nothing has written since its master weight's update."""
    mastered = {each.name: each for each in lines if each.has_master}
    for operator, record in (each for each in span.calls if mastered and each.record.scope):
        for given in (each for each in operator.inputs if each.name in mastered):
            made = given.dropped_producer if given.producer is None else given.producer
            if made is None or made < mastered[given.name or ""].start:
                return _finding(given.name or "", record, ": its master weight was not copied back")
    return None


def stale_weight(span: Span, before: Span) -> Finding | None:
    """Return the finding for a forward pass that missed the update of the span before it."""
    lines = before.update.parameters.values() if before.update else ()
    changed = {each.name: each for each in lines if each.is_written and each.changes}
    if not changed:
        return None
    return _behind_its_master(span, lines) or _old_copy(span, changed) or _old_cast(span, changed)
