"""LastOutputs: sees what untraced code does to the last --at call's outputs before their caller returns."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand, Origin
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Thread
from dbgext.runs.graph import WRITE
from dbgext.runs.kinds import Kind
from dbgext.support.errors import DbgextError

_HEAD, _TAIL = 32, 8  # the bytes of a block in which `free` keeps its links and its size
_ADDRESS_BITS = 47
_NO_PASS = re.compile(r"^main\b|::main\b|\dmain17h|_omp_fn|omp_outlined")
_DEEPEST = 1 << 20  # bytes of stack that the callees of a pass may have used


class _Contents(NamedTuple):
    whole: int
    inner: int
    first_word: int

    def was_changed_to(self, now: _Contents) -> bool:
        """A block that was freed begins with an address, and is otherwise much as it was."""
        is_linked = now.first_word != self.first_word and not now.first_word >> _ADDRESS_BITS
        return now != self and not (is_linked and now.inner == self.inner)


class LastOutputs:
    """A change becomes a `write`. Without it, a result that is spoilt at the end would pass for right."""

    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        self._feed, self._process = feed, process
        self._latest: dict[int, tuple[Call, list[tuple[Operand, _Contents]]]] = {}  # by thread
        self._awaited: set[int] = set()  # the threads whose outermost caller has a hook on its return

    def _contents(self, found: Operand) -> _Contents:
        assert found.view
        memory, (low, high) = self._process.memory, found.view.byte_range()
        inner = memory.checksum(low + _HEAD, high - _TAIL) if high - low > _HEAD + _TAIL else 0
        return _Contents(memory.checksum(low, high), inner, memory.integer(low, min(high - low, 8), False))

    def _is_a_pass(self, pc: int, depth: int) -> bool:
        """Return whether a call's caller ends before the program goes on to use its result."""
        cache, key = self._process.cache, ("is a pass", pc, depth)
        if key not in cache:
            is_real = (depth or len(self._process.places(pc - 1))) <= 1
            cache[key] = is_real and not _NO_PASS.search(self._process.function_at(pc) or "main")
        return bool(cache[key])

    def watch(self, thread: Thread, call: Call, depth: int) -> None:
        """For a call that has just ended. `depth` is how deep it was inlined."""
        self._latest.pop(thread.id, None)
        if call.depth or not self._feed.sink.wants_step(call.step):
            return
        if thread.id not in self._awaited:
            if not (self._is_a_pass(thread.register("pc"), depth) and (caller := self._feed.caller(thread))):
                return
            self._awaited.add(thread.id)
            self._feed.on_leave(thread, caller, functools.partial(self._returned, thread.register("sp")))
        call.outputs = functools.partial(self._noted, thread.id, call, call.outputs)

    def _noted(self, thread: int, call: Call, find: Callable[[], list[Operand]]) -> list[Operand]:
        outputs, known = find(), []
        for found in (each for each in outputs if each.view and each.view.size and not each.memory):
            with contextlib.suppress(DbgextError):  # it may lie on a GPU
                known.append((found, self._contents(found)))
        self._latest[thread] = call, known
        return outputs

    def _returned(self, inner_sp: int, thread: Thread, returned: bool) -> bool:
        self._awaited.discard(thread.id)
        if not returned or thread.id not in self._latest:
            return False
        (last, known), changed = self._latest.pop(thread.id), []
        dead = range(inner_sp - _DEEPEST, thread.register("sp"))
        for found, contents in known:
            with contextlib.suppress(DbgextError):  # it has been unmapped
                assert found.view
                if not (found.memory or found.view.address in dead):
                    changed += [found._replace(name=None)] * contents.was_changed_to(self._contents(found))
        if not changed:
            return False
        source = self._process.places(thread.register("pc") - 1)[0].source
        write = Call(WRITE, thread.id, Origin(source), kind=Kind.COMPILED)
        write.outputs = lambda: changed
        return self._feed.enter(thread, write, last.step) | self._feed.leave(thread, write)
