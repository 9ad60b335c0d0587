"""Has PyTorch copy a tensor from any device, through its C interface, which lets no exception out."""

from __future__ import annotations

import struct
from collections.abc import Callable

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import Place, aside, errand_aside, function_in, make_calls
from dbgext.debugger.values.devices import CopiedView, run_copy
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import MAX_RANK, TensorView

_CPU = (0, 0)  # a device's type and index
_ANY_ADDRESS = 4096
_ARGUMENTS_OF_TO = 5  # zeros stand for False and None


def copy_to_host(process: Debuggee, impl: int, dtype_of: Callable[[int], DType]) -> CopiedView:
    def shim(name: str) -> int:
        return function_in(process, r"libtorch_cpu\.so", f"aoti_torch_{name}")

    # A device's own class of tensor may work out its sizes only when it is asked.
    handle, query = struct.pack("<Q", impl), errand_aside(process)
    answers, source = {name: query.reserve() for name in ("dim", "sizes", "dtype")}, query.data(handle)
    for name, place in answers.items():
        query.call(shim(f"get_{name}"), source, place, checked=True)
    done = make_calls(process, aside(process, query))
    rank, sizes, code = map(done.integer, answers.values())
    if done.status or rank > MAX_RANK:
        raise DbgextError("PyTorch cannot tell the tensor's shape", "copy it to the CPU in the program")
    if dtype_of(code).group > 1:
        raise DbgextError("packed values are not copied from a device", "read a .view(torch.uint8)")
    view = TensorView(
        _ANY_ADDRESS, process.memory.unpack(f"{rank}q", sizes), dtype_of(code), type_name="at::Tensor"
    )
    errand = errand_aside(process)
    target, wrapped = errand.reserve(view.size * view.dtype.size), errand.reserve()
    shape, strides = (errand.data(struct.pack(f"<{rank}q", *each)) for each in (view.shape, view.strides))
    held, stack = errand.reserve(), errand.reserve(8 * _ARGUMENTS_OF_TO)
    errand.call(shim("grad_mode_set_enabled"), False)
    errand.call(shim("new_tensor_handle"), errand.data(handle), held, checked=True)  # it may outlast the stop
    errand.call(
        shim("create_tensor_from_blob"), target, rank, shape, strides, 0, code, *_CPU, wrapped, checked=True
    )
    # Not every device can copy into a tensor that is given to it, so `to` comes first. It takes over the
    # handles on the stack, and leaves its result's there.
    for number, each in enumerate((held, wrapped)):
        errand.call(shim("new_tensor_handle"), each.value, Place(stack.offset + 8 * number), checked=True)
    errand.call(shim("call_dispatcher"), *map(errand.data, (b"aten::to\0", b"other\0")), stack, checked=True)
    errand.call(shim("copy_"), wrapped.value, stack.value, False, checked=True)
    errand.call(shim("delete_tensor_object"), stack.value)
    for each in (wrapped, held):
        errand.call(shim("delete_tensor_object"), each.value, always=True)
    return run_copy(process, errand, target, view, "PyTorch")
