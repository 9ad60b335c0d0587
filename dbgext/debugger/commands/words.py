"""Splitting and parsing command lines, the same way in both debuggers."""

from __future__ import annotations

import argparse
import functools
import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from dbgext.support.errors import DbgextError

_MAX_LINE = 8192
_WORD_PIECE = re.compile(r"""\s+|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", re.DOTALL)


def split_words(line: str, keeps_quotes: bool = False) -> list[str]:
    """Spaces inside quotes and brackets do not split. Only quotes around a whole word are removed."""
    if len(line) > _MAX_LINE:
        raise DbgextError(f"the command is above the limit of {_MAX_LINE} characters", "shorten it")
    words: list[list[str]] = [[]]
    depth = 0
    for piece in (match[0] for match in _WORD_PIECE.finditer(line)):
        if piece in ("'", '"'):
            raise DbgextError(f"a {piece} quote is never closed", "add the closing quote")
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece.isspace() and depth <= 0:
            words.append([])
        else:
            words[-1].append(piece)
    return [
        _unquoted(word[0]) if len(word) == 1 and not keeps_quotes else "".join(word) for word in words if word
    ]


def _unquoted(piece: str) -> str:
    return piece[1:-1].replace("\\" + piece[0], piece[0]) if piece[0] in "'\"" else piece


def deferred(module: str, function: str) -> Callable[..., Any]:
    """A function of this package whose module is imported by the first call."""
    return lambda *arguments: getattr(importlib.import_module(f"dbgext.{module}"), function)(*arguments)


class Names:
    """Choices that are looked up only when a command is typed or completed."""

    def __init__(self, find: Callable[[], Iterable[str]], *fixed: str) -> None:
        self._find, self._fixed = find, fixed

    def __iter__(self) -> Iterator[str]:
        return iter([*self._find(), *self._fixed])


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        # Without a width, argparse would import shutil to ask for the terminal's.
        formatter = functools.partial(argparse.HelpFormatter, width=100)
        super().__init__(prog=name, add_help=False, allow_abbrev=False, formatter_class=formatter)
        self.actions: dict[argparse.Action, Iterable[str]] = {}  # each with the values that complete it

    def add_argument(self, *names: str, offers: Iterable[str] = (), **settings: Any) -> argparse.Action:
        """`offers` are the usual values of an argument that takes others too."""
        action = super().add_argument(*names, **settings)
        self.actions[action] = action.choices or offers
        return action

    def action_of(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments") and " -" not in message:
            raise DbgextError(message, "quote an expression that has spaces")
        raise DbgextError(message, f"see `help {self.prog}`")

    def flags(self) -> list[str]:
        return [flag for flag in self._option_string_actions if flag.startswith("--")]

    def joined(self, words: Sequence[str]) -> list[str]:
        """Join each flag to its value, which may then start with a dash: `--strides -1,4`."""
        joined, rest = [], iter(words)
        for word in rest:
            action = self.action_of(word)
            value = next(rest, None) if action and action.nargs is None else None
            flag, equals, inline = word.partition("=")
            if equals and flag in self._option_string_actions and inline:
                word = f"{flag}={_unquoted(inline) if inline[0] == inline[-1] else inline}"
            joined.append(word if value is None else f"{word}={value}")
        return joined

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        return self.parse_intermixed_args(self.joined(words))
