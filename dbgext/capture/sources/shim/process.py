"""ServedProcess: a program as its shim shows it."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dbgext.capture.sources.shim.channel import Channel
from dbgext.capture.sources.shim.shims import OWN_LIBRARY
from dbgext.native.process import Process
from dbgext.native.python import Python
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.places import Place
from dbgext.tensor.memory import Memory

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array

_DICT_VERSION = PYTHON_HEADER + 8
_ABSENT = -1
_PAGE = 4096
_SMALL_READ = 1024
_NOTHING = memoryview(b"")


class RanOn(UnreadableMemory):
    def __init__(self) -> None:
        DbgextError.__init__(self, "the program had gone on before its values were asked for")


class ServedMemory(Memory):
    """What came with the present event, and all of the program's memory while the shim waits."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pages: dict[int, memoryview] = {}
        self._sent: dict[int, memoryview] = {}
        self._storages: dict[int, tuple[int, int]] = {}  # by their start: the end, and the epoch or 0
        self.is_waiting = False
        self.watched_version = self._epoch_of

    def show(self, sent: dict[int, memoryview], is_waiting: bool) -> None:
        """Begins an event, with the ranges that the shim sent for it."""
        self._sent, self.is_waiting, self._pages, self._storages = sent, is_waiting, {}, {}

    def add_bytes(self, address: int, data: bytes) -> None:
        if len(data) >= len(self._sent.get(address, _NOTHING)):
            self._sent[address] = memoryview(data)

    def copy_of_sent(self) -> dict[int, bytes]:
        """Return the ranges that came with the event, whose place in the queue will soon be used again."""
        return {address: bytes(data) for address, data in self._sent.items()}

    def can_read(self, low: int, high: int) -> bool:
        return self.is_waiting or len(self._sent.get(low, _NOTHING)) >= high - low

    def add_storage(self, address: int, size: int, epoch: int = 0) -> None:
        """Without an epoch, the shim is asked for it when it is needed."""
        if epoch or address not in self._storages:
            self._storages[address] = address + size, epoch

    def _epoch_of(self, low: int, high: int) -> int | None:
        for start, (end, epoch) in reversed(self._storages.items()):
            if start <= low and high <= end:
                if not epoch and self.is_waiting:
                    epoch = self._channel.ask(start, end - start)
                    self._storages[start] = end, epoch
                return epoch or None
        return None

    def _at_hand(self, address: int, length: int) -> memoryview | None:
        if len(data := self._sent.get(address, _NOTHING)) >= length:
            return data[:length]
        if self.is_waiting:
            page, offset = divmod(address, _PAGE)
            if length > _SMALL_READ or offset + length > _PAGE:
                return None
            if page not in self._pages:
                try:
                    self._channel.read_into(page * _PAGE, data := memoryview(bytearray(_PAGE)))
                except UnreadableMemory:  # an allocation on a GPU need not fill its page
                    return None
                self._pages[page] = data
            return self._pages[page][offset : offset + length]
        for start, data in self._sent.items():
            if start <= address and address + length <= start + len(data):
                return data[address - start : address - start + length]
        raise RanOn

    def read(self, address: int, length: int) -> bytes:
        data = self._at_hand(address, length)
        return super().read(address, length) if data is None else bytes(data)

    def read_into(self, address: int, buffer: memoryview) -> None:
        if (data := self._at_hand(address, len(buffer))) is None:
            self._channel.read_into(address, buffer)
        else:
            buffer[:] = data

    def gather(self, addresses: Array, length: int, buffer: memoryview) -> None:
        if self.is_waiting and not self._sent and len(addresses) > 1:
            self._channel.gather(addresses.tobytes(), length, buffer)
        else:
            super().gather(addresses, length, buffer)

    def checksum(self, low: int, high: int) -> int:
        return self._channel.checksum(low, high - low) if self.is_waiting else super().checksum(low, high)

    def write(self, address: int, data: bytes) -> None:
        self._channel.write(address, data)
        self._pages, self._sent = {}, {}
        self._storages = {
            start: (end, 0 if start <= address < end else epoch)
            for start, (end, epoch) in self._storages.items()
        }


class ServedThread(NamedTuple):
    """A thread of which the shim has sent a few registers: `fs_base` finds its Python stack."""

    id: int
    registers: Mapping[str, int] = {}

    def register(self, name: str) -> int:
        return self.registers[name]


class ServedProcess(Process):
    memory: ServedMemory

    def __init__(self, pid: int, channel: Channel) -> None:
        super().__init__(pid, ServedMemory(channel))
        self._line_readers: dict[str, subprocess.Popen[str]] = {}

    def write(self, address: int, data: bytes) -> None:
        self.memory.write(address, data)

    def places(self, pc: int) -> list[Place]:
        """From addr2line, which comes with the compiler."""
        module, found = self.module_at(pc), []
        if module and module.file.has_debug_info and (tool := shutil.which("addr2line")):
            if module.path not in self._line_readers:
                pipe = subprocess.PIPE
                self._line_readers[module.path] = subprocess.Popen(
                    [tool, "-aifCe", module.path],
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    text=True,
                )
            reader = self._line_readers[module.path]
            assert reader.stdin and reader.stdout
            print(f"{pc - module.bias:#x}\n0", file=reader.stdin, flush=True)  # the 0 marks the answer's end
            lines = []
            while (line := reader.stdout.readline().strip()) and not re.fullmatch("0x0+", line):
                lines.append(line)
            reader.stdout.readline(), reader.stdout.readline()
            for function, source in zip(lines[1::2], lines[2::2]):
                if known := re.match(r"[^?].*:[1-9]\d*", source):
                    found.append(Place(function, known[0]))
        return found or [Place(self.function_at(pc), None)]

    def callers(self, return_addresses: Sequence[int]) -> list[int]:
        """Return an address in each of those frames, apart from the ones in our own libraries."""
        places = [address - 1 for address in return_addresses if address]
        if not all(map(self.module_at, places)):
            self.refresh_modules()
        modules = zip(places, map(self.module_at, places))
        return [place for place, module in modules if not (module and module.name.startswith(OWN_LIBRARY))]


def python_layout(python: Python | None) -> list[int]:
    """For PythonLayout in shared/python_stack.h."""
    if python is None or python.objects.header != PYTHON_HEADER:
        return [0]
    at = python.offsets()
    names = ("frame", "c_frame", "code", "caller", "position", "owner", "locals", "file", "name", "lines")
    text = PYTHON_HEADER + (24 if at["minor"] >= 12 else 32)
    version, position = _DICT_VERSION if at["minor"] < 14 else _ABSENT, 8 if at["minor"] >= 11 else 4
    return [
        *(at.get(name, _ABSENT) for name in names),
        text,
        version,
        position,
        at["locals"],
        at["code_bytes"],
    ]
