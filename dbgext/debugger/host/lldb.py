"""The Host for LLDB."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import lldb

from dbgext.debugger.host.base import (
    Breakpoint,
    Command,
    Ending,
    HostEvents,
    OnHit,
    OnSignal,
    StopCommands,
    Thread,
    Watchpoint,
    call_expression,
    call_failed,
)
from dbgext.debugger.host.batch import fail_at_exit, is_batch
from dbgext.debugger.host.lldb_breakpoints import LldbBreakpoint, LldbThread, LldbWatchpoint, create_at_place
from dbgext.debugger.host.lldb_console import ALIVE, GROUP, LldbConsole
from dbgext.debugger.host.lldb_functions import FunctionBreakpoint, create_at_entries
from dbgext.debugger.host.ptrace import signal_thread
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import has_ended

_POLL_SECONDS = 0.05
_RERUN_SECONDS = 0.5
_SIGTRAP_BY_KILL = (signal.SIGTRAP, 0)  # si_signo and si_code
_SYSTEM_FILES = ("ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1", "libc.so.6")


def _signal_info(thread: Any, member: str) -> int:
    return int(thread.GetSiginfo().GetChildMemberWithName(member).GetValueAsSigned())


def _is_sigtrap_from_kill(thread: Any) -> bool:
    """A real step may come with another thread's signal, such as the SIGSTOP that interrupts a recording."""
    is_step = thread.GetStopReason() == lldb.eStopReasonTrace
    return is_step and (_signal_info(thread, "si_signo"), _signal_info(thread, "si_code")) == _SIGTRAP_BY_KILL


