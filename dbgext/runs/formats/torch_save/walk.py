"""Naming the tensors in nested dictionaries, lists and modules, as a state dict would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dbgext.runs.formats.torch_save.inert import Inert
from dbgext.runs.formats.torch_save.tensors import is_tensor

_MOST_VISITS = 5_000_000  # a few lists that hold each other can stand for any number of paths
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Leaf(NamedTuple):
    name: str
    value: Any  # an Inert that rebuilds a tensor, a number, or a list of numbers
    is_incidental: bool


def _are_numbers(values: Iterable[Any]) -> bool:
    return all(type(each) in (bool, float) or (type(each) is int and abs(each) < 1 << 63) for each in values)


def _children(value: Any) -> list[tuple[Any, Any]]:
    """A key of None adds nothing to the name."""
    if isinstance(value, dict):
        if "_modules" in value:
            return [(None, value.get(part)) for part in _MODULE_PARTS]
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if not isinstance(value, Inert):
        return []
    if value.name == "collections.OrderedDict":
        given = value.arguments[0] if value.arguments else ()  # by Python 2
        return [*map(tuple, given), *value.members.items()]
    if value.name.startswith("torch.jit._pickle."):
        return [(None, value.arguments[0])]
    return [*value.members.items(), *enumerate(value.arguments), (None, value.state)]


def _is_optimiser(value: Any) -> bool:
    return isinstance(value, dict) and "param_groups" in value and "state" in value


def leaves(root: Any) -> Iterator[Leaf]:
    """Yield each tensor, and each number that is not an attribute of an object."""
    visits = 0

    def visit(value: Any, names: tuple[str, ...], above: tuple[Any, ...], in_object: bool) -> Iterator[Leaf]:
        nonlocal visits
        if (visits := visits + 1) > _MOST_VISITS:
            raise ValueError
        if isinstance(value, Inert) and is_tensor(value):
            is_numpy_number = value.name.endswith(".scalar")
            yield Leaf(".".join(names), value, is_numpy_number or any(map(_is_optimiser, above)))
        elif value not in ([], ()) and _are_numbers(value if isinstance(value, (list, tuple)) else [value]):
            if not in_object:
                yield Leaf(".".join(names), value, True)
        elif not any(value is each for each in above):
            in_object |= isinstance(value, Inert) and not value.name.startswith("collections.")
            for place, (key, child) in enumerate(_children(value)):
                word = () if key is None else (str(key if isinstance(key, (str, int, float)) else place),)
                yield from visit(child, names + word, (*above, value), in_object)

    return visit(root, (), (), False)
