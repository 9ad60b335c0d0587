"""Updates: follows each optimiser step from its first operator to its last write of a parameter."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Optional

from dbgext.capture.calls import REBINDS, Call, Operand, Trained
from dbgext.capture.dataflow import DataFlow
from dbgext.capture.recording import Recording
from dbgext.capture.records import ResultCopy
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.updates import KNOWN_OPTIMISERS, RUNNING, UNNAMED, Parameter
from dbgext.runs.weights import KEPT_WHOLE_UP_TO
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_Copy = Callable[[Operand, bool], Optional[ResultCopy]]  # the second says whether its values are needed


def _checksum(found: Operand, memory: Memory) -> str | None:
    from dbgext.tensor.checksum import Checksum  # a program should start without waiting for NumPy

    if found.measured or not found.view:
        return found.measured and found.measured.checksum
    tensor, checksum = ViewTensor(found.view, found.memory or memory), Checksum()
    for box in tensor.tiles(in_order=True):
        checksum.add(tensor.read(box))
    return str(checksum)


def _holds_the_same(one: TensorView, other: TensorView) -> bool:
    is_laid_alike = (one.shape, one.strides) == (other.shape, other.strides) or (
        one.is_dense and other.is_dense
    )
    return one.byte_range() == other.byte_range() and is_laid_alike


def _with_masters(parameters: Sequence[Trained]) -> list[Trained]:
    """Return a model's parameters if the optimiser holds just as many elements, which no model has."""

    def size(some: list[Trained]) -> int:
        return sum(each.weight.view.size for each in some if each.weight and each.weight.view)

    models = [each for each in parameters if each.gradient and each.settings is None]
    return models if size(models) == size([one for one in parameters if one.name.startswith(UNNAMED)]) else []


def _is_recoverable(view: TensorView, trained: Trained) -> bool:
    """Return whether a large weight's first values follow from its next ones, by a known formula."""
    is_whole = not (trained.is_shard or trained.shape or trained.parts)
    is_known = is_whole and (trained.settings or {}).get("optimizer") in KNOWN_OPTIMISERS
    return is_known and view.dtype.name == "float32" and view.size > KEPT_WHOLE_UP_TO


def _adds_a_gradient(call: Call) -> bool:
    return call.origin.phase == "backward" and call.op.startswith(("add_", "accumulate"))


@dataclass
class _Open:
    line: Parameter
    view: TensorView | None = None
    checksum_before: str | None = None


class _CarriedGradients:
    """Tells which gradients were added to one that an update had used. Both are known by their seqs."""

    def __init__(self) -> None:
        self._seqs: dict[str, int | None] = {}  # of the one that each parameter's last update used
        self._used: dict[int | None, str] = {}  # the same the other way round
        self._carried: set[int | None] = set()

    def __contains__(self, seq: object) -> bool:
        return seq in self._used or seq in self._carried

    def use(self, name: str, seq: int | None) -> bool:
        """Note the gradient that an update gets, and return whether it was carried over."""
        self._used.pop(self._seqs.get(name), None)
        self._seqs[name], is_carried = seq, seq in self._carried
        self._used.update({} if seq is None else {seq: name})
        self._carried.discard(seq)
        return is_carried

    def look_before(self, call: Call, first: Input, found: Operand, memory: Memory) -> None:
        """Forget a gradient that holds only zeros. Paddle clears one unseen, which samples may not show."""
        if first.producer in self._used and _adds_a_gradient(call) and found.view:
            tensor = ViewTensor(found.view, found.memory or memory)
            with contextlib.suppress(DbgextError):  # a shim may have gone on
                if not any(tensor.read(box).any() for box in tensor.tiles()):
                    self.use(self._used[first.producer], None)

    def written(self, call: Call, operator: Operator, records: Sequence[Record], is_in_update: bool) -> None:
        """Follow an operator that works in place. A fused optimiser writes the gradients that it uses."""
        seqs = {each.slot: each.seq for each in records if each.min or each.max}
        for given in (each for each in operator.inputs if each.written_as is not None):
            seq = seqs.get(given.written_as or 0)
            if given.producer in self._carried or (_adds_a_gradient(call) and given.producer in self._used):
                self._carried.discard(given.producer)
                self._carried.update([] if seq is None else [seq])
            elif given.producer in self._used and is_in_update and call.kind is Kind.ELEMENTWISE:
                self.use(self._used[given.producer], seq)