class LldbHost(LldbConsole):
    def __init__(self, debugger: Any) -> None:
        super().__init__(debugger)
        self._breakpoints: dict[int, LldbBreakpoint] = {}
        self._prepared: list[Any] = []
        self._listener: HostEvents | None = None
        self._loader_hooks: list[Breakpoint] = []
        self._signal: tuple[int, OnSignal] | None = None
        self._watched: Any = None
        self._ended_id = 0
        self._watchpoints: dict[int, LldbWatchpoint] = {}
        self._before_detach: Callable[[], None] | None = None
        self._batch_failure: Callable[[], str | None] = lambda: None
        self._commands: StopCommands | None = None
        self._stopping: set[int] = set()
        self._lock = threading.RLock()
        self._unattended = False
        self._export("hit", lambda frame, location, _session: self._hit(frame, location))
        self._export("StopHook", self._stop_hook_class())

    def _prepare(self) -> Any:
        """Give the target the dispatcher and the stop hook, which a callback could not attach later."""
        target = self._target
        if not any(target == known for known in self._prepared):
            self._prepared.append(target)
            inherited = lldb.SBStringList()
            target.GetBreakpointNames(inherited)
            group = lldb.SBBreakpointName(target, GROUP)
            if GROUP not in inherited:  # a new target gets it from the dummy one
                group.SetScriptCallbackFunction("dbgext._lldb_hit")
            for forbid in (group.SetAllowList, group.SetAllowDelete, group.SetAllowDisable):
                forbid(False)
            if "dbgext._lldb_StopHook" not in self._execute("target stop-hook list"):
                self._execute("target stop-hook add --script-class dbgext._lldb_StopHook")
        return target

    def _adopt(self, handle: Any, on_hit: OnHit) -> Breakpoint:
        handle.AddName(GROUP)
        return LldbBreakpoint(handle, on_hit, self._breakpoints)

    def add_breakpoint(self, where: int | str, on_hit: OnHit) -> Breakpoint:
        target = self._prepare()
        if (handle := create_at_place(target, where)) is not None:
            return self._adopt(handle, on_hit)
        name = str(where).strip("'")
        handle = create_at_entries(target, name)
        handle.AddName(GROUP)
        return FunctionBreakpoint(name, handle, on_hit, self._breakpoints, self._adopt)

    def _hit(self, frame: Any, location: Any) -> bool:
        handle = location.GetBreakpoint()
        breakpoint = self._breakpoints.get(handle.GetID())
        if breakpoint is None:
            return False
        breakpoint.handle = handle  # one made before `file` is a copy in the real target
        thread = frame.GetThread()
        outer = self._context, self._result
        self._context, self._result = lldb.SBExecutionContext(thread), None
        try:
            with self._lock:
                stop = breakpoint.on_hit(LldbThread(thread))
        except Exception as error:
            self.report_failure(error)
            stop = True
        finally:
            self._context, self._result = outer
        if stop and (commands := self._commands):
            self._commands = None
            thread.GetProcess().SetSelectedThread(thread)
            stop = not commands.run(functools.partial(self._execute_aloud, thread))
        if stop:
            self._stopping.add(thread.GetThreadID())
        return stop

    def run_at_stop(self, commands: StopCommands) -> None:
        self._commands = commands

    def _execute_aloud(self, thread: Any, command: str) -> None:
        result, context = lldb.SBCommandReturnObject(), lldb.SBExecutionContext(thread.GetSelectedFrame())
        self._debugger.GetCommandInterpreter().HandleCommand(command, context, result)
        if output := result.GetOutput():
            self.write(output.removesuffix("\n"))
        if not result.Succeeded():
            raise DbgextError(str(result.GetError()).strip().removeprefix("error: "))

    def fail_batch_if(self, failure: Callable[[], str | None]) -> None:
        self._batch_failure = failure
        self._debugger.SetDestroyCallback(self._quitting)

    def _quitting(self, debugger_id: int) -> None:
        if self._before_detach and self.is_live:
            self._before_detach()
        has_failed = self._debugger.GetCommandInterpreter().GetQuitStatus()
        if not (has_failed or self._unattended) and (reason := self._batch_failure()) and is_batch():
            fail_at_exit(reason)

    def add_watchpoint(self, address: int, length: int, on_hit: OnHit) -> Watchpoint:
        watchpoint = LldbWatchpoint(self._prepare(), address, length, on_hit)
        self._watchpoints[watchpoint.id] = watchpoint
        return watchpoint

    def before_detach(self, action: Callable[[], None]) -> None:
        def detach(line: str) -> None:
            action()
            self.write(self._execute(f"process detach {line}").rstrip())

        if self._before_detach is None:
            self._before_detach = action
            self._debugger.SetDestroyCallback(self._quitting)
            with contextlib.suppress(DbgextError):  # `process detach` itself cannot be wrapped
                self._execute("command unalias detach")
                self.add_command(
                    Command("detach", "Detach from the process, with its traps disarmed.", detach)
                )

    def catch_signal(self, number: int, on_signal: OnSignal | None) -> None:
        self._prepare()
        self._signal = (number, on_signal) if on_signal else None
        if self.is_live:
            self._process.GetUnixSignals().SetShouldSuppress(number, False)
            if self._unattended:
                self._process.GetUnixSignals().SetShouldStop(number, on_signal is not None)

    def _stop_hook_class(self) -> type:
        host = self

        class StopHook:
            def __init__(self, target: object, arguments: object, session: object) -> None:
                pass

            def handle_stop(self, context: Any, stream: object) -> bool:
                outer = host._context, host._result
                host._context, host._result = context, None
                try:
                    return host._stopped(context.GetThread())
                except Exception as error:
                    host.report_failure(error)
                    return True
                finally:
                    host._context, host._result = outer

        return StopHook

    def _stopped(self, thread: Any) -> bool:
        reason = thread.GetStopReason()
        if reason == lldb.eStopReasonExec and self._listener:
            self._listener.program_ended(Ending("exec"))
        self._program_changed()
        if reason == lldb.eStopReasonExec and self._unattended:
            self._pass_signals()
            return False
        if reason == lldb.eStopReasonWatchpoint and thread.GetStopReasonDataAtIndex(0) in self._watchpoints:
            return self._watchpoints[thread.GetStopReasonDataAtIndex(0)].on_hit(LldbThread(thread))
        if reason == lldb.eStopReasonSignal and self._signal:
            number, on_signal = self._signal
            if thread.GetStopReasonDataAtIndex(0) == number:
                action = on_signal(LldbThread(thread), _signal_info(thread, "si_code"))
                self._process.GetUnixSignals().SetShouldSuppress(number, not action.deliver)
                if action.stop and not self._unattended and is_batch():
                    self.write(
                        "dbgext: `lldb -b` drops the rest of its commands at a signal; give those with -k"
                    )
                return action.stop
        return self._has_reason_to_stop(thread)

    def _has_reason_to_stop(self, thread: Any) -> bool:
        """The hook also sees threads that merely passed one of our breakpoints at the same moment.

        LLDB is as likely to select one of those, so this selects a thread that the stop is for.
        """
        if thread.GetThreadID() in self._stopping:
            self._stopping.remove(thread.GetThreadID())
            self._process.SetSelectedThread(thread)
            return True
        if self._has_foreign_reason(thread):
            return True
        for other in filter(self._has_foreign_reason, self._process):
            self._process.SetSelectedThread(other)
        return False

    def _has_foreign_reason(self, thread: Any) -> bool:
        """Return whether something other than one of our breakpoints has stopped a thread."""
        if (reason := thread.GetStopReason()) != lldb.eStopReasonBreakpoint:
            return reason not in (lldb.eStopReasonInvalid, lldb.eStopReasonNone)
        numbers = map(thread.GetStopReasonDataAtIndex, range(0, thread.GetStopReasonDataCount(), 2))
        hit = [self._target.FindBreakpointByID(number) for number in numbers if number < 1 << 31]
        return any(each.IsValid() and not each.MatchesName(GROUP) for each in hit)

    def listen(self, listener: HostEvents | None) -> None:
        self._listener = listener
        while self._loader_hooks:
            self._loader_hooks.pop().delete()
        if listener is None:
            return
        target = self._prepare()
        files = lldb.SBFileSpecList()  # looking in every library would read all their symbols
        if self._lazy_symbols or "false" in self._execute("settings show target.preload-symbols"):
            for name in _SYSTEM_FILES:
                files.Append(lldb.SBFileSpec(name))
            files.Append(target.GetExecutable())
        hooks: dict[str, OnHit] = {
            "_dl_debug_state": lambda thread: self._program_changed(),
            "__libc_start_main": lambda thread: self._program_changed(),
            "_exit": self._exiting,
        }
        for name, on_hit in hooks.items():
            handle = create_at_entries(target, name, lldb.eFunctionNameTypeFull, files, lldb.SBFileSpecList())
            self._loader_hooks.append(self._adopt(handle, on_hit))
        self._watch_process()

    def _program_changed(self) -> bool:
        self._notice_end()
        if self._listener and self.is_live and self._process.GetUniqueID() != self._ended_id:
            self._prepare()
            self._watch_process()
            for each in list(self._breakpoints.values()):
                if isinstance(each, FunctionBreakpoint):
                    each.settle()
            self._listener.program_changed()
        return False

    def _watch_process(self) -> None:
        """LLDB has no callback for the end of a process, so a thread looks for it.

        It may not listen for events: each listener that takes one sets the process's state again, perhaps
        to an old one, and an IDE then misses a stop.
        """
        if self._watched is not None or not self.is_live:
            return
        self._watched = process = self._process

        def wait() -> None:
            while self._watched is process:
                time.sleep(_POLL_SECONDS)
                if process.GetState() == lldb.eStateExited:
                    # A second `run` holds LLDB's lock, and its own callbacks will see the end first.
                    time.sleep(_RERUN_SECONDS)
                if self._watched is process and self._process.GetUniqueID() == process.GetUniqueID():
                    self._notice_end()

        if not self._unattended:
            threading.Thread(target=wait, daemon=True).start()

    def _exiting(self, thread: Thread) -> bool:
        self._end(Ending("exit", thread.register("arg1") & 0xFF))
        return False

    def _notice_end(self) -> None:
        process = self._watched
        if process is None:
            return
        # A process that a second `run` has killed may still call itself stopped.
        is_replaced = process.GetTarget().GetProcess().GetUniqueID() != process.GetUniqueID()
        if is_replaced or process.GetState() not in ALIVE:
            is_signalled = process.GetState() == lldb.eStateExited and not is_replaced
            self._end(Ending("lost", -process.GetExitStatus() if is_signalled else None))

    def _end(self, ending: Ending) -> None:
        with self._lock:
            process, self._watched = self._watched, None
            if process is not None and self._listener:
                self._ended_id = process.GetUniqueID()
                self._listener.program_ended(ending)

    def call(self, function: int, arguments: Sequence[int], seconds: float) -> int:
        options = lldb.SBExpressionOptions()
        options.SetLanguage(lldb.eLanguageTypeC_plus_plus)
        options.SetSuppressPersistentResult(True)
        options.SetIgnoreBreakpoints(True)
        options.SetTrapExceptions(False)  # a library may throw and catch its own
        options.SetUnwindOnError(True)
        options.SetStopOthers(False)
        options.SetTimeoutInMicroSeconds(min(int(seconds * 1e6), 1 << 31))
        frame = self._process.GetSelectedThread().GetFrameAtIndex(0)
        value = frame.EvaluateExpression(call_expression(function, arguments), options)
        if value.GetError().Fail():
            raise call_failed(str(value.GetError().GetCString()).strip().partition("\n")[0].rstrip("."))
        return int(value.GetValueAsUnsigned())

    def resume(self) -> None:
        if self._unattended and has_ended(self._process.GetProcessID()):
            self._end(Ending("lost"))  # after a death during a stop, Continue would wait for ever
        elif self._unattended:
            self._process.Continue()
            self._resend_sigtraps()
            self._notice_end()
        else:
            self._debugger.GetCommandInterpreter().HandleCommand("process continue", self._result)

    def _resend_sigtraps(self) -> None:
        """LLDB takes a SIGTRAP from kill() for the end of a step. It delivers one sent to a thread."""
        for thread in self._process if self.is_live else []:
            if _is_sigtrap_from_kill(thread):
                signal_thread(self._process.GetProcessID(), thread.GetThreadID(), signal.SIGTRAP)

    def attach_unattended(self, pid: int, lazy_symbols: bool, is_held: bool) -> None:
        self._lazy_symbols = lazy_symbols
        self._unattended = True
        self._debugger.SetAsync(False)
        for setting in (
            "target.preload-symbols false", "auto-confirm true",
            "target.load-script-from-symbol-file false", "plugin.jit-loader.gdb.enable off",
            "symbols.enable-external-lookup false",
        ):  # fmt: skip
            self._execute(f"settings set {setting}")
        self._execute(f"process attach --pid {pid}")
        self._prepare()
        self._pass_signals()

    def _pass_signals(self) -> None:
        """LLDB forgets this at each exec."""
        signals, caught = self._process.GetUnixSignals(), self._signal and self._signal[0]
        for number in map(int, signal.valid_signals() - {signal.SIGSTOP}):
            signals.SetShouldStop(number, number in (signal.SIGTRAP, caught))
            signals.SetShouldNotify(number, False)
            signals.SetShouldSuppress(number, False)

    def load_symbols(self, path: str) -> None:
        pass  # LLDB reads them on first use

    def run_script(self, path: str) -> None:
        options = lldb.SBCommandInterpreterRunOptions()
        options.SetStopOnError(True)
        options.SetStopOnContinue(False)
        options.SetStopOnCrash(False)
        options.SetPrintResults(True)
        console = self._debugger.GetInputFile()
        self._debugger.SetInputFile(lldb.SBFile(os.open(path, os.O_RDONLY), "r", True))
        errors, *_ = self._debugger.RunCommandInterpreter(False, False, options, 0, False, False)
        self._debugger.SetInputFile(console)
        if errors:
            raise DbgextError(f"a command of {path} failed")

    def detach(self) -> None:
        self._process.Detach()
        self._notice_end()
