"""Choosing the Host for the debugger that is running."""

from __future__ import annotations

import sys

from dbgext.debugger.host.base import Host
from dbgext.support.errors import DbgextError


def make_host(lldb_debugger: object | None) -> Host:
    if lldb_debugger is not None:
        from dbgext.debugger.host.lldb import LldbHost

        return LldbHost(lldb_debugger)
    if "_gdb" not in sys.modules:
        raise DbgextError("this only works inside a debugger", "start one with `dbgext gdb` or `dbgext lldb`")
    from dbgext.debugger.host.gdb import GdbHost

    return GdbHost()
