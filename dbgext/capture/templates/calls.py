"""CallTemplates: writes single calls that go just as earlier ones did, at a tenth of the recorder's cost.

It takes a call only if `Storages` has the edge of each input, and each output is finite and lies as before:
in new memory, in an input that it views, or in one that it overwrites.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from dbgext.capture.calls import Call, Label, Operand
from dbgext.capture.options import RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.capture.records import RecordedCall
from dbgext.capture.sources.shim.wire import TENSOR, Reported
from dbgext.capture.templates.lines import WHOLE_EDGE, Lines, RecordTemplate, edge_of, operator_template
from dbgext.capture.templates.storages import Made, Storages, layout_of
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.tensor.memory import Memory

_MOST_TEMPLATES = 1 << 14
_MOST_TENSORS = 32  # of one call
_read_input = TENSOR.only("address", "handle", "epoch").unpack_from
_read_output = TENSOR.only("address", "handle", "epoch", "nan", "inf").unpack_from


class _Output(NamedTuple):
    made: Made
    record: RecordTemplate
    given: int | None  # the input whose storage it lies in
    labels: tuple[Label, ...]


class _Template(NamedTuple):
    call: Call
    inputs: list[tuple[int, str]]  # each one's offset and layout; a Python number is part of the line
    outputs: list[_Output]
    line: str


class CallTemplates:
    def __init__(
        self,
        recorder: Recorder,
        options: RecordOptions,
        memory: Memory,
        lines: Lines,
        is_special: Callable[[int], bool],
    ) -> None:
        """`is_special` tells the addresses of storages whose outputs the runtime must see for itself."""
        self._recorder, self._options, self._lines, self._is_special = recorder, options, lines, is_special
        self._is_on = not (options.inputs or options.depth or options.max_ops or options.replace_from)
        # What earlier steps made is described when it is read, since their records may be dropped.
        self._describes_older = options.limits.keep_steps is not None and not options.limits.is_a_watch
        self._templates: dict[Hashable, _Template] = {}
        self.storages = Storages(recorder, memory)

    def new_step(self) -> None:
        if self._describes_older:
            self.storages.age()

    def clear(self) -> None:
        self._templates.clear()

    def _note_input(self, found: Operand, reported: Reported, given: Input) -> None:
        may_change = given.hash is None and (
            self._describes_older or (given.producer is None and not self._options.limits.is_a_watch)
        )
        if (
            found.view
            and reported.epoch
            and not (may_change or found.is_foreign)
            and given.written_as is None
        ):
            address, handle, epoch = reported[:3]
            self.storages.note_edge(address, epoch, handle, layout_of(found.view), edge_of(given))

    def _note_output(
        self, call: Call, found: Operand, reported: Reported, record: Record, earlier: list[int]
    ) -> Made | None:
        """Return None if a repeat could not have handled it. `earlier` are the call's other storages."""
        address, handle, epoch = reported[:3]
        if not (found.view and epoch) or record.min is None or call.displays or self._is_special(address):
            self.storages.forget([address])
            return None
        is_alias = bool(found.is_alias)
        made = Made(call, found.view, layout_of(found.view), is_alias, not is_alias and address in earlier)
        self.storages.note_output(made, address, epoch, handle, record.seq)
        is_watched = self._options.stop_on and record.dtype == "float16"  # for values close to its limit
        return None if record.nan or record.inf or is_watched else made

    def learn(self, key: Hashable | None, inputs: Sequence[Reported], outputs: Sequence[Reported]) -> None:
        """Take note of the call that the recorder has just handled.

        Calls with the same `key` must differ only in where their tensors lie and what those hold. It is None
        for one that cannot be repeated. A tensor whose storage cannot be followed has the epoch 0.
        """
        recorded = self._recorder.latest
        if not self._is_on:
            return
        if not recorded or len(recorded.outputs) != len(outputs) or recorded.call.origin.phase == "setup":
            self.storages.forget(each.address for each in outputs)
            return
        for each in zip(recorded.inputs, inputs, recorded.operator.inputs):
            self._note_input(*each)
        call = dataclasses.replace(recorded.call, inputs=list, outputs=list, model_inputs=list, results=list)
        addresses, made = [each.address for each in inputs], []
        for (found, record), reported in zip(recorded.outputs, outputs):
            made.append(self._note_output(call, found, reported, record, addresses))
            addresses.append(reported.address)
        key = key and (key, self._recorder.selection)
        if key and key not in self._templates and all(made) and len(addresses) <= _MOST_TENSORS:
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
            if template := self._template(call, recorded, addresses, list(filter(None, made))):
                self._templates[key] = template

    def _template(
        self, call: Call, recorded: RecordedCall, addresses: list[int], made: list[Made]
    ) -> _Template | None:
        """`addresses` are those of its inputs, and then those of its outputs."""
        read = [(n, each.view) for n, each in enumerate(recorded.inputs) if each.view and not each.is_foreign]
        inputs = [(number * TENSOR.size, layout_of(view)) for number, view in read]
        storages, outputs = [addresses[number] for number, _ in read], []
        for each, (found, record), address in zip(made, recorded.outputs, addresses[len(recorded.inputs) :]):
            given = storages.index(address) if address in storages else None
            if given is None and (each.is_alias or each.is_in_place):
                return None
            is_same_tensor = (
                given is not None and storages.count(address) == 1 and inputs[given][1] == each.layout
            )
            if each.is_in_place and (call.is_view or not is_same_tensor):
                return None
            outputs.append(_Output(each, self._lines.record_template(record, each.view), given, found.labels))
        holes = [() if each.is_foreign else WHOLE_EDGE for each in recorded.inputs]
        return _Template(call, inputs, outputs, operator_template(recorded.operator, holes))

    def write(
        self, key: Hashable, step: int, number: int, inputs_at: int, outputs_at: int, values: list[int]
    ) -> Call | None:
        """Write a call if it is a repeat, and return the one that it repeats.

        The last three are offsets in the buffer of `Lines`: of the first TENSOR among its inputs and among
        its outputs, and of the bytes of each output, if those were sent.
        """
        template = self._templates.get((key, self._recorder.selection))
        if template is None:
            return None
        call, inputs, outputs, line = template
        lines, storages, buffer = self._lines, self.storages, self._lines.buffer
        edges, addresses, handles = [], [], []
        for offset, layout in inputs:
            address, handle, epoch = _read_input(buffer, inputs_at + offset)
            if (edge := storages.edge(address, epoch, handle, layout)) is None:
                return None
            edges.append(edge)
            addresses.append(address)
            handles.append(handle)
        places = []
        for made, _, given, _ in outputs:
            address, handle, epoch, nan, inf = _read_output(buffer, outputs_at)
            if nan or inf:
                return None
            if given is None:
                if address in addresses or self._is_special(address):
                    return None
                addresses.append(address)
            elif (
                address != addresses[given]
                or not storages.takes_more(address)
                or (
                    made.is_in_place
                    and (
                        handle != handles[given]
                        or addresses.count(address) > 1
                        or self._is_special(address)
                        or self._recorder.updates.follows(address, edges[given])
                    )
                )
            ):
                return None
            places.append((address, epoch, handle, outputs_at))
            outputs_at += TENSOR.size
        for (made, record, _, labels), (address, epoch, handle, at) in zip(outputs, places):
            seq = lines.add_record(record, step, number, at, values.pop(0) if values else 0)
            if storage := storages.note_output(made, address, epoch, handle, seq):
                storage.journal.append((made, handle, seq))
            edges.append(seq)
            if labels:
                lines.results.append([label.of(seq, step) for label in labels])
        lines.operators.append(line % (number, step, *edges))
        if call.origin.phase == "backward":
            self._recorder.updates.count_backward(call)
        return call
