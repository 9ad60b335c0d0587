"""ProposedTensors: gives each call of an --at with no --in or --out the tensors that it reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace

from dbgext.debugger.footprints.footprint import MANY_STEPS, Footprint
from dbgext.debugger.footprints.numbers import CannotFollow
from dbgext.debugger.hooks.described import CustomOperator, scalar_parameters
from dbgext.debugger.hooks.entry import Entry, Finder, Given, operands
from dbgext.debugger.hooks.lasting import Lasting
from dbgext.debugger.hooks.outputs import Effect, Output
from dbgext.debugger.hooks.prologues import skipped_accesses
from dbgext.debugger.hooks.proposals import Proposal
from dbgext.debugger.hooks.returned import RETURN, Returned
from dbgext.debugger.hooks.used_tensors import UsedTensor, UsedTensors
from dbgext.debugger.hooks.variables import Variables
from dbgext.debugger.values.cuda import CUDA_DRIVER
from dbgext.debugger.values.expressions import TensorExpression
from dbgext.debugger.values.resolve import ViewFlags
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_MOST_REMEMBERED = 256


class NoTensors(DbgextError):
    """A call's tensors cannot be found without the user's help."""


def _moved(tensor: UsedTensor, variables: Variables) -> UsedTensor:
    """Return the tensor at the same place behind this call's parameter."""
    old = tensor.variable
    assert old
    new = next(each for each in variables.given if each.name == old.name)
    return tensor._replace(
        variable=new, view=replace(tensor.view, address=tensor.view.address - old.address + new.address)
    )


def _finder(entry: Entry, lasting: Lasting, tensor: UsedTensor) -> Finder:
    view, variable = tensor.view, tensor.variable
    if not tensor.is_allocated:
        return tensor.name, lambda: view
    assert variable
    start = variable.items_before(view.address)
    text = f"{tensor.name}+{start}" if start and not tensor.is_whole else str(tensor.name)
    shape, strides, flags = (
        (None, None, ViewFlags())
        if tensor.is_whole
        else (view.shape, view.strides, ViewFlags(dtype=view.dtype))
    )
    return tensor.name, Output(
        entry.process, TensorExpression(text, flags, shape, strides), lasting, Effect()
    ).view


class ProposedTensors:
    def __init__(self, operator: CustomOperator) -> None:
        self._location = operator.location
        self._proposal = Proposal(operator.location)
        self._remembered: dict[Hashable, list[UsedTensor]] = {}
        self._has_outputs: bool | None = None

    def doubts(self) -> list[str]:
        text = f"no call of {self._location} was seen to write a tensor; name its result with --out"
        return [text] * (self._has_outputs is False)

    def proposal(self) -> str | None:
        return self._proposal.line()

    def _used(self, entry: Entry, returned: Returned | None) -> list[UsedTensor]:
        """A call that reads only its parameters' floats goes like an earlier one with the same numbers."""
        process, scope = entry.process, entry.scope
        given = Variables(process, scope, Footprint(), returned)
        addresses = [each.address for each in given.given]
        distinct = list(filter(None, addresses))
        pc = entry.thread.register("pc")
        is_obscure = entry.inlined or given.lost or given.lacks_sizes or skipped_accesses(process, pc)
        is_plain = not is_obscure and len(set(distinct)) == len(distinct)
        numbers = {**scalar_parameters(process, scope), **given.sizes}
        key = pc, tuple(numbers.items()), tuple(map(bool, addresses))
        if is_plain and key in self._remembered:
            return [_moved(each, given) for each in self._remembered[key]]
        footprint = entry.footprint(MANY_STEPS)
        used = UsedTensors(entry, footprint, Variables(process, scope, footprint, returned))
        tensors = used.tensors
        if is_plain and used.reads_only_floats and len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[key] = tensors
        self._proposal.add(tensors, used.sizes, _is_a_result(returned, tensors))
        return tensors

    def given(self, entry: Entry) -> Given:
        process, location = entry.process, self._location
        if entry.scope.result_type() is None:
            raise NoTensors(f"{location} has no debug info", "build with -g, or give it --in and --out")
        returned = None if entry.inlined else Returned(process, entry.scope)
        try:
            if process.module_named(CUDA_DRIVER):
                raise CannotFollow("it may use a GPU")
            tensors = self._used(entry, returned)
        except CannotFollow as error:
            raise NoTensors(
                f"the tensors of {location} cannot be found, since {error.cause}", "give it --in and --out"
            ) from None
        lasting = Lasting(process.host, entry.scope.evaluate, entry.frame)
        outputs: list[Finder] = []
        if returned:
            lasting.define(RETURN, returned.value)
            outputs += [(RETURN, functools.partial(_held, returned))] * _is_a_result(returned, tensors)
        outputs += [_finder(entry, lasting, each) for each in tensors if each.is_output]
        self._has_outputs = self._has_outputs or bool(outputs)
        inputs = operands([_finder(entry, lasting, each) for each in tensors if not each.is_output])
        return Given(inputs, outputs, [each.view.address for each in tensors], returned)


def _is_a_result(returned: Returned | None, tensors: list[UsedTensor]) -> bool:
    """Return whether the registers bring back numbers to record. An integer beside a tensor is a status."""
    layout = returned.layout if returned and returned.room is None else None
    return layout is not None and (layout[1].kind == "float" or not any(each.is_output for each in tensors))


def _held(returned: Returned) -> TensorView:
    if (view := returned.in_registers()) is None:
        raise DbgextError("the returned value cannot be read")
    return view
