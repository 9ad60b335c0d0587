"""DeviceCalls: holds back the report of an --at call until CUDA has copied the tensors that it knows."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict

from dbgext.capture.calls import Call, Operand, unreadable
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import Calls
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import OnHit, Thread
from dbgext.debugger.values.cuda import CUDA_DRIVER, Owner, copies_of, owners_of
from dbgext.native.process import Module
from dbgext.native.stack import argument
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

_Range = tuple[int, int]
_CAPTURE_FUNCTIONS = r"cu(da)?Stream(Begin|End)Capture\w*"
_LAST_SPECIAL_STREAM = 2  # up to this handle, a stream may be each thread's own
_CAPTURED = (
    "a CUDA graph was being captured, so the call's kernels may run only in replays, which are not seen"
)


class DeviceCalls:
    """For one process. It does nothing until that has loaded CUDA's driver."""

    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        self._feed, self._process = feed, process
        self._has_driver = False
        self._obstacle: DbgextError | None = None
        self._watched: set[Module] = set()
        self._captures: set[tuple[int, int]] = set()
        self._written: set[_Range] = set()

    def module_loaded(self) -> None:
        process = self._process
        if not self._has_driver and process.module_named(CUDA_DRIVER):
            self._has_driver = True
            try:
                self._feed.lifecycle.interludes.allow(process)
            except DbgextError as error:
                self._obstacle = error
        if self._has_driver and not self._obstacle:
            for module in set(process.modules) - self._watched:
                self._watched.add(module)
                with contextlib.suppress(DbgextError):  # its file is gone
                    self._watch_captures(module)

    def _watch_captures(self, module: Module) -> None:
        for address, name in {
            each.address: each.name for each in module.matching(_CAPTURE_FUNCTIONS)
        }.items():
            self._feed.break_at(address, functools.partial(self._capture_changed, "Begin" in name))

    def _capture_changed(self, begins: bool, thread: Thread) -> bool:
        stream = argument(self._process, thread, 0)
        key = (stream, thread.id if stream <= _LAST_SPECIAL_STREAM else 0)
        (self._captures.add if begins else self._captures.discard)(key)
        return False

    def enter(self, thread: Thread, call: Call) -> bool:
        call.step = self._feed.step  # for `leave`, which may come before the feed has seen the call
        return self._report(thread, call, "inputs", lambda thread: self._feed.enter(thread, call))

    def leave(self, thread: Thread, call: Call, returned: bool = True) -> bool:
        def report(thread: Thread) -> bool:
            return self._feed.leave(thread, call, returned)

        return self._report(thread, call, "outputs" if returned else None, report)

    def _report(self, thread: Thread, call: Call, role: str | None, report: OnHit) -> bool:
        interludes = self._feed.lifecycle.interludes
        if not (self._has_driver and self._feed.sink.wants_step(call.step)):
            role = None
        if role and self._obstacle:
            self._feed.sink.missed(f"CUDA's queued work was not waited for: {self._obstacle.cause}")
        elif role or interludes.has_requests:  # the reports of one stop keep their order
            interludes.request(self._copying(call, role, self._feed.guarded(report)))
            return False
        return report(thread)

    def _copying(self, call: Call, role: str | None, report: OnHit) -> Calls[OnHit]:
        if role:
            operands: list[Operand] = list(getattr(call, role)())
            yield from self._copy(operands)
            if role == "outputs":
                self._written.update(each.view.byte_range() for each in operands if each.view and each.memory)
            setattr(call, role, lambda: operands)
        return report

    def _copies(self, owner: Owner, ranges: list[_Range]) -> Calls[list[Memory | DbgextError]]:
        """An edge from an earlier output to a part of it holds only if all of it is seen to be unchanged."""
        overlapping = [
            [each for each in self._written if each[0] < high and low < each[1]] for low, high in ranges
        ]
        bounds = [
            [bound for each in (own, *others) for bound in each] for own, others in zip(ranges, overlapping)
        ]
        wider = [(min(each), max(each)) for each in bounds]
        copies = yield from copies_of(self._process, owner, wider)
        if wider != ranges and any(isinstance(each, DbgextError) for each in copies):  # one has been freed
            self._written.difference_update(*overlapping)
            copies = yield from copies_of(self._process, owner, ranges)
        return copies

    def _copy(self, operands: list[Operand]) -> Calls[None]:
        """Give each operand that the driver knows its copy, or the reason why it has none."""
        ranges = {
            n: each.view.byte_range()
            for n, each in enumerate(operands)
            if each.view and each.view.size and not each.memory
        }

        def refuse(number: int, error: DbgextError) -> None:
            operands[number] = unreadable(operands[number].slot, error)._replace(
                parameter=operands[number].parameter, variable=operands[number].variable
            )

        if not ranges:
            return
        try:
            owners = yield from owners_of(self._process, [low for low, _ in ranges.values()])
            owned: dict[Owner, list[int]] = defaultdict(list)
            for number, owner in zip(list(ranges), owners):
                if owner:
                    owned[owner].append(number)
                else:
                    del ranges[number]
            if self._captures:
                raise DbgextError(_CAPTURED)
            for owner, numbers in owned.items():
                copies = yield from self._copies(owner, [ranges[each] for each in numbers])
                for number, copy in zip(numbers, copies):
                    if isinstance(copy, DbgextError):
                        refuse(number, copy)
                    else:
                        operands[number] = operands[number]._replace(memory=copy)
        except DbgextError as error:
            for number in ranges:
                refuse(number, error)
