"""The readers. Each `read` knows a runtime's operators by their names and parameters.

Those that other packages call are here. Any other is the `reader.py` of its runtime's folder.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Optional

from dbgext.operators.functions import Described, Shaped
from dbgext.operators.readers import aten, ggml, onednn, onnx, paddle, written
from dbgext.operators.reading import Meaning, Reading, UnknownPart
from dbgext.support.runtime_folders import supplied

Read = Callable[[Described, Sequence[Shaped]], Optional[tuple[Reading, Meaning]]]


@functools.cache
def _readers() -> tuple[Read, ...]:
    own = (each.read for each in supplied("reader").values())
    return aten.read, onnx.read, ggml.read, paddle.read, *own, onednn.read, written.read


def understood(read: Read, operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    """Return what one runtime's reader makes of an operator, if it understands all of it.

    Raises UnknownPart if the reader can name what it does not understand.
    """
    try:
        found = read(operator, outputs)
        return found and (found[0], found[0].finish(found[1]))
    except UnknownPart:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError):
        return None  # the arguments may come from a file, and two runtimes may share a name


def normalize(operator: Described, outputs: Sequence[Shaped]) -> None:
    """Fills in `function`, `normalized` and the roles, or leaves all out if anything is not understood."""
    # A function that `--at` hooks has no kind, and may have any name.
    for read in (written.read,) if operator.kind == "other" else _readers():
        try:
            found = understood(read, operator, outputs)
        except UnknownPart:
            continue
        if found:
            reading, (operator.function, operator.normalized) = found
            for name, given in reading.inputs.items():
                given.role = reading.roles[name]
            return
