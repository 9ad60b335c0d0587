"""Effects: what a call of one of PyTorch's operators did to memory. Every recorder of PyTorch shares it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dbgext.capture.calls import REBINDS, Call, Operand, Origin
from dbgext.capture.unwritten import Unwritten
from dbgext.capture.weight_names import WeightNames
from dbgext.runs.aten_kinds import plain_name
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch import operators
from dbgext.runtimes.torch.scatters import marker_for
from dbgext.runtimes.torch.schemas import OperatorSchema
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_FILLED_OUTSIDE_AN_OPERATOR = ("lift_fresh", "set_")
_RESIZES = ("resize_", "resize_as_")
_PASS_ON = ("detach", "detach_", "to", "contiguous", "alias", "resolve_conj", "resolve_neg")
_HANDS_OVER_TO_NUMPY = "resolve_neg"  # the last operator of Tensor.numpy()
# In torch.tensor(), just before lift_fresh. Whether the data differs from what lay there before is chance.
FINISHES_A_LITERAL = "to.device"


def takes_in_data(op: str, origin: Origin) -> bool:
    """Return whether it is no news that an operator's input was written past the dispatcher."""
    return origin.phase == "setup" or plain_name(op) in _FILLED_OUTSIDE_AN_OPERATOR


def set_outputs(call: Call, outputs: list[Operand]) -> None:
    """Give a call its settled outputs. One that has an input's handle and is no mere view has changed it."""
    written = {each.handle: each.slot for each in outputs if each.is_alias is False}
    given = [each for each in (*call.inputs(), *call.destinations) if not each.is_foreign]
    call.outputs = lambda: outputs
    call.written_as = {each.slot: written[each.handle] for each in given if each.handle in written}


class Effects:
    """Operands need their `parameter`, and a `handle` such as the address of their TensorImpl."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._unwritten = Unwritten(memory)
        self.weights = WeightNames()

    def began(self, call: Call, schema: OperatorSchema, inputs: list[Operand]) -> list[Operand]:
        """Completes a call that has its `arguments`, and gives its inputs as they are to be recorded."""
        call.arguments.pop("generator", None)  # it has no value to compare, and a debugger often loses it
        call.arguments.pop("process_group", None)
        call.kind = operators.kind_of(schema, call.arguments)
        is_bookkeeping = call.origin.phase == "setup" and call.kind is Kind.ALLOCATION
        call.is_view = (
            schema.may_return_a_view or operators.writes_nothing(schema, call.arguments) or is_bookkeeping
        )
        call.passes_on = plain_name(call.op) in _PASS_ON
        if call.op == "lift_fresh":
            return [each._replace(is_foreign=True) for each in inputs]
        for each in inputs:
            if each.is_foreign and each.view and each.parameter:  # a Python number, as in `x * 0.5`
                call.arguments[each.parameter] = ViewTensor(each.view, self._memory).read().item()
        scratch, _ = operators.scratch_of(call.op)
        inputs = [
            each._replace(view=None, is_foreign=True)
            if each.parameter in scratch
            else self.described(each, call.op)
            for each in inputs
        ]
        if call.op == FINISHES_A_LITERAL:
            return [each._replace(is_foreign=each.is_foreign or each.uninitialized) for each in inputs]
        return inputs

    def follows(self, address: int) -> bool:
        """Whether a storage there holds a weight, or is not fully written."""
        return self.weights.has_weight_at(address) or self._unwritten.has_buffer_at(address)

    def described(self, found: Operand, op: str = "") -> Operand:
        if found.view is None or found.is_foreign:
            return found
        if name := self.weights.name_of(found.view):
            found = found._replace(is_weight=True, weight_name=name)
        return self._unwritten.marked(found, looks=op != FINISHES_A_LITERAL)

    def changed_inputs(self, call: Call, schema: OperatorSchema, inputs: list[Operand]) -> list[Operand]:
        """Those that the call writes. Any that it does not return are further outputs."""
        names = operators.written_parameters(schema, call.arguments)
        return [each for each in inputs if (each.parameter or "").partition("[")[0] in names] if names else []

    def replaced_inputs(self, call: Call, schema: OperatorSchema, inputs: list[Operand]) -> list[Operand]:
        """Return those that get new values, in their own memory or in another tensor's."""
        return inputs[:1] if call.op == REBINDS else self.changed_inputs(call, schema, inputs)

    def ended(
        self, call: Call, schema: OperatorSchema, inputs: list[Operand], outputs: list[Operand]
    ) -> list[Operand]:
        """Settles the call's kind, and gives its outputs as they are to be recorded."""
        given = {
            each.view.address for each in inputs if each.view and (each.uninitialized or not each.is_foreign)
        }
        changed = {each.handle for each in self.changed_inputs(call, schema, inputs)}
        settled, (_, scratch) = [], operators.scratch_of(call.op)
        for each in outputs:
            if each.slot in scratch:
                each = each._replace(uninitialized=True)
            if view := each.view:
                is_new = view.address not in given
                each = each._replace(is_alias=not is_new and each.handle not in changed)
                if view.size:
                    self._note(call, view, inputs, is_new, bool(each.is_alias))
            settled.append(self._unwritten.marked(each, looks=call.op != FINISHES_A_LITERAL))
        if call.kind in (Kind.VIEW, Kind.COPY) and settled:
            self._settle_move(call, inputs, settled[0])
        return settled

    def _note(
        self, call: Call, view: TensorView, inputs: list[Operand], is_new: bool, is_alias: bool
    ) -> None:
        """What `empty` makes is uninitialised, and so is each view of it, until something writes there."""
        name, unwritten = plain_name(call.op), self._unwritten
        if is_new:
            self.weights.reused(view)
        if call.kind is Kind.ALLOCATION:
            unwritten.allocated(view)
        elif name in _RESIZES and is_new:
            unwritten.allocated(view)
            before = inputs[0].view if inputs and not inputs[0].uninitialized else None
            if before and before.size and before.is_dense:
                unwritten.written(TensorView(view.address, (before.size,), view.dtype, offset=before.offset))
        elif is_new or name in _FILLED_OUTSIDE_AN_OPERATOR or name == _HANDS_OVER_TO_NUMPY:
            unwritten.forget(view)
        elif not is_alias and view in unwritten:
            unwritten.written(view, self._marker(call, inputs))

    def _marker(self, call: Call, inputs: list[Operand]) -> Callable[[Any], None] | None:
        tensors = {each.parameter or "": ViewTensor(each.view, self._memory) for each in inputs if each.view}
        return marker_for(plain_name(call.op), call.arguments, tensors)

    def _settle_move(self, call: Call, inputs: list[Operand], output: Operand) -> None:
        source = next((each for each in inputs if each.parameter == "src"), inputs[0] if inputs else None)
        if not (output.view and source and source.view) or plain_name(call.op) in (
            "set_",
            *_RESIZES,
        ):
            return
        if output.is_alias or not output.view.size:
            call.kind = call.kind if "train" in call.arguments or not output.is_alias else Kind.VIEW
        else:
            call.kind = Kind.COPY if source.view.dtype == output.view.dtype else Kind.CAST
