"""A few x86-64 instructions, planted in a process, that make it call a socket and wait until that hangs up.

They catch what no breakpoint can: a child at its birth, when its parent's debugger has already let it go.
They need no tracer and raise no signal. If nobody answers, the process goes straight on.
"""

from __future__ import annotations

import enum
import os
import re
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from dbgext.native.process import Module
from dbgext.native.room import HEADER_BYTES, spare_room, with_header

Read = Callable[[int, int], bytes]
Write = Callable[[int, bytes], None]


class Occasion(enum.IntEnum):
    LOADED = 0  # the loader's list of libraries has changed, or a static program is at its start
    FORKED = 1
    EXECUTING = 2


class Answerer(NamedTuple):
    pid: int
    path: str  # of its socket


class Caller(NamedTuple):
    thread: int
    occasion: Occasion
    first_argument: int


_MESSAGE = struct.Struct("<q40xQ40xq")
MESSAGE_BYTES = _MESSAGE.size
_CALL = """
    9c 50 51 4153 57 56 52 4152 4150 4151           # push flags, rax, rcx, r11, rdi, rsi, rdx, r10, r8, r9
    807c245800 7411                                 # unless the occasion is LOADED:
    b89d000000 bf616d6159 be{pid} 0f05              #   prctl(PR_SET_PTRACER, pid)
    b829000000 bf01000000 be05000800 31d2 0f05      # socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)
    85c0 7857 89c7                                  # on failure, go to the pops
    b82a000000 488d3558000000 ba{length} 0f05       # connect to the address that follows this code
    83f8fc 74e8 85c0 7832                           # again on EINTR; on failure, go to close
    b8ba000000 0f05 50                              # push gettid()
    b82c000000 4889e6 ba68000000 41ba00400000       # send all that was pushed, with MSG_NOSIGNAL
    4531c0 4531c9 0f05
    31c0 ba01000000 0f05 83f8fc 74f2 58             # read, again on EINTR
    b803000000 0f05                                 # close
    4159 4158 415a 5a 5e 5f 415b 59 58 9d c3        # the pops, and return
"""
_SKIP_RED_ZONE, _UNSKIP = bytes.fromhex("488d642480"), bytes.fromhex("488da42488000000")
_JUMP, _CALL_NEAR, _PUSH = b"\xe9", b"\xe8", b"\x6a"
_SITE_BYTES = 5  # each site is instructions of just this length, which run as well anywhere else

_C_LIBRARY = re.compile(r"libc[.-]")
_LOADER = re.compile(r"ld-(linux|[0-9])")
# `mov $NUMBER, %eax` before a system call. In fork, only the child calls set_robust_list.
_IN_THE_C_LIBRARY = (
    (("_Fork", "fork"), rb"\xb8\x11\x01\0\0", Occasion.FORKED),
    (("execve",), rb"\xb8\x3b\0\0\0", Occasion.EXECUTING),
)
_EMPTY_FUNCTION = rb"(?:\xf3\x0f\x1e\xfa)?(?=\xf3?\xc3(?:\x66|\x0f\x1f|\x90|\xcc))"  # `ret`, and padding
_PROGRAM_ENTRY = rb"(?:\xf3\x0f\x1e\xfa)?(?=\x31\xed\x49\x89\xd1)"  # xor %ebp, %ebp; mov %rdx, %r9


def caller_of(message: bytes) -> Caller:
    thread, first_argument, occasion = _MESSAGE.unpack(message)
    return Caller(thread, Occasion(occasion), first_argument)


def is_c_library(module: Module) -> bool:
    return bool(_C_LIBRARY.match(module.name))


def _branch(opcode: bytes, at: int, target: int) -> bytes:
    return opcode + struct.pack("<i", target - at - 5)


class Planter:
    """Plant only while no thread can be at a site: as a library loads, or in a process with one thread."""

    def __init__(self, answerer: Answerer, read: Read, write: Write, modules: list[Module]) -> None:
        self._answerer = answerer
        self._read = read
        self._write = write
        self._modules = modules

    def at_births(self, c_library: Module) -> None:
        """In each forked child, and before each exec."""
        sites = {}
        for names, pattern, occasion in _IN_THE_C_LIBRARY:
            function = next(filter(None, map(c_library.file.find, names)), None)
            start = function.address + c_library.bias if function else 0
            if function and (found := re.search(pattern, self._read(start, function.size))):
                sites[start + found.start()] = occasion
        self._plant(sites)

    def at_loads(self) -> None:
        """Whenever libraries are loaded; in a program that has no loader, at its start."""
        loader = next((module for module in self._modules if _LOADER.match(module.name)), None)
        if loader is not None:
            start, pattern = loader.find("_dl_debug_state"), _EMPTY_FUNCTION
        elif self._modules:
            program = self._modules[0]
            start, pattern = struct.unpack_from("<24xQ", program.header)[0] + program.bias, _PROGRAM_ENTRY
        else:
            return
        if start and (found := re.match(pattern, self._read(start, 16))):
            self._plant({start + found.end(): Occasion.LOADED})

    def _code(self, start: int, sites: dict[int, Occasion]) -> tuple[bytes, dict[int, int]]:
        """What goes at `start`, and where in it each site jumps to."""
        address = struct.pack("<H", socket.AF_UNIX) + os.fsencode(self._answerer.path) + b"\0"
        numbers = {"pid": self._answerer.pid, "length": len(address)}
        text = _CALL.format(**{name: struct.pack("<I", value).hex() for name, value in numbers.items()})
        body, entries = start + HEADER_BYTES, {}
        code = bytes.fromhex(re.sub("#.*", "", text)) + address
        for site, occasion in sites.items():
            entries[site] = body + len(code)
            code += _SKIP_RED_ZONE + _PUSH + bytes([occasion])
            code += _branch(_CALL_NEAR, body + len(code), body) + _UNSKIP + self._read(site, _SITE_BYTES)
            code += _branch(_JUMP, body + len(code), site + _SITE_BYTES)
        return with_header(code), entries

    def _plant(self, sites: dict[int, Occasion]) -> None:
        if sites:
            near = min(sites)
            start = spare_room(self._modules, self._read, near, self._code(near, sites)[0])
            code, entries = self._code(start, sites)
            self._write(start, code)
            for site, entry in entries.items():
                self._write(site, _branch(_JUMP, site, entry))
