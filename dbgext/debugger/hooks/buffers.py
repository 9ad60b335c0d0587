"""Sorts the accesses of a call into buffers: one for each variable, or for each pointer that has no name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dbgext.debugger.footprints.decoding import MAYBE_FLOATS
from dbgext.debugger.footprints.footprint import Footprint, Span
from dbgext.debugger.footprints.numbers import CannotFollow, Root
from dbgext.debugger.hooks.variables import Variable, Variables, dtypes_behind, part_at
from dbgext.debugger.values import cxx
from dbgext.tensor.dtypes import DTYPES, DType


def bounds_of(spans: Iterable[Span]) -> tuple[int, int]:
    lows, highs, *_ = zip(*spans)
    return min(lows), max(highs)


@dataclass(eq=False)
class Buffer:
    variable: Variable | None
    root: Root
    is_exact: bool  # see Variables.is_exact
    spans: list[Span] = field(default_factory=list)
    strides: set[int] = field(default_factory=set)

    @property
    def bounds(self) -> tuple[int, int]:
        return bounds_of(self.spans)

    @property
    def length(self) -> int:
        low, high = self.bounds
        return high - low

    @property
    def is_written(self) -> bool:
        return any(each.access.is_store for each in self.spans)

    @property
    def floats(self) -> set[str]:
        """What its instructions tell of its numbers."""
        return {each.access.floats for each in self.spans if each.access.floats}

    @property
    def is_raw(self) -> bool:
        """Whether it is declared as bytes and holds floats, as an arena does."""
        dtype = self.variable and self.variable.dtype
        is_wider = all(each.access.size > 1 for each in self.spans)
        return bool(dtype and dtype.size == 1 and is_wider and self.floats - {MAYBE_FLOATS})


def _is_array_of_blocks(whole: Variable, spans: list[Span]) -> bool:
    """Return whether the call goes through several structs of numbers, as quantised weights are kept."""
    if whole.is_single or whole.type.kind != "struct":
        return False
    low, high = ((each - whole.address) // whole.type.size for each in bounds_of(spans))
    fields = cxx.all_fields(whole.type)
    return high > low + 1 and all(cxx.array_layout(each.type)[1] for each in fields)


def _block_members(whole: Variable, spans: list[Span]) -> dict[Variable | None, list[Span]]:
    step, parts = whole.type.size, dict["Variable | None", list[Span]]()
    for span in spans:
        first = whole.address + (span.low - whole.address) % step
        part = part_at(whole, first)
        if not (part and part.size and first + span.access.size <= part.address + part.size):
            raise CannotFollow(f"it copies the structs at {whole.name} whole")
        parts.setdefault(part._replace(is_single=False, step=step), []).append(span)
    return parts


def _parts(whole: Variable | None, spans: list[Span]) -> dict[Variable | None, list[Span]]:
    """Split what a pointer reaches by the members that it lies in."""
    if whole is None or whole.dtype or not whole.type.size or whole.type.kind == "void":
        return {whole: spans}
    if _is_array_of_blocks(whole, spans):
        return _block_members(whole, spans)
    parts: dict[Variable | None, list[Span]] = {}
    for span in spans:
        known = (each for each in parts if each and 0 <= span.low - each.address < (each.size or 0))
        parts.setdefault(next(known, None) or part_at(whole, span.low), []).append(span)
    return parts


def buffers_of(footprint: Footprint, variables: Variables) -> list[Buffer]:
    found: dict[object, Buffer] = {}
    for root, spans in footprint.spans.items():
        for variable, inside in _parts(variables.of(root), spans).items():
            key = (variable.name, variable.address) if variable else root.address
            buffer = found.setdefault(key, Buffer(variable, root, variables.is_exact(root)))
            buffer.spans += inside
            buffer.strides |= footprint.strides[root]
    return list(found.values())


def _are_one(first: Buffer, second: Buffer) -> bool | None:
    """Return None for two that only touch, as two tensors may, and as the halves of one do."""
    if first.variable and second.variable:
        return first.variable == second.variable
    if (gap := second.bounds[0] - first.bounds[1]) != 0:
        return gap < 0
    # The last few elements of a vectorised loop are touched one by one.
    return second.length < max(each.access.size for each in first.spans) or None


def joined(buffers: list[Buffer], variables: Variables) -> list[Buffer]:
    """Join the several pointers that optimised code has into one tensor, of which at most one has a name."""
    for buffer in buffers:
        named = variables.parameter_at(buffer.bounds[0], is_written=False)
        if named and named.dtype and not buffer.is_exact:
            buffer.variable = named
    lost = variables.unused({each.variable.address for each in buffers if each.variable})
    kept = sorted(buffers, key=lambda each: (each.bounds[0], each.variable is None))
    while True:
        answers = {pair: _are_one(*pair) for pair in zip(kept, kept[1:])}
        pairs = [pair for pair, answer in answers.items() if answer]
        if (
            not pairs
            and all(each.dtype for each in lost)
            and sum(not each.variable for each in kept) > len(lost)
        ):
            pairs = [pair for pair, answer in answers.items() if answer is None]
        if not pairs:
            return sorted(kept, key=buffers.index)
        first, second = min(pairs, key=lambda pair: min(each.length for each in pair))
        if first.variable is None and second.variable:
            first.variable, first.root, first.is_exact = second.variable, second.root, second.is_exact
        first.spans += second.spans
        first.strides |= second.strides
        kept.remove(second)


def _own_dtype(buffer: Buffer, declared: set[DType | None]) -> DType | None:
    if buffer.variable and buffer.variable.dtype and not buffer.is_raw:
        return buffer.variable.dtype
    if computed := buffer.floats - {MAYBE_FLOATS}:
        found = {DTYPES.get(each) for each in computed}
    elif buffer.variable:  # a void*
        found = {DTYPES["uint8"]}
    elif len(declared) == 1:
        found = set(declared)
    elif buffer.floats:
        found = {each for each in declared if each and each.kind == "float"}
    elif None not in declared and not all(each.access.is_bulk for each in buffer.spans):
        found = {each for each in declared if each and each.kind != "float"}
    else:
        return None
    return found.pop() if len(found) == 1 else None


def dtypes_of(buffers: list[Buffer], variables: Variables) -> dict[Buffer, DType | None]:
    """A type that debug info does not tell must follow from the instructions and the parameters."""
    declared = {dtype for each in (*variables.given, *variables.lost) for dtype in dtypes_behind(each)}
    found = {each: _own_dtype(each, declared) for each in buffers}
    left = [
        each.dtype for each in variables.unused({each.variable.address for each in buffers if each.variable})
    ]
    for buffer, dtype in found.items():
        if buffer.variable is None and dtype and dtype in left:
            left.remove(dtype)
    return {buffer: dtype or (left[0] if len(set(left)) == 1 else None) for buffer, dtype in found.items()}
