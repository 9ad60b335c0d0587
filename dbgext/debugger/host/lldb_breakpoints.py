"""LLDB's threads and breakpoints."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import lldb

from dbgext.debugger.host.base import OnHit, is_source_line
from dbgext.debugger.host.lldb_values import evaluate, has_only_registers, is_cold
from dbgext.debugger.host.values import Value
from dbgext.support.errors import DbgextError

_LONGEST_PROLOGUE = 40  # instructions
_SPILLS = re.compile(
    r"(endbr64 ;)?pushq %rbp;movq %rsp, %rbp;((push|sub|and|v?mov)[^;]*;)*v?mov[^;]*\(%rbp\);"
)


class LldbThread:
    def __init__(self, thread: Any) -> None:
        self._thread = thread
        self.id: int = thread.GetThreadID()

    def _find(self, name: str) -> Any:
        register = self._thread.GetFrameAtIndex(0).FindRegister("rflags" if name == "eflags" else name)
        if not register.IsValid():
            raise DbgextError(f"cannot read register {name} of thread {self.id}")
        return register

    def register(self, name: str) -> int:
        if name in ("pc", "sp"):
            frame = self._thread.GetFrameAtIndex(0)
            return int(frame.GetPC() if name == "pc" else frame.GetSP())
        return int(self._find(name).GetValueAsUnsigned())

    def set_register(self, name: str, value: int) -> None:
        error = lldb.SBError()
        if name == "pc":
            done = self._thread.GetFrameAtIndex(0).SetPC(value)
        else:
            done = self._find(name).SetValueFromCString(hex(value), error)
        if not done:
            raise DbgextError(f"cannot write register {name} of thread {self.id}: {error.GetCString()}")

    def wide_register(self, name: str) -> bytes:
        return bytes(self._find(name).GetData().uint8s)

    def evaluate(self, expression: str) -> Value:
        frame, target = self._thread.GetFrameAtIndex(0), self._thread.GetProcess().GetTarget()
        symbol = frame.GetSymbol()
        entry = (symbol if symbol.IsValid() else frame.GetFunction()).GetStartAddress()
        # At a function's entry, LLDB may already be inside the first call that was inlined into it.
        while frame.IsInlined() and frame.GetPC() <= entry.GetLoadAddress(target) + prologue_bytes(
            target, entry
        ):
            frame = self._thread.GetFrameAtIndex(frame.GetFrameID() + 1)
        return evaluate(frame, target, expression, may_call=True)


def _spilling_bytes(target: Any, entry: Any) -> int:
    """The length of a function's first row in the line table, if that ends by storing a parameter.

    LLDB finds no prologue in a function that GCC compiled from one line, and reads its parameters too early.
    """
    if not (target.GetTriple() or "").startswith("x86_64"):
        return 0
    line, texts = entry.GetLineEntry(), list[str]()
    length = int(line.GetEndAddress().GetFileAddress() - entry.GetFileAddress()) if line.IsValid() else 0
    for each in target.ReadInstructions(entry, min(length, _LONGEST_PROLOGUE), "att") if length > 0 else ():
        if each.GetAddress().GetFileAddress() - entry.GetFileAddress() == length:
            return length if _SPILLS.fullmatch("".join(texts)) else 0
        texts.append(f"{each.GetMnemonic(target)} {each.GetOperands(target)};")
    return 0


def refuse_unstored(frame: Any, names: Collection[str] | None = None) -> None:
    """Raise if a frame is yet to store its parameters: any of them, or one that has one of the names."""
    entry, target = frame.GetFunction().GetStartAddress(), frame.GetThread().GetProcess().GetTarget()
    if not entry.IsValid() or frame.GetLineEntry().GetStartAddress() != entry or has_only_registers(frame):
        return
    end = entry.GetLoadAddress(target) + _spilling_bytes(target, entry)
    for parameter in frame.GetVariables(True, False, False, True) if frame.GetPC() < end else ():
        name = parameter.GetName()
        if names is None or name in names or (name == "this" and names):
            raise DbgextError(
                f"LLDB has stopped before the function stores its parameter {name}",
                f"go on to there with `thread until -a {end:#x}`, or stop with break-seq",
            )


def prologue_bytes(target: Any, entry: Any) -> int:
    """The length of the prologue at an entry, or 0 if that is not known.

    LLDB measures it at what it takes for the function's start, which in LLDB 19 is a cold part.
    """
    function, symbol = entry.GetFunction(), entry.GetSymbol()
    if not function.IsValid() or function.GetStartAddress() != entry or is_cold(entry):
        return 0
    length = int(function.GetPrologueByteSize()) or _spilling_bytes(target, entry)
    return length if not symbol.IsValid() or length < symbol.GetSize() else 0


def create_at_place(target: Any, where: int | str) -> Any:
    """A breakpoint at an address or a line, in GDB's spellings. Returns None for a function's name."""
    if isinstance(where, int):
        return target.BreakpointCreateByAddress(where)
    if re.fullmatch(r"\*\s*(0x[0-9a-fA-F]+|\d+)", where):
        return target.BreakpointCreateByAddress(int(where[1:], 0))
    if is_source_line(where):
        file, _, line = where.rpartition(":")
        if not file:
            raise DbgextError(f"line {line} of which file?", "write FILE:LINE")
        return target.BreakpointCreateByLocation(file, int(line))
    return None


class LldbWatchpoint:
    def __init__(self, target: Any, address: int, length: int, on_hit: OnHit) -> None:
        error = lldb.SBError()
        self._target = target
        self._handle = target.WatchAddress(address, length, False, True, error)
        if error.Fail():
            raise DbgextError(
                f"no hardware watchpoint is free ({error.GetCString()})", "use `tensor-watch off`"
            )
        self.id: int = self._handle.GetID()
        self.on_hit = on_hit

    def delete(self) -> None:
        self._target.DeleteWatchpoint(self.id)


class LldbBreakpoint:
    def __init__(self, handle: Any, on_hit: OnHit, registry: dict[int, LldbBreakpoint]) -> None:
        self.on_hit = on_hit
        self.handle = handle
        self.id: int = handle.GetID()
        self._registry = registry
        registry[self.id] = self

    @property
    def is_resolved(self) -> bool:
        return bool(self.handle.GetNumLocations())

    @property
    def addresses(self) -> list[int]:
        found = (location.GetLoadAddress() for location in self.handle)
        return [address for address in found if address != lldb.LLDB_INVALID_ADDRESS]

    def leave_out(self, addresses: Collection[int]) -> None:
        for location in self.handle:
            location.SetEnabled(location.GetLoadAddress() not in addresses)

    def enable(self, enabled: bool) -> None:
        self.handle.SetEnabled(enabled)

    def delete(self) -> None:
        if self._registry.get(self.id) is self:
            del self._registry[self.id]
            self.handle.GetTarget().BreakpointDelete(self.id)
