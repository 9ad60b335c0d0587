"""The arguments of the function that called the hook, which it has long since moved elsewhere."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import Thread
from dbgext.native.elf import Symbol
from dbgext.native.homes import Content, Place, contents_after_call
from dbgext.native.stack import Frame
from dbgext.support.errors import DbgextError

STACK = "stack"  # with the offset of a byte among the arguments that the caller pushed
_IS_ENGAGED = 8  # in a std::optional<c10::SymInt>

_Run = tuple[str, int, int]  # a register or what it points to, an offset and a length


class _Layout:
    """Where the arguments are, for one choice of the optional ones that are present."""

    def __init__(self, contents: dict[Place, Content], assumed: dict[Place, int]) -> None:
        self.contents = contents
        self.assumed = assumed
        self.signs: dict[Place, int] = {}  # constants that tell this choice from the others
        self._homes = {held: place for place, held in sorted(contents.items(), reverse=True)}
        self._runs: dict[_Run, list[_Run]] = {}

    def runs(self, wanted: _Run) -> list[_Run]:
        """Empty if some byte is lost."""
        if wanted not in self._runs:
            name, offset, size = wanted
            places = [self._homes.get((name, offset + n)) for n in range(size)]
            runs: list[_Run] = []
            for home, at in filter(None, places if all(places) else []):
                if runs and (runs[-1][0], runs[-1][1] + runs[-1][2]) == (home, at):
                    runs[-1] = (home, runs[-1][1], runs[-1][2] + 1)
                else:
                    runs.append((home, at, 1))
            self._runs[wanted] = runs
        return self._runs[wanted]


def layouts_of(
    instruction: Callable[[int], tuple[str, int]],
    function: range,
    return_address: int,
    numbers: Sequence[str] = (),
    optional_numbers: Sequence[str] = (),
) -> list[_Layout]:
    """The last two name the registers that point to a SymInt, or to an optional one.

    The function copies those and drops the pointers, by a path that depends on which are present.
    """
    instruction = functools.cache(instruction)
    ordinary = frozenset(f"*{name}" for name in (*numbers, *optional_numbers))
    layouts = []
    for flags in itertools.product((0, 1), repeat=len(optional_numbers)):
        assumed = {(f"*{name}", _IS_ENGAGED): flag for name, flag in zip(optional_numbers, flags)}
        contents = contents_after_call(instruction, function, return_address, assumed, ordinary)
        layouts.append(_Layout(contents, assumed))
    for layout in layouts:
        layout.signs = {
            place: held
            for place, held in layout.contents.items()
            if isinstance(held, int) and any(other.contents.get(place, held) != held for other in layouts)
        }
    return layouts


class SavedArguments:
    def __init__(
        self,
        process: Debuggee,
        thread: Thread,
        function: Symbol,
        frames: tuple[Frame, Frame | None],
        numbers: Sequence[str] = (),
        optional_numbers: Sequence[str] = (),
    ) -> None:
        """`frames` are the function's own and its caller's."""
        self._memory = process.memory
        self._thread = thread
        self._frame, self._caller = frames
        key, (_, start, size) = ("argument homes", self._frame.pc), function
        if key not in process.cache:
            code = range(start, start + size)
            try:
                found = layouts_of(process.host.instruction, code, key[1], numbers, optional_numbers)
            except DbgextError:
                found = []
            process.cache[key] = found
        layouts: list[_Layout] = process.cache[key]
        if len(layouts) > 1:
            now = {place: self._now(*place, 1)[0] for place in {at for each in layouts for at in each.signs}}
            layouts = [each for each in layouts if each.signs.items() <= now.items()]
        self._layouts = layouts

    def _now(self, name: str, offset: int, size: int) -> bytes:
        if name[0] != "*":
            return self._thread.register(name).to_bytes(8, "little")[offset : offset + size]
        base = self._frame.sp if name == "*rsp" else self._thread.register(name[1:])
        return self._memory.read(base + offset, size)

    def _as_given(self, layout: _Layout, name: str, offset: int, size: int) -> bytes:
        if name[0] == "*" and layout.runs((name[1:], 0, 8)):
            pointer = int.from_bytes(self._as_given(layout, name[1:], 0, 8), "little")
            return self._memory.read(pointer + offset, size)
        if runs := layout.runs((name, offset, size)):
            return self._now(*runs[0]) if len(runs) == 1 else b"".join([self._now(*run) for run in runs])
        if size == 1 and (name, offset) in layout.assumed:
            return bytes([layout.assumed[name, offset]])
        raise DbgextError("an argument could not be located")

    def read(self, name: str, offset: int, size: int) -> bytes:
        """What a register, the memory that it pointed to ("*rdx") or the STACK held on entry."""
        if name == STACK and self._caller is not None:
            return self._memory.read(self._caller.sp + offset, size)
        if len(self._layouts) == 1:
            return self._as_given(self._layouts[0], name, offset, size)
        found = {self._as_given(layout, name, offset, size) for layout in self._layouts}
        if len(found) != 1:
            raise DbgextError("an argument could not be located")
        return found.pop()

    def pointer(self, name: str, offset: int = 0) -> int:
        return int.from_bytes(self.read(name, offset, 8), "little")

    def pointed_to(self, name: str, offset: int, size: int, stack_offset: int) -> bytes:
        if name == STACK:
            return self._memory.read(self.pointer(STACK, stack_offset) + offset, size)
        return self.read(f"*{name}", offset, size)
