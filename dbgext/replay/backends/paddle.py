"""Paddle's forward operators, as far as the vocabulary has them."""

from __future__ import annotations

from dbgext.operators.readers import paddle, understood
from dbgext.replay.backends import vocabulary
from dbgext.replay.case import Case, Computation, unknown


def computation(case: Case) -> Computation:
    if not understood(paddle.read, case.operator, case.outputs):
        raise unknown()
    return vocabulary.computation(case)
