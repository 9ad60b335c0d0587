"""Tensors in a device's memory, which only the program itself can copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import Errand, Place, errand_aside, function_in, run_aside
from dbgext.support.errors import ON_DEVICE, DbgextError
from dbgext.tensor.memory import BufferMemory, Memory
from dbgext.tensor.view import TensorView

CUDA_DRIVER = r"libcuda\.so"
_CONTEXT, _DEVICE_ORDINAL = 1, 9  # CUpointer_attribute


@dataclass(frozen=True)
class CopiedView(TensorView):
    """It lies in a copy that dbgext holds."""

    memory: Memory = field(default_factory=lambda: BufferMemory(b""))
    copier: str = ""


def run_copy(process: Debuggee, errand: Errand, target: Place, view: TensorView, copier: str) -> CopiedView:
    """Runs an errand that puts the view's range of bytes at `target`."""
    low, high = view.byte_range()
    with run_aside(process, errand) as (base, status):
        if status:
            raise DbgextError(
                f"{copier} could not copy the tensor (error {status})", "check the tensor and its shape"
            )
        held = memoryview(bytearray(high - low))
        process.memory.read_into(base + target.offset, held)
    place = {each.name: getattr(view, each.name) for each in fields(TensorView)}
    return CopiedView(**place, memory=BufferMemory(held, low), copier=copier)


def copy_from_cuda(process: Debuggee, view: TensorView) -> CopiedView:
    """Waits for all the work of the pointer's context."""
    if process.module_named(CUDA_DRIVER) is None:
        raise DbgextError(
            "the tensor is in GPU memory, and the program has not loaded CUDA's driver",
            "copy it to the CPU first",
        )

    def driver(name: str) -> int:
        return function_in(process, CUDA_DRIVER, name)

    view.check_extent()
    (low, high), query = view.byte_range(), errand_aside(process)
    answers = {attribute: query.reserve() for attribute in (_CONTEXT, _DEVICE_ORDINAL)}
    for attribute, place in answers.items():
        query.call(driver("cuPointerGetAttribute"), place, attribute, low, checked=True)
    with run_aside(process, query) as (base, status):
        owner, device = (process.memory.pointer(base + place.offset) for place in answers.values())
    if status:
        raise DbgextError(
            f"{low:#x} is neither the program's memory nor CUDA's (error {status})",
            "the pointer may be dangling",
        )
    errand = errand_aside(process)
    context, target = errand.data(owner.to_bytes(8, "little")), errand.reserve(high - low)
    if not owner:  # memory from a pool, or mapped by hand, belongs to no context
        errand.call(driver("cuDevicePrimaryCtxRetain"), context, device, checked=True)
    errand.call(driver("cuCtxSetCurrent"), context.value, checked=True)
    errand.call(driver("cuCtxSynchronize"), checked=True)
    errand.call(driver("cuMemcpyDtoH_v2"), target, low, high - low, checked=True)
    if not owner:
        errand.call(driver("cuDevicePrimaryCtxRelease_v2"), device, always=True)
    return run_copy(process, errand, target, view, "CUDA's driver")


class OnDevice(DbgextError):
    """Raised in place of a view. `copy` calls into the process, which only a command may do."""

    code = ON_DEVICE

    def __init__(self, device: str, copy: Callable[[Debuggee], CopiedView]) -> None:
        super().__init__(
            f"the tensor is in {device} memory", "`tensor-print TENSOR` and `tensor-dump TENSOR` copy it"
        )
        self.copy = copy


def on_cuda(view: TensorView) -> OnDevice:
    return OnDevice("CUDA", lambda process: copy_from_cuda(process, view))
