"""Replay: writes the steps that the shim measures by a plan, while the program runs on."""

from __future__ import annotations

import struct

from dbgext.capture.feed import CallFeed
from dbgext.capture.history import Region
from dbgext.capture.sources.shim.lines import Lines
from dbgext.capture.sources.shim.measurements import REPORTED
from dbgext.capture.sources.shim.process import ServedThread
from dbgext.capture.sources.shim.writer import Writer
from dbgext.runtimes.ggml.shim.plan import Plan
from dbgext.support.log import logger

_HEAD = struct.Struct("<IIQ")  # an event's type and length, and the tensor's address
_BYTES_AT = 8 + REPORTED.size


class Replay:
    def __init__(self, writer: Writer, feed: CallFeed, plan: Plan) -> None:
        self._writer, self._feed, self._plan = writer, feed, plan
        self._lines = Lines(writer)
        self.flush = self._lines.flush
        self._seqs: list[int] = []  # of the step's records so far
        self._first_call = 0
        self.is_under_way = self._has_run = False
        writer.recorder.recording.remembered["plan"] = lambda: [each.line or "" for each in plan.tasks]

    def begin(self) -> None:
        self.flush()
        self._feed.begin_step(ServedThread(0))
        logger(__name__).info("step %d follows a plan", self._feed.step)
        self._seqs, self._first_call = [], self._feed.calls
        self.is_under_way = self._has_run = True

    def take(self, start: int, end: int, wanted: int) -> int:
        """Handles events for as long as they are of the `wanted` type, and says where it stopped."""
        queue, seqs, tasks = self._writer.channel.queue, self._seqs, self._plan.tasks
        whole, add, operators = memoryview(queue), self._lines.add, self._lines.operators
        step, first_call = self._feed.step, self._first_call
        while start < end:
            kind, length, address = _HEAD.unpack_from(queue, start)
            if kind != wanted:
                break
            record, call, line, edges, cache, results = tasks[len(seqs)]
            data = whole[start + _BYTES_AT : start + _BYTES_AT + record.span]
            seqs.append(seq := add(record, start + 8, step, first_call + call, data))
            if line:
                filled = [seqs[each] if type(each) is int else each.edge for each in edges]  # type: ignore[union-attr]
                operators.append(line % (first_call + call, step, *filled, seq))
            if cache:
                cache.wrote(address, data, seq)
            if results:
                self._lines.results.append(
                    [each._replace(record=seqs[each.record], step=step) for each in results]
                )
            start += length
        return start

    def end(self) -> None:
        self.is_under_way = False
        self._feed.calls += self._plan.tasks[-1].call + 1
        if len(self._seqs) < len(self._plan.tasks):
            self._writer.missed("some nodes did not pass the hooks")

    def hand_back(self) -> None:
        """Tells the recorder what has been written meanwhile, before it gets another graph."""
        self.flush()
        history = self._writer.recorder.flow.history
        for cache in self._plan.caches if self._has_run else []:
            cache.hand_back(history)
        for view in self._plan.overwritten if self._has_run else []:
            history.forget(Region(view))
