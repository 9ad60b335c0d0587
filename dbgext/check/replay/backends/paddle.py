"""Paddle's forward operators, as far as the vocabulary has them."""

from __future__ import annotations

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation
from dbgext.operators.readers import paddle


def computation(case: Case) -> Computation:
    vocabulary.require_understood(case, paddle.read)
    return vocabulary.computation(case)
