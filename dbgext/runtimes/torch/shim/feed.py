"""ShimFeed: turns the events of PyTorch's shim into the calls that the debugger's hooks would report."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, Optional

from dbgext.capture.calls import REBINDS, Call, Operand, tensors_of
from dbgext.capture.feed import CallFeed
from dbgext.capture.held import hold_inputs
from dbgext.capture.sources.shim.channel import ProgramGone
from dbgext.capture.sources.shim.measurements import hold_lazily, measurement_in
from dbgext.capture.sources.shim.wire import (
    BYTES,
    HEADER,
    IN_DOUBT,
    LOCATE,
    WAITS,
    WORK,
    Event,
    Reported,
)
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.elf import ElfFile
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.autograd import ForwardOperators
from dbgext.runtimes.torch.collectives import InFlight
from dbgext.runtimes.torch.compiled.launches import GENERATED_LIBRARY, unseen_kernels_in
from dbgext.runtimes.torch.effects import Effects, set_outputs
from dbgext.runtimes.torch.gradients import labelled
from dbgext.runtimes.torch.shim.calls import Entry, Slot, parse_exit
from dbgext.runtimes.torch.shim.codes import Caller, Mode
from dbgext.runtimes.torch.shim.gpus import Gpus
from dbgext.runtimes.torch.shim.opaque import KernelOutputs, describe_kernel, describe_write
from dbgext.runtimes.torch.shim.questions import Questions
from dbgext.runtimes.torch.shim.repeats import Repeats
from dbgext.runtimes.torch.shim.reports import Report, Shown, report_at
from dbgext.runtimes.torch.shim.sites import Site, Sites, filled
from dbgext.runtimes.torch.takings import Taking
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger

_Handler = Callable[
    [int, int, bool], Optional[int]
]  # given an event's start and end, and whether the shim waits
_IN_A_REPLAY = "it lies in a CUDA graph, and is of a type that cannot be measured there"
_ON_A_GPU = 0  # in place of a Work. The shim itself tells when such a collective's results have arrived.


class _Open(NamedTuple):
    call: Call
    entry: Entry
    report: Report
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
        self._questions = questions = Questions(
            writer, self._steps, self._sites, self._effects, self._repeats
        )
        self._storages = self._repeats.templates.storages
        self._gpus, self._kernel_outputs = Gpus(writer), KernelOutputs()
        self._python_layout = self._sites.python_layout()
        self._open: dict[int, _Open] = {}  # by the call's number
        self._sent = defaultdict[int, dict[int, memoryview]](dict)  # for each thread's next event
        self._in_flight = InFlight[Optional[Shown]]()
        self._has_cpu_collectives = False
        self._works: defaultdict[int, list[int]] = defaultdict(list)  # those of each thread's open calls
        self._handlers: dict[int, _Handler] = {
            Event.BYTES: self._bytes,
            Event.WAIT: lambda start, end, waits: None,
            Event.LOCATE: self._asking(questions.locate, LOCATE.only("thread")),
            Event.STEP: self._asking(questions.scripted_step),
            Event.RESULT: self._asking(questions.result),
            Event.SAVED: self._asking(questions.saved),
            Event.COMPILE_METER: self._asking(self._compile_meter),
            Event.UPDATING: self._reporting(questions.updating),
            Event.DUE: self._reporting(questions.due),
            Event.ENTER: self._reporting(self._enter),
            Event.LEAVE: self._reporting(self._leave),
            Event.WAITED: self._reporting(self._waited),
            Event.ARRIVED: self._reporting(self._arrived),
            Event.STARTED: self._started,
            Event.REMARK: lambda start, end, waits: writer.remark(self._text(start, end)),
            Event.MISSED: lambda start, end, waits: writer.missed(self._text(start, end)),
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
        options, keeps_values = writer.options, self._recorder.recording.keeps_values
        awaits_a_collective = self._has_cpu_collectives and self._in_flight
        modes = {
            Mode.IDLE: not options.has_step(self._steps.step),
            Mode.INPUTS: options.inputs,
            Mode.HUNTS: options.stop_on,
            Mode.ALWAYS_WAITS: writer.has_finding or options.replace_from or awaits_a_collective,
            Mode.DROPS_STEPS: options.limits.keep_steps is not None,
            Mode.KEEPS_VALUES: keeps_values or options.limits.hashes,
        }
        versions = [modules.structures, modules.walks] if modules else [0, 0]
        versions[0] += not keeps_values  # once the budget is spent, none are sent
        chosen = sum(mode for mode, is_on in modes.items() if is_on)
        self._channel.configure(
            [self._steps.steps_begun, writer.max_depth, chosen, *versions, *self._python_layout]
        )

    def take(self, start: int, end: int, is_last: bool) -> tuple[int, int | None]:
        queue, questions = self._channel.queue, self._questions
        while start < end and not self._writer.is_done:
            if not (self._sent or questions.pending or self._in_flight):
                start = self._repeats.take(start, end, questions.step)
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

    def _asking(self, answer: Callable[[int], int], thread: struct.Struct | None = None) -> _Handler:
        """`thread` reads whose bytes go with the question, if any do."""

        def handle(start: int, end: int, waits: bool) -> int:
            self._show(thread.unpack_from(self._channel.queue, start)[0] if thread else 0, waits)
            return answer(start)

        return handle

    def _reporting(self, take: Callable[[Report], int | None]) -> _Handler:
        def handle(start: int, end: int, waits: bool) -> int | None:
            report = report_at(self._channel.queue, start, end)
            self._show(report.thread, waits)
            return take(report)

        return handle

    def _text(self, start: int, end: int) -> str:
        return self._channel.queue[start + HEADER.size : end].partition(b"\0")[0].decode("utf-8", "replace")

    def _compile_meter(self, start: int) -> int:
        self._sites.reader.reads_cuda = True
        return self._gpus.compile_meter(start)

    def _taken(self, call: Call, taking: Taking, inputs: list[Operand]) -> list[Operand]:
        """The shim waits at the end of such a call."""
        if taking.is_printed:
            printed = self._sites.printed(self._questions.threads[call.thread], call.op, taking)
            return self._storages.hand_over([self._effects.described(filled(each)) for each in printed])
        for view in (each.view for each in inputs if each.view):
            self._memory.add_storage(view.address, view.allocation_size or 0)
        return taking.of_input([each._replace(lacks_values=False) for each in inputs])

    def _started(self, start: int, end: int, waits: bool) -> None:
        thread, work = WORK.read(self._channel.queue, start)
        self._works[thread].append(work)
        self._has_cpu_collectives = True

    def _waited(self, report: Report) -> None:
        self._in_flight.waited(None, report.site)

    def _arrived(self, report: Report) -> None:
        self._in_flight.arrived(Shown(report, self._memory), {each.handle for each in report.tensors})

    def _operands(self, slots: list[Slot], tensors: list[Reported], report: Report) -> list[Operand]:
        found, memory = [], self._memory
        for slot, tensor in zip(slots, tensors):
            if report.is_replayed and not slot.layout:
                found.append(Operand(slot.number, None, error=_IN_A_REPLAY, parameter=slot.parameter))
                continue
            each = self._sites.operand(slot, tensor)
            if slot.layout and each.view:
                measured = measurement_in(tensor, each.view)
                if slot.layout.number is not None:
                    memory.add_bytes(tensor.address, slot.layout.number.to_bytes(8, "little"))
                lacks = measured and report.device >= 0 and not memory.can_read(*each.view.byte_range())
                each = each._replace(measured=measured, lacks_values=bool(lacks))
                if tensor.nan == IN_DOUBT:
                    each = each._replace(is_gone=True)
            if each.view and not each.is_foreign:
                memory.add_storage(each.view.address, each.view.allocation_size or 0, tensor.epoch)
                self._storages.catch_up(tensor.address, tensor.epoch)
            found.append(each)
        return found

    def _recorded_inputs(self, call: Call, site: Site, inputs: list[Operand]) -> list[Operand]:
        """Complete a call that is no plain operator, and leave out what it does not read."""
        if site.caller is Caller.WRITE:
            return describe_write(call, inputs, self._sites.line_of)
        if site.caller is Caller.OPAQUE_KERNEL:
            return describe_kernel(call, inputs)
        if not site.launch or call.depth:
            return inputs
        site.launch.describe(call, inputs)
        return site.launch.inputs(inputs, self._effects.weights)

    def _enter(self, report: Report) -> None:
        site, step = self._sites[report.site], self._questions.step
        entry, origin = site.entry(report.text), site.origin
        if site.names_forward:
            origin = origin._replace(forward=self._forward.of_number(entry.node_class, report.node, step))
        call = Call(
            entry.schema.op, report.thread, origin, arguments=dict(entry.arguments), depth=report.depth
        )
        call.step, call.number, call.displays = step, report.number, site.displays
        call.stream = report.stream if report.device >= 0 else None
        pending = self._questions.pending.pop(report.thread, None)
        operands = self._operands(entry.inputs, report.tensors, report)
        self._in_flight.before(None, entry.schema, call.arguments, operands)
        inputs = self._effects.began(call, entry.schema, operands)
        given = self._in_flight.veiled(self._recorded_inputs(call, site, inputs))
        call.inputs = lambda: given
        self._open[call.number] = _Open(call, entry, report, inputs)
        if self._recorder.hunt.is_on:
            self._choose_holding(call, entry, report, inputs)
        if pending:
            call.model_inputs, call.trained = pending.model_inputs, pending.trained()
            self._in_flight.read(None, trained := tensors_of(call.trained))
            self._storages.hand_over(trained)
        self._writer.recorded(self._recorder.entered(self._process, call))

    def _choose_holding(self, call: Call, entry: Entry, report: Report, inputs: list[Operand]) -> None:
        written = {each.slot for each in self._effects.changed_inputs(call, entry.schema, inputs)}
        kept = {
            each.handle: each.copy
            for slot, each in zip(entry.inputs, report.tensors)
            if slot.number in written
        }
        copies = {each.slot: kept[each.handle] for each in call.inputs() if each.handle in kept}
        if all(slot.layout for slot in entry.inputs) and (
            call.kind is not Kind.COLLECTIVE or report.device >= 0
        ):
            self._recorder.hunt.hold = lambda operands, saved, memory: hold_lazily(
                operands, saved, memory, copies
            )
        else:
            self._recorder.hunt.hold = hold_inputs

    def _outputs(self, opened: _Open, report: Report) -> tuple[list[tuple[Slot, Reported]], list[Operand]]:
        """Return a call's results and the arguments that it has changed, as reported and as recorded."""
        call, entry, _, inputs = opened
        results, slots, may_have_changed = parse_exit(report.text)
        tensors = list(zip(results, report.tensors))
        if report.threw:
            return tensors, []
        changed = {each.handle for each in self._effects.changed_inputs(call, entry.schema, inputs)}
        further = zip(may_have_changed, report.tensors[len(results) :])
        written = [(slot, each) for slot, each in further if each.handle in changed]
        tensors += [(slot._replace(number=n), each) for n, (slot, each) in enumerate(written, slots)]
        outputs = self._operands([slot for slot, _ in tensors], [each for _, each in tensors], report)
        if (site := self._sites[report.site]).caller is Caller.OPAQUE_KERNEL:
            outputs = self._kernel_outputs.among(call.op, inputs, outputs, site.triton)
        return tensors, self._effects.ended(call, entry.schema, inputs, outputs)

    def _leave(self, report: Report) -> None:
        opened = self._open.pop(report.number, None)
        if opened is None:  # its entry failed, and was counted
            return
        (call, entry, entered, inputs), site = opened, self._sites[report.site]
        tensors, outputs = self._outputs(opened, report)
        if call.depth == 0:
            self._forward.made_nodes(call, report.node, call.step)
            outputs = labelled(outputs, site.labels)
            if site.taking:
                call.results = functools.partial(self._taken, call, site.taking, inputs)
            if site.launch:
                outputs = site.launch.outputs(outputs, can_cut=report.device < 0)
        works = self._works[call.thread] if call.depth else self._works.pop(call.thread, [])
        if call.kind is Kind.COLLECTIVE and report.device >= 0:
            works = [_ON_A_GPU] * any(not each.measured for each in outputs)
        was_calm = not self._in_flight
        self._in_flight.returned(None, call.kind, works, outputs, functools.partial(self._end, call, report))
        if call.kind in (Kind.COLLECTIVE, Kind.COMPILED) or site.launch or not was_calm:
            self._forget([*inputs, *outputs])
            return
        numbers = [bool(each.layout and each.layout.number is not None) for each in entry.inputs]
        is_repeatable = not report.threw and call.op != REBINDS
        is_repeatable &= len(tensors) == len(parse_exit(report.text).results)
        is_repeatable &= numbers == [each.is_foreign for each in inputs]
        self._repeats.learn(
            (entered.key, report.key, call.origin.forward) if is_repeatable else None,
            entry.node_class if site.names_forward else "",
            list(zip(entry.inputs, entered.tensors)),
            tensors,
        )

    def _forget(self, operands: list[Operand]) -> None:
        """Leave the tensors of a call that is no template's to the recorder, which has their journals."""
        self._storages.forget(each.view.address for each in operands if each.view)

    def _end(self, call: Call, report: Report, arrived: Shown | None, outputs: list[Operand]) -> bool:
        if call.kind is Kind.COLLECTIVE:
            outputs = list(map(arrived.lent, outputs)) if arrived else outputs
            for view in (each.view for each in outputs if each.view):
                self._memory.add_storage(view.address, view.allocation_size or 0)
            self._forget(outputs)
        set_outputs(call, outputs)
        if report.device >= 0:
            call.stream = report.stream
            self._gpus.describe(call, call.inputs(), report, self._sites[report.site].triton.uses_dot)
        self._writer.recorded(self._recorder.left(self._process, call, not report.threw))
        return False
