"""Record: one line of a run's manifest."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dbgext.tensor.source import Tensor
    from dbgext.tensor.stats import Statistics

FORMAT_VERSION = 1
MANIFEST = "manifest.jsonl"
RUN_INFO = "run.json"

_ALWAYS_WRITTEN = frozenset(
    ("seq", "name", "op", "role", "slot", "step", "shape", "dtype", "min", "max", "mean", "nan", "inf",
     "source", "file")
)  # fmt: skip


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
    scope: str | None = None
    phase: str | None = None  # "forward" or "backward"
    thread: int | None = None
    depth: int | None = None
    implementation: str | None = None
    layout: str | None = None
    hash: str | None = None
    first_nan: tuple[int, ...] | None = None
    negative_inf: int | None = None
    uninitialized: bool | None = None  # allocated but never written, so it has no values
    replaced: bool | None = None  # the program went on with a reference's values instead
    error: str | None = None  # why the tensor could not be read
    extra: dict[str, Any] = field(default_factory=dict)  # keys that this release does not know

    def describe(self, tensor: Tensor, statistics: Statistics) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype.name
        self.min, self.max, self.mean = statistics.min, statistics.max, statistics.mean
        self.nan, self.inf = statistics.nan, statistics.inf
        self.first_nan, self.negative_inf = statistics.first_nan, statistics.negative_inf or None

    def to_json(self) -> dict[str, Any]:
        written = {
            key: value for key, value in vars(self).items() if value is not None or key in _ALWAYS_WRITTEN
        }
        written.update(written.pop("extra"))
        return written

    @classmethod
    def from_json(cls, data: object) -> Record:
        """Raises ValueError for anything that is not a well-formed record."""
        if not isinstance(data, dict):
            raise ValueError("not an object")
        known = {key: value for key, value in data.items() if key in _TYPES and value is not None}
        if missing := {"seq", "name", "op"} - known.keys():
            raise ValueError(f"no '{min(missing)}'")
        for key, value in known.items():
            items = value if isinstance(value, list) else []
            if type(value) not in _TYPES[key] or not all(type(item) is int for item in items):
                raise ValueError(f"'{key}' has the wrong type")
            if isinstance(value, list):
                known[key] = tuple(value)
        return cls(**known, extra={key: value for key, value in data.items() if key not in _TYPES})


_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "str": (str,),
    "bool": (bool,),
    "float": (int, float),
    "tuple[int, ...]": (list,),
}
_TYPES = {
    item.name: _JSON_TYPES[str(item.type).removesuffix(" | None")]
    for item in fields(Record)
    if item.name != "extra"
}
