"""A debugger's batch mode, whose exit status neither debugger lets a script choose at the end."""

from __future__ import annotations

import ctypes
import os
import re

_BATCH_FLAG = re.compile(rb"-b|--?batch(-silent)?")
_PROGRAM_FOLLOWS = re.compile(rb"\0(--|--?args)\0")


def is_batch() -> bool:
    with open("/proc/self/cmdline", "rb") as command:
        return any(map(_BATCH_FLAG.fullmatch, _PROGRAM_FOLLOWS.split(command.read())[0].split(b"\0")))


def fail_at_exit(reason: str) -> None:
    """Say why, and make the status 1 once the debugger has killed or let go of its program."""
    os.write(2, f"{reason}\n".encode("utf-8", "backslashreplace"))
    libc = ctypes.CDLL(None)
    for function, argument in (("_exit", 1), ("fflush", 0)):  # the last runs first
        libc["__cxa_atexit"](libc[function], ctypes.c_void_p(argument), None)
