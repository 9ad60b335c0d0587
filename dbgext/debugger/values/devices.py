"""Tensors in a device's memory, which only the program itself can copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import Errand, Place, aside, make_calls
from dbgext.debugger.values.cuda import CUDA_DRIVER, copies_of, owners_of
from dbgext.support.errors import ON_DEVICE, DbgextError
from dbgext.tensor.memory import BufferMemory, Memory
from dbgext.tensor.view import TensorView

_CUDA = "CUDA's driver"


@dataclass(frozen=True)
class CopiedView(TensorView):
    """It lies in a copy that dbgext holds."""

    memory: Memory = field(default_factory=lambda: BufferMemory(b""))
    copier: str = ""


def _copied(view: TensorView, memory: Memory, copier: str) -> CopiedView:
    place = {each.name: getattr(view, each.name) for each in fields(TensorView)}
    return CopiedView(**place, memory=memory, copier=copier)


def run_copy(process: Debuggee, errand: Errand, target: Place, view: TensorView, copier: str) -> CopiedView:
    """Runs an errand that puts the view's range of bytes at `target`."""
    (low, high), done = view.byte_range(), make_calls(process, aside(process, errand))
    if done.status:
        raise DbgextError(
            f"{copier} could not copy the tensor (error {done.status})", "check the tensor and its shape"
        )
    return _copied(view, BufferMemory(done.contents(target, high - low), low), copier)


def copy_from_cuda(process: Debuggee, view: TensorView) -> CopiedView:
    """Waits for all the work of the pointer's context."""
    if process.module_named(CUDA_DRIVER) is None:
        raise DbgextError(
            "the tensor is in GPU memory, and the program has not loaded CUDA's driver",
            "copy it to the CPU first",
        )
    view.check_extent()
    if not view.size:
        return _copied(view, BufferMemory(b""), _CUDA)
    low, high = view.byte_range()
    (owner,) = make_calls(process, owners_of(process, [low]))
    if owner is None:
        raise DbgextError(
            f"{low:#x} is neither the program's memory nor CUDA's", "the pointer may be dangling"
        )
    (copy,) = make_calls(process, copies_of(process, owner, [(low, high)]))
    if isinstance(copy, DbgextError):
        raise copy
    return _copied(view, copy, _CUDA)


class OnDevice(DbgextError):
    """Raised in place of a view. `copy` calls into the process, which only a command may do."""

    code = ON_DEVICE

    def __init__(self, device: str, copy: Callable[[Debuggee], CopiedView]) -> None:
        super().__init__(
            f"the tensor is in {device} memory", "`tensor-print TENSOR` and `tensor-dump TENSOR` copy it"
        )
        self.copy = copy


class OnCuda(OnDevice):
    """`view` returns where the tensor lies on the GPU."""

    def __init__(self, view: Callable[[], TensorView]) -> None:
        super().__init__("CUDA", lambda process: copy_from_cuda(process, view()))
        self.view = view


def on_cuda(view: TensorView) -> OnCuda:
    return OnCuda(lambda: view)
