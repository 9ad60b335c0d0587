"""Which values are in the NCHWc layout, which ONNX Runtime's tensors do not say of themselves.

The optimiser turns convolutions and pools into nodes of its own domain, pads their channels to whole blocks,
and lets ordinary element-wise nodes run on the blocked memory until a ReorderOutput.
"""

from __future__ import annotations

import array
import collections
import re
import struct
from dataclasses import replace

from dbgext.native.elf import PT_LOAD
from dbgext.native.process import Module, Process
from dbgext.runtimes.onnxruntime import value_view
from dbgext.runtimes.onnxruntime.graph import Argument, Graph, Node
from dbgext.support.errors import DbgextError
from dbgext.tensor.layouts import with_layout
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

DOMAIN = "com.microsoft.nchwc"
_REORDER_CHANNELS = (24, 16)  # in the ReorderOutput kernel of later and earlier releases; then channels_last
_FILTER, _SUM = 1, 3  # a convolution's inputs
_READ_ALIGNMENT = 4  # a blocked convolution takes only a multiple of this many channels
_BLOCK_AND_ALIGNMENT = re.compile(rb"[\x08\x10]\0\0\0[\x20\x40]\0\0\0")


def block_size(process: Process, module: Module) -> int:
    """MLAS chooses it for the CPU, and keeps it beside its buffer alignment, after a table of kernels."""
    sizes = set()
    for segment in module.segments:
        if segment.type == PT_LOAD and segment.size > segment.file_size:
            data = process.memory.read(module.bias + segment.address, segment.size)
            for found in _BLOCK_AND_ALIGNMENT.finditer(data, max(segment.file_size, 64)):
                before = struct.unpack_from("<8Q", data, found.start() - 64)
                if sum(module.start <= word < module.end for word in before) >= 4:
                    sizes.add(found[0][0])
    if len(sizes) != 1:
        raise DbgextError("the size of this build's NCHWc blocks cannot be found")
    return sizes.pop()


