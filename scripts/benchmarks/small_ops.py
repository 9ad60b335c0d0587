"""Adds small tensors, and prints the time of one addition and its tracer's memory for each tenth of them."""

import contextlib
import re
import sys
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Statistics(TorchDispatchMode):
    """What a user who may edit the program would write."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        result = function(*args, **(kwargs or {}))
        values = result.numpy()
        print(function, values.shape, values.min(), values.max(), values.mean(), file=log)
        return result


def status(pid: object, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


x, y, count = torch.ones(64), torch.ones(64), int(sys.argv[1]) // 10
with open("hook.log", "w") as log, Statistics() if "hook" in sys.argv else contextlib.nullcontext():
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(count):
            x + y
        taken, debugger = (time.perf_counter() - start) / count, status("self", "TracerPid")
        while debugger and Path(f"/proc/{debugger}/comm").read_text().startswith("lldb-server"):
            debugger = status(debugger, "PPid")
        print(taken, status(debugger, "VmRSS") / 1024 if debugger else 0)
