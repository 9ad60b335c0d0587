"""Whether it is the program that takes a value out of a framework, and on which line."""

from __future__ import annotations

import itertools
import os
import re

from dbgext.capture.calls import Label, Origin
from dbgext.capture.sources.python.origins import is_framework_file
from dbgext.native.python import PythonFrame
from dbgext.runs.graph import VALUE

_MAY_USE_IT = re.compile(r"-packages/(torch|paddle)/|/copy\.py$")


def value_label(origin: Origin, stack: list[PythonFrame], handing_out: re.Pattern[str]) -> Label | None:
    """Return None if the framework takes it for its own use, as an optimiser takes its count of steps.

    `handing_out` matches the "file:function" of the framework's code that only passes a value on.
    """
    for frame in itertools.takewhile(lambda each: is_framework_file(each.code.file), stack):
        file, function = frame.code[:2]
        if _MAY_USE_IT.search(file) and not handing_out.search(f"{file}:{function}"):
            return None
    line = origin.called_from or origin.source
    return Label(VALUE, line and os.path.basename(line))
