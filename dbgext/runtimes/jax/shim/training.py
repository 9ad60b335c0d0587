"""Training: finds gradients and updates in the flow of data, since JAX has no optimiser's step to hook.

An update is the sum of a differentiated weight and something that was computed from a gradient of its shape.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand, Trained
from dbgext.runs.graph import COMPILED_RESULT
from dbgext.tensor.source import ViewTensor

_MOST_TENSORS = 1 << 16
_SUMS = ("add", "add_any")
_PREPARING = ("div", "max", "min", "clamp", "select_n", "convert_element_type")


class _Gradient(NamedTuple):
    tensor: Operand
    step: int
    is_received: bool = False  # an optimiser has read it, so what follows is no gradient any more
    is_prepared: bool = False  # the tensor is a mean or a clip of it, and the gradient of whatever reads it


def _shape(tensor: Operand) -> tuple[int, ...] | None:
    return tensor.view.shape if tensor.view else None


def _is_a_number(tensor: Operand) -> bool:
    return bool(tensor.view and tensor.view.size == 1)


def _is_zero(tensor: Operand) -> bool:
    view, memory = tensor.view, tensor.memory
    return bool(view and memory and not view.shape and not ViewTensor(view, memory).read().any())


class Training:
    def __init__(self) -> None:
        self._gradients: OrderedDict[Hashable, _Gradient] = OrderedDict()  # that each tensor is computed from
        self._updated: OrderedDict[Hashable, str] = OrderedDict()  # the weight that each tensor replaces
        self._norms: OrderedDict[Hashable, None] = OrderedDict()  # numbers that are computed from gradients
        self._differentiated: set[str] = set()

    def is_gradient(self, identity: Hashable) -> bool:
        return identity in self._gradients and self._gradients[identity].tensor.identity == identity

    def _is_before_the_optimiser(self, tensor: Operand) -> bool:
        return self.is_gradient(tensor.identity) or self._gradients[tensor.identity].is_prepared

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

    def _prepares(self, call: Call, others: list[Operand]) -> bool:
        """Return whether it averages, clips or converts gradients, by `others`. No optimiser does that."""
        if call.op == "mul":
            return any(each.identity in self._norms for each in others)
        return call.op in _PREPARING and all(map(_is_a_number, others))

    def _gradient_behind(
        self, call: Call, inputs: list[Operand], output: Operand, optax: str | None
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
        if found.is_received:  # `MultiSteps` takes a step for each micro-batch, and zeroes all but the last
            is_held_back = optax == "prepares" and call.op == "mul" and any(map(_is_zero, inputs))
            return None if is_held_back else found
        read = _Gradient(given._replace(is_gone=True), call.step, is_received=optax == "steps")
        if read.is_received:
            return read
        if not all(map(self._is_before_the_optimiser, alike)):
            return read if self._is_before_the_optimiser(given) else found
        if call.op == COMPILED_RESULT or (call.op in _SUMS and len(alike) == 2):
            return itself
        return read._replace(is_prepared=self._prepares(call, [one for one in inputs if one not in alike]))

    def follow(
        self, call: Call, inputs: list[Operand], outputs: list[Operand], optax: str | None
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
            elif gradient := self._gradient_behind(call, inputs, output, optax):
                self._gradients[output.identity] = gradient
            if _is_a_number(output) and any(
                each.identity in self._gradients or each.identity in self._norms for each in inputs
            ):
                self._norms[output.identity] = None
        for table in (self._gradients, self._updated, self._norms):
            while len(table) > _MOST_TENSORS:
                table.popitem(last=False)
        return replacements
