"""What a run says of a compiled function whose result is not that of its operators, run one by one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from dbgext.runs.graph import COMPILED_RESULT
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run


def _number(value: object) -> float:
    return math.inf if value == "inf" else value if isinstance(value, (int, float)) else math.nan


def is_beyond_rounding(arguments: Mapping[str, Any]) -> bool:
    """`arguments` are those of a `compiled_result`."""
    return _number(arguments.get("error")) > _number(arguments.get("allowed"))


def compilers_fault(arguments: Mapping[str, Any]) -> str:
    """Return the sentence for a `compiled_result` that is beyond rounding."""
    error, allowed = _number(arguments["error"]), _number(arguments["allowed"])
    start = f"the compiler is at fault: the compiled {arguments.get('name')} gives"
    if math.isinf(error):
        return f"{start} NaN or Inf where its operators, run one by one, give finite values"
    return (
        f"{start} a result that is {error:.2g} away from what its operators give one by one, "
        f"and rounding explains {allowed:.2g}"
    )


def is_miscompiled(operator: Operator | None) -> bool:
    return operator is not None and operator.op == COMPILED_RESULT and is_beyond_rounding(operator.arguments)


def faults_of_compiler(run: Run) -> Iterator[tuple[Record, str]]:
    """Yield each compiled result that is beyond rounding, with its sentence."""
    for record in (each for each in run if each.op == COMPILED_RESULT):
        if (operator := run.graph.maker(record)) and is_miscompiled(operator):
            yield record, compilers_fault(operator.arguments)
