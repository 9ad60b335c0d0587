"""Checks that the stand-in driver is asynchronous and keeps CUDA's rules. The codes are those of cuda.h."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_void_p

cuda = ctypes.CDLL("libcuda.so.1")
GLOBAL, RELAXED = 0, 2
SIZE = c_size_t(4)


def made(function, *arguments):
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle


def scale(stream, factor):
    values = [memory, c_float(factor), c_int(1)]
    parameters = (c_void_p * 3)(*map(addressof, values))
    return cuda.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, parameters, None)


def read(stream):
    value = c_float()
    assert cuda.cuMemcpyDtoHAsync_v2(byref(value), memory, SIZE, stream) == 0
    return value.value


def follow(stream, other):
    assert cuda.cuEventRecord(event, other) == cuda.cuStreamWaitEvent(stream, event, 0) == 0


def allocate():
    return cuda.cuMemAlloc_v2(byref(c_void_p()), SIZE)


def captured(stream, action, mode=GLOBAL):
    """Return the codes of an action during a capture, and of the capture's end."""
    assert cuda.cuStreamBeginCapture_v2(stream, mode) == 0
    return action(), cuda.cuStreamEndCapture(stream, byref(graph))


assert allocate() == 3
assert cuda.cuInit(0) == 0 and allocate() == 201
assert cuda.cuCtxPushCurrent_v2(made(cuda.cuDevicePrimaryCtxRetain, 0)) == 0
memory, event, graph = made(cuda.cuMemAlloc_v2, SIZE), made(cuda.cuEventCreate, 0), c_void_p()
blocking, side, other = (made(cuda.cuStreamCreate, flags) for flags in (0, 1, 1))
kernel = made(cuda.cuModuleGetFunction, made(cuda.cuModuleLoadData, b""), b"scale_kernel")
assert ctypes.CDLL(None).write(os.pipe()[1], memory, SIZE) == -1

# A gate holds up its own stream, and those that must wait for it.
assert cuda.cuMemcpyHtoD_v2(memory, byref(c_float(1)), SIZE) == 0
waits = cuda.standin_waits(0)
assert cuda.standin_close_gate(None) == scale(blocking, 2) == 0
follow(other, blocking)
assert cuda.cuStreamQuery(other) == cuda.cuEventQuery(event) == 600
assert cuda.standin_waits(0) == waits
assert read(side) == 1 and cuda.standin_waits(0) == waits + 1
assert cuda.standin_open_gates() == 0 and read(other) == 2

assert captured(side, allocate) == (900, 901)
assert captured(side, allocate, RELAXED) == (0, 0)
assert captured(side, lambda: cuda.cuStreamQuery(side), RELAXED) == (900, 901)
assert captured(side, cuda.cuCtxSynchronize, RELAXED) == (900, 901)
assert captured(side, lambda: ThreadPoolExecutor().submit(cuda.cuEventQuery, event).result()) == (900, 901)
assert captured(side, lambda: cuda.cuStreamWaitEvent(side, event, 0)) == (905, 901)
assert captured(blocking, lambda: scale(None, 1)) == (906, 901)
assert captured(side, lambda: scale(None, 1)) == (0, 0)
assert captured(side, lambda: follow(other, side) or scale(other, 3)) == (0, 904)
assert captured(side, lambda: follow(other, side) or scale(other, 3) or follow(side, other)) == (None, 0)
executable = made(cuda.cuGraphInstantiateWithFlags, graph, c_size_t(0))
assert cuda.cuGraphDestroy(graph) == 0 and read(side) == 2
assert cuda.cuGraphLaunch(executable, side) == cuda.cuGraphLaunch(executable, side) == 0 and read(side) == 18

found = c_void_p()
assert cuda.cuGetProcAddress_v2(b"cuMemAlloc", byref(found), 12080, c_size_t(0), None) == 0
assert found.value == ctypes.cast(cuda.cuMemAlloc_v2, c_void_p).value

pinned = made(cuda.cuMemHostAlloc, SIZE, 0)
assert cuda.standin_close_gate(side) == cuda.standin_fault(side) == 0
assert cuda.cuMemcpyDtoHAsync_v2(pinned, memory, SIZE, side) == cuda.standin_open_gates() == 0
assert cuda.cuStreamSynchronize(side) == allocate() == 710 and c_float.from_address(pinned.value).value == 0
print("result kept")
