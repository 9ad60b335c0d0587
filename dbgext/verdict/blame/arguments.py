"""Arguments that differ between two operators, or between two groups of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.result import Reason
from dbgext.verdict.side import Side, dtype_of, size_of

# What other runtimes call the arguments that mean the same in all of them.
_COMMON_NAMES = {
    "epsilon": "eps", "strides": "stride", "dilations": "dilation", "group": "groups",
    "kernel_shape": "kernel_size", "ksize": "kernel_size", "count_include_pad": "count_include_pad",
    "eps": "eps", "stride": "stride", "dilation": "dilation", "groups": "groups",
    "ceil_mode": "ceil_mode", "approximate": "approximate", "negative_slope": "slope", "alpha": "slope",
    "kernel_size": "kernel_size", "scale": "scale",
}  # fmt: skip
_SHARED_BY = {
    "slope": (Kind.ACTIVATION,),
    "scale": (Kind.ATTENTION,),
    "stride": (Kind.CONVOLUTION, Kind.POOLING),
}
# They say where a result is kept or which library makes it, and not what it is.
_PLUMBING = frozenset(
    {"dtype", "device", "layout", "memory_format", "pin_memory", "non_blocking", "copy", "cudnn_enable",
     "cudnn_enabled", "generator", "momentum", "opset", "domain", "to"}
)  # fmt: skip
_LARGEST_EPSILON = 0.05
_MASK = -1e4  # every value below this means "masked"
_DIGITS = 1e-6  # a float argument may have been kept in float32


class Difference(NamedTuple):
    record: Record
    name: str
    actual: Any
    reference: Any

    @property
    def is_smooth(self) -> bool:
        """Whether its effect can be as small as rounding, unlike that of another axis or stride."""
        return isinstance(self.actual, (float, str)) or isinstance(self.reference, float)

    def is_rounding(self, eps: float) -> bool:
        """Whether converting the model to a type of this epsilon would explain it."""
        are_floats = isinstance(self.actual, float) and isinstance(self.reference, float)
        return are_floats and math.isclose(self.actual, self.reference, rel_tol=eps / 2)

    @property
    def reason(self) -> Reason:
        text = f"{self.name} is {_text(self.actual)}, and {_text(self.reference)} in the reference"
        return Reason("argument", text, self.name, self.actual, self.reference)


def _text(value: Any) -> str:
    if isinstance(value, float):
        digits, _, exponent = f"{value:.6e}".partition("e")
        is_round = digits.rstrip("0").endswith(".") and not -3 < int(exponent) < 5
        return f"{digits.rstrip('0.')}e{int(exponent)}" if is_round else f"{value:.7g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _are_equal(one: Any, other: Any, precision: float) -> bool:
    one, other = (float(each) if each in ("inf", "-inf") else each for each in (one, other))
    if isinstance(one, list) or isinstance(other, list):  # one number may stand for each axis
        first, second = (each if isinstance(each, list) else [each] for each in (one, other))
        first, second = (
            each * max(len(first), len(second)) if len(each) == 1 else each for each in (first, second)
        )
        return len(first) == len(second) and all(map(_are_equal, first, second, [precision] * len(first)))
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        return math.isclose(one, other, rel_tol=precision) or max(one, other) <= _MASK
    return bool(one == other)


def _own(side: Side, record: Record) -> tuple[dict[str, Any], float]:
    """With the numbers that were passed as tensors, and the precision that those were kept in."""
    operator = side.operator(record)
    arguments = {
        name: value
        for name, value in (operator.arguments if operator else {}).items()
        if name not in _PLUMBING
    }
    scalars = [each for each in side.outside(record) if size_of(each) == 1 and each.min is not None]
    arguments.update({each.parameter or f"input {each.slot}": each.min for each in scalars})
    return arguments, max([_DIGITS, *(dtype_of(each).eps for each in scalars)])


def of_one_operator(ours: Side, theirs: Side, one: Record, other: Record) -> Iterator[Difference]:
    (first, precision), (second, other_precision) = _own(ours, one), _own(theirs, other)
    for name in first:
        if name in second and not _are_equal(first[name], second[name], max(precision, other_precision)):
            yield Difference(one, name, first[name], second[name])


def _axis(side: Side, record: Record) -> int | None:
    """Counted from the last, since some runtimes have no batch axis."""
    arguments, rank = _own(side, record)[0], len(record.shape or ())
    axis = arguments.get("axis", arguments.get("dim"))
    return axis % rank - rank if isinstance(axis, int) and rank else None


def _aligns_corners(side: Side, record: Record) -> bool | None:
    arguments = _own(side, record)[0]
    if mode := arguments.get("coordinate_transformation_mode"):
        return bool(mode == "align_corners")
    return bool(arguments["align_corners"]) if arguments.get("align_corners") is not None else None


def _constant(side: Side, record: Record) -> float | None:
    """The one number that an operator applies to its one tensor."""
    arguments = _own(side, record)[0]
    numbers = [value for name, value in arguments.items() if name == "other" or name.startswith("input ")]
    return float(numbers[0]) if len(numbers) == 1 and isinstance(numbers[0], (int, float)) else None


_TELLING: dict[Kind, tuple[str, Callable[[Side, Record], object]]] = {
    Kind.SOFTMAX: ("axis", _axis),
    Kind.RESAMPLING: ("align_corners", _aligns_corners),
    Kind.ELEMENTWISE: ("its constant", _constant),
}


def of_like_operators(ours: Side, theirs: Side, one: Record, other: Record) -> Iterator[Difference]:
    """Of two runtimes' operators that do the same to tensors of one layout."""
    kind = ours.kind(one)
    if kind is not theirs.kind(other) or kind not in _TELLING:
        return
    if kind is Kind.ELEMENTWISE and one.op.lower()[:3] != other.op.lower()[:3]:  # x * 0.5 may be x / 2
        return
    name, read = _TELLING[kind]
    value, wanted = read(ours, one), read(theirs, other)
    if None not in (value, wanted) and not _are_equal(value, wanted, max(_DIGITS, dtype_of(one).eps)):
        yield Difference(one, name, value, wanted)


