"""Which operators of the backward pass leave a parameter's gradient in its `grad`."""

from __future__ import annotations

from collections.abc import Callable

from dbgext.capture.calls import Label, Operand, Origin
from dbgext.capture.weight_names import WeightNames
from dbgext.native.process import Process
from dbgext.native.python import PythonFrame
from dbgext.runs.graph import GRADIENT
from dbgext.runtimes.torch.autograd import leaf_of

_ACCUMULATING = ("detach", "copy_", "clone", "add_.Tensor", "add.Tensor")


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
    leaf = leaf_of(process, node)
    if not leaf:
        missed("the parameter that a gradient belongs to could not be found")
    view = read(leaf).view if leaf else None
    return (Label(GRADIENT, weights.name_of(view) if view else None),)


def labelled(outputs: list[Operand], labels: tuple[Label, ...]) -> list[Operand]:
    return [each._replace(labels=labels) for each in outputs] if labels else outputs
