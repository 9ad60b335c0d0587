"""Training: finds gradients and updates in the flow of data, since JAX has no optimiser's step to hook.

An update is the sum of a differentiated weight and something that was computed from a gradient of its shape.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand, Trained
from dbgext.runs.graph import COMPILED_RESULT

_MOST_TENSORS = 1 << 16
_SUMS = ("add", "add_any")


class _Gradient(NamedTuple):
    tensor: Operand
    step: int
    is_received: bool = False  # an optimiser has read it, so what follows is no gradient any more


def _shape(tensor: Operand) -> tuple[int, ...] | None:
    return tensor.view.shape if tensor.view else None


class Training:
    def __init__(self) -> None:
        self._gradients: OrderedDict[Hashable, _Gradient] = OrderedDict()  # that each tensor is computed from
        self._updated: OrderedDict[Hashable, str] = OrderedDict()  # the weight that each tensor replaces
        self._differentiated: set[str] = set()

    def is_gradient(self, identity: Hashable) -> bool:
        return identity in self._gradients and self._gradients[identity].tensor.identity == identity

    def named(self, tensor: Operand) -> Operand:
        """Correct what the agent took for a weight by its place among the arguments."""
        if name := self._updated.get(tensor.identity):
            return tensor._replace(is_weight=True, weight_name=tensor.weight_name or name)
        return (
            tensor._replace(is_weight=False, weight_name=None)
            if self.is_gradient(tensor.identity)
            else tensor
        )

    def note_differentiated(self, inputs: list[Operand]) -> None:
        self._differentiated.update(each.weight_name.partition("[")[0] for each in inputs if each.weight_name)

    def _update(self, call: Call, inputs: list[Operand], output: Operand) -> Trained | None:
        for weight, change in (inputs, inputs[::-1]) if call.op in ("add", "sub") else ():
            gradient = self._gradients.get(change.identity)
            is_trained = weight.weight_name in self._differentiated and _shape(weight) == _shape(output)
            if is_trained and gradient and gradient.step == call.step and _shape(change) == _shape(output):
                return Trained(weight.weight_name or "", weight, gradient.tensor, settings={})
        return None

    def _gradient_behind(
        self, call: Call, inputs: list[Operand], output: Operand, in_optimiser: bool
    ) -> _Gradient | None:
        itself = _Gradient(output._replace(is_gone=True), call.step)
        if call.origin.phase == "backward":
            return itself
        alike = [
            each for each in inputs if each.identity in self._gradients and _shape(each) == _shape(output)
        ]
        if not alike:
            return None
        given = max(alike, key=lambda each: self._gradients[each.identity].step)
        found = self._gradients[given.identity]
        if found.is_received:
            return found
        if in_optimiser:
            return _Gradient(given._replace(is_gone=True), call.step, True)
        is_passed_on = call.op == COMPILED_RESULT or (call.op in _SUMS and len(alike) == 2)
        if is_passed_on and all(self.is_gradient(each.identity) for each in alike):
            return itself
        return found._replace(step=call.step) if self.is_gradient(given.identity) else found

    def follow(
        self, call: Call, inputs: list[Operand], outputs: list[Operand], in_optimiser: bool
    ) -> dict[Hashable, str]:
        """Fill in the call's `trained`. Return the weight that each output replaces, by its identity."""
        replacements: dict[Hashable, str] = {}
        for output in outputs:
            is_forward = call.origin.phase == "forward"
            update = self._update(call, inputs, output) if is_forward and len(inputs) == 2 else None
            call.trained = [update] if update else ()
            passed_on = self._updated.get(inputs[0].identity) if call.op == COMPILED_RESULT else None
            if name := update.name if update else passed_on:
                replacements[output.identity] = self._updated[output.identity] = name
            elif gradient := self._gradient_behind(call, inputs, output, in_optimiser):
                self._gradients[output.identity] = gradient
        for table in (self._gradients, self._updated):
            while len(table) > _MOST_TENSORS:
                table.popitem(last=False)
        return replacements
