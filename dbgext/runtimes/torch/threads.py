"""Which threads of a PyTorch program may start operators of their own."""

from __future__ import annotations

import re
from collections.abc import Callable

from dbgext.capture.sources.python.origins import Origins, symbol_names
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Thread
from dbgext.native.stack import argument, innermost_frame

_POOL = re.compile(r"lib(gomp|omp|iomp|.*openblas|mkl)")
_TORCH = re.compile(r"libtorch_cpu|libc10")
_GLOO_LOOP = "_ZN4c10d16ProcessGroupGloo7runLoop"


class DispatchingThreads:
    """The workers of OpenMP and BLAS only ever run part of another thread's operator."""

    def __init__(self, feed: OperatorFeed, process: Debuggee, another_started: Callable[[], None]) -> None:
        self._process = process
        self._another_started = another_started
        self._has_others = True  # until every thread has been looked at
        self._has_started_any = self._is_python = False
        libraries = [module for module in process.modules if re.match(r"lib(c|pthread)[.-]", module.name)]
        creators = set(filter(None, (module.find("pthread_create") for module in libraries)))
        for address in creators:
            feed.break_at(address, self._creating)
        if creators:
            process.host.with_all_threads(self._count)

    def _libraries(self, thread: Thread) -> list[str]:
        frames = innermost_frame(self._process, thread).outward()
        modules = (self._process.module_at(frame.place) for frame in frames)
        return [module.name if module else "" for module in modules]

    def _count(self, threads: list[Thread]) -> None:
        others = [each for each in threads if each.id != self._process.pid]
        in_pools = all(any(map(_POOL.match, self._libraries(each)[-4:])) for each in others)
        self._has_others = self._has_started_any or not in_pools

    def _creating(self, thread: Thread) -> bool:
        module = self._process.module_at(argument(self._process, thread, 2))
        if not (module and _POOL.match(module.name)):
            self._has_others = self._has_started_any = True
            self._another_started()
        return False

    def _parallel_region_owner(self, thread: Thread) -> str | None:
        """The library whose parallel region the thread is in."""
        libraries = self._libraries(thread)
        return next((inner for inner, outer in zip(libraries, libraries[1:]) if _POOL.match(outer)), None)

    def is_inside_a_kernel(self, thread: Thread, origins: Origins) -> bool:
        """Or inside a collective, but for the program's own callbacks, which gloo's threads also run."""
        if thread.id == self._process.pid:
            return False
        if _TORCH.match(self._parallel_region_owner(thread) or ""):
            return True
        names = symbol_names(self._process, innermost_frame(self._process, thread).outward())
        return not origins.python_stack(thread) and any(name.startswith(_GLOO_LOOP) for name in names)

    def is_alone(self, thread: Thread) -> bool:
        if self._has_others or thread.id != self._process.pid:
            return False
        # A program with its own OpenMP loop runs whole operators on the workers.
        self._is_python = self._is_python or self._process.module_named("libtorch_python") is not None
        return self._is_python or not self._parallel_region_owner(thread)
