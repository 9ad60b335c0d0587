"""Adds small tensors, and prints the time of one addition and the recorder's memory for each tenth."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dbgext.support.procfs import descendants_of


class Statistics(TorchDispatchMode):
    """What a user who may edit the program would write."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        result = function(*args, **(kwargs or {}))
        values = result.numpy()
        print(function, values.shape, values.min(), values.max(), values.mean(), file=log)
        return result


def status(pid: object, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def recorders() -> list[int]:
    """The processes in which a recording could grow."""
    if "DBGEXT_RECORDER" in os.environ:
        return descendants_of(os.getppid())
    debugger = status("self", "TracerPid")
    while debugger and Path(f"/proc/{debugger}/comm").read_text().startswith("lldb-server"):
        debugger = status(debugger, "PPid")
    return [debugger] if debugger else []


x, y, count = torch.ones(64), torch.ones(64), int(sys.argv[1]) // 10
with open("hook.log", "w") as log, Statistics() if "hook" in sys.argv else contextlib.nullcontext():
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(count):
            x + y
        print(
            (time.perf_counter() - start) / count, sum(status(each, "VmRSS") for each in recorders()) / 1024
        )
