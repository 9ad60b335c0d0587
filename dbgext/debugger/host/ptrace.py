"""ptrace itself: for x86 registers that the debugger is slow at or gets wrong, and for following an exec."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator

from dbgext.support.errors import DbgextError

_GETFPREGS, _SETFPREGS, _DETACH, _SEIZE, _INTERRUPT = 14, 15, 17, 0x4206, 0x4207
_GETREGSET, _GENERAL, _XSTATE = 0x4204, 1, 0x202
_CONT, _GETEVENTMSG, _LISTEN, _EVENT_EXEC, _EVENT_STOP = 7, 0x4201, 0x4208, 4, 128
_ALL_THREADS = 0x40000000  # __WALL
PLACES = {"fctrl": slice(0, 2), "fstat": slice(2, 4), "mxcsr": slice(24, 28)}  # in the FXSAVE area
_GENERAL_NAMES = (
    "r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi",
    "orig_rax", "pc", "cs", "eflags", "sp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs",
)  # fmt: skip
GENERAL_PLACES = {name: place for place, name in enumerate(_GENERAL_NAMES)}
_GeneralRegisters, _Iovec = ctypes.c_uint64 * len(_GENERAL_NAMES), ctypes.c_size_t * 2
_system_call = ctypes.CDLL(None, use_errno=True).ptrace


def _ptrace(request: int, thread_id: int, data: object = None, address: int = 0) -> None:
    if _system_call(request, thread_id, ctypes.c_void_p(address), data) == -1:
        raise DbgextError(
            f"cannot reach the registers of thread {thread_id}: {os.strerror(ctypes.get_errno())}"
        )


def general_registers(thread_id: int) -> ctypes.Array[ctypes.c_uint64] | None:
    """None unless this very process traces the thread and it is 64-bit."""
    registers = _GeneralRegisters()
    vector = _Iovec(ctypes.addressof(registers), ctypes.sizeof(registers))
    is_read = _system_call(_GETREGSET, thread_id, ctypes.c_void_p(_GENERAL), vector) == 0
    return registers if is_read and vector[1] == ctypes.sizeof(registers) else None


def signal_thread(pid: int, thread_id: int, number: int) -> None:
    ctypes.CDLL(None).syscall(
        234 if os.uname().machine == "x86_64" else 131, pid, thread_id, number
    )  # tgkill


class TracedThread:
    """A stopped thread that this very process traces."""

    def __init__(self, thread_id: int) -> None:
        self.id = thread_id

    def _area(self) -> ctypes.Array[ctypes.c_char]:
        area = ctypes.create_string_buffer(512)
        _ptrace(_GETFPREGS, self.id, area)
        return area

    def register(self, name: str) -> int:
        return int.from_bytes(self._area().raw[PLACES[name]], "little")

    def avx512_register(self, name: str) -> bytes:
        """GDB before 14 looks for these at Intel's offsets, and on AMD's CPUs finds other bytes there."""
        area = ctypes.create_string_buffer(1 << 14)
        vector = _Iovec(ctypes.addressof(area), len(area))
        _ptrace(_GETREGSET, self.id, vector, _XSTATE)
        masks = 1088 if vector[1] >= 2688 else 832  # AMD leaves out the room for MPX
        number, raw = int(name.lstrip("kxyzm")), area.raw

        def part(start: int, size: int, index: int) -> bytes:
            return raw[start + size * index : start + size * (index + 1)]

        if name.startswith("k"):
            return part(masks, 8, number)
        if number >= 16:
            return part(masks + 576, 64, number - 16)
        return part(160, 16, number) + part(576, 16, number) + part(masks + 64, 32, number)

    def set_register(self, name: str, value: int) -> None:
        area, place = self._area(), PLACES[name]
        memoryview(area).cast("B")[place] = value.to_bytes(place.stop - place.start, "little")
        _ptrace(_SETFPREGS, self.id, area)


@contextlib.contextmanager
def seized(thread_id: int) -> Iterator[TracedThread]:
    """Hold, for a moment, a thread that no debugger traces."""
    _ptrace(_SEIZE, thread_id)
    pending = 0
    try:
        _ptrace(_INTERRUPT, thread_id)
        status = os.waitpid(thread_id, _ALL_THREADS)[1]
        pending = 0 if status >> 16 else os.WSTOPSIG(status)  # a signal may have come first
        yield TracedThread(thread_id)
    finally:
        _ptrace(_DETACH, thread_id, ctypes.c_void_p(pending))


def trace_until_exec(thread_id: int) -> None:
    """The thread runs on. Give what `next_event` says of it to `executed`, or else to `pass_on`."""
    if _system_call(_SEIZE, thread_id, None, ctypes.c_void_p(1 << _EVENT_EXEC)) == -1:
        raise DbgextError(f"it cannot be traced ({os.strerror(ctypes.get_errno())})")


def next_event() -> tuple[int, int] | None:
    """The id and wait status of any child or traced thread that has news."""
    with contextlib.suppress(ChildProcessError):
        pid, status = os.waitpid(-1, os.WNOHANG | _ALL_THREADS)
        return (pid, status) if pid else None
    return None


def executed(pid: int, status: int) -> int | None:
    """If the process has stopped just after an exec, the id that the calling thread had before."""
    if status >> 16 != _EVENT_EXEC:
        return None
    former = ctypes.c_ulong(pid)
    _system_call(_GETEVENTMSG, pid, None, ctypes.byref(former))
    return former.value


def _signal_in(status: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(0 if status >> 16 else os.WSTOPSIG(status))


def pass_on(thread_id: int, status: int) -> bool:
    """Do with a signal what would have happened untraced. Returns False if the thread has ended instead."""
    if os.WIFSTOPPED(status):
        is_job_stop = status >> 16 == _EVENT_STOP and os.WSTOPSIG(status) != signal.SIGTRAP
        _system_call(_LISTEN if is_job_stop else _CONT, thread_id, None, _signal_in(status))
    return os.WIFSTOPPED(status)


def let_go(thread_id: int, is_stopped: bool = True) -> None:
    status = 0
    if not is_stopped and _system_call(_INTERRUPT, thread_id, None, None) == 0:
        status = os.waitpid(thread_id, _ALL_THREADS)[1]
    _system_call(_DETACH, thread_id, None, _signal_in(status))
