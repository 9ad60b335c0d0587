"""The way to the writer. `feed.py` reads what is sent here."""

from __future__ import annotations

import ctypes
import json
import os
import threading
from typing import Any

ENDED, WANTED, UNWANTED = range(3)  # the writer's replies; the last is for a step that is not recorded

_send = ctypes.CDLL(None).dbgext_jax_send
_send.argtypes, _send.restype = (ctypes.c_char_p, ctypes.c_ulong), ctypes.c_ulong


class _Link:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # held for all the messages of one call
        self.reply = WANTED


link = _Link()
os.register_at_fork(after_in_child=lambda: _Link.__init__(link))


def send(event: str, **fields: Any) -> None:
    """Send a message, and wait until the writer has read all that it wants."""
    message = json.dumps({"event": event, "thread": threading.get_native_id(), **fields}).encode()
    with link.lock:
        link.reply = _send(message, len(message))


def missed(reason: str) -> None:
    send("missed", reason=reason)
