"""How the debuggers of a `dbgext run` report to it, and it to the user."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

from dbgext.support.errors import printable

_MAX_BYTES = 1 << 16
_MAX_LINE = 4000  # JSON may take twelve bytes for a character


def channel() -> tuple[socket.socket, socket.socket]:
    """Each message arrives whole, however many processes write."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def tell(descriptor: int, **event: Any) -> None:
    with contextlib.suppress(OSError):  # dbgext has been killed
        os.write(descriptor, json.dumps(event).encode())


def tell_text(descriptor: int, text: str, **event: Any) -> None:
    for line in text.splitlines():
        tell(descriptor, say=line[:_MAX_LINE], **event)


def receive(descriptor: int) -> dict[str, Any]:
    """Empty if the other side has gone."""
    while True:
        with contextlib.suppress(ConnectionResetError):  # it left a message unread; its own may still wait
            return dict(json.loads(os.read(descriptor, _MAX_BYTES) or "{}"))


def listen(end: socket.socket) -> Iterator[dict[str, Any]]:
    """Until every writer has gone."""
    return iter(lambda: receive(end.fileno()), {})


def _write(text: str, only_to_a_terminal: bool = False) -> None:
    """A standard error that is closed or full must not hold up the program."""
    erase = "\r\x1b[K" if os.isatty(2) else ""
    if erase or not only_to_a_terminal:
        with contextlib.suppress(OSError):
            os.write(2, f"{erase}dbgext: {text}".encode(sys.getfilesystemencoding(), "backslashreplace"))


def say(text: str) -> None:
    for line in text.splitlines():
        _write(f"{printable(line)}\n")


def show_progress(text: str) -> None:
    """The cursor goes back, so that the program's own next line replaces this one."""
    _write(f"{text}\r", only_to_a_terminal=True)
