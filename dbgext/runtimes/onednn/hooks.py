"""oneDNN's primitives."""

from __future__ import annotations

import contextlib
import functools
import re
import struct
from collections.abc import Iterable

from dbgext.capture.calls import Call, Operand, lying_alike, operand
from dbgext.capture.fresh_inputs import FreshInputs
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.debugger.values.adapter import NotAllocated
from dbgext.native.process import Module
from dbgext.native.stack import argument, places_from
from dbgext.operators.functions import UNREADABLE
from dbgext.runs.kinds import Kind
from dbgext.runtimes import onednn
from dbgext.runtimes.onednn.enums import MULTIPLE_SOURCES, Version, argument_name
from dbgext.runtimes.onednn.primitives import Primitive, Primitives
from dbgext.support.errors import DbgextError

# Argument ids.
_SOURCES = (*range(1, 5), *range(33, 39), 41, *MULTIPLE_SOURCES)
_RESULTS = range(17, 20)
_RESULT_GRADIENTS = range(145, 148)
_GRADIENTS = (*range(129, 133), *range(161, 165), 169, 255, 256)
_DESTINATION, _STATISTICS, _AFFINE = 17, (49, 50), (51, 52)
_FIRST_ATTRIBUTE, _DROPOUT_MASK = 507, 509
_WORKSPACE, _SCRATCHPAD = 64, 80
_PARTLY_READ = ("concat", "sum", "rnn")  # the axis, the scales and the cell
_WEIGHTS = re.compile(r"weights(_\d)?|bias|scale|shift")
_KINDS = {
    "convolution": Kind.CONVOLUTION, "deconvolution": Kind.CONVOLUTION, "inner_product": Kind.MATMUL,
    "matmul": Kind.MATMUL, "gemm": Kind.MATMUL, "reorder": Kind.COPY, "eltwise": Kind.ACTIVATION,
    "prelu": Kind.ACTIVATION, "pooling": Kind.POOLING, "softmax": Kind.SOFTMAX, "lrn": Kind.NORMALIZATION,
    "batch_normalization": Kind.NORMALIZATION, "layer_normalization": Kind.NORMALIZATION,
    "group_normalization": Kind.NORMALIZATION, "binary": Kind.ELEMENTWISE, "sum": Kind.ELEMENTWISE,
    "concat": Kind.REARRANGE, "shuffle": Kind.REARRANGE, "resampling": Kind.RESAMPLING, "rnn": Kind.RECURRENT,
    "reduction": Kind.REDUCTION,
}  # fmt: skip
_ALGORITHM_KINDS = {
    **{f"binary_{name}": Kind.DECISION for name in ("ge", "gt", "le", "lt", "eq", "ne")},
    **{
        f"eltwise_{name}": Kind.ELEMENTWISE
        for name in ("square", "abs", "sqrt", "linear", "exp", "log", "pow")
    },
    "eltwise_round": Kind.DECISION,
    "binary_select": Kind.GATHER,
}


def _kind(primitive: Primitive, inputs: list[Operand], outputs: list[Operand]) -> Kind:
    """A reorder also converts, quantises and scales."""
    if primitive.name == "reorder" and inputs and outputs and inputs[0].view and outputs[0].view:
        source, result = inputs[0].view.dtype, outputs[0].view.dtype
        from_float, to_float = "float" in source.name, "float" in result.name
        scales = len(inputs) > 1 or bool(primitive.arguments.keys() - {"fpmath_mode"})
        if from_float != to_float or (scales and not to_float):
            return Kind.DEQUANTIZE if to_float else Kind.QUANTIZE
        return Kind.ELEMENTWISE if scales else Kind.COPY if source == result else Kind.CAST
    return _ALGORITHM_KINDS.get(primitive.arguments.get("alg_kind", "")) or _KINDS.get(
        primitive.name or "", Kind.OTHER
    )


def _is_known(argument_id: int) -> bool:
    groups = (
        _SOURCES,
        _RESULTS,
        _RESULT_GRADIENTS,
        _GRADIENTS,
        _STATISTICS,
        _AFFINE,
        (_WORKSPACE, _SCRATCHPAD),
    )
    return argument_id >= _FIRST_ATTRIBUTE or any(argument_id in each for each in groups)


