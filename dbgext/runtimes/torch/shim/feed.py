"""ShimFeed: turns the events of PyTorch's shim into the calls that the debugger's hooks would report."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.calls import REBINDS, Call, Operand, tensors_of
from dbgext.capture.feed import CallFeed
from dbgext.capture.held import hold_inputs
from dbgext.capture.sources.shim.channel import ProgramGone
from dbgext.capture.sources.shim.measurements import hold_lazily, measurement_in
from dbgext.capture.sources.shim.process import ServedThread
from dbgext.capture.sources.shim.wire import (
    BYTES,
    CALL,
    HEADER,
    LOCATE,
    OBJECT,
    SITE,
    TENSOR,
    WAITS,
    WORK,
    Event,
    Reported,
    reported_at,
)
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.elf import ElfFile
from dbgext.native.threads import ThreadState
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.autograd import ForwardOperators
from dbgext.runtimes.torch.collectives import InFlight
from dbgext.runtimes.torch.compiled.launches import GENERATED_LIBRARY, unseen_kernels_in
from dbgext.runtimes.torch.effects import Effects, set_outputs
from dbgext.runtimes.torch.gradients import labelled
from dbgext.runtimes.torch.optimisers import Moment
from dbgext.runtimes.torch.python_side import is_no_operator
from dbgext.runtimes.torch.schemas import parse_schema
from dbgext.runtimes.torch.shim.calls import Entry, Slot, parse_entry, parse_exit
from dbgext.runtimes.torch.shim.repeats import Repeats
from dbgext.runtimes.torch.shim.sites import Node, Sites, Treatment, filled
from dbgext.runtimes.torch.takings import Taking
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger

_IDLE, _INPUTS, _HUNTS, _ALWAYS_WAITS, _DROPS_STEPS = 1, 2, 4, 8, 16
_COPIED = "tensors on a device were copied by PyTorch around each operator, so the device fused none of them"


class _Report(NamedTuple):
    """An operator's entry or its exit."""

    number: int
    node: int
    threw: int
    tensors: list[Reported]
    site: int
    thread: int
    depth: int
    text: bytes
    key: bytes  # all of it that is the same when the call is repeated


class _Open(NamedTuple):
    call: Call
    entry: Entry
    report: _Report
    inputs: list[Operand]


