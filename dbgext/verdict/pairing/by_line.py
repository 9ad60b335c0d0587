"""Pairing the operators that two runs of one program ran on the same line of the same module."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.record import Record
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.probing import TWIN, Prober

_MOST_TRIED = 8  # operators of one line, which may have run in another order


def link_as_they_are(ours: Record, theirs: Record) -> Link:
    is_fit = squeezed(ours.shape or ()) == squeezed(theirs.shape or ())
    return Link(ours, theirs, AS_IT_IS if is_fit or ours.error or theirs.error else None)


def _by_line(records: Sequence[Record]) -> dict[object, list[Record]]:
    """A step that has one line throughout ran inside a runtime's graph, where names say less."""
    found: dict[object, list[Record]] = collections.defaultdict(list)
    for _, members in itertools.groupby(records, lambda each: each.step):
        step = [each for each in members if each.scope and each.source]
        for record in step if len({each.source for each in step}) > 1 else ():
            found[record.step, record.name, record.source].append(record)
    return found


def links_by_line(prober: Prober, ours: Sequence[Record], theirs: Sequence[Record]) -> Iterator[Link]:
    """Yield the links of lines that ran equally often. Values only settle the order within a line."""

    def distance(one: Record, other: Record) -> float:
        return prober.as_they_lie(one, other) if one.shape == other.shape else math.inf

    offered = _by_line(theirs)
    for line, own in _by_line(ours).items():
        others, lone = offered.get(line, []), []
        for one in own if len(own) == len(others) else ():
            tried = others[:_MOST_TRIED] if len(own) > 1 else []
            distances = [distance(one, each) for each in tried]
            least = min(distances, default=TWIN)
            if least < TWIN:  # of twins that only luck tells apart, the first
                place = next(at for at, each in enumerate(distances) if each <= 2 * least)
                yield Link(one, others.pop(place))
            else:
                lone.append(one)
        yield from map(link_as_they_are, lone, others)
