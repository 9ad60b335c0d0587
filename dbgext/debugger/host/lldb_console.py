"""LLDB as a console and as a view of a stopped program. `lldb.py` adds running it."""

from __future__ import annotations

import functools
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import lldb

from dbgext.debugger.host.base import (
    Command,
    Host,
    Source,
    Thread,
    cannot_write,
    error_text,
    unknown_instruction,
)
from dbgext.debugger.host.core_files import CoreFile
from dbgext.debugger.host.lldb_breakpoints import LldbThread, refuse_unstored
from dbgext.debugger.host.lldb_formatters import add_formatters
from dbgext.debugger.host.lldb_values import (
    LldbType,
    LldbValue,
    evaluate,
    frame_variables,
    has_only_registers,
)
from dbgext.debugger.host.parts import Formatter
from dbgext.debugger.host.values import Scope, Value, Variable
from dbgext.support.debug_types import Type
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.places import Instruction, Place
from dbgext.support.this_python import PACKAGE_PARENT

GROUP = "dbgext"  # names our formatters, and the breakpoints that share the one callback
ALIVE = (lldb.eStateStopped, lldb.eStateRunning, lldb.eStateStepping, lldb.eStateCrashed)
# LLDB takes these for instructions of their own, but a breakpoint after one would be inside the real one.
_ONLY_PREFIXES = re.compile(r"((lock|rep|repne|xacquire|xrelease|data16|addr32|rex64|[c-gs]s)\b[\s;]*)+")
_VARIABLE_NAME = re.compile(r"(?<![\w$.])(?<!->)[A-Za-z_]\w*")
_COMPLETERS = {
    Source.NONE: "none",
    Source.FILES: "disk-file",
    Source.EXPRESSIONS: "variable-path",
    Source.LOCATIONS: "symbol",
}


def _source(file: Any, line: int) -> str | None:
    return f"{file.fullpath}:{line}" if file.IsValid() and line else None


