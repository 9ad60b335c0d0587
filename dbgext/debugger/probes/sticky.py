"""Naming the code that raised an exception on Arm, where most cores cannot trap but all keep sticky flags."""

from __future__ import annotations

import functools
from collections.abc import Callable

from dbgext.debugger.host.base import Host, Thread
from dbgext.debugger.probes import fpu
from dbgext.support.errors import DbgextError

_FPSR_BITS = {"invalid": 1, "divzero": 2, "overflow": 4, "underflow": 8, "inexact": 16, "denormal": 128}
_ALL = sum(_FPSR_BITS.values())


class StickyFlags:
    def __init__(self, host: Host, say: Callable[[str], None]) -> None:
        if host.architecture != "aarch64":
            raise DbgextError(f"fpe-trap does not support {host.architecture}", "use x86-64 or aarch64")
        self._host = host
        self._say = say
        self._earlier: list[dict[int, int]] = []
        say("no traps on aarch64; its sticky flags name the --during function or the traced operator instead")

    def begin(self) -> None:
        def clear(threads: list[Thread]) -> None:
            self._earlier.append({thread.id: thread.register("fpsr") for thread in threads})
            for thread in threads:
                thread.set_register("fpsr", self._earlier[-1][thread.id] & ~_ALL)

        self._host.with_all_threads(clear)

    def end(self, kinds: int, what: str) -> None:
        self._host.with_all_threads(functools.partial(self._read, kinds, what))

    def _read(self, kinds: int, what: str, threads: list[Thread]) -> None:
        earlier, raised = self._earlier.pop() if self._earlier else {}, 0
        for thread in threads:
            flags = thread.register("fpsr")
            raised |= flags
            thread.set_register("fpsr", flags | earlier.get(thread.id, 0) & _ALL)  # the program may read them
        if names := [name for name in fpu.kind_names(kinds) if raised & _FPSR_BITS[name]]:
            self._say(f"{' and '.join(names)} was raised in {what}")
