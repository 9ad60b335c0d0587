"""Any other executor: the user names functions or lines, and expressions for their tensors."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dbgext.capture.calls import Call, Origin
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import LifecycleSubscriber
from dbgext.debugger.control.locations import LocationBreakpoint, names_function
from dbgext.debugger.footprints.walk import Extent
from dbgext.debugger.hooks.described import CustomOperator, scalar_parameters
from dbgext.debugger.hooks.device_calls import DeviceCalls
from dbgext.debugger.hooks.entry import Entry, Given, operands
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.hooks.flow import function_around, is_in_loop
from dbgext.debugger.hooks.inlined import (
    InlinedCall,
    after_earlier_stores,
    has_unseen_copies,
    inlined_call,
    inlined_calls_of,
)
from dbgext.debugger.hooks.last_outputs import LastOutputs
from dbgext.debugger.hooks.named_tensors import NamedTensors
from dbgext.debugger.hooks.optimised import Contradicted, Unchecked
from dbgext.debugger.hooks.prologues import earlier_stop
from dbgext.debugger.hooks.proposed_tensors import NoTensors, ProposedTensors
from dbgext.debugger.hooks.scopes import scope_of
from dbgext.debugger.host.base import Breakpoint, OnHit, Thread, is_source_line
from dbgext.debugger.values import cxx
from dbgext.debugger.values.expressions import value_of
from dbgext.native.process import Module
from dbgext.native.stack import Frame, places_from
from dbgext.support.demangle import short_name
from dbgext.support.errors import DbgextError

_SAME_CALL = re.compile(r"\.(cold\b|_omp_fn|omp_outlined)")  # a rarely used part, or a parallel region
_NO_INLINE = "build with -fno-inline"


@dataclass(eq=False)
class _Site:
    """A place where an operator begins."""

    operator: CustomOperator
    function: str
    depth: int  # how many inlined calls deep in the real function
    source: str | None = None  # for a line or an inlined call; otherwise it is the caller's line
    inlined: InlinedCall | None = None
    entries: list[tuple[int, ...]] = field(default_factory=list)  # see Piece.entries
    exits: frozenset[int] = frozenset()
    work_seen: set[Hashable] = field(default_factory=set)  # see InlinedCall.work


@dataclass(eq=False)
class _OpenCall:
    site: _Site
    call: Call
    frame_address: int
    given: Given


def _frame_address(caller: Frame | None) -> int:
    return caller.sp if caller else 0


def _other_ways(site: _Site, error: DbgextError) -> str:
    if isinstance(error, NoTensors):
        return f"{_NO_INLINE}, and if that is not enough, {error.hint}"
    is_last_way = site.operator.is_proposed or isinstance(error, Unchecked)
    return _NO_INLINE if is_last_way else f"leave out its --in and --out, or {_NO_INLINE}"


class CustomHooks(LifecycleSubscriber):
    """Follows every --at of a trace, and reports their calls in the order in which they happen."""

    def __init__(self, feed: OperatorFeed, operators: list[CustomOperator]) -> None:
        self._feed = feed
        self._operators = operators
        self._breakpoints: list[LocationBreakpoint] = []
        self._tensors = self._new_tensors()
        self._reached: set[str] = set()
        self._found: set[str] = set()
        self._points: dict[int, Breakpoint] = {}  # at the entries and exits of inlined calls

    def _new_tensors(self) -> dict[int, NamedTensors | ProposedTensors]:
        return {
            id(each): (ProposedTensors if each.is_proposed else NamedTensors)(each)
            for each in self._operators
        }

    def summary(self) -> tuple[list[str], list[str]]:
        """Return the doubts about the calls since this was last asked, and the lines that were proposed."""
        tensors, self._tensors = self._tensors.values(), self._new_tensors()
        doubts = [doubt for each in tensors for doubt in each.doubts()]
        return doubts, [line for each in tensors if (line := each.proposal())]

    def start(self) -> None:
        for number, operator in enumerate(self._operators):
            hit = self._feed.guarded(functools.partial(self._hit, number))
            self._breakpoints.append(LocationBreakpoint(self._feed.lifecycle, operator.location, hit))
        self._feed.lifecycle.subscribe(self)

    def close(self) -> None:
        self._feed.lifecycle.remove(*self._points.values())
        for operator, breakpoint in zip(self._operators, self._breakpoints):
            if breakpoint.is_resolved:
                self._found.add(operator.location)
            breakpoint.delete()
        self._feed.lifecycle.unsubscribe(self)

    def never_reached(self, including_found: bool) -> list[str]:
        """The locations where nothing has happened since this was last asked, or only those not found."""
        seen = self._reached if including_found else self._reached | self._found
        self._reached, self._found = set(), set()
        return [each.location for each in self._operators if each.location not in seen]

    def program_started(self, process: Debuggee) -> None:
        self._process = process
        self._origins = Origins(process, self._feed.sink)
        self._devices = DeviceCalls(self._feed, process)
        self._last_outputs = LastOutputs(self._feed, process)
        self._points = {}
        self._actions: dict[tuple[int, int], OnHit] = {}  # by operator and address
        self._inlined: dict[object, list[_Site | DbgextError]] = {}
        self._reported: set[DbgextError] = set()
        self._sites_at: dict[int, list[_Site]] = {}
        self._replaced: list[set[int]] = [set() for _ in self._operators]
        self._open: dict[int, list[_OpenCall]] = {}
        self._refused: set[tuple[int, _Site]] = set()  # inlined calls under way, by thread
        self._deferred: dict[tuple[int, int], Callable[[Thread], bool]] = {}  # by thread and address
        for breakpoint in self._breakpoints:
            breakpoint.leave_out(())

    def module_loaded(self, process: Debuggee, module: Module) -> None:
        self._devices.module_loaded()
        self._actions = {
            key: each for key, each in self._actions.items() if not module.start <= key[1] < module.end
        }
        for number, operator in enumerate(self._operators):
            if not is_source_line(operator.location):
                self._feed.guarded(self._survey)(number)

    def _survey(self, number: int) -> bool:
        """Find the inlined calls before they run, since a debugger may stop anywhere in their code."""
        for pc in self._breakpoints[number].addresses:
            if (number, pc) not in self._actions and self._process.module_at(pc):
                self._actions[number, pc] = self._action_at(number, pc)
        return False

    def _hit(self, number: int, thread: Thread) -> bool:
        pc, location = thread.register("pc"), self._operators[number].location
        if self._process.host.is_in_kernel:
            self._feed.sink.missed(f"{location} runs on the GPU; name the host's function that launches it")
            self._breakpoints[number].enable(False)
            return False
        stop = self._close_ended(thread, pc)
        if (number, pc) not in self._actions:
            known = set(self._points)
            self._survey(number)
            if (number, pc) not in self._actions:
                self._actions[number, pc] = self._action_at(number, pc)
            if pc in self._points.keys() - known:  # too late for the debugger to stop there this time
                stop |= self._point_reached(thread)
            elif self._is_inside_unseen_call(self._operators[number], pc, known):
                self._feed.sink.missed(f"a call of {location} was already under way when it was found")
        self._reached.add(location)
        return self._actions[number, pc](thread) or stop

    def _is_inside_unseen_call(self, operator: CustomOperator, pc: int, old_points: set[int]) -> bool:
        sites = {site for address in self._points.keys() - old_points for site in self._sites_at[address]}
        calls = [site.inlined for site in sites if site.inlined and site.operator is operator]
        return any(pc in piece.body for call in calls for piece in call.pieces)

    def _action_at(self, number: int, pc: int) -> OnHit:
        """What to do when the debugger's breakpoint for an operator stops at an address."""
        operator, process = self._operators[number], self._process
        if is_source_line(operator.location):
            return self._line_action(number, pc)
        symbol = process.function_at(pc) or ""
        is_own_code = names_function(operator.location, process.places(pc)[-1].function or "")
        is_entry = is_own_code and self._is_first_in_function(number, pc)
        if calls := [] if is_entry else self._inlined_in(number, pc):
            return self._inlined_action(number, pc, calls)
        is_further_in = is_own_code and not is_entry  # as at a lambda, whose name holds the function's
        if is_further_in or ((part := _SAME_CALL.search(symbol)) and part[0] not in operator.location):
            return lambda thread: False
        site = _Site(operator, short_name(symbol).partition(".")[0] or operator.location, 0)
        if ".part." not in symbol and (earlier := earlier_stop(process, pc)):
            site.entries = [(earlier,)]
            self._add_point(earlier, site)
        return functools.partial(self._called, site, ".part." in symbol)

    def _is_first_in_function(self, number: int, pc: int) -> bool:
        """A recursive function may be inlined into itself."""
        function = self._process.function_at(pc)
        earlier = (each for each in self._breakpoints[number].addresses if each < pc)
        return all(self._process.function_at(each) != function for each in earlier)

    def _new_call(self, site: _Site, thread: Thread, caller: Frame | None) -> _OpenCall | None:
        """None if it is nested too deep."""
        depth, process, operator = len(self._open.get(thread.id, ())), self._process, site.operator
        if depth > self._feed.sink.max_depth:
            return None
        is_native = site.source and not self._origins.python_stack(thread)
        origin = Origin(site.source) if is_native else self._origins.of(thread, places_from(caller))
        call, is_line = Call(site.function, thread.id, origin), is_source_line(operator.location)
        scope = scope_of(process, thread, site.depth, None if is_line or site.inlined else caller)
        call.name = operator.location if is_line else None
        call.arguments = {} if is_line else scalar_parameters(process, scope)
        if operator.name:
            call.name = call.op = cxx.text_of(process, value_of(operator.name, scope.evaluate))
        given = Given([], [], [], None)
        if self._feed.sink.wants_step(self._feed.step):
            extent = site.inlined and Extent(site.inlined.own, site.exits)
            entry = Entry(process, thread, caller, scope, extent)
            given = self._tensors[id(operator)].given(entry)
            if (
                site.inlined
                and site.inlined.stray_frame_stores
                and any(at in entry.frame for at in given.addresses)
            ):
                raise Contradicted("its stores were moved")
        call.inputs, call.outputs = lambda: given.inputs, functools.partial(operands, given.outputs)
        return _OpenCall(site, call, _frame_address(caller), given)

    def _enter(self, opened: _OpenCall, thread: Thread, caller: Frame | None) -> bool:
        site, call = opened.site, opened.call
        if site.inlined is None or site.inlined.has_calls:  # one of those may throw, or be a tail call
            self._feed.on_leave(thread, caller, functools.partial(self._leave, opened))
        call.depth = len(self._open.setdefault(thread.id, []))
        self._open[thread.id].append(opened)
        return self._devices.enter(thread, call)

    def _leave(self, opened: _OpenCall, thread: Thread, returned: bool) -> bool:
        calls = self._open.get(thread.id, [])
        if opened not in calls:
            return False
        calls.remove(opened)
        if returned and opened.given.returned:
            opened.given.returned.note(thread)
        if returned:
            self._last_outputs.watch(thread, opened.call, opened.site.depth)
        return self._devices.leave(thread, opened.call, returned)

    def _close_ended(self, thread: Thread, pc: int) -> bool:
        """One call may end at the very address where the next begins, and must be reported first."""
        stop = self._feed.close_returned(thread) if self._open.get(thread.id) else False
        for opened in self._open.get(thread.id, [])[::-1]:
            if pc in opened.site.exits and opened.frame_address == _frame_address(self._feed.caller(thread)):
                stop |= self._leave(opened, thread, True)
        self._refused -= {
            (each, site) for each, site in self._refused if each == thread.id and pc in site.exits
        }
        if deferred := self._deferred.pop((thread.id, pc), None):
            stop |= deferred(thread)
        return stop

    def _called(self, site: _Site, is_part: bool, thread: Thread) -> bool:
        calls = self._open.get(thread.id)
        if is_part and calls and calls[-1].site.operator is site.operator:
            return False  # the rest of a function whose first lines were inlined or split off
        caller = self._feed.caller(thread)
        is_same_frame = calls and calls[-1].site is site and calls[-1].frame_address == _frame_address(caller)
        if is_same_frame and (site.entries or self._is_in_loop(thread.register("pc"))):
            return False
        try:
            opened = self._new_call(site, thread, caller)
        except NoTensors as error:
            self._feed.sink.missed(str(error))
            return False
        return opened is not None and self._enter(opened, thread, caller)

    def _is_in_loop(self, pc: int) -> bool:
        """Clang may end a function's prologue at the top of a loop, so that a debugger stops at each turn."""
        cache = self._process.cache
        if ("in loop", pc) not in cache:
            cache["in loop", pc] = False
            with contextlib.suppress(DbgextError):
                cache["in loop", pc] = is_in_loop(function_around(self._process, pc), pc)
        return bool(cache["in loop", pc])

    def _line_action(self, number: int, pc: int) -> OnHit:
        operator, process = self._operators[number], self._process
        line, places = int(operator.location.rpartition(":")[2]), process.places(pc)[::-1]
        on_line = (n for n, each in enumerate(places) if (each.source or "").endswith(f":{line}"))
        depth = next(on_line, len(places) - 1)
        site = _Site(
            operator,
            short_name(places[depth].function or "") or operator.location,
            depth,
            places[depth].source,
        )
        settled = pc
        with contextlib.suppress(
            DbgextError
        ):  # code that cannot be followed is read where the debugger stops
            settled = after_earlier_stores(process, pc, depth, line)
            if has_unseen_copies(process, pc, depth, line, self._breakpoints[number].addresses):
                self._feed.sink.missed(
                    f"the optimiser made copies of {operator.location}, and only one is seen; build with -O1"
                )
        if settled != pc:
            self._add_point(settled, site)
        return functools.partial(self._line_reached, site, settled)

    def _line_reached(self, site: _Site, settled: int, thread: Thread) -> bool:
        if (opened := self._new_call(site, thread, self._feed.caller(thread))) is None:
            return False

        def report(thread: Thread) -> bool:
            return self._devices.enter(thread, opened.call) | self._devices.leave(thread, opened.call)

        if thread.register("pc") == settled:
            return report(thread)
        self._deferred[thread.id, settled] = report
        return False

    def _inlined_in(self, number: int, pc: int) -> list[_Site | DbgextError]:
        """An operator's inlined calls in the function around `pc`. LLDB may stop just outside of one."""
        process, operator = self._process, self._operators[number]
        if not process.places(pc)[-1].source:
            return []
        key = (number, process.function_at(pc))
        if key not in self._inlined:
            calls = inlined_calls_of(process, pc, operator.location)
            self._inlined[key] = [self._inlined_site(operator, *each) for each in calls]
        return self._inlined[key]

    def _inlined_action(self, number: int, pc: int, calls: list[_Site | DbgextError]) -> OnHit:
        """The calls' entries have breakpoints of their own, and the debugger's may lie in a loop."""

        def reached(thread: Thread) -> bool:
            self._replaced[number].add(pc)
            self._breakpoints[number].leave_out(self._replaced[number])
            for refusal in calls:
                if isinstance(refusal, DbgextError) and refusal not in self._reported:
                    self._reported.add(refusal)
                    self._feed.sink.missed(str(refusal))
            return False

        return reached

    def _inlined_site(self, operator: CustomOperator, pc: int, depth: int) -> _Site | DbgextError:
        places = self._process.places(pc)[::-1]
        function, source = short_name(places[depth].function or ""), places[depth - 1].source
        try:
            inlined = inlined_call(
                self._process,
                pc,
                depth,
                bool(operator.inputs),
                operator.is_proposed or bool(operator.outputs),
            )
        except DbgextError as error:
            return DbgextError(f"{function} was inlined at {source}, and {error.cause}", _NO_INLINE)
        entries = [way for piece in inlined.pieces for way in piece.entries]
        exits = frozenset(each for piece in inlined.pieces for each in piece.exits)
        site = _Site(operator, function, depth, source, inlined, entries, exits)
        for address in exits.union(*entries):
            self._add_point(address, site)
        return site

    def _add_point(self, address: int, site: _Site) -> None:
        self._sites_at[address] = sorted(
            [*self._sites_at.get(address, ()), site], key=lambda each: each.depth
        )
        if address not in self._points:
            self._points[address] = self._feed.lifecycle.break_at(
                address, self._feed.guarded(self._point_reached)
            )

    def _point_reached(self, thread: Thread) -> bool:
        pc = thread.register("pc")
        stop = self._close_ended(thread, pc)
        for site in list(self._sites_at.get(pc, ())):
            ways = [way for way in site.entries if pc in way]
            if ways and site.inlined:
                stop |= self._inlined_entered(site, thread, is_last_chance=pc == ways[0][-1])
            elif ways:
                stop |= self._called(site, False, thread)
        return stop

    def _inlined_entered(self, site: _Site, thread: Thread, is_last_chance: bool) -> bool:
        """Parameters are taken at the first instruction that has them all, before a loop can advance one."""
        assert site.inlined
        if (thread.id, site) in self._refused:
            return False
        pc, caller = thread.register("pc"), self._feed.caller(thread)
        for earlier in self._open.get(thread.id, []):
            if earlier.site is site and earlier.frame_address == _frame_address(caller):
                if any(pc in piece.body for piece in site.inlined.pieces):
                    return False
                self._leave(earlier, thread, False)  # an exception ended it
        self._reached.add(site.operator.location)
        site.work_seen.add(site.inlined.work[pc])
        try:
            if len(site.work_seen) > 1:
                raise Contradicted("the optimiser has split its code")
            opened = self._new_call(site, thread, caller)
        except DbgextError as error:
            if is_last_chance:
                self._refused.add((thread.id, site))
                word = "and" if isinstance(error, Contradicted) else "where"
                place = f"{site.function} was inlined at {site.source}"
                self._feed.sink.missed(f"{place}, {word} {error.cause}; {_other_ways(site, error)}")
            return False
        if opened is None:
            return False
        if self._feed.sink.wants_step(self._feed.step):
            self._enter_only_at(site, pc)
        return self._enter(opened, thread, caller)

    def _enter_only_at(self, site: _Site, pc: int) -> None:
        """Drop the other chances on this way in: the last may be the top of a loop, and stop every time."""
        spare = {each for way in site.entries if pc in way[:-1] for each in way}
        site.entries = [(pc,) if pc in way[:-1] else way for way in site.entries]
        for address in spare.difference(site.exits, *site.entries):
            self._sites_at[address].remove(site)
            if not self._sites_at[address]:
                self._feed.lifecycle.remove(self._points.pop(address))
