"""Which operators of the backward pass leave a parameter's gradient in its `grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from dbgext.capture.calls import Label, Operand, Origin
from dbgext.capture.weight_names import WeightNames
from dbgext.native.process import Process
from dbgext.native.python import PythonFrame
from dbgext.runs.graph import GRADIENT
from dbgext.runtimes.torch.autograd import meta_of
from dbgext.support.errors import DbgextError

_ACCUMULATING = ("detach", "copy_", "clone", "add_.Tensor", "add.Tensor")
_MOST_NODE_WORDS, _META_WORDS = 128, 8


def _leaf_of(process: Process, node: int) -> int | None:
    """Return the TensorImpl that an AccumulateGrad holds. It is the one that points back to the node."""
    memory = process.memory
    for word in range(1, _MOST_NODE_WORDS):
        with contextlib.suppress(DbgextError):
            held = memory.pointer(node + 8 * word)
            meta = meta_of(process, held) if "TensorImpl" in (process.class_at(held) or "") else 0
            if meta and node in memory.unpack(f"{_META_WORDS}Q", meta):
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
) -> tuple[Label, ...]:
    """Return the labels of a top-level operator's output. `node` is the one that is being applied."""
    is_a_hook = bool(stack) and not stack[0].code.file.endswith(("autograd/graph.py", "autograd/__init__.py"))
    if origin.scope != "AccumulateGrad" or op not in _ACCUMULATING or is_a_hook:
        return ()
    leaf = _leaf_of(process, node)
    view = read(leaf).view if leaf else None
    return (Label(GRADIENT, weights.name_of(view) if view else None),)


def labelled(outputs: list[Operand], labels: tuple[Label, ...]) -> list[Operand]:
    return [each._replace(labels=labels) for each in outputs] if labels else outputs
