"""Operators that have a function in the vocabulary, through its kernels."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.check.replay.case import Case, Computation, Values, unknown
from dbgext.operators.kernels import apply, operands_of
from dbgext.operators.readers import Read, understood
from dbgext.operators.reading import UnknownPart
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array


def computed(case: Case, values: Values, shapes: Sequence[tuple[int, ...]] = ()) -> list[Array | None]:
    """Return its outputs by slot. `shapes` stand in for the recorded ones."""
    operator, names = case.operator, iter(case.inputs)
    arrays = [None if each.is_unread else values[next(names)] for each in operator.inputs]
    shapes = shapes or [each.shape or () for each in case.outputs]
    return apply(operator.function or "", operands_of(operator, arrays), shapes)


def require_understood(case: Case, read: Read) -> None:
    """Raise Skipped unless a runtime's reader understands all of the operator."""
    try:
        if not (understood(read, case.operator, case.outputs) and case.operator.function):
            raise unknown()
    except UnknownPart as part:
        raise case.refusal_of(part.name) from None


def computation(case: Case) -> Computation:
    """Raises Skipped for an operator that has no function. A reader gives one only if it knows every part."""
    if case.operator.function is None:
        raise unknown()
    kind = case.operator.kind
    is_product = kind in (Kind.MATMUL, Kind.CONVOLUTION)
    return Computation(
        lambda values: computed(case, values), kind, knows=case.parts, is_linear_in_each=is_product
    )
