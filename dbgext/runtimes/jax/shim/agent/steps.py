"""Outermost: a call that may be a step, with the names of its weights, inputs and results."""

from __future__ import annotations

import inspect
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from .link import WANTED, link, send
from .plans import Plan
from .sites import current_site
from .values import concrete, described, guarded, is_recording, known, remember, unchecked, value_of

Keys = tuple[Any, ...]
_NAME_OF_WEIGHTS = re.compile(r"param|weight|variable|state|model|opt")


class Leaf(NamedTuple):
    keys: Keys
    array: Any


def _key(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), str(entry))


def leaves(tree: Any) -> Iterator[Leaf]:
    """Yield the arrays in a pytree that have values."""
    nnx = sys.modules.get("flax.nnx")
    graphs = (nnx.Pytree, nnx.Variable) if nnx and hasattr(nnx, "Pytree") else ()
    for path, leaf in jax.tree_util.tree_flatten_with_path(tree, lambda each: isinstance(each, graphs))[0]:
        keys, parts = tuple(map(_key, path)), [((), leaf)]
        if nnx and isinstance(leaf, graphs) and not isinstance(leaf, nnx.Variable):  # it may share its parts
            parts = list(nnx.to_flat_state(nnx.state(leaf)))
        for inner, part in parts:
            arrays = map(concrete, jax.tree_util.tree_leaves(part))
            yield from (Leaf((*keys, *inner), each) for each in arrays if each is not None)


def _path(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def _weight_name(keys: Keys) -> str:
    while len(keys) > 1 and keys[0] == "params":
        keys = keys[1:]
    return ".".join(map(str, keys))


def name_weights(found: list[Leaf], prefix: Keys = ()) -> dict[Keys, str]:
    """Name the arrays that have no name yet. Return the name of each, by its keys."""
    names = {}
    for keys, array in found:
        earlier = known(array)
        names[keys] = (earlier and earlier.name) or _weight_name((*prefix, *keys))
        remember(value_of(array)._replace(name=names[keys]))
    return names


def named_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    names += [f"input{place or ''}" for place in range(len(names), len(args))]
    return {**dict(zip(names, args)), **kwargs}


class _Thread(threading.local):
    outermost: Outermost | None = None


_this_thread = _Thread()


class Outermost:
    """A call of a module, a jitted function or a gradient, while no other such call is under way."""

    def __init__(self, arguments: dict[str, Any], is_a_step: bool, has_weights: bool = True) -> None:
        """Without `is_a_step`, it depends on what the call computes. `has_weights` is about the arguments."""
        self._arguments, self._is_a_step = arguments, is_a_step
        self._has_begun = False
        self._inputs: list[Leaf] = []
        self._weights: list[tuple[Keys, str]] = []
        self._given: list[Any] = []
        self._trees: list[set[Keys]] = []
        for place, (name, tree) in enumerate(arguments.items()):
            found = list(leaves(tree))
            self._given += [each.array for each in found]
            depth = max((len(each.keys) for each in found), default=0)
            is_in_their_place = (place == 0 and len(arguments) > 1) or _NAME_OF_WEIGHTS.search(name)
            self._trees += [{each.keys for each in found}] if depth else []
            if has_weights and (depth > 1 or (depth and is_in_their_place)):
                self._weights += name_weights(found, (name,) if self._weights else ()).items()
            else:
                self._inputs += [Leaf((name, *keys), array) for keys, array in found]

    def _takes_gradients(self) -> bool:
        """Return whether one argument has the form of another, or of a part, as gradients do of weights."""
        ends = [{keys[at:] for keys in tree for at in range(len(keys))} for tree in self._trees]
        pairs = itertools.permutations(zip(self._trees, ends), 2)
        return any(one <= within for (one, _), (_, within) in pairs)

    def begin(self, plan: Plan | None) -> None:
        """Tell the writer of the step, if this is one. `plan` is that of its first compiled call."""
        if self._has_begun:
            return
        self._has_begun = True
        is_certain = self._is_a_step or bool(plan and (plan.has_model or plan.has_backward))
        may_be_a_model = self._weights or "flax" not in sys.modules
        if is_certain or (may_be_a_model and not self._takes_gradients()):
            held: list[Any] = []
            values = [value_of(each.array) for each in self._inputs]
            inputs = described(values, held)
            for tensor in inputs:
                tensor["name"] = _path(self._inputs[tensor["slot"]].keys)
            send("step", inputs=inputs)

    def _weight_at(self, keys: Keys) -> str | None:
        """Return the name of the weight whose place in its tree a result has in its own."""
        fitting = (each for each in self._weights if keys[-len(each[0]) :] == each[0])
        return max(fitting, key=lambda each: len(each[0]), default=((), None))[1]

    def _returned(self, result: Any, changes_arguments: bool) -> None:
        found = [(_path(keys), self._weight_at(keys), array) for keys, array in leaves(result)]
        for tree in self._arguments.values() if changes_arguments else ():
            found += [("", name, array) for keys, array in leaves(tree) if (name := self._weight_at(keys))]
        old = set(map(id, self._given))
        made = [(path, name, value) for path, name, array in found if (value := known(array))]
        made = [each for each in made if not (each[1] and id(each[2].array) in old)]
        held: list[Any] = []
        tensors = described([each[2] for each in made], held)
        for tensor in tensors:
            tensor["name"], tensor["stands_for"], _ = made[tensor["slot"]]
        send("returned", tensors=tensors, site=current_site().described())

    def call(self, function: Callable[[], Any], changes_arguments: bool = False) -> Any:
        _this_thread.outermost = self
        try:
            result = function()
        finally:
            _this_thread.outermost = None
        if self._has_begun and link.reply == WANTED:
            with guarded("a call's results"), unchecked():
                self._returned(result, changes_arguments)
        return result


def outermost() -> Outermost | None:
    return _this_thread.outermost


def as_outermost(
    make: Callable[[], Outermost], function: Callable[[], Any], changes_arguments: bool = False
) -> Any:
    """Call a function, as the outermost call unless another is under way."""
    made = None
    if is_recording() and outermost() is None:
        with guarded("a call's arguments"):
            made = make()
    return made.call(function, changes_arguments) if made else function()
