"""Which operators of the backward pass leave a parameter's gradient in its `grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from dbgext.capture.calls import Label, Operand, Origin
from dbgext.capture.weight_names import WeightNames
from dbgext.native.process import Process
from dbgext.native.python import PythonFrame
from dbgext.runs.graph import GRADIENT
from dbgext.runtimes import torch
from dbgext.runtimes.torch.autograd import accumulator_of
from dbgext.support.errors import DbgextError

_ACCUMULATING = ("detach", "copy_", "clone", "add_.Tensor", "add.Tensor")
_MOST_NODE_WORDS = 128


def _leaf_of(process: Process, node: int) -> int | None:
    """Return the TensorImpl that an AccumulateGrad holds. It is the one that points back to the node."""
    for word in range(1, _MOST_NODE_WORDS):
        with contextlib.suppress(DbgextError):
            held = process.memory.pointer(node + 8 * word)
            if torch.is_impl(process.class_at(held) or "") and accumulator_of(process, held) == node:
                return held
    return None


def gradient_labels(
    process: Process,
    op: str,
    origin: Origin,
    stack: list[PythonFrame],
    node: int,
    read: Callable[[int], Operand],
    weights: WeightNames,
    missed: Callable[[str], None],
) -> tuple[Label, ...]:
    """Return the labels of a top-level operator's output. `node` is the one that is being applied."""
    is_a_hook = bool(stack) and not stack[0].code.file.endswith(("autograd/graph.py", "autograd/__init__.py"))
    if origin.scope != "AccumulateGrad" or op not in _ACCUMULATING or is_a_hook:
        return ()
    leaf = _leaf_of(process, node)
    if not leaf:
        missed("the parameter that a gradient belongs to could not be found")
    view = read(leaf).view if leaf else None
    return (Label(GRADIENT, weights.name_of(view) if view else None),)


def labelled(outputs: list[Operand], labels: tuple[Label, ...]) -> list[Operand]:
    return [each._replace(labels=labels) for each in outputs] if labels else outputs
