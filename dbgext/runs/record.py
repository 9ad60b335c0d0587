"""Record: one line of a run's manifest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from dbgext.runs.checked_json import split_fields
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import SKETCH_SIZE, check_shape

if TYPE_CHECKING:
    from dbgext.tensor.measurement import Measurement
    from dbgext.tensor.source import Tensor
    from dbgext.tensor.stats import Statistics

FORMAT_VERSION = 1
MANIFEST = "manifest.jsonl"
RUN_INFO = "run.json"
UNCOUNTED = "nonfinite_uncounted"  # in `extra`: `nan` and `inf` say only whether there are any

_ALWAYS_WRITTEN = (
    "seq", "name", "op", "role", "slot", "step", "shape", "dtype", "min", "max", "mean", "nan", "inf",
    "source", "file",
)  # fmt: skip


def slot_suffix(role: str, slot: int) -> str:
    """What tells the tensors of one operator apart in their names."""
    return f":in{slot}" if role == "input" else f":{slot}" if slot else ""


@dataclass
class Record:
    seq: int
    name: str
    op: str
    role: str = "output"  # or "input"
    slot: int = 0
    step: int = 0
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan: int | None = None
    inf: int | None = None
    source: str | None = None
    file: str | None = None
    call: int | None = None  # numbers the operator calls; the records of one call share it
    variable: str | None = None  # its expression in a function that was traced with --at
    scope: str | None = None
    phase: str | None = None  # "forward", "backward" or "setup"
    called_from: str | None = None  # the user's own line, when `source` is in an installed package
    forward: str | None = None  # in the backward pass, the operator that is being differentiated
    forward_source: str | None = None
    forward_age: int | None = None  # how many steps earlier that operator ran, unless in the same
    thread: int | None = None
    device: str | None = None  # such as "cuda:0"; None on the CPU
    stream: int | None = None  # 0 for the default stream, and the others in the order of their first use
    depth: int | None = None
    implementation: str | None = None
    rounds_to: str | None = None  # a narrower type that the operator rounds its operands to
    summation: str | None = None  # how it may add its terms up; see runs/precision.py
    layout: str | None = None
    hash: str | None = None
    checksum: str | None = None  # see tensor/checksum.py
    norm: float | None = None  # these four are explained in tensor/sketch.py
    zeros: int | None = None
    outliers: str | None = None
    sketch: str | None = None
    values_in: str | None = None  # in place of `file`, one that has its values in another shape
    first_nan: tuple[int, ...] | None = None
    negative_inf: int | None = None
    uninitialized: bool | None = None  # allocated but never written, so it has no values
    replaced: bool | None = None  # the program went on with a reference's values instead
    error: str | None = None  # why the tensor could not be read
    extra: dict[str, Any] = field(default_factory=dict)  # keys that this release does not know

    @property
    def title(self) -> str:
        """Its name in a sentence, where an operator's first output stands for the operator."""
        is_first_output = not slot_suffix(self.role, self.slot)
        return self._with_op(self.name) if is_first_output else self.title_with_variable

    @property
    def title_with_variable(self) -> str:
        return self._with_op(self.name_with_variable or self.name)

    def _with_op(self, name: str) -> str:
        return name if self.op in self.name else f"{name} ({self.op})"

    @property
    def name_with_variable(self) -> str | None:
        """Such as `layernorm:mean` for `layernorm:1`, and `matmul:in:w` for `matmul:in1`."""
        operator = self.name.removesuffix(slot_suffix(self.role, self.slot))
        return self.variable and f"{operator}{':in' * (self.role == 'input')}:{self.variable}"

    @property
    def operator_number(self) -> int:
        return self.seq if self.call is None else self.call

    @property
    def is_its_own_sketch(self) -> bool:
        """Whether it is so small that its sketch is its values. That cannot hold a huge integer exactly."""
        if self.sketch is None or self.shape is None or math.prod(self.shape) > SKETCH_SIZE:
            return False
        dtype = DTYPES.get(self.dtype or "")
        is_exact = max(abs(self.min or 0), abs(self.max or 0)) < 1 << 53
        return dtype is not None and dtype.kind != "complex" and (is_exact or dtype.kind == "float")

    @property
    def has_values(self) -> bool:
        return self.file is not None or self.values_in is not None or self.is_its_own_sketch

    def unmeasured(self) -> Record:
        """Return a copy without the figures of its values, for a run that opens it as other values."""
        figures = (
            "min",
            "max",
            "mean",
            "nan",
            "inf",
            "hash",
            "checksum",
            "norm",
            "zeros",
            "outliers",
            "sketch",
        )
        cleared: dict[str, Any] = dict.fromkeys(figures)
        return replace(self, **cleared)

    def describe(self, tensor: Tensor, statistics: Statistics) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype.name
        self.min, self.max, self.mean = statistics.min, statistics.max, statistics.mean
        self.nan, self.inf = statistics.nan, statistics.inf
        self.first_nan, self.negative_inf = statistics.first_nan, statistics.negative_inf or None

    def describe_fully(self, tensor: Tensor, measurement: Measurement) -> None:
        self.describe(tensor, measurement.statistics)
        _, self.checksum, self.norm, self.zeros, self.outliers, self.sketch = measurement

    @property
    def unseen_write(self) -> str | None:
        """For a write past the dispatcher, a sentence that says between which lines it lies."""
        lines = self.extra.get("between")
        return (
            f"something that is no operator wrote it after {lines[0]} and before {lines[1]}"
            if lines
            else None
        )

    def to_json(self) -> dict[str, Any]:
        written = {key: getattr(self, key) for key in _ALWAYS_WRITTEN}
        written.update((key, value) for key, value in vars(self).items() if value is not None)
        written.update(written.pop("extra"))
        return written

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Record:
        """Raises ValueError for anything that is not a well-formed record."""
        known, extra = split_fields(cls, data)
        if "extra" in known:  # to a manifest it is a key like any other
            extra["extra"] = known.pop("extra")
        try:
            check_shape(known.get("shape", ()))
        except DbgextError as error:
            raise ValueError(error.cause) from None
        # Absent keys fall back on the class's defaults. Setting them all would take five times the memory.
        record = cls.__new__(cls)
        for key, value in (*known.items(), ("extra", extra)):
            setattr(record, key, value)
        return record
