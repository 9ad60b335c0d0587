"""OperandReader: an operator's tensors, read with as few requests to the process as can be."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Sequence

from dbgext.capture.calls import Operand, unreadable
from dbgext.native.facts import facts_for
from dbgext.native.process import Process
from dbgext.runtimes import torch
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.view import TensorView

_MOST_REMEMBERED = 4096


class OperandReader:
    """A program makes the same tensors in the same places again and again, so each header is decoded once."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._views: dict[tuple[bytes, bytes], tuple[TensorView, bool]] = {}
        self.reads_cuda = False  # a shim can, once it has met a GPU

    @functools.cached_property
    def _layouts(self) -> tuple[struct.Struct, slice]:
        return torch.header_layouts(facts_for(self._process, torch.SCHEMA))

    def _header(self, impl: int) -> tuple[bytes, bytes]:
        """All that decides a tensor's view, up to the rank that a TensorImpl holds in itself."""
        memory, (layout, in_storage) = self._process.memory, self._layouts
        storage, geometry = layout.unpack(memory.read(impl, layout.size))
        return geometry, memory.read(storage + in_storage.start, in_storage.stop - in_storage.start)

    def _decode(self, tensor: int, found: tuple[int, str] | None) -> tuple[TensorView, bool]:
        key = None
        if found and found[1] == "c10::TensorImpl":
            with contextlib.suppress(UnreadableMemory):
                key = self._header(found[0])
        if key in self._views:
            return self._views[key]
        view = torch.tensor_view(self._process, tensor, found, self.reads_cuda)
        view.check_extent()
        decoded = view, bool(found and not view.shape and torch.is_wrapped_number(self._process, found[0]))
        if key and len(view.shape) <= torch.INLINE_RANK:
            if len(self._views) >= _MOST_REMEMBERED:
                self._views.clear()
            self._views[key] = decoded
        return decoded

    def one(self, slot: int, tensor: int, parameter: str | None = None) -> Operand:
        found = torch.find_impl(self._process, tensor)
        impl = found[0] if found else None
        try:
            view, is_number = self._decode(tensor, found)
        except torch.NoData:
            return Operand(slot, None, uninitialized=True, parameter=parameter, handle=impl)
        except DbgextError as error:
            return unreadable(slot, error)._replace(parameter=parameter, handle=impl)
        device = torch.gpu_of(self._process, impl) if self.reads_cuda and impl else None
        return Operand(slot, view, parameter=parameter, handle=impl, is_foreign=is_number, device=device)

    def all(self, tensors: Sequence[tuple[str | None, int | None]]) -> list[Operand]:
        """Those that are absent or undefined are left out, but keep their slots."""
        found = [self.one(slot, at, name) for slot, (name, at) in enumerate(tensors) if at is not None]
        return [each for each in found if each.error_code != torch.Undefined.code]