class ShimFeed:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._recorder, self._process, self._channel = writer.recorder, writer.process, writer.channel
        self._memory = self._process.memory
        self._recorder.take_number = self._channel.take_number
        self._effects = Effects(self._memory)
        self._forward = ForwardOperators(self._process)
        self._steps = CallFeed(writer)
        self._sites = Sites(writer, self._steps, self._effects)
        self._repeats = Repeats(writer, self._effects, self._forward)
        self._storages = self._repeats.templates.storages
        self._python_layout = self._sites.python_layout()
        self._open: dict[int, _Open] = {}  # by the call's number
        self._sent: defaultdict[int, dict[int, memoryview]] = defaultdict(
            dict
        )  # for each thread's next event
        self._model_inputs: dict[int, Callable[[], list[Operand]]] = {}  # by thread
        self._threads: dict[int, ThreadState] = {}  # by id
        self._step_of: dict[int, int] = {}  # by thread
        self._copying: set[int] = set()  # the threads that are copying results from a device
        self._in_flight = InFlight[None]()
        self._works: defaultdict[int, list[int]] = defaultdict(list)  # those of each thread's open calls
        self._handlers: dict[int, Callable[[int, int, bool], int | None]] = {
            Event.BYTES: self._bytes,
            Event.WAIT: lambda start, end, waits: None,
            Event.LOCATE: self._locate,
            Event.ENTER: self._enter,
            Event.LEAVE: self._leave,
            Event.STEP: self._scripted_step,
            Event.RESULT: self._result,
            Event.SAVED: self._saved,
            Event.STARTED: self._started,
            Event.WAITED: self._waited,
            Event.COPIED: lambda start, end, waits: writer.remark(_COPIED),
        }
        self._configure()

    @property
    def calls(self) -> int:
        return self._channel.calls

    @property
    def open_calls(self) -> int:
        return len(self._open) + len(self._in_flight)

    def finish(self, libraries: list[str]) -> None:
        for path in libraries:
            if GENERATED_LIBRARY.fullmatch(os.path.basename(path)):
                with contextlib.suppress(DbgextError):  # the program may have deleted it
                    if gap := unseen_kernels_in(ElfFile(path)):
                        self._writer.missed(gap)

    def _configure(self) -> None:
        """See Settings in state.h."""
        writer, modules = self._writer, self._sites.modules
        options = writer.options
        modes = _IDLE * (not options.has_step(self._steps.step)) | _INPUTS * options.inputs
        modes |= _HUNTS * bool(options.stop_on) | _ALWAYS_WAITS * bool(
            writer.has_finding or options.replace_from or self._in_flight
        )
        modes |= _DROPS_STEPS * (options.limits.keep_steps is not None)
        versions = [modules.structures, modules.walks] if modules else [0, 0]
        versions[0] += not self._recorder.recording.keeps_values  # once the budget is spent, none are sent
        self._channel.configure(
            [self._steps.steps_begun, writer.max_depth, modes, *versions, *self._python_layout]
        )

    def take(self, start: int, end: int, is_last: bool) -> tuple[int, int | None]:
        queue, repeats = self._channel.queue, self._repeats
        while start < end and not self._writer.is_done:
            start = start if self._sent else repeats.take(start, end, self._steps.step)
            if start == end:
                break
            kind, length = HEADER.read(queue, start)
            if kind == Event.ENTER and start + length == end and not is_last:
                break  # with its exit, it may be a repeat
            reply = None
            if waits := bool(kind & WAITS):
                self._channel.take_wake_up()
            try:
                reply = self._handlers[kind & ~WAITS](start, start + length, waits)
            except ProgramGone:
                raise
            except Exception as error:  # it costs one operator, which is counted
                logger(__name__).exception("an event failed")
                self._writer.missed(f"a hook failed: {getattr(error, 'cause', None) or one_line(error)}")
            start += length
            if waits:
                self._configure()
                return start, reply or 0
        return start, None

    def _bytes(self, start: int, end: int, waits: bool) -> None:
        thread, address, length = BYTES.read(self._channel.queue, start)
        start += BYTES.size
        if length >= len(self._sent[thread].get(address, b"")):
            self._sent[thread][address] = memoryview(self._channel.queue)[start : start + length]

    def _show(self, thread: int, waits: bool) -> None:
        self._writer.lines.flush()
        self._memory.show(self._sent.pop(thread, {}), waits)

    def _new_step(self) -> None:
        self._repeats.templates.new_step()
        self._writer.new_step(self._steps.step)

    def _locate(self, start: int, end: int, waits: bool) -> int:
        site, thread, pointer, _, node_address, length = LOCATE.read(self._channel.queue, start)
        text = self._channel.queue[start + LOCATE.size : start + LOCATE.size + length]
        declaration, node, addresses, *kernel = json.loads(text.decode("utf-8", "replace"))
        schema, begun = parse_schema(declaration), self._steps.steps_begun
        if is_no_operator(schema.op):
            return Treatment.TRANSPARENT
        self._show(thread, waits)
        self._threads[thread] = ServedThread(thread, {"fs_base": pointer})
        model_inputs = self._sites.locate(
            site,
            self._threads[thread],
            schema,
            Node(node, node_address) if node_address else None,
            addresses,
            bool(kernel),
        )
        if model_inputs is None:
            return Treatment.COMPILING
        if kernel and (launch := self._sites[site].launch):
            self._sites.tell_roles(launch, *kernel)
            schema = parse_schema(launch.schema)
        treatment = self._sites.treatment(site, schema)
        if modules := self._sites.modules:
            self._repeats.check_models(modules.structures, modules.walks)
        if begun == self._steps.steps_begun:
            return treatment
        self._new_step()
        if self._sites.has_device_tensors:
            model_inputs()  # the shim copies what has been asked for before it goes on
        self._model_inputs[thread], self._step_of[thread] = model_inputs, self._steps.step
        return treatment | Treatment.BEGAN_STEP

    def _scripted_step(self, start: int, end: int, waits: bool) -> None:
        self._show(0, waits)
        self._steps.begin_step(ServedThread(0))
        self._new_step()

    def _at_a_steps_edge(self, operands: list[Operand]) -> list[Operand]:
        return self._storages.hand_over(list(map(filled, operands)))

    def _record_results(self, thread: int, step: int, results: list[Operand]) -> int:
        """Gives 1 to have the shim copy the results from their device, and then report them again."""
        if self._sites.has_device_tensors and thread not in self._copying:
            self._copying.add(thread)
            return 1
        self._copying.discard(thread)
        self._recorder.results_seen(self._process, thread, step, self._at_a_steps_edge(results))
        return 0

    def _result(self, start: int, end: int, waits: bool) -> int:
        thread, _, result = OBJECT.read(self._channel.queue, start)
        self._show(thread, waits)
        self._model_inputs.pop(thread, None)
        if not self._sites.modules:
            return 0
        return self._record_results(thread, self._step_of[thread], self._sites.returned(result))

    def _saved(self, start: int, end: int, waits: bool) -> int:
        thread, pointer, tensor = OBJECT.read(self._channel.queue, start)
        self._show(thread, waits)
        return self._record_results(
            thread, self._steps.step, self._sites.saved(ServedThread(thread, {"fs_base": pointer}), tensor)
        )

    def _taken(self, call: Call, taking: Taking, inputs: list[Operand]) -> list[Operand]:
        """The shim waits at the end of such a call."""
        if taking.is_printed:
            return self._at_a_steps_edge(self._sites.printed(self._threads[call.thread], call.op, taking))
        for view in (each.view for each in inputs if each.view):
            self._memory.add_storage(view.address, view.allocation_size or 0)
        return taking.of_input(inputs)

    def _started(self, start: int, end: int, waits: bool) -> None:
        thread, work = WORK.read(self._channel.queue, start)
        self._works[thread].append(work)

    def _waited(self, start: int, end: int, waits: bool) -> None:
        thread, work = WORK.read(self._channel.queue, start)
        self._show(thread, waits)
        self._in_flight.waited(None, work)

    def _report(self, start: int, end: int, waits: bool) -> _Report:
        queue = self._channel.queue
        _, _, number, node, count, threw = CALL.read(queue, start)
        fixed = start + CALL.size + count * TENSOR.size
        places = range(start + CALL.size, fixed, TENSOR.size)
        tensors = [reported_at(queue, at) for at in places]
        key = queue[fixed:end]
        site, thread, depth = SITE.read(key)
        report = _Report(number, node, threw, tensors, site, thread, depth, key[SITE.size :], key)
        self._show(report.thread, waits)
        return report

    def _operands(self, slots: list[Slot], tensors: list[Reported]) -> list[Operand]:
        found, memory = [], self._memory
        for (slot, parameter, layout), tensor in zip(slots, tensors):
            if layout is None:
                each = self._sites.operand(slot, tensor.handle, parameter)
            else:
                view, is_number = layout.at(tensor.address), layout.number is not None
                each = Operand(slot, view, parameter=parameter, handle=tensor.handle, is_foreign=is_number,
                               measured=measurement_in(tensor, view))  # fmt: skip
                if layout.number is not None:
                    memory.add_bytes(tensor.address, layout.number.to_bytes(8, "little"))
            if each.view and not each.is_foreign:
                memory.add_storage(each.view.address, each.view.allocation_size or 0, tensor.epoch)
                self._storages.catch_up(tensor.address, tensor.epoch)
            found.append(each)
        return found

    def _enter(self, start: int, end: int, waits: bool) -> int:
        """Return 1 if an update is under way, so that the shim stops asking."""
        report = self._report(start, end, waits)
        site = self._sites[report.site]
        launch = site.launch if report.depth == 0 else None
        entry = parse_entry(
            report.text, site.launch.schema if site.launch and site.launch.parameters else None
        )
        origin = site.origin
        if site.names_forward:
            origin = origin._replace(
                forward=self._forward.of_number(entry.node_class, report.node, self._steps.step)
            )
        call = Call(
            entry.schema.op, report.thread, origin, arguments=dict(entry.arguments), depth=report.depth
        )
        call.step, call.number, call.displays = self._steps.step, report.number, site.displays
        if model_inputs := self._model_inputs.pop(report.thread, None):
            call.model_inputs = lambda: self._at_a_steps_edge(model_inputs())
        operands = self._operands(entry.inputs, report.tensors)
        self._in_flight.before(None, entry.schema, call.arguments, operands)
        inputs = self._effects.began(call, entry.schema, operands)
        given = self._in_flight.veiled(launch.inputs(inputs, self._effects.weights) if launch else inputs)
        call.inputs = lambda: given
        if launch:
            launch.describe(call, inputs)
        self._open[call.number] = _Open(call, entry, report, inputs)
        if self._recorder.hunt.is_on:
            self._choose_holding(call, entry, report, inputs)
        may_update = waits and not call.depth and (site.is_in_optimiser or site.may_update_by_hand)
        is_updating = may_update and self._find_update(call, entry, inputs)
        self._writer.recorded(self._recorder.entered(self._process, call))
        return is_updating

    def _find_update(self, call: Call, entry: Entry, inputs: list[Operand]) -> bool:
        written = self._effects.replaced_inputs(call, entry.schema, inputs)
        moment = Moment(call.step, self._writer.backward_calls)
        found = self._sites.trained(self._threads[call.thread], written, moment)
        call.trained = found or ()
        tensors = tensors_of(call.trained)
        self._in_flight.read(None, tensors)
        self._storages.hand_over(tensors)
        return found is not None

    def _choose_holding(self, call: Call, entry: Entry, report: _Report, inputs: list[Operand]) -> None:
        written = {each.slot for each in self._effects.changed_inputs(call, entry.schema, inputs)}
        kept = {
            each.handle: each.copy
            for slot, each in zip(entry.inputs, report.tensors)
            if slot.number in written
        }
        copies = {each.slot: kept[each.handle] for each in call.inputs() if each.handle in kept}
        if all(slot.layout for slot in entry.inputs) and call.kind is not Kind.COLLECTIVE:
            self._recorder.hunt.hold = lambda operands, saved, memory: hold_lazily(
                operands, saved, memory, copies
            )
        else:
            self._recorder.hunt.hold = hold_inputs

    def _leave(self, start: int, end: int, waits: bool) -> None:
        report = self._report(start, end, waits)
        opened = self._open.pop(report.number, None)
        if opened is None:  # its entry failed, and was counted
            return
        call, entry, entered, inputs = opened
        results, slots, may_have_changed = parse_exit(report.text)
        outputs: list[Operand] = []
        tensors = list(zip(results, report.tensors))
        if call.op.startswith("c10d::") and not report.threw:  # the shim cannot tell what these write
            written = [
                (None, each.handle) for each in self._effects.changed_inputs(call, entry.schema, inputs)
            ]
            outputs = self._effects.ended(call, entry.schema, inputs, self._sites.reader.all(written))
        elif not report.threw:
            changed = {each.handle for each in self._effects.changed_inputs(call, entry.schema, inputs)}
            further = [
                each
                for each in zip(may_have_changed, report.tensors[len(results) :])
                if each[1].handle in changed
            ]
            tensors += [(slot._replace(number=n), each) for n, (slot, each) in enumerate(further, slots)]
            outputs = self._operands([slot for slot, _ in tensors], [each for _, each in tensors])
            outputs = self._effects.ended(call, entry.schema, inputs, outputs)
        if call.depth == 0:
            self._forward.made_nodes(call, report.node, call.step)
            site = self._sites[report.site]
            outputs = labelled(outputs, site.labels)
            if taking := site.taking:
                call.results = functools.partial(self._taken, call, taking, inputs)
        if launch := self._sites[report.site].launch if call.depth == 0 else None:
            outputs = launch.outputs(outputs)
        works = self._works[call.thread] if call.depth else self._works.pop(call.thread, [])
        was_calm = not self._in_flight
        self._in_flight.returned(
            None, call.kind, works, outputs, lambda _, results: self._end(call, results, not report.threw)
        )
        if call.kind is Kind.COLLECTIVE or launch or not was_calm:
            self._forget([*inputs, *outputs])
            return
        numbers = [bool(each.layout and each.layout.number is not None) for each in entry.inputs]
        is_repeatable = not report.threw and call.op != REBINDS and len(tensors) == len(results)
        is_repeatable &= numbers == [each.is_foreign for each in inputs]
        self._repeats.learn(
            (entered.key, report.key, call.origin.forward) if is_repeatable else None,
            entry.node_class if self._sites[report.site].names_forward else "",
            list(zip(entry.inputs, entered.tensors)),
            tensors,
        )

    def _forget(self, operands: list[Operand]) -> None:
        """Leave the tensors of a call that is no template's to the recorder, which has their journals."""
        self._storages.forget(each.view.address for each in operands if each.view)

    def _end(self, call: Call, outputs: list[Operand], returned: bool) -> bool:
        if call.kind is Kind.COLLECTIVE:
            for view in (each.view for each in outputs if each.view):
                self._memory.add_storage(view.address, view.allocation_size or 0)
            self._forget(outputs)
        set_outputs(call, outputs)
        self._writer.recorded(self._recorder.left(self._process, call, returned))
        return False
