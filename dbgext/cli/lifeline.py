"""Lifeline: gets an unattended debugger out of its process when it should leave, and out of a hang."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator

from dbgext.native.rescue import remove_breakpoints, undo_stop
from dbgext.support.background import signals_blocked
from dbgext.support.procfs import has_ended, send_signal

_LEFT_ALONE = ("KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT", "CHLD", "URG", "WINCH", "PIPE", "XFSZ")
# Those that would end a process. dbgext and its debuggers keep them blocked, and take them when they can.
ENDING_SIGNALS = set(map(int, signal.valid_signals())) - {signal.Signals[f"SIG{n}"] for n in _LEFT_ALONE}
_TICK_SECONDS = 0.2
_EXIT_SECONDS = 5
HUNG = 124  # the debugger's exit status


def patience() -> float:
    """Seconds that a debugger may take to finish, once it has been told to leave."""
    text = os.environ.get("DBGEXT_WATCHDOG", "")
    return int(text) if text.isdecimal() and int(text) else 60


class Lifeline(threading.Thread):
    def __init__(self, pid: int, control: int, say: Callable[[str], None]) -> None:
        """dbgext closes `control` to have the debugger leave, and so does its death."""
        super().__init__(daemon=True)
        self._pid = pid
        self._control = control
        self._say = say
        self._is_running = False
        self._lock = threading.Lock()
        self._is_over = False
        self.reason: str | None = None  # why the recording must end now
        self.is_overdue: Callable[[], str | None] = lambda: None  # asked often, and may give such a reason
        # LLDB's server inherits this, though not the mask. A blocked signal still arrives when it is
        # ignored, but one that came while the debugger was starting would be dropped.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            if number in signal.sigpending():
                self.reason = f"the debugger got signal {number}"
            with contextlib.suppress(ValueError):  # only the main thread may
                signal.signal(number, signal.SIG_IGN)
        with signals_blocked():
            self.start()

    @contextlib.contextmanager
    def program_running(self) -> Iterator[None]:
        self._is_running = True
        try:
            yield
        finally:
            with self._lock:
                self._is_running = False

    def _look_for_a_reason(self) -> None:
        if select.select([self._control], [], [], _TICK_SECONDS)[0]:
            self.reason = "dbgext was interrupted or killed"
        elif received := signal.sigtimedwait(ENDING_SIGNALS, 0):
            self.reason = f"the debugger got signal {received.si_signo}"
        else:
            self.reason = self.is_overdue()

    def run(self) -> None:
        while not (self.reason or self._is_over or has_ended(self._pid)):
            self._look_for_a_reason()
        deadline = time.monotonic() + patience() / (1 if self.reason else 4)  # little is left after a death
        while not self._is_over:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if self._is_running and self.reason:  # an idle process gives the debugger no turn
                    send_signal(self._pid, signal.SIGSTOP)  # it cannot be blocked, and is never delivered
            if time.monotonic() > deadline and not self._is_over:
                self._give_up()

    def _give_up(self) -> None:
        remove_breakpoints(self._pid)
        undo_stop(self._pid)
        self._say("the debugger hung, so it was ended")
        os._exit(HUNG)

    def close(self) -> None:
        """From here only the debugger's own exit is left, which the kernel's timer bounds."""
        self._is_over = True
        signal.sigtimedwait({signal.SIGALRM}, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
        signal.alarm(_EXIT_SECONDS)
