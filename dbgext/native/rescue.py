"""Leaving a process fit to run when its debugger has not."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from pathlib import Path

from dbgext.support.procfs import read_proc, send_signal, signals_of, state_of, threads_of

_CODE = re.compile(rb"^(\w+)-(\w+) r-xp (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
_PAGE = os.sysconf("SC_PAGE_SIZE")
_INT3 = 0xCC
_IS_PRESENT, _IS_THE_FILES = 0x80, 0x20  # in the last byte of a pagemap entry


def _restore_mapping(pid: int, memory: int, start: int, end: int, offset: int, path: str) -> None:
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap, open(f"/proc/{pid}/root{path}", "rb") as file:
        entries = os.pread(pagemap.fileno(), 8 * (end - start) // _PAGE, 8 * start // _PAGE)
        for number, flags in enumerate(entries[7::8]):
            if flags & (_IS_PRESENT | _IS_THE_FILES) == _IS_PRESENT:  # someone has written to this page
                address = start + number * _PAGE
                now = os.pread(memory, _PAGE, address)
                original = os.pread(file.fileno(), _PAGE, offset + number * _PAGE)
                changed = [at for at, (ours, its) in enumerate(zip(now, original)) if ours != its]
                for at in changed:
                    if now[at] == _INT3 and not {at - 1, at + 1}.intersection(changed):
                        os.pwrite(memory, original[at : at + 1], address + at)


def remove_breakpoints(pid: int) -> None:
    """Undo each lone x86 `int3` that the code's own file does not have."""
    with contextlib.suppress(OSError), Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
        for *numbers, path in _CODE.findall(read_proc(pid, "maps")):
            start, end, offset = (int(number, 16) for number in numbers)
            with contextlib.suppress(OSError):
                _restore_mapping(pid, memory.fileno(), start, end, offset, os.fsdecode(path))


def undo_stop(pid: int) -> None:
    """Debuggers halt threads with SIGSTOP, and can detach while one is still on its way."""
    for thread in threads_of(pid):
        if signal.SIGSTOP in signals_of(thread, "SigPnd", "ShdPnd") or state_of(thread) == "T":
            send_signal(pid, signal.SIGCONT)
            return
