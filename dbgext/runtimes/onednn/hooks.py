"""oneDNN's primitives."""

from __future__ import annotations

import functools
import re
import struct

from dbgext.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.hooks.origins import Origins
from dbgext.host.base import Breakpoint, Thread
from dbgext.native.process import Module, Process
from dbgext.native.stack import argument
from dbgext.record.calls import Call, Operand, operand
from dbgext.record.fresh_inputs import FreshInputs
from dbgext.runtimes import onednn
from dbgext.values.adapter import NotAllocated

# Argument ids.
_SOURCES = (*range(1, 5), *range(33, 39), 41, *range(1024, 2048))
_RESULTS = range(17, 20)
_RESULT_GRADIENTS = range(145, 148)
_GRADIENTS = (*range(129, 133), *range(161, 165), 169, 255, 256)
_KINDS = {
    "deconvolution": "deconv", "convolution": "conv|wino", "inner_product": "inner_product|_ip_",
    "matmul": "matmul", "reorder": "reorder", "eltwise": "eltwise", "pooling": "pool", "softmax": "softmax",
    "batch_normalization": "batch_norm", "layer_normalization": "layer_norm",
    "group_normalization": "group_norm", "lrn": "lrn", "binary": "binary", "concat": "concat", "sum": "_sum",
    "resampling": "resampling", "rnn": "rnn", "shuffle": "shuffle", "reduction": "reduction",
    "prelu": "prelu",
}  # fmt: skip


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Process) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._fresh = FreshInputs()
        self._done_in_step: set[tuple[int, ...]] | None = None
        self._breakpoints: list[Breakpoint] = []

    def install(self, module: Module) -> None:
        self._breakpoints += self.hook(module, "dnnl_primitive_execute", self._executing)
        if not self._breakpoints:
            raise self.unsupported("oneDNN", module.name.partition(".so.")[2], "dnnl_primitive_execute")

    def _operands(self, memories: dict[int, int], ids: tuple[int, ...] | range) -> list[Operand]:
        chosen = [memories[each] for each in sorted(memories) if each in ids and memories[each]]
        found = [
            operand(slot, functools.partial(onednn.memory_view, self.process, memory))
            for slot, memory in enumerate(chosen)
        ]
        return [each for each in found if each.error_code != NotAllocated.code]

    def _executing(self, thread: Thread) -> bool:
        if self.feed.runtime is None and len(self.feed.hooks) > 1:
            # A framework above it is being traced, and has these results already.
            self.feed.lifecycle.remove(*self._breakpoints)
            return False
        process = self.process
        primitive, count, table = (argument(process, thread, number) for number in (0, 2, 3))
        memories = dict(struct.iter_unpack("<i4xQ", process.memory.read(table, 16 * (count & 0xFFFF))))
        places = [process.memory.pointer(primitive + 8 * word) for word in range(1, 5)]
        named = next(filter(None, map(process.class_at, places)), "unknown")
        implementation = re.sub(r"(\w+::|\(anonymous namespace\)::)+", "", named.partition("<")[0])
        op = next(
            (kind for kind, pattern in _KINDS.items() if re.search(pattern, implementation)), implementation
        )
        is_backward = any(each in memories for each in _RESULT_GRADIENTS)
        inputs = self._operands(memories, (*_RESULT_GRADIENTS, *_SOURCES))
        outputs = self._operands(memories, _GRADIENTS if is_backward else _RESULTS)
        stop = self._note_step(thread, (primitive, *(each.view.address for each in outputs if each.view)))
        # A program reorders its weights too, so only what a computing primitive takes is a model input.
        fresh = [] if is_backward or op == "reorder" else self._fresh.among(inputs)
        self._fresh.made([] if op == "reorder" and not self._fresh.knows(inputs) else outputs)
        caller = self.feed.caller(thread)
        origin = self._origins.of(thread, caller)._replace(phase="backward" if is_backward else "forward")
        call = Call(op, thread.id, origin, lambda: inputs, lambda: outputs, lambda: fresh)
        call.implementation = implementation
        return self.feed.follow(thread, call, caller) or stop

    def _note_step(self, thread: Thread, work: tuple[int, ...]) -> bool:
        """oneDNN has no model run. A step begins when a primitive writes the same memory again."""
        is_new = self._done_in_step is None or work in self._done_in_step
        if self._done_in_step is None or is_new:
            self._done_in_step = set()
            self._fresh.new_step()
        self._done_in_step.add(work)
        return is_new and self.feed.begin_step(thread)
