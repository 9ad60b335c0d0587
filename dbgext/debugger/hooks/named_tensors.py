"""NamedTensors: gives each call of an --at the tensors that its --in and --out name."""

from __future__ import annotations

import contextlib
import functools

from dbgext.debugger.footprints.footprint import FEW_STEPS
from dbgext.debugger.footprints.numbers import CannotFollow
from dbgext.debugger.hooks.described import CustomOperator
from dbgext.debugger.hooks.entry import Entry, Finder, Given, operands
from dbgext.debugger.hooks.lasting import Lasting, names_in
from dbgext.debugger.hooks.optimised import Contradicted, Named, verified
from dbgext.debugger.hooks.outputs import Effect, Output, view_anywhere
from dbgext.debugger.hooks.returned import RETURN, Returned
from dbgext.debugger.host.base import is_source_line
from dbgext.debugger.values.cuda import CUDA_DRIVER
from dbgext.debugger.values.expressions import TensorExpression
from dbgext.debugger.values.resolve import apply_flags
from dbgext.tensor.view import TensorView


def _input(entry: Entry, lasting: Lasting, tensor: TensorExpression) -> TensorView:
    flags = tensor.resolved_flags(entry.process.host, lasting.on_entry)
    return view_anywhere(lambda: tensor.find(entry.process, lasting.on_entry, flags), flags)


class NamedTensors:
    def __init__(self, operator: CustomOperator) -> None:
        self._operator, self._is_line = operator, is_source_line(operator.location)
        self._effects = [Effect(was_changed=self._is_line) for _ in operator.outputs]

    def doubts(self) -> list[str]:
        """Return why the outputs of all the calls so far prove nothing, if they do not."""
        found = (
            effect.doubt(self._operator.location, each.text)
            for effect, each in zip(self._effects, self._operator.outputs)
        )
        return [each for each in found if each]

    def proposal(self) -> None:
        return None

    def _returned(self, entry: Entry) -> Returned | None:
        if not any(RETURN in names_in(each) for each in self._operator.outputs):
            return None
        if entry.inlined:
            raise Contradicted("so has no return value")
        return Returned(entry.process, entry.scope)

    def given(self, entry: Entry) -> Given:
        """Raises for a call in optimised code whose tensors cannot be had or trusted."""
        operator, process, returned = self._operator, entry.process, self._returned(entry)
        lasting = Lasting(process.host, entry.scope.evaluate, entry.frame)
        if returned:
            lasting.define(RETURN, returned.value)
        inputs = operands(
            [(each.text, functools.partial(_input, entry, lasting, each)) for each in operator.inputs]
        )
        outputs = [
            Output(process, each, lasting, effect) for each, effect in zip(operator.outputs, self._effects)
        ]
        named = [
            Named(tensor, False, each.view, each.failure) for tensor, each in zip(operator.inputs, inputs)
        ]
        named += [
            Named(tensor, True, each.before, each.failure) for tensor, each in zip(operator.outputs, outputs)
        ]
        views = [each.view for each in named]
        has_gpu = process.module_named(CUDA_DRIVER) is not None
        if entry.inlined or (entry.is_optimised and not (self._is_line or has_gpu)):
            views = verified(entry, lasting, named)
            inputs = [
                each._replace(view=view, error=None, failure=None) if view else each
                for each, view in zip(inputs, views)
            ]
            for output, view in zip(outputs, views[len(inputs) :]):
                if view and view is not output.before:
                    output.fix(view)
        if any(each.can_move for each in outputs) and not (self._is_line or has_gpu):
            with contextlib.suppress(CannotFollow):
                footprint = entry.footprint(FEW_STEPS)
                for each in outputs:
                    each.footprint = footprint

        def found(tensor: TensorExpression, output: Output) -> TensorView:
            if returned and tensor.text == RETURN and (held := returned.in_registers()):
                return apply_flags(held, tensor.resolved_flags(process.host, lasting.on_return))
            return output.view()

        pairs = zip(operator.outputs, outputs)
        finders: list[Finder] = [
            (tensor.text, functools.partial(found, tensor, each)) for tensor, each in pairs
        ]
        return Given(inputs, finders, [each.address for each in views if each], returned)
