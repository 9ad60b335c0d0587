"""The debugged program's memory: read directly where that is safe, else through the debugger."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from typing import TYPE_CHECKING

from dbgext.debugger.host.base import Host
from dbgext.debugger.host.spaces import GENERIC, LARGEST_OFFSET, place_text, space_and_offset
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.procfs import status_field
from dbgext.tensor.memory import Memory

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_IOV_MAX = 1024
_PAGE = os.sysconf("SC_PAGE_SIZE")
_MAPPABLE = range(1 << 16, 1 << 56)
_DEBUGGER_CHUNK = 256 << 10
_Iovec = ctypes.c_size_t * 2

_Transfer = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong
)
_read_process = _Transfer(("process_vm_readv", ctypes.CDLL(None)))
_write_process = _Transfer(("process_vm_writev", ctypes.CDLL(None)))


def write_directly(pid: int, address: int, data: bytes) -> bool:
    local = _Iovec(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0, len(data))
    return bool(_write_process(pid, local, 1, _Iovec(address, len(data)), 1, 0) == len(data))


def is_our_tracee(pid: int) -> bool:
    """Under gdbserver or qemu the reported id may belong to some unrelated local process."""
    tracer = status_field(pid, "TracerPid")
    return tracer != 0 and os.getpid() in (status_field(tracer, "Tgid"), status_field(tracer, "PPid"))


class DebuggerMemory(Memory):
    def __init__(self, host: Host) -> None:
        self._host = host

    def read_into(self, address: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), _DEBUGGER_CHUNK):
            self._host.check_interrupt()
            chunk = buffer[start : start + _DEBUGGER_CHUNK]
            chunk[:] = self._host.read_memory(address + start, len(chunk))


class DirectMemory(DebuggerMemory):
    cheap_gap = 512

    def __init__(self, host: Host, pid: int) -> None:
        super().__init__(host)
        self._pid = pid
        self._word = ctypes.c_uint64()
        self._word_vector = _Iovec(ctypes.addressof(self._word), 8)
        self._page = (ctypes.c_char * _PAGE)()
        self._page_vector = _Iovec(ctypes.addressof(self._page), _PAGE)
        self._page_view = memoryview(self._page)

    def _request(self, buffer: memoryview, remote: object, count: int) -> bool:
        local = _Iovec(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer))
        return bool(_read_process(self._pid, local, 1, remote, count, 0) == len(buffer))

    def read_into(self, address: int, buffer: memoryview) -> None:
        length = len(buffer)
        if length > _PAGE:
            self._host.check_interrupt()
        if length and not (0 <= address < 1 << 64 and self._request(buffer, _Iovec(address, length), 1)):
            self._refuse_reserved(address, length)
            super().read_into(address, buffer)

    def read(self, address: int, length: int) -> bytes:
        is_small = 0 < length <= _PAGE and 0 <= address < 1 << 64
        if (
            is_small
            and _read_process(self._pid, self._page_vector, 1, _Iovec(address, length), 1, 0) == length
        ):
            return self._page_view[:length].tobytes()
        return super().read(address, length)

    def pointer(self, address: int) -> int:
        if _read_process(self._pid, self._word_vector, 1, _Iovec(address, 8), 1, 0) == 8:
            return self._word.value
        return super().pointer(address)

    def gather(self, addresses: NDArray[np.uint64], length: int, buffer: memoryview) -> None:
        self._host.check_interrupt()
        vectors = addresses.repeat(2)
        vectors[1::2] = length
        first = vectors.ctypes.data
        for start in range(0, len(addresses), _IOV_MAX):
            part = buffer[start * length : (start + _IOV_MAX) * length]
            if not self._request(part, first + 16 * start, len(part) // length):
                super().gather(addresses[start : start + _IOV_MAX], length, part)

    def _refuse_reserved(self, address: int, length: int) -> None:
        """A debugger reads zeros from address space that is only reserved, as GPU drivers leave theirs."""
        if address not in _MAPPABLE:
            return  # a search for pointers tries many such words, and a framework's maps are long
        try:
            with open(f"/proc/{self._pid}/maps", "rb") as maps:
                sealed = re.findall(rb"^(\w+)-(\w+) ---", maps.read(), re.MULTILINE)
            with open(f"/proc/{self._pid}/pagemap", "rb") as pagemap:
                for start, end in sealed:
                    low, high = max(int(start, 16), address), min(int(end, 16), address + length)
                    if low < high:
                        pages = (high - 1) // _PAGE - low // _PAGE + 1
                        entries = os.pread(pagemap.fileno(), 8 * pages, low // _PAGE * 8)
                        if not any(flags & 0xC0 for flags in entries[7::8]):  # present or swapped
                            raise ReservedMemory(low)
        except OSError:
            pass


class KernelMemory(Memory):
    """What the thread in focus sees at a stop inside a kernel. That includes the host's pinned memory."""

    def __init__(self, host: Host, hosts_own: Memory) -> None:
        self._host, self._hosts_own = host, hosts_own

    def read_into(self, address: int, buffer: memoryview) -> None:
        space, offset = space_and_offset(address)
        if space == GENERIC and offset <= LARGEST_OFFSET:
            raise UnreadableInKernel(address)  # a file's first bytes may lie there on the host
        try:
            for start in range(0, len(buffer), _DEBUGGER_CHUNK):
                self._host.check_interrupt()
                chunk = buffer[start : start + _DEBUGGER_CHUNK]
                chunk[:] = self._host.read_in_kernel(space, offset + start, len(chunk))
            return
        except UnreadableMemory:
            if space == GENERIC:
                with contextlib.suppress(UnreadableMemory):
                    self._hosts_own.read_into(address, buffer)
                    return
        raise UnreadableInKernel(address)


class UnreadableInKernel(UnreadableMemory):
    def __init__(self, address: int) -> None:
        DbgextError.__init__(
            self,
            f"the kernel has nothing to read {place_text(address)}",
            "check the pointer and the shape; a cast must keep the kind of memory, as (@shared float*) does",
        )
        self.address = address


class ReservedMemory(UnreadableMemory):
    def __init__(self, address: int) -> None:
        DbgextError.__init__(
            self,
            f"{address:#x} is reserved address space that holds no data, as GPU memory does",
            "copy the tensor to the CPU first, or check the pointer and the shape",
        )
        self.address = address


def ptrace_advice() -> str:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as setting:
            if int(setting.read()):
                return "allow it with `sudo sysctl kernel.yama.ptrace_scope=0`"
    except (OSError, ValueError):
        pass
    return (
        "the process must be your own and have no other debugger, and a container needs --cap-add SYS_PTRACE"
    )
