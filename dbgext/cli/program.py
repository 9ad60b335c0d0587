"""The program of `dbgext run`: our own child, whose streams, environment and status need no relay."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import struct
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping

from dbgext.cli.debuggers import become
from dbgext.cli.events import say
from dbgext.support.procfs import descendants_of, send_signal, signals_of

FAILED = 125
_PR_SET_PTRACER, _ANY_PROCESS = 0x59616D61, -1
_SWEEP_SECONDS = 0.05  # a batch system signals the processes of a job one after another


class _Witness:
    """An idle member of our process group that nobody knows by id, so what it gets was sent to all."""

    def __init__(self) -> None:
        self._idler = self._start()
        self._seen: set[int] = set()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        """It inherits our blocked signals, so they stay pending in it, and it ends when we do."""
        quiet = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            return subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        return None

    def _pending(self) -> set[int]:
        return signals_of(self._idler.pid, "ShdPnd") if self._idler else set()

    def also_got(self, number: int) -> bool:
        if number not in self._seen | self._pending():
            time.sleep(_SWEEP_SECONDS)
        if self._pending():
            fresh = self._start()  # a pending signal can only be cleared from inside
            self._seen |= self._pending()
            self.close()
            self._idler = fresh
        if number not in self._seen:
            return False
        self._seen.remove(number)
        while number not in self._pending() and signal.sigtimedwait({number}, 0):
            pass  # repeats that the old idler took as one
        return True

    def close(self) -> None:
        if self._idler:
            self._idler.kill()
            self._idler.communicate()


class HeldProgram:
    """It is forked at once, and runs on `release`, by when its recorder is ready."""

    def __init__(self, command: list[str], signal_mask: set[int], variables: Mapping[str, str] = {}) -> None:
        wait, release = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(release)
            os.environ.update(variables)
            _run_when_released(wait, command, signal_mask)
        os.close(wait)
        self._release: int | None = release
        self._lock = threading.Lock()
        self._witness: _Witness | None = None
        self._status: int | None = None

    def release(self, should_run: bool) -> None:
        with self._lock:
            release, self._release = self._release, None
        if release is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(release, b"!" if should_run else b"")
            os.close(release)

    def watch_group(self) -> None:
        self._witness = _Witness()

    def pass_on(self, number: int) -> None:
        """Give it a signal that dbgext got, unless that went to the whole group and so to it too."""
        is_shared = self._witness is not None and self._witness.also_got(number)
        if self._status is None and not (is_shared and os.getpgid(self.pid) == os.getpgrp()):
            send_signal(self.pid, number)

    def kill_with_children(self) -> None:
        for pid in [self.pid, *descendants_of(self.pid)] if self._status is None else []:
            send_signal(pid, signal.SIGKILL)

    def poll(self) -> int | None:
        if self._status is None:
            finished, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if finished else None
        return self._status

    def close(self) -> None:
        if self._witness:
            self._witness.close()


def _run_when_released(wait: int, command: list[str], signal_mask: set[int]) -> None:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_ANY_PROCESS), 0, 0, 0)
        if os.read(wait, 1):
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(0), 0, 0, 0)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
            become(command)
    except OSError as error:
        say(f"cannot run {command[0]}: {error.strerror}")
    finally:
        os._exit(FAILED)


def next_signal(blocked: Iterable[int]) -> int | None:
    """Take one of these signals, or return None after half a second."""
    # Python's sigtimedwait returns an unset struct if the process is stopped until its time is up.
    wanted = struct.pack("Q120x", sum(1 << number - 1 for number in blocked))
    number: int = ctypes.CDLL(None).sigtimedwait(wanted, None, struct.pack("ll", 0, 500_000_000))
    return number if number > 0 else None


def end_like(status: int) -> int:
    """Die of the signal that killed the program, so that a launcher sees the same."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    return status
