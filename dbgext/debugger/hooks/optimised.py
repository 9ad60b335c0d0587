"""Checks the tensors that debug info gives a call in optimised code against the memory that the call uses.

A compiler may describe `w + layer * n` as plain `w`, or discard `n`. The call's own accesses then stand in.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dbgext.debugger.footprints.footprint import FEW_STEPS, MANY_STEPS, Footprint
from dbgext.debugger.footprints.numbers import CannotFollow
from dbgext.debugger.hooks.entry import Entry
from dbgext.debugger.hooks.lasting import Lasting, names_in
from dbgext.debugger.hooks.used_tensors import UsedTensor, UsedTensors
from dbgext.debugger.hooks.variables import Variables
from dbgext.debugger.values.expressions import TensorExpression
from dbgext.debugger.values.resolve import Pointer, ViewFlags, apply_flags
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_MOST_RIVALS = 4


class Contradicted(DbgextError):
    """Optimised code cannot be shown to use the tensors that its debug info gives."""


class Unchecked(Contradicted):
    """Optimised code cannot be followed, so its debug info cannot be checked."""


@dataclass(eq=False)
class Named:
    tensor: TensorExpression
    is_output: bool
    view: TensorView | None
    failure: DbgextError | None


def _agree(pairs: Iterable[tuple[Named, UsedTensor]], sizes: Mapping[str, int]) -> bool:
    """Return whether each size that the user's shapes name would have one value."""
    values: dict[int | str, int] = dict(sizes.items())
    for wanted, used in pairs:
        items = wanted.tensor.shape or ()
        shape = (used.view.size,) if len(items) == 1 else used.view.shape
        if len(shape) != len(items) or any(
            size != (item if isinstance(item, int) else values.setdefault(item, size))
            for item, size in zip(items, shape)
        ):
            return False
    return True


def _matches(
    named: list[Named], doubted: list[Named], used: list[UsedTensor], sizes: Mapping[str, int]
) -> dict[Named, UsedTensor]:
    """Return the tensors that parameters stand for, where there is only one way to match them."""
    by_name = {(each.name, each.is_output): each for each in used if not each.is_allocated}
    found = {each: by_name[key] for each in doubted if (key := (each.tensor.text, each.is_output)) in by_name}
    # A call that works in place may have an output that is known only by the name of its input.
    inputs = {each.name for each in used if not each.is_output} - {
        each.tensor.text for each in named if each.is_output
    }
    ways = []
    for is_output in (False, True):
        rivals = [each for each in doubted if each.is_output == is_output and each not in found]
        unnamed = [
            each
            for each in used
            if each.is_output == is_output and (each.name is None or (is_output and each.name in inputs))
        ]
        is_even = len(rivals) == len(unnamed) <= _MOST_RIVALS
        ways.append(
            [dict(zip(rivals, order)) for order in itertools.permutations(unnamed)] if is_even else [{}]
        )
    whole = [{**found, **first, **second} for first, second in itertools.product(*ways)]
    fitting = whole if len(whole) == 1 else [each for each in whole if _agree(each.items(), sizes)]
    return fitting[0] if len(fitting) == 1 else found


def _as_named(
    entry: Entry, lasting: Lasting, tensor: TensorExpression, used: UsedTensor
) -> TensorView | None:
    """Return a used tensor under the user's flags, or whole if those need a parameter that is lost."""
    view, parameters = used.view, {name for name, _ in entry.scope.parameters()}
    is_further_on = used.variable is not None and used.variable.address != view.address  # or a part of it
    with contextlib.suppress(DbgextError):
        flags = tensor.resolved_flags(entry.process.host, lasting.on_entry)
        found = apply_flags(Pointer(view.address, view.dtype, "pointer"), flags)
        return None if is_further_on and found.byte_range() != view.byte_range() else found
    rank = len(tensor.shape or ())
    if (is_further_on or not view.is_dense) and len(view.shape) != rank:
        return None
    view = TensorView(view.address, (view.size,), view.dtype) if rank == 1 else view
    for name in names_in(tensor) - parameters:
        lasting.on_entry(name)  # raises if it is misspelt
    return view if tensor._replace(shape=None) == TensorExpression(tensor.text, ViewFlags()) else None


def _replacements(
    entry: Entry, lasting: Lasting, footprint: Footprint, named: list[Named], doubted: list[Named]
) -> list[TensorView | None]:
    variables = Variables(entry.process, entry.scope, footprint, None)
    used = UsedTensors(entry, footprint, variables).tensors
    pointers = [each for each in doubted if each.tensor.text in variables.parameter_names]
    matches = _matches(named, pointers, used, variables.sizes)
    return [
        _as_named(entry, lasting, each.tensor, matches[each]) if each in matches else None for each in doubted
    ]


def verified(entry: Entry, lasting: Lasting, named: list[Named]) -> list[TensorView | None]:
    """Return a view for each of the named tensors that the call bears out. Raises if one is in doubt.

    A function that was not inlined gets its parameters by the calling convention. So it keeps a tensor that
    it does not use, and one that cannot be checked.
    """
    parameters = {name for name, _ in entry.scope.parameters()}
    checked = [
        each
        for each in named
        if names_in(each.tensor.text) & parameters and (each.failure or (each.view and each.view.size))
    ]
    views, failure = (
        [each.view for each in named],
        next((each.failure for each in named if each.failure), None),
    )
    try:
        footprint = entry.footprint(MANY_STEPS if entry.inlined else FEW_STEPS) if checked else Footprint()
        doubted = [
            each
            for each in checked
            if not (each.view and footprint.uses(*each.view.byte_range(), each.is_output))
        ]
        replacements = _replacements(entry, lasting, footprint, named, doubted) if doubted else []
    except CannotFollow as error:
        if not entry.inlined:
            return views
        raise failure or Unchecked(f"its parameters cannot be checked, since {error.cause}") from None
    for wanted, view in zip(doubted, replacements):
        if view and footprint.uses(*view.byte_range(), wanted.is_output):
            views[named.index(wanted)] = view
        elif entry.inlined:
            verb = "write" if wanted.is_output else "use"
            raise wanted.failure or Contradicted(
                f"does not {verb} the memory that the debug info gives for {wanted.tensor.text}"
            )
    if entry.inlined and (
        failure := next((each.failure for each, view in zip(named, views) if not view), None)
    ):
        raise failure
    return views
