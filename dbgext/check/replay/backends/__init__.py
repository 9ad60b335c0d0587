"""The back ends. Each `computation(case)` knows a runtime's operators, or raises Skipped.

A runtime's folder may supply one as its `replay.py`.
"""

from __future__ import annotations

from collections.abc import Callable

from dbgext.check.replay.backends import aten, aten_cuda, ggml, onednn, onnx, paddle, paddle_training
from dbgext.check.replay.case import Case, Computation, Reason, Skipped, unknown
from dbgext.runs.kinds import Kind
from dbgext.support.runtime_folders import supplied

_BACKENDS: list[tuple[str, Callable[[Case], Computation]]] = [
    ("onnxruntime", onnx.computation),
    ("ggml", ggml.computation),
    ("paddle", paddle.computation),
    ("paddle", paddle_training.computation),
    ("torch", aten_cuda.computation),
    ("torch", aten.computation),
    ("onednn", onednn.computation),
]


def computation_for(case: Case) -> tuple[str, Computation]:
    """Return the operator's runtime, of the several that a process may have loaded, and its computation."""
    if case.operator.kind is Kind.RANDOM:
        raise Skipped(Reason.RANDOM, "it is random")
    loaded = case.run.info.get("runtimes")
    refusals = []
    own = [(name, module.computation) for name, module in supplied("replay").items()]
    for runtime, backend in (*_BACKENDS, *own):
        if isinstance(loaded, list) and runtime not in loaded:
            continue
        try:
            case.require_known(found := backend(case))
            return runtime, found
        except Skipped as refusal:
            refusals.append(refusal)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            refusals.append(Skipped(Reason.FAILED, f"its arguments are not as expected ({error!r:.100})"))
    general = unknown()
    raise next((each for each in refusals if each.args != general.args), general)
