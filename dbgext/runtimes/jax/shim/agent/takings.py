"""Where a program takes an array's values out of JAX: as a number, a NumPy array or a text."""

from __future__ import annotations

import atexit
import ctypes
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from jax._src import array as arrays

from .link import WANTED, link, send
from .sites import OWN_FOLDER, current_site, is_library
from .values import described, guarded, is_recording, known, unchecked

_HANDING_OUT = re.compile(r"/jax/_src/(array|api|profiler|tree|tree_util|numpy/array_methods)\.py$")
_watch_exports = ctypes.PyDLL(None).dbgext_jax_watch_exports


def _is_for_the_program() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and is_library(file := frame.f_code.co_filename):
        is_jax = "-packages/" in file and "-packages/numpy/" not in file and not file.startswith(OWN_FOLDER)
        if is_jax and not _HANDING_OUT.search(file):
            return False
        frame = frame.f_back
    return frame is not None


def _taken(array: Any) -> None:
    if is_recording() and link.reply == WANTED and (value := known(array)) and _is_for_the_program():
        with guarded("a value that the program took"), unchecked():
            site, held = current_site(), list[Any]()
            if site.phase == "forward" and not (site.modules or value.is_literal):
                send("taken", tensors=described([value], held), site=site.described())


_listener = ctypes.PYFUNCTYPE(None, ctypes.py_object)(_taken)


def install() -> None:
    original: Callable[[Any], Any] = arrays.ArrayImpl._value.fget

    def value(array: Any) -> Any:
        values = original(array)
        _taken(array)
        return values

    arrays.ArrayImpl._value = property(value)
    kind = ctypes.py_object(arrays.ArrayImpl)
    if not _watch_exports(kind, _listener):
        raise TypeError("its arrays have no buffer")
    atexit.register(_watch_exports, kind, None)
