"""Shim: what the in-process recorder needs to know about one runtime."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from dbgext.runs.run import Run

SHARED = Path(__file__).with_name("shared")  # the sources that all shims use
CUDA = Path(__file__).parents[1] / "cuda"
_RUNTIMES = Path(__file__).parents[3] / "runtimes"
OWN_LIBRARY = "libdbgext-"  # how the name of each begins


class Feed(Protocol):
    """Turns a shim's events into the recorder's calls."""

    def take(self, start: int, end: int, is_last: bool) -> tuple[int, int | None]:
        """Handles events in that part of the queue. Gives where it stopped, and a reply if the shim waits."""

    def finish(self, libraries: list[str]) -> None:
        """`libraries` are the paths of all that the process loaded."""

    @property
    def calls(self) -> int: ...

    @property
    def open_calls(self) -> int: ...


class Shim(NamedTuple):
    library: str  # the name of the file that it is compiled against
    flags: Callable[[Path], list[str]]  # for the compiler, given that file; raises DbgextError
    check: Callable[[Run], bool] | None  # whether a run of its `dbgext_exercise` is right, if it uses headers
    python_package: str  # which ships the library, in its folder `lib`


def sources_of(runtime: str) -> Path:
    return _RUNTIMES / runtime / "shim"


@functools.cache
def shims() -> dict[str, Shim]:
    """By the name of the runtime. Its folder also has a `feed.py`, with a class `ShimFeed`."""
    names = sorted(path.parents[1].name for path in _RUNTIMES.glob("*/shim/shim.cc"))
    return {name: importlib.import_module(f"dbgext.runtimes.{name}.shim").SHIM for name in names}
