"""Runs a model in JAX through torchax, as one jitted function with a named scope for each module."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from jax.extend import source_info_util

from . import running
from .tracing import scope_of
from .ways import Arrays

_find_overload = torch._ops.OpOverloadPacket.__getattr__


def _overload(packet: Any, name: str) -> Any:
    return None if re.search("[dD]imname|(^|_)names(_|$)", name) else _find_overload(packet, name)


# Two of torchax's tables list overloads for named tensors, which PyTorch 2.13 has dropped.
with mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", _overload):
    import torchax.decompositions


@contextlib.contextmanager
def _scopes_of_modules(model: Any) -> Iterator[None]:
    """Name JAX's scopes after the modules, as a port does. torchax would name them after the operators."""
    modules, contexts = [model], []

    def enter(module: Any, _: Any) -> None:
        modules.append(module)
        contexts.append(source_info_util.set_name_stack(source_info_util.new_name_stack(scope_of(*modules))))
        contexts[-1].__enter__()

    def leave(*_: Any) -> None:
        modules.pop()
        contexts.pop().__exit__(None, None, None)

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(enter),
        torch.nn.modules.module.register_module_forward_hook(leave, always_call=True),
        mock.patch.object(jax, "named_scope", contextlib.nullcontext),
    ):
        yield


def run(model: Any, inputs: Arrays) -> Arrays:
    weights, forward = torchax.extract_jax(model)

    def apply(weights: Any, inputs: Any) -> Any:
        with _scopes_of_modules(model):
            returned = forward(weights, (), {**inputs, **running.without_cache(model)})
        return {k: v for k, v in returned.items() if isinstance(v, jax.Array) and v.dtype.kind == "f"}

    apply.__name__ = type(model).__name__
    with torch.no_grad():
        return {name: np.asarray(values) for name, values in jax.jit(apply)(weights, inputs).items()}
