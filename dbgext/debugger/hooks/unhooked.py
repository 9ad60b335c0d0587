"""The operator at a breakpoint of the user's own, or in a core file, where no hook has seen it begin."""

from __future__ import annotations

import importlib
import re
from typing import cast

from dbgext.capture.calls import Call
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Breakpoint, OnHit, Thread
from dbgext.native.arguments import REGISTERS
from dbgext.native.elf import Symbol
from dbgext.native.runtimes import PLUG_INS, runtimes
from dbgext.native.stack import Frame, innermost_frame
from dbgext.native.threads import ThreadState
from dbgext.native.x86 import split_operands

_PROLOGUE = re.compile(r"endbr64|(push|sub|and|mov|lea|xor|test|cmp|nop)[lq]?")


class _StillFeed(OperatorFeed):
    """Lets a runtime's hooks describe the present stop. It sets no breakpoint."""

    def __init__(self, lifecycle: Lifecycle, process: Debuggee, runtime: str) -> None:
        super().__init__(lifecycle, OperatorSink(), runtime)
        self._process = process
        self.callbacks: dict[int, OnHit] = {}
        self.call: Call | None = None

    def break_at(self, address: int, on_hit: OnHit) -> Breakpoint:
        self.callbacks[address] = on_hit
        return cast(Breakpoint, None)  # the hooks only keep it

    def caller(self, thread: ThreadState) -> Frame | None:
        return innermost_frame(self._process, thread).caller()

    def enter(self, thread: ThreadState, call: Call, step: int | None = None) -> bool:
        self.call = call
        return False


def has_its_arguments(process: Debuggee, function: Symbol, pc: int, count: int) -> bool:
    """A debugger puts its breakpoint after the prologue, where the registers may or may not have changed."""
    address, wanted = function.address, [f"%{name}" for name in REGISTERS[:count]]
    while address < pc:
        text, length = process.host.instruction(address)
        mnemonic, operands = split_operands(text)
        target = operands[-1].replace("%e", "%r") if operands and not mnemonic.startswith("push") else ""
        if not _PROLOGUE.fullmatch(mnemonic) or target in wanted:
            return False
        address += length
    return True


def call_at(lifecycle: Lifecycle, process: Debuggee, thread: Thread) -> Call | None:
    """The call, if the thread is at the start of the function through which a runtime runs each one."""
    if process.architecture != "x86_64":
        return None
    pc = thread.register("pc")
    module = process.module_at(pc)
    for name, runtime in runtimes().items():
        if not (module and runtime.operator_entry and re.match(runtime.traced_in or "", module.name)):
            continue
        function, (entry, count) = module.symbol_at(pc), runtime.operator_entry
        if function and function.address == module.find(entry):
            if not has_its_arguments(process, function, pc, count):
                return None
            feed = _StillFeed(lifecycle, process, name)
            importlib.import_module(f"{PLUG_INS}.{name}.hooks").Hooks(feed, process).install(module)
            feed.callbacks[function.address](thread)
            return feed.call
    return None
