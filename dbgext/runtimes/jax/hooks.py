"""What a debugger says of JAX, whose operators exist only inside compiled code."""

from __future__ import annotations

from dbgext.debugger.hooks.feed import RuntimeHooks
from dbgext.native.process import Module
from dbgext.support.errors import DbgextError


class Hooks(RuntimeHooks):
    def install(self, module: Module) -> None:
        raise DbgextError(
            "JAX can be recorded only by `dbgext run --recorder inprocess`",
            "use that, or name another runtime with --trace",
        )
