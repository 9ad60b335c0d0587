"""The hooks in flax.nnx, whose modules are named by the attributes that hold them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flax.nnx.module import Module, ModuleMeta
from flax.nnx.transforms.compilation import JitWrapped

from .calls import hook
from .modules import call_module
from .sites import Mark, marked
from .steps import Outermost, as_outermost, named_arguments

_MOST_DEPTH = 4


def _parts(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, (list, tuple)):
        yield from enumerate(holder)
    elif isinstance(holder, (dict, Module)):
        yield from (holder if isinstance(holder, dict) else vars(holder)).items()


def _name_under(caller: Any, module: Any) -> str:
    """A transform calls a copy of a module, so one that is not found goes by the nearest of its class."""
    level, alike = [("", caller)], None
    for _ in range(_MOST_DEPTH):
        for path, each in level:
            if each is module:
                return path[1:]
        found = [path[1:] for path, each in level if type(each) is type(module)]
        alike = found if alike is None and found else alike
        level = [(f"{path}.{name}", part) for path, each in level for name, part in _parts(each)]
    return alike[0] if alike and len(alike) == 1 else type(module).__name__


def _call(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    def mark_under(caller: Any) -> Mark:
        return Mark(_name_under(caller, module) if isinstance(caller, Module) else type(module).__name__)

    return call_module(
        module, mark_under, lambda: module, original, args, kwargs, lambda: original(module, *args, **kwargs)
    )


def _follow(kind: Any) -> None:
    if inspect.isfunction(vars(kind).get("__call__")):
        hook(kind, "__call__", _call)
    for each in kind.__subclasses__():
        _follow(each)


def _define(original: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> None:
    original(kind, *args, **kwargs)
    _follow(kind)


def _construct(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with marked(Mark("", is_setup=True)):
        return original(*args, **kwargs)


def _call_jitted(original: Callable[..., Any], jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Modules lose their paths on the way to `jax.jit`."""

    def call() -> Any:
        return original(jitted, *args, **kwargs)

    return as_outermost(lambda: Outermost(named_arguments(jitted.fun, args, kwargs), False), call, True)


def install() -> None:
    _follow(Module)
    hook(ModuleMeta, "__init__", _define)
    hook(ModuleMeta, "__call__", _construct)
    hook(JitWrapped, "__call__", _call_jitted)
