"""Errands: lists of C calls that the debugged process makes for dbgext. Only device memory needs them.

A few planted x86-64 instructions work through a list, so an errand ends well even if the debugger leaves.
"""

from __future__ import annotations

import mmap
import os
import re
import signal
import struct
import time
from collections.abc import Generator
from typing import NamedTuple, TypeVar, Union

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import Thread
from dbgext.native.room import spare_room, with_header
from dbgext.support.errors import DbgextError

_CODE = """
    55 4889e5 53 4154 4889fb 4c8d6708       # run(list): rbx is the status, and r12 the next call
    49833c2400 7453                         # at a null function, go to the end
    833b00 7408 41f644240802 7440           # after a failure, skip all but clean-ups
    b909000000 498b54cc18                   # for each argument, the last first:
    410fa34c240c 7303 488b12                #   load it if it is indirect,
    52 ffc9 79eb                            #   and push it
    5f 5e 5a 59 4158 4159 41ff1424 4883c420 # pop six, and call
    498b542410 488902                       # store the result
    41f644240801 7406 85c0 7402 8903        # if it is a status and not 0, keep it
    4983c468 eba6                           # go on to the next
    8b03 415c 5b 5d c3                      # return the status
    e88cffffff c9 c3                        # detour: run(list), leave, and return
    c3                                      # mark
"""
_DETOUR, _MARK = 0x6F, 0x76
_CALL = struct.Struct("<QIIQ10Q")  # a function, flags, which arguments are indirect, and its result's place
_GIVES_STATUS, _CLEANS_UP = 1, 2
_PRIVATE_PAGES = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
C_LIBRARY = r"lib(c|pthread)[.-]"
_SIGNAL_SET_BYTES = 128
_STARTER_BYTES = 4096
_GRACE_SECONDS = 2.0
TIMEOUT_VARIABLE, _USUAL_TIMEOUT = "DBGEXT_DEVICE_TIMEOUT", 20.0


class Place(NamedTuple):
    """An address in an errand's own memory, or with `is_loaded` the word that is there by then."""

    offset: int
    is_loaded: bool = False

    @property
    def value(self) -> Place:
        return Place(self.offset, True)


Argument = Union[int, Place]
_Result = TypeVar("_Result")
# It yields each function that the program is to call with its arguments, and is sent what that returned.
Calls = Generator[tuple[int, tuple[int, ...]], int, _Result]


class Errand:
    def __init__(self) -> None:
        self._data: list[tuple[int, bytes]] = []
        self._calls: list[tuple[int, int, Place, tuple[Argument, ...]]] = []
        self._reserved = 0

    def reserve(self, size: int = 8) -> Place:
        place = Place(self._reserved)
        self._reserved += size + -size % 64
        return place

    def data(self, contents: bytes) -> Place:
        place = self.reserve(len(contents))
        self._data.append((place.offset, contents))
        return place

    def call(self, function: int, *arguments: Argument, checked: bool = False, always: bool = False) -> Place:
        """Gives the result. Once a `checked` call has returned other than 0, only those `always` are made."""
        result = self.reserve()
        self._calls.append((function, _GIVES_STATUS * checked | _CLEANS_UP * always, result, arguments))
        return result.value

    @property
    def size(self) -> int:
        return self._reserved + 16 + len(self._calls) * _CALL.size

    def list_at(self, base: int) -> int:
        """Its first word is the status."""
        return base + self._reserved

    def write(self, process: Debuggee, base: int) -> None:
        calls = []
        for function, flags, result, arguments in self._calls:
            indirect = sum(
                1 << n for n, each in enumerate(arguments) if isinstance(each, Place) and each.is_loaded
            )
            words = [
                base + each.offset if isinstance(each, Place) else each % (1 << 64) for each in arguments
            ]
            calls.append(
                _CALL.pack(function, flags, indirect, base + result.offset, *words, *[0] * (10 - len(words)))
            )
        for offset, contents in [*self._data, (self._reserved, b"".join([bytes(8), *calls, bytes(8)]))]:
            process.write(base + offset, contents)


def function_in(process: Debuggee, library: str, name: str) -> int:
    """`library` is a pattern for its file's name."""
    modules = (each for each in process.modules if re.match(library, each.name))
    address = next(filter(None, (each.find(name) for each in modules)), None)
    if address is None:
        raise DbgextError(f"the program has no {name}", "copy the tensor to the CPU in the program")
    return address


def planted(process: Debuggee, listing: str) -> int:
    """Return the address of some code. A process gets it once, whichever command asks."""
    if listing not in process.cache:
        if not (process.is_local and process.architecture == "x86_64"):
            raise DbgextError("only a live x86-64 process on this machine can copy device memory")
        code = bytes.fromhex(re.sub("#.*", "", listing))
        block, near = with_header(code), function_in(process, C_LIBRARY, "mmap")
        start = spare_room(process.modules, process.memory.read, near, block)
        process.host.write_memory(start, block)
        process.cache[listing] = start + len(block) - len(code)
    return int(process.cache[listing])


