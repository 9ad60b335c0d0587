"""Reading: one recorded operator, while a reader works out what it computes."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dbgext.operators.functions import (
    COMMUTATIVE,
    COMPARISONS,
    FUNCTIONS,
    Described,
    Operand,
    Shaped,
    is_placeholder,
)

Meaning = tuple[str, dict[str, Any]]  # a function and its normalised arguments
Reader = Callable[["Reading"], Meaning]
_REQUIRED: Any = object()
_SOFTPLUS_IS_LINEAR = 20  # from here on, to better than float32's precision
NOT_FINITE = ("inf", "-inf", "nan")


class UnknownPart(ValueError):
    """An input or an argument that a reader has no use for, or not with this value."""

    def __init__(self, name: str) -> None:
        self.name = name


def require(condition: object) -> None:
    """Raises ValueError, which leaves the operator without a function."""
    if not condition:
        raise ValueError("the operator is not understood")


def is_float(dtype: str | None) -> bool:
    return "float" in (dtype or "")


def as_float32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return value


@functools.lru_cache(maxsize=1024)
def _shortest(value: float) -> float:
    """The number with the fewest digits that is the same float32, such as 1e-05 for 9.99999974e-06."""
    exact = as_float32(value)
    candidates = (float(f"{exact:.{digits}g}") for digits in range(1, 10))
    return next((each for each in candidates if as_float32(each) == exact), value)


def by_name(table: Mapping[str, Any]) -> dict[str, Any]:
    """Spreads out a table whose keys are several names with spaces between."""
    return {name: entry for names, entry in table.items() for name in names.split()}


def plain(function: str, **arguments: Any) -> Reader:
    return lambda _: (function, arguments)


def renamed(function: str, **names: str) -> Reader:
    """For an operator whose arguments only have other names."""
    return lambda op: (function, op.renamed(**names))


def ignoring(names: str, reader: Reader) -> Reader:
    def read(op: Reading) -> Meaning:
        op.ignore(names)
        return reader(op)

    return read


def leaky_relu(slope: float) -> Meaning:
    return ("leaky_relu", {"slope": slope}) if slope else ("relu", {})


def clamp(low: Any, high: Any) -> Meaning:
    """Return a clamp without its open ends. The largest float is an end, since it replaces an infinity."""
    ends = (("min", low, -math.inf), ("max", high, math.inf))
    return "clamp", {name: end for name, end, open_end in ends if end not in (None, open_end)}


def softplus(beta: float, threshold: float) -> Meaning:
    return "softplus", {"beta": beta, **({"threshold": threshold} if threshold < _SOFTPLUS_IS_LINEAR else {})}


def scaled(factor: float, offset: float) -> Meaning:
    """`x * factor + offset`, as the simplest function that it is."""
    if offset and factor in (1, -1):
        return (
            ("add", {"constant": offset}) if factor == 1 else ("sub", {"constant": offset, "reversed": True})
        )
    return "mul", {"constant": factor, **when_set(offset=offset)}


def when_set(**arguments: Any) -> dict[str, Any]:
    """Those that are neither zero nor empty."""
    return {name: value for name, value in arguments.items() if value}


def fused(activation: Meaning | None) -> dict[str, Any]:
    """The arguments that say which activation follows an operator's main function."""
    if activation is None:
        return {}
    return {"activation": activation[0], **FUNCTIONS[activation[0]].defaults, **activation[1]}


def window(rank: int, stride: Any, dilation: Any, before: Any, after: Any) -> dict[str, Any]:
    """The arguments of a convolution or a pooling. One number may stand for all axes."""
    stride, dilation, before, after = (
        for_each_axis(each, rank) for each in (stride, dilation, before, after)
    )
    return {"stride": stride, "dilation": dilation, "padding": [list(each) for each in zip(before, after)]}


