"""dbgext's commands and convenience functions, as GDB wants them."""

from __future__ import annotations

from typing import Any

import gdb

from dbgext.debugger.host.base import Command, Function, Source, error_text
from dbgext.debugger.host.gdb_values import function_argument

_COMPLETERS = {
    Source.NONE: gdb.COMPLETE_NONE,
    Source.FILES: gdb.COMPLETE_FILENAME,
    Source.EXPRESSIONS: gdb.COMPLETE_EXPRESSION,
    Source.LOCATIONS: gdb.COMPLETE_SYMBOL,  # its completer for locations wants the whole line
}


class GdbCommand(gdb.Command):
    def __init__(self, command: Command) -> None:
        self.__doc__ = command.help
        self._command = command
        super().__init__(command.name, gdb.COMMAND_DATA)

    def invoke(self, argument: str, from_tty: bool) -> None:
        self.dont_repeat()
        try:
            self._command.run(argument)
        except (Exception, KeyboardInterrupt) as error:
            raise gdb.GdbError(f"{self._command.name}: {error_text(error)}") from None

    def complete(self, text: str, word: str | None) -> Any:
        words, otherwise = self._command.complete(text)
        if not words:
            return _COMPLETERS[otherwise]
        # GDB may split the word at a dash or a dot, and replaces only the part after it.
        last = text.rpartition(" ")[2]
        return [each[len(last) - len(last if word is None else word) :] for each in words]


class GdbFunction(gdb.Function):
    def __init__(self, function: Function) -> None:
        self.__doc__ = function.help
        self._function = function
        super().__init__(function.name)

    def invoke(self, *arguments: gdb.Value) -> float:
        try:
            return self._function.run([function_argument(each) for each in arguments])
        except (Exception, KeyboardInterrupt) as error:
            raise gdb.GdbError(f"${self._function.name}: {error_text(error)}") from None
