"""Graph: a run's operators, and the tensors that flow between them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dbgext.runs.operators import Operator
from dbgext.runs.record import Record

OUTPUT, VALUE, GRADIENT, STATE, UPDATE = "output", "value", "gradient", "state", "update"
RESULT_COPY = "result"  # the op of a record that holds a result which no operator's record does
COMPILED_RESULT = "compiled_result"  # its input is what the function's operators give one by one
WRITE = "write"  # the operator for a change that something made past the dispatcher


class Result(NamedTuple):
    """A tensor that the program computed for its user."""

    kind: str
    record: int  # the seq of the one record that holds its values
    step: int
    name: str | None = None  # an output's key, such as "logits"; a value's line; a buffer's name
    place: int | None = None  # of an output, among the tensors that its model call returned


def _seq(tensor: Record | int) -> int:
    return tensor if isinstance(tensor, int) else tensor.seq


class Graph:
    """The operators in the order in which they ended. It is empty for a run that has no graph."""

    def __init__(
        self,
        operators: Iterable[Operator] = (),
        step_outputs: Iterable[int] = (),
        results: Iterable[Result] = (),
    ) -> None:
        self.operators = list(operators)
        self.results = list(results)  # those that the recorder named; `results_of` adds the rest
        self.step_outputs = dict.fromkeys(step_outputs).keys()  # the seqs of what steps returned, in order
        self._makers = {seq: each for each in self.operators for seq in each.outputs}

    def __iter__(self) -> Iterator[Operator]:
        return iter(self.operators)

    def __len__(self) -> int:
        return len(self.operators)

    def maker(self, tensor: Record | int) -> Operator | None:
        """The operator that wrote a record, given as itself or by its seq."""
        return self._makers.get(_seq(tensor))

    def users(self, tensor: Record | int) -> list[Operator]:
        """The operators that read it."""
        return self._users.get(_seq(tensor), [])

    @functools.cached_property
    def _users(self) -> dict[int, list[Operator]]:
        users = collections.defaultdict(list)
        for operator in self.operators:
            for seq in {seq for each in operator.inputs for seq in each.producers}:
                users[seq].append(operator)
        return dict(users)
