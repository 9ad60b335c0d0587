"""Breakpoints at what the user names: a line, a function, a template's plain name or a glob."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Collection

from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.host.base import Breakpoint, OnHit, Thread
from dbgext.native.elf import Symbol
from dbgext.native.process import Module, Process
from dbgext.support.demangle import demangle, short_name
from dbgext.support.errors import DbgextError

_MAX_FUNCTIONS = 1000  # each breakpoint makes every stop slower
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w:]*(?<!:)")
# Thunks, and the pieces that a compiler splits off: reaching one is not another call.
_NOT_AN_ENTRY = re.compile(r"^_Z[TG]|\.(cold|part|resolver|_omp_fn|omp_outlined)")


def is_glob(location: str) -> bool:
    """`*main` and `*0x401000` are addresses, as in GDB, and `f(float*)` is a signature."""
    is_pattern = re.fullmatch(r"([\w*?]|::|\[[\w!-]+\])+", location) and re.search(r"[*?[]", location)
    return bool(is_pattern) and not re.fullmatch(r"\*\w[\w:]*|.*\boperator\*", location)


def names_function(location: str, function: str) -> bool:
    """Whether a name or a glob fits a function. As in the debuggers, it may leave out namespaces."""
    pattern = location if is_glob(location) else short_name(location.strip("'"))
    name = short_name(function).partition(".")[0]  # a clone is called f.isra.0
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*::{pattern}")


def functions_named(module: Module, location: str) -> list[Symbol]:
    """Return the entries of a library's functions that fit a name or a glob."""
    words = re.findall(r"\w+", re.sub(r"\[.*?\]|^std::", " ", location))
    try:
        symbols = module.file.containing(max(words, key=len, default=""))
    except DbgextError:
        return []
    return [
        symbol._replace(address=symbol.address + module.bias)
        for symbol in symbols
        if (symbol.name.startswith("_Z") or symbol.name == location or is_glob(location))
        and not _NOT_AN_ENTRY.search(symbol.name)
        and names_function(location, demangle(symbol.name))
        and symbol.address in module.file.function_starts
    ]


class LocationBreakpoint(LifecycleSubscriber):
    """The debugger's own breakpoint, and one at each function of the symbol tables that it misses.

    The debugger's is preferred, since it also finds inlined copies and stops where parameters can be read.
    """

    def __init__(self, lifecycle: Lifecycle, location: str, on_hit: OnHit) -> None:
        self._lifecycle = lifecycle
        self._location = location
        self._on_hit = on_hit
        self._is_enabled = True
        self._by_name: dict[str, Breakpoint] = {}
        self._by_address: dict[int, Breakpoint] = {}
        self._needed: set[int] = set()  # addresses of functions that the debugger is known to miss
        if not is_glob(location):
            self._add_name(location)
        if is_glob(location) or _PLAIN_NAME.fullmatch(location):
            try:
                lifecycle.subscribe(self)
            except BaseException:
                self.delete()
                raise

    def _add_name(self, name: str) -> None:
        on_hit = self._lifecycle.interludes.guarded(self._on_hit)
        self._by_name[name] = self._lifecycle.host.add_breakpoint(name, on_hit)
        self._by_name[name].enable(self._is_enabled)

    def _all(self) -> list[Breakpoint]:
        return [*self._by_name.values(), *filter(self._lifecycle.holds, self._by_address.values())]

    def program_started(self, process: Process) -> None:
        self._by_address, self._needed = {}, set()

    def module_loaded(self, process: Process, module: Module) -> None:
        functions = {each.address: each for each in functions_named(module, self._location)}
        if len(functions) > _MAX_FUNCTIONS:
            raise DbgextError(
                f"{self._location} matches {len(functions):,} functions of {module.name}",
                f"narrow it to at most {_MAX_FUNCTIONS:,}",
            )
        if functions and is_glob(self._location) and module.file.has_debug_info:
            names = {short_name(demangle(each.name)).partition(".")[0] for each in functions.values()}
            for name in sorted(filter(_PLAIN_NAME.fullmatch, names), key=len):
                if not any(names_function(known, name) for known in self._by_name):
                    self._add_name(name)
        covered = self._named_addresses() if functions else []
        for address, function in functions.items():
            if not any(0 <= each - address < max(function.size, 1) for each in covered):
                hit = functools.partial(self._reached, function)
                self._by_address[address] = self._lifecycle.break_at(address, hit)
                self._by_address[address].enable(self._is_enabled)

    def _named_addresses(self) -> list[int]:
        return [address for each in self._by_name.values() for address in each.addresses]

    def _reached(self, function: Symbol, thread: Thread) -> bool:
        """GDB may read a library's symbols only after dbgext has, and then has this function as well."""
        if function.address not in self._needed:
            if any(0 <= each - function.address < max(function.size, 1) for each in self._named_addresses()):
                self._lifecycle.remove(self._by_address.pop(function.address))
                return False
            self._needed.add(function.address)
        return self._on_hit(thread)

    @property
    def is_resolved(self) -> bool:
        return any(each.is_resolved for each in self._all())

    @property
    def addresses(self) -> list[int]:
        return [address for each in self._all() for address in each.addresses]

    def enable(self, enabled: bool) -> None:
        self._is_enabled = enabled
        for each in self._all():
            each.enable(enabled)

    def leave_out(self, addresses: Collection[int]) -> None:
        for each in self._by_name.values():
            each.leave_out(addresses)

    def delete(self) -> None:
        self._lifecycle.remove(*self._all())
        self._by_name, self._by_address = {}, {}
        self._lifecycle.unsubscribe(self)
