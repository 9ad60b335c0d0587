"""GDB's threads, breakpoints and signal catchpoints."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection
from typing import Any

import gdb

from dbgext.debugger.host.base import Host, OnHit, StopCommands, Thread
from dbgext.debugger.host.gdb_values import bytes_of, evaluate
from dbgext.debugger.host.ptrace import GENERAL_PLACES, PLACES, TracedThread, general_registers
from dbgext.debugger.host.values import Value
from dbgext.support.errors import DbgextError

_STEPPING = re.compile(r"^-?\d+\s+(step resume|finish|until|longjmp\s+keep)", re.MULTILINE)
_RELATIVE_VECTOR = re.compile(r"(\{\w+\} )?[vk].*\(%rip\)")
_IS_X86 = os.uname().machine == "x86_64"
quiet_actions: list[Callable[[], None]] = []
stop_actions: list[Callable[[], None]] = []
_RESUME = "if $_dbgext_resume\ncontinue\nend"


def _execute_aloud(command: str) -> None:
    try:
        gdb.execute(command)
    except gdb.error as error:
        raise DbgextError(str(error).rstrip(".")) from None


def quietly(action: Callable[[], None]) -> None:
    """Run an action with GDB's own output dropped, which only a command can do."""
    quiet_actions.append(action)
    gdb.execute(f"python __import__('sys').modules['{__name__}'].quiet_actions.pop()()", to_string=True)


def _unsigned(value: gdb.Value) -> int:
    number = int(value)
    return number if number >= 0 else number + (1 << 8 * value.type.sizeof)


class GdbThread:
    def __init__(self, thread: gdb.InferiorThread) -> None:
        self._thread = thread
        self._frame: gdb.Frame | None = None
        self.id: int = thread.ptid[1] or thread.ptid[2]
        # GDB builds a frame before it gives any register, which is slow.
        is_native = _IS_X86 and getattr(thread.inferior.connection, "type", "") == "native"
        self._general = general_registers(self.id) if is_native else None

    def _selected(self, action: Callable[[], Any]) -> Any:
        thread, frame = gdb.selected_thread(), gdb.selected_frame()
        try:
            self._thread.switch()
            gdb.newest_frame().select()
            return action()
        except gdb.error as error:
            raise DbgextError(f"cannot reach thread {self.id}: {error}") from None
        finally:
            thread.switch()
            if frame.is_valid():
                frame.select()

    def register(self, name: str) -> int:
        if self._general and name in GENERAL_PLACES:
            return int(self._general[GENERAL_PLACES[name]])
        if self._frame is not None:
            with contextlib.suppress(gdb.error):  # loading symbols invalidates frames
                return _unsigned(self._frame.read_register(name))
        if self._thread is not gdb.selected_thread():
            return int(self._selected(lambda: _unsigned(gdb.newest_frame().read_register(name))))
        self._frame = gdb.newest_frame()
        return _unsigned(self._frame.read_register(name))

    def set_register(self, name: str, value: int) -> None:
        self._frame = self._general = None
        # Not a command: during a stop event, gdb.execute would run the breakpoints' commands early.
        try:
            self._selected(lambda: gdb.parse_and_eval(f"${name} = {value:#x}"))
        except DbgextError as error:
            # Older GDBs cannot write the large XSAVE area of newer CPUs.
            if name not in PLACES or "extended state" not in error.cause:
                raise
            TracedThread(self.id).set_register(name, value)

    def wide_register(self, name: str) -> bytes:
        def read() -> bytes:
            return bytes_of(gdb.newest_frame().read_register(name))

        if re.fullmatch(r"k\d|zmm\d+|.mm(1[6-9]|[23]\d)", name):
            with contextlib.suppress(DbgextError):  # a remote thread
                return TracedThread(self.id).avx512_register(name)
        try:
            return bytes(self._selected(read))
        except ValueError:
            raise DbgextError(f"there is no register {name}") from None

    def evaluate(self, expression: str) -> Value:
        return evaluate(expression, may_call=True)


class _Hook(gdb.Breakpoint):
    hit: Callable[[], bool]

    def stop(self) -> bool:
        return self.hit()


class GdbBreakpoint:
    def __init__(self, owner: Breakpoints, where: int | str, on_hit: OnHit) -> None:
        self._owner = owner
        self.on_hit = on_hit
        self.is_deleted = False
        self.places: set[int] = set()  # where it has been hit
        self.is_address = isinstance(where, int)
        problems = []

        def create() -> None:
            try:
                self.hook = _Hook(f"*{where:#x}" if isinstance(where, int) else where, internal=True)
            except (gdb.error, RuntimeError) as error:
                problems.append(str(error).rstrip("."))

        create() if self.is_address else quietly(create)  # a pending location prints "not defined"
        if problems:
            raise DbgextError(f"cannot break at {where}: {problems[0]}", "check the location")
        self.hook.hit = lambda: owner.dispatch(self)

    @property
    def is_resolved(self) -> bool:
        return not self.hook.pending

    def _locations(self) -> list[Any]:
        return [] if self.is_deleted or self.hook.pending else list(self.hook.locations)

    @property
    def addresses(self) -> list[int]:
        return [location.address for location in self._locations()]

    def leave_out(self, addresses: Collection[int]) -> None:
        for location in self._locations():
            if location.enabled == (location.address in addresses):
                location.enabled = not location.enabled

    def enable(self, enabled: bool) -> None:
        if not self.is_deleted:
            self.hook.enabled = enabled

    def delete(self) -> None:
        if not self.is_deleted:
            self._owner.delete(self)


