"""The calls of modules that are under way, for Flax's two kinds of them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .sites import Mark, marked
from .steps import Outermost, as_outermost, leaves, name_weights, named_arguments
from .values import guarded, is_recording


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[Any] = []


_this_thread = _Thread()


def call_module(
    module: Any,
    mark_under: Callable[[Any], Mark],
    weights: Callable[[], Any],
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    call: Callable[[], Any],
) -> Any:
    """Return `call()`, which calls `method`. `mark_under` takes the calling module, or None."""
    modules, mark = _this_thread.modules, None
    if is_recording():
        with guarded("a module"):
            mark = mark_under(modules[-1] if modules else None)
            if not (modules or mark.is_setup):
                name_weights(list(leaves(weights())))
    if mark is None:
        return call()

    def outermost() -> Outermost:
        _, *arguments = named_arguments(method, (module, *args), kwargs).items()
        return Outermost(dict(arguments), is_a_step=True, has_weights=False)

    modules.append(module)
    try:
        with marked(mark):
            return call() if len(modules) > 1 or mark.is_setup else as_outermost(outermost, call)
    finally:
        modules.pop()