def _read_and_written(primitive: Primitive, ids: list[int], is_backward: bool) -> tuple[list[int], list[int]]:
    """Argument ids in the order of their slots. Sources, weights and results come first."""
    arguments = primitive.arguments
    read = [each for each in ids if each in _RESULT_GRADIENTS or each in _SOURCES]
    written = [each for each in ids if each in (_GRADIENTS if is_backward else _RESULTS)]
    statistics = [each for each in ids if each in _STATISTICS]
    if is_backward or "use_global_stats" in arguments.get("flags", ()):
        read += statistics
    elif arguments.get("prop_kind") == "forward_training":
        written += statistics
    read += [each for each in ids if each in _AFFINE]
    read += [each for each in ids if each >= _FIRST_ATTRIBUTE and each != _DROPOUT_MASK and each not in read]
    if is_backward:
        read += [each for each in ids if each in _RESULTS]
    elif _DESTINATION in ids and any(each["kind"] == "sum" for each in arguments.get("post_ops", ())):
        read.append(_DESTINATION)
    return read, written


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._fresh = FreshInputs()
        self._done_in_step: set[tuple[int, ...]] | None = None
        self._breakpoints: list[Breakpoint] = []
        self._has_remarked = False

    def install(self, module: Module) -> None:
        executing = functools.partial(self._executing, Primitives(self.process, module))
        self._breakpoints += self.hook(module, "dnnl_primitive_execute", executing)
        if not self._breakpoints:
            raise self.unsupported("oneDNN", module.name.partition(".so.")[2], "dnnl_primitive_execute")

    def _operands(self, version: Version, memories: dict[int, int], ids: Iterable[int]) -> list[Operand]:
        found = [
            operand(slot, functools.partial(onednn.memory_view, self.process, memories[each]))._replace(
                parameter=argument_name(version, each)
            )
            for slot, each in enumerate(ids)
        ]
        return [each for each in found if each.error_code != NotAllocated.code]

    def _primitive(self, primitives: Primitives, address: int, memories: dict[int, int]) -> Primitive:
        size = None
        for memory in memories.values():
            with contextlib.suppress(DbgextError):
                size = size or onednn.descriptor_size(self.process, memory)
        found = primitives.read(address, size) if address else Primitive(None, {}, False)
        if not (found.is_complete or self._has_remarked):
            self._has_remarked = True
            self.sink.remark(f"some arguments of this oneDNN's {found.name or 'primitives'} cannot be read")
        return found

    def _executing(self, primitives: Primitives, thread: Thread) -> bool:
        if self.feed.runtime is None and len(self.feed.hooks) > 1:
            # A framework above it is being traced, and has these results already.
            self.feed.lifecycle.remove(*self._breakpoints)
            return False
        process = self.process
        primitive, count, table = (argument(process, thread, number) for number in (0, 2, 3))
        given = struct.iter_unpack("<i4xQ", process.memory.read(table, 16 * (count & 0xFFFF)))
        memories = {number: memory for number, memory in given if memory}
        inner = next(filter(process.class_at, process.memory.unpack("4Q", primitive + 8)), 0)
        named = process.class_at(inner) or "unknown"
        implementation = re.sub(r"(\w+::|\(anonymous namespace\)::)+", "", named.partition("<")[0])
        described = self._primitive(primitives, inner, memories)
        op = described.name or implementation
        is_backward = any(each in memories for each in _RESULT_GRADIENTS)
        inputs, outputs = (
            self._operands(primitives.version, memories, ids)
            for ids in _read_and_written(described, sorted(memories), is_backward)
        )
        if op != "matmul":  # whose "weights" are often computed
            inputs = [
                each._replace(is_weight=bool(_WEIGHTS.fullmatch(each.parameter or ""))) for each in inputs
            ]
        stop = self._note_step(thread, (primitive, *(each.view.address for each in outputs if each.view)))
        # A program reorders its weights too, so only what a computing primitive takes is a model input.
        fresh = [] if is_backward or op == "reorder" else self._fresh.among(inputs)
        self._fresh.made([] if op == "reorder" and not self._fresh.knows(inputs) else outputs)
        caller = self.feed.caller(thread)
        origin = self._origins.of(thread, places_from(caller))._replace(
            phase="backward" if is_backward else "forward"
        )
        call = Call(op, thread.id, origin, lambda: inputs, lambda: outputs, lambda: fresh)
        call.implementation = implementation
        is_whole = described.is_complete and op not in _PARTLY_READ and all(map(_is_known, memories))
        call.arguments = {**described.arguments, **({} if is_whole else {"others": UNREADABLE})}
        call.kind = _kind(described, inputs, outputs)
        call.has_outputs_on_entry, call.written_as = True, lying_alike(inputs, outputs)
        return self.feed.follow(thread, call, caller) or stop

    def _note_step(self, thread: Thread, work: tuple[int, ...]) -> bool:
        """oneDNN has no model run. A step begins when a primitive writes the same memory again."""
        is_new = self._done_in_step is None or work in self._done_in_step
        if self._done_in_step is None or is_new:
            self._done_in_step = set()
            self._fresh.new_step()
        self._done_in_step.add(work)
        return is_new and self.feed.begin_step(thread)
