"""Reads a file of --at lines."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text


def lines_of(path: str) -> list[tuple[int, list[str]]]:
    """Return each line's number and words, as a shell would split them.

    A bare name stands for its --at, and a line that begins with another flag continues the one before.
    """
    found: list[tuple[int, list[str]]] = []
    text, number = read_text(Path(path).expanduser()), 1
    text = re.sub(r"(?m)^(dbgext|tensor-trace): ", "", text)  # as the proposed lines are printed
    for line in re.findall(r"(?:[^\n\\]|\\[ \t\r]*\n|\\)*\n?", text):
        try:
            words = shlex.split(re.sub(r"\\[ \t\r]*(\n|$)", " ", line), comments=True)
        except ValueError:
            raise DbgextError(
                f"{path}, line {number}: a quote is never closed", "add the closing quote"
            ) from None
        if found and words and words[0].startswith("-") and not re.match(r"--(step-)?at\b", words[0]):
            found[-1][1].extend(words)
        elif words:
            found.append((number, words if words[0].startswith("-") else ["--at", *words]))
        number += line.count("\n")
    return found
