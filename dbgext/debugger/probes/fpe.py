"""Floating-point traps in a program that never asked for them."""

from __future__ import annotations

import itertools
import re
import signal
from collections import Counter
from dataclasses import replace
from typing import NamedTuple, Protocol

from dbgext.capture.activity import Activity, Running
from dbgext.capture.traps import Trap, TrapCount
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.host.base import Ending, SignalAction, Thread
from dbgext.debugger.probes import fpu
from dbgext.debugger.probes.arming import Arming
from dbgext.debugger.probes.spans import Span, watch_span
from dbgext.debugger.probes.spare_lanes import LaneFollower, is_partial
from dbgext.debugger.probes.stepover import X87_ALWAYS_REPEATABLE, StepOvers, can_repeat_x87
from dbgext.debugger.probes.sticky import StickyFlags
from dbgext.debugger.probes.trap_details import describe, is_ignored
from dbgext.native.process import Module
from dbgext.native.stack import innermost_frame
from dbgext.support.errors import DbgextError

_LAST_INTEGER_CODE = 2  # si_code: 1 and 2 are integer faults, and 0 or less was sent by kill
_THE_PROGRAMS_OWN = SignalAction(stop=True, deliver=True)
_GO_ON = SignalAction(stop=False, deliver=False)
_GPU_DRIVERS = re.compile(r"lib(cuda|amdhip64)\.so")
_HOT_IN_AN_OPERATOR, _HOT_ELSEWHERE = 4, 50
_MAX_MUTED_FRAMES = 4
_SPARE_EVERY_TIME = 3  # the same lanes of the same instruction are followed this often


class TrapOptions(NamedTuple):
    kinds: int = 0
    during: str | None = None
    ignore: tuple[str, ...] = ()
    log: bool = False
    must_resume: bool = False  # leave out the traps after which no exact way on may exist


class Reporter(Protocol):
    def trap(self, trap: Trap) -> None: ...

    def table(self, counts: list[TrapCount]) -> None: ...

    def say(self, text: str) -> None: ...


