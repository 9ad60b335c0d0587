"""Where the NaN or Inf in a run's results began."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dbgext.check.replay.result import Nonfinite, Onset
from dbgext.runs.graph import Graph
from dbgext.runs.kinds import Kind
from dbgext.runs.nonfinite import asks_for
from dbgext.runs.operators import Input
from dbgext.runs.record import Record


class _Tracer:
    def __init__(self, graph: Graph, records: Mapping[int, Record]) -> None:
        self._graph, self._records = graph, records
        self._first_in_file = {each.file: each for each in reversed([*records.values()]) if each.file}
        self._onsets: dict[tuple[int, str], Onset] = {}

    def _holders(self, given: Input, kind: str) -> list[Record]:
        """Return the records that wrote such values into an input, or else its own if it has any."""
        own = None if given.record is None else self._records[given.record]
        if own and getattr(own, kind) == 0:
            return []
        writers = [self._records[seq] for seq in given.producers if getattr(self._records[seq], kind)]
        return writers or ([own] if own and getattr(own, kind) else [])

    def _earlier(self, record: Record, kind: str) -> Record | None:
        """Return the input from which an output has its NaN or Inf. Masks are the last to be suspected."""
        if maker := self._graph.maker(record):
            holders = [each for given in maker.inputs for each in self._holders(given, kind)]
        else:  # a model's input has no edge, but shares its file with the output that it is
            holders = [self._first_in_file.get(record.file or "", record)]
        holders = [each for each in holders if each.seq < record.seq]
        return min(holders, key=lambda each: each.negative_inf == each.inf, default=None)

    def onset(self, record: Record, kind: str) -> Onset:
        """Return the first record that holds the NaN, or the Inf, of a later one."""
        way = [record]
        while (way[-1].seq, kind) not in self._onsets and (earlier := self._earlier(way[-1], kind)):
            way.append(earlier)
        found = self._onsets.get((way[-1].seq, kind)) or Onset(kind, way[-1])
        self._onsets.update({(each.seq, kind): found for each in way})
        return found

    def is_masked(self, result: Record, onset: Onset) -> bool:
        """Return whether its only such values are a -Inf that the program asked for, as in masked logits."""
        maker = self._graph.maker(onset.record)
        is_asked = maker is not None and (
            maker.kind is Kind.CONSTANT or asks_for("inf", maker.arguments) or maker.op == "DIAG_MASK_INF"
        )
        has_others = result.max is not None or result is onset.record
        return is_asked and has_others and not result.nan and result.negative_inf == result.inf

    def inf_before(self, onset: Onset) -> Onset | None:
        """Return where the Inf began that an operator read when it made a NaN."""
        read = self._earlier(onset.record, "inf") if onset.kind == "nan" else None
        return self.onset(read, "inf") if read else None


def nonfinite_results(
    graph: Graph, records: Mapping[int, Record], results: Iterable[Record], rank: int | None
) -> list[Nonfinite]:
    """Return one finding for each place where a result's NaN or Inf began, with the first such result."""
    tracer, found = _Tracer(graph, records), {}
    for result in (each for each in results if each.nan or each.inf):
        onset = tracer.onset(result, "nan" if result.nan else "inf")
        if onset.record.seq not in found and not tracer.is_masked(result, onset):
            found[onset.record.seq] = Nonfinite(result, rank, onset, tracer.inf_before(onset))
    return [found[seq] for seq in sorted(found)]