class GdbWatchpoint:
    def __init__(self, host: Host, address: int, length: int, on_hit: OnHit) -> None:
        def create() -> None:
            self._hook = _Hook(
                f"*(unsigned char (*)[{length}]) {address:#x}", gdb.BP_WATCHPOINT, gdb.WP_WRITE
            )

        def hit() -> bool:
            try:
                return on_hit(host.current_thread())
            except Exception as error:
                host.report_failure(error)
                return True

        quietly(create)
        self._hook.hit = hit
        if self._hook.type != gdb.BP_HARDWARE_WATCHPOINT:  # a software one single-steps the whole program
            self.delete()
            raise DbgextError("no hardware watchpoint is free", "delete one, or use `tensor-watch off`")

    def delete(self) -> None:
        if self._hook.is_valid():
            self._hook.delete()


class Breakpoints:
    """Runs callbacks, and keeps them from doing what GDB cannot bear inside `stop()`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._current: Thread | None = None
        self._doomed: list[tuple[int, GdbBreakpoint]] = []
        self._waiting: list[Callable[[list[Thread]], None]] = []
        self._pausing: GdbBreakpoint | None = None
        self.commands: StopCommands | None = None  # the callback that is running has asked for them
        self._wants_stop = False
        self._is_stepping = False
        self.defer_deletion = self.are_ignored = False

    def dispatch(self, breakpoint: GdbBreakpoint) -> bool:
        if breakpoint.is_deleted or self.are_ignored:
            return False
        self._current = thread = GdbThread(gdb.selected_thread())
        try:
            pc = thread.register("pc")
            if self._doomed:
                self.bury(pc)
            if pc not in breakpoint.places:
                breakpoint.places.add(pc)
                self._check_stepping(pc)
            stop = breakpoint.on_hit(thread)
        except (Exception, KeyboardInterrupt) as error:
            self._host.report_failure(error)
            stop = True
        finally:
            self._current = None
        if stop and (commands := self.commands):
            self.commands = None
            self._wants_stop |= not commands.goes_on
            stop_actions[:] = [lambda: self._run(commands)]
            run = f"python __import__('sys').modules['{__name__}'].stop_actions.pop()()\n"
            self._pause(breakpoint, "silent\n" * commands.goes_on + run)
            return True
        self._wants_stop |= stop
        if self._waiting and not stop and self._pausing is None:
            self._pause(breakpoint, "silent\n")
            return True
        return stop

    def _pause(self, breakpoint: GdbBreakpoint, commands: str) -> None:
        """Other threads run during stop(). A real stop holds them, and only commands can resume from it."""
        if self._pausing:
            self._pausing.hook.commands = "silent"
        self._pausing = breakpoint
        self._is_stepping = bool(_STEPPING.search(gdb.execute("maint info breakpoints", to_string=True)))
        breakpoint.hook.commands = commands + _RESUME

    def _run(self, commands: StopCommands) -> None:
        if not commands.run(_execute_aloud):
            gdb.set_convenience_variable("_dbgext_resume", 0)

    def _check_stepping(self, pc: int) -> None:
        """GDB steps over a breakpoint in a copy, where it gets such an instruction's operand wrong."""
        with contextlib.suppress(DbgextError):
            if not _RELATIVE_VECTOR.match(self._host.instruction(pc).text):
                return
        gdb.execute("set displaced-stepping off")

    def delete(self, breakpoint: GdbBreakpoint) -> None:
        breakpoint.is_deleted = True
        if self._current is None and not self.defer_deletion:
            breakpoint.hook.delete()
            return
        # GDB still holds the breakpoints of the address that it is deciding about.
        breakpoint.hook.enabled = False
        self._doomed.append((self._current.register("pc") if self._current else 0, breakpoint))

    def bury(self, pc: int | None = None) -> None:
        for doomed_at, breakpoint in self._doomed:
            if doomed_at != pc and breakpoint.hook.is_valid():
                breakpoint.hook.delete()
        self._doomed = [entry for entry in self._doomed if entry[0] == pc]

    def with_all_threads(self, action: Callable[[list[Thread]], None]) -> None:
        threads = gdb.selected_inferior().threads()
        if self._current is not None and len(threads) > 1:
            self._waiting.append(action)
        else:
            action([GdbThread(thread) for thread in threads if not thread.is_exited()])

    def program_stopped(self, event: gdb.StopEvent) -> None:
        waiting, self._waiting = self._waiting, []
        pausing, self._pausing = self._pausing, None
        wants_stop, self._wants_stop = self._wants_stop, False
        for action in waiting:
            self.with_all_threads(action)
        if pausing is None:
            return
        pausing.hook.commands = ""
        by_user = any(hit.visible for hit in getattr(event, "breakpoints", ()))
        gdb.set_convenience_variable("_dbgext_resume", int(not (wants_stop or by_user or self._is_stepping)))
        if self._is_stepping and not wants_stop:
            self._host.write("dbgext: the step ended early, since every thread had to be stopped here")
