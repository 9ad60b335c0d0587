"""ShimFeed: hands the events of ggml's shim to the hooks, or to the template of a known graph."""

from __future__ import annotations

import enum
import struct

from dbgext.capture.sources.shim.channel import ProgramGone
from dbgext.capture.sources.shim.process import ServedThread, python_layout
from dbgext.capture.sources.shim.wire import HEADER, TENSOR, WAITS, Event
from dbgext.capture.sources.shim.writer import Writer
from dbgext.capture.templates.steps import NotRepeatable, StepTemplate
from dbgext.native.arguments import REGISTERS
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.shim.hooks import ReturnsFeed, ShimHooks
from dbgext.runtimes.ggml.shim.plan import plan_for
from dbgext.support.errors import one_line
from dbgext.support.log import logger

_Hook = enum.IntEnum(
    "_Hook",
    "SCHEDULED BACKEND PIECE GRAPH NODE FUSED_NODE TENSOR_SET RETURN REPLAY MEASURED REPLAYED",
    start=32,
)
_MEASURED = int(_Hook.MEASURED)  # a TENSOR, and then its bytes if they are needed
_ADDRESS = TENSOR.only("address")
_MEMBERS = ("", "src", "view_src", "flags", "extra")


class ShimFeed:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._channel, self._memory = writer, writer.channel, writer.process.memory
        self._memory.watched_version = None
        self._feed = ReturnsFeed(writer)
        writer.recorder.take_number = self._feed.take_number
        self._hooks = ShimHooks(self._feed, writer)
        self._nodes: list[ggml.Node] = []  # at which the calls of the graph under way began
        self._template: StepTemplate | None = None
        self._is_repeating = False
        options = writer.options
        self._may_repeat = not (
            options.inputs or options.ops or options.max_ops or options.replace_from or options.stop_on
        )
        facts = ggml.facts_of(writer.process)
        offsets = [facts[f"ggml_tensor.{member}"] for member in _MEMBERS]
        self._channel.configure([*offsets, writer.has_values, *python_layout(self._hooks.origins.python)])

    @property
    def open_calls(self) -> int:
        return self._feed.open_calls + self._is_repeating

    @property
    def calls(self) -> int:
        return self._feed.calls

    def finish(self, libraries: list[str]) -> None:
        pass

    def take(self, start: int, end: int, is_last: bool) -> tuple[int, int | None]:
        queue, reply = self._channel.queue, None
        while start < end and reply is None and not self._writer.is_done:
            (kind, length), template = HEADER.read(queue, start), self._template
            if template and kind == _MEASURED:
                at = start + HEADER.size
                template.write(_ADDRESS.unpack_from(queue, at)[0], at, at + TENSOR.size)
            elif template and kind == _Hook.REPLAY:
                self._begin_repeat(template)
            elif template and kind == _Hook.REPLAYED:
                self._end_repeat(template)
            elif kind & WAITS:
                self._channel.take_wake_up()
                words = struct.unpack_from(f"<{length // 8 - 1}Q", queue, start + HEADER.size)
                reply = 0 if kind & ~WAITS == Event.WAIT else self._guarded(_Hook(kind & ~WAITS), words)
            start += length
        return start, reply

    def _begin_repeat(self, template: StepTemplate) -> None:
        self._writer.lines.flush()
        self._feed.begin_step(ServedThread(0))
        logger(__name__).info("step %d follows a plan", self._feed.step)
        template.begin(self._feed.step, self._feed.calls)
        self._is_repeating = True

    def _end_repeat(self, template: StepTemplate) -> None:
        self._is_repeating = False
        self._feed.calls += template.calls
        if not template.is_whole:
            self._writer.missed("some nodes did not pass the hooks")

    def _guarded(self, hook: _Hook, words: tuple[int, ...]) -> int:
        self._writer.lines.flush()
        self._memory.show({}, is_waiting=True)
        try:
            return self._handle(hook, words)
        except ProgramGone:
            raise
        except Exception as error:  # it costs one operator, which is counted
            logger(__name__).exception("an event failed")
            self._writer.missed(f"a hook failed: {getattr(error, 'cause', None) or one_line(error)}")
            self._writer.calls_recorded = None
            return 0

    def _handle(self, hook: _Hook, words: tuple[int, ...]) -> int:
        """`words` are a thread's id and pointer, five arguments, and return addresses."""
        hooks, writer = self._hooks, self._writer
        thread = ServedThread(words[0], dict(zip(("fs_base", *REGISTERS), words[1:7])))
        if hook in (_Hook.SCHEDULED, _Hook.BACKEND, _Hook.GRAPH):
            self._feed.called(thread, words[7:])
            template, self._template, writer.calls_recorded = self._template, None, None
            if template:
                template.hand_back()
        if hook is _Hook.BACKEND:
            return hooks.backend_graph(thread)
        if hook is _Hook.PIECE:
            return hooks.piece(thread)
        if hook is _Hook.RETURN:
            self._feed.returned(thread)
            return self._plan(was_a_whole_step=bool(words[2]))
        if hook is _Hook.GRAPH:
            hooks.cpu_graph(thread)
            self._nodes, writer.calls_recorded = hooks.latest.entered, [] if self._may_repeat else None
        elif hook is _Hook.SCHEDULED:
            hooks.scheduled(thread)
        elif hook is _Hook.TENSOR_SET:
            hooks.tensor_set(thread)
        else:
            (hooks.node if hook is _Hook.NODE else hooks.fused_node)(thread)
        return 0

    def _plan(self, was_a_whole_step: bool) -> bool:
        """Give the shim a plan for the graph that has just ended. Return whether there is one."""
        calls, self._writer.calls_recorded = self._writer.calls_recorded, None
        if not (calls and was_a_whole_step):
            return False
        try:
            template, plan = plan_for(self._writer, calls, self._nodes)
        except NotRepeatable:
            return False
        self._channel.write(self._channel.ask(0, len(plan)), plan)
        self._template = template
        return True
