"""The Host for LLDB."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import lldb

from dbgext.dependencies import PACKAGE_PARENT
from dbgext.errors import DbgextError, UnreadableMemory
from dbgext.host.base import (
    Breakpoint,
    Command,
    Ending,
    Host,
    Instruction,
    Listener,
    OnHit,
    OnSignal,
    Place,
    Thread,
    Watchpoint,
    error_text,
)
from dbgext.host.lldb_breakpoints import LldbBreakpoint, LldbThread, LldbWatchpoint, create
from dbgext.host.lldb_values import LldbType, LldbValue, evaluate
from dbgext.host.values import Type, Value

_GROUP = "dbgext"  # the breakpoint name that carries the one callback
_ALIVE = (lldb.eStateStopped, lldb.eStateRunning, lldb.eStateStepping, lldb.eStateCrashed)
_SYSTEM_FILES = ("ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1", "libc.so.6")


def _source(file: Any, line: int) -> str | None:
    return f"{file.fullpath}:{line}" if file.IsValid() and line else None


def _is_batch() -> bool:
    with open("/proc/self/cmdline", "rb") as command:
        return bool({b"-b", b"--batch"} & set(command.read().partition(b"\0--\0")[0].split(b"\0")))


class LldbHost(Host):
    name = "lldb"

    def __init__(self, debugger: Any) -> None:
        self._debugger = lldb.SBDebugger.FindDebuggerWithID(debugger.GetID())
        self._context: Any = None  # the frame and thread of the running command or callback
        self._result: Any = None
        self._breakpoints: dict[int, LldbBreakpoint] = {}
        self._prepared: list[Any] = []
        self._listener: Listener | None = None
        self._loader_hooks: list[Breakpoint] = []
        self._signal: tuple[int, OnSignal] | None = None
        self._watched: Any = None
        self._ended_id = 0
        self._watchpoints: dict[int, LldbWatchpoint] = {}
        self._warns_of_detach = False
        self._stopping: set[int] = set()
        self._lock = threading.RLock()
        self._unattended = self._lazy_symbols = False
        if PACKAGE_PARENT in sys.path[1:2]:
            sys.path.remove(PACKAGE_PARENT)  # LLDB put it there, and it may be another Python's packages
        self._export("hit", lambda frame, location, _session: self._hit(frame, location))
        self._export("StopHook", self._stop_hook_class())

    def _export(self, name: str, callback: object) -> str:
        """LLDB finds callbacks only by their dotted name."""
        setattr(sys.modules["dbgext"], f"_lldb_{name}", callback)
        vars(sys.modules["__main__"])["dbgext"] = sys.modules["dbgext"]
        return f"dbgext._lldb_{name}"

    def _execute(self, command: str) -> str:
        result = lldb.SBCommandReturnObject()
        self._debugger.GetCommandInterpreter().HandleCommand(command, result)
        if not result.Succeeded():
            raise DbgextError(str(result.GetError()).strip().removeprefix("error: "))
        return str(result.GetOutput() or "")

    @property
    def _target(self) -> Any:
        return self._debugger.GetSelectedTarget() or self._debugger.GetDummyTarget()

    @property
    def _process(self) -> Any:
        return self._target.GetProcess()

    def write(self, text: str) -> None:
        if self._result is not None:
            self._result.AppendMessage(text)
        else:
            output = self._debugger.GetOutputFile()
            output.Write((text + "\n").encode("utf-8", "backslashreplace"))
            output.Flush()

    def check_interrupt(self) -> None:
        if self._result is not None and self._debugger.GetCommandInterpreter().WasInterrupted():
            raise KeyboardInterrupt

    def add_command(self, command: Command) -> None:
        host = self

        class Adapter:
            def __init__(self, debugger: object, session: object) -> None:
                pass

            def __call__(self, debugger: object, line: str, context: Any, result: Any) -> None:
                host._run_command(command, line, context, result)

            def get_short_help(self) -> str:
                return command.help.partition("\n")[0]

            def get_long_help(self) -> str:
                return command.help.partition("\n")[2]

            def get_repeat_command(self, line: str) -> str:
                return ""

        path = self._export(command.name.replace("-", "_"), Adapter)
        add = f"command script add --overwrite --synchronicity current --class {path}"
        try:
            self._execute(f"{add} --completion-type variable-path {command.name}")
        except DbgextError:  # before LLDB 17
            self._execute(f"{add} {command.name}")

    def _run_command(self, command: Command, line: str, context: Any, result: Any) -> None:
        outer = self._context, self._result
        self._context, self._result = context, result
        try:
            self._notice_end()
            command.run(line)
            result.SetStatus(lldb.eReturnStatusSuccessFinishResult)
        except (Exception, KeyboardInterrupt) as error:
            result.SetError(f"{command.name}: {error_text(error)}")
        finally:
            self._context, self._result = outer

    def add_summary(self, type_names: list[str], summarise: Callable[[Value], str]) -> None:
        path = self._export("summary", lambda value, _session: summarise(LldbValue(value, "the tensor")))
        summary = lldb.SBTypeSummary.CreateWithFunctionName(path)
        summary.SetOptions(lldb.eTypeOptionCascade | lldb.eTypeOptionHideChildren)
        category = self._debugger.GetCategory(_GROUP) or self._debugger.CreateCategory(_GROUP)
        for name in type_names:
            category.AddTypeSummary(lldb.SBTypeNameSpecifier(name), summary)
        category.SetEnabled(True)

    def _thread(self) -> Any:
        thread = self._context.GetThread() if self._context is not None else None
        return thread or self._process.GetSelectedThread()

    def _frame(self) -> Any:
        frame = self._context.GetFrame() if self._context is not None else None
        return frame or self._thread().GetSelectedFrame()

    def evaluate(self, expression: str) -> Value:
        return evaluate(self._frame(), self._target, expression)

    def doubtful_frame(self) -> tuple[int, int] | None:
        # LLDB 19 misreads the unwind tables of some functions that GCC optimised.
        frame = self._frame()
        return (frame.GetSP(), frame.GetCFA()) if frame.GetFunction().IsValid() else None

    def find_type(self, name: str) -> Type | None:
        if self._lazy_symbols:
            return None  # the search would index the debug info of every library
        found = (LldbType(each) for each in self._target.FindTypes(f"::{name}"))
        return next((each for each in found if each.size and (each.kind == "enum" or each.fields())), None)

    @property
    def pid(self) -> int | None:
        process = self._process
        return int(process.GetProcessID()) if process.IsValid() and process.GetState() in _ALIVE else None

    @property
    def is_live(self) -> bool:
        return self.pid is not None and "core" not in self._process.GetPluginName()

    @property
    def architecture(self) -> str:
        return str(self._target.GetTriple() or "").partition("-")[0]

    def read_memory(self, address: int, length: int) -> bytes:
        if length == 0:
            return b""
        if not 0 <= address < (1 << 64) - length:
            raise UnreadableMemory(address)
        error = lldb.SBError()
        data = self._process.ReadMemory(address, length, error) or b""
        if len(data) < length and not self.is_live:
            # A core file leaves out what the libraries' own files hold.
            place = self._target.ResolveLoadAddress(address + len(data))
            if place.GetSection().IsValid() or data:
                rest = self._target.ReadMemory(place, length - len(data), error) or b""
                data += rest
                if rest and len(data) < length:
                    data += self.read_memory(address + len(data), length - len(data))
        if len(data) < length:
            raise UnreadableMemory(address + len(data))
        return bytes(data)

    def loaded_files(self) -> dict[int, str]:
        target = self._target
        starts = {
            module.GetObjectFileHeaderAddress().GetLoadAddress(target): module.GetFileSpec().fullpath
            for module in target.module_iter()
        }
        starts.pop(lldb.LLDB_INVALID_ADDRESS, None)
        return starts

    def places(self, pc: int) -> list[Place]:
        address = self._target.ResolveLoadAddress(pc)
        function = address.GetFunction()
        if not function.IsValid():
            return []
        line = address.GetLineEntry()
        position, places = _source(line.GetFileSpec(), line.GetLine()), []
        block = address.GetBlock().GetContainingInlinedBlock()
        while block.IsValid():
            places.append(Place(block.GetInlinedName(), position))
            position = _source(block.GetInlinedCallSiteFile(), block.GetInlinedCallSiteLine())
            block = block.GetParent().GetContainingInlinedBlock()
        return [*places, Place(function.GetName(), position)]

    def instruction(self, pc: int) -> Instruction:
        target = self._target
        flavor = "att" if self.architecture == "x86_64" else None
        found = target.ReadInstructions(target.ResolveLoadAddress(pc), 1, flavor).GetInstructionAtIndex(0)
        if not found.IsValid():
            raise UnreadableMemory(pc)
        return Instruction(f"{found.GetMnemonic(target)} {found.GetOperands(target)}".strip(), found.size)

    def current_thread(self) -> Thread:
        return LldbThread(self._thread())

    def with_all_threads(self, action: Callable[[list[Thread]], None]) -> None:
        action([LldbThread(thread) for thread in self._process])

    def _prepare(self) -> Any:
        """Give the target the dispatcher and the stop hook, which a callback could not attach later."""
        target = self._target
        if not any(target == known for known in self._prepared):
            self._prepared.append(target)
            inherited = lldb.SBStringList()
            target.GetBreakpointNames(inherited)
            group = lldb.SBBreakpointName(target, _GROUP)
            if _GROUP not in inherited:  # a new target gets it from the dummy one
                group.SetScriptCallbackFunction("dbgext._lldb_hit")
            for forbid in (group.SetAllowList, group.SetAllowDelete, group.SetAllowDisable):
                forbid(False)
            if "dbgext._lldb_StopHook" not in self._execute("target stop-hook list"):
                self._execute("target stop-hook add --script-class dbgext._lldb_StopHook")
        return target

    def _adopt(self, handle: Any, on_hit: OnHit) -> Breakpoint:
        handle.AddName(_GROUP)
        return LldbBreakpoint(handle, on_hit, self._breakpoints)

    def add_breakpoint(self, where: int | str, on_hit: OnHit) -> Breakpoint:
        return self._adopt(create(self._prepare(), where), on_hit)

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
        if stop:
            self._stopping.add(thread.GetThreadID())
        return stop

    def add_watchpoint(self, address: int, length: int, on_hit: OnHit) -> Watchpoint:
        watchpoint = LldbWatchpoint(self._prepare(), address, length, on_hit)
        self._watchpoints[watchpoint.id] = watchpoint
        return watchpoint

    def before_detach(self, action: Callable[[], None]) -> None:
        def detach(line: str) -> None:
            action()
            self.write(self._execute(f"process detach {line}").rstrip())

        if not self._warns_of_detach:
            self._warns_of_detach = True
            self._debugger.SetDestroyCallback(lambda _: action() if self.is_live else None)
            with contextlib.suppress(DbgextError):  # `process detach` itself cannot be wrapped
                self._execute("command unalias detach")
                self.add_command(
                    Command("detach", "Detach from the process, with its traps disarmed.", detach, ())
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
        if reason == lldb.eStopReasonWatchpoint and thread.GetStopReasonDataAtIndex(0) in self._watchpoints:
            return self._watchpoints[thread.GetStopReasonDataAtIndex(0)].on_hit(LldbThread(thread))
        if reason == lldb.eStopReasonSignal and self._signal:
            number, on_signal = self._signal
            if thread.GetStopReasonDataAtIndex(0) == number:
                code = thread.GetSiginfo().GetChildMemberWithName("si_code").GetValueAsSigned()
                action = on_signal(LldbThread(thread), code)
                self._process.GetUnixSignals().SetShouldSuppress(number, not action.deliver)
                if action.stop and not self._unattended and _is_batch():
                    self.write(
                        "dbgext: `lldb -b` drops the rest of its commands at a signal; give those with -k"
                    )
                return action.stop
        return self._has_reason_to_stop(thread)

    def _has_reason_to_stop(self, thread: Any) -> bool:
        """The hook also sees threads that merely passed one of our breakpoints at the same moment."""
        wanted = thread.GetThreadID() in self._stopping
        self._stopping.discard(thread.GetThreadID())
        if wanted or thread.GetStopReason() != lldb.eStopReasonBreakpoint:
            return True
        numbers = map(thread.GetStopReasonDataAtIndex, range(0, thread.GetStopReasonDataCount(), 2))
        hit = [self._target.FindBreakpointByID(number) for number in numbers if number < 1 << 31]
        return any(each.IsValid() and not each.MatchesName(_GROUP) for each in hit)

    def listen(self, listener: Listener | None) -> None:
        self._listener = listener
        while self._loader_hooks:
            self._loader_hooks.pop().delete()
        if listener is None:
            return
        target = self._prepare()
        files = lldb.SBFileSpecList()  # looking in every library would read all their symbols
        if self._lazy_symbols:
            for name in _SYSTEM_FILES:
                files.Append(lldb.SBFileSpec(name))
        hooks: dict[str, OnHit] = {
            "_dl_debug_state": lambda thread: self._program_changed(),
            "__libc_start_main": lambda thread: self._program_changed(),
            "_exit": self._exiting,
        }
        for name, on_hit in hooks.items():
            handle = target.BreakpointCreateByName(
                name, lldb.eFunctionNameTypeFull, files, lldb.SBFileSpecList()
            )
            self._loader_hooks.append(self._adopt(handle, on_hit))
        self._watch_process()

    def _program_changed(self) -> bool:
        self._notice_end()
        if self._listener and self.is_live and self._process.GetUniqueID() != self._ended_id:
            self._prepare()
            self._watch_process()
            self._listener.program_changed()
        return False

    def _watch_process(self) -> None:
        """LLDB has no callback for the end of a process, so a thread waits for the event."""
        if self._watched is not None or not self.is_live:
            return
        self._watched = process = self._process
        listener = lldb.SBListener(_GROUP)
        process.GetBroadcaster().AddListener(listener, lldb.SBProcess.eBroadcastBitStateChanged)

        def wait() -> None:
            while self._watched is process:
                listener.WaitForEvent(1, lldb.SBEvent())
                self._notice_end()

        if not self._unattended:
            threading.Thread(target=wait, daemon=True).start()

    def _exiting(self, thread: Thread) -> bool:
        self._end(Ending("exit", thread.register("arg1") & 0xFF))
        return False

    def _notice_end(self) -> None:
        process = self._watched
        if process is not None and process.GetState() not in _ALIVE:
            self._end(Ending("lost"))

    def _end(self, ending: Ending) -> None:
        with self._lock:
            process, self._watched = self._watched, None
            if process is not None and self._listener:
                self._ended_id = process.GetUniqueID()
                self._listener.program_ended(ending)

    def resume(self) -> None:
        if self._unattended:
            self._process.Continue()
            self._notice_end()
        else:
            self._debugger.GetCommandInterpreter().HandleCommand("process continue", self._result)

    def attach_unattended(self, pid: int, lazy_symbols: bool) -> None:
        self._lazy_symbols = lazy_symbols
        self._unattended = True
        self._debugger.SetAsync(False)
        for setting in (
            "target.preload-symbols false", "target.process.stop-on-exec false", "auto-confirm true",
            "target.load-script-from-symbol-file false", "plugin.jit-loader.gdb.enable off",
            "symbols.enable-external-lookup false",
        ):  # fmt: skip
            self._execute(f"settings set {setting}")
        self._execute(f"process attach --pid {pid}")
        signals = self._process.GetUnixSignals()
        for number in signal.valid_signals() - {signal.SIGTRAP, signal.SIGSTOP}:
            signals.SetShouldStop(int(number), number == signal.SIGURG)
            signals.SetShouldNotify(int(number), False)
            signals.SetShouldSuppress(int(number), False)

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
