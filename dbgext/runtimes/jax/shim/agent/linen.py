"""The hook in flax.linen, whose modules know their paths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flax.linen.module import Module

from .calls import hook
from .modules import call_module
from .sites import Mark


def _call(original: Callable[..., Any], module: Any, method: Any, args: Any, kwargs: Any) -> Any:
    def mark_under(caller: Any) -> Mark:
        name, path = type(module).__name__, module.path
        if module.is_initializing() or not isinstance(caller, Module):
            return Mark(name, is_setup=module.is_initializing())
        if path[: len(caller.path)] == caller.path:
            return Mark(".".join(path[len(caller.path) :]))
        return Mark(".".join(path), is_absolute=True) if path else Mark(name)

    def call() -> Any:
        return original(module, method, args, kwargs)

    if module.scope is None:
        return call()
    return call_module(module, mark_under, lambda: module.variables, method, args, kwargs, call)


def install() -> None:
    hook(Module, "_call_wrapped_method", _call)
