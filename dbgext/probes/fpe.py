"""Floating-point traps in a program that never asked for them."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Callable
from typing import NamedTuple

from dbgext.errors import DbgextError
from dbgext.host.base import Breakpoint, Ending, Instruction, Place, SignalAction, Thread
from dbgext.native.monitor import Monitor, Watcher
from dbgext.native.process import Module, Process
from dbgext.native.returns import ReturnHooks
from dbgext.native.stack import innermost_frame
from dbgext.probes import fpu
from dbgext.probes.spans import Span, watch_span
from dbgext.probes.stepover import StepOvers, can_repeat_x87

_LAST_INTEGER_CODE = 2  # si_code: 1 and 2 are integer faults, and 0 or less was sent by kill
_CALLERS_SHOWN = 6
_THE_PROGRAMS_OWN = SignalAction(stop=True, deliver=True)
_TRY_AGAIN = SignalAction(stop=False, deliver=False)


class Site(NamedTuple):
    place: Place
    module: str | None


class Trap(NamedTuple):
    kinds: list[str]
    thread: int
    pc: int
    instruction: Instruction
    sites: list[Site]  # the innermost function first
    is_late: bool  # the thread has run on past the instruction
    can_resume: bool


class FpeTrap(Watcher):
    def __init__(self, monitor: Monitor, report: Callable[[Trap], None]) -> None:
        self._monitor = monitor
        self._host = monitor.host
        self._report = report
        self._is_subscribed = False
        self._span: Span | None = None
        self.kinds = 0
        self.during: str | None = None
        self._reset()

    def _reset(self) -> None:
        self.is_armed = False
        self.count = 0
        self._depth = 0
        self._own: dict[int, fpu.Unmasked] = {}  # what the program itself had asked for, by thread
        self._stale_flags: dict[int, int] = {}
        self._stopped_at: dict[int, Trap] = {}
        self._steps = StepOvers(self._monitor)
        self._returns: ReturnHooks | None = None
        self._fork_hook: Breakpoint | None = None
        self._was_armed = False

    def turn_on(self, kinds: int, during: str | None) -> None:
        if self._host.pid is not None and not self._host.is_live:
            raise DbgextError("a core file cannot run", "start the program with `run`")
        span = watch_span(self._monitor, during, self._entered, self._left) if during else None
        self._end_span()
        self.kinds, self.during, self._span = kinds, during, span
        if self._is_subscribed:
            self._set_armed(during is None)
            return
        try:
            self._monitor.subscribe(self)
        except DbgextError:
            self.kinds = 0
            self._end_span()
            raise
        self._is_subscribed = True
        self._host.catch_signal(signal.SIGFPE, self._signalled)

    def stop(self) -> None:
        self._end_span()
        self._set_armed(False)
        self.kinds = 0
        # A trap that is already on its way must not reach the program, so the catch outlives `off`.
        if not self._was_armed:
            self._unsubscribe()

    def _end_span(self) -> None:
        if self._span is not None:
            self._span.close()
        self._span, self._depth = None, 0

    def _unsubscribe(self) -> None:
        if self._is_subscribed:
            self._is_subscribed = False
            self._monitor.remove(*filter(None, [self._fork_hook]))
            self._host.catch_signal(signal.SIGFPE, None)
            self._monitor.unsubscribe(self)
            self._reset()

    @property
    def is_pending(self) -> bool:
        """Whether the --during location has yet to be found."""
        return self._span is not None and not self._span.is_resolved

    def current_trap(self) -> Trap | None:
        return self._stopped_at.get(self._host.current_thread().id) if self._host.is_live else None

    def program_started(self, process: Process) -> None:
        if self._host.architecture != "x86_64":
            raise DbgextError(f"fpe-trap supports x86-64, and this is {self._host.architecture}")
        self._reset()
        self._returns = ReturnHooks(self._monitor, process)
        self._set_armed(self.during is None)

    def module_loaded(self, process: Process, module: Module) -> None:
        if module.name.startswith(("libc.so", "libc-", "ld-musl")):
            address = module.find("_Fork") or module.find("fork")
            self._fork_hook = self._monitor.break_at(address, self._forking) if address else None

    def program_ended(self, ending: Ending) -> None:
        if self._span is not None and not self._span.was_entered and ending.kind != "exec":
            self._host.write(f"fpe-trap: {self.during} was never reached, so no trap was armed")
        self.is_armed, self._stopped_at = False, {}
        if not self.kinds:
            self._unsubscribe()

    def _entered(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._set_armed(True)

    def _left(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._set_armed(False)

    def _own_traps(self, thread: Thread) -> fpu.Unmasked:
        """A thread born while armed inherited our traps, on top of what its creator had."""
        return self._own.get(thread.id) or next(iter(self._own.values()))

    def _set_armed(self, armed: bool) -> None:
        if self._monitor.process is not None and (armed or self.is_armed):
            self._host.with_all_threads(lambda threads: self._arm_threads(threads, armed))

    def _arm_threads(self, threads: list[Thread], armed: bool) -> None:
        if not self.is_armed:
            self._own = {thread.id: fpu.unmasked(thread) for thread in threads}
        self.is_armed = armed and bool(self.kinds)
        self._was_armed |= self.is_armed
        for thread in threads:
            self._resume_late_trap(thread)
            if thread.id not in self._steps:
                self._arm(thread)

    def _arm(self, thread: Thread) -> None:
        fpu.unmask(thread, self._own_traps(thread).plus(self.kinds if self.is_armed else 0))

    def _forking(self, thread: Thread) -> bool:
        """The child would inherit the traps but not the debugger, and die of them."""

        def rearm(thread: Thread, returned: bool) -> bool:
            self._arm(thread)
            return False

        if self.is_armed and self._returns and self._monitor.process:
            self._returns.add(thread, innermost_frame(self._monitor.process, thread).caller(), rearm)
            fpu.unmask(thread, self._own_traps(thread))
        return False

    def _signalled(self, thread: Thread, code: int) -> SignalAction:
        process = self._monitor.process
        if code <= _LAST_INTEGER_CODE or not self._own or process is None:
            return _THE_PROGRAMS_OWN
        if self._resume_late_trap(thread):
            return _TRY_AGAIN
        pc = thread.register("pc")
        instruction = self._host.instruction(pc)
        is_x87 = instruction.text.startswith(("f", "wait"))
        traps, own = fpu.unmasked(thread), self._own_traps(thread)
        raised = fpu.x87_flags(thread) & traps.x87 if is_x87 else fpu.sse_flags(thread) & traps.sse
        if not raised:  # it was raised before the thread was disarmed
            return _TRY_AGAIN
        if not is_x87 and raised & (raised - 1) and thread.id not in self._stale_flags:
            # Flags are sticky. Trapping once more without them shows which this instruction raises.
            self._stale_flags[thread.id] = fpu.sse_flags(thread)
            fpu.set_sse_flags(thread, 0)
            return _TRY_AGAIN
        fpu.set_sse_flags(thread, fpu.sse_flags(thread) | self._stale_flags.pop(thread.id, 0))
        if not self.is_armed or raised & (own.x87 if is_x87 else own.sse):
            return _THE_PROGRAMS_OWN
        if is_x87:
            pc = fpu.x87_instruction(thread)
            instruction = self._host.instruction(pc)
        can_resume = not is_x87 or can_repeat_x87(instruction, raised)
        sites = _sites(process, thread, pc)
        trap = Trap(fpu.kind_names(raised), thread.id, pc, instruction, sites, is_x87, can_resume)
        self.count += 1
        self._stopped_at[thread.id] = trap
        self._report(trap)
        if not is_x87:  # going back to an x87 instruction waits, so that the user sees a true stack
            self._step_over(thread, trap)
        return SignalAction(stop=True, deliver=not can_resume)

    def _step_over(self, thread: Thread, trap: Trap) -> None:
        fpu.unmask(thread, self._own_traps(thread))
        self._steps.begin(thread, trap.pc, trap.instruction, self._stepped)

    def _resume_late_trap(self, thread: Thread) -> bool:
        trap = self._stopped_at.get(thread.id)
        if trap is None or not trap.can_resume or thread.id in self._steps:
            return False
        self._step_over(thread, trap)
        return True

    def _stepped(self, thread: Thread) -> None:
        self._stopped_at.pop(thread.id, None)
        self._arm(thread)


def _sites(process: Process, thread: Thread, pc: int) -> list[Site]:
    frames = [
        frame.place for frame in itertools.islice(innermost_frame(process, thread).outward(), _CALLERS_SHOWN)
    ]
    if process.function_at(pc) == process.function_at(frames[0]):
        del frames[0]
    sites = []
    for address in (pc, *frames):
        module = process.module_at(address)
        sites += [Site(place, module.name if module else None) for place in process.places(address)]
    return sites
