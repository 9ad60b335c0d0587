"""Sites: where in the program each operator is, and what the shim is to do there.

A site is one operator under one stack. The shim asks about each once, and again when a step begins.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dbgext.capture.calls import Label, Operand, Origin, Trained
from dbgext.capture.feed import CallFeed
from dbgext.capture.sources.python.eager import ModuleStyle, Position
from dbgext.capture.sources.python.origins import Origins
from dbgext.capture.sources.python.returned import outputs_in
from dbgext.capture.sources.shim.process import python_layout
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.threads import ThreadState
from dbgext.runs.kinds import Kind
from dbgext.runtimes import torch
from dbgext.runtimes.torch import operators
from dbgext.runtimes.torch.compiled.launches import Launch, Launches, is_compiling
from dbgext.runtimes.torch.effects import Effects
from dbgext.runtimes.torch.gradients import gradient_labels
from dbgext.runtimes.torch.operands import OperandReader
from dbgext.runtimes.torch.optimisers import Moment, Optimisers, may_update_by_hand
from dbgext.runtimes.torch.python_side import RUNS_BACKWARD, STYLE, displays
from dbgext.runtimes.torch.scatters import marker_for
from dbgext.runtimes.torch.schemas import OperatorSchema, parse_schema
from dbgext.runtimes.torch.shim.watched_modules import WatchedModules
from dbgext.runtimes.torch.takings import Taking, saving_at, taking_at
from dbgext.support.errors import ON_DEVICE, DbgextError

_MOST_SITES = 1 << 16  # as in the shim
_MIRROR, _IS_EMPTY = (1 << 64) - 1, 1  # see `answer` in state.h
_WRITTEN, _READ, _REAL = 1, 2, 4  # see Role in kernels.h


class Treatment(enum.IntFlag):
    TRANSPARENT = 1  # no operator; those that it calls are at the top
    RECORDED = 2
    MEASURED = 4
    VALUES = 8
    KNOWN = 16  # for the rest of the step, whoever reads its outputs needs only the edge
    KNOWN_FOR_GOOD = 32
    WAITS_AT_START = 64
    WAITS_AT_END = 128
    BEGAN_STEP = 256
    SHOWS_INPUTS = 512
    COMPILING = 1024  # it only serves the compiler, and is left out with all that it calls
    GENERATED = 2048  # a module of torch.compile calls it
    ASKS_AGAIN = 4096  # each time, since the writer reads its stack and must know the thread
    IN_OPTIMISER = 8192  # with either of these the shim waits if an update may begin
    MAY_UPDATE_BY_HAND = 16384
    HIDES_INPUTS = 1 << 16  # not even new weights are described


class Node(NamedTuple):
    """The one of the backward pass that is being applied."""

    name: str
    address: int


class Site(NamedTuple):
    origin: Origin
    displays: bool
    names_forward: bool  # it differentiates an operator, rather than running a module again
    launch: Launch | None = None
    taking: Taking | None = None
    labels: tuple[Label, ...] = ()  # of its output
    is_in_optimiser: bool = False
    may_update_by_hand: bool = False


def filled(found: Operand) -> Operand:
    """A mirror that could not be filled has a place, but no values."""
    return found._replace(view=None) if found.error else found


class Sites:
    def __init__(self, writer: Writer, feed: CallFeed, effects: Effects) -> None:
        self._writer = writer
        self._process = process = writer.process
        self._effects = effects
        self.reader = OperandReader(process)
        self._origins = Origins(process, writer)
        self._recent: dict[int, Site] = {}
        self._older: dict[int, Site] = {}
        self.modules: WatchedModules | None = None
        self._launches: Launches | None = None
        self._optimisers: Optimisers | None = None
        self.has_device_tensors = False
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
        if not (mirror := is_on_a_device and self._writer.channel.ask(found.handle or 0, _MIRROR)):
            return found
        self.has_device_tensors = True
        placed = self.reader.one(slot, mirror & ~_IS_EMPTY, parameter)._replace(handle=found.handle)
        return placed._replace(error=found.error) if mirror & _IS_EMPTY else placed

    def operand(self, slot: int, handle: int, parameter: str | None = None) -> Operand:
        return filled(self._placed(slot, handle, parameter))

    def _unreported(self, handle: int, slot: int = 0) -> Operand:
        """Return a tensor that no event has told of."""
        found = self._placed(slot, handle)
        if found.view:
            self._process.memory.add_storage(found.view.address, found.view.allocation_size or 0)
        return found

    def _as_operand(self, slot: int, name: str, python_object: int) -> Operand | None:
        handle = torch.python_handle(self._process, python_object)
        return self._effects.described(self._unreported(handle, slot))._replace(name=name) if handle else None

    def locate(
        self,
        site: int,
        thread: ThreadState,
        schema: OperatorSchema,
        node: Node | None,
        addresses: list[int],
        is_kernel: bool,
    ) -> Callable[[], list[Operand]] | None:
        """`node` is None outside the backward pass. Gives the model's inputs, if a step begins here.

        Gives None for an operator of the compiler's own.
        """
        op, stack = schema.op, self._origins.python_stack(thread) if not addresses else []
        if is_compiling(stack):
            return None
        launches = self._launches
        launch = (launches.kernel if is_kernel else launches.library_call)(stack) if launches else None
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
        if len(self._recent) >= _MOST_SITES:
            self._older, self._recent = self._recent, {}
        shows = any(displays(each.code.file, each.code.name) for each in stack[:4])
        read, weights = functools.partial(self._placed, 0), self._effects.weights
        labels = (
            gradient_labels(self._process, op, origin, stack, node.address, read, weights) if node else ()
        )
        names_forward = node is not None and not position.scope
        is_in_optimiser = bool(self._optimisers and self._optimisers.stepping(stack))
        by_hand = may_update_by_hand(
            parse_schema(launch.schema) if launch and is_kernel else schema, origin, stack
        )
        self._recent[site] = Site(
            origin,
            shows,
            names_forward,
            launch,
            taking_at(op, origin, stack),
            labels,
            is_in_optimiser,
            by_hand,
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

    def tell_roles(self, launch: Launch, arguments: list[int], roles: int) -> None:
        """Tells the shim how to take each of the Python objects that a kernel is given."""
        assert self._origins.python
        objects, found = self._origins.python.objects, []
        for parameter, given in zip(launch.parameters, arguments):
            if parameter.is_tensor and (handle := torch.python_handle(self._process, given)):
                found.append(
                    (handle - given) | _WRITTEN * bool(parameter.written) | _READ * bool(parameter.read)
                )
            elif isinstance(number := objects.number(given), (int, float)):
                found.append(_REAL * isinstance(number, float))
            else:
                raise DbgextError(f"{launch.op} was given what is neither a tensor nor a number")
        self._process.write(roles, bytes(found))

    def treatment(self, site: int, schema: OperatorSchema) -> Treatment:
        """It errs towards sending more than the recorder will ask for."""
        origin, limits = self[site].origin, self._writer.options.limits
        no_arguments: dict[str, Any] = {}
        is_setup, allocates = (
            origin.phase == "setup",
            operators.kind_of(schema, no_arguments) is Kind.ALLOCATION,
        )
        chosen = Treatment(0)
        if launch := self[site].launch:
            chosen |= Treatment.GENERATED | (
                Treatment.WAITS_AT_END if any(each.cuts for each in launch.results) else 0
            )
        if taking := self[site].taking:
            chosen |= Treatment.WAITS_AT_END | (Treatment.ASKS_AGAIN if taking.is_printed else 0)
        if marker_for(schema.op.partition(".")[0], {}, {}):
            chosen |= Treatment.WAITS_AT_END
        if (
            operators.kind_of(schema, no_arguments) is Kind.COLLECTIVE
        ):  # its results are read when they arrive
            return Treatment.RECORDED | Treatment.WAITS_AT_START | Treatment.WAITS_AT_END
        if is_setup and (allocates or schema.may_return_a_view):
            return chosen
        if not self._writer.recorder.is_wanted(schema.op, origin.scope):
            return chosen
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
