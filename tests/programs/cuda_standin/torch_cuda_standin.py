"""Gives PyTorch's CPU wheel two `cuda` devices and an `nccl` backend on the stand-in driver, when imported.

It supplies what torch._C lacks, so torch.cuda's own Python code runs. The public functions are test aids.
"""

import atexit
import ctypes
import importlib
import itertools
import types
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

_library = ctypes.CDLL("libtorch_cuda.so", ctypes.RTLD_GLOBAL)
_library.standin_bound_function.restype = _library.standin_kernel.restype = c_void_p
_driver = ctypes.CDLL("libcuda.so.1")
_CUDA = int(torch._C._autograd.DeviceType.CUDA)
_CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}
_AUTO_FREE_ON_LAUNCH = 1
_pools = itertools.count(1)


def close_gate() -> None:
    """Hold up all later work of the current stream until `open_gates`."""
    _library.standin_bound_function(b"cuInit")
    _check("close_gate", _driver.standin_close_gate(_stream()))


def open_gates() -> None:
    """Let every stream that a gate holds up go on."""
    _driver.standin_open_gates()


def waits(this_thread: bool = False) -> int:
    """Return how many calls of the driver have made the host wait for a device."""
    return _driver.standin_waits(this_thread)


def fault() -> None:
    """Queue a kernel that fails, after which the device runs nothing and every call raises."""
    _library.standin_bound_function(b"cuInit")
    _check("fault", _driver.standin_fault(_stream()))


def launch(name: str, *arguments: torch.Tensor | float, blocks: int = 65536, threads: int = 1024) -> None:
    """Queue a kernel of $STANDIN_KERNELS on the current stream, past the dispatcher."""
    function, size, values = c_void_p(_library.standin_kernel(name.encode())), c_size_t(), []
    for index, argument in enumerate(arguments):
        _call("cuFuncGetParamInfo", function, c_size_t(index), None, byref(size))
        if isinstance(argument, float):
            values.append((ctypes.c_float if size.value == 4 else ctypes.c_double)(argument))
        else:
            values.append(c_uint64(argument.data_ptr() if isinstance(argument, torch.Tensor) else argument))
    parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
    _call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, _stream(), parameters, None)


def copy(to: torch.Tensor, source: torch.Tensor) -> None:
    """Queue a copy on the current stream, past the dispatcher."""
    addresses = (c_uint64(each.data_ptr()) for each in (to, source))
    _call("cuMemcpyDtoDAsync", *addresses, c_size_t(source.nbytes), _stream())


def _check(name: str, result: int) -> None:
    if result:
        error = c_char_p()
        _driver.cuGetErrorName(result, byref(error))
        raise RuntimeError(f"CUDA error: {error.value.decode()} in {name}")


def _call(name: str, *arguments: object) -> None:
    function = ctypes.CFUNCTYPE(c_int)(_library.standin_bound_function(name.encode()))
    _check(name, function(*arguments))


def _stream(device: int = -1) -> c_void_p:
    stream = c_void_p()
    _library.aoti_torch_get_current_cuda_stream(device, byref(stream))
    return stream


def _is_capturing() -> bool:
    status = c_int()
    _call("cuStreamIsCapturing", _stream(), byref(status))
    return bool(status.value)


def _exchange_device(device: int) -> int:
    return torch._C._accelerator_exchangeDevice(device) if device >= 0 else -1


class _Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def synchronize(self) -> None:
        with torch.cuda.device(self.device):
            _call("cuStreamSynchronize", c_void_p(self.stream_id))