def for_the_reader(side: Side, record: Record) -> dict[str, Any]:
    """Those that say what the operator computes."""
    return {
        name: value
        for name, value in _own(side, record)[0].items()
        if value not in (None, "", []) and not name.endswith("_views")
    }


def _common(side: Side, records: Sequence[Record]) -> dict[str, list[tuple[Record, str, Any, float]]]:
    found: dict[str, list[tuple[Record, str, Any, float]]] = {}
    has_a_sum = any(side.kind(each) is Kind.REDUCTION for each in records)
    for record in records:
        kind, (arguments, precision) = side.kind(record), _own(side, record)
        for name, value in arguments.items():
            common = _COMMON_NAMES.get(name)
            if kind is Kind.ELEMENTWISE:  # a norm that is written out adds its epsilon to a variance
                is_tiny = isinstance(value, float) and 0 < value < _LARGEST_EPSILON
                is_added = (
                    is_tiny and size_of(record) < size_of(records[0]) and (record.min or 0) >= value * 0.99
                )
                common, name = ("eps", "eps") if has_a_sum and is_added else (None, name)
            if common and value not in (None, [], 0.0) and kind in _SHARED_BY.get(common, (kind,)):
                found.setdefault(common, []).append((record, name, value, precision))
    return found


def across_runtimes(
    ours: Side, theirs: Side, one: Sequence[Record], other: Sequence[Record]
) -> Iterator[Difference]:
    """Only an argument that each group has exactly once is compared."""
    first, second = _common(ours, one), _common(theirs, other)
    for common in first.keys() & second.keys():
        if len(first[common]) == len(second[common]) == 1:
            (record, name, value, precision), (_, _, wanted, other_precision) = (
                *first[common],
                *second[common],
            )
            is_one_type = isinstance(value, str) == isinstance(wanted, str)
            if is_one_type and not _are_equal(value, wanted, max(precision, other_precision)):
                yield Difference(record, name, value, wanted)
