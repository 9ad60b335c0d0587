"""What Tab offers, worked out from a command's declaration."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
import re

from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.commands.words import Parser, split_words
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import Completion, Source
from dbgext.support.errors import DbgextError

_PATHS = ("FILE", "DIR", "RUN", "TENSOR|FILE")
_SOURCES = {
    "LOCATION": Source.LOCATIONS,
    "EXPR": Source.EXPRESSIONS,
    "TENSOR": Source.EXPRESSIONS,
    "TENSOR|FILE": Source.EXPRESSIONS,
}


def _awaited(parser: Parser, words: list[str]) -> argparse.Action | None:
    """The argument that the next word would be."""
    positionals = [each for each in parser.actions if not each.option_strings]
    rest = iter(words)
    for word in rest:
        if action := parser.action_of(word):
            if action.nargs is None and next(rest, None) is None:
                return action
        elif not word.startswith("--") and positionals and positionals[0].nargs != "*":
            del positionals[0]
    return next(iter(positionals), None)


def _paths(start: str) -> list[str]:
    """A lone folder comes with what it holds, or the debugger would end the word after it."""
    whole = os.path.expanduser(start)
    found = [path + "/" * os.path.isdir(path) for path in glob.glob(glob.escape(whole) + "*")]
    if len(found) == 1 and found[0].endswith("/"):
        found += glob.glob(glob.escape(found[0]) + "*")
    return [start + path[len(whole) :] for path in found]


def _variables(session: Session) -> list[str]:
    return session.host.variable_names() if session.host.pid else []


def _operator_tensors(session: Session) -> list[str]:
    with contextlib.suppress(DbgextError):
        if stop := session.follower.current(Debuggee(session.host)):
            return [name for each in stop.tensors for name in each.names if " " not in name]
    return []


def complete(session: Session, name: str, line: str) -> Completion:
    """`line` is the command's arguments up to the cursor."""
    parser, last = parser_for(name), re.split(r"\s", line)[-1]
    try:
        before = split_words(line[: len(line) - len(last)])
    except DbgextError:  # inside a quoted expression
        return Completion([], Source.EXPRESSIONS)
    flag, equals, _ = last.partition("=")
    action, kept = (equals and parser.action_of(flag)) or None, f"{flag}="
    if action is None:
        action, kept = _awaited(parser, before), ""
        if action is None or (last.startswith("-") and not action.option_strings):
            return Completion([each for each in parser.flags() if each.startswith(last)])
    if action.metavar == "KINDS":
        kept += last[: last.rfind(",") + 1]
    start, offers = last[len(kept) :], list(parser.actions[action])
    kind = str(action.metavar)
    source = _SOURCES.get(kind, Source.NONE)
    if kind in _PATHS:  # GDB 13's own completer would take the whole line for one name
        offers += _paths(start)
    if kind.startswith("TENSOR"):
        offers += _operator_tensors(session)
    matches = [each for each in offers if each.startswith(start)]
    if matches and source is Source.EXPRESSIONS:  # the debugger will not be asked, so add its nearest names
        with contextlib.suppress(DbgextError):
            matches += [each for each in _variables(session) if each.startswith(start)]
    return Completion(sorted({kept + each for each in matches}), source)
