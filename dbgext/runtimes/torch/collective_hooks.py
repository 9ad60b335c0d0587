"""The debugger's way to torch.distributed's operators: their kernels, and each kind of Work's `wait`.

Their callers have the dispatcher inlined, so their arguments cannot be found from its hook.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dbgext.debugger.hooks.feed import RuntimeHooks
from dbgext.debugger.host.base import OnHit, Thread
from dbgext.native.arguments import Passing, assign_words, parameter_types
from dbgext.native.process import Module, Process
from dbgext.native.stack import Frame, argument
from dbgext.native.stl import vector_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.torch.calls import Dispatch
from dbgext.runtimes.torch.collectives import reduction_name
from dbgext.runtimes.torch.python_side import is_no_operator
from dbgext.runtimes.torch.schemas import OperatorSchema, schema_named
from dbgext.support.demangle import demangle

_KERNEL = re.compile(r"_ZN4c10d3ops12_GLOBAL__N_1\d+(\w+?)CPUE\w+")
_WAIT = r"_ZN4c10d\w*Work4waitENSt6chrono\w+"
_VECTOR_SIZE = 24
_REDUCTION_AT = 16  # in a ReduceOp, after its vtable and reference counts


def _passing(cxx: str) -> Passing:
    return Passing(2 if cxx.startswith("c10::ArrayRef") else 1)  # the other classes go by address


def _read_call(process: Process, thread: Thread, schema: OperatorSchema, types: list[str]) -> Dispatch:
    """At a kernel's first instruction."""
    memory = process.memory
    arguments: dict[str, Any] = {}
    inputs: list[tuple[str, int | None]] = []
    words = assign_words(types, _passing, taken=int(bool(schema.returns)))
    for (name, kind, *_), cxx, word in zip(schema.arguments, types, words):
        assert word is not None
        value = argument(process, thread, word)
        if kind == "Tensor[][]":
            for row, items in enumerate(vector_items(memory, value, _VECTOR_SIZE)):
                inputs += [(f"{name}[{row}][{n}]", at) for n, at in enumerate(vector_items(memory, items, 8))]
        elif kind == "Tensor[]":
            by_value = (value, argument(process, thread, word + 1))
            data, count = memory.unpack("QQ", value) if cxx.endswith("&") else by_value
            inputs += [(f"{name}[{n}]", data + 8 * n) for n in range(count)]
        elif kind.startswith("Tensor"):
            inputs.append((name, None if kind == "Tensor?" and not memory.integer(value + 8, 1) else value))
        elif kind == "int[]":
            arguments[name] = [memory.unpack("q", at)[0] for at in vector_items(memory, value, 8)]
        elif kind.endswith("ReduceOp"):
            arguments[name] = reduction_name(memory.integer(memory.pointer(value) + _REDUCTION_AT, 1))
        elif kind in ("int", "bool"):
            arguments[name] = bool(value & 0xFF) if kind == "bool" else value - (value >> 63 << 64)
        elif cxx.startswith("std::optional<c10::Dict"):
            arguments[name] = "object" if memory.integer(value + 8, 1) else None
        else:
            arguments[name] = UNREADABLE
    return Dispatch(schema, arguments, inputs, lambda thread: [])


class CollectiveHooks:
    def __init__(
        self,
        hooks: RuntimeHooks,
        library: Module,
        schemas: dict[str, str],
        follow: Callable[[Thread, Callable[[], Dispatch]], bool],
        waiting: OnHit,
        works: defaultdict[int, list[int]],
    ) -> None:
        """Each Work that a thread starts is added to its list in `works`."""
        self._feed, self._process = hooks.feed, hooks.process
        self._follow = follow
        self._kernels_run: defaultdict[int, int] = defaultdict(int)  # by thread
        self._works = works
        self._hooks, self._library, self._schemas, self._waiting = hooks, library, schemas, waiting
        self._is_installed = False

    def install(self) -> None:
        """Call this at any collective. No sooner, since each breakpoint slows every stop."""
        if not self._is_installed:
            self._is_installed = True
            self._hooks.hook(self._library, _WAIT, self._waiting)
            for symbol in self._library.matching(_KERNEL.pattern):
                self._feed.break_at(symbol.address, functools.partial(self._kernel, symbol.name))

    def expect_a_kernel(self, thread: Thread, caller: Frame | None) -> None:
        """Before the thread gets back to `caller`."""
        self.install()
        before = self._kernels_run[thread.id]

        def left(thread: Thread, returned: bool) -> bool:
            if returned and self._kernels_run[thread.id] == before:
                self._feed.sink.missed("a collective ran on a device other than the CPU")
            return False

        self._feed.on_leave(thread, caller, left)

    def _kernel(self, symbol: str, thread: Thread) -> bool:
        self._kernels_run[thread.id] += 1
        if is_no_operator(op := _KERNEL.sub(r"c10d::\1", symbol)):
            return False
        schema = schema_named(op, self._schemas)
        types, result = parameter_types(demangle(symbol)), argument(self._process, thread, 0)

        def left(thread: Thread, returned: bool) -> bool:
            if returned:  # the Work is last in a tuple, which libstdc++ stores in reverse
                self._works[thread.id].append(self._process.memory.pointer(result))
            return False

        stop = self._follow(thread, lambda: _read_call(self._process, thread, schema, types))
        self._feed.on_leave(thread, self._feed.caller(thread), left)
        return stop