class Updates:
    """An update takes in every optimiser that runs before the next step, or before the next backward pass."""

    def __init__(self, recording: Recording, flow: DataFlow, is_a_watch: bool) -> None:
        self._recording, self._flow, self._is_a_watch = recording, flow, is_a_watch
        self.backward_calls = 0  # it rises with each backward pass
        self._calls_before = self._count = self._step = self._start = 0
        self._open: dict[str, _Open] = {}
        self._by_address: dict[int, list[_Open]] = collections.defaultdict(list)
        self._shapes: set[tuple[int, ...]] = set()  # of the parameters that an optimiser is updating
        self._latest: dict[str, Parameter] = {}
        self._carried = _CarriedGradients()
        # A runtime whose tensors never change sets these two before each call.
        self.replacements: dict[Hashable, str] = {}  # the parameter that an output becomes, by its identity
        self.is_in_optimiser = False

    def begin(self, call: Call, memory: Memory, copy: _Copy) -> None:
        """Take in the parameters as an optimiser finds them. `copy` gives a tensor a record of its own."""
        held = (self._open.get(each.name) for each in call.trained if each.settings is not None)
        if self.backward_calls != self._calls_before and any(each and each.view for each in held):
            self.close()
        if not self._open:
            self._step, self._start = call.step, self._recording.next_seq
        self._calls_before = self.backward_calls
        for each in call.trained:
            if each.name not in self._open:
                self._open[each.name] = _Open(self._new_line(call, each))
            if each.settings is not None:
                self._hold(self._open[each.name], each, memory, copy)
        for each in _with_masters(call.trained):
            self._open[each.name].line.has_master = True
            self._use(self._open[each.name].line, each.gradient, memory)

    def _use(self, line: Parameter, gradient: Operand | None, memory: Memory) -> None:
        if gradient and self._carried.use(line.name, self._flow.edge(gradient, memory).producer):
            line.is_carried = True

    def _new_line(self, call: Call, trained: Trained) -> Parameter:
        source = call.origin.called_from or call.origin.source
        line = Parameter(self._count, self._step, self._start, trained.name, source)
        if latest := self._latest.get(trained.name):
            for name in RUNNING:
                setattr(line, name, getattr(latest, name))
        line.is_frozen, line.has_gradient = trained.is_frozen or None, bool(trained.gradient) or None
        line.is_shard, line.shape, line.parts = trained.is_shard or None, trained.shape, trained.parts
        return line

    def _record_of(self, found: Operand, memory: Memory, copy: _Copy, is_needed: bool = True) -> int | None:
        seq = self._flow.holder(found, memory)
        lacks_values = is_needed and self._recording.keeps_values and self._recording.is_unstored(seq)
        if (seq is not None and seq >= self._flow.kept_from and not lacks_values) or self._is_a_watch:
            return seq
        made = copy(found, is_needed)
        return made and made.record.seq

    def _hold(self, opened: _Open, trained: Trained, memory: Memory, copy: _Copy) -> None:
        line, weight, gradient = opened.line, trained.weight, trained.gradient
        line.settings = trained.settings
        if gradient is None or weight is None:
            return
        line.has_gradient, line.gradient = True, self._record_of(gradient, memory, copy)
        self._use(line, gradient, memory)
        if opened.view is None and weight.view:
            left = self._latest.get(line.name, line).after
            if left is None or self._flow.edge(weight, memory).producer != left:
                line.checksum = _checksum(weight, memory)
            opened.checksum_before, line.first_checksum = line.checksum, line.first_checksum or line.checksum
            is_needed = line.name in self._latest or not _is_recoverable(weight.view, trained)
            line.before = line.after = self._record_of(weight, memory, copy, is_needed)
            line.dtype = weight.view.dtype.name
            self._place(opened, weight.view)

    def _place(self, opened: _Open, view: TensorView) -> None:
        opened.view = view
        self._by_address[view.address].append(opened)
        self._shapes.update([view.shape] if opened.line.settings else [])

    def _overlapping(self, view: TensorView | None) -> list[_Open]:
        if view is None or view.address not in self._by_address:
            return []
        low, high = view.byte_range()
        spans = ((each, each.view.byte_range()) for each in self._by_address[view.address] if each.view)
        return [each for each, (start, end) in spans if start < high and low < end]

    @property
    def shapes_updated(self) -> int:
        return len(self._shapes)

    def is_temporary(self, call: Call, inputs: Sequence[Input], output: Operand) -> bool:
        """Return whether an output is an optimiser's state, or a stage on the way to a new weight."""
        if output.identity in self.replacements or self.is_in_optimiser:
            return output.identity not in self.replacements
        is_outside = call.origin.phase == "forward" and not call.origin.scope
        if not (output.view and output.view.shape in self._shapes and (is_outside or call.trained)):
            return False
        is_scaled = "mul_" in call.op and sum(bool(each.shape) for each in inputs) <= len(call.written_as)
        is_written = output.slot in call.written_as.values() and bool(self._overlapping(output.view))
        return is_scaled or not is_written  # a weight's decay comes before its step

    def operator_entered(self, call: Call, inputs: list[Operand], edges: list[Input], memory: Memory) -> None:
        if inputs and self._count:
            self._carried.look_before(call, edges[0], inputs[0], memory)

    def count_backward(self, call: Call) -> None:
        # An optimiser may run in a hook of the backward pass. Paddle's gradients have no labels to count.
        self.backward_calls += not self._open or "_grad" in call.op

    def follows(self, address: int, producer: object) -> bool:
        """Return whether it must see a write to a tensor that lies there, and that this record made."""
        return address in self._by_address or producer in self._carried

    def operator_left(
        self, call: Call, operator: Operator, outputs: Sequence[tuple[Operand, Record]], memory: Memory
    ) -> None:
        if call.origin.phase == "backward":
            self.count_backward(call)
        if call.written_as:
            self._carried.written(call, operator, [record for _, record in outputs], bool(self._open))
        for found, record in outputs if self.replacements else ():
            if opened := self._open.get(self.replacements.get(found.identity, "")):
                opened.line.is_written, opened.line.after = True, record.seq
                opened.line.checksum = record.checksum
        if not self._by_address or call.origin.phase == "setup":
            return
        for found, record in outputs if call.written_as else ():
            for each in self._overlapping(found.view) if found.slot in call.written_as.values() else ():
                is_whole = found.view and each.view and _holds_the_same(found.view, each.view)
                each.line.is_written, each.line.after = True, record.seq if is_whole else None
                each.line.checksum = _checksum(found, memory) if is_whole else None
        if call.op == REBINDS and call.origin.phase == "forward":
            (old, new), given = (each.view for each in call.inputs()), operator.inputs[1]
            if new is None or new == old:
                return
            for each in self._overlapping(old):
                each.line.is_written, each.line.checksum = True, None
                each.line.after = None if given.is_part or given.also_from else given.producer
                self._place(each, new)

    def is_over(self, step: int) -> bool:
        """Return whether an update is open that an operator of this step ends."""
        return bool(self._open) and step != self._step

    def close(self) -> None:
        """Write the update that is open, if one is."""
        opened, self._open = self._open, {}
        self._by_address.clear()
        self._shapes.clear()
        for each in opened.values():
            line = self._latest[each.line.name] = each.line
            line.gradients += bool(line.has_gradient)
            line.writes += bool(line.is_written and (line.settings or {}).get("lr") != 0)
            line.changes += bool(line.is_written and (line.checksum or "") != each.checksum_before)
        if opened:
            self._count += 1
            self._recording.add_update([each.line for each in opened.values()])
