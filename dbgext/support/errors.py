"""Errors that are shown to the user as one line."""

from __future__ import annotations

from dbgext.support.this_python import setup_advice

_KEPT_AT_EACH_END = 500  # a message may quote a file's line of any length

ON_DEVICE = "on_device"  # the code of an error for a tensor that only the program itself can copy
WRAPPER = "wrapper"  # and for one that keeps its values in other tensors


class DbgextError(Exception):
    """A failure with a cause and, where there is one, something to try.

    Code that tells failures apart uses the class or `code`, never the words.
    """

    code = "error"

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause}; {hint}" if hint else cause)
        self.cause = cause
        self.hint = hint


class UnreadableMemory(DbgextError):
    code = "unreadable_memory"

    def __init__(self, address: int) -> None:
        super().__init__(
            f"cannot read memory at {address:#x}",
            "the pointer may be dangling, the shape too large, or the data on a GPU",
        )
        self.address = address


def printable(text: str) -> str:
    """Escape control characters, so that a name from a process or a file cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def one_line(error: BaseException) -> str:
    """What to tell the user about any exception, in place of a traceback."""
    if isinstance(error, DbgextError):
        text = str(error)
    elif isinstance(error, KeyboardInterrupt):
        text = "interrupted; no partial file was left, so the command can be repeated"
    elif isinstance(error, ModuleNotFoundError):
        text = f"this Python has no {error.name} that fits it; {setup_advice()}"
    elif isinstance(error, MemoryError):
        text = "out of memory; take a part of the tensor with --slice"
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename or 'input/output'}: {error.strerror}; check the path and the disk"
    else:
        text = f"internal error ({type(error).__name__}: {error}); please report it"
    text = printable(" ".join(text.split()))
    if len(text) > 2 * _KEPT_AT_EACH_END:
        return f"{text[:_KEPT_AT_EACH_END]} ... {text[-_KEPT_AT_EACH_END:]}"
    return text