def for_each_axis(value: Any, rank: int) -> list[int]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    require(len(values) in (1, rank))
    return values * (rank // len(values))


def same_padding(shape: Sequence[int], size: Sequence[int], stride: Any, dilation: Any) -> list[list[int]]:
    """Before and after, so that the output's size is the input's divided by the stride."""
    axes = zip(shape, size, for_each_axis(stride, len(size)), for_each_axis(dilation, len(size)))
    totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
    return [[each // 2 for each in totals], [each - each // 2 for each in totals]]


def pooling(mode: str, size: Any, counts_padding: Any, ceil_mode: Any, window: dict[str, Any]) -> Meaning:
    is_padded = any(any(pair) for pair in window["padding"])
    return "pooling", {
        "mode": mode, "size": for_each_axis(size, len(window["stride"])), **window,
        "counts_padding": bool(counts_padding and is_padded and mode == "mean"), "ceil_mode": bool(ceil_mode),
    }  # fmt: skip


def last_axes(count: int) -> list[int]:
    require(0 <= count <= 32)
    return list(range(-count, 0))


def transposition(order: Sequence[int]) -> Meaning:
    """Leading axes that stay are left out, since some runtimes have no batch axis."""
    rank = len(order)
    axes = [each % rank - rank for each in order]
    while axes and axes[0] == -len(axes):
        del axes[0]
    return "transpose", {"axes": axes}


def padded(widths: Iterable[Sequence[int]], mode: str, value: Any) -> Meaning:
    """`widths` are the pairs for the last axes."""
    pairs = [list(each) for each in widths]
    while pairs and not any(pairs[0]):
        del pairs[0]
    return "pad", {"padding": pairs, "mode": mode, **({"constant": value or 0} if mode == "constant" else {})}


class Reading:
    """Keeps track of what has been understood. Its methods raise LookupError or ValueError if that fails."""

    def __init__(self, operator: Described, outputs: Sequence[Shaped], names: Iterable[str]) -> None:
        """`names` has one for each of the operator's inputs."""
        self.op, self.outputs = operator.op, outputs
        self.arguments = dict(operator.arguments)
        self.inputs = dict(zip(names, operator.inputs))
        self.roles: dict[str, str] = {}
        self.taken: set[str] = set()
        require(len(self.inputs) == len(operator.inputs))

    def take(self, names: str, default: Any = _REQUIRED) -> Any:
        """The first argument that it has of several names, which spaces separate."""
        for name in names.split():
            if name in self.arguments:
                self.taken.add(name)
                if is_placeholder(value := self.arguments[name]):
                    raise UnknownPart(name)
                return float(value) if value in NOT_FINITE else value
        require(default is not _REQUIRED)
        return default

    def renamed(self, **names: str) -> dict[str, Any]:
        return {ours: self.take(theirs) for ours, theirs in names.items()}

    def ignore(self, names: str) -> None:
        """For arguments that do not change the result, or that the shapes of the outputs tell."""
        self.taken.update(names.split())

    def expect(self, **values: Any) -> None:
        """For arguments that are understood only if they are absent or have these values."""
        for name, value in values.items():
            self.allow(name, value)

    def allow(self, name: str, *values: Any) -> Any:
        """Return an argument that must be one of these values. It is the first if it is absent."""
        if (value := self.take(name, values[0])) not in values:
            raise UnknownPart(name)
        return value

    def assign(self, **names: str) -> None:
        """Gives each role to the inputs of these names, of those that it has."""
        for role, listed in names.items():
            self.roles.update({name: role for name in listed.split() if name in self.inputs})

    def with_role(self, role: str) -> Operand:
        return self.inputs[{each: name for name, each in self.roles.items()}[role]]

    def has(self, role: str) -> bool:
        return role in self.roles.values()

    def shape(self, role: str = "input") -> tuple[int, ...]:
        shape = self.with_role(role).shape
        require(shape is not None)
        return shape or ()

    def axis(self, axis: int, role: str = "input") -> int:
        """Counted from the last."""
        rank = len(self.shape(role)) or 1
        return range(-rank, 0)[axis]

    def axes(self, axes: Any) -> list[int]:
        """Of a reduction, where none stands for all."""
        listed = [axes] if isinstance(axes, int) else axes
        return sorted(map(self.axis, listed)) if listed and self.shape() else last_axes(len(self.shape()))

    def output_axis(self, axis: int) -> int:
        return range(-len(self.outputs[0].shape or ()), 0)[axis]

    def binary(self, function: str, left: Any = None, right: Any = None) -> Meaning:
        """`left` or `right` is that operand's value if it is a constant. The tensor is then the `input`."""
        if left is None and right is None:
            return function, {}
        constant, tensor = ("input", "other") if right is None else ("other", "input")
        changes = {constant: "constant", tensor: "input"}
        self.roles = {name: changes.get(role, role) for name, role in self.roles.items()}
        if right is not None:
            return function, {"constant": right}
        is_reversed = function not in COMPARISONS and function not in COMMUTATIVE.split()
        return COMPARISONS.get(function, function), {"constant": left, **when_set(reversed=is_reversed)}

    def where(self, chosen: Any = None, otherwise: Any = None) -> Meaning:
        """As `binary`, but both may be constants."""
        if chosen is None or otherwise is None:
            return self.binary("where", chosen, otherwise)
        self.roles.update(
            {name: "constant" for name, role in self.roles.items() if role in ("input", "other")}
        )
        return "where", {"constant": otherwise, "chosen": chosen}

    def cast(self) -> Meaning:
        """A copy, if the type stays."""
        dtype = self.outputs[0].dtype or ""
        if dtype == self.with_role("input").dtype:
            return "copy", {}
        require(is_float(dtype) or dtype == "bool" or "int" in dtype)
        return "cast", {"to": "float" if is_float(dtype) else dtype, "dtype": dtype}

    def full(self, constant: Any) -> Meaning:
        dtype = self.outputs[0].dtype
        return "full", {
            "constant": (float if is_float(dtype) else bool if dtype == "bool" else int)(constant)
        }

    def sliced(self, ranges: Mapping[int, slice]) -> Meaning:
        """Axes that are taken whole are left out."""
        shape, kept = self.shape(), []
        for axis, part in sorted((self.axis(axis), part) for axis, part in ranges.items()):
            start, stop, step = part.indices(shape[axis])
            if (start, stop, step) != (0, shape[axis], 1):
                kept.append((axis, start, stop if stop >= 0 else -shape[axis] - 1, step))
        return "slice", {
            name: [each[n] for each in kept] for n, name in enumerate(("axes", "starts", "stops", "steps"))
        }

    def resized(self, mode: str, axes: list[int], aligns: Any, is_centred: bool, scales: Any) -> Meaning:
        """`is_centred` takes a pixel's place to be its centre. Scales that the shapes tell are left out."""
        before, after = self.shape(), self.outputs[0].shape or ()
        is_implied = aligns or not scales or all(before[n] * s == after[n] for n, s in zip(axes, scales))
        return "resize", {
            "mode": mode, "axes": axes, "align_corners": bool(aligns), "half_pixel": is_centred,
            **when_set(scales=not is_implied and scales),
        }  # fmt: skip

    def resized_as_in_onnx(self, mode: str, places: str, rounding: str, cubic: float, scales: Any) -> Meaning:
        """`places` is ONNX's `coordinate_transformation_mode`, and `rounding` its `nearest_mode`."""
        sizes = (self.outputs[0].shape or ())[2:]
        places = "half_pixel" if places == "pytorch_half_pixel" and min(sizes) > 1 else places
        if mode == "nearest":
            require((places, rounding) in (("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")))
        require(places in ("asymmetric", "half_pixel", "align_corners"))
        require(mode != "cubic" or cubic == -0.75)
        return self.resized(
            mode, last_axes(len(sizes)), places == "align_corners", places == "half_pixel", scales
        )

    def finish(self, meaning: Meaning) -> Meaning:
        """Checks that nothing was passed over, and spells the arguments alike for all runtimes."""
        function, arguments = meaning
        known = FUNCTIONS[function]
        types = {each.dtype or "" for each in (*self.inputs.values(), *self.outputs)}
        roles = ("shape", "constant", *known.roles)
        left = [name for name in self.inputs if self.roles.get(name) not in roles]
        if left := left or [name for name in self.arguments if name not in self.taken]:
            raise UnknownPart(left[0])
        require(not any("complex" in each for each in types))
        # Kernels take their numbers as float32, unless they work in float64 or on integers.
        is_exact = "float64" in types or not any(map(is_float, types))
        spelt = {name: value for name, value in known.defaults.items() if not self.has(name)}
        return function, {name: _spelt(value, is_exact) for name, value in {**spelt, **arguments}.items()}


def _spelt(value: Any, is_exact: bool) -> Any:
    if isinstance(value, float):
        return str(value) if not math.isfinite(value) else value if is_exact else _shortest(value)
    if isinstance(value, (list, tuple)):
        return [_spelt(each, is_exact) for each in value]
    require(value is None or isinstance(value, (int, str)))
    return value
