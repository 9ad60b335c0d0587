"""What run.json says about the program and the machine."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Any

from dbgext.native.process import Module, Process
from dbgext.native.runtimes import Runtime, owner_of
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import status_field

# An allow-list, since the whole environment would put secrets into bug reports.
_SETTING = re.compile(
    r"(ONEDNN|DNNL|MKLDNN|OMP|KMP|GOMP|MKL|OPENBLAS|FLAGS|ATEN|FBGEMM|GGML|CUBLAS|NVIDIA_TF32|TORCH_ALLOW_TF32|TRITON_F32)_"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY|_KEY$", re.IGNORECASE)
_ISA = re.compile(r"sse|ssse|avx|amx|fma|f16c|asimd|sve|sme2?$|bf16|i8mm|fphp")
_SUPPORT_LIBRARY = re.compile(r"lib(mkl|.*blas|gomp|iomp|omp|m\.so|m-|python3)")


def _strings(process: Process, name: str) -> list[str]:
    try:
        data = Path(f"/proc/{process.pid}/{name}").read_bytes() if process.is_local else b""
    except OSError:
        data = b""
    return data.decode("utf-8", "replace").split("\0")[:-1]


def variables_of(process: Process) -> dict[str, str]:
    """The environment as it is now, since scripts often set these before importing a framework."""
    entries = _strings(process, "environ")
    try:
        holders = [process.modules[0], process.module_named(r"libc[.-]")]  # the first may hold a copy of it
        variable = next(filter(None, (module.find("__environ") for module in holders if module)), None)
        if variable and (table := process.memory.pointer(variable)):
            current: list[str] = []
            while len(current) < 10_000 and (entry := process.memory.pointer(table + 8 * len(current))):
                current.append(process.memory.c_string(entry))
            entries = current
    except (DbgextError, IndexError):
        pass
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _library(module: Module, owner: Runtime | None) -> dict[str, str | None]:
    version = owner.version(module) if owner else None
    try:
        build_id = module.file.build_id
    except DbgextError:
        build_id = None
    return {"version": version or module.name.partition(".so.")[2] or None, "build_id": build_id}


def _machine(process: Process) -> dict[str, Any]:
    with open("/proc/cpuinfo") as cpuinfo:
        first = dict(
            re.findall(r"^(.*?)\s*: (.*)$", cpuinfo.read(1 << 14).partition("\n\n")[0], re.MULTILINE)
        )
    return {
        "cpu": first.get("model name", platform.machine()),
        "isa": sorted(filter(_ISA.match, (first.get("flags") or first.get("Features", "")).split())),
        "kernel": platform.release(),
        "cpus": len(os.sched_getaffinity(process.pid)),
        "threads": status_field(process.pid, "Threads"),
    }


def describe(process: Process) -> dict[str, Any]:
    """A remote target or a core file ran on a machine of which nothing is known here."""
    variables = variables_of(process)
    owners = {module: owner_of(module) for module in process.modules}
    environment = {
        **(_machine(process) if process.is_local else {}),
        "libraries": {
            module.name: _library(module, owner)
            for module, owner in owners.items()
            if owner or _SUPPORT_LIBRARY.match(module.name)
        },
        "settings": {
            name: value
            for name, value in sorted(variables.items())
            if _SETTING.match(name) and not _SECRET.search(name)
        },
    }
    return {
        "command": _strings(process, "cmdline"),
        "recorder": "debugger" if process.debugger else "inprocess",
        "debugger": process.debugger,
        "environment": environment,
    }
