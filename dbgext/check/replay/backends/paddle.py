"""Paddle's forward operators, as far as the vocabulary has them."""

from __future__ import annotations

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation, unknown
from dbgext.operators.readers import paddle, understood


def computation(case: Case) -> Computation:
    if not understood(paddle.read, case.operator, case.outputs):
        raise unknown()
    return vocabulary.computation(case)
