"""JSON from anyone, checked once so that later code can trust its types. Each fault is a ValueError."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any

MAX_NESTING = 32
# Texts that a long run holds many thousand times.
_REPEATED = frozenset(
    {
        "name",
        "op",
        "role",
        "dtype",
        "source",
        "scope",
        "phase",
        "called_from",
        "layout",
        "parameter",
        "function",
    }
)


def _finite_or_none(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


_DECODER = json.JSONDecoder(parse_constant=_finite_or_none, parse_float=_finite_or_none)


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        groups = (
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        )
        level = [item for group in groups for item in group]
    return bool(level)


def parse_object(text: str) -> dict[str, Any]:
    """NaN and Inf become None, so whatever this gives can be written again as strict JSON."""
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from None
    except ValueError:
        raise ValueError("a number is too long") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("not an object")
    if text.count("[") + text.count("{") >= MAX_NESTING and _is_too_deep(document):
        raise ValueError("nested too deeply")
    return document


def _is_int(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 64


# By the annotation of a field.
_CHECKS: dict[str, Callable[[Any], bool]] = {
    "int": _is_int,
    "float": lambda value: type(value) is float or _is_int(value),
    "str": lambda value: type(value) is str,
    "bool": lambda value: type(value) is bool,
    "tuple[int, ...]": lambda value: type(value) is list and all(map(_is_int, value)),
    "tuple[float, ...]": lambda value: type(value) is list and all(map(_CHECKS["float"], value)),
    "Kind": lambda value: type(value) is str,
    "list[Input]": lambda value: type(value) is list,
    "list[str]": lambda value: type(value) is list and all(type(each) is str for each in value),
    "dict[str, Any]": lambda value: type(value) is dict,
}


@functools.lru_cache(maxsize=1024)
def _one_copy(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape


def _keeper(field: dataclasses.Field[Any]) -> Callable[[Any], Any] | None:
    """What turns a field's JSON value into the one that is kept."""
    if field.name == "shape":
        return lambda sizes: _one_copy(tuple(sizes))
    return tuple if str(field.type).startswith("tuple") else sys.intern if field.name in _REPEATED else None


@functools.cache
def _schema(kind: type) -> tuple[dict[str, tuple[Callable[[Any], bool], Any]], set[str]]:
    fields = dataclasses.fields(kind)
    return (
        {each.name: (_CHECKS[str(each.type).removesuffix(" | None")], _keeper(each)) for each in fields},
        {each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING},
    )


def split_fields(kind: type, data: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments for a dataclass, and the keys that it does not know. A null counts as absent."""
    if not isinstance(data, dict):
        raise ValueError("not an object")
    rules, required = _schema(kind)
    known, unknown = {}, {}
    for key, value in data.items():
        if key not in rules:
            unknown[key] = value
        elif value is not None:
            check, keep = rules[key]
            if not check(value):
                raise ValueError(f"'{key}' has the wrong type or is out of range")
            known[key] = keep(value) if keep else value
    if missing := required - known.keys():
        raise ValueError(f"no '{min(missing)}'")
    return known, unknown
