"""Debuggee: a process as a debugger shows it."""

from __future__ import annotations

import contextlib

from dbgext.debugger.control.memory import (
    DebuggerMemory,
    DirectMemory,
    KernelMemory,
    is_our_tracee,
    write_directly,
)
from dbgext.debugger.host.base import NO_PROCESS, Host
from dbgext.native.process import Process
from dbgext.support.debug_types import Type
from dbgext.support.errors import DbgextError
from dbgext.support.places import Place


class Debuggee(Process):
    def __init__(self, host: Host) -> None:
        pid = host.pid
        if pid is None:
            raise DbgextError(*NO_PROCESS)
        is_local = host.is_live and is_our_tracee(pid)
        memory = DirectMemory(host, pid) if is_local else DebuggerMemory(host)
        super().__init__(pid, KernelMemory(host, memory) if host.is_in_kernel else memory, is_local)
        self.host = host
        self.debugger = host.name

    @property
    def architecture(self) -> str:
        return self.host.architecture

    def write(self, address: int, data: bytes) -> None:
        """A direct write goes past the debugger's cache."""
        if not (self.is_local and write_directly(self.pid, address, data)):
            self.host.write_memory(address, data)

    def places(self, pc: int) -> list[Place]:
        module = self.module_at(pc)
        if module and ("symbols", module) not in self.cache:
            self.cache["symbols", module] = True
            with contextlib.suppress(DbgextError):
                if module.file.has_debug_info:
                    self.host.load_symbols(module.path)
        return self.host.places(pc) or [Place(self.function_at(pc), None)]

    def find_type(self, name: str) -> Type | None:
        return self.host.find_type(name)

    def _loaded_files(self) -> list[tuple[int, str]]:
        return super()._loaded_files() if self.is_local else list(self.host.loaded_files().items())
