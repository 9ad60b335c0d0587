"""Loops: skips the turns of a loop that go like the two before, so that a call of any size is followed soon.

Where every address and every compared number moves by a fixed step, the turn at which some branch first goes
the other way can be computed. That turn is run, and must be as foreseen. Otherwise no turn is skipped.

Integers that a loop reads along an array, such as indices or a mask, may be alike at both ends and differ in
between. So one turn is run without them, and must still be as foreseen.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from dbgext.debugger.footprints.machine import UNKNOWN_FLAGS, Access, Decision, Lanes, Machine
from dbgext.debugger.footprints.numbers import CannotFollow, Number, Root

_MARGINS = (0, 8)  # turns left to run; near its end, a loop's inner loops may be too short to go alike


class Irregular(Exception):
    """A loop did not go as foreseen. Its argument is the loop's top."""


class Endless(Exception):
    """A guess has led into a loop that goes nowhere."""


class _Mark(NamedTuple):
    events: int
    stores: int
    registers: list[Number]
    vectors: dict[int, Lanes]


class _Forecast(NamedTuple):
    top: int
    start: int
    events: list[Access | Decision | int]
    numbers: list[int]


def _turns_until_change(decision: Decision, difference: int, step: int) -> int | None:
    """Return how many turns from now a decision first goes the other way, if ever."""
    if decision.test is None or step == 0:
        return None
    crossing = max(-difference // step, 0)
    turns = (each for each in (1, crossing, crossing + 1) if each > 0)
    return next(
        (each for each in turns if decision.test(difference + each * step, 0) != decision.outcome), None
    )


def _unrolled_step(starts: list[int], step: int) -> list[int]:
    """Return the step between the rows that one turn goes through side by side, if it takes several."""
    gaps = (each - starts[0] for each in starts[1:])
    tiles = (
        gap for gap in gaps if step % gap == 0 and {*range(starts[0], starts[0] + step, gap)} <= {*starts}
    )
    return list(itertools.islice(tiles, 1))


def _advanced(first: Number, second: Number, third: Number, turns: int) -> Number:
    if first is None or second is None or third is None or third - second != second - first:
        return None
    return third + (third - second) * turns


class Loops:
    def __init__(self, machine: Machine, failures: Mapping[int, int]) -> None:
        """`failures` counts for each top how often its loop has not gone as foreseen."""
        self._machine, self._failures = machine, failures
        self._marks: dict[tuple[int, int], list[_Mark]] = defaultdict(list)
        self._last_steps: dict[int, list[int]] = {}
        self._forecasts: list[_Forecast] = []
        self.skipped: list[tuple[Access, int, int]] = []  # each with the range that it passed over
        self.strides: dict[Root, set[int]] = defaultdict(set)  # in bytes, from one row to the next

    def check(self, is_final: bool = False) -> None:
        """Raise if a turn that was foreseen has gone otherwise."""
        machine, waiting = self._machine, []
        for each in self._forecasts:
            end = each.start + len(each.numbers)
            if end > len(machine.numbers) and not is_final:
                waiting.append(each)
            elif machine.numbers[each.start : end] != each.numbers or (
                machine.events[each.start : each.start + len(each.events)] != each.events
            ):
                raise Irregular(each.top)
        self._forecasts = waiting

    def reached(self, top: int, depth: int) -> None:
        """The call has come to an address that a jump has gone back to."""
        machine, marks = self._machine, self._marks[top, depth]
        machine.hidden.pop((top, depth), None)
        if self._forecasts:
            self.check()
        marks.append(
            _Mark(
                len(machine.events), len(machine.memory.stores), machine.registers[:], dict(machine.vectors)
            )
        )
        del marks[:-3]
        if len(marks) < 3:
            return
        first, second, third = (each.events for each in marks)
        if third - second != second - first or machine.events[first:second] != machine.events[second:]:
            return
        events, numbers = machine.events[second:], machine.numbers[second:]
        steps = list(map(operator.sub, numbers, machine.numbers[first:second]))
        is_regular = self._failures[top] < len(_MARGINS)
        if is_regular or steps == self._last_steps.get(top):  # or else an index may have made the step
            self._note_strides(events, numbers, steps)
        self._last_steps[top] = steps
        if is_regular:
            self._skip(top, depth, marks, events, numbers, steps)

    def _note_strides(
        self, events: list[Access | Decision | int], numbers: list[int], steps: list[int]
    ) -> None:
        """A step is a row's length unless it only leads from one vector of an inner loop to the next."""
        moving: dict[tuple[Root, int], list[tuple[Access, int]]] = defaultdict(list)
        for event, address, step in zip(events, numbers, steps):
            if step and isinstance(event, Access):
                moving[event.root, abs(step)].append((event, address))
        for (root, step), found in moving.items():
            has_inner_loop = len({access for access, _ in found}) < len(found)
            width = max(at + access.size for access, at in found) - min(at for _, at in found)
            if has_inner_loop or width < step:
                self.strides[root].add(step)
                starts = sorted({at for access, at in dict(reversed(found)).items()})
                self.strides[root].update(
                    each for each in _unrolled_step(starts, step) if each > found[0][0].size
                )

    def _skip(
        self,
        top: int,
        depth: int,
        marks: list[_Mark],
        events: list[Access | Decision | int],
        numbers: list[int],
        steps: list[int],
    ) -> None:
        machine = self._machine
        changes = [
            (turns, place)
            for place, event in enumerate(events)
            if isinstance(event, Decision)
            and (turns := _turns_until_change(event, numbers[place], steps[place]))
        ]
        if not changes:
            is_guessed = any(isinstance(each, Decision) and not each.test for each in events)
            if is_guessed and any(step and isinstance(each, Access) for each, step in zip(events, steps)):
                raise CannotFollow("it goes as far as its values say")
            if is_guessed or (not any(steps) and marks[1].registers == marks[2].registers):
                raise Endless
            return
        turns, place = min(changes)
        is_cut_short = any(isinstance(each, Access) for each in events[place:])
        if margin := _MARGINS[self._failures[top]] or is_cut_short:
            turns, place = turns - margin, len(events)
        if turns < 3:
            return
        integers = {
            address + step * (turns - 1)
            for event, address, step in zip(events, numbers, steps)
            if step and isinstance(event, Access) and not (event.is_store or event.floats)
        }
        for event, address, step in zip(events, numbers, steps):
            if step and isinstance(event, Access):
                low, high = sorted((address, address + step * (turns - 1)))
                self.skipped.append((event, low, high + event.size))
                if event.is_store:
                    machine.blank(event.root, low, high + event.size)
        self._advance(marks, turns - 1 - bool(integers))
        machine.log(top, turns)
        foreseen = [number + step * turns for number, step in zip(numbers[: place + 1], steps)]
        expected = events[:place]
        if integers:
            machine.hidden[top, depth] = integers
            foreseen[:0] = [number + step * (turns - 1) for number, step in zip(numbers, steps)]
            expected[:0] = events
        self._forecasts.append(_Forecast(top, len(machine.events), expected, foreseen))
        marks.clear()

    def _advance(self, marks: list[_Mark], turns: int) -> None:
        """Whatever does not move by a fixed step becomes unknown."""
        machine, (first, second, third) = self._machine, marks
        machine.registers[:] = [
            _advanced(*each, turns) for each in zip(first.registers, second.registers, third.registers)
        ]
        machine.vectors = {
            number: [
                _advanced(*each, turns) for each in zip(first.vectors[number], second.vectors[number], lanes)
            ]
            for number, lanes in third.vectors.items()
            if number in first.vectors and number in second.vectors
        }
        machine.flags = UNKNOWN_FLAGS
        stores = machine.memory.stores
        earlier, later = stores[first.stores : second.stores], stores[second.stores :]
        before = {(address, size): old for address, size, old, _ in reversed(earlier)}
        between = {(address, size): new for address, size, _, new in earlier}
        for place, now in {(address, size): new for address, size, _, new in later}.items():
            if place in between:
                machine.memory.store(*place, _advanced(before[place], between[place], now, turns))
