"""Interludes: calls that a thread makes for dbgext in the middle of one of dbgext's breakpoints.

A breakpoint's callback cannot call into the program. So the thread is sent to a few planted instructions,
which keep all of its registers, make the calls, and bring it back. It then meets the same breakpoints again,
and those that have already had their turn are passed over.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import Calls, planted
from dbgext.debugger.host.base import Breakpoint, OnHit, Thread

_CODE = """
    9c 50 51 52 56 57 4150 4151 4152 4153 55 4889e5  # push all that a call may change
    4881ec400b0000 4883e4c0 fc                       # make room for a call and an XSAVE area,
    31c0 488dbc2440020000 b908000000 f348ab          #   whose header must be zeros
    b0e7 99 480fae642440                             # save the x87, SSE, AVX and AVX-512 registers
    4883242400                                       # clear the function, which ends it if dbgext has left
    48833c2400 7423                                  # question: dbgext may write a function and its arguments
    488b7c2408 488b742410 488b542418 488b4c2420 4c8b442428 4c8b4c2430
    ff1424 ebd1                                      # call it, and ask again
    b8e7000000 99 480fae6c2440 c9                    # restore everything
    415b 415a 4159 4158 5f 5e 5a 59 58 9d c28000     # return, past the red zone
"""
_QUESTION, _RED_ZONE = 0x3E, 128
_CALL = struct.Struct("<7Q")


@dataclass
class _Stop:
    """One arrival of a thread at an address, which lasts through its interludes."""

    pc: int
    met: set[OnHit] = field(default_factory=set)  # since it came, or came back
    served: set[OnHit] = field(default_factory=set)
    requests: list[Calls[OnHit]] = field(default_factory=list)
    answers: list[OnHit] = field(default_factory=list)
    is_away: bool = False
    is_calling: bool = False
    halts: bool = False


class Interludes:
    def __init__(self, break_at: Callable[[int, OnHit], Breakpoint]) -> None:
        """`break_at` must not guard its callback."""
        self._break_at = break_at
        self.forget_process()

    def forget_process(self) -> None:
        self._process: Debuggee | None = None
        self._stops: dict[int, _Stop] = {}  # by thread
        self._current: _Stop | None = None
        self._ways_back: dict[int, Breakpoint] = {}

    def allow(self, process: Debuggee) -> None:
        """Prepare a process for `request`, or raise."""
        if self._process is None:
            self._break_at(planted(process, _CODE) + _QUESTION, self._asked)
            self._process = process

    @property
    def has_requests(self) -> bool:
        return bool(self._current and self._current.requests)

    def request(self, calls: Calls[OnHit]) -> None:
        """Have the thread of this callback make calls. What they return is run when it is back."""
        assert self._current
        self._current.requests.append(calls)

    def guarded(self, on_hit: OnHit) -> OnHit:
        """Return a breakpoint's callback that runs once at each stop, whatever interludes there are."""

        def run(thread: Thread) -> bool:
            return self._serve(thread, run, on_hit) if self._process else on_hit(thread)

        if self._current:  # a new breakpoint has no part in the stop that makes it
            self._current.met.add(run)
            self._current.served.add(run)
        return run

    def _serve(self, thread: Thread, key: OnHit, on_hit: OnHit) -> bool:
        stop, pc = self._stops.get(thread.id), thread.register("pc")
        if stop and stop.is_away:
            return False
        if stop is None or stop.pc != pc or key in stop.met:
            stop = self._stops[thread.id] = _Stop(pc)
        stop.met.add(key)
        self._current = stop
        try:
            while stop.answers:
                stop.halts |= stop.answers.pop(0)(thread)
            if key not in stop.served:
                stop.served.add(key)
                stop.halts |= on_hit(thread)
        finally:
            self._current = None
        if stop.requests and self._process:
            self._send_away(self._process, thread, stop)
            return False
        halts, stop.halts = stop.halts, False
        return halts

    def _send_away(self, process: Debuggee, thread: Thread, stop: _Stop) -> None:
        if stop.pc not in self._ways_back:  # the breakpoint that is there now may be gone by then
            self._ways_back[stop.pc] = self._break_at(stop.pc, self.guarded(lambda thread: False))
        sp = thread.register("sp") - _RED_ZONE - 8
        process.write(sp, stop.pc.to_bytes(8, "little"))
        thread.set_register("sp", sp)
        thread.set_register("pc", planted(process, _CODE))
        stop.is_away, stop.met = True, set()

    def _asked(self, thread: Thread) -> bool:
        stop = self._stops.get(thread.id)
        if stop is None or self._process is None:
            return False
        result, stop.is_away = thread.register("rax"), False
        while stop.requests:
            try:
                function, arguments = (
                    stop.requests[0].send(result) if stop.is_calling else next(stop.requests[0])
                )
            except StopIteration as end:
                del stop.requests[0]
                stop.answers += filter(None, [end.value])  # calls that have raised give nothing
                stop.is_calling = False
            else:
                words = [each % (1 << 64) for each in (function, *arguments, *[0] * (6 - len(arguments)))]
                self._process.write(thread.register("sp"), _CALL.pack(*words))
                stop.is_away = stop.is_calling = True
                break
        return False
