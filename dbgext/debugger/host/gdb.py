"""The Host for GDB."""

from __future__ import annotations

import contextlib
import re
import signal
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import gdb

from dbgext.debugger.host import gdb_cuda
from dbgext.debugger.host.base import (
    Breakpoint,
    Command,
    Ending,
    Function,
    Host,
    HostEvents,
    OnHit,
    OnSignal,
    StopCommands,
    Thread,
    Watchpoint,
    call_expression,
    cannot_write,
    unknown_instruction,
)
from dbgext.debugger.host.batch import fail_at_exit, is_batch
from dbgext.debugger.host.gdb_breakpoints import Breakpoints, GdbBreakpoint, GdbThread, GdbWatchpoint
from dbgext.debugger.host.gdb_calls import call_function
from dbgext.debugger.host.gdb_commands import GdbCommand, GdbFunction
from dbgext.debugger.host.gdb_cores import GdbCore
from dbgext.debugger.host.gdb_printers import DapFilter, Printers
from dbgext.debugger.host.gdb_scopes import inlined_at, places, scope
from dbgext.debugger.host.gdb_values import GdbType, evaluate, frame_variables
from dbgext.debugger.host.parts import Formatter
from dbgext.debugger.host.values import Scope, Value, Variable
from dbgext.support.debug_types import Type
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.places import Instruction, Place
from dbgext.support.procfs import exit_status_of, has_ended, state_of, threads_of

_MAPPING = re.compile(r"^\s*(0x\w+)\s+0x\w+\s+0x\w+\s+(0x\w+)\s+(?:[-rwxps]{4}\s+)?(/.*?)\s*$", re.MULTILINE)
_PAGE = 4096
_DYING_TRIES = 3000
detach_actions: list[Callable[[], None]] = []


def _execute(command: str) -> str:
    try:
        return gdb.execute(command, to_string=True)
    except gdb.error as error:
        raise DbgextError(str(error).rstrip(".")) from None


def _read_memory(address: int, length: int) -> bytes:
    try:
        return bytes(gdb.selected_inferior().read_memory(address, length))
    except (gdb.error, OverflowError, ValueError):
        raise UnreadableMemory(address) from None


class _SignalCondition(gdb.Function):
    """Decides whether dbgext's signal catchpoint stops."""

    def __init__(self, decide: Callable[[], bool]) -> None:
        super().__init__("_dbgext_signal")
        self._decide = decide

    def invoke(self, *_: gdb.Value) -> bool:
        return self._decide()


