"""Telling probes when a program starts, loads a library or ends."""

from __future__ import annotations

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.interludes import Interludes
from dbgext.debugger.host.base import Breakpoint, Ending, Host, OnHit
from dbgext.native.process import Module


class LifecycleSubscriber:
    def program_started(self, process: Debuggee) -> None:
        """Also after an exec, and on subscribing to a program that is already running."""

    def module_loaded(self, process: Debuggee, module: Module) -> None:
        pass

    def program_ended(self, ending: Ending) -> None:
        pass


class Lifecycle:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.process: Debuggee | None = None
        self._subscribers: list[LifecycleSubscriber] = []
        self._modules: list[Module] = []
        self._breakpoints: dict[Breakpoint, int] = {}
        self.interludes = Interludes(self._break_at)

    def subscribe(self, subscriber: LifecycleSubscriber) -> None:
        self.host.refuse_in_kernel("this cannot begin")
        if not self._subscribers:
            self.host.listen(self)
        if self.host.is_live and self.process is None:
            self.program_changed()
        self._subscribers.append(subscriber)
        try:
            if process := self.process:
                subscriber.program_started(process)
                for module in self._modules:
                    subscriber.module_loaded(process, module)
        except BaseException:
            self.unsubscribe(subscriber)
            raise

    def unsubscribe(self, subscriber: LifecycleSubscriber) -> None:
        if subscriber in self._subscribers:
            self._subscribers.remove(subscriber)
            if not self._subscribers:
                self.host.listen(None)
                self._forget_process()

    def break_at(self, address: int, on_hit: OnHit) -> Breakpoint:
        """A breakpoint that is deleted when its library or its process goes away."""
        return self._break_at(address, self.interludes.guarded(on_hit))

    def _break_at(self, address: int, on_hit: OnHit) -> Breakpoint:
        breakpoint = self.host.add_breakpoint(address, on_hit)
        self._breakpoints[breakpoint] = address
        return breakpoint

    def remove(self, *breakpoints: Breakpoint) -> None:
        for breakpoint in breakpoints:
            self._breakpoints.pop(breakpoint, None)
            breakpoint.delete()

    def holds(self, breakpoint: Breakpoint) -> bool:
        return breakpoint in self._breakpoints

    def program_changed(self) -> None:
        if self.process is not None and self.process.pid != self.host.pid:
            return  # another inferior; probes stay with the one that they were armed in
        if self.process is None:
            self.process = Debuggee(self.host)
            for subscriber in list(self._subscribers):
                subscriber.program_started(self.process)
        process = self.process
        process.refresh_modules()
        known, self._modules = set(self._modules), process.modules
        for gone in known.difference(self._modules):
            self.remove(*(each for each, at in self._breakpoints.items() if gone.start <= at < gone.end))
            process.forget_code()
        for module in self._modules:
            for subscriber in [] if module in known else list(self._subscribers):
                subscriber.module_loaded(process, module)

    def program_ended(self, ending: Ending) -> None:
        if self.process is not None:
            try:
                for subscriber in list(self._subscribers):
                    subscriber.program_ended(ending)
            finally:
                self._forget_process()

    def _forget_process(self) -> None:
        self.remove(*self._breakpoints)
        self.interludes.forget_process()
        self.process, self._modules = None, []
