"""ShimFeed: hands the events of ggml's shim to the hooks, or to the replay of a known graph."""

from __future__ import annotations

import enum
import struct

from dbgext.capture.sources.shim.channel import HEADER, WAITS, Event, ProgramGone
from dbgext.capture.sources.shim.process import ServedThread, python_layout
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.arguments import REGISTERS
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.shim.hooks import ReturnsFeed, ShimHooks
from dbgext.runtimes.ggml.shim.plan import Lesson
from dbgext.runtimes.ggml.shim.replay import Replay
from dbgext.support.errors import one_line
from dbgext.support.log import logger

_Hook = enum.IntEnum(
    "_Hook",
    "SCHEDULED BACKEND PIECE GRAPH NODE FUSED_NODE TENSOR_SET RETURN REPLAY MEASURED REPLAYED",
    start=32,
)
_MEASURED = int(_Hook.MEASURED)
_MEMBERS = ("", "src", "view_src", "flags", "extra")


class ShimFeed:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._channel, self._memory = writer, writer.channel, writer.process.memory
        self._memory.watched_version = None
        self._feed = ReturnsFeed(writer)
        writer.recorder.take_number = self._feed.take_number
        self._hooks = ShimHooks(self._feed, writer)
        self._lesson: Lesson | None = None  # of the graph under way
        self._replay: Replay | None = None
        facts = ggml.facts_of(writer.process)
        offsets = [facts[f"ggml_tensor.{member}"] for member in _MEMBERS]
        self._channel.configure([*offsets, writer.has_values, *python_layout(self._hooks.origins.python)])

    @property
    def open_calls(self) -> int:
        return self._feed.open_calls + bool(self._replay and self._replay.is_under_way)

    @property
    def calls(self) -> int:
        return self._feed.calls

    def finish(self, libraries: list[str]) -> None:
        if self._replay:
            self._replay.flush()

    def take(self, start: int, end: int, is_last: bool) -> tuple[int, int | None]:
        queue, reply = self._channel.queue, None
        while start < end and reply is None and not self._writer.is_done:
            kind, length = HEADER.unpack_from(queue, start)
            if self._replay and kind == _MEASURED:
                start = self._replay.take(start, end, kind)
                continue
            if self._replay and kind == _Hook.REPLAY:
                self._replay.begin()
            elif self._replay and kind == _Hook.REPLAYED:
                self._replay.end()
            elif kind & WAITS:
                self._channel.take_wake_up()
                words = struct.unpack_from(f"<{length // 8 - 1}Q", queue, start + HEADER.size)
                reply = 0 if kind & ~WAITS == Event.WAIT else self._guarded(_Hook(kind & ~WAITS), words)
            start += length
        if self._replay:
            self._replay.flush()
        return start, reply

    def _guarded(self, hook: _Hook, words: tuple[int, ...]) -> int:
        self._memory.show({}, is_waiting=True)
        try:
            return self._handle(hook, words)
        except ProgramGone:
            raise
        except Exception as error:  # it costs one operator, which is counted
            logger(__name__).exception("an event failed")
            self._writer.missed(f"a hook failed: {getattr(error, 'cause', None) or one_line(error)}")
            self._lesson = self._writer.listener = None
            return 0

    def _handle(self, hook: _Hook, words: tuple[int, ...]) -> int:
        """`words` are a thread's id and pointer, five arguments, and return addresses."""
        hooks, writer = self._hooks, self._writer
        thread = ServedThread(words[0], dict(zip(("fs_base", *REGISTERS), words[1:7])))
        if hook in (_Hook.SCHEDULED, _Hook.BACKEND, _Hook.GRAPH):
            self._feed.called(thread, words[7:])
            replay, self._replay, self._lesson, writer.listener = self._replay, None, None, None
            if replay:
                replay.hand_back()
        if hook is _Hook.BACKEND:
            return hooks.backend_graph(thread)
        if hook is _Hook.PIECE:
            return hooks.piece(thread)
        if hook is _Hook.RETURN:
            self._feed.returned(thread)
            return self._learn(was_a_whole_step=bool(words[2]))
        if hook is _Hook.GRAPH:
            self._lesson = writer.listener = Lesson(writer)
            hooks.cpu_graph(thread)
        elif hook is _Hook.SCHEDULED:
            hooks.scheduled(thread)
        elif hook is _Hook.TENSOR_SET:
            hooks.tensor_set(thread)
        else:
            if self._lesson:
                self._lesson.node = words[3]
            (hooks.node if hook is _Hook.NODE else hooks.fused_node)(thread)
        return 0

    def _learn(self, was_a_whole_step: bool) -> bool:
        """Returns whether the shim has been given a plan for it."""
        lesson, self._lesson, self._writer.listener = self._lesson, None, None
        plan = lesson.plan() if lesson and was_a_whole_step else None
        if plan:
            self._channel.write(self._channel.ask(0, len(plan.for_shim)), plan.for_shim)
            self._replay = Replay(self._writer, self._feed, plan)
        return plan is not None
