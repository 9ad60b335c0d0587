"""torch.distributed's operators, which return a Work at once and write their results later.

Every recorder of PyTorch shares this. Such an operator ends when the program has waited for its Work. A
program may wait on a future instead, as DistributedDataParallel does, so a read of its result ends it too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dbgext.capture.calls import Operand
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.operators import kind_of, written_parameters
from dbgext.runtimes.torch.schemas import OperatorSchema

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_READ_NO_VALUES = (Kind.VIEW, Kind.ALLOCATION, Kind.CONSTANT)
_FREED = "a collective's result was freed before anything waited for it"

_Stop = TypeVar("_Stop")  # whatever the recorder needs to end a call, such as the thread that has stopped


def reduction_name(number: int) -> str:
    """Of a c10d::ReduceOp::RedOpType."""
    return _REDUCTIONS[number] if number < len(_REDUCTIONS) else str(number)


def reads_no_values(schema: OperatorSchema, arguments: dict[str, Any]) -> bool:
    return kind_of(schema, arguments) in _READ_NO_VALUES and not written_parameters(schema, arguments)


def _overlap(one: Operand, other: Operand) -> bool:
    if not (one.view and one.view.size and other.view and other.view.size):
        return False
    (low, high), (start, end) = one.view.byte_range(), other.view.byte_range()
    return low < end and start < high


@dataclass(eq=False)
class _Flight(Generic[_Stop]):
    works: set[int]
    outputs: list[Operand]
    end: Callable[[_Stop, list[Operand]], bool]  # records the outputs; True stops the program

    def touches(self, operands: list[Operand]) -> bool:
        return any(_overlap(output, each) for output in self.outputs for each in operands)


class InFlight(Generic[_Stop]):
    """The collectives that have returned, but whose results may not have arrived."""

    def __init__(self) -> None:
        self._flights: list[_Flight[_Stop]] = []

    def __len__(self) -> int:
        return len(self._flights)

    def returned(
        self,
        at: _Stop,
        kind: Kind,
        works: Iterable[int],
        outputs: list[Operand],
        end: Callable[[_Stop, list[Operand]], bool],
    ) -> bool:
        """Any operator, with the address of each Work that it started. `end` is called now or later."""
        if kind is not Kind.COLLECTIVE:
            return end(at, self._beside(at, outputs) if self._flights else outputs)
        flight = _Flight(set(works), outputs, end)
        if not (flight.works and outputs):
            return end(at, outputs)
        for earlier in self._flights:
            if not earlier.touches(outputs):  # its Work was freed, and the address used again
                earlier.works -= flight.works
        self._flights.append(flight)
        return False

    def _end(self, at: _Stop, flights: list[_Flight[_Stop]]) -> bool:
        self._flights = [each for each in self._flights if each not in flights]
        return sum(each.end(at, each.outputs) for each in flights) > 0

    def waited(self, at: _Stop, work: int) -> bool:
        concerned = [each for each in self._flights if work in each.works]
        for each in concerned:
            each.works.remove(work)
        return self._end(at, [each for each in concerned if not each.works])

    def arrived(self, at: _Stop, handles: set[int]) -> bool:
        """End the oldest collective whose results are these tensors."""
        concerned = (each for each in self._flights if any(one.handle in handles for one in each.outputs))
        return self._end(at, list(itertools.islice(concerned, 1)))

    def before(
        self, at: _Stop, schema: OperatorSchema, arguments: dict[str, Any], inputs: list[Operand]
    ) -> bool:
        """Call this ahead of every operator."""
        return bool(self._flights) and not reads_no_values(schema, arguments) and self.read(at, inputs)

    def read(self, at: _Stop, tensors: list[Operand]) -> bool:
        """End the collectives that write these tensors, which the program is about to read."""
        return self._end(at, [each for each in self._flights if each.touches(tensors)])

    def veiled(self, inputs: list[Operand]) -> list[Operand]:
        """After `before`. Whether a result has arrived is chance, so a view of it has no known source."""
        if not self._flights:
            return inputs
        return [
            each._replace(uninitialized=True, is_foreign=True) if self._awaits(each) else each
            for each in inputs
        ]

    def _awaits(self, found: Operand) -> bool:
        return any(flight.touches([found]) for flight in self._flights)

    def _beside(self, at: _Stop, outputs: list[Operand]) -> list[Operand]:
        """Another operator's outputs: a view of a result has no values yet, and a new tensor replaces it."""
        made = [each for each in outputs if not each.is_alias]
        lost = [each for each in self._flights if each.touches(made)]
        for flight in lost:
            flight.outputs = [Operand(each.slot, None, error=_FREED) for each in flight.outputs]
        self._end(at, lost)
        return [each._replace(uninitialized=True) if self._awaits(each) else each for each in outputs]
