"""The weights that ggml repacks for the CPU, as they were given to it."""

from __future__ import annotations

import contextlib

from dbgext.capture.calls import Operand
from dbgext.capture.originals import Originals
from dbgext.native.process import Process
from dbgext.native.stack import argument
from dbgext.native.threads import ThreadState
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml import Node
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

SET_TENSOR = r"_ZL\d+ggml_backend_(cpu_repack|cpu_aarch64|amx)_buffer_set_tensorP.*"


class RepackedWeights:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._originals = Originals(process)
        self._views: dict[int, tuple[Node, TensorView | None]] = {}  # by the address of the packed data

    def setting(self, thread: ThreadState) -> bool:
        """On entry to a repacking buffer's set_tensor."""
        tensor, data, offset, size = (argument(self._process, thread, n) for n in (1, 2, 3, 4))
        with contextlib.suppress(DbgextError):
            node = ggml.read_node(self._process, tensor)
            self._views.pop(node.data, None)
            view = ggml.node_view(self._process, node._replace(data=data, buffer=0))
            if offset == 0 and view.byte_range() == (data, data + size):
                self._views[node.data] = node, self._originals.keep(view)
        return False

    def operand(self, slot: int, node: Node) -> Operand | None:
        given, view = self._views.get(node.data, (node, None))
        if view is None or not node.extra or (given.type, given.sizes) != (node.type, node.sizes):
            return None
        return Operand(slot, view, node.name or None, memory=self._originals)
