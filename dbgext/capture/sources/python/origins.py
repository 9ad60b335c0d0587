"""Which line of the user's program an operator comes from."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from dbgext.capture.calls import Origin
from dbgext.capture.sink import OperatorSink
from dbgext.native.process import Process
from dbgext.native.python import Python, PythonFrame, python_of
from dbgext.native.runtimes import owner_of, runtimes
from dbgext.native.stack import Frame
from dbgext.native.threads import ThreadState
from dbgext.support.demangle import short_name
from dbgext.support.errors import DbgextError

GENERATED_FILE = re.compile(r"/c[a-z2-7]{51}\.py$")  # by torch.compile, in a folder of any name
_PLUMBING_FILE = (
    r"-packages/(decorator|typing_extensions)\.py$|^<(frozen|deco)|"
    r"/lib(64)?/python3\.\d+/(?!(site|dist)-packages)"
)
_FRAMEWORK_LIBRARY = re.compile(
    r"lib(torch|c10|phi|paddle|dnnl|ggml|llama|gomp|omp|iomp|stdc\+\+|c\+\+|c[.-]|python).*so\b|python3"
)
_FRAMEWORK_HEADER = re.compile(r"/include/(ATen|c10|torch|paddle|oneapi|c\+\+|dnnl)|/onnxruntime_cxx_")
_FRAMEWORK_FUNCTION = re.compile(r"(at|c10|torch|dnnl|phi|paddle|std)::")
_DATA_WORKER = re.compile(r"/(torch/utils/data/_utils|paddle/.*/dataloader)/worker\.py$")
_LOSS_SCALER = "torch/amp/grad_scaler.py"


@functools.lru_cache(maxsize=4096)
def is_framework_file(path: str) -> bool:
    patterns = (_PLUMBING_FILE, GENERATED_FILE.pattern, *(each.python_files for each in runtimes().values()))
    return any(re.search(pattern, path) for pattern in patterns if pattern)


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith("<string")


class Origins:
    def __init__(self, process: Process, sink: OperatorSink) -> None:
        self._process = process
        self._sink = sink

    @functools.cached_property
    def python(self) -> Python | None:
        try:
            return python_of(self._process)
        except DbgextError as error:
            self._sink.remark(f"records have no Python lines: {error}")
            return None

    def python_stack(self, thread: ThreadState) -> list[PythonFrame]:
        return self.python.stack(thread) if self.python else []

    def in_python(self, stack: list[PythonFrame]) -> Origin:
        """A model from a package has its line there, and is called from one of the user's own."""
        if not (self.python and stack):
            return Origin()
        outside = [each for each in stack if not is_framework_file(each.code.file)]
        own = next((each for each in outside if not is_installed(each.code.file)), None)
        called_from = self.python.source(own) if own and own is not outside[0] else None
        in_worker = any(at.code.name == "_worker_loop" and _DATA_WORKER.search(at.code.file) for at in stack)
        source = self.python.source((outside or stack)[0])
        scales_loss = stack[0].code.file.endswith(_LOSS_SCALER)
        return Origin(source, called_from=called_from, in_data_worker=in_worker, scales_loss=scales_loss)

    def _native_origin(self, pc: int) -> Origin | None:
        """None for code of the framework, also where its headers were compiled into the program."""
        module = self._process.module_at(pc)
        if module is None or owner_of(module) or _FRAMEWORK_LIBRARY.match(module.name):
            return None
        for function, source in self._process.places(pc):
            name = short_name(function or "")
            if any(name.startswith(each.namespaces) for each in runtimes().values()):
                continue
            if not (_FRAMEWORK_HEADER.search(source) if source else _FRAMEWORK_FUNCTION.match(name)):
                return Origin(source, caller=None if source else f"{name or '?'} in {module.name}")
        return None

    def native(self, places: Iterable[int]) -> Origin:
        """Return the origin in a native stack, given an address in each frame, the innermost first."""
        cache = self._process.cache
        for place in places:
            key = ("origin", place)
            if key not in cache:
                cache[key] = self._native_origin(place)
            if origin := cache[key]:
                assert isinstance(origin, Origin)
                return origin
        return Origin()

    def of(self, thread: ThreadState, places: Iterable[int]) -> Origin:
        """Return the origin in a thread's Python stack, or else in its native one."""
        stack = self.python_stack(thread)
        return self.in_python(stack) if stack else self.native(places)


def symbol_names(process: Process, frames: Iterable[Frame]) -> Iterable[str]:
    """Each frame's mangled function name, or an empty one."""
    for frame in frames:
        key = ("symbol", frame.place)
        if key not in process.cache:
            module = process.module_at(frame.place)
            symbol = module.symbol_at(frame.place) if module else None
            process.cache[key] = symbol.name if symbol else ""
        yield process.cache[key]
