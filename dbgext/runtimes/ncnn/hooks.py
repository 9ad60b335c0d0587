"""ncnn's layers, from one choke point.

NetPrivate::do_forward_layer runs every layer of a net, custom ones too. The extractor holds its inputs
on entry and its outputs on return, whether it works in place, on several blobs or sample by sample.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dbgext.capture.calls import Call, Label, Operand, Origin, operand
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.debugger.values.adapter import NotAllocated
from dbgext.native.process import Module
from dbgext.native.rtti import vtables
from dbgext.native.stack import Frame, argument, places_from
from dbgext.native.stl import vector_items
from dbgext.runs.graph import OUTPUT
from dbgext.runtimes import ncnn
from dbgext.runtimes.ncnn.code import callers_of, find_executor
from dbgext.runtimes.ncnn.elements import half_made, half_taken, typed
from dbgext.runtimes.ncnn.layers import kind_of, members
from dbgext.runtimes.ncnn.net import (
    Layer,
    Layout,
    Net,
    find_layout,
    private_offset,
    read_layer,
)
from dbgext.support.demangle import demangle_type
from dbgext.support.errors import DbgextError

_LAYER, _WRAPPER = "N4ncnn5LayerE", "N4ncnn11Layer_finalE"
# forward and forward_inplace, by vtable slot: whether each takes vectors, and which argument is its output.
_FORWARDS = {6: (True, 2), 7: (False, 2), 8: (True, 1), 9: (False, 1)}
_SAMPLE_BYTES = 256


@dataclass
class _Extraction:
    net: Net
    step: int
    origin: Origin
    inputs_seen: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Running:
    address: int
    call: Call
    step: int
    half: str | None  # the 16-bit type of its outputs


def _labels(net: Net, blob: int) -> tuple[Label, ...]:
    if not net.is_model_output(blob):
        return ()
    return (Label(OUTPUT, net.blob_name(blob), net.place_of_output(blob)),)


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self.origins = Origins(process, self.sink)

    def install(self, module: Module) -> None:
        _Library(self, module).start()


class _Library:
    def __init__(self, hooks: Hooks, module: Module) -> None:
        self._hooks = hooks
        self._feed, self._process, self._sink = hooks.feed, hooks.process, hooks.sink
        self._module = module
        self._candidates: dict[int, Breakpoint] = {}
        self._layout: Layout | None = None
        self._recursion: list[range] = []
        self._extractions: dict[int, _Extraction] = {}  # by the address of their Mats
        self._halves: dict[int, str | None] = {}  # the 16-bit type of each Mat that a layer has made
        self._running: list[_Running] = []

    def start(self) -> None:
        executor = find_executor(self._module)
        if not executor.on_cpu:
            raise self._hooks.unsupported("ncnn", ncnn.version(self._module), "NetPrivate::do_forward_layer")
        for address in {*executor.on_cpu, *executor.on_gpu}:
            on_hit = self._forwarding if address in executor.on_cpu else self._forwarding_on_gpu
            self._candidates[address] = self._feed.break_at(address, functools.partial(on_hit, address))

    def _arguments(self, thread: Thread) -> tuple[int, int]:
        return argument(self._process, thread, 1), argument(self._process, thread, 2)

    def _is_layer(self, address: int) -> bool:
        return self._process.class_at(address) in map(demangle_type, vtables(self._module, _LAYER))

    def _verify(self, function: int, layer: int, mats: int) -> bool:
        """Whether a candidate is the executor. One that is not loses its breakpoint."""
        memory, lifecycle = self._process.memory, self._feed.lifecycle
        private = private_offset(memory, layer, mats)
        if private is None and (self._layout or not self._is_layer(layer)):
            lifecycle.remove(self._candidates[function])
            return False
        if self._layout:
            return True
        try:
            if private is None:
                raise DbgextError("layout of a Net")
            self._layout = find_layout(memory, layer, mats, private)
        except DbgextError as error:
            lifecycle.remove(*self._candidates.values())
            version = ncnn.version(self._module)
            self._sink.refused(self._hooks.unsupported("ncnn", version, f"known {error.cause}"))
            return False
        if self._sink.max_depth:
            self._hook_inner_layers()
        return True

    def _forwarding_on_gpu(self, function: int, thread: Thread) -> bool:
        # The extractor's VkMats lie some way after its Mats.
        layer, mats = self._arguments(thread)
        if any(private_offset(self._process.memory, layer, mats - back) for back in range(24, 256, 8)):
            self._feed.lifecycle.remove(self._candidates[function])
            self._sink.missed("layers ran on the GPU, through Vulkan")
        return False

    def _extract_frame(self, caller: Frame | None) -> Frame | None:
        while caller and any(caller.place in each for each in self._recursion):
            caller = caller.caller()
        return caller

    def _joins_midway(self, net: Net, layer: Layer) -> bool:
        """The rest of a run that was under way on attaching is no step of its own."""
        is_first = self._feed.joined_late and not self._feed.calls
        return is_first and not all(map(net.is_model_input, layer.bottoms))

    def _forwarding(self, function: int, thread: Thread) -> bool:
        address, mats = self._arguments(thread)
        caller, stop = self._feed.caller(thread), False
        if mats not in self._extractions:
            if not self._verify(function, address, mats):
                return False
            assert self._layout
            self._recursion = self._recursion or callers_of(self._module, function)
            outer = self._extract_frame(caller)

            def extracted(thread: Thread, returned: bool) -> bool:
                del self._extractions[mats]
                self._sink.run_left()
                return False

            self._feed.on_leave(thread, outer, extracted)
            net = Net(self._process.memory, self._layout, mats)
            self._sink.run_entered()
            stop = not self._joins_midway(net, net.layer(address)) and self._feed.begin_step(thread)
            self._extractions[mats] = _Extraction(
                net, self._feed.step, self._hooks.origins.of(thread, places_from(outer))
            )
        return self._follow(thread, self._call(thread, self._extractions[mats], address), caller) or stop

    def _follow(self, thread: Thread, running: _Running, caller: Frame | None) -> bool:
        def left(thread: Thread, returned: bool) -> bool:
            self._running.remove(running)
            succeeded = returned and thread.register("rax") & 0xFFFFFFFF == 0
            return self._feed.leave(thread, running.call, succeeded)

        self._feed.on_leave(thread, caller, left)
        self._running.append(running)
        return self._feed.enter(thread, running.call, running.step)

    def _operand(self, slot: int, mat: int, half: str | None, reader: Layer | None = None) -> Operand:
        assert self._layout
        offsets = ncnn.offsets_for(self._layout.mat_size)
        return operand(slot, lambda: typed(ncnn.mat_view(self._process, mat, offsets), half, reader))

    def _identity(self, mat: int, found: Operand) -> Hashable:
        """A blob is its place in the extractor. The program may feed any blob, so its contents count too."""
        if found.view is None:
            return None
        low, high = found.view.byte_range()
        return "ncnn", mat, low, hash(self._process.memory.read(low, min(high - low, _SAMPLE_BYTES)))

    def _with_members(self, call: Call, address: int, first_slot: int) -> Call:
        """Add the layer's own parameters, and its weights as inputs after its blobs."""
        assert self._layout
        blobs = call.inputs
        call.arguments, weights, call.rounds_to = members(self._process, self._layout, address, call.op)
        own = [
            Operand(
                slot, view, parameter=name, is_weight=True, weight_name=call.name and f"{call.name}.{name}"
            )
            for slot, (name, view) in enumerate(weights.items(), first_slot)
        ]
        call.kind, call.inputs = kind_of(call.op, call.arguments), lambda: blobs() + own
        return call

    def _is_half(self, mat: int) -> bool:
        size, pack = self._process.memory.unpack("Qi", mat + ncnn.offsets_for(ncnn.PLAIN_SIZE)["elemsize"])
        return bool(0 < size == 2 * pack)

    def _implementation(self, address: int) -> str | None:
        return (self._process.class_at(address) or "").removeprefix("ncnn::") or None

    def _call(self, thread: Thread, extraction: _Extraction, address: int) -> _Running:
        net = extraction.net
        layer = net.layer(address)
        given = list(filter(net.is_model_input, layer.bottoms))
        halves = {
            blob: (None if blob in given else self._halves.get(net.mats[blob])) or half_taken(layer)
            for blob in layer.bottoms
        }
        half = half_made(layer, {kind for blob, kind in halves.items() if self._is_half(net.mats[blob])})
        self._halves.update({net.mats[blob]: half for blob in layer.tops})

        def operands(blobs: tuple[int, ...], reader: Layer | None) -> list[Operand]:
            found = []
            for slot, blob in enumerate(blobs):
                each = self._operand(slot, net.mats[blob], halves[blob] if reader else half, reader)
                side = "bottom" if reader else "top"
                found.append(
                    each._replace(
                        alias=net.blob_name(blob),
                        parameter=f"{side}_blob" if len(blobs) == 1 else f"{side}_blobs[{slot}]",
                        identity=self._identity(net.mats[blob], each),
                        labels=() if reader else _labels(net, blob),
                    )
                )
            return [each for each in found if each.error_code != NotAllocated.code]

        def model_inputs() -> list[Operand]:
            fresh = tuple(dict.fromkeys(blob for blob in given if blob not in extraction.inputs_seen))
            extraction.inputs_seen.update(fresh)
            return [each._replace(name=each.alias, alias=None) for each in operands(fresh, layer)]

        call = Call(
            layer.type,
            thread.id,
            extraction.origin._replace(scope=layer.name),
            inputs=lambda: operands(layer.bottoms, layer),
            outputs=lambda: operands(layer.tops, None),
            model_inputs=model_inputs,
            name=layer.name,
            implementation=self._implementation(address),
        )
        return _Running(address, self._with_members(call, address, len(layer.bottoms)), extraction.step, half)

    def _hook_inner_layers(self) -> None:
        """Layers call their helpers directly, so this takes hundreds of breakpoints."""
        tables = vtables(self._module, _LAYER)
        if not tables:
            self._sink.missed("inner layers cannot be seen in a build without RTTI")
        # Vulkan's layers and the wrapper only pass a Mat on.
        tables = {name: slots for name, slots in tables.items() if name != _WRAPPER and "vulkan" not in name}
        forwards = {slots[slot]: slot for slots in tables.values() for slot in _FORWARDS if slot < len(slots)}
        for address, slot in forwards.items():
            self._feed.break_at(address, functools.partial(self._inner_layer, *_FORWARDS[slot]))

    def _inner_layer(self, takes_vectors: bool, output: int, thread: Thread) -> bool:
        process, layout = self._process, self._layout
        assert layout
        # A worker thread runs a part of the layer that began last.
        outer = next((each for each in reversed(self._running) if each.call.thread == thread.id), None)
        outer = outer or next((each for each in reversed(self._running) if each.call.depth == 0), None)
        address = argument(process, thread, 0)
        if outer is None or outer.address == address or outer.call.depth >= self._sink.max_depth:
            return False
        implementation = self._implementation(address) or "Layer"
        kind = implementation.partition("_")[0]
        layer = read_layer(process.memory, layout, address, kind)
        taken = half_taken(layer) if kind == "Cast" else outer.half

        def reader(place: int, half: str | None, taker: Layer | None) -> Callable[[], list[Operand]]:
            def read() -> list[Operand]:
                mats = vector_items(process.memory, place, layout.mat_size) if takes_vectors else [place]
                found = [self._operand(slot, mat, half, taker) for slot, mat in enumerate(mats)]
                return [each for each in found if each.error_code != NotAllocated.code]

            return read

        half = layer.cast[1] or outer.half
        outputs = reader(argument(process, thread, output), half, None)
        call = Call(
            kind,
            thread.id,
            outer.call.origin,
            inputs=reader(argument(process, thread, 1), taken, layer),
            outputs=outputs,
            implementation=implementation,
            depth=outer.call.depth + 1,
        )
        call = self._with_members(call, address, len(call.inputs()))
        return self._follow(thread, _Running(address, call, outer.step, half), self._feed.caller(thread))
