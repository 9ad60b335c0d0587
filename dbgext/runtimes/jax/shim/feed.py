"""ShimFeed: turns the agent's messages into the recorder's calls and results."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Hashable
from typing import Any

from dbgext.capture.calls import Call, Label, Operand, Origin
from dbgext.capture.sources.shim.channel import ProgramGone
from dbgext.capture.sources.shim.process import ServedThread
from dbgext.capture.sources.shim.wire import HEADER
from dbgext.capture.sources.shim.writer import Writer
from dbgext.runs.graph import COMPILED_RESULT, GRADIENT, OUTPUT, STATE, VALUE
from dbgext.runs.kinds import Kind
from dbgext.runs.miscompiled import is_beyond_rounding
from dbgext.runs.precision import TFLOAT32
from dbgext.runtimes.jax.kinds import kind_of
from dbgext.runtimes.jax.shim.tensors import operand_of
from dbgext.runtimes.jax.shim.training import Training
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger

_Message = dict[str, Any]
_WANTED, _UNWANTED = 1, 2  # as in agent/link.py
_PASSES_ON = (COMPILED_RESULT, "scan_stack")  # ours, whose results belong where their inputs do


def _kind(message: _Message) -> Kind:
    if message["op"] == COMPILED_RESULT:
        return Kind.OTHER if is_beyond_rounding(message["arguments"]) else Kind.COPY
    if message["is_opaque"]:
        return Kind.COMPILED
    return kind_of(message["op"], all("literal" in each for each in message["inputs"]))


def _may_use_tfloat32(call: Call, outputs: list[Operand]) -> bool:
    is_on_a_gpu = any(
        each.device is not None and each.view and each.view.dtype.name == "float32" for each in outputs
    )
    is_a_product = call.kind in (Kind.MATMUL, Kind.CONVOLUTION)
    return is_on_a_gpu and is_a_product and "HIGHEST" not in str(call.arguments.get("precision"))


def _value_label(site: _Message) -> Label:
    line = site["called_from"] or site["source"]
    return Label(VALUE, line and os.path.basename(line))


class _Step:
    def __init__(self, number: int) -> None:
        self.number = number
        self.has_model = False  # a Flax module has run
        self.in_model: set[Hashable] = set()  # what modules have made, and that is no result yet
        self.outputs = 0
        self.labelled: set[tuple[Hashable, Label]] = set()


class ShimFeed:
    open_calls = 0  # a call is reported when it has ended

    def __init__(self, writer: Writer) -> None:
        self._writer, self._memory = writer, writer.process.memory
        self._training = Training()
        self._step, self._has_stepped = _Step(0), False
        self._is_in_a_step = False  # the outermost call that is under way began one
        self.calls = 0
        writer.recorder.take_number = self._take_number

    def _take_number(self) -> int:
        self.calls += 1
        return self.calls - 1

    def finish(self, libraries: list[str]) -> None:
        pass

    def take(self, start: int, end: int, is_last: bool) -> tuple[int, int | None]:
        if self._writer.options.replace_from:
            raise DbgextError("--replace-from cannot change the values inside JAX's compiled code")
        if start == end:
            return start, None
        channel = self._writer.channel
        channel.take_wake_up()
        self._memory.show({}, is_waiting=True)
        try:
            message = json.loads(
                self._memory.read(*struct.unpack_from("<2Q", channel.queue, start + HEADER.size))
            )
            getattr(self, f"_on_{message['event']}")(message)
        except ProgramGone:
            raise
        except Exception as error:  # it costs one operator, which is counted
            logger(__name__).exception("an event failed")
            self._writer.missed(f"a hook failed: {getattr(error, 'cause', None) or one_line(error)}")
        return end, _WANTED if self._writer.options.has_step(self._step.number) else _UNWANTED

    def _operands(self, tensors: list[_Message]) -> list[Operand]:
        return [self._training.named(operand_of(each, self._memory)) for each in tensors]

    def _on_missed(self, message: _Message) -> None:
        self._writer.missed(message["reason"])

    def _on_step(self, message: _Message) -> None:
        self._is_in_a_step = True
        self._step, self._has_stepped = _Step(self._step.number + self._has_stepped), True
        self._writer.new_step(self._step.number)
        inputs = self._operands(message["inputs"])
        named = [found._replace(name=each["name"]) for found, each in zip(inputs, message["inputs"])]
        writer = self._writer
        if not writer.is_done and writer.options.has_step(self._step.number):
            call = Call(
                "input", message["thread"], Origin(), model_inputs=lambda: named, step=self._step.number
            )
            writer.recorder.updates.close()
            writer.recorded(writer.recorder.add_model_inputs(writer.process, call)[1])

    def _label(self, message: _Message, tensor: Operand, label: Label) -> None:
        if label.kind != OUTPUT and (tensor.identity, label) in self._step.labelled:
            return
        self._step.labelled.add((tensor.identity, label))
        if label.kind == OUTPUT:
            label = label._replace(place=self._step.outputs)
            self._step.outputs += 1
        self._step.in_model.discard(tensor.identity)
        results = [tensor._replace(labels=(label,))]
        self._writer.recorder.results_seen(
            self._writer.process, message["thread"], self._step.number, results
        )

    def _follow_the_model(self, message: _Message, inputs: list[Operand], outputs: list[Operand]) -> None:
        """Inside a jitted function, a model's outputs are those of its tensors that other code reads."""
        site, step = message["site"], self._step
        made_in_model = [each for each in inputs if each.identity in step.in_model]
        if site["phase"] != "forward":
            return
        step.has_model |= site["in_model"]
        if site["in_model"] or (made_in_model and message["op"] in _PASSES_ON):
            step.in_model.update(each.identity for each in outputs)
        elif message["op"] not in _PASSES_ON:
            for each in {each.identity: each for each in made_in_model}.values():
                self._label(message, each, Label(OUTPUT))

    def _on_operator(self, message: _Message) -> None:
        site, thread = message["site"], ServedThread(message["thread"])
        origin = Origin(site["source"], site["scope"], site["phase"], called_from=site["called_from"])
        call = Call(message["op"], thread.id, origin)
        inputs = [
            each._replace(parameter=f"operand{each.slot}") for each in self._operands(message["inputs"])
        ]
        outputs = self._operands(message["outputs"])
        literals = {
            f"operand{each['slot']}": each["literal"] for each in message["inputs"] if "literal" in each
        }
        call.step, call.kind, call.arguments = (
            self._step.number,
            _kind(message),
            message["arguments"] | literals,
        )
        call.inputs, call.outputs, call.is_view = lambda: inputs, lambda: outputs, call.kind is Kind.VIEW
        call.rounds_to = TFLOAT32.name if _may_use_tfloat32(call, outputs) else None
        self._follow_the_model(message, inputs, outputs)
        if site["is_differentiated"]:
            self._training.note_differentiated(inputs)
        updates = self._writer.recorder.updates
        updates.is_in_optimiser = site["optax"] == "steps"
        updates.replacements = self._training.follow(call, inputs, outputs, site["optax"])
        for each in call.trained:
            assert each.gradient
            self._label(message, each.gradient, Label(GRADIENT, each.name))
        call.number = self._take_number()
        self._writer.operator_entered(thread, call)
        self._writer.operator_left(thread, call, returned=True)

    def _on_returned(self, message: _Message) -> None:
        step = self._step
        for found, tensor in zip(self._operands(message["tensors"]), message["tensors"]):
            name, weight = tensor["name"] or None, tensor["stands_for"]
            found = found._replace(is_weight=False)
            if self._training.is_gradient(found.identity):
                self._label(message, found, Label(GRADIENT, weight or name))
            elif weight:
                self._label(message, found, Label(STATE, weight))
            elif self._is_in_a_step:
                is_an_output = found.identity in step.in_model or not (step.has_model and step.outputs)
                self._label(
                    message, found, Label(OUTPUT, name) if is_an_output else _value_label(message["site"])
                )
        self._is_in_a_step = False

    def _on_taken(self, message: _Message) -> None:
        for found in self._operands(message["tensors"]):
            self._label(message, found._replace(is_weight=False), _value_label(message["site"]))
