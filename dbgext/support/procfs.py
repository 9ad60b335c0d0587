"""What Linux says about other processes. One that has gone gives empty answers, never an error."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_KERNEL_THREAD = 0x200000  # PF_KTHREAD, among the flags of a process


def read_proc(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def status_field(pid: int, name: str) -> int:
    """Return a number from a process's status, or 0."""
    found = re.search(rb"^%s:\s*(\d+)" % name.encode(), read_proc(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else 0


def signals_of(pid: int, *fields: str) -> set[int]:
    """The signals in any of these fields of a process's or a thread's status, such as SigBlk or SigCgt."""
    status, mask = read_proc(pid, "status").decode(errors="replace"), 0
    for found in re.findall(rf"^(?:{'|'.join(fields)}):\s*(\w+)", status, re.MULTILINE):
        mask |= int(found, 16)
    return {number + 1 for number in range(mask.bit_length()) if mask >> number & 1}


def threads_of(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _stat(pid: int) -> list[str]:
    """The fields that follow the name, of which the state is the first."""
    return read_proc(pid, "stat").rpartition(b")")[2].decode().split()


def state_of(pid: int) -> str:
    """As `ps` shows it; X once it has gone."""
    return next(iter(_stat(pid)), "X")


def has_ended(pid: int) -> bool:
    """Whether every thread is dead, even if its parent or its debugger has yet to be told."""
    return state_of(pid) in "ZX" and all(state_of(thread) in "ZX" for thread in threads_of(pid))


def exit_status_of(pid: int) -> int | None:
    """Of an ended process that nobody has waited for yet. A signal's number is negated."""
    fields = _stat(pid)
    return os.waitstatus_to_exitcode(int(fields[49])) if len(fields) > 49 and fields[0] == "Z" else None


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def parent_of(pid: int) -> int:
    return int(fields[1]) if (fields := _stat(pid)) else 0


def birth_of(pid: int) -> int:
    """In clock ticks since the machine started."""
    return int(fields[19]) if (fields := _stat(pid)) else 0


def own_processes_since(birth: int) -> list[int]:
    """Return this user's processes that began at that `birth_of` or later, without the kernel's threads."""
    stats = {int(name): _stat(int(name)) for name in os.listdir("/proc") if name.isdecimal()}
    young = {pid: fields for pid, fields in stats.items() if fields and int(fields[19]) >= birth}
    own = [pid for pid in young if status_field(pid, "Uid") == os.getuid()]
    return [pid for pid in own if not int(young[pid][6]) & _KERNEL_THREAD]


def descendants_of(pid: int) -> list[int]:
    listed = (read_proc(pid, f"task/{thread}/children").split() for thread in threads_of(pid))
    children = [int(child) for some in listed for child in some]
    return children + [each for child in children for each in descendants_of(child)]
