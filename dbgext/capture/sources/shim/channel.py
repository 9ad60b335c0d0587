"""Channel: the writer's end of the queue from a shim. shared/channel.h is the other end."""

from __future__ import annotations

import mmap
import os
import re
import socket
import struct
from collections.abc import Sequence

from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.procfs import read_proc

FIRST_EVENT = 512  # the queue starts with its end, the exit status, two counters and the shim's settings
_END, _EXIT_STATUS, _CALLS, _FAILURES, _SETTINGS = range(5)
_RESUME, _READ, _WRITE, _ASK, _CHECKSUM = range(5)
_SOCKET_WAS_CLOSED = -2  # in place of an exit status
_REQUEST = struct.Struct("<3Q")
_MOST_RUNS = 1024  # of one read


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

    def _read(self, addresses: bytes, length: int, buffer: memoryview) -> None:
        self._send(_REQUEST.pack(_READ, len(addresses) // 8, length) + addresses)
        self._receive(buffer, is_whole := bytearray(1))
        if not is_whole[0]:
            raise UnreadableMemory(int.from_bytes(addresses[:8], "little"))

    def read_into(self, address: int, buffer: memoryview) -> None:
        if not 0 <= address < 1 << 63:
            raise UnreadableMemory(address)
        self._read(address.to_bytes(8, "little"), len(buffer), buffer)

    def gather(self, addresses: bytes, length: int, buffer: memoryview) -> None:
        """Read `length` bytes from each of some 64-bit addresses, with few round trips."""
        for first in range(0, len(addresses) // 8, _MOST_RUNS):
            end = first + _MOST_RUNS
            self._read(addresses[8 * first : 8 * end], length, buffer[length * first : length * end])

    def write(self, address: int, data: bytes) -> None:
        self._send(_REQUEST.pack(_WRITE, address, len(data)) + data)

    def _answer(self, request: int, first: int, second: int) -> int:
        self._send(_REQUEST.pack(request, first, second))
        self._receive(answer := bytearray(8))
        return int.from_bytes(answer, "little")

    def ask(self, first: int, second: int) -> int:
        """Return what the shim's function `answer` gives for two numbers."""
        return self._answer(_ASK, first, second)

    def checksum(self, address: int, length: int) -> int:
        """Return a checksum of a range, which must be readable."""
        return self._answer(_CHECKSUM, address, length)
