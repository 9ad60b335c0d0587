"""A device for PyTorch that needs no GPU, registered as any vendor's would be.

As on a GPU, its tensors are strided views of storages whose addresses cannot be read, and its backward pass
runs on a thread of its own. The CPU's kernels do its arithmetic.
"""

import atexit
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("remote")
DEVICE, CPU_KERNEL = torch.device("remote:0"), torch.DispatchKeySet(torch.DispatchKey.CPU)
UNREADABLE = 1 << 60
aten, storage_at = torch.ops.aten, torch._C._construct_storage_from_data_pointer
allocations = []


def empty_strided(size, stride, dtype=None, **_):
    allocations.append(real := torch.empty_strided(size, stride, dtype=dtype).untyped_storage())
    tensor = torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
    storage = storage_at(real.data_ptr() + UNREADABLE, DEVICE, real.nbytes())
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, 0, size, stride)


def empty(size, dtype=None, **_):
    return empty_strided(size, torch.empty(size).stride(), dtype)


def on_host(given):
    if isinstance(given, torch.device):
        return torch.device("cpu")
    if not isinstance(given, torch.Tensor) or given.is_cpu:
        return given
    storage = given.untyped_storage()
    real = storage_at(storage.data_ptr() - UNREADABLE, torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=given.dtype).set_(real, given.storage_offset(), given.shape, given.stride())


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def compute(op, *arguments, **named):
    results = op(*tree_map(on_host, arguments), **tree_map(on_host, named))
    if op._schema.is_mutable:
        written = [each for each in named.values() if isinstance(each, torch.Tensor)] or arguments[:1]
        return written[0] if len(written) == 1 else tuple(written)
    return tree_map_only(torch.Tensor, lambda each: copy_from(each, empty(each.shape, each.dtype)), results)


@atexit.register
def wait_for_the_backward_thread():
    """It frees Python's objects after `backward` has returned, and aborts if Python ends first."""
    while any("(pt_autograd_0) R" in each.read_text() for each in Path("/proc/self/task").glob("*/stat")):
        time.sleep(0.001)


kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for name, kernel in {
    "empty.memory_format": empty,
    "empty_strided": empty_strided,
    "_copy_from": copy_from,
}.items():
    kernels.impl(name, kernel, "PrivateUse1")
for view in (aten.view.default, aten.as_strided.default, aten._reshape_alias.default):
    kernels.impl(view, lambda *given, view=view: view.redispatch(CPU_KERNEL, *given), "PrivateUse1")
others.fallback(compute, "PrivateUse1")
