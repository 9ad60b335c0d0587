"""Expressions in the counts of tensor-trace, whose parser also serves the shell and so takes only numbers."""

from __future__ import annotations

import re

from dbgext.debugger.host.base import Host
from dbgext.debugger.values.expressions import integer_of
from dbgext.support.errors import DbgextError
from dbgext.support.lists import split_outside_brackets

_COUNTS = ("--step", "--depth", "--max-ops", "--keep-last", "--budget")
_LITERAL = re.compile(r"(-?[\d.]+\s*[a-z]*|none)?", re.IGNORECASE)  # such as 2G


def _worked_out(host: Host, flag: str, text: str) -> str:
    try:
        return text if _LITERAL.fullmatch(text) else str(integer_of(text, host.evaluate))
    except DbgextError as error:
        what, advice = (
            ("size", "write it as 500M or 2G") if flag == "--budget" else ("count", "give a whole number")
        )
        raise DbgextError(f"'{text}' is not a {what} ({error.cause})", advice) from None


def with_counts(host: Host, words: list[str]) -> list[str]:
    """Return words of the form `--flag=value`, with each count's expression replaced by its value."""
    result = []
    for word in words:
        flag, equals, text = word.partition("=")
        if equals and flag in _COUNTS:
            parts = split_outside_brackets(text, ":") if flag == "--step" else [text]
            word = f"{flag}={':'.join(_worked_out(host, flag, part) for part in parts)}"
        result.append(word)
    return result
