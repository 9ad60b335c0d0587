"""One module for each runtime. Its `read` knows the runtime's operators by their names and parameters."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.operators.functions import Described, Shaped
from dbgext.operators.readers import aten, ggml, onnx, written

_READERS = (aten.read, onnx.read, ggml.read, written.read)


def normalize(operator: Described, outputs: Sequence[Shaped]) -> None:
    """Fills in `function`, `normalized` and the roles, or leaves all out if anything is not understood."""
    # A function that `--at` hooks has no kind, and may have any name.
    for read in (written.read,) if operator.kind == "other" else _READERS:
        try:
            if found := read(operator, outputs):
                reading, meaning = found
                operator.function, operator.normalized = reading.finish(meaning)
                for name, given in reading.inputs.items():
                    given.role = reading.roles[name]
                return
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError):
            continue  # the arguments may come from a file, and two runtimes may share a name