def mark_of(process: Debuggee) -> int:
    """A function that does nothing, so that an errand can pass a breakpoint."""
    return planted(process, _CODE) + _MARK


class Detour:
    """Has a thread that is at a function's first instruction run an errand in its place.

    The thread maps the errand's memory, and passes the mark with its address. Unless `adopt` is called
    there, it then calls the function after all.
    """

    def __init__(self, process: Debuggee, thread: Thread, errand: Errand, arguments: tuple[int, ...]) -> None:
        self._process, self._errand, self._size = process, errand, errand.size
        self._function, frame = thread.register("pc"), thread.register("sp") - 8
        outer = self._outer(self._function, arguments)
        self._stack = frame - outer.size - (frame - outer.size) % 16
        outer.write(process, self._stack)
        process.write(frame, struct.pack("<Q", thread.register("rbp")))
        registers = {"rbp": frame, "sp": self._stack, "rdi": outer.list_at(self._stack)}
        for name, value in {**registers, "pc": planted(process, _CODE) + _DETOUR}.items():
            thread.set_register(name, value)

    def _outer(self, function: int, arguments: tuple[int, ...]) -> Errand:
        process, outer = self._process, Errand()
        base = outer.call(function_in(process, C_LIBRARY, "mmap"), 0, self._size, *_PRIVATE_PAGES)
        outer.call(mark_of(process), base)
        outer.call(function, *arguments, checked=True)
        outer.call(function_in(process, C_LIBRARY, "munmap"), base, self._size, always=True)
        return outer

    def adopt(self, base: int) -> None:
        _check_mapped(base, self._size)
        self._errand.write(self._process, base)
        self._outer(planted(self._process, _CODE), (self._errand.list_at(base),)).write(
            self._process, self._stack
        )


def _check_mapped(base: int, size: int) -> None:
    if base >> 63:
        raise DbgextError(f"the program has no room for a copy of {size:,} bytes")


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_USUAL_TIMEOUT))
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text):
        raise DbgextError(f"{TIMEOUT_VARIABLE} is '{text}'", "set it to a number of seconds")
    return float(text)


def errand_aside(process: Debuggee) -> Errand:
    """An errand for `aside`. Its thread takes none of the program's signals."""
    errand = Errand()
    signals = errand.data(b"\xff" * _SIGNAL_SET_BYTES)
    errand.call(function_in(process, C_LIBRARY, "pthread_sigmask"), signal.SIG_BLOCK, signals, 0)
    return errand


class Outcome(NamedTuple):
    """An errand's status, and its memory as it left it."""

    status: int
    memory: memoryview

    def contents(self, place: Place, size: int) -> memoryview:
        return self.memory[place.offset : place.offset + size]

    def integer(self, place: Place, size: int = 8) -> int:
        return int.from_bytes(self.contents(place, size), "little")


def aside(process: Debuggee, errand: Errand) -> Calls[Outcome]:
    """Run an errand on a new thread, while the calling one waits.

    A call that hangs is never torn out of the locks that it holds. Its thread is left to finish by itself,
    and then makes only the calls that clean up.
    """
    run, seconds, size = planted(process, _CODE), _timeout(), _STARTER_BYTES + errand.size
    start = yield function_in(process, C_LIBRARY, "mmap"), (0, size, *_PRIVATE_PAGES)
    _check_mapped(start, size)
    base, starter = start + _STARTER_BYTES, Errand()
    errand.write(process, base)
    thread, status = starter.reserve(), errand.list_at(base)
    deadline = starter.data(struct.pack("<qq", *divmod(time.time_ns() + int(seconds * 1e9), 10**9)))
    starter.call(function_in(process, C_LIBRARY, "pthread_create"), thread, 0, run, status, checked=True)
    starter.call(
        function_in(process, C_LIBRARY, "pthread_timedjoin_np"), thread.value, 0, deadline, checked=True
    )
    starter.write(process, start)
    if (yield run, (starter.list_at(start),)) & 0xFFFFFFFF:
        process.host.write_memory(status, b"\1")
        raise DbgextError(
            f"the copy did not finish in {seconds:g} s: the device is busy, "
            "or this thread holds a lock that the copy needs",
            f"stop somewhere else, or raise {TIMEOUT_VARIABLE}",
        )
    outcome = Outcome(process.memory.integer(status, 4), memoryview(bytearray(status - base)))
    process.memory.read_into(base, outcome.memory)
    yield function_in(process, C_LIBRARY, "munmap"), (start, size)
    return outcome


def make_calls(process: Debuggee, calls: Calls[_Result]) -> _Result:
    """Have the selected thread make the calls now. Only a command may do this."""
    try:
        call = next(calls)
        while True:
            call = calls.send(process.host.call(*call, _timeout() + _GRACE_SECONDS))
    except StopIteration as end:
        result: _Result = end.value
        return result