class LldbConsole(Host):
    name = "lldb"

    def __init__(self, debugger: Any) -> None:
        self._debugger = lldb.SBDebugger.FindDebuggerWithID(debugger.GetID())
        self._context: Any = None  # the frame and thread of the running command or callback
        self._result: Any = None
        self._lazy_symbols = False
        self._core: CoreFile | None = None
        if PACKAGE_PARENT in sys.path[1:2]:
            sys.path.remove(PACKAGE_PARENT)  # LLDB put it there, and it may be another Python's packages

    @abstractmethod
    def _notice_end(self) -> None:
        """Find out whether the process has ended, of which LLDB gives no word."""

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
        # Only a command whose words LLDB splits itself can complete flags, and that drops quotes and order.
        options = f"--overwrite --synchronicity current --completion-type {_COMPLETERS[command.main_source]}"
        self._execute(f"command script add {options} --class {path} {command.name}")
        if command.name.startswith("break"):  # LLDB would now find the usual `br set` ambiguous
            for short in ("br", "bre", "brea", "break"):
                if not self._debugger.GetCommandInterpreter().AliasExists(short):
                    self._execute(f"command alias {short} breakpoint")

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

    def set_formatter(self, formatter: Formatter) -> None:
        category = self._debugger.GetCategory(GROUP) or self._debugger.CreateCategory(GROUP)
        add_formatters(category, formatter, self._export, lambda name: self.find_type(name) is not None)
        category.SetEnabled(True)

    def _thread(self) -> Any:
        thread = self._context.GetThread() if self._context is not None else None
        return thread or self._process.GetSelectedThread()

    def _frame(self) -> Any:
        frame = self._context.GetFrame() if self._context is not None else None
        return frame or self._thread().GetSelectedFrame()

    def evaluate(self, expression: str) -> Value:
        refuse_unstored(self._frame(), _VARIABLE_NAME.findall(expression))
        return evaluate(self._frame(), self._target, expression)

    def variables(self) -> list[Variable]:
        refuse_unstored(self._frame())
        return frame_variables(self._frame())

    def variable_names(self) -> list[str]:
        return [each.name for each in frame_variables(self._frame())]

    def selected_pc(self) -> int:
        pc = int(self._frame().GetPC())
        return pc - int(pc != self._thread().GetFrameAtIndex(0).GetPC())

    def value_at(self, address: int, holder: Type) -> Value:
        assert isinstance(holder, LldbType)
        return holder.at(self._target, address)

    def doubtful_frame(self) -> tuple[int, int] | None:
        # LLDB 19 misreads the unwind tables of some functions that GCC optimised.
        frame = self._frame()
        if not frame.GetFunction().IsValid() or has_only_registers(frame):
            return None
        return frame.GetSP(), frame.GetCFA()

    def value_from(self, data: bytes, holder: Type) -> Value:
        assert isinstance(holder, LldbType)
        return holder.holding(self._target, data)

    def find_type(self, name: str) -> Type | None:
        if self._lazy_symbols:
            return None  # the search would index the debug info of every library
        found = (LldbType(each) for each in self._target.FindTypes(f"::{name}"))
        return next((each for each in found if each.size and (each.kind == "enum" or each.fields())), None)

    @property
    def pid(self) -> int | None:
        process = self._process
        return int(process.GetProcessID()) if process.IsValid() and process.GetState() in ALIVE else None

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
            while len(data) < length and (
                rest := self._read_left_out(address + len(data), length - len(data))
            ):
                data += rest
        if len(data) < length:
            raise UnreadableMemory(address + len(data))
        return bytes(data)

    def _read_left_out(self, address: int, length: int) -> bytes:
        """The next part of a core file's memory, from itself, a library or another mapped file."""
        error, place = lldb.SBError(), self._target.ResolveLoadAddress(address)
        data = self._process.ReadMemory(address, length, error)
        if not data and place.GetSection().IsValid():
            data = self._target.ReadMemory(place, length, error)
        if not data and (path := self._process.GetCoreFile().fullpath):
            if self._core is None or self._core.path != path:
                self._core = CoreFile(path, self.write)
            data = self._core.read_mapped(address, length)
        return bytes(data or b"")

    def write_memory(self, address: int, data: bytes) -> None:
        if self._process.WriteMemory(address, data, lldb.SBError()) != len(data):
            raise cannot_write(address)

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

    def inlined_at(self, pc: int) -> list[Hashable]:
        block = self._target.ResolveLoadAddress(pc).GetBlock().GetContainingInlinedBlock()
        calls: list[Hashable] = []
        while block.IsValid():
            start = block.GetRangeStartAddress(0).GetLoadAddress(self._target)
            calls.append((start, block.GetInlinedCallSiteLine(), block.GetInlinedCallSiteColumn()))
            block = block.GetParent().GetContainingInlinedBlock()
        return calls[::-1]

    def scope(self, depth: int) -> Scope:
        frames = [self._thread().GetFrameAtIndex(0)]
        while frames[0].IsInlined():
            frames.insert(0, self._thread().GetFrameAtIndex(len(frames)))
        if depth >= len(frames):
            raise DbgextError("LLDB shows no frame for the inlined function", "build with -fno-inline")

        def parameters() -> list[tuple[str, Value]]:
            found = frames[depth].GetVariables(True, False, False, False, lldb.eNoDynamicValues)
            # GCC lists those of an inlined call backwards.
            found = sorted(found, key=lambda each: ((at := each.GetDeclaration()).GetLine(), at.GetColumn()))
            return [(each.GetName(), LldbValue(each, each.GetName())) for each in found if each.GetName()]

        def result_type() -> Type | None:
            function = frames[0].GetFunction()
            return LldbType(function.GetType().GetFunctionReturnType()) if function.IsValid() else None

        return Scope(functools.partial(evaluate, frames[depth], self._target), parameters, result_type)

    def instruction(self, pc: int, syntax: str = "att") -> Instruction:
        target = self._target
        flavor = syntax if self.architecture == "x86_64" else None
        found = target.ReadInstructions(target.ResolveLoadAddress(pc), 1, flavor).GetInstructionAtIndex(0)
        if not (found.IsValid() and found.GetMnemonic(target)):
            self.read_memory(pc, 1)
            raise unknown_instruction(pc)
        text = f"{found.GetMnemonic(target)} {found.GetOperands(target)}".strip()
        if self.architecture == "x86_64" and _ONLY_PREFIXES.fullmatch(text):
            rest = self.instruction(pc + found.size, syntax)
            return Instruction(f"{text} {rest.text}", found.size + rest.length)
        return Instruction(text, found.size)

    def current_thread(self) -> Thread:
        return LldbThread(self._thread())

    def has_thread(self, thread_id: int) -> bool:
        return bool(self._process.GetThreadByID(thread_id).IsValid())

    def with_all_threads(self, action: Callable[[list[Thread]], None]) -> None:
        action([LldbThread(thread) for thread in self._process])
