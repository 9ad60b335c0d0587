"""Channel: the writer's end of the queue from a shim. shared/channel.h is the other end."""

from __future__ import annotations

import enum
import itertools
import mmap
import os
import re
import socket
import struct
from collections.abc import Sequence

from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.procfs import read_proc

FIRST_EVENT = 512  # the queue starts with its end, the exit status, two counters and the shim's settings
WAITS = 1 << 8  # in an event's type
HEADER = struct.Struct("<II")  # an event's type and length
_END, _EXIT_STATUS, _CALLS, _FAILURES, _SETTINGS = range(5)
_RESUME, _READ, _WRITE, _ASK = range(4)
_SOCKET_WAS_CLOSED = -2  # in place of an exit status
_REQUEST = struct.Struct("<3Q")
_REQUESTS_AT_ONCE = 512  # each may take two buffers, of the 1024 that one call can fill


class Event(enum.IntEnum):
    BYTES = 0
    WAIT = 1
    LOCATE = 2
    ENTER = 3
    LEAVE = 4
    STEP = 5
    RESULT = 6
    STARTED = 7  # a collective's Work
    WAITED = 8
    COPIED = 9  # from a device, for the first time
    SAVED = 10  # a tensor is being pickled


class ProgramGone(DbgextError):
    def __init__(self) -> None:
        super().__init__("the program ended while it was being read")


class Channel:
    """Requests work only while the shim waits."""

    def __init__(self, connection: socket.socket, capacity: int) -> None:
        self.socket = connection
        descriptor = os.memfd_create("dbgext")
        os.ftruncate(descriptor, capacity)
        self.queue = mmap.mmap(descriptor, capacity)
        self._inode = os.fstat(descriptor).st_ino
        self._words = memoryview(self.queue)[:FIRST_EVENT].cast("q")
        self._words[_EXIT_STATUS] = -1
        socket.send_fds(connection, [b"!"], [descriptor])
        os.close(descriptor)

    @property
    def end(self) -> int:
        return FIRST_EVENT + self._words[_END]

    @property
    def exit_status(self) -> int | None:
        return None if self._words[_EXIT_STATUS] < 0 else self._words[_EXIT_STATUS]

    def was_closed_by(self, pid: int) -> bool:
        """Return whether the program closed the socket itself, given that it is closed.

        A process that ends or calls exec loses its mapping of the queue before its descriptors.
        """
        is_mapped = re.search(rb" %d +/memfd:dbgext " % self._inode, read_proc(pid, "maps"))
        return bool(is_mapped) or self._words[_EXIT_STATUS] == _SOCKET_WAS_CLOSED

    @property
    def calls(self) -> int:
        return self._words[_CALLS]

    def take_number(self) -> int:
        """Return the number of the next call, which the shim then skips. It must be waiting."""
        self._words[_CALLS] += 1
        return self._words[_CALLS] - 1

    @property
    def failures(self) -> int:
        return self._words[_FAILURES]

    def configure(self, settings: Sequence[int]) -> None:
        struct.pack_into(f"<{len(settings)}q", self.queue, 8 * _SETTINGS, *settings)

    def _send(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError:
            raise ProgramGone from None

    def _receive(self, *buffers: bytearray | memoryview) -> None:
        waiting = [memoryview(each) for each in buffers if len(each)]
        while waiting:
            try:
                count = self.socket.recvmsg_into(waiting, 0, socket.MSG_WAITALL)[0]
            except OSError:
                count = 0
            if not count:
                raise ProgramGone
            while waiting and count >= len(waiting[0]):
                count -= len(waiting.pop(0))
            waiting[:1] = [each[count:] for each in waiting[:1]]

    def is_closed(self) -> bool:
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def take_wake_up(self) -> None:
        """The byte that the shim sends when it begins to wait."""
        self._receive(bytearray(1))

    def resume(self, reply: int) -> None:
        self._words[_END] = 0
        self._send(_REQUEST.pack(_RESUME, reply, 0))

    def read_into(self, address: int, buffer: memoryview) -> None:
        is_whole = bytearray(1)
        if 0 <= address < 1 << 63:
            self._send(_REQUEST.pack(_READ, address, len(buffer)))
            self._receive(buffer, is_whole)
        if not is_whole[0]:
            raise UnreadableMemory(address)

    def gather(self, addresses: Sequence[int], length: int, buffer: memoryview) -> None:
        """Runs of equal length, with few round trips."""
        for start in range(0, len(addresses), _REQUESTS_AT_ONCE):
            part = addresses[start : start + _REQUESTS_AT_ONCE]
            self._send(b"".join([_REQUEST.pack(_READ, address, length) for address in part]))
            are_whole, runs = memoryview(bytearray(len(part))), buffer[start * length :]
            pairs = ((runs[n * length : (n + 1) * length], are_whole[n : n + 1]) for n in range(len(part)))
            self._receive(*itertools.chain.from_iterable(pairs))
            if not all(are_whole):
                raise UnreadableMemory(part[bytes(are_whole).index(0)])

    def read_words(self, addresses: Sequence[int]) -> list[int]:
        """With few round trips. One that cannot be read is 0."""
        words: list[int] = []
        for start in range(0, len(addresses), _REQUESTS_AT_ONCE):
            part = addresses[start : start + _REQUESTS_AT_ONCE]
            self._send(b"".join([_REQUEST.pack(_READ, address, 8) for address in part]))
            self._receive(replies := bytearray(9 * len(part)))
            words += [word for word, _ in struct.iter_unpack("<QB", replies)]
        return words

    def write(self, address: int, data: bytes) -> None:
        self._send(_REQUEST.pack(_WRITE, address, len(data)) + data)

    def ask(self, first: int, second: int) -> int:
        """What the numbers mean is up to the shim."""
        self._send(_REQUEST.pack(_ASK, first, second))
        self._receive(answer := bytearray(8))
        return int.from_bytes(answer, "little")
