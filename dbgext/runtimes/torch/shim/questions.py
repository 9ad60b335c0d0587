"""Questions: what the shim asks about the program's present state, and what then becomes due.

A question comes at once, while events with tensors on a GPU may still be held back. So its handler only reads
the program. Whatever touches the run is done when the Due event arrives, which keeps its place in the order.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass

from dbgext.capture.calls import Call, Operand, Trained, tensors_of
from dbgext.capture.feed import CallFeed
from dbgext.capture.sources.shim.process import ServedThread
from dbgext.capture.sources.shim.wire import LOCATE, OBJECT
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.threads import ThreadState
from dbgext.runtimes.torch.effects import Effects
from dbgext.runtimes.torch.optimisers import Moment
from dbgext.runtimes.torch.python_side import is_no_operator
from dbgext.runtimes.torch.schemas import parse_schema
from dbgext.runtimes.torch.shim.codes import DUE_AT, Ask, Caller, Treatment
from dbgext.runtimes.torch.shim.repeats import Repeats
from dbgext.runtimes.torch.shim.reports import Report, Shown
from dbgext.runtimes.torch.shim.sites import Node, Query, Sites, filled

_Find = Callable[[], list[Operand]]
_MOST_NUMBERS = 1 << 31


@dataclass
class Pending:
    """What goes with a thread's next operator."""

    model_inputs: _Find = list
    trained: Callable[[], list[Trained]] = list


class Questions:
    """Each handler returns the shim's reply."""

    def __init__(
        self, writer: Writer, steps: CallFeed, sites: Sites, effects: Effects, repeats: Repeats
    ) -> None:
        self._writer, self._channel, self._memory = writer, writer.channel, writer.process.memory
        self._steps, self._sites, self._effects, self._repeats = steps, sites, effects, repeats
        self._due: dict[int, Callable[[int, Shown], None]] = {}
        self._numbers = itertools.count()
        self._versions = (0, 0)
        self._step_of: dict[int, int] = {}  # that of each thread's model
        self.threads: dict[int, ThreadState] = {}  # by id
        self.pending: dict[int, Pending] = {}  # by thread
        self.step = 0  # that of the events in order

    def _later(self, action: Callable[[int, Shown], None]) -> int:
        """`action` gets the thread, and the tensors that were asked for."""
        number = next(self._numbers) % _MOST_NUMBERS + 1
        self._due[number] = action
        return number << DUE_AT

    def due(self, report: Report) -> None:
        action = self._due[report.site] if report.is_replayed else self._due.pop(report.site)
        action(report.thread, Shown(report, self._memory))

    def _ask_for(self, find: _Find) -> _Find:
        """Have the shim send or mirror some tensors. Return what finds them when they are due."""
        if not (self._sites.has_mirrors or self._sites.reader.reads_cuda):
            return find
        found = find()
        if self._sites.has_mirrors:
            return find
        for handle in dict.fromkeys(each.handle for each in found if each.view):
            self._channel.ask(handle or 0, Ask.SHOW)
        return lambda: found

    def _at_a_steps_edge(self, operands: list[Operand], shown: Shown) -> list[Operand]:
        found = [self._effects.described(shown.lent(filled(each))) for each in operands]
        return self._repeats.templates.storages.hand_over(found)

    def _begin(self, step: int) -> None:
        if step != self.step:
            self.step = step
            self._repeats.templates.new_step()
            self._writer.new_step(step)

    def locate(self, start: int) -> int:
        queue, steps = self._channel.queue, self._steps
        site, thread, pointer, node_at, caller, is_captured, *roles, length = LOCATE.read(queue, start)
        text = queue[start + LOCATE.size : start + LOCATE.size + length]
        declaration, node, addresses, file = json.loads(text.decode("utf-8", "replace"))
        schema, begun = parse_schema(declaration), steps.steps_begun
        if is_no_operator(schema.op):
            return Treatment.TRANSPARENT
        self.threads[thread] = ServedThread(thread, {"fs_base": pointer})
        query = Query(schema, Caller(caller), Node(node, node_at) if node_at else None, addresses, file)
        steps.steps_given = bool(is_captured)  # nothing runs in a capture, so its step is that of each replay
        model_inputs = self._sites.locate(site, self.threads[thread], query)
        steps.steps_given = False
        if model_inputs is None:
            return Treatment.COMPILING
        treatment = self._sites.treatment(site, schema, *roles)
        begins = begun != steps.steps_begun or model_inputs is not list
        modules = self._sites.modules
        versions = (modules.structures, modules.walks) if modules else self._versions
        if not begins and versions == self._versions:
            return treatment
        self._versions, root = versions, modules.latest_root if modules else 0
        step, find = None if is_captured else steps.step, self._ask_for(model_inputs)

        def take_effect(thread: int, shown: Shown) -> None:
            self._effects.weights.restore(root)
            self._repeats.check_models(*versions)
            if begins:
                self._begin(self.step if step is None else step)
                self._step_of[thread] = self.step
                self.pending[thread] = Pending(lambda: self._at_a_steps_edge(find(), shown))

        return treatment | Treatment.BEGAN_STEP * begins | self._later(take_effect)

    def scripted_step(self, start: int) -> int:
        self._steps.begin_step(ServedThread(0))
        step = self._steps.step
        return self._later(lambda thread, shown: self._begin(step))

    def _record_results(self, find: _Find, ends_its_step: bool) -> int:
        find = self._ask_for(find)

        def record(thread: int, shown: Shown) -> None:
            if ends_its_step:
                self.pending.pop(thread, None)
            step = self._step_of[thread] if ends_its_step else self.step
            results = self._at_a_steps_edge(find(), shown)
            self._writer.recorder.results_seen(self._writer.process, thread, step, results)

        return self._later(record)

    def result(self, start: int) -> int:
        _, _, result = OBJECT.read(self._channel.queue, start)
        return self._record_results(lambda: self._sites.returned(result), ends_its_step=True)

    def saved(self, start: int) -> int:
        thread, pointer, tensor = OBJECT.read(self._channel.queue, start)
        state = ServedThread(thread, {"fs_base": pointer})
        return self._record_results(lambda: self._sites.saved(state, tensor), ends_its_step=False)

    def updating(self, report: Report) -> int:
        """The reply has 1 if an update is under way, so that the shim stops asking."""
        site = self._sites[report.site]
        entry = site.entry(report.text)
        call = Call(entry.schema.op, report.thread, site.origin, arguments=dict(entry.arguments))
        inputs = [self._sites.operand(*each) for each in zip(entry.inputs, report.tensors)]
        written = self._effects.replaced_inputs(call, entry.schema, inputs)
        moment = Moment(self._steps.step, report.number)
        found = self._sites.trained(self.threads[report.thread], written, moment)
        if not found:
            return found is not None
        self._ask_for(lambda: tensors_of(found))

        def take_effect(thread: int, shown: Shown) -> None:
            def lent(each: Trained) -> Trained:
                weight, gradient = (one and shown.lent(one) for one in (each.weight, each.gradient))
                return each._replace(weight=weight, gradient=gradient)

            self.pending.setdefault(thread, Pending()).trained = lambda: list(map(lent, found))

        return 1 | self._later(take_effect)