class GdbHost(Host):
    name = "gdb"

    def __init__(self) -> None:
        self._printers = Printers()
        self._breakpoints = Breakpoints(self)
        self._listener: HostEvents | None = None
        self._loader_hooks: list[Breakpoint] = []
        self._signal: tuple[str, OnSignal] | None = None
        self._catchpoint: gdb.Breakpoint | None = None
        self._signal_was_passed = True
        self._lazy_symbols = self._picks_libraries = self._is_unattended = False
        self._is_unexplained = self._owes_sigtrap = False
        self._debug_folders = ""
        self._cores: dict[tuple[int, int | None], GdbCore] = {}
        gdb.events.new_objfile.connect(lambda event: self._cores.clear())
        self._batch_failure: Callable[[], str | None] = lambda: None
        printers: list[Any] = gdb.pretty_printers
        printers.append(self._printers)
        _SignalCondition(self._decide_signal)
        self._dap = DapFilter()
        self._dap.install()
        gdb.events.new_objfile.connect(self._dap.install)  # the server starts after the init files
        gdb.events.stop.connect(self._stopped)
        gdb.events.exited.connect(self._exited)
        gdb.events.gdb_exiting.connect(self._quitting)
        gdb.events.clear_objfiles.connect(self._program_replaced)

    def write(self, text: str) -> None:
        gdb.write(text + "\n")
        gdb.flush()

    def check_interrupt(self) -> None:
        pass  # GDB raises KeyboardInterrupt by itself

    def add_command(self, command: Command) -> None:
        GdbCommand(command)

    def add_function(self, function: Function) -> None:
        GdbFunction(function)

    def set_formatter(self, formatter: Formatter) -> None:
        self._printers.formatter = formatter

    def evaluate(self, expression: str) -> Value:
        return evaluate(expression)

    def variables(self) -> list[Variable]:
        return frame_variables()

    def selected_pc(self) -> int:
        frame = gdb.selected_frame()
        return int(frame.pc()) - (frame.pc() != gdb.newest_frame().pc())

    def value_at(self, address: int, holder: Type) -> Value:
        assert isinstance(holder, GdbType)
        return holder.at(address)

    def value_from(self, data: bytes, holder: Type) -> Value:
        assert isinstance(holder, GdbType)
        return holder.holding(data)

    def find_type(self, name: str) -> Type | None:
        symbol = gdb.lookup_global_symbol(name) or gdb.lookup_static_symbol(name)
        if symbol is None or symbol.addr_class != gdb.SYMBOL_LOC_TYPEDEF:
            in_c = (gdb.lookup_global_symbol, gdb.lookup_static_symbol)
            symbol = next(filter(None, (lookup(name, gdb.SYMBOL_STRUCT_DOMAIN) for lookup in in_c)), None)
        found = GdbType(symbol.type) if symbol and symbol.type else None
        return found if found and found.size else None

    @property
    def pid(self) -> int | None:
        return gdb.selected_inferior().pid or None

    @property
    def is_live(self) -> bool:
        inferior = gdb.selected_inferior()
        return bool(inferior.pid) and not getattr(inferior.connection, "type", "").endswith("core")

    @property
    def architecture(self) -> str:
        name = gdb.selected_inferior().architecture().name()
        return "x86_64" if "x86-64" in name else name

    def read_memory(self, address: int, length: int) -> bytes:
        inferior = gdb.selected_inferior()
        if getattr(inferior.connection, "type", "") != "core":
            return _read_memory(address, length)
        if (key := (inferior.num, inferior.connection_num)) not in self._cores:
            self._cores[key] = GdbCore(self.write)
        return self._cores[key].read(address, length, _read_memory)

    @property
    def is_in_kernel(self) -> bool:
        return gdb_cuda.is_in_kernel()

    def read_in_kernel(self, space: str, offset: int, length: int) -> bytes:
        return gdb_cuda.read(space, offset, length)

    def write_memory(self, address: int, data: bytes) -> None:
        try:
            gdb.selected_inferior().write_memory(address, data)
        except gdb.error:
            raise cannot_write(address) from None

    def call(self, function: int, arguments: Sequence[int], seconds: float) -> int:
        self.refuse_in_kernel("the program cannot make a call")
        return call_function(self._breakpoints, call_expression(function, arguments), seconds)

    def loaded_files(self) -> dict[int, str]:
        try:
            mappings = _MAPPING.findall(gdb.execute("info proc mappings", to_string=True))
        except gdb.error:
            mappings = []
        if mappings:
            return {int(start, 16): path for start, offset, path in mappings if int(offset, 16) == 0}
        # qemu gives no mappings, but each file's header lies at most some pages before its code.
        inside = re.findall(
            r"^(0x\w+)\s+0x\w+\s+(?:Yes|No)(?: \(\*\))?\s+(.*)", _execute("info sharedlibrary"), re.M
        )
        with contextlib.suppress(DbgextError):  # a GPU's core dump has no process
            headers = re.findall(r"AT_PHDR.*(0x\w+)", _execute("info auxv"))
            inside += [(at, gdb.objfiles()[0].filename) for at in headers]
        return {self._header_before(int(address, 16)): path for address, path in inside}

    def _header_before(self, address: int) -> int:
        address -= address % _PAGE
        while self.read_memory(address, 4) != b"\x7fELF":
            address -= _PAGE
        return address

    def places(self, pc: int) -> list[Place]:
        return places(pc)

    def inlined_at(self, pc: int) -> list[Hashable]:
        return inlined_at(pc)

    def scope(self, depth: int) -> Scope:
        return scope(depth)

    def instruction(self, pc: int, syntax: str = "att") -> Instruction:
        flavor = gdb.parameter("disassembly-flavor") if self.architecture == "x86_64" else syntax
        try:
            if flavor != syntax:
                _execute(f"set disassembly-flavor {syntax}")
            found = gdb.selected_inferior().architecture().disassemble(pc)[0]
        except gdb.error:
            raise UnreadableMemory(pc) from None
        finally:
            if flavor != syntax:
                _execute(f"set disassembly-flavor {flavor}")
        if re.search(r"[({]bad[)}]|^\.byte", found["asm"]):
            raise unknown_instruction(pc)
        return Instruction(" ".join(found["asm"].partition("#")[0].split()), found["length"])

    def current_thread(self) -> Thread:
        return GdbThread(gdb.selected_thread())

    def has_thread(self, thread_id: int) -> bool:
        threads = gdb.selected_inferior().threads()
        return any(thread_id in each.ptid[1:] and not each.is_exited() for each in threads)

    def run_at_stop(self, commands: StopCommands) -> None:
        self._breakpoints.commands = commands

    def fail_batch_if(self, failure: Callable[[], str | None]) -> None:
        self._batch_failure = failure

    def _quitting(self, event: Any) -> None:
        if not (event.exit_code or self._is_unattended) and (reason := self._batch_failure()) and is_batch():
            fail_at_exit(reason)

    def with_all_threads(self, action: Callable[[list[Thread]], None]) -> None:
        self._breakpoints.with_all_threads(action)

    def add_breakpoint(self, where: int | str, on_hit: OnHit) -> Breakpoint:
        return GdbBreakpoint(self._breakpoints, where, on_hit)

    def add_watchpoint(self, address: int, length: int, on_hit: OnHit) -> Watchpoint:
        return GdbWatchpoint(self, address, length, on_hit)

    def before_detach(self, action: Callable[[], None]) -> None:
        if not detach_actions:
            gdb.events.gdb_exiting.connect(lambda event: detach_actions[-1]() if self.is_live else None)
            if "hook-detach" not in _execute("show user"):
                call = f"python __import__('sys').modules['{__name__}'].detach_actions[-1]()"
                _execute(f"define hook-detach\n{call}\nend")
        detach_actions.append(action)

    def catch_signal(self, number: int, on_signal: OnSignal | None) -> None:
        name = signal.Signals(number).name
        if self._signal is not None:
            if self._catchpoint is not None and self._catchpoint.is_valid():
                self._catchpoint.delete()
            _execute(f"handle {name} {'pass' if self._signal_was_passed else 'nopass'}")
        self._signal = (name, on_signal) if on_signal else None
        if on_signal:
            self._signal_was_passed = _execute(f"info signals {name}").split(name)[1].split()[2] == "Yes"
            with self._dap.hiding():
                _execute(f"catch signal {name}")
            self._catchpoint = gdb.breakpoints()[-1]
            _execute(f"with language c -- condition {self._catchpoint.number} $_dbgext_signal()")

    def _decide_signal(self) -> bool:
        if self._signal is None:
            return True
        name, on_signal = self._signal
        self._breakpoints.defer_deletion = True
        try:
            action = on_signal(self.current_thread(), int(gdb.parse_and_eval("$_siginfo")["si_code"]))
            _execute(f"handle {name} {'pass' if action.deliver else 'nopass'}")
            return action.stop
        except (Exception, KeyboardInterrupt) as error:
            self.report_failure(error)
            return True
        finally:
            self._breakpoints.defer_deletion = False

    def listen(self, listener: HostEvents | None) -> None:
        self._listener = listener
        while self._loader_hooks:
            self._loader_hooks.pop().delete()
        if listener:
            starts = ("_dl_debug_state", "__libc_start_main")  # a static program has only the second
            self._loader_hooks = [self.add_breakpoint(name, self._loader_reached) for name in starts]

    def _loader_reached(self, thread: Thread) -> bool:
        self._pick_libraries()
        if self._listener:
            self._listener.program_changed()
        return False

    def _stopped(self, event: gdb.StopEvent) -> None:
        self._is_unexplained = type(event) is gdb.StopEvent  # after `continue`, only a SIGTRAP gives this
        try:
            self._breakpoints.program_stopped(event)
            if self._signal and getattr(event, "stop_signal", None) == self._signal[0]:
                self._decide_signal()  # the user deleted the catchpoint
            if self._listener and self.is_live and not self.is_in_kernel:
                self._listener.program_changed()
        except Exception as error:
            self.report_failure(error)

    def _end(self, ending: Ending) -> None:
        self._breakpoints.defer_deletion = True
        try:
            if self._listener:
                self._listener.program_ended(ending)
        except Exception as error:
            self.report_failure(error)
        finally:
            self._breakpoints.defer_deletion = False

    def _exited(self, event: gdb.ExitedEvent) -> None:
        killer = gdb.convenience_variable("_exitsignal") if self._is_unattended else None
        self._end(Ending.of(getattr(event, "exit_code", None if killer is None else -int(killer))))

    def _program_replaced(self, event: object) -> None:
        if self.is_live:
            if self._picks_libraries and self._is_unattended:  # attaching gives this event too
                _execute("set auto-solib-add on")  # just for the loader, whose hook turns it off again
            self._end(Ending("exec"))

    def resume(self) -> None:
        # `handle SIGTRAP pass` would give the program our own breakpoints' too.
        command = "signal SIGTRAP" if self._owes_sigtrap else "continue"
        self._is_unexplained, self._owes_sigtrap, pid = False, False, self.pid
        for _ in range(_DYING_TRIES):
            try:
                gdb.execute(command)
                self._owes_sigtrap = self._is_unattended and self._is_unexplained
                return
            except gdb.error as error:
                failure = DbgextError(f"cannot continue: {error}")
            if pid and self._is_unattended and self.pid and has_ended(pid):
                # GDB reads registers before it waits, so it never learns of a death that came during a stop.
                self._end(Ending.of(exit_status_of(pid)))
                with contextlib.suppress(DbgextError):
                    _execute("kill")
                return
            if not self.is_live:
                return
            if not (pid and self._is_unattended) or all(state_of(each) == "t" for each in threads_of(pid)):
                break
            time.sleep(0.01)  # some threads are on their way out
        raise failure

    def attach_unattended(self, pid: int, lazy_symbols: bool, is_held: bool) -> None:
        self._picks_libraries = lazy_symbols or gdb_cuda.is_cuda_gdb()
        for setting in (
            f"auto-solib-add {'off' if self._picks_libraries or is_held else 'on'}", "breakpoint pending on",
            "confirm off", "pagination off", "width unlimited",
            "print thread-events off", "print inferior-events off", "auto-load off",
            "breakpoint always-inserted on", "debuginfod enabled off",
        ):  # fmt: skip
            with contextlib.suppress(DbgextError):  # not every GDB has every setting
                _execute(f"set {setting}")
        if lazy_symbols or is_held:
            # GDB reads libc and the loader whatever it is told, and their separate debug info is large.
            self._debug_folders = str(gdb.parameter("debug-file-directory"))
            _execute("set debug-file-directory")
            _execute("set libthread-db-search-path /nonexistent")
        _execute("handle all nostop noprint pass")
        _execute("handle SIGINT nostop noprint pass")
        _execute("handle SIGSTOP stop nopass")
        with gdb_cuda.attaching():
            _execute(f"attach {pid}")
        _execute("sharedlibrary /ld-")
        if is_held and not lazy_symbols:
            _execute("set auto-solib-add on")
            _execute(f"set debug-file-directory {self._debug_folders}")
            _execute("set libthread-db-search-path")
        self._lazy_symbols, self._is_unattended = lazy_symbols, True
        self._pick_libraries()

    def _pick_libraries(self) -> None:
        if self._picks_libraries and gdb.parameter("auto-solib-add"):
            _execute("set auto-solib-add off")
        if self._picks_libraries and not self._lazy_symbols:
            gdb_cuda.read_all_but_the_driver()

    def load_symbols(self, path: str) -> None:
        if self._lazy_symbols:
            stem = re.split(r"\.so|[^\w.-]", path.rpartition("/")[2])[0]  # GDB may know it by a link's name
            _execute(f"set debug-file-directory {self._debug_folders}")
            _execute(f"sharedlibrary /{stem}")

    def run_script(self, path: str) -> None:
        try:
            gdb.execute(f"source {path}")
        except gdb.error as error:
            raise DbgextError(f"{path} failed: {error}") from None

    def detach(self) -> None:
        if self._signal is not None:  # another thread may have a trap of ours that is yet to be reported
            _execute(f"handle {self._signal[0]} nopass")
        _execute("detach")
