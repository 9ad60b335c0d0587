"""Output: finds the tensor that an --out names when the call returns, wherever the call has put it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.footprint import Footprint
from dbgext.debugger.hooks.lasting import Gone, Lasting, names_in
from dbgext.debugger.hooks.returned import RETURN
from dbgext.debugger.values.cuda import CUDA_DRIVER
from dbgext.debugger.values.devices import CopiedView, OnCuda
from dbgext.debugger.values.expressions import Evaluate, TensorExpression, value_of
from dbgext.debugger.values.registers import is_vector_register
from dbgext.debugger.values.resolve import Pointer, ViewFlags, apply_flags, locate
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_Find = Callable[[Debuggee, Evaluate, ViewFlags], "TensorView | Pointer"]


@dataclass
class Effect:
    """What all the calls of a function have done to one of its outputs."""

    was_seen: bool = False
    had_values: bool = False
    was_changed: bool = False

    def doubt(self, function: str, text: str) -> str | None:
        if self.was_seen and not self.had_values:
            return f"--out {text} was empty after every call of {function}; for a result, use --out return"
        if self.was_seen and not self.was_changed:
            return f"no call of {function} changed --out {text}; name the tensor that it writes, or use --in"
        return None


def view_anywhere(find: Callable[[], TensorView | Pointer], flags: ViewFlags) -> TensorView:
    """Return a view even if it lies on a GPU, from where DeviceCalls will have it copied."""
    try:
        return apply_flags(find(), flags)
    except OnCuda as found:
        return apply_flags(found.view(), flags)


class Output:
    """Made when a call begins."""

    def __init__(self, process: Debuggee, tensor: TensorExpression, lasting: Lasting, effect: Effect) -> None:
        self._process, self._tensor, self._lasting, self._effect = process, tensor, lasting, effect
        self.before: TensorView | None = None
        self.failure: DbgextError | None = None  # of finding `before`
        self.footprint: Footprint | None = None
        self._is_pointer = self._is_fixed = False
        lasting.keep(tensor)
        try:
            if RETURN not in names_in(tensor):
                self.before = self._find(lasting.on_entry, tensor.find)
        except DbgextError as error:
            self.failure = error
        is_needed = not effect.was_changed or (self.can_move and self._is_pointer)
        self._contents = self._checksum(self.before) if self.before and is_needed else None

    def fix(self, view: TensorView) -> None:
        """Take this for the output, whatever its expression gives."""
        self.before, self._is_fixed, self._contents = view, True, self._checksum(view)

    def _find(self, evaluate: Evaluate, find: _Find) -> TensorView:
        flags = self._tensor.resolved_flags(self._process.host, evaluate)

        def found() -> TensorView | Pointer:
            place = find(self._process, evaluate, flags)
            self._is_pointer = isinstance(place, Pointer)
            return place

        return view_anywhere(found, flags)

    def _located(self, process: Debuggee, evaluate: Evaluate, flags: ViewFlags) -> TensorView | Pointer:
        text = self._tensor.text
        return (
            self._tensor.find(process, evaluate, flags)
            if "@" in text or is_vector_register(process, text)
            else locate(process, value_of(text, evaluate), flags)
        )

    @property
    def can_move(self) -> bool:
        """Whether the call could put another plain buffer in its place."""
        if self._is_fixed or not (self.before and self.before.size):
            return False
        if self._is_pointer:
            return self._lasting.can_change(self._tensor.text)
        return self.before.type_name == "std::vector"

    def _checksum(self, view: TensorView) -> int | None:
        # CUDA's work may still be queued.
        if not (isinstance(view, CopiedView) or self._process.module_named(CUDA_DRIVER)):
            with contextlib.suppress(DbgextError):
                return self._process.memory.checksum(*view.byte_range())
        return None

    def _is_left_behind(self, before: TensorView, after: TensorView | None) -> bool | None:
        """Return whether the result is in the buffer that the name has left, or None if that is unclear."""
        old, new = before.byte_range(), after.byte_range() if after and after.size else None
        if footprint := self.footprint:
            if not footprint.touches(*old, is_store=True) or old[0] in footprint.freed:
                return False
            allocates = any(each.is_allocated for each in footprint.pointers.values())
            return None if new and (allocates or footprint.touches(*new, is_store=True)) else True
        if not self._is_pointer:
            return False if new else None
        if self._contents is not None and self._contents == self._checksum(before):
            return False
        return True if new and new[0] == old[1] else None  # a cursor that has moved past what it wrote

    def _view(self) -> TensorView:
        before, tensor = self.before, self._tensor
        is_simple = self._is_pointer and not (tensor.scale or self._lasting.can_change(tensor))
        if before and (is_simple or self._is_fixed):
            return before
        try:
            after = self._find(self._lasting.on_return, self._located)
        except Gone as error:
            if before:
                return before
            raise self.failure or error from None
        except DbgextError:
            if before and self.footprint and self._is_left_behind(before, None):
                return before
            raise
        if not (before and before.size) or (after.size and after.byte_range()[0] == before.byte_range()[0]):
            return after
        if (is_left_behind := self._is_left_behind(before, after)) is None:
            raise DbgextError(
                f"the call moves {tensor.text}, and it is unclear which buffer has the result; "
                "use --out return, or name a line after the call"
            )
        return before if is_left_behind else after

    def view(self) -> TensorView:
        """Return the tensor. The call must just have returned."""
        view, effect, before = self._view(), self._effect, self.before
        effect.was_seen, effect.had_values = True, effect.had_values or view.size > 0
        if view.size and not effect.was_changed:
            is_same_place = before and self._contents is not None and before.byte_range() == view.byte_range()
            effect.was_changed = not is_same_place or self._contents != self._checksum(view)
        return view
