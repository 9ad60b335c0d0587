"""Module paths, steps and model inputs of eager frameworks, read from the Python stack."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol

from dbgext.capture.calls import Operand
from dbgext.capture.feed import CallFeed
from dbgext.capture.sources.python.wrappers import AsOperand, Part, unwrapped
from dbgext.capture.weight_names import WeightNames
from dbgext.native.python import Python, PythonFrame
from dbgext.native.threads import ThreadState

_MAX_CONTAINER_DEPTH = 4
_MAX_INPUTS = 64
MOST_ROOTS = 4096
WEIGHT_TABLES = ("_parameters", "_buffers")
_COMPILED = "_orig_mod"  # torch.compile wraps a module in another, which has it as this child
_WRAPPED = (_COMPILED, "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
# As "file:function". What runs under these makes weights, and nothing else.
_MAKES_WEIGHTS = re.compile(
    r"/torch/(nn/modules/module\.py:(load_state_dict|_apply)$|nn/init\.py:|serialization\.py:load$)"
    r"|/torch/(nn/parameter\.py:__deepcopy__$|ao/quantization/quantize(_fx|_jit)?\.py:"
    r"(quantize_dynamic|prepare|convert)|ao/quantization/fuse_modules\.py:)"
    r"|/paddle/nn/(layer/layers\.py:(set_state_dict|create_parameter|_apply)$|initializer/)"
    r"|-packages/(safetensors/|transformers/core_model_loading|.*:from_pretrained$)"
)


@functools.lru_cache(maxsize=4096)
def _makes_weights(file: str, function: str) -> bool:
    return _MAKES_WEIGHTS.search(f"{file}:{function}") is not None


class ModuleStyle(NamedTuple):
    """How a framework calls a module: through `function(self, *args, **kwargs)` in `file`."""

    file: str
    function: str
    base_class: str
    children: str  # the attribute with a module's submodules
    as_operand: AsOperand
    weights: WeightNames | None = None  # to be filled in as models are called


class Position(NamedTuple):
    scope: str | None = None
    model_inputs: Callable[[], list[Operand]] = list
    stop: bool = False
    phase: str = "forward"


class StepListener(Protocol):
    """Hears of a step's top-level operators, for a source that must find the step's end by itself."""

    def began(self, thread: ThreadState, model: Hashable) -> None: ...

    def operator(self, thread: ThreadState, op: str, stack: list[PythonFrame], call: PythonFrame) -> None: ...


class Modules:
    """A step is one call of an outermost module that has submodules, or of the first module ever called."""

    def __init__(
        self, feed: CallFeed, python: Python, style: ModuleStyle, results: StepListener | None = None
    ) -> None:
        self._feed = feed
        self._python = python
        self._objects = python.objects
        self._style = style
        self._first_root: int | None = None
        self._root_calls: dict[int, tuple[int, object]] = {}
        self._children: dict[int, list[tuple[str, int]]] = {}
        self._paths: dict[tuple[int, ...], str] = {}
        self._scopes: dict[int, str] = {}
        self._keys: dict[str, int | None] = {}
        self._named: dict[int, list[tuple[str, int]]] = {}  # each root's weights, as Python objects
        self.walks = 0  # it rises whenever a model's weights or their names have changed
        self._results = results

    def _attributes(self, module: int, *names: str) -> list[int]:
        """One that the module lacks is 0."""
        objects = self._objects
        attributes = objects.instance_dict(module)
        items = dict(objects.dict_items(attributes) if attributes else [])
        for name in names:
            if self._keys.get(name) not in items:  # most modules share one string for the name
                self._keys[name] = next((key for key in items if objects.text(key) == name), None)
        return [items.get(self._keys[name] or 0, 0) for name in names]

    def _tables(self, module: int, *names: str) -> list[tuple[str, int]]:
        """The entries of some of a module's dictionaries, apart from those that are None."""
        objects = self._objects
        found = [item for table in self._attributes(module, *names) for item in objects.dict_items(table)]
        return [(objects.text(key), value) for key, value in found if objects.type_name(value) != "NoneType"]

    def _children_of(self, module: int) -> list[tuple[str, int]]:
        if module not in self._children:
            self._children[module] = self._tables(module, self._style.children)
        return self._children[module]

    def _unwrapped(self, module: int) -> int:
        return dict(self._children_of(module)).get(_COMPILED, module)

    def _parts(self, value: int) -> list[Part]:
        return unwrapped(self._objects, self._style.as_operand, value)

    def _name_weights(self, root: int, names: WeightNames) -> None:
        """Name a model's weights as they are at the start of a call."""
        weights = [
            (prefix + name, value)
            for prefix, module in self.tree(root)
            for name, value in self._tables(module, *WEIGHT_TABLES)
        ]
        views = [
            (name + each.path, each.operand.view) for name, value in weights for each in self._parts(value)
        ]
        has_moved = names.set_model(root, [(name, view) for name, view in views if view])
        if len(self._named) > MOST_ROOTS:
            self._named.clear()
        self.walks += has_moved or self._named.get(root) != weights
        self._named[root] = weights

    def _call_number(self, call: PythonFrame) -> int | None:
        """Return a number that no other call has, if one can be seen. Each call has a new kwargs."""
        return self._objects.dict_version(self._python.local(call, 2))

    def tree(self, root: int) -> Iterator[tuple[str, int]]:
        """Yield each module of a model once, with the prefix of its weights' names. A wrapper adds none."""
        waiting, seen = [("", root)], set()
        while waiting:
            prefix, module = waiting.pop()
            if module not in seen:
                seen.add(module)
                yield prefix, module
                is_parallel = self._objects.type_name(module).endswith("DataParallel")
                for name, child in self._children_of(module)[::-1]:
                    waiting.append((prefix if is_parallel or name in _WRAPPED else f"{prefix}{name}.", child))

    def parameters_of(self, module: int) -> list[tuple[str, int]]:
        return self._tables(module, WEIGHT_TABLES[0])

    def roots(self) -> list[int]:
        """Return the outermost modules that have been called and still exist, the oldest first."""
        objects, base = self._objects, self._style.base_class
        return [each for each in self._named if objects.is_alive(each) and objects.derives_from(each, base)]

    def _name_under(self, parent: int, wanted: int) -> str | None:
        """Containers such as ModuleList are never called, so the child may lie deeper."""
        level = [("", parent)]
        for _ in range(_MAX_CONTAINER_DEPTH):
            level = [(f"{path}.{name}", child) for path, at in level for name, child in self._children_of(at)]
            level = [(path, self._unwrapped(child)) for path, child in level]
            if path := next((path for path, child in level if child == wanted), None):
                return path[1:]
        return None

    def _path(self, chain: tuple[int, ...]) -> str:
        """As in named_modules(). An outermost module goes by its class."""
        if chain not in self._paths:
            plain = tuple(dict.fromkeys(map(self._unwrapped, chain)))
            self._paths[chain] = self._scopes[chain[-1]] = self._find_path(plain)
        return self._paths[chain]

    def _find_path(self, chain: tuple[int, ...]) -> str:
        module = chain[-1]
        for length in reversed(range(1, len(chain))):  # its caller may have been handed it
            if name := self._name_under(chain[length - 1], module):
                return f"{self._path(chain[:length])}.{name}" if length > 1 else name
        # No module has it as a child. Without weights it is only a function, as transformers' wrappers are.
        if len(chain) > 1 and not self._tables(module, self._style.children, *WEIGHT_TABLES):
            return self._path(chain[:-1])
        name = self._objects.type_name(module)
        return f"{self._path(chain[:-1])}.{name}" if len(chain) > 2 else name

    def _arguments(self, call: PythonFrame) -> list[Operand]:
        objects, local = self._objects, self._python.local
        named = [(f"input{n or ''}", each) for n, each in enumerate(objects.sequence(local(call, 1)))]
        named += [(objects.text(name), value) for name, value in objects.dict_items(local(call, 2))]
        for name, value in list(named):
            named += [(f"{name}[{n}]", each) for n, each in enumerate(objects.sequence(value)[:_MAX_INPUTS])]
        parts = [(name + each.path, each.operand) for name, value in named for each in self._parts(value)]
        return [found._replace(slot=slot, name=name) for slot, (name, found) in enumerate(parts)]

    def _call_shape(self, call: PythonFrame) -> tuple[int, ...]:
        """The number of positional arguments and the interned name of each other one."""
        objects, local = self._objects, self._python.local
        return len(objects.sequence(local(call, 1))), *(
            name for name, _ in objects.dict_items(local(call, 2))
        )

    def _is_a_constructor(self, frame: PythonFrame) -> bool:
        instance = self._python.instance(frame) if frame.code.name == "__init__" else 0
        return bool(instance) and self._objects.derives_from(instance, self._style.base_class)

    def _is_setting_up(self, stack: list[PythonFrame]) -> bool:
        return any(_makes_weights(*each.code[:2]) or self._is_a_constructor(each) for each in stack)

    def _calls_in(self, stack: list[PythonFrame]) -> list[PythonFrame]:
        """Return the frames that call modules, the outermost first."""
        function, file = self._style.function, self._style.file
        return [
            each for each in reversed(stack) if each.code.name == function and each.code.file.endswith(file)
        ]

    def is_outside(self, stack: list[PythonFrame]) -> bool:
        """Return whether a stack neither runs a model nor sets one up."""
        return not (self._calls_in(stack) or self._is_setting_up(stack))

    def locate(
        self,
        thread: ThreadState,
        stack: list[PythonFrame],
        op: str,
        in_backward: bool,
        is_nested: bool = False,
    ) -> Position:
        """`is_nested` is for an operator that another one calls."""
        calls = self._calls_in(stack)
        # A module that another builds as it runs is part of the computation; a constructor's dry run is not.
        if not in_backward and self._is_setting_up(stack[stack.index(calls[0]) :] if calls else stack):
            self._root_calls.pop(thread.id, None)
            return Position(phase="setup")
        if not calls:
            self._root_calls.pop(thread.id, None)
            return Position()
        chain = tuple([self._python.local(call, 0) for call in calls])
        if in_backward:  # a checkpointed block runs again, as part of the same step
            known = self._scopes.get(chain[-1])
            return Position(known or self._path(chain))
        # Without a number, a call starts when its first operator recurs.
        version = self._call_number(calls[0])
        mark = version or (op, chain, [each[:2] for each in stack])
        root, known_mark = self._root_calls.get(thread.id, (None, None))
        if root == chain[0] and (known_mark == mark) == (version is not None):
            if self._results and not is_nested:
                self._results.operator(thread, op, stack, calls[0])
            return Position(self._path(chain))
        self._root_calls[thread.id] = (chain[0], mark)
        self._children, self._paths = {}, {}  # modules may have been freed or replaced
        if self._style.weights:
            self._name_weights(chain[0], self._style.weights)
        is_under_way = self._feed.joined_late and self._feed.calls == 0
        self._first_root = self._first_root or chain[0]
        is_scripted = self._objects.type_name(chain[0]).endswith(("ScriptModule", "TracedModule"))
        if is_under_way or not (is_scripted or self._children_of(chain[0]) or chain[0] == self._first_root):
            return Position(self._path(chain))
        stop = self._feed.begin_step(thread)
        if self._results and not is_nested:
            self._results.began(thread, (chain[0], self._call_shape(calls[0])))
            self._results.operator(thread, op, stack, calls[0])
        return Position(self._path(chain), lambda: self._arguments(calls[0]), stop)
