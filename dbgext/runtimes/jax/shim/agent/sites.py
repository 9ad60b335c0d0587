"""Site: the line, module and phase that a primitive belongs to."""

from __future__ import annotations

import functools
import os
import re
from types import CodeType
from typing import Any, NamedTuple

from jax._src import source_info_util

OWN_FOLDER = os.path.dirname(__file__)
_LIBRARY = re.compile(
    r"-packages/(jax|jaxlib|flax|optax|chex|equinox|haiku|numpy|opt_einsum|torchax|torch)/|^<frozen"
    r"|/lib(64)?/python3\.\d+/(?!(site|dist)-packages)"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_SCOPES_OF_JAX = ("rematted_computation", "checkpoint")


class Mark(NamedTuple):
    """A module's call, as an entry of JAX's name stack that adds nothing to the stack's text."""

    name: str  # under the calling module, or its class if there is none
    is_absolute: bool = False  # the name starts from the outermost module instead
    is_setup: bool = False

    def wrap(self, stack: list[str]) -> None:
        pass


def marked(mark: Mark) -> Any:
    """Return a context in which every primitive carries a mark."""
    stack = source_info_util.current_name_stack()
    return source_info_util.set_name_stack(type(stack)((*stack.stack, mark)))


class Lines(NamedTuple):
    source: str | None = None  # the innermost line outside JAX and its libraries
    own: str | None = None  # the innermost outside any installed package
    optax: str | None = None  # "steps" in an optimiser, "prepares" in what clips or accumulates for one


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return file.startswith(OWN_FOLDER) or bool(_LIBRARY.search(file))


def _part_of_optax(codes: list[CodeType]) -> str | None:
    """Return what Optax's frames do, which come innermost first. Each transformation has an `update_fn`."""
    for code in codes:
        file, name = os.path.basename(code.co_filename), code.co_name
        if file == "_clipping.py" or (file == "_accumulation.py" and name in ("update", "_do_update")):
            return "prepares"
        if name == "update_fn":
            break
    return "steps" if codes else None


def lines_of(traceback: Any) -> Lines:
    """A traceback that was taken during tracing ends at the traced function."""
    source, optax = None, list[CodeType]()
    for code, position in zip(*traceback.raw_frames()) if traceback else ():
        file = code.co_filename
        if is_library(file):
            if source is None and "-packages/optax/" in file and "/losses/" not in file:
                optax.append(code)
            continue
        line = f"{file}:{type(traceback).code_addr2line(code, position)}"
        source = source or line
        if not _INSTALLED.search(file):
            return Lines(source, line, _part_of_optax(optax))
    return Lines(source, None, _part_of_optax(optax))


class Site(NamedTuple):
    lines: Lines = Lines()
    modules: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()  # jitted ones and named scopes, which stand in where no module is
    phase: str = "forward"
    is_differentiated: bool = False
    layer: int | None = None  # of a scan over layers, until a module takes it

    def _entering(self, mark: Mark) -> Site:
        if mark.is_setup:
            return self._replace(phase="setup")
        outer = self.modules[:1] if mark.is_absolute else self.modules
        if self.layer is None or not outer:
            return self._replace(modules=(*outer, mark.name))
        return self._replace(modules=(*outer, mark.name, str(self.layer)), layer=None)

    def inner(self, lines: Lines, name_stack: Any) -> Site:
        """Return the site of a primitive in a function that is called here."""
        outer, site = self.lines, self
        for entry in name_stack.stack:
            if isinstance(entry, Mark):
                site = site._entering(entry)
            elif isinstance(entry, source_info_util.Transform):
                is_backward = entry.name == "transpose" and site.phase != "setup"
                site = site._replace(
                    phase="backward" if is_backward else site.phase,
                    is_differentiated=site.is_differentiated or entry.name in ("jvp", "transpose"),
                )
            elif re.fullmatch(r"[\w.]+", entry.name) and entry.name not in _SCOPES_OF_JAX:
                site = site.in_function(entry.name)
        optax = lines.optax or (None if lines.source else outer.optax)
        return site._replace(lines=Lines(lines.source or outer.source, lines.own or outer.own, optax))

    def in_function(self, name: str) -> Site:
        return self._replace(functions=(*self.functions, name))

    def described(self) -> dict[str, Any]:
        """As in PyTorch, only the outermost module's own primitives have its name in their scope."""
        root, *path = self.modules or self.functions or ("",)
        names = [*filter(None, path)] or [root]
        names += [str(self.layer)] if self.layer is not None and root else []
        return {
            "source": self.lines.source,
            "called_from": None if self.lines.own == self.lines.source else self.lines.own,
            "scope": ".".join(names) or None,
            "phase": self.phase,
            "in_model": bool(self.modules),
            "optax": self.lines.optax,
            "is_differentiated": self.is_differentiated,
        }


def current_site() -> Site:
    """Return the site of the call that this thread is making. In a backward pass it is the forward call's."""
    info = source_info_util.current()
    return Site().inner(lines_of(info.traceback), info.name_stack)
