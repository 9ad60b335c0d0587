"""StepTemplate: writes a step whose source knows that it runs the same calls on the same memory again.

There is a template only if each input is sure to get the same edge again: it is made in the step, or nothing
in the step writes it, or it is a cache to which the step has just added rows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dbgext.capture.calls import Operand
from dbgext.capture.history import Region
from dbgext.capture.recorder import Recorder
from dbgext.capture.records import RecordedCall
from dbgext.capture.regions import is_solid
from dbgext.capture.templates.caches import Cache
from dbgext.capture.templates.lines import PARTS, PRODUCER, Lines, RecordTemplate, operator_template
from dbgext.runs.graph import Result
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record


class NotRepeatable(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise NotRepeatable


def region_of(found: Operand) -> Region:
    if not (found.view and found.view.size) or found.error:
        raise NotRepeatable
    return Region(found.view)


class Measured(NamedTuple):
    """A tensor that the source must measure in each repeat."""

    before: int  # the place among the step's calls of the first one that it is complete for
    region: Region
    cache: Cache | None  # whose new rows it is


class _Entry(NamedTuple):
    """One record. That of an operator's last output comes with the operator's line."""

    record: RecordTemplate
    cache: Cache | None
    call: int  # counted from the step's first
    line: str | None = None
    holes: tuple[int | Cache, ...] = ()  # the edges and then the outputs; a number is that of an entry
    results: tuple[Result, ...] = ()  # that are complete with it, each with an entry's number as its record


class StepTemplate:
    def __init__(
        self, recorder: Recorder, lines: Lines, calls: Sequence[RecordedCall], caches: Mapping[int, Cache]
    ) -> None:
        """Raises NotRepeatable. `caches` goes by the number of the call that adds rows to each."""
        self._history, self._lines, self._caches = recorder.flow.history, lines, caches
        self._first_call = calls[0].call.number
        self._entries: list[_Entry] = []
        self._made: dict[int, int] = {}  # the number of each record's entry, by its seq
        written = [region_of(found) for each in calls for found, _ in (*each.model_inputs, *each.outputs)]
        self._written = {(each.low, each.high) for each in written}
        self._overwritten: list[Region] = []  # other memory than caches whose history the recorder keeps
        self.measured: list[Measured] = []
        self.constants: set[tuple[int, int]] = set()  # the ranges that it only reads, which must not change
        for place, recorded in enumerate(calls):
            self._add_call(place, recorded)
        require(all(each.begin(self._history) for each in caches.values()))
        self.calls = self._entries[-1].call + 1
        self._seqs: list[int] = []  # of the records of the latest repeat
        self._step = 0
        self._was_repeated = False
        recorder.recording.remembered["step"] = lambda: [each.line or "" for each in self._entries]

    def _add_record(self, before: int, found: Operand, record: Record, cache: Cache | None = None) -> None:
        region = region_of(found)
        require(not record.error)
        self._made[record.seq] = len(self._entries)
        call = (record.call or self._first_call) - self._first_call
        self._entries.append(_Entry(self._lines.record_template(record, region.view), cache, call))
        self.measured.append(Measured(before, region, cache))

    def _edge(self, found: Operand, given: Input) -> tuple[Collection[str], int | Cache | None]:
        """Return the keys of an input that are new in each repeat, and what gives them."""
        entry = None if given.producer is None else self._made.get(given.producer)
        if entry is not None and found.identity is not None:
            return PRODUCER, entry
        region = region_of(found)
        for cache in self._caches.values():
            if region.overlaps(cache.low, cache.high):
                require(entry is not None and self._entries[entry].cache is cache)
                require(given.is_part and given.hash is None and cache.note_read(region))
                return PARTS, cache
        if entry is not None:
            whole = self.measured[entry].region
            require(is_solid(whole.view) and whole.low <= region.low and region.high <= whole.high)
            require(not given.also_from and given.hash is None)
            return PRODUCER, entry
        if found.memory is None:
            require(not any(region.overlaps(*each) for each in self._written))
            self.constants.add((region.low, region.high))
        return (), None

    def _add_operator(
        self, place: int, operator: Operator, inputs: list[Operand], outputs: list[tuple[Operand, Record]]
    ) -> None:
        edges = list(map(self._edge, inputs, operator.inputs))
        require(outputs)
        for found, record in outputs:
            self._add_record(place + 1, found, record, self._caches.get(operator.call))
        holes = [each for _, each in edges if each is not None]
        holes += [self._made[record.seq] for _, record in outputs]
        line = operator_template(operator, [keys for keys, _ in edges])
        self._entries[-1] = self._entries[-1]._replace(line=line, holes=tuple(holes))

    def _add_call(self, place: int, recorded: RecordedCall) -> None:
        for found, record in recorded.model_inputs:
            require(found.identity is not None)
            self._add_record(place, found, record)
        self._add_operator(place, recorded.operator, recorded.inputs, recorded.outputs)
        if recorded.call.number not in self._caches:
            for found, _ in recorded.outputs:
                region = region_of(found)
                require(not any(region.overlaps(each.low, each.high) for each in self._caches.values()))
                self._overwritten += [region] if found.identity is None else []
        for copy in recorded.copies:
            self._add_operator(place, copy.operator, [copy.found], [(copy.found, copy.record)])
        require(all(each.record in self._made for each in recorded.results))
        results = tuple(each._replace(record=self._made[each.record]) for each in recorded.results)
        self._entries[-1] = self._entries[-1]._replace(results=results)

    def begin(self, step: int, first_call: int) -> None:
        """Begin a repeat, which has `calls` calls."""
        self._step, self._first_call, self._seqs, self._was_repeated = step, first_call, [], True

    def write(self, address: int, tensor_at: int, values_at: int) -> None:
        """Write the next of `measured`, given where its TENSOR and its bytes are in the buffer of `Lines`."""
        lines, seqs, step = self._lines, self._seqs, self._step
        record, cache, call, line, holes, results = self._entries[len(seqs)]
        call += self._first_call
        seqs.append(seq := lines.add_record(record, step, call, tensor_at, values_at))
        if line:
            filled = [seqs[each] if isinstance(each, int) else each.edge for each in holes]
            lines.operators.append(line % (call, step, *filled))
        if cache:
            cache.wrote(address, lines.buffer[values_at : values_at + record.span], seq)
        if results:
            lines.results.append([each._replace(record=seqs[each.record], step=step) for each in results])

    @property
    def is_whole(self) -> bool:
        """Whether the latest repeat has all its records."""
        return len(self._seqs) == len(self._entries)

    def hand_back(self) -> None:
        """Tell the recorder what the repeats have written, before it gets any other call."""
        if self._was_repeated:
            for cache in self._caches.values():
                cache.hand_back(self._history)
            for region in self._overwritten:
                self._history.forget(region)
