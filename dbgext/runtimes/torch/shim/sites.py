"""Sites: where in the program each operator is, and what the shim is to do there.

A site is one operator under one stack. The shim asks about each once, and again when a step begins.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.calls import Label, Operand, Origin, Trained
from dbgext.capture.feed import CallFeed
from dbgext.capture.sources.python.eager import ModuleStyle, Position
from dbgext.capture.sources.python.origins import Origins
from dbgext.capture.sources.python.returned import outputs_in
from dbgext.capture.sources.shim.process import python_layout
from dbgext.capture.sources.shim.wire import Reported
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.threads import ThreadState
from dbgext.runs.aten_kinds import plain_name
from dbgext.runs.kinds import Kind
from dbgext.runtimes import torch
from dbgext.runtimes.torch import operators
from dbgext.runtimes.torch.collectives import reads_no_values
from dbgext.runtimes.torch.compiled.launches import Launch, Launches, is_compiling
from dbgext.runtimes.torch.effects import FINISHES_A_LITERAL, Effects, takes_in_data
from dbgext.runtimes.torch.gradients import gradient_labels
from dbgext.runtimes.torch.operands import OperandReader
from dbgext.runtimes.torch.optimisers import Moment, Optimisers, may_update_by_hand
from dbgext.runtimes.torch.python_side import RUNS_BACKWARD, STYLE, displays
from dbgext.runtimes.torch.scatters import marker_for
from dbgext.runtimes.torch.schemas import OperatorSchema, parse_schema
from dbgext.runtimes.torch.shim.calls import Entry, Slot, parse_entry
from dbgext.runtimes.torch.shim.codes import Ask, Caller, Treatment
from dbgext.runtimes.torch.shim.opaque import NAMESPACE, TritonSource, triton_source
from dbgext.runtimes.torch.shim.watched_modules import WatchedModules
from dbgext.runtimes.torch.takings import Taking, saving_at, taking_at
from dbgext.support.errors import ON_DEVICE, DbgextError

_MOST_SITES = 1 << 16  # as in the shim
_IS_EMPTY = 1  # see `mirror_of` in questions.h
_WRITTEN, _READ = 1, 2  # see Role in python_hooks.h


class Node(NamedTuple):
    """The one of the backward pass that is being applied."""

    name: str
    address: int


class Query(NamedTuple):
    """What the shim says of a site."""

    schema: OperatorSchema
    caller: Caller
    node: Node | None  # None outside the backward pass
    addresses: list[int]  # of a native stack
    file: str  # of a Triton kernel


class Site(NamedTuple):
    origin: Origin
    caller: Caller
    displays: bool
    names_forward: bool  # it differentiates an operator, rather than running a module again
    launch: Launch | None = None
    taking: Taking | None = None
    labels: tuple[Label, ...] = ()  # of its output
    is_in_optimiser: bool = False
    may_update_by_hand: bool = False
    triton: TritonSource = TritonSource()

    def entry(self, text: bytes) -> Entry:
        return parse_entry(text, self.launch.schema if self.launch and self.launch.parameters else None)


def filled(found: Operand) -> Operand:
    """A mirror that could not be filled has a place, but no values."""
    return found._replace(view=None) if found.error else found


class Sites:
    def __init__(self, writer: Writer, feed: CallFeed, effects: Effects) -> None:
        self._writer, self._feed = writer, feed
        self._process = process = writer.process
        self._effects = effects
        self.reader = OperandReader(process)
        self._origins = Origins(process, writer)
        self._recent: dict[int, Site] = {}
        self._older: dict[int, Site] = {}
        self.modules: WatchedModules | None = None
        self._launches: Launches | None = None
        self._optimisers: Optimisers | None = None
        self.has_mirrors = False
        if python := self._origins.python:
            if python.objects.header != PYTHON_HEADER:
                raise DbgextError("a free-threaded Python needs --recorder debugger")
            style = ModuleStyle(*STYLE, self._as_operand, weights=effects.weights)
            self._launches = Launches(python, writer.missed)
            self.modules = WatchedModules(writer, feed, python, style)
            self._optimisers = Optimisers(
                process, python, self.modules, effects.weights, lambda at: filled(self._unreported(at))
            )

    def __getitem__(self, site: int) -> Site:
        return self._recent.get(site) or self._older[site]

    def python_layout(self) -> list[int]:
        return python_layout(self._origins.python)

    def _placed(self, slot: int, handle: int, parameter: str | None = None) -> Operand:
        """A tensor on a device lies in its mirror, and has an error too until that has been filled."""
        found = self.reader.one(slot, handle, parameter)
        is_on_a_device = found.error_code == ON_DEVICE
        if not (mirror := is_on_a_device and self._writer.channel.ask(found.handle or 0, Ask.MIRROR)):
            return found
        self.has_mirrors = True
        placed = self.reader.one(slot, mirror & ~_IS_EMPTY, parameter)._replace(handle=found.handle)
        return placed._replace(error=found.error) if mirror & _IS_EMPTY else placed

    def operand(self, slot: Slot, reported: Reported) -> Operand:
        """Return a tensor of an event, without its measurement."""
        number, parameter, layout = slot
        if layout is None:
            return filled(self._placed(number, reported.handle, parameter))
        view, is_number = layout.at(reported.address), layout.number is not None
        return Operand(
            number,
            view,
            parameter=parameter,
            handle=reported.handle,
            is_foreign=is_number,
            device=layout.device,
        )

    def line_of(self, site: int) -> str | None:
        known = self._recent.get(site) or self._older.get(site)
        return known.origin.own_line if known else None

    def _unreported(self, handle: int, slot: int = 0) -> Operand:
        """Return a tensor that no event has told of."""
        found = self._placed(slot, handle)
        if found.view:
            self._process.memory.add_storage(found.view.address, found.view.allocation_size or 0)
        return found

    def _as_operand(self, slot: int, name: str, python_object: int) -> Operand | None:
        handle = torch.python_handle(self._process, python_object)
        return self._unreported(handle, slot)._replace(name=name) if handle else None

    def locate(self, site: int, thread: ThreadState, query: Query) -> Callable[[], list[Operand]] | None:
        """Return the model's inputs if a step begins here, and None for an operator of the compiler's own."""
        schema, caller, node, addresses, file = query
        op, stack = schema.op, self._origins.python_stack(thread) if not addresses else []
        if is_compiling(stack):
            return None
        launch, is_kernel = None, caller is Caller.GENERATED_CODE
        if self._launches and (is_kernel or caller is Caller.DISPATCHER):
            launch = (self._launches.kernel if is_kernel else self._launches.library_call)(stack)
        in_backward = any(frame.code.name == RUNS_BACKWARD for frame in stack)
        position = (
            self.modules.locate(thread, stack, op, in_backward) if self.modules and stack else Position()
        )
        origin = (
            self._origins.in_python(stack)
            if stack
            else self._origins.native(self._process.callers(addresses))
        )
        origin = origin._replace(scope=position.scope, phase=position.phase)
        if in_backward or node is not None:
            scope = (
                position.scope or (node.name if node else "").partition("<")[0].rpartition("::")[2] or None
            )
            origin = origin._replace(scope=scope, phase="backward")
        if caller is Caller.REPLAY and origin.phase == "forward" and not origin.scope:
            self._feed.begin_step(thread)
        if len(self._recent) >= _MOST_SITES:
            self._older, self._recent = self._recent, {}
        shows = any(displays(each.code.file, each.code.name) for each in stack[:4])
        read, weights, missed = functools.partial(self._placed, 0), self._effects.weights, self._writer.missed
        labels = (
            gradient_labels(self._process, op, origin, stack, node.address, read, weights, missed)
            if node
            else ()
        )
        names_forward = node is not None and not position.scope
        is_in_optimiser = bool(self._optimisers and self._optimisers.stepping(stack))
        by_hand = caller is not Caller.WRITE and may_update_by_hand(
            parse_schema(launch.schema) if launch and is_kernel else schema, origin, stack
        )
        self._recent[site] = Site(
            origin,
            caller,
            shows,
            names_forward,
            launch,
            taking_at(op, origin, stack),
            labels,
            is_in_optimiser,
            by_hand,
            triton_source(file, op.removeprefix(NAMESPACE))
            if file
            else TritonSource(bool(launch and launch.uses_dot)),
        )
        return position.model_inputs

    def trained(self, thread: ThreadState, written: list[Operand], moment: Moment) -> list[Trained] | None:
        """Return the parameters if an update begins at an operator for which the shim waits."""
        stack = self._origins.python_stack(thread)
        return self._optimisers.at_start(stack, written, moment) if self._optimisers else None

    def printed(self, thread: ThreadState, op: str, taking: Taking) -> list[Operand]:
        assert self._origins.python
        stack = self._origins.python_stack(thread)
        return taking.of_print(op, self._origins.python, stack, functools.partial(self._as_operand, 0, ""))

    def returned(self, python_object: int) -> list[Operand]:
        """Return the tensors in what a model has returned."""
        python = self._origins.python
        return outputs_in(python.objects, python_object, self._as_operand) if python else []

    def saved(self, thread: ThreadState, python_object: int) -> list[Operand]:
        """Return a tensor that is being pickled, if that is a result."""
        stack = self._origins.python_stack(thread)
        taking = saving_at(self._origins.in_python(stack), stack)
        if not (taking and self.modules and self.modules.is_outside(stack)):
            return []
        found = self._as_operand(0, "", python_object)
        return taking.of_input([found] if found else [])

    def _tell_roles(self, launch: Launch, address: int, arguments: int) -> None:
        """Tell the shim which of a generated kernel's arguments it reads, and which it writes."""
        roles = [_WRITTEN * bool(each.written) | _READ * bool(each.read) for each in launch.parameters]
        self._process.write(address, bytes(roles[:arguments]))

    def _traits(self, site: Site, schema: OperatorSchema, kind: Kind) -> Treatment:
        """Return what the shim must know of a site, whether or not it is recorded."""
        name, launch, taking = plain_name(schema.op), site.launch, site.taking
        traits = {
            Treatment.GENERATED: launch,
            Treatment.WRITES_A_PART: launch and any(each.cuts for each in launch.results),
            Treatment.OPAQUE: site.caller is Caller.OPAQUE_KERNEL,
            Treatment.WAITS_AT_END: taking,
            Treatment.ASKS_AGAIN: site.caller is Caller.REPLAY or (taking and taking.is_printed),
            Treatment.SCATTERS: marker_for(name, {}, {}),
            Treatment.COLLECTIVE: kind is Kind.COLLECTIVE,
            Treatment.READS_NO_VALUES: reads_no_values(schema, {}),
            Treatment.ALLOCATES: kind is Kind.ALLOCATION,
            Treatment.TAKES_IN_DATA: takes_in_data(schema.op, site.origin),
            Treatment.MAY_FINISH_A_LITERAL: schema.op == FINISHES_A_LITERAL,
        }
        return Treatment(sum(trait for trait, holds in traits.items() if holds))

    def treatment(self, site: int, schema: OperatorSchema, roles_at: int, arguments: int) -> Treatment:
        """It errs towards sending more than the recorder will ask for."""
        origin, limits = self[site].origin, self._writer.options.limits
        if roles_at and (launch := self[site].launch):
            self._tell_roles(launch, roles_at, arguments)
            schema = parse_schema(launch.schema)
        kind = operators.kind_of(schema, {})
        is_setup, allocates = origin.phase == "setup", kind is Kind.ALLOCATION
        chosen = self._traits(self[site], schema, kind)
        if kind is Kind.COLLECTIVE:
            has_values = limits.hashes or self._writer.recorder.recording.keeps_values
            return chosen | Treatment.RECORDED | Treatment.MEASURED | (Treatment.VALUES if has_values else 0)
        if is_setup and (allocates or schema.may_return_a_view):
            return chosen
        if not self._writer.recorder.is_wanted(schema.op.removeprefix(NAMESPACE), origin.scope):
            return chosen | (Treatment.MEASURED if chosen & Treatment.OPAQUE else 0)
        chosen |= Treatment.RECORDED | (0 if allocates else Treatment.MEASURED)
        if self[site].is_in_optimiser:
            chosen |= Treatment.IN_OPTIMISER
        elif self[site].may_update_by_hand:
            chosen |= Treatment.MAY_UPDATE_BY_HAND
        if schema.op == "lift_fresh":  # its input counts as made by no operator
            chosen |= Treatment.SHOWS_INPUTS
        if limits.hashes or (self._writer.recorder.recording.keeps_values and not is_setup):
            chosen |= Treatment.VALUES
        if is_setup:
            chosen |= Treatment.WAITS_AT_START
        if is_setup or limits.is_a_watch:
            return chosen | (Treatment.HIDES_INPUTS if limits.is_a_watch else 0)
        # What is made outside a module may yet become a weight, which is described by its values.
        lasts = origin.scope and origin.phase == "forward" and limits.keep_steps is None
        return chosen | Treatment.KNOWN | (Treatment.KNOWN_FOR_GOOD if lasts else 0)
