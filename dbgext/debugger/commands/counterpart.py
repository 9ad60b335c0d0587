"""Picking one tensor of a run or an archive: by its name, or as the counterpart of a live one."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.debugger.probes.stops import Named, OperatorStop, own_names
from dbgext.debugger.values.resolve import NeedsShape
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import Tensor
from dbgext.verdict.pairing.places import CLOSE, MARGIN, by_value, distance, nearest_first

_MOST_NAMED = 4


class Choice(NamedTuple):
    record: Record
    reason: str  # how it was found, and any doubt


class Live(NamedTuple):
    """The tensor whose counterpart is wanted."""

    text: str
    tensor: Callable[[], Tensor]
    stop: OperatorStop | None = None
    named: Named | None = None
    inputs: Callable[[], list[Tensor]] = list  # if it is an operator's output


def split_member(word: str) -> tuple[str, str | None]:
    """PATH:NAME. Both may hold colons, so the path is the shortest start that exists."""
    word = os.path.expanduser(word)
    if not os.path.exists(word):
        for colon in re.finditer(r"(?<!:):(?!:)", word):
            path = word[: colon.start()]
            if os.path.exists(path) or path.lower().endswith((".npz", ".safetensors")):
                return path, word[colon.end() :]
    return word, None


def _is_called(record: Record, name: str) -> bool:
    return name in (record.name, record.name_with_variable, record.extra.get("tensor"))


def address_of(run: Run, record: Record) -> str:
    """What the user would type for just this tensor."""
    is_unique = sum(_is_called(each, record.name) for each in run) == 1
    return f"{run.path}:{record.name}" + ("" if is_unique else f"#{record.seq}")


def _listed(run: Run, records: list[Record]) -> str:
    shown = [f"{address_of(run, each)} (step {each.step})" for each in records[:_MOST_NAMED]]
    return ", ".join(shown) + ", ..." * (len(records) > _MOST_NAMED)


def records_named(run: Run, name: str) -> list[Record]:
    """NAME, or NAME#SEQ, or #SEQ. Never empty."""
    found = [each for each in run if _is_called(each, name)]
    if not found and (numbered := re.fullmatch(r"(.*)#(\d{1,18})", name)):
        found = [each for each in run if each.seq == int(numbered[2])]
        found = [each for each in found if not numbered[1] or _is_called(each, numbered[1])]
    if not found:
        names = list(dict.fromkeys(each.name for each in run))
        near = difflib.get_close_matches(name, names, _MOST_NAMED) or names[:_MOST_NAMED]
        hint = f"it has {', '.join(near)}" if near else "it is empty"
        raise DbgextError(f"{run.path} has no tensor named '{name}'", f"{hint}, and `dbgext show` lists all")
    return found


def only_one(run: Run, records: list[Record]) -> Record:
    if len(records) != 1:
        raise DbgextError(f"{len(records)} tensors of {run.path} could be meant", _name_one(run, records))
    return records[0]


def _name_one(run: Run, records: list[Record]) -> str:
    return f"name one, such as {_listed(run, records)}" if records else "list them with `dbgext show`"


def _at_the_same_place(run: Run, stop: OperatorStop, named: Named) -> list[Record]:
    """The same tensor of each call in the run that could be this one."""
    call, position, slot = stop.call, stop.position, named.operand.slot
    calls: dict[int, list[Record]] = {}
    for each in run:
        is_alike = each.call is not None and (each.op, each.scope) == (call.op, call.origin.scope)
        if is_alike and not each.depth and (position is None or each.step == position.step):
            calls.setdefault(each.operator_number, []).append(each)
    numbers = sorted(calls)
    if position is not None:
        numbers = numbers[position.occurrence : position.occurrence + 1]
    operators = {each.call: each for each in run.graph} if named.role == "input" else {}
    wanted: set[int | None] = set()
    for number in numbers:
        own = [each.seq for each in calls[number] if (each.role, each.slot) == (named.role, slot)]
        given = (
            [each for each in operators[number].inputs if each.slot == slot] if number in operators else []
        )
        wanted.update(own if own else (each.producer for each in given if not each.is_part))
    found = [each for each in run if each.seq in wanted]
    if numbers and not found and named.role == "input":
        raise DbgextError(f"{run.path} did not keep this operator's input", "record it with --inputs")
    return found


def _checked(run: Run, live: Live, record: Record, reason: str) -> Choice:
    """A fault makes values differ too, so they never overrule a name. They only raise a doubt."""
    try:
        ours = live.tensor()
    except NeedsShape:  # a bare pointer, which will take the record's
        return Choice(record, reason)
    is_far = record.has_values and not distance(ours, run.tensor(record)) < CLOSE
    if is_far and (other := by_value(run, ours, run.records)):
        reason += f", though the values are those of {address_of(run, other)}"
    return Choice(record, reason)


def among(run: Run, live: Live, records: list[Record], reason: str) -> Choice:
    """One of the records that fit by their name or operator."""
    position = live.stop.position if live.stop else None
    in_step = [each for each in records if position and each.step == position.step]
    if len(records) > 1 and live.stop and live.named:
        placed = {each.seq for each in _at_the_same_place(run, live.stop, live.named)}
        in_step = [each for each in records if each.seq in placed] or in_step
    records = in_step or records
    if len(records) == 1:
        return _checked(run, live, records[0], reason)
    best = by_value(run, live.tensor(), records) or only_one(run, records)
    return Choice(best, f"{reason}, and of {len(records)} such the one with close values")


def counterpart(run: Run, live: Live) -> Choice:
    placed = _at_the_same_place(run, live.stop, live.named) if live.stop and live.named else []
    if placed:
        return among(run, live, placed, "by operator")
    position = live.stop.position if live.stop else None
    steps = {each.step for each in run}
    if position and position.step not in steps and (run.graph or len(steps) > 1):
        raise DbgextError(f"{run.path} has no step {position.step}", "name a tensor as RUN:NAME")
    records = [each for each in run if not position or len(steps) == 1 or each.step == position.step]
    names = own_names(live.named.operand) if live.named else []
    if not (live.named and any(each.call is not None for each in run)):
        names.append(live.text)  # in a trace, "input" is the model's and not this operator's parameter
    for name in names:
        if found := [each for each in records if _is_called(each, name)]:
            return among(run, live, found, "by name")
    ours = live.tensor()
    best = by_value(run, ours, records)
    # An operator that wrongly did nothing has the values of the tensor before it.
    theirs = run.tensor(best) if best else None
    limit = MARGIN * distance(ours, theirs) if theirs else 0
    if best and theirs and all(distance(each, theirs) > limit for each in live.inputs()):
        return Choice(best, "by its values alone")
    nearest = [each for _, each in nearest_first(run, ours, records)]
    raise DbgextError(
        f"no tensor of {run.path} is clearly the counterpart of {live.text}", _name_one(run, nearest)
    )