class _Event(torch.Event):
    def __new__(cls, enable_timing, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def elapsed_time(self, end) -> float:
        milliseconds = ctypes.c_float()
        _call("cuEventElapsedTime", byref(milliseconds), c_void_p(self.event_id), c_void_p(end.event_id))
        return milliseconds.value


class _Graph:
    """Makes the driver's calls in the order of ATen/cuda/CUDAGraph.cpp."""

    def __new__(cls, keep_graph=False):
        self = super().__new__(cls)
        self._keeps_graph, self._graph, self._executable = keep_graph, c_void_p(), c_void_p()
        return self

    def capture_begin(self, pool, capture_error_mode) -> None:
        self._stream, self._pool = _stream(), pool or (next(_pools), 0)
        if not self._stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        _library.standin_count_capture(1)
        _call("cuStreamBeginCapture", self._stream, _CAPTURE_MODES[capture_error_mode])
        _call("cuStreamGetCaptureInfo", self._stream, byref(c_int()), byref(c_uint64()), None, None, None)

    def capture_end(self) -> None:
        _call("cuStreamEndCapture", self._stream, byref(self._graph))
        _library.standin_count_capture(-1)
        _call("cuGraphGetNodes", self._graph, None, byref(c_size_t()))
        if not self._keeps_graph:
            _Graph.instantiate(self)
            _call("cuGraphDestroy", self._graph)
            self._graph = c_void_p()

    def instantiate(self) -> None:
        _call(
            "cuGraphInstantiateWithFlags",
            byref(self._executable),
            self._graph,
            c_uint64(_AUTO_FREE_ON_LAUNCH),
        )

    def replay(self) -> None:
        if not self._executable:
            _Graph.instantiate(self)
        _call("cuGraphLaunch", self._executable, _stream())

    def reset(self) -> None:
        if self._graph:
            _call("cuGraphDestroy", self._graph)
        if self._executable:
            _call("cuGraphExecDestroy", self._executable)
        self._graph, self._executable = c_void_p(), c_void_p()

    def pool(self) -> tuple[int, int]:
        return self._pool

    def raw_cuda_graph(self) -> int:
        return self._graph.value

    def raw_cuda_graph_exec(self) -> int:
        return self._executable.value


def _with_nccl(make_group):
    def make(size, rank, ranks, backend, *arguments, **options):
        if backend != "nccl":
            return make_group(size, rank, ranks, backend, *arguments, **options)
        group, store = make_group(size, rank, ranks, "cpu:gloo", *arguments, **options)
        if store is not None:
            _library.standin_add_nccl(group.group_name.encode())
            groups.pg_map[group] = (backend, store)
        return group, store

    groups = torch.distributed.distributed_c10d._world
    return make


def _install() -> None:
    _library.standin_install()
    core, cuda = torch._C, torch.cuda
    vars(core).update(
        _CudaStreamBase=_Stream,
        _CudaEventBase=_Event,
        _CUDAGraph=_Graph,
        _graph_pool_handle=lambda: (0, next(_pools)),
        _cuda_init=lambda: None,
        _cuda_getDeviceCount=lambda: 2,
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_getDevice=core._accelerator_getDeviceIndex,
        _cuda_setDevice=core._accelerator_setDeviceIndex,
        _cuda_getCurrentRawStream=lambda device: _stream(device).value or 0,
        _cuda_getCurrentStream=lambda device: (_stream(device).value or 0, device, _CUDA),
        _cuda_getDefaultStream=lambda device: (0, device, _CUDA),
        _cuda_setStream=lambda **identity: core._accelerator_setStream(torch.Stream(**identity)),
        _cuda_isCurrentStreamCapturing=_is_capturing,
        _cuda_synchronize=lambda: _call("cuCtxSynchronize"),
        _cuda_sleep=lambda cycles: launch("spin_kernel", cycles),
        _cuda_emptyCache=lambda: None,
        _host_emptyCache=lambda: None,
    )
    # Their classes were derived from placeholders.
    for module in map(importlib.reload, (cuda.streams, cuda.graphs)):
        vars(cuda).update({name: value for name, value in vars(module).items() if name in cuda.__all__})
    del cuda.Stream.__new__  # it asks how the wheel was built
    properties = types.SimpleNamespace(
        name="Stand-in GPU", major=9, minor=0, multi_processor_count=2, total_memory=16 << 30
    )
    generators = (torch.Generator(), torch.Generator())
    for device, generator in enumerate(generators):
        _library.standin_set_generator(device, c_void_p(generator._cdata))
    vars(cuda).update(
        _cudart=_library,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _device_count_nvml=lambda: -1,
        _get_device_properties=lambda device: properties,
        default_generators=generators,
    )
    c10d = torch.distributed.distributed_c10d
    c10d._new_process_group_helper = _with_nccl(c10d._new_process_group_helper)
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    atexit.register(_library.standin_stop)


_install()
