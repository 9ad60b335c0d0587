"""The weights that kernels pack for themselves while a session loads, after which the originals are freed."""

from __future__ import annotations

import collections
import contextlib
import itertools

from dbgext.capture.calls import Operand
from dbgext.capture.originals import Originals
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.process import Module, Process
from dbgext.native.rtti import vtables
from dbgext.native.stack import argument
from dbgext.runtimes import onnxruntime
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_KERNEL = "N11onnxruntime8OpKernelE"
_AFTER_COMPUTE = 3  # a vtable slot
_MANY = 8


class PackedWeights:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._originals = Originals(process)
        self._views: dict[tuple[int, int, int], TensorView | None] = {}

    def hook(self, feed: OperatorFeed, module: Module) -> list[Breakpoint]:
        """PrePack's slot moves between releases. It is the first after Compute that many kernels override."""
        columns = list(itertools.zip_longest(*vtables(module, _KERNEL).values()))[_AFTER_COMPUTE:]
        counts = (collections.Counter(filter(None, column)) for column in columns)
        methods = next((each for each in counts if len(each) > _MANY), collections.Counter())
        # The commonest is the inherited one, which packs nothing.
        return [feed.break_at(address, self._packing) for address, _ in methods.most_common()[1:]]

    def _key(self, kernel: int, slot: int) -> tuple[int, int, int]:
        """With the class, since a later session's kernel may get the same address."""
        return kernel, self._process.memory.pointer(kernel), slot

    def _packing(self, thread: Thread) -> bool:
        kernel, tensor, slot = (argument(self._process, thread, n) for n in (1, 2, 3))  # after the result
        with contextlib.suppress(DbgextError):
            key = self._key(kernel, slot & 0xFFFFFFFF)
            self._views[key] = None
            self._views[key] = self._originals.keep(onnxruntime.view(self._process, tensor))
        return False

    def operand(self, kernel: int, slot: int) -> Operand:
        if view := self._views.get(self._key(kernel, slot)):
            return Operand(slot, view, memory=self._originals)
        return Operand(slot, None, error="ONNX Runtime has packed these weights and freed the original")
