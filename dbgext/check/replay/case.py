"""Case: one recorded call of an operator. Computation: the way to compute it again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from dbgext.operators.functions import is_placeholder
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array

Values = dict[str, Array]  # by parameter, or by slot where the runtime has no names
Compute = Callable[[Values], Sequence[Optional[Array]]]  # by slot; None for an output that it leaves out


class Reason(str, enum.Enum):
    RANDOM = "random"
    UNKNOWN = "unknown"
    NO_VALUES = "no_values"
    NO_FRAMEWORK = "no_framework"
    TOO_LARGE = "too_large"
    NOT_FINITE = "not_finite"
    FAILED = "failed"


class Skipped(DbgextError):
    """Why an operator cannot be replayed."""

    code = "skipped"

    def __init__(self, reason: Reason, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint)
        self.reason = reason


def unknown(cause: str = "it is custom, or unknown to replay") -> Skipped:
    return Skipped(Reason.UNKNOWN, cause)


def missing_framework(package: str) -> Skipped:
    return Skipped(
        Reason.NO_FRAMEWORK, f"this Python has no {package}", f"install it with `pip install {package}`"
    )


class Given(NamedTuple):
    """One input."""

    record: Record
    strides: tuple[int, ...] | None  # in elements, if it was not dense
    producer: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.record.shape or ()


@dataclass(frozen=True)
class Case:
    run: Run = field(repr=False)
    operator: Operator
    inputs: dict[str, Given]
    outputs: list[Record]  # those that have values

    @property
    def op(self) -> str:
        return self.operator.op

    @property
    def arguments(self) -> dict[str, Any]:
        return self.operator.arguments

    @property
    def parts(self) -> list[str]:
        """The names of its inputs and arguments."""
        return [*self.inputs, *self.arguments]

    def refusal_of(self, part: str) -> Skipped:
        """Return the reason to skip it for an input or an argument that replay cannot account for."""
        if part not in self.arguments:
            return unknown(f"replay does not know its input {part:.40}")
        if is_placeholder(value := self.arguments[part]):
            return Skipped(Reason.NO_VALUES, f"its argument '{part:.40}' was not recorded")
        return unknown(f"replay does not know its argument {part:.40}={value!s:.60}")

    def require_known(self, computation: Computation) -> None:
        """Raise Skipped if the computation would pass over an input or an argument."""
        for part in self.parts:
            is_missing = is_placeholder(self.arguments.get(part)) and self.operator.function is None
            if is_missing or part not in computation.knows:
                raise self.refusal_of(part)

    @staticmethod
    def of(run: Run, operator: Operator, records: Mapping[int, Record]) -> Case:
        """`records` are the run's, by seq. Raises Skipped for compiled code, or if values are missing."""
        if operator.kind is Kind.COMPILED:
            is_generated = operator.arguments.get("fused")
            advice = "check the program without compiling it" if is_generated else "compare it with `diff`"
            raise Skipped(Reason.UNKNOWN, "it is compiled code", advice)
        inputs = {}
        for each in (given for given in operator.inputs if not given.is_unread):
            if each.record is None:
                raise Skipped(Reason.NO_VALUES, "its inputs were not recorded", "record with --inputs")
            if each.shape is None and not (each.uninitialized or records[each.record].error):
                continue  # a kernel's workspace
            name = each.parameter or str(each.slot)
            name += f"[{each.slot}]" * (name in inputs)  # Paddle gives one name to all of a list
            inputs[name] = Given(records[each.record], each.strides, each.producer)
        outputs = [records[seq] for seq in operator.outputs if not records[seq].uninitialized]
        for record in (*(each.record for each in inputs.values()), *outputs):
            if record.file is None and not (record.uninitialized and record.shape is not None):
                hint = (
                    "if it ran in a CUDA graph, do without that" if record.device and not record.error else ""
                )
                raise Skipped(Reason.NO_VALUES, record.error or "the run does not hold its values", hint)
        if not outputs:
            raise Skipped(Reason.NO_VALUES, "its result is partly uninitialised")
        return Case(run, operator, inputs, outputs)


class Split(NamedTuple):
    """Taking some positions along these axes of the inputs gives the same positions of the outputs."""

    inputs: Mapping[str, int]
    output: int


@dataclass(frozen=True)
class Computation:
    compute: Compute
    kind: Kind
    is_backward: bool = False
    knows: Collection[str] = ()  # the inputs and arguments that it uses, or that cannot change its result
    split: Split | None = None
    is_linear_in_each: bool = False  # a product, so that moving one factor shows the sensitivity to both
    fixed: frozenset[str] = frozenset()  # float inputs that are never rounded, such as a scale for a shape
    as_floats: frozenset[str] = frozenset()  # integer inputs that the kernel converts, such as positions
    # What the runtime is known to do by design.
    quantises: Mapping[str, int] = field(default_factory=dict)  # inputs that become int8, by block length
    shifts: frozenset[str] = frozenset()  # inputs to which it adds 1, such as coordinates from -1 to 1
    # Float arguments that it rounds, each with its value and relative error. A probe passes them on.
    inexact: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    rounds_to: str | None = None  # a narrower type for its operands, where the record does not say so
    accumulator: str | None = None  # a type narrower than float32
    alternative: Computation | None = None  # as right as this one, for all that the run says
    doubt: Skipped | None = None  # it rests on a guess, so a mismatch proves no fault and is this instead
    # Other ways to compute it, which tell the causes of a fault apart.
    saturating: Compute | None = None  # pairs of 8-bit products are clipped to 16 bits
    as_recorded: Compute | None = None  # the framework's own kernel, in the recorded types
    with_strides: Compute | None = None  # the framework's own kernel, on the recorded strides

    @property
    def only_moves_values(self) -> bool:
        return self.kind in (Kind.COPY, Kind.CAST, Kind.GATHER, Kind.REARRANGE) and not self.is_backward
