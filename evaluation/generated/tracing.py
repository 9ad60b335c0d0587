"""A model's operators as PyTorch's own dispatch mode sees them, with no help from dbgext."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import running
from .grading import short_path
from .ways import Arrays

_COPIES = ("to", "_to_copy", "type_as", "clone", "contiguous", "reshape", "flatten", "repeat", "copy_")
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "_grouped_mm")
ATTENTION = "scaled_dot_product_attention"


class Frame(NamedTuple):
    scope: str  # the path of the module that is running, or the class of the outermost one
    file: str
    line: int


class Value(NamedTuple):
    digest: int  # of its shape and contents
    storage: int
    tensor: torch.Tensor  # held, so that no other takes its storage


class Operator(NamedTuple):
    name: str
    scope: str
    stack: tuple[Frame, ...]  # outside PyTorch, the outermost first
    turn: int  # how many calls with this name and stack came before
    arguments: dict[str, Any]  # all but the tensors
    inputs: list[Value]
    outputs: list[Value]

    @property
    def site(self) -> tuple[Any, ...]:
        """What it has in common with its counterpart in another trace."""
        return self.name, self.scope, self.stack, self.turn

    @property
    def place(self) -> tuple[str, str]:
        return self.scope, f"{self.stack[-1].file}:{self.stack[-1].line}"

    @property
    def is_move(self) -> bool:
        """Whether it only passes values on, as a view, a copy or a cast does."""
        is_view = {value.storage for value in self.outputs} <= {value.storage for value in self.inputs}
        return self.name in _COPIES or (is_view and bool(self.outputs) and not self.name.endswith("_"))

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product, a convolution or attention, which torch.compile does not fuse."""
        return self.name in (*_PRODUCTS, ATTENTION) or self.name.startswith("conv")


def _value(tensor: torch.Tensor) -> Value:
    values = tensor.detach().resolve_conj()
    contents = (values.float() if values.dtype == torch.bfloat16 else values).numpy().tobytes()
    return Value(hash((tuple(tensor.shape), contents)), tensor.untyped_storage().data_ptr(), tensor)


def _values(tree: Any) -> list[Value]:
    return [_value(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _arguments(function: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    schema = function._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given.update(zip((argument.name for argument in schema), positional), **named)
    return {
        name: value if isinstance(value, (bool, int, float, list, type(None))) else str(value)
        for name, value in given.items()
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))
    }


@functools.lru_cache(maxsize=1024)
def scope_of(*modules: Any) -> str:
    """Return the path of the last of some nested calls. One that only wraps a function has its caller's."""
    paths = (
        f"{scope_of(*modules[:depth])}.{path}" if depth > 1 else path
        for depth in reversed(range(1, len(modules)))
        for path, child in modules[depth - 1].named_modules()
        if path and child is modules[-1]
    )
    return next(paths, scope_of(*modules[:-1]) if len(modules) > 1 else type(modules[0]).__name__)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self._turns: collections.Counter[Any] = collections.Counter()

    def _position(self) -> tuple[str, tuple[Frame, ...]]:
        frames, frame = [], sys._getframe(2)
        while frame.f_code is not trace.__code__:
            frames.append(frame)
            frame = frame.f_back
        modules, scope, stack = [], "", []
        for frame in reversed(frames):
            if frame.f_code is torch.nn.Module._call_impl.__code__:
                modules.append(frame.f_locals["self"])
                scope = scope_of(*modules)
            elif "-packages/torch/" not in frame.f_code.co_filename:
                stack.append(Frame(scope, short_path(frame.f_code.co_filename), frame.f_lineno))
        return scope, tuple(stack)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, (scope, stack), inputs = function._opname, self._position(), _values((args, kwargs))
        returned = function(*args, **kwargs)
        if scope and "empty" not in name:  # what `empty` returns differs by chance
            turn = self._turns[name, scope, stack]
            self._turns[name, scope, stack] += 1
            arguments = _arguments(function, args, kwargs)
            self.operators.append(Operator(name, scope, stack, turn, arguments, inputs, _values(returned)))
        return returned


def trace(model: Any, inputs: Arrays, way: str) -> list[Operator]:
    """Run a model, and return its operators. In inference mode those such as `linear` arrive whole."""
    with torch.inference_mode(), _Tracer() as tracer:
        running.run(model, inputs, way)
    return tracer.operators


def executed_lines(model: Any, inputs: Arrays, way: str) -> dict[str, set[int]]:
    """Run a model, and return the lines that ran in each `modeling_*` module of an architecture."""
    lines = collections.defaultdict(set)

    def on_line(frame: Any, event: str, _: Any) -> Any:
        lines[frame.f_globals["__name__"]].add(frame.f_lineno)
        return on_line

    def on_call(frame: Any, event: str, _: Any) -> Any:
        name = frame.f_globals.get("__name__", "")
        return on_line if name.startswith("transformers.models.") and ".modeling_" in name else None

    sys.settrace(on_call)
    try:
        with torch.inference_mode():
            running.run(model, inputs, way)
    finally:
        sys.settrace(None)
    return dict(lines)
