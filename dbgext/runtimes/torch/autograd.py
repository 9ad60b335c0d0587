"""Which forward operator each node of the backward pass differentiates.

Nodes are numbered as they are made. An operator made those from just after the last operator's up to
its own output's.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable

from dbgext.capture.calls import Call, Forward
from dbgext.native.facts import Facts, Schema, facts_for
from dbgext.native.process import Process
from dbgext.runtimes import torch
from dbgext.support.errors import DbgextError

EVALUATES_A_NODE = r"_ZN5torch8autograd6Engine17evaluate_functionE.*"
_META = "c10::TensorImpl.autograd_meta_"
_NODE = "torch::autograd::AutogradMeta.grad_fn_"
_NUMBER = "torch::autograd::Node.sequence_nr_"
_NODE_SIZE = "torch::autograd::Node."
_GRADIENT = "torch::autograd::AutogradMeta.grad_"
_REQUIRES = "torch::autograd::AutogradMeta.requires_grad_"
_PYTHON_OBJECT = "c10::TensorImpl.pyobj_slot_.pyobj_"
SCHEMA = Schema(
    "torch-autograd",
    torch.SCHEMA.library,
    ("torch/csrc/autograd/function.h",),
    (_META, _NODE, _NUMBER, _NODE_SIZE, _GRADIENT, _REQUIRES, _PYTHON_OBJECT),
    torch.version,
    torch.SCHEMA.flags,
)
# Others, such as a custom function's or the one that a changed view gets, are made between operators.
_MADE_BY_AN_OPERATOR = re.compile(r"torch::autograd::generated::(?!AsStrided)")
_MOST_NODES_OF_AN_OPERATOR = 64
_MOST_REMEMBERED = 100_000


def meta_of(process: Process, impl: int) -> int:
    """Return the address of a tensor's AutogradMeta, or 0."""
    return process.memory.pointer(impl + facts_for(process, SCHEMA)[_META])


def gradient_of(process: Process, impl: int) -> int | None:
    """Return the TensorImpl of a tensor's `grad`, if it has one."""
    meta = meta_of(process, impl)
    found = torch.find_impl(process, meta + facts_for(process, SCHEMA)[_GRADIENT]) if meta else None
    return found[0] if found and found[1] != "c10::UndefinedTensorImpl" else None


def leaf_of(process: Process, node: int) -> int | None:
    """Return the TensorImpl that an AccumulateGrad holds, which is all that it adds to a Node."""
    found = torch.find_impl(process, node + facts_for(process, SCHEMA)[_NODE_SIZE])
    return found[0] if found else None


def requires_gradient(process: Process, impl: int) -> bool:
    meta = meta_of(process, impl)
    return bool(meta and process.memory.integer(meta + facts_for(process, SCHEMA)[_REQUIRES], 1))


def python_object_of(process: Process, impl: int) -> int:
    """Return the address of a tensor's Python object. Older releases keep a flag in the lowest bit."""
    return process.memory.pointer(impl + facts_for(process, SCHEMA)[_PYTHON_OBJECT]) & ~1


class ForwardOperators:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._numbers: list[int] = []
        self._operators: list[Forward] = []
        self._steps: list[int] = []
        self._old: dict[int, tuple[Forward, int]] = {}  # with its step, each node that a later step applied
        self._thread: int | None = None
        self._is_reliable = True

    def _facts(self) -> Facts:
        return facts_for(self._process, SCHEMA)

    def _number_of_node(self, tensor: int) -> int:
        memory, found = self._process.memory, torch.find_impl(self._process, tensor)
        meta = meta_of(self._process, found[0]) if found else 0
        node = memory.pointer(meta + self._facts()[_NODE]) if meta else 0
        return memory.integer(node + self._facts()[_NUMBER]) if node else -1

    def returned(self, call: Call, outputs: Iterable[int | None]) -> None:
        if not self._is_reliable:
            return
        try:
            number = max(map(self._number_of_node, filter(None, outputs)), default=-1)
        except DbgextError:  # the trace is whole without this
            self._is_reliable = False
            return
        self.made_nodes(call, number, call.step)

    def made_nodes(self, call: Call, number: int, step: int) -> None:
        """`number` is that of the latest node among the call's outputs, or -1."""
        if number < 0 or not self._is_reliable:
            return
        self._thread = self._thread or call.thread
        self._is_reliable = call.thread == self._thread  # each thread counts from 0
        if not self._numbers or number > self._numbers[-1]:
            if len(self._numbers) > _MOST_REMEMBERED:
                for each in (self._numbers, self._operators, self._steps):
                    del each[: _MOST_REMEMBERED // 2]
            scope = call.origin.scope
            self._numbers.append(number)
            self._steps.append(step)
            self._operators.append(Forward(f"{scope}/{call.op}" if scope else call.op, call.origin.source))

    def of(self, node: int, step: int, joined_late: bool) -> Forward | None:
        if not (self._is_reliable and self._numbers):
            return None
        number = self._process.memory.integer(node + self._facts()[_NUMBER])
        return self.of_number(self._process.class_at(node) or "", number, step, joined_late)

    def of_number(self, class_name: str, number: int, step: int, joined_late: bool = False) -> Forward | None:
        if not (self._is_reliable and _MADE_BY_AN_OPERATOR.match(class_name)):
            return None
        found = self._old.get(number) or self._find(number, joined_late)
        if found is None or found[1] == step:
            return found and found[0]
        if len(self._old) > _MOST_REMEMBERED:
            self._old.clear()
        forward, made_in = self._old[number] = found
        return forward._replace(age=step - made_in)

    def _find(self, number: int, joined_late: bool) -> tuple[Forward, int] | None:
        place = bisect.bisect_left(self._numbers, number)
        if place == len(self._numbers):
            return None
        # Nodes before the first operator that was seen may be those of one that was not.
        reach = _MOST_NODES_OF_AN_OPERATOR if place or not joined_late else 0
        return (
            (self._operators[place], self._steps[place]) if self._numbers[place] - number <= reach else None
        )
