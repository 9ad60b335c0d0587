"""Repeats: writes the lines of a call that goes just as an earlier one did, at a tenth of the cost.

It decides nothing. The lines are those that the recorder made of the earlier call, with new numbers in them.
It takes a call only if each input is exactly the latest output of some call, or a weight that the recorder
has described as it is now, and if nothing is written in place. What such calls made is kept in a journal,
which the recorder gets only when it needs that memory's history for some other call.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Hashable
from typing import NamedTuple

from dbgext.capture.calls import Call, Label, Operand
from dbgext.capture.regions import fingerprint
from dbgext.capture.sources.shim.channel import Event
from dbgext.capture.sources.shim.lines import Lines, RecordTemplate, with_holes
from dbgext.capture.sources.shim.measurements import REPORTED, Reported
from dbgext.capture.sources.shim.writer import Writer
from dbgext.runs.lines import encode_line
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runtimes.torch.autograd import ForwardOperators
from dbgext.runtimes.torch.effects import Effects
from dbgext.runtimes.torch.shim.calls import Layout

_MOST_TEMPLATES = 1 << 14
_MOST_STORAGES = 1 << 15
_MOST_VIEWS = 256  # of one storage
_MOST_TENSORS = 32  # of one call
_LONGEST_KEY = 4096
# An event's type and length, the call's number, a node, the number of tensors, and `threw`.
_HEAD = struct.Struct("<IIQqII")
_PLACE = struct.Struct("<3Q")  # of a Reported: its address, handle and epoch
_PLACE_AND_COUNTS = struct.Struct("<3Q40x2q")  # and its numbers of NaN and Inf
_BYTES_HEAD = 32
_NO_BYTES = memoryview(b"")
_BYTES, _ENTER, _LEAVE = int(Event.BYTES), int(Event.ENTER), int(Event.LEAVE)


class Seen(NamedTuple):
    layout: Layout | None
    reported: Reported
    operand: Operand


class _Output(NamedTuple):
    layout: Layout
    alias_of: int | None  # the input whose storage it lies in
    record: RecordTemplate
    labels: tuple[Label, ...]


class _Template(NamedTuple):
    call: Call
    # For each input: where it is in the event, its layout, the text before and after its producer, its slot,
    # and its parameter and role.
    # A Python number is part of the line, and is left out here.
    inputs: list[tuple[int, Layout, str, str, int, tuple[str | None, str | None]]]
    outputs: list[_Output]
    line: str


class _Storage:
    __slots__ = ("edges", "epoch", "era", "first", "journal", "made")

    def __init__(self, epoch: int, era: int | None = None, first: Layout | None = None) -> None:
        self.epoch = epoch
        self.era = era  # in which `made` holds
        self.first = first  # the layout of the call that allocated it, if nothing has written it since
        self.made: dict[Hashable, int] = {}  # by handle and layout, or by the layout for any other handle
        self.edges: dict[Hashable, str] = {}  # as the recorder wrote them for the present values
        self.journal: list[tuple[Call, _Output, int, int]] = []  # with a handle and a seq

    def aliased(self, handle: int, layout: Layout, seq: int) -> None:
        self.made[handle, layout] = seq
        if self.first is not None and layout != self.first:
            self.made[layout] = seq
        self.edges.clear()


def _takes_a_view(storage: _Storage, era: int) -> bool:
    return storage.era == era and len(storage.made) < _MOST_VIEWS and len(storage.journal) < _MOST_VIEWS


def _naming(given: Input) -> tuple[str | None, str | None]:
    return given.parameter, given.role


def _around_the_producer(given: Input) -> tuple[str, str]:
    plain = Input(
        given.slot,
        parameter=given.parameter,
        role=given.role,
        shape=given.shape,
        dtype=given.dtype,
        strides=given.strides,
    )
    before, _, after = encode_line(plain.to_json()).decode().rstrip().partition("null")
    return before, after


def _template(
    call: Call,
    operator: Operator,
    records: list[Record],
    inputs: list[Seen],
    outputs: list[Seen],
) -> _Template:
    places, edges, addresses = [], list[object](), []
    for number, ((layout, reported, found), given) in enumerate(zip(inputs, operator.inputs)):
        assert layout
        edges.append(given.to_json() if found.is_foreign else "\0s")
        if not found.is_foreign:
            offset = _HEAD.size + number * REPORTED.size
            places.append((offset, layout, *_around_the_producer(given), given.slot, _naming(given)))
            addresses.append(reported.address)
    made = []
    for (layout, reported, found), record in zip(outputs, records):
        assert layout and found.view
        alias_of = addresses.index(reported.address) if found.is_alias else None
        made.append(_Output(layout, alias_of, RecordTemplate(record, found.view), found.labels))
    holes = {"call": "\0d", "step": "\0d", "inputs": edges, "outputs": ["\0d"] * len(made)}
    kept = dataclasses.replace(call, inputs=list, outputs=list, model_inputs=list, results=list)
    return _Template(kept, places, made, with_holes({**operator.to_json(), **holes}))


class Repeats:
    def __init__(self, writer: Writer, effects: Effects, forward: ForwardOperators) -> None:
        self._writer, self._recorder, self._memory = writer, writer.recorder, writer.process.memory
        self._effects = effects
        self._forward = forward
        self._options = options = writer.options
        self._is_on = not (options.inputs or options.depth or options.max_ops or options.replace_from)
        # What earlier steps made is described when it is read, since their records may be dropped.
        self._describes_older = options.limits.keep_steps is not None and not options.limits.is_a_watch
        self._lines = Lines(writer)
        self.flush = self._lines.flush
        self._templates: dict[Hashable, _Template | None] = {}  # None for a call that has been seen once
        self._node_classes: dict[bytes, str] = {}
        self._storages: dict[int, _Storage] = {}
        self._step = self._era = 0
        self._models = (0, 0)
        self._recorder.recording.remembered["repeats"] = lambda: [
            edge for storage in self._storages.values() for edge in storage.edges.values()
        ]

    def new_step(self, step: int) -> None:
        self._step = step
        self._era += self._describes_older

    def check_models(self, structures: int, weight_walks: int) -> None:
        """The first counts changes of scopes, and the second of the weights' names."""
        if structures != self._models[0]:
            self._templates.clear()
        if weight_walks != self._models[1]:
            self._era += 1
            for storage in self._storages.values():
                storage.edges.clear()
        self._models = structures, weight_walks

    def catch_up(self, address: int, epoch: int | None) -> None:
        """Tells the recorder what has been made in a storage that it is about to look at."""
        storage = self._storages.get(address)
        if storage and storage.journal and storage.epoch == epoch:
            for call, output, handle, seq in storage.journal:
                found = Operand(
                    0, output.layout.at(address), handle=handle, is_alias=output.alias_of is not None
                )
                self._recorder.flow.output(call, found, seq, self._memory)
            storage.journal.clear()

    def catch_up_on(self, operands: list[Operand]) -> list[Operand]:
        """For a step's inputs and results, which the recorder may give new records."""
        for view in (each.view for each in operands if each.view and each.view.size):
            self.catch_up(view.address, fingerprint(self._memory, *view.byte_range()))
            self._storages.pop(view.address, None)
        return operands

    def forget(self, operands: list[Operand]) -> None:
        """For the tensors of a call that is not given to `learn`, once their journals have been read."""
        for view in (each.view for each in operands if each.view):
            self._storages.pop(view.address, None)

    def _keep(self, address: int, storage: _Storage) -> _Storage:
        storages = self._storages
        if storages.pop(address, None) is None and len(storages) >= _MOST_STORAGES:
            for oldest in list(storages)[: _MOST_STORAGES // 2]:
                del storages[oldest]
        storages[address] = storage
        return storage

    def _learn_input(self, seen: Seen, given: Input) -> None:
        layout, (address, handle, epoch, *_), found = seen
        may_change = given.hash is None and (
            self._describes_older or (given.producer is None and not self._options.limits.is_a_watch)
        )
        if layout and epoch and not (may_change or found.is_foreign) and given.written_as is None:
            storage = self._storages.get(address)
            if storage is None or storage.epoch != epoch:
                storage = self._keep(address, _Storage(epoch))
            if storage.era != self._era and len(storage.edges) < _MOST_VIEWS:
                edge = encode_line(given.to_json())[:-1].decode()
                storage.edges[handle, layout, given.slot, _naming(given)] = edge

    def _learn_output(self, call: Call, seen: Seen, record: Record | None, given: set[int]) -> bool:
        """Returns whether a repeat of the call could have handled it."""
        layout, (address, handle, epoch, *_), found = seen
        storage = self._storages.get(address)
        is_sound = (
            record is not None
            and record.min is not None
            and not (call.displays or self._effects.follows(address))
        )
        if not (is_sound and record and layout):
            self._storages.pop(address, None)
            return False
        if not found.is_alias:
            is_new = address not in given
            self._keep(address, _Storage(epoch, self._era, layout if is_new else None)).made[layout] = (
                record.seq
            )
            given.add(address)
        elif storage and storage.epoch == epoch and len(storage.made) < _MOST_VIEWS:
            storage.aliased(handle, layout, record.seq)
        else:
            self._storages.pop(address, None)
        is_watched = self._options.stop_on and layout.dtype == "float16"  # for values close to its limit
        return bool(found.is_alias or is_new) and not (record.nan or record.inf or is_watched)

    def learn(
        self,
        call: Call,
        keys: tuple[bytes, bytes] | None,
        node_class: str,
        inputs: list[Seen],
        outputs: list[Seen],
    ) -> None:
        """After the recorder has handled a call. `keys` are of its entry and exit, if it may be repeated."""
        if not self._is_on:
            return
        latest = self._recorder.latest
        if latest is None or len(latest[1]) != len(outputs) or call.origin.phase == "setup":
            for each in outputs:
                self._storages.pop(each.reported.address, None)
            return
        operator, records = latest
        for each, given in zip(inputs, operator.inputs):
            self._learn_input(each, given)
        addresses = {each.reported.address for each in inputs}
        handled = [self._learn_output(call, *each, addresses) for each in zip(outputs, records)]
        are_plain = all(
            layout and (layout.number is not None) == found.is_foreign for layout, _, found in inputs
        )
        if not (keys and all(handled) and are_plain and len(inputs) + len(outputs) <= _MOST_TENSORS):
            return
        if len(keys[0]) > _LONGEST_KEY:
            return
        key = (*keys, call.origin.forward)
        if key not in self._templates:
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
                self._node_classes.clear()
            self._templates[key] = None
        elif self._templates[key] is None:
            self._templates[key] = _template(call, operator, records, inputs, outputs)
            self._node_classes[keys[0]] = node_class

    def take(self, start: int, end: int) -> int:
        """Handles events for as long as they are repeats, and says where it stopped."""
        if not self._templates:
            return start
        queue, templates, storages = self._writer.channel.queue, self._templates, self._storages
        era, step, follows, whole = self._era, self._step, self._effects.follows, memoryview(queue)
        add_record, operators = self._lines.add, self._lines.operators
        read_head, read_place, size = _HEAD.unpack_from, _PLACE.unpack_from, REPORTED.size
        while start < end:
            kind, length, number, node, count, _ = read_head(queue, start)
            entry_end = middle = start + length
            if kind != _ENTER or middle == end:
                return start
            kind, length, same_number, made_node, made_count, threw = read_head(queue, middle)
            sent = []
            while kind == _BYTES and middle + length < end:  # an output's values
                sent.append(middle + _BYTES_HEAD)
                middle += length
                kind, length, same_number, made_node, made_count, threw = read_head(queue, middle)
            if kind != _LEAVE or same_number != number or threw:
                return start
            entry, forward = queue[start + _HEAD.size + count * size : entry_end], None
            if node >= 0 and (node_class := self._node_classes.get(entry)):
                forward = self._forward.of_number(node_class, node, step)
            at = middle + _HEAD.size
            template = templates.get((entry, queue[at + made_count * size : middle + length], forward))
            if template is None or (sent and len(sent) != made_count):
                return start
            call, inputs, outputs, line = template
            holes: list[object] = [number, step]
            addresses = []
            for offset, layout, before, after, slot, naming in inputs:
                address, handle, epoch = read_place(queue, start + offset)
                storage = storages.get(address)
                if storage is None or storage.epoch != epoch:
                    return start
                if storage.era == era:
                    producer = storage.made.get((handle, layout), storage.made.get(layout))
                    edge = None if producer is None else f"{before}{producer}{after}"
                else:
                    edge = storage.edges.get((handle, layout, slot, naming))
                if not edge:
                    return start
                holes.append(edge)
                addresses.append(address)
            found = []
            for output in outputs:
                address, handle, epoch, nan, inf = _PLACE_AND_COUNTS.unpack_from(queue, at)
                if output.alias_of is None:
                    if address in addresses or follows(address):
                        return start
                    addresses.append(address)
                elif address != addresses[output.alias_of] or not _takes_a_view(storages[address], era):
                    return start
                if nan or inf:
                    return start
                found.append((output, address, handle, epoch, at))
                at += size
            for output, address, handle, epoch, at in found:
                data = whole[(first := sent.pop(0)) : first + output.record.span] if sent else _NO_BYTES
                seq = add_record(output.record, at, step, number, data)
                if output.alias_of is None:
                    storage = self._keep(address, _Storage(epoch, era, output.layout))
                    storage.made[output.layout] = seq
                else:
                    storage = storages[address]
                    storage.aliased(handle, output.layout, seq)
                storage.journal.append((call, output, handle, seq))
                holes.append(seq)
                if output.labels:
                    self._lines.results.append([label.of(seq, step) for label in output.labels])
            operators.append(line % tuple(holes))
            if made_node >= 0:
                self._forward.made_nodes(call, made_node, step)
            start = middle + length
        return start
