"""Address spaces that tensors are read from."""

from __future__ import annotations

import os
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dbgext.support.errors import DbgextError, UnreadableMemory

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_CHECKSUM_CHUNK = 1 << 20


class Memory(ABC):
    # Reading over a gap this small is cheaper than a second request. It is less than a page, so a
    # gap between two mapped bytes is mapped too.
    cheap_gap = 4000
    # Where something inside the process watches memory: a number for a range, which changes when it does.
    watched_version: Callable[[int, int], int | None] | None = None

    @abstractmethod
    def read_into(self, address: int, buffer: memoryview) -> None:
        """Fill a byte buffer completely, or raise."""

    def gather(self, addresses: NDArray[np.uint64], length: int, buffer: memoryview) -> None:
        """Read `length` bytes from each address, one run after another."""
        for number, address in enumerate(addresses.tolist()):
            self.read_into(address, buffer[number * length : (number + 1) * length])

    def read(self, address: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(address, memoryview(buffer))
        return bytes(buffer)

    def checksum(self, low: int, high: int) -> int:
        """Return a checksum of every byte of a range, to compare with another from the same memory."""
        chunk, found = memoryview(bytearray(min(high - low, _CHECKSUM_CHUNK))), 0
        for start in range(low, high, _CHECKSUM_CHUNK):
            self.read_into(start, part := chunk[: high - start])
            found = zlib.crc32(part, found)
        return found

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.read(address, struct.calcsize("<" + layout)))

    def integer(self, address: int, size: int = 8, signed: bool = True) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=signed)

    def pointer(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def c_string(self, address: int, limit: int = 4096) -> str:
        text = b""
        while b"\0" not in text and len(text) < limit:
            position = address + len(text)
            text += self.read(position, 256 - position % 256)  # never crosses into the next page
        return text.split(b"\0")[0][:limit].decode("utf-8", "replace")


class FileMemory(Memory):
    """A file, addressed by byte position. Unlike a mapping, it adds nothing to resident memory."""

    _descriptor = -1

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def read_into(self, address: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            count = os.preadv(self._descriptor, [buffer[done:]], address + done)
            if count == 0:
                raise DbgextError(f"{self.path} ends early, at byte {address + done}", "write it again")
            done += count


class BufferMemory(Memory):
    """Bytes held in this process, which appear at `base`."""

    def __init__(self, data: bytes | memoryview, base: int = 0) -> None:
        self._data = memoryview(data).cast("B")
        self._base = base

    def read_into(self, address: int, buffer: memoryview) -> None:
        start = address - self._base
        if start < 0 or start + len(buffer) > len(self._data):
            raise UnreadableMemory(address)
        buffer[:] = self._data[start : start + len(buffer)]