class FpeTrap(LifecycleSubscriber):
    def __init__(self, lifecycle: Lifecycle, activity: Activity, reporter: Reporter) -> None:
        self._lifecycle = lifecycle
        self._host = lifecycle.host
        self._activity = activity
        self._reporter = reporter
        self._is_subscribed = False
        self._span: Span | None = None
        self._arming: Arming | None = None
        self.sticky: StickyFlags | None = None
        self.options = TrapOptions()
        activity.on_entry, activity.on_exit = self._operator_entered, self._operator_left
        self._reset()

    def _reset(self) -> None:
        self.count = 0
        self._depth = 0
        self._hits: Counter[int] = Counter()
        self._spare: Counter[tuple[int | None, ...]] = Counter()
        self._followers: list[LaneFollower] = []
        self._stale_flags: dict[int, int] = {}
        self._stopped_at: dict[int, Trap] = {}
        self._steps = StepOvers(self._lifecycle)

    @property
    def is_armed(self) -> bool:
        return self._arming is not None and bool(self._arming.kinds)

    @property
    def is_pending(self) -> bool:
        """Whether the --during location has yet to be found."""
        return self._span is not None and not self._span.is_resolved

    def current_trap(self) -> Trap | None:
        return self._stopped_at.get(self._host.current_thread().id) if self._host.is_live else None

    def start(self, options: TrapOptions) -> None:
        if self._host.pid is not None and not self._host.is_live:
            raise DbgextError("a core file cannot run", "start the program with `run`")
        span = (
            watch_span(self._lifecycle, options.during, self._entered, self._left) if options.during else None
        )
        self._end_span()
        self.options, self._span, self._activity.is_trapping = options, span, True
        if self._is_subscribed:
            self._set_armed(options.during is None)
        else:
            self._subscribe()
        if span is not None:
            span.join()

    def _subscribe(self) -> None:
        try:
            self._lifecycle.subscribe(self)
        except DbgextError:
            self.stop()
            raise
        self._is_subscribed = True
        self._host.catch_signal(signal.SIGFPE, self._signalled)
        self._host.before_detach(self._detaching)

    def stop(self) -> None:
        self._end_span()
        self._set_armed(False)
        if self._lifecycle.process is not None:
            self._show_table()
        self.options, self._activity.is_trapping = TrapOptions(), False
        # A trap that is already on its way must not reach the program, so the catch outlives `off`.
        if not (self._arming and self._arming.was_ever_armed):
            self._unsubscribe()

    def _end_span(self) -> None:
        if self._span is not None:
            self._span.close()
        self._span, self._depth = None, 0

    def _unsubscribe(self) -> None:
        if self._arming is not None:
            self._arming.close()
        self._arming = self.sticky = None
        if self._is_subscribed:
            self._is_subscribed = False
            self._host.catch_signal(signal.SIGFPE, None)
            self._lifecycle.unsubscribe(self)

    def _show_table(self) -> None:
        while self._followers:
            self._followers.pop().finish()
        counts, self._activity.counts = list(self._activity.counts.values()), {}
        if self.options.log:
            self._reporter.table(counts)

    def program_started(self, process: Debuggee) -> None:
        self._reset()
        if self._host.architecture != "x86_64":
            self.sticky = StickyFlags(self._host, self._reporter.say)
            return
        self._arming = Arming(self._lifecycle, process, self._is_stepping, self._reporter.say)
        self._set_armed(self.options.during is None)

    def module_loaded(self, process: Debuggee, module: Module) -> None:
        if self._arming is not None:
            self._arming.module_loaded(module)
        if self.options.kinds and _GPU_DRIVERS.match(module.name):
            self._reporter.say(
                f"the program has loaded {module.name}, and a GPU has no traps, so a NaN that a kernel makes "
                "passes unseen; `dbgext run --stop-on nan` finds the operator that makes it"
            )

    def _detaching(self) -> None:
        self._stopped_at = {}
        self._set_armed(False)

    def program_ended(self, ending: Ending) -> None:
        arming, self._arming, self._stopped_at = self._arming, None, {}
        if ending.kind == "exec":
            return
        if arming is not None and ending.kind == "lost":
            arming.disarm_detached()
        if self._span is not None and not self._span.was_entered:
            self._reporter.say(f"{self.options.during} was never reached, so no trap was armed")
        self._show_table()
        if not self.options.kinds:
            self._unsubscribe()

    def _entered(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._set_armed(True)
            if self.sticky and not self._activity.is_traced:
                self.sticky.begin()

    def _left(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._set_armed(False)
            if self.sticky and not self._activity.is_traced:
                self.sticky.end(self.options.kinds, str(self.options.during))

    def _set_armed(self, armed: bool) -> None:
        if self._arming is not None:
            self._arming.x87_kinds = X87_ALWAYS_REPEATABLE if self.options.must_resume else fpu.ALL
            self._arming.set(self.options.kinds if armed else 0)

    def _operator_entered(self, thread: Thread) -> None:
        if self._arming is not None:
            self._arming.unmute(thread)
            self._arming.check(thread)
        elif self.sticky:
            self.sticky.begin()

    def _operator_left(self, thread: Thread, running: Running) -> None:
        if self._arming is not None:
            self._arming.unmute(thread)
        elif self.sticky:
            source = running.call.origin.source
            self.sticky.end(
                self.options.kinds, f"operator {running.call.op}" + (f", {source}" if source else "")
            )

    def _is_stepping(self, thread: Thread) -> bool:
        return self._step_over(thread) or thread.id in self._steps

    def _signalled(self, thread: Thread, code: int) -> SignalAction:
        process, arming = self._lifecycle.process, self._arming
        if code <= _LAST_INTEGER_CODE or process is None or arming is None or not arming.was_ever_armed:
            return _THE_PROGRAMS_OWN
        if self._step_over(thread):
            return _GO_ON
        pc = thread.register("pc")
        instruction = self._host.instruction(pc)
        is_x87 = instruction.text.startswith(("f", "wait"))
        traps, own = fpu.unmasked(thread), arming.own(thread)
        raised = fpu.x87_flags(thread) & traps.x87 if is_x87 else fpu.sse_flags(thread) & traps.sse
        if not raised:  # it was raised before the thread was disarmed
            return _GO_ON
        if not is_x87 and raised & (raised - 1) and thread.id not in self._stale_flags:
            # Flags are sticky. Trapping once more without them shows which this instruction raises.
            self._stale_flags[thread.id] = fpu.sse_flags(thread)
            fpu.set_sse_flags(thread, 0)
            return _GO_ON
        fpu.set_sse_flags(thread, fpu.sse_flags(thread) | self._stale_flags.pop(thread.id, 0))
        if not arming.kinds or raised & (own.x87 if is_x87 else own.sse):
            return _THE_PROGRAMS_OWN
        can_resume = True
        if is_x87:
            arrived, pc = pc, fpu.x87_instruction(thread)
            instruction = self._host.instruction(pc)
            can_resume = can_repeat_x87(instruction, raised, is_next=arrived == pc + instruction.length)
        trap = Trap(fpu.kind_names(raised), thread.id, pc, instruction, is_x87, can_resume)
        return self._trapped(process, arming, thread, trap)

    def _trapped(self, process: Debuggee, arming: Arming, thread: Thread, trap: Trap) -> SignalAction:
        running = self._activity.operator_of(thread.id)
        describe(process, thread, trap, running)
        ignored = is_ignored(trap, list(self.options.ignore))
        stop = not (ignored or self.options.log) or not trap.can_resume
        self.count += 1
        self._hits[trap.pc] += 1
        tally = TrapCount(
            trap, "unjudged", 1, not stop and self._mute_if_hot(process, arming, thread, trap, running)
        )
        if running is not None and not ignored:
            running.traps.append(tally)
        else:
            verdict = (
                "loading" if self._activity.loading else "outside" if self._activity.is_traced else "unjudged"
            )
            if not ignored and not stop and self._may_be_spare(trap, verdict):
                self._follow_lanes(process, tally, verdict)
            else:
                self._file(tally, "ignored" if ignored else verdict)
        self._stopped_at[thread.id] = trap
        if stop:
            self._reporter.trap(trap)
        if not (
            trap.is_late and stop
        ):  # going back to an x87 instruction waits, so the user sees a true stack
            self._step_over(thread)
        return SignalAction(stop, deliver=not trap.can_resume)

    def _file(self, tally: TrapCount, verdict: str) -> None:
        total = self._activity.file(replace(tally, verdict=verdict))
        if verdict not in ("ignored", "spare"):
            self._activity.on_stray_trap(replace(total, first=tally.first))

    def _may_be_spare(self, trap: Trap, verdict: str) -> bool:
        """Only where the trap alone would be the finding is it worth the steps."""
        return verdict == "outside" and self._activity.traps_are_findings(trap) and is_partial(trap)

    def _follow_lanes(self, process: Debuggee, tally: TrapCount, verdict: str) -> None:
        trap = tally.first
        key = (trap.pc, *(lane.number for lane in trap.lanes))

        def judged(is_used: bool) -> None:
            self._spare[key] += not is_used
            self._file(tally, verdict if is_used else "spare")

        if self._spare[key] >= _SPARE_EVERY_TIME:
            judged(False)
        else:
            self._followers.append(LaneFollower(self._lifecycle, process, trap, judged))

    def _mute_if_hot(
        self, process: Debuggee, arming: Arming, thread: Thread, trap: Trap, running: Running | None
    ) -> bool:
        """Traps cannot be masked by address, so a hot site mutes its thread for a while."""
        excess = self._hits[trap.pc] - (_HOT_IN_AN_OPERATOR if running else _HOT_ELSEWHERE)
        if excess < 0:
            return False
        # Outside an operator, each further trap mutes one more frame, until the loop is inside it.
        frames = itertools.islice(
            innermost_frame(process, thread).outward(), 1, 2 + min(excess, _MAX_MUTED_FRAMES)
        )
        until = None if running else next(reversed(list(frames)), None)
        if running or until:
            arming.mute(thread, until)
        return bool(running or until)

    def _step_over(self, thread: Thread) -> bool:
        trap = self._stopped_at.get(thread.id)
        if trap is None or self._arming is None or not trap.can_resume or thread.id in self._steps:
            return False
        fpu.unmask(thread, self._arming.own(thread))
        self._steps.begin(thread, trap.pc, trap.instruction, self._stepped)
        return True

    def _stepped(self, thread: Thread) -> None:
        self._stopped_at.pop(thread.id, None)
        if self._arming is not None:
            self._arming.apply(thread)
