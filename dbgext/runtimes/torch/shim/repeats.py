"""Repeats: finds the calls among PyTorch's events that a template may write."""

from __future__ import annotations

from dbgext.capture.calls import Forward
from dbgext.capture.sources.shim.wire import BYTES, CALL, TENSOR, Event, Reported
from dbgext.capture.sources.shim.writer import Writer
from dbgext.capture.templates.calls import CallTemplates
from dbgext.runtimes.torch.autograd import ForwardOperators
from dbgext.runtimes.torch.effects import Effects
from dbgext.runtimes.torch.shim.calls import Slot

_LONGEST_KEY = 4096
_MOST_NODE_CLASSES = 1 << 14
_BYTES, _ENTER, _LEAVE = int(Event.BYTES), int(Event.ENTER), int(Event.LEAVE)


def _followed(tensors: list[tuple[Slot, Reported]]) -> list[Reported]:
    """Return them with no epoch for those that the shim could not lay out."""
    return [each if slot.layout else each._replace(epoch=0) for slot, each in tensors]


class Repeats:
    def __init__(self, writer: Writer, effects: Effects, forward: ForwardOperators) -> None:
        self._queue, self._forward = writer.channel.queue, forward
        self.templates = CallTemplates(
            writer.recorder, writer.options, writer.process.memory, writer.lines, effects.follows
        )
        self._node_classes: dict[bytes, str] = {}  # in the backward pass, by the text of an entry
        self._models = (0, 0)

    def check_models(self, structures: int, weight_walks: int) -> None:
        """The first counts changes of scopes, and the second of the weights' names."""
        if structures != self._models[0]:
            self.templates.clear()
        if weight_walks != self._models[1]:
            self.templates.storages.forget_edges()
        self._models = structures, weight_walks

    def learn(
        self,
        key: tuple[bytes, bytes, Forward | None] | None,
        node_class: str,
        inputs: list[tuple[Slot, Reported]],
        outputs: list[tuple[Slot, Reported]],
    ) -> None:
        """Note a call. If it may be repeated, `key` has what follows the tensors in its two events."""
        if key and (len(key[0]) > _LONGEST_KEY or not all(slot.layout for slot, _ in inputs)):
            key = None
        if key and node_class:
            if len(self._node_classes) >= _MOST_NODE_CLASSES:
                self._node_classes.clear()
                self.templates.clear()
            self._node_classes[key[0]] = node_class
        self.templates.learn(key, _followed(inputs), _followed(outputs))

    def take(self, start: int, end: int, step: int) -> int:
        """Handle events for as long as they are repeats, and return where that stopped."""
        queue, write, read = self._queue, self.templates.write, CALL.read
        head, size = CALL.size, TENSOR.size
        while start < end:
            kind, length, number, node, count, _ = read(queue, start)
            entry_end = middle = start + length
            if kind != _ENTER or middle == end:
                break
            kind, length, same_number, made_node, made_count, threw = read(queue, middle)
            values = []
            while kind == _BYTES and middle + length < end:
                values.append(middle + BYTES.size)
                middle += length
                kind, length, same_number, made_node, made_count, threw = read(queue, middle)
            if kind != _LEAVE or same_number != number or threw or (values and len(values) != made_count):
                break
            entry, forward = queue[start + head + count * size : entry_end], None
            if node >= 0 and (node_class := self._node_classes.get(entry)):
                forward = self._forward.of_number(node_class, node, step)
            key = entry, queue[middle + head + made_count * size : middle + length], forward
            if (call := write(key, step, number, start + head, middle + head, values)) is None:
                break
            if made_node >= 0:
                self._forward.made_nodes(call, made_node, step)
            start = middle + length
        return start
