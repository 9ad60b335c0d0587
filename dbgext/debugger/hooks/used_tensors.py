"""The tensors that a call reads and writes, from its footprint and the debug info."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

from dbgext.debugger.footprints.decoding import MAYBE_FLOATS
from dbgext.debugger.footprints.footprint import Footprint, Span
from dbgext.debugger.footprints.numbers import CannotFollow
from dbgext.debugger.hooks.buffers import Buffer, bounds_of, buffers_of, dtypes_of, joined
from dbgext.debugger.hooks.entry import Entry
from dbgext.debugger.hooks.returned import RETURN
from dbgext.debugger.hooks.sizes import shape_of
from dbgext.debugger.hooks.variables import Holder, Variable, Variables
from dbgext.debugger.values.resolve import ViewFlags, locate
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import TensorView, dense_strides

_LEAST_COVERED = 0.1  # of a range, for it to be one tensor
_TWO_POINTERS = 16  # bytes


class UsedTensor(NamedTuple):
    name: str | None
    is_output: bool
    view: TensorView
    variable: Variable | None
    is_allocated: bool  # then the view's address is made up, and only the name can find it
    is_whole: bool  # its name alone gives this view
    is_scattered: bool  # the call writes only here and there in it


def _covered(spans: list[Span]) -> int:
    total = end = 0
    for low, high in sorted({(each.low, each.high) for each in spans}):
        total, end = total + max(high - max(low, end), 0), max(end, high)
    return total


def _is_steered_by_values(buffer: Buffer) -> bool:
    """Return whether guessed branches have led to different places, as when an expert is chosen."""
    walks = {each.walk for each in buffer.spans}
    reached = (bounds_of(each for each in buffer.spans if each.walk == walk) for walk in walks)
    return len(walks) > 1 and buffer.bounds not in reached


def _is_written_by_guess(buffer: Buffer, walks: int) -> bool:
    stores = [each for each in buffer.spans if each.access.is_store]
    return len({_covered([each for each in stores if each.walk == walk]) for walk in range(walks)}) > 1


def _view(buffer: Buffer, spans: list[Span], dtype: DType, sizes: Mapping[str, int]) -> TensorView:
    """Return the range that some accesses reach, without the ends of its rows if they leave those out."""
    (low, high), unit = bounds_of(spans), dtype.size
    if buffer.variable and buffer.variable.is_number:
        return TensorView(buffer.variable.address, (), dtype)
    low -= (low - buffer.variable.address) % unit if buffer.variable else 0
    count = math.ceil((high - low) / unit)
    strides = {each // unit for each in buffer.strides if each % unit == 0}
    row = min((each for each in strides if 1 < each < count), default=0)
    ends = ((each.low - low) % (row * unit) + each.access.size for each in spans if not each.is_skipped)
    width = math.ceil(max(ends) / unit) if row else 0
    is_whole = 0 < width < row and _covered(spans) >= ((count - width) // row + 1) * width * unit
    if not is_whole or (count - width) % row:
        return TensorView(low, shape_of(count, strides, sizes), dtype)
    *outer, last = padded = shape_of(count - width + row, strides, sizes)
    outer = outer if last == row else [math.prod(padded) // row]
    return TensorView(low, (*outer, width), dtype, dense_strides((*outer, row)))


def _block_view(member: Variable, spans: list[Span], dtype: DType) -> TensorView:
    """Return one member of each of the structs that some accesses reach."""
    assert member.step and member.size
    if member.step % dtype.size:
        raise CannotFollow(f"it goes through {member.name} in packed structs")
    low, high = bounds_of(spans)
    first, last = ((each - member.address) // member.step for each in (low, high - 1))
    rank = 1 + (member.size > dtype.size)
    shape, strides = (last - first + 1, member.size // dtype.size), (member.step // dtype.size, 1)
    return TensorView(member.address + first * member.step, shape[:rank], dtype, strides[:rank])


class UsedTensors:
    """`tensors` has the inputs and outputs, in the order of the parameters. Raises CannotFollow."""

    def __init__(self, entry: Entry, footprint: Footprint, variables: Variables) -> None:
        self._process, self._frame = entry.process, entry.frame
        self._footprint, self._variables = footprint, variables
        touched = [each for each in buffers_of(footprint, variables) if not self._is_constant(each)]
        self.sizes = {**variables.sizes, **self._integers(touched)}
        # Then the numbers among the parameters decide all that the call does.
        self.reads_only_floats = all(
            (given := each.variable)
            and given in variables.given
            and given.dtype
            and given.dtype.kind == "float"
            for each in touched
        )
        dtypes = dtypes_of(joined(list(filter(self._holds_data, touched)), variables), variables)
        # Then a range with gaps is a table, in which the call looks rows up.
        self._has_indices = any(each and each.kind != "float" and each.size > 1 for each in dtypes.values())
        found = (self._tensor(*each, is_output) for each in dtypes.items() for is_output in (False, True))
        self.tensors = sorted(
            self._with_lost_names([each for each in found if each]),
            key=lambda each: (each.variable.rank, each.name) if each.variable else (math.inf, each.view.size),
        )

    def _is_constant(self, buffer: Buffer) -> bool:
        return not (buffer.variable or buffer.is_written) and bool(
            self._process.module_at(buffer.root.address)
        )

    def _integers(self, buffers: list[Buffer]) -> dict[str, int]:
        """Return the members and globals that the call reads and that could be sizes."""
        found = {}
        for buffer in buffers:
            variable = buffer.variable
            if (
                variable
                and variable.is_number
                and variable.type.kind in ("int", "uint")
                and not buffer.is_written
            ):
                with contextlib.suppress(DbgextError):
                    found[variable.name] = self._process.memory.integer(variable.address, variable.type.size)
        return found

    def _holds_data(self, buffer: Buffer) -> bool:
        """Return False for sizes, pointers, text, and memory that is gone by the return."""
        variable, root, accesses = buffer.variable, buffer.root, [each.access for each in buffer.spans]
        if root.address in self._footprint.freed or (root.is_allocated and not variable):
            return False
        if variable is None:
            is_in_a_loop = len({each.pc for each in accesses}) < len({each.low for each in buffer.spans})
            is_moved = buffer.is_written or any(each.size > _TWO_POINTERS for each in accesses)
            is_computed = buffer.floats - {MAYBE_FLOATS} or any(each.is_bulk for each in accesses)
            return bool(is_in_a_loop or is_computed or (is_moved and root.address not in self._frame))
        if variable.is_number:
            return buffer.is_written and variable.type.kind == "float"
        is_text = variable.type.names[0] == "char" and (root.is_allocated or not buffer.is_written)
        return (buffer.is_raw or not is_text) and (variable.dtype is not None or variable.type.kind == "void")

    def _variable(self, buffer: Buffer, is_output: bool) -> Variable | None:
        variables, variable = self._variables, buffer.variable
        if variable and variable in variables.given:
            return variable if buffer.is_exact else variables.parameter_at(variable.address, is_output)
        written = [each for each in buffer.spans if each.access.is_store and is_output]
        returned = (
            each
            for each in variables.kept_in(buffer.root)
            if each.name.startswith(RETURN) and each.address <= bounds_of(written)[0]
        )
        return next(returned, variable) if written else variable

    def _held_view(self, holder: Holder, view: TensorView) -> TensorView | None:
        """Return what a library's object says of itself, if the call uses it all and shows no more axes."""
        with contextlib.suppress(DbgextError):
            held = locate(
                self._process, self._process.host.value_at(holder.address, holder.type), ViewFlags()
            )
            is_same = isinstance(held, TensorView) and held.byte_range() == view.byte_range()
            if isinstance(held, TensorView) and is_same and not len(held.shape) == 1 < len(view.shape):
                return held
        return None

    def _tensor(self, buffer: Buffer, dtype: DType | None, is_output: bool) -> UsedTensor | None:
        spans = [each for each in buffer.spans if each.access.is_store == is_output]
        variable, is_allocated = self._variable(buffer, is_output), buffer.root.is_allocated
        if not (spans if is_output else any(each.is_fresh for each in spans) and not is_allocated):
            return None
        if variable and variable != buffer.variable and variable.dtype and variable.dtype.size > 1:
            dtype = variable.dtype
        if dtype is None or _is_steered_by_values(buffer):
            if is_output:
                what = "to places that depend on its values" if dtype else "numbers of no known type"
                raise CannotFollow(f"it writes {what}")
            return None
        if (
            is_output
            and self._footprint.compares_integers
            and _is_written_by_guess(buffer, self._footprint.walks)
        ):
            raise CannotFollow("it compares vectors of integers to choose where it writes")
        if variable and variable.step:
            view = _block_view(variable, spans, dtype)
            return UsedTensor(variable.name, is_output, view, variable, is_allocated, False, True)
        low, high = bounds_of(spans)
        if variable and variable.size and high > variable.address + variable.size:
            if not is_output and all(each.access.is_bulk for each in spans):
                return None  # it copies the struct, as to pass it by value
            raise CannotFollow(f"it goes through {variable.name} and the members after it in one loop")
        is_conditional = len({each.walk for each in buffer.spans}) > 1 and _covered(spans) < high - low
        spans = buffer.spans if is_conditional else spans
        view = _view(buffer, spans, dtype, self.sizes)
        is_scattered = _covered(spans) < (1 if self._has_indices else _LEAST_COVERED) * view.size * dtype.size
        if is_scattered and not is_output:
            return None
        holder = variable.holder if variable else None
        if held := holder and (view if is_allocated else self._held_view(holder, view)):
            return UsedTensor(holder and holder.name, is_output, held, variable, is_allocated, True, False)
        name, is_whole = (variable.name, variable.is_number) if variable else (None, False)
        return UsedTensor(name, is_output, view, variable, is_allocated, is_whole, is_scattered)

    def _with_lost_names(self, tensors: list[UsedTensor]) -> list[UsedTensor]:
        """Match the tensors that have no name with the parameters that lead to none."""
        lost = self._variables.unused({each.variable.address for each in tensors if each.variable})
        unnamed = {each.view.address for each in tensors if each.name is None}
        if not lost:  # then those on the stack are an inlined call's own
            return [each for each in tensors if each.name or each.view.address not in self._frame]
        if len(lost) != 1 or len(unnamed) != 1 or not lost[0].dtype:
            return tensors
        found = lost[0]._replace(address=unnamed.pop())
        return [each if each.name else each._replace(name=found.name, variable=found) for each in tensors]
