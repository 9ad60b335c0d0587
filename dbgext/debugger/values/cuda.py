"""Has CUDA's driver copy memory, after the work that is queued, and without harm to a capture.

Nothing tells whether some stream is being captured into a graph, and `cuCtxSynchronize` or a use of the
default stream would ruin that capture. So the copy has a stream of its own, on a thread whose capture mode is
relaxed, and waits by freeing memory, which is allowed in that mode. NVIDIA's guide says that a free waits for
all streams, but cuda.h only that it may. So each copy first holds up its own stream, and checks that it did.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import (
    C_LIBRARY,
    Argument,
    Calls,
    Errand,
    Place,
    aside,
    errand_aside,
    function_in,
)
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import read_proc
from dbgext.tensor.memory import BufferMemory, Memory

CUDA_DRIVER = r"libcuda\.so"
SYNCHRONIZE_VARIABLE = "DBGEXT_CUDA_SYNCHRONIZE"
_CONTEXT, _DEVICE_ORDINAL = 1, 9  # CUpointer_attribute
_RELAXED = 2  # CUstreamCaptureMode
_NON_BLOCKING = 1  # CUstream_flags
_OUT_OF_MEMORY, _NOT_READY = 2, 600  # CUresult
_HOLD_UP_MICROSECONDS = 2000


class Owner(NamedTuple):
    context: int  # 0 for memory from a pool, or mapped by hand
    device: int


def _call(process: Debuggee, errand: Errand, name: str, *arguments: Argument, **how: bool) -> Place:
    return errand.call(function_in(process, CUDA_DRIVER, name), *arguments, **how)


def owners_of(process: Debuggee, addresses: Sequence[int]) -> Calls[list[Owner | None]]:
    """Return None for each address that the driver does not know."""
    errand, questions = errand_aside(process), []
    for address in addresses:
        context, device = errand.reserve(), errand.reserve()
        status = _call(process, errand, "cuPointerGetAttribute", context, _CONTEXT, address)
        _call(process, errand, "cuPointerGetAttribute", device, _DEVICE_ORDINAL, address)
        questions.append((status, context, device))
    done = yield from aside(process, errand)
    return [
        None if done.integer(status, 4) else Owner(done.integer(context), done.integer(device))
        for status, context, device in questions
    ]


def _wait(process: Debuggee, errand: Errand, stream: Place) -> None:
    if os.environ.get(SYNCHRONIZE_VARIABLE) == "1":
        _call(process, errand, "cuCtxSynchronize", checked=True)
        return
    event, allocation, sleep = errand.reserve(), errand.reserve(), function_in(process, C_LIBRARY, "usleep")
    _call(process, errand, "cuEventCreate", event, 0, checked=True)
    _call(process, errand, "cuMemAlloc_v2", allocation, 1, checked=True)
    _call(process, errand, "cuLaunchHostFunc", stream, sleep, _HOLD_UP_MICROSECONDS, checked=True)
    _call(process, errand, "cuEventRecord", event.value, stream, checked=True)
    _call(process, errand, "cuMemFree_v2", allocation.value, always=True)
    _call(process, errand, "cuEventQuery", event.value, checked=True)
    _call(process, errand, "cuEventDestroy_v2", event.value, always=True)


def _failure(status: int) -> DbgextError:
    if status in (_NOT_READY, _OUT_OF_MEMORY):
        cause = (
            "the GPU's memory is full"
            if status == _OUT_OF_MEMORY
            else "this driver's cuMemFree does not wait"
        )
        return DbgextError(
            f"{cause}, so any wait for the queued work could ruin the capture of a CUDA graph",
            f"if no graph is being captured, set {SYNCHRONIZE_VARIABLE}=1",
        )
    return DbgextError(
        f"CUDA's driver could not copy the tensor (error {status})", "a kernel may have failed"
    )


def copies_of(
    process: Debuggee, owner: Owner, ranges: Sequence[tuple[int, int]]
) -> Calls[list[Memory | DbgextError]]:
    """Copy each range of bytes, once the work that is queued in the owner's context is done."""
    errand = errand_aside(process)
    context, stream = errand.data(struct.pack("<Q", owner.context)), errand.reserve()
    if not owner.context:
        _call(process, errand, "cuDevicePrimaryCtxRetain", context, owner.device, checked=True)
    _call(process, errand, "cuCtxSetCurrent", context.value, checked=True)
    mode = errand.data(struct.pack("<i", _RELAXED))
    _call(process, errand, "cuThreadExchangeStreamCaptureMode", mode, checked=True)
    _call(process, errand, "cuStreamCreate", stream, _NON_BLOCKING, checked=True)
    _wait(process, errand, stream.value)
    targets = [errand.reserve(high - low) for low, high in ranges]
    statuses = [
        _call(process, errand, "cuMemcpyAsync", target, low, high - low, stream.value)
        for target, (low, high) in zip(targets, ranges)
    ]
    _call(process, errand, "cuStreamSynchronize", stream.value, checked=True)
    _call(process, errand, "cuStreamDestroy_v2", stream.value, always=True)
    if not owner.context:
        _call(process, errand, "cuDevicePrimaryCtxRelease_v2", owner.device, always=True)
    done = yield from aside(process, errand)
    if done.status:
        raise _failure(done.status)
    return [
        DbgextError(
            f"CUDA's driver could not copy the tensor (error {code})", "check the tensor and its shape"
        )
        if (code := done.integer(status, 4))
        else BufferMemory(done.contents(target, high - low), low)
        for status, target, (low, high) in zip(statuses, targets, ranges)
    ]


def is_managed(process: Debuggee, address: int) -> bool:
    """Return whether an address is in managed memory, where a plain read would not wait for any kernel."""
    maps = read_proc(process.pid, "maps").splitlines()
    spans = (line.split()[0].split(b"-") for line in maps if line.endswith(b"/dev/nvidia-uvm"))
    return any(int(low, 16) <= address < int(high, 16) for low, high in spans)
