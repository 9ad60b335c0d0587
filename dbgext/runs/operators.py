"""Operator: one line of operators.jsonl."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from dbgext.operators.functions import UNREADABLE
from dbgext.runs.checked_json import split_fields
from dbgext.runs.kinds import Kind
from dbgext.runs.lines import MAX_LINE_BYTES, encode_line

OPERATORS = "operators.jsonl"
STEPS = "steps.jsonl"
TENSORS_IN_A_LINE = 256  # when one line cannot hold them all


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    """Empty lists are left out too, but for a scalar's shape."""
    return {key: each for key, each in fields.items() if each is not None and (each != () or key == "shape")}


def argument_value(value: Any) -> Any:
    """An argument as strict JSON holds it: "inf", "-inf" and "nan" are strings."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (list, tuple)):
        return [argument_value(each) for each in value]
    if isinstance(value, dict):
        return {str(key): argument_value(each) for key, each in value.items()}
    if value is None or isinstance(value, (bool, int, str)):
        return value
    return argument_value(value.tolist()) if hasattr(value, "tolist") else str(value)


@dataclass
class Input:
    """One tensor that an operator read."""

    slot: int
    producer: int | None = None  # "from" in the file: the seq of the record that made it, if that is known
    is_part: bool | None = None  # it is not exactly that record's tensor, but overlaps it in memory
    also_from: tuple[int, ...] = ()  # earlier records that wrote other parts of it
    dropped_producer: int | None = None  # what `producer` was, if --keep-last has dropped that record
    parameter: str | None = None  # the runtime's name for this argument, such as "bias"
    role: str | None = None  # what the operator's function takes it as, such as "query"
    record: int | None = None  # the seq of its own record, under --inputs
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    strides: tuple[int, ...] | None = None  # in elements, if it was not dense
    written_as: int | None = None  # the slot of the output with its new values, if it is changed in place
    is_unread: bool | None = None  # the operator only writes it, so it has no edges and no description
    uninitialized: bool | None = None  # some of it was allocated and never written, so it has no description
    # The rest describe a tensor that no recorded operator made, such as a weight.
    is_weight: bool | None = None
    name: str | None = None
    hash: str | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    projections: tuple[float, ...] = ()  # see tensor/projections.py
    rounded_to: str | None = None  # a narrower type or an integer grid that its values lie on
    rounding_error: float | None = None  # the relative L2 error that rounding to that makes
    file: str | None = None  # with its values, or with its leading corner if it is large; see Run.kept

    @property
    def producers(self) -> tuple[int, ...]:
        return self.also_from if self.producer is None else (self.producer, *self.also_from)

    def to_json(self) -> dict[str, Any]:
        written = {"slot": self.slot, "from": self.producer, **_known(vars(self))}
        written.pop("producer", None)
        return written

    @classmethod
    def from_json(cls, data: object) -> Input:
        if not isinstance(data, dict):
            raise ValueError("an input is not an object")
        known, _ = split_fields(cls, {**data, "producer": data.get("from")})
        return cls(**known)


@dataclass
class Operator:
    call: int
    op: str
    step: int = 0
    kind: Kind = Kind.OTHER
    arguments: dict[str, Any] = field(default_factory=dict)  # everything that is no tensor
    inputs: list[Input] = field(default_factory=list)
    outputs: tuple[int, ...] = ()  # the seq of each record that it wrote
    displays: bool | None = None  # it ran only to show a value, as under `print`
    function: str | None = None  # its name in the vocabulary, if all of it is understood; see operators/
    normalized: dict[str, Any] = field(default_factory=dict)  # the function's arguments

    def to_json(self) -> dict[str, Any]:
        inputs = [each.to_json() for each in self.inputs]
        arguments = argument_value(self.arguments)
        fields = {**_known(vars(self)), "arguments": arguments, "inputs": inputs, "outputs": self.outputs}
        if self.function is None:
            del fields["normalized"]
        return fields

    def encoded(self) -> bytes:
        """One line, or for thousands of tensors several, all but the first marked as `continued`."""
        fields = self.to_json()
        if len(line := encode_line(fields)) <= MAX_LINE_BYTES:
            return line
        if len(encode_line(self.normalized)) > MAX_LINE_BYTES // 4:
            del fields["function"], fields["normalized"]
        arguments = fields["arguments"]
        sizes = {name: len(encode_line({name: value})) for name, value in arguments.items()}
        while sum(sizes.values()) > MAX_LINE_BYTES // 2:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest], arguments[largest]
            arguments["others"] = UNREADABLE
            fields.setdefault("left_out", []).append(largest[:100])
        lines = [encode_line({**fields, "inputs": [], "outputs": []})]
        for key in ("inputs", "outputs"):
            for start in range(0, len(fields[key]), TENSORS_IN_A_LINE):
                part = fields[key][start : start + TENSORS_IN_A_LINE]
                lines.append(encode_line({"call": self.call, "op": self.op, "continued": True, key: part}))
        return b"".join(lines)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Operator:
        """Raises ValueError for anything that is not a well-formed operator."""
        known, _ = split_fields(cls, data)
        known["kind"] = Kind(known.get("kind"))
        known["inputs"] = [Input.from_json(each) for each in known.get("inputs", ())]
        return cls(**known)
