"""Has the children of a process that is under a debugger report to dbgext's follower."""

from __future__ import annotations

from collections.abc import Callable

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import LifecycleSubscriber
from dbgext.native.callin import Answerer, Planter, is_c_library
from dbgext.native.process import Module
from dbgext.support.errors import DbgextError


class ChildWatch(LifecycleSubscriber):
    def __init__(self, follower: Answerer, say: Callable[[str], None]) -> None:
        self._follower = follower
        self._say = say

    def module_loaded(self, process: Debuggee, module: Module) -> None:
        host = process.host
        if is_c_library(module) and host.architecture == "x86_64":
            try:  # through the debugger, which knows what lies under its breakpoints
                Planter(self._follower, host.read_memory, host.write_memory, process.modules).at_births(
                    module
                )
            except DbgextError as error:
                self._say(f"note: child processes cannot be followed: {error.cause}")
