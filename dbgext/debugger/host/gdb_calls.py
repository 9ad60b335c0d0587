"""Calling a function of the program from GDB, which before 15 has no time limit for that."""

from __future__ import annotations

import signal
import threading

import gdb

from dbgext.debugger.host.base import call_failed
from dbgext.debugger.host.gdb_breakpoints import Breakpoints
from dbgext.debugger.host.ptrace import signal_thread
from dbgext.support.background import signals_blocked

_SETTINGS = ("language c", "unwindonsignal on", "print thread-events off")


def call_function(hooks: Breakpoints, expression: str, seconds: float) -> int:
    pid, thread, _ = gdb.selected_thread().ptid
    alarm = threading.Timer(seconds, signal_thread, (pid, thread, signal.SIGINT))  # GDB keeps this signal
    enabled = [each for each in gdb.breakpoints() if each.enabled]
    try:
        for each in enabled:
            each.enabled = False
        hooks.are_ignored = True
        with signals_blocked():
            alarm.start()
        is_locked = gdb.parameter("scheduler-locking") in ("on", "step")  # cuda-gdb refuses to set it at all
        settings = "".join(
            f"with {each} -- " for each in (*_SETTINGS, *["scheduler-locking off"] * is_locked)
        )
        gdb.execute(f"{settings}set var $_dbgext_result = {expression}", to_string=True)
        return int(gdb.parse_and_eval("$_dbgext_result"))
    except gdb.error as error:
        raise call_failed(str(error).partition("\n")[0].rstrip(".")) from None
    finally:
        alarm.cancel()
        hooks.are_ignored = False
        for each in enabled:
            each.enabled = True