class Blocks:
    """For one execution of a graph."""

    def __init__(self, graph: Graph, block: int) -> None:
        self._graph = graph
        self._block = block
        self._users: dict[int, list[Node]] = collections.defaultdict(list)
        self._makers: dict[int, Node] = {}  # of the blocked values
        self._padding: dict[int, int] = {}
        nodes = graph.nodes()
        for node in nodes:
            for each in node.inputs:
                self._users[each.value].append(node)
        waiting = [node for node in nodes if node.domain == DOMAIN]
        while waiting:
            node = waiting.pop()
            for each in [] if _is(node, "ReorderOutput") else node.outputs:
                if each.value not in self._makers:
                    self._makers[each.value] = node
                    waiting += self._users[each.value]

    def _raw(self, argument: Argument) -> TensorView:
        return value_view(self._graph.process, self._graph.value(argument.value))

    def _mixes_channels(self, node: Node) -> bool:
        """Any convolution but a depthwise one."""
        return _is(node, "Conv") and (
            node.inputs[0].value not in self._makers or self._raw(node.inputs[_FILTER]).shape[1] > 1
        )

    def _kept_inputs(self, node: Node) -> list[int]:
        """The blocked inputs that have the same channels as the output."""
        inputs = (
            [each for each in node.inputs if each.slot == _SUM] if self._mixes_channels(node) else node.inputs
        )
        return [] if node.op == "Concat" else [each.value for each in inputs if each.value in self._makers]

    def _same_channels(self, value: int) -> set[int]:
        group, waiting = set(), [value]
        while waiting:
            if (value := waiting.pop()) not in group and value in self._makers:
                group.add(value)
                waiting += self._kept_inputs(self._makers[value])
                users = (node for node in self._users[value] if value in self._kept_inputs(node))
                waiting += [each.value for node in users for each in node.outputs]
        return group

    def _lanes_with_weights(self, node: Node, axis: int) -> int:
        """How many channels of the last block a filter writes (axis 0) or reads (axis 1)."""
        block, memory, weights = self._block, self._graph.process.memory, self._raw(node.inputs[_FILTER])
        outputs, inputs, height, width = weights.shape
        per_block = 4 * block * inputs * height * width
        if axis == 0:
            spans = [(weights.address + (outputs // block - 1) * per_block, per_block)]
        else:
            length = 4 * block * block * height * width
            spans = [
                (weights.address + (n + 1) * per_block - length, length) for n in range(outputs // block)
            ]
        values = array.array("I", b"".join(memory.read(*span) for span in spans))
        for lane in reversed(range(block)):
            starts, step = (
                ([lane], block) if axis == 0 else (range(lane * block, (lane + 1) * block), block**2)
            )
            if any(any(values[start::step]) for start in starts):
                return lane + 1
        return 0

    def _padding_dropped_by(self, node: Node, padded: int) -> int:
        for offset in _REORDER_CHANNELS:
            channels, is_last = self._graph.process.memory.unpack("qQ", node.kernel + offset)
            if 0 <= padded - channels < self._block and channels and is_last < 2:
                return int(padded - channels)
        raise DbgextError("this build's ReorderOutput has no known count of channels")

    def _find_padding(self, group: set[int], padded: int) -> int:
        makers = [self._makers[value] for value in group]
        users = [(node, value) for value in group for node in self._users[value]]
        if any(node.op == "Concat" for node in [*makers, *(node for node, _ in users)]):
            return 0  # only whole blocks are joined
        for node, _ in users:
            if _is(node, "ReorderOutput"):
                return self._padding_dropped_by(node, padded)
        # Between two convolutions the count is kept nowhere, but padding has no weights on either side.
        lanes = [self._lanes_with_weights(node, 0) for node in makers if self._mixes_channels(node)]
        readers = [
            node for node, value in users if self._mixes_channels(node) and node.inputs[0].value == value
        ]
        lanes += [self._lanes_with_weights(node, 1) for node in readers]
        if not any(lanes):
            return 0
        return (self._block - max(lanes)) // _READ_ALIGNMENT * _READ_ALIGNMENT

    def _padding_of(self, node: Node, value: int, padded: int) -> int:
        if value not in self._padding:
            group = self._same_channels(value)
            if _is(node, "ReorderInput") and (size := self._raw(node.outputs[0]).size):
                padding = padded - self._raw(node.inputs[0]).size * padded // size
            else:
                padding = self._find_padding(group, padded)
            self._padding.update(dict.fromkeys(group, padding))
        return self._padding[value]

    def logical(self, node: Node, argument: Argument, view: TensorView) -> TensorView:
        """The view of one of a node's inputs or outputs in NCHW order, or of its filter in OIHW order."""
        block = self._block
        if _is(node, "Conv") and argument == node.inputs[_FILTER]:
            is_doubly_blocked = node.inputs[0].value in self._makers and view.shape[1] > 1
            return with_layout(view, f"OIhw{block}i{block}o" if is_doubly_blocked else f"Oihw{block}o")
        if argument.value not in self._makers:
            return view
        shape = view.shape
        if len(shape) == 5 and shape[4] == block:  # reshaped, so that a broadcast works on the blocks
            shape = (shape[0], shape[1] * block, shape[2], shape[3])
        if len(shape) != 4 or shape[1] % block or view.dtype.kind != "float":
            raise DbgextError(f"{node.op} uses the NCHWc layout in a way that is not known")
        padding = self._padding_of(node, argument.value, shape[1])
        blocked = with_layout(replace(view, shape=shape, strides=()), f"nChw{block}c")
        return replace(blocked, shape=(shape[0], shape[1] - padding, *shape[2:]))

    def agrees_with(self, node: Node) -> bool:
        """Whether a reorder that has just run has the same values on both sides, which checks the layout."""
        if not (_is(node, "ReorderInput") or _is(node, "ReorderOutput")):
            return True
        sides = (node.inputs[0], node.outputs[0])
        blocked, plain = (
            self.logical(node, each, self._raw(each))
            for each in (sides if node.op == "ReorderOutput" else sides[::-1])
        )
        if not plain.size:
            return True

        def first_row(view: TensorView) -> bytes:
            return ViewTensor(view.sliced((0, slice(None), 0)), self._graph.process.memory).read().tobytes()

        arrangements = (replace(plain, shape=blocked.shape, strides=()), with_layout(blocked, "nhwc"))
        return plain.size == blocked.size and any(
            first_row(replace(each, address=plain.address)) == first_row(blocked) for each in arrangements
        )


def _is(node: Node, op: str) -> bool:
    return node.op == op and node.domain == DOMAIN
